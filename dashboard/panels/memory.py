"""Each rank's memory."""

import math
import re
from collections.abc import Sequence

import plotly.graph_objects as go

from moescope.analysis.report import Report
from moescope.analysis.selection import Selection
from moescope.analysis.sources.source import Source
from moescope.analysis.training.memory import memory
from moescope.dashboard import charts
from moescope.dashboard.charts import Row
from moescope.dashboard.panel import Panel, ask

FULLEST = 32  # Ranks in a figure.


def _in_unit(rows: Sequence[Row], column: str) -> tuple[list[Row], str]:
    """The rows in MB where all are small, as a tiny model's are, and the unit."""
    if max(row[column] for row in rows) >= 1:
        return list(rows), "gb"
    return [
        {
            key.replace("_gb", "_mb"): value * 1e3 if key.endswith("_gb") and value else value
            for key, value in row.items()
        }
        for row in rows
    ], "mb"


def _holder(row: Row) -> tuple[str, str]:
    """Its name and its stage."""
    labels = dict(re.findall(r"\b(stage|phase)=(\w+)", row["holder"]))
    return charts.stage_name(labels) or row["holder"], charts.stage_of(labels)


def peaks(source: Source, where: Selection) -> Panel:
    def draw(report: Report) -> go.Figure:
        all_rows = report.rows
        fullest = sorted(all_rows, key=lambda row: -row["peak_gb"])[:FULLEST]
        in_order = sorted(fullest, key=lambda row: (row["step"] or 0, row["rank"]))
        rows, unit = _in_unit(in_order, "peak_gb")
        several_steps = len({row["step"] for row in rows}) > 1
        names = [f"rank {row['rank']}" + (f", step {row['step']}" if several_steps else "") for row in rows]
        kinds = {"peak": ("measured", charts.BLUE), "estimate": ("estimated before launch", charts.PALE)}
        kinds["reserved"] = ("reserved by the allocator", charts.SKY)
        traces = [
            go.Bar(
                x=[row[f"{column}_{unit}"] for row in rows],
                y=list(range(len(rows))),
                customdata=[[all_rows.index(row)] for row in in_order],
                orientation="h",
                name=kind,
                marker_color=colour,
                hovertext=[charts.describe(name, row) for name, row in zip(names, rows, strict=True)],
                hoverinfo="text",
            )
            for column, (kind, colour) in kinds.items()
            if any(row.get(f"{column}_{unit}") for row in rows)
        ]
        height = charts.rows_height(len(rows), 40, 80)
        axis = f"Peak tensor memory ({unit.upper()})"
        return charts.figure(traces, axis, height=height, yaxis=charts.rows_axis(names), bargap=0.3, showlegend=True)

    if source.snapshots:
        about = "The most that tensors held at once, beside what the allocator had taken from the device."
        return Panel("Peak memory", about, ask("memory", memory, source, where), draw)
    about = f"The most that each of the {FULLEST} fullest ranks held at once, beside the estimate from the config."
    return Panel("Peak against estimate", about, ask("memory", memory, source, where), draw)


def over_time(source: Source, where: Selection) -> Panel:
    span = "history" if source.snapshots else "step"

    def draw(report: Report) -> go.Figure:
        rows, unit = _in_unit(report.rows, "peak_gb")
        # Downsample to about one point per pixel, keeping the highest of each stretch.
        stride = math.ceil(len(rows) / 1500)
        rows = [max(rows[at : at + stride], key=lambda row: row[f"peak_{unit}"]) for at in range(0, len(rows), stride)]
        times, sizes = [row["time_ms"] for row in rows], [row[f"peak_{unit}"] for row in rows]
        traces = [
            charts.line(
                times,
                sizes,
                "",
                charts.GRID,
                hoverinfo="skip",
                showlegend=False,
                fill="tozeroy",
                fillcolor=charts.FAINT,
            )
        ]
        for stage, colour in charts.stage_colours({row["stage"] for row in rows} - {None, "start", "end"}).items():
            if in_stage := [row for row in rows if row["stage"] == stage]:
                x, y = [row["time_ms"] for row in in_stage], [row[f"peak_{unit}"] for row in in_stage]
                tooltips = [charts.describe(stage, row) for row in in_stage]
                dots = {
                    "mode": "markers",
                    "marker": {"color": colour, "size": 5},
                    "hovertext": tooltips,
                    "hoverinfo": "text",
                }
                traces.append(charts.line(x, y, stage, colour, **dots))
        if source.snapshots:
            reserved = [row[f"reserved_{unit}"] for row in rows]
            traces = [
                charts.line(times, sizes, "tensors", charts.BLUE),
                charts.line(times, reserved, "reserved", charts.SKY),
            ]
        return charts.figure(traces, f"Time in the {span} (ms)", f"Tensor memory ({unit.upper()})", 320)

    about = "" if source.snapshots else "The highest point within each stage. "
    about += "Forward passes pile up activations, and backward passes free them."
    return Panel(
        f"Through the {span}, on rank {where.rank}", about, ask("memory", memory, source, where, by="time"), draw
    )


def by_stage(source: Source, where: Selection) -> Panel:
    def draw(report: Report) -> go.Figure:
        rows, unit = _in_unit(report.rows, "peak_gb")
        rows = [row for row in rows if row["stage"] not in ("start", "end")][:14]
        names = [charts.stage_name(row) for row in rows]
        return charts.stage_ranking(rows, names, f"peak_{unit}", f"Peak ({unit.upper()})")

    about = "The most that was held while each stage ran."
    return Panel(f"By stage, on rank {where.rank}", about, ask("memory", memory, source, where, by="stage"), draw)


def holders(source: Source, where: Selection) -> Panel:
    def draw(report: Report) -> go.Figure:
        rows, unit = _in_unit(report.rows[:14], "size_gb")
        names, groups = zip(*map(_holder, rows), strict=True)
        colours = charts.stage_colours(groups)
        drawn = charts.ranking(rows, names, f"size_{unit}", f"Held ({unit.upper()})", groups, colours, width=32)
        return drawn.update_layout(showlegend=False)

    about = "What was alive at the peak, by the stage or the line that allocated it."
    return Panel(f"What holds rank {where.rank}'s peak", about, ask("memory", memory, source, where, by="holder"), draw)
