"""What the replay shows: the step's parts, the gain from each fix, each rank's cost, and timelines."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import plotly.graph_objects as go

from moescope.analysis.diagnosis.views import DiagnosisViews, Outline, replay_report
from moescope.analysis.report import Report
from moescope.analysis.selection import Selection
from moescope.analysis.sources.source import Source
from moescope.dashboard import charts
from moescope.dashboard.charts import Row
from moescope.dashboard.panel import Panel, Question, ask
from moescope.dashboard.panels import findings
from moescope.dashboard.panels.timeline import gantt, piece_opacity
from moescope.dashboard.text import hover, label, number

RANKS_PER_LINE = 64
NODE_GAP = 0.45  # In cells.
_PART_NAMES = {"pipeline": "pipeline: waits beyond the bubble"}


def _question(source: Source, where: Selection, outline: Outline, by: str, without: Sequence[str] = ()) -> Question:
    where = Selection(where.step, where.rank)
    question = ask("replay", replay_report, source, where, by=by, without=list(without))
    return replace(question, where=Selection(outline.steps, where.rank))


def _unit(outline: Outline) -> str:
    return "ms per step" if outline.steps else "ms"


def parts(source: Source, where: Selection, outline: Outline) -> Panel:
    def draw(report: Report) -> go.Figure:
        rows = sorted((row for row in report.rows if row["per_step_ms"]), key=lambda row: -row["per_step_ms"])
        axis = f"Time on {label(source.device)} ({_unit(outline)})"
        names = [_PART_NAMES.get(row["stage"], row["stage"]) for row in rows]
        return charts.stage_ranking(rows, names, "per_step_ms", axis, width=34)

    about = "The mean rank's step. Communication counts only where compute waits for it."
    return Panel("Where the step goes", about, _question(source, where, outline, "part"), draw)


def waterfall(diagnosed: DiagnosisViews, outline: Outline) -> Panel:
    measured_ms, by_cause = outline.measured_ms or 0, outline.gains
    best_ms = measured_ms - sum(by_cause.values())

    def draw(report: Report) -> go.Figure:
        bars, left_ms = [("measured", 0.0, measured_ms, charts.GREY)], measured_ms
        for cause, gain_ms in by_cause.items():
            left_ms -= gain_ms
            bars.append((findings.title(cause).lower(), left_ms, gain_ms, charts.RED))
        bars.append(("the best they allow", 0.0, best_ms, charts.BLUE))
        names, bases, lengths, colours = zip(*bars, strict=True)
        captions = [f"−{number(length)}" if colour == charts.RED else number(length) for _, _, length, colour in bars]
        trace = go.Bar(
            base=bases, x=lengths, y=list(range(len(bars))), orientation="h", width=0.72, marker_color=colours,
            text=captions, textposition="outside", cliponaxis=False, hoverinfo="skip",
        )  # fmt: skip
        height = charts.rows_height(len(bars), 34)
        axes: dict[str, Any] = {"yaxis": charts.rows_axis(names, 30), "xaxis_range": [0, measured_ms], "margin_r": 60}
        return charts.figure([trace], f"Time ({_unit(outline)})", height=height, **axes)

    about = "Each cause is removed after those above it, so no millisecond counts twice. It is a prediction."
    question = replace(findings.question(diagnosed), where=Selection(step=outline.steps))
    return Panel("From the measured step to the best", about, question, draw, lambda _: outline.gains_in_words)


def rank_map(source: Source, where: Selection, outline: Outline) -> Panel:
    def draw(report: Report) -> go.Figure:
        rows = report.rows
        x, y, line_names = _cells(rows)
        across = max(x) + 1
        # Noise makes some rank the costliest. The scale reaches a tenth of the step, so that noise stays pale.
        top = max(max(row["cost_ms"] for row in rows), (outline.measured_ms or 0) / 10)
        size = min(max(int(480 / across), 7), 30)
        cells = go.Scatter(
            x=x, y=y, mode="markers", customdata=[[index] for index in range(len(rows))], hoverinfo="text",
            hovertext=[hover(f"rank {row['rank']}", row | {"rank": None, "slow": None}) for row in rows],
            marker={
                "symbol": "square", "size": size, "color": [row["cost_ms"] for row in rows], "cmin": 0, "cmax": top,
                "colorscale": charts.COSTLY, "line": {"color": charts.GRID, "width": 0.5},
                "colorbar": {"title": {"text": _unit(outline), "side": "right"}, "thickness": 10, "outlinewidth": 0},
            },
        )  # fmt: skip
        if size >= 20:
            cells.update(mode="markers+text", text=[str(row["rank"]) for row in rows], textfont_size=11)
        return charts.figure(
            [cells], "", height=max(30 + len(line_names) * (size + 7), 130), showlegend=False,
            xaxis={"visible": False, "range": [-1, max(across, 12)], "fixedrange": True},
            yaxis=charts.rows_axis(line_names),
        )  # fmt: skip

    about = (
        "What the step gains when a rank keeps its peers' pace. A line is a pipeline stage, and gaps separate nodes."
    )
    return Panel("What each rank costs", about, _question(source, where, outline, "rank"), draw)


def _cells(rows: Sequence[Row]) -> tuple[list[float], list[int], list[str]]:
    """Each rank's place on the map, and the name of each line. A wide stage takes several lines."""
    by_stage = defaultdict(list)
    for index, row in enumerate(rows):
        by_stage[row["pp_stage"]].append(index)
    x, y = [0.0] * len(rows), [0] * len(rows)
    line_names: list[str] = []
    for stage in sorted(by_stage, key=lambda stage: (stage is None, stage)):
        members = sorted(by_stage[stage], key=lambda index: (rows[index]["node"] or 0, rows[index]["rank"]))
        for first in range(0, len(members), RANKS_PER_LINE):
            nodes: dict[int | None, int] = {}
            for column, index in enumerate(members[first : first + RANKS_PER_LINE]):
                x[index] = column + NODE_GAP * nodes.setdefault(rows[index]["node"], len(nodes))
                y[index] = len(line_names)
            line_names.append("" if first else "ranks" if stage is None else f"stage {stage}")
    return x, y, line_names


def replayed(source: Source, where: Selection, outline: Outline, without: Sequence[str]) -> Panel:
    def ends(report: Report) -> dict[str, float]:
        last: dict[str, float] = defaultdict(float)
        for row in report.rows:
            last[row["timeline"]] = max(last[row["timeline"]], row["end_ms"])
        return last

    def draw(report: Report) -> go.Figure:
        rows = report.rows
        lanes = list(dict.fromkeys((row["timeline"], row["rank"]) for row in rows))
        groups = defaultdict(list)
        for row in rows:
            computes = row["lane"] == "compute"
            groups[charts.stage_or_pass(row)].append(
                {
                    "from": row["start_ms"],
                    "to": row["end_ms"],
                    "place": lanes.index((row["timeline"], row["rank"])) + (-0.12 if computes else 0.3),
                    "height": 0.56 if computes else 0.2,
                    "opacity": piece_opacity(row),
                    "text": "",
                    "hover": hover(row["name"], {"stage": row["stage"], "merged pieces": row["pieces"]}, limit=120),
                }
            )
        names = [f"{timeline} · rank {rank}" for timeline, rank in lanes]
        drawn = gantt(groups, charts.stage_colours(groups), names, 0, max(ends(report).values()), 26)
        drawn.add_hline(len(lanes) / 2 - 0.5, line={"color": charts.GREY, "width": 1})
        return drawn.add_vline(ends(report)["replayed"], line={"color": charts.GREY, "width": 1, "dash": "dot"})

    about = "Above as measured, and below as replayed. In each lane, communication runs under compute."
    if "pipeline_bubble" in without:
        about += " With no bubble, no stage waits for another, which no real schedule achieves."
    question = _question(source, where, outline, "piece", without)
    last_step = outline.steps and outline.steps.replace("-", ",").rpartition(",")[2]
    shown = last_step if source.has("timing") else outline.steps
    return Panel("Measured and replayed", about, replace(question, where=Selection(shown, where.rank)), draw)
