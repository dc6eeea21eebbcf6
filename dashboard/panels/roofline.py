"""How near each operator or stage comes to the device's peaks."""

import itertools
from collections import Counter
from collections.abc import Sequence

import plotly.graph_objects as go

from moescope.analysis.report import Report
from moescope.analysis.selection import Selection
from moescope.analysis.sources.source import Source
from moescope.analysis.timeline.roofline import By
from moescope.analysis.timeline.roofline import roofline as find_roofline
from moescope.dashboard import charts
from moescope.dashboard.charts import Row
from moescope.dashboard.panel import Panel, Question, ask
from moescope.dashboard.text import distinct_names, label

OTHERS = "others"  # The group of all names beyond the palette.
HEAVIEST = 20  # Rows that get a bar although they have a dot too.


def roofline(source: Source, where: Selection, by: By | None = None, device: str | None = None) -> Panel:
    about = (
        "What each operator or stage achieved, against how much it computes for each byte that it moves. Under the "
        "slope memory limits it, and under the flat compute does. A larger dot takes more time."
    )
    return Panel("Roofline", about, _question(source, where, by, device), _draw_roofline)


def limits(source: Source, where: Selection, by: By | None = None, device: str | None = None) -> Panel:
    """A copy computes nothing, so it has no dot on the roofline. It always gets a bar here, however light it is."""

    def draw(report: Report) -> go.Figure:
        by_time = sorted(report.rows, key=lambda row: -row["time_ms"])
        rows = by_time[:HEAVIEST] + [row for row in by_time[HEAVIEST:] if not _has_dot(row)]
        if not (rows := [row | {"limit_pct": _limit_pct(row)} for row in rows if _limit_pct(row) is not None]):
            raise source.lacks("known peaks", "choose a device under “Against the peaks of”")
        bounds = [f"{_bound(row)} peak" for row in rows]
        colours = {"compute peak": charts.BLUE, "memory peak": charts.ORANGE}
        drawn = charts.ranking(
            rows, [_name(row) for row in rows], "limit_pct", "Achieved (% of the peak)", bounds, colours
        )
        return drawn.update_layout(showlegend=True)

    about = (
        "The heaviest first, each against the peak that it comes nearer. Copies, which only move bytes, are here too."
    )
    return Panel("Share of the limit", about, _question(source, where, by, device), draw)


def _question(source: Source, where: Selection, by: By | None, device: str | None) -> Question:
    return ask("roofline", find_roofline, source, where, by=by, device=device, top=60)


def _has_dot(row: Row) -> bool:
    return bool(row["flop_per_byte"] and row["tflop_s"])


def _limit_pct(row: Row) -> float | None:
    return max((row[key] for key in ("compute_pct", "memory_pct") if row[key] is not None), default=None)


def _bound(row: Row) -> str:
    return "compute" if (row["compute_pct"] or 0) >= (row["memory_pct"] or 0) else "memory"


def _name(row: Row) -> str:
    return f"{row['name']} {row['shapes'] or ''}".strip()


def _draw_roofline(report: Report) -> go.Figure:
    rows = [row for row in report.rows if _has_dot(row)]
    if not rows:  # Without bytes there is no place along the roof.
        return charts.ranking(report.rows, report.table["name"].to_pylist(), "tflop_s", "Achieved (TFLOP/s)")
    log = {"type": "log", "dtick": 1, "showgrid": True}
    return charts.figure(
        [*_roofs(rows), *_dots(rows)], "Arithmetic intensity (FLOP/byte)", "Achieved (TFLOP/s)", 440,
        xaxis=log, yaxis=log, showlegend=True,
    )  # fmt: skip


def _roofs(rows: Sequence[Row]) -> list[go.Scatter]:
    intensities = [row["flop_per_byte"] for row in rows]
    peaks = {row["peak_tflop_s"]: row for row in rows if row["peak_tflop_s"] and row["peak_gb_s"]}
    roofs = []
    for (peak, row), dash in zip(peaks.items(), itertools.cycle(("solid", "dash", "dot"))):
        slope = row["peak_gb_s"] / 1e3
        x = [min(*intensities, peak / slope) / 2, peak / slope, max(*intensities, peak / slope) * 2]
        name = f"{row['precision'] or 'bf16'} peak, {peak:g} TFLOP/s"
        style = {"mode": "lines", "hoverinfo": "name", "line": {"color": charts.GREY, "dash": dash}}
        roofs.append(charts.line(x, [x[0] * slope, peak, peak], name, charts.GREY, **style))
    return roofs


def _dots(rows: Sequence[Row]) -> list[go.Scatter]:
    """No colour stands for two names: the heaviest names get one each, and the rest are grey."""
    time_by_name: Counter[str] = Counter()
    for row in rows:
        time_by_name[row["name"]] += row["time_ms"]
    names = [name for name, _ in time_by_name.most_common()]
    if charts.STAGES.keys() >= set(names):
        colours = {name: charts.STAGES[name] for name in names}
    else:
        colours = dict(zip(names, charts.SERIES, strict=False))
    groups = {name: [row for row in rows if row["name"] == name] for name in colours}
    groups[OTHERS] = [row for row in rows if row["name"] not in colours]
    longest = max(row["time_ms"] for row in rows)
    return [
        go.Scatter(
            x=[row["flop_per_byte"] for row in group],
            y=[row["tflop_s"] for row in group],
            mode="markers",
            name=label(shown),
            marker_color=colours.get(name, charts.PALE),
            marker_size=[8 + 22 * (row["time_ms"] / longest) ** 0.5 for row in group],
            hovertext=[charts.describe(row["name"], row) for row in group],
            hoverinfo="text",
        )
        for (name, group), shown in zip(groups.items(), distinct_names(list(groups), 40), strict=True)
        if group
    ]
