"""Each rank's memory."""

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


def peaks(source: Source, where: Selection) -> Panel:
    def draw(report: Report) -> go.Figure:
        rows, unit = _in_unit(report.rows, "peak_gb")
        steps = len({row["step"] for row in rows}) > 1
        names = [f"rank {row['rank']}" + f", step {row['step']}" * steps for row in rows]
        kinds = {"peak": ("measured", charts.BLUE), "estimate": ("estimated before launch", charts.PALE)}
        kinds["reserved"] = ("reserved by the allocator", charts.SKY)
        traces = [
            go.Bar(
                x=[row[f"{column}_{unit}"] for row in rows],
                y=list(range(len(rows))),
                orientation="h",
                name=name,
                marker_color=colour,
                hovertext=[charts.describe(*each) for each in zip(names, rows, strict=True)],
                hoverinfo="text",
            )
            for column, (name, colour) in kinds.items()
            if any(row[f"{column}_{unit}"] for row in rows)
        ]
        height = charts.rows_height(len(rows), 40)
        axis = f"Peak tensor memory ({unit.upper()})"
        return charts.figure(traces, axis, height=height, yaxis=charts.rows_axis(names), bargap=0.3, showlegend=True)

    about = "The most that each rank held at once, beside what `moescope estimate` predicts from the config."
    return Panel("Peak against estimate", about, ask("memory", memory, source, where), draw)


def over_time(source: Source, where: Selection) -> Panel:
    def draw(report: Report) -> go.Figure:
        rows, unit = _in_unit(report.rows, "peak_gb")
        # A screen has no room for more, so of neighbours the fullest stands for all.
        each = -(-len(rows) // 1500)
        rows = [max(rows[at : at + each], key=lambda row: row[f"peak_{unit}"]) for at in range(0, len(rows), each)]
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
        for stage, colour in charts.STAGES.items():
            if own := [row for row in rows if row["stage"] == stage]:
                x, y = [row["time_ms"] for row in own], [row[f"peak_{unit}"] for row in own]
                said = [charts.describe(stage, row) for row in own]
                dots = {
                    "mode": "markers",
                    "marker": {"color": colour, "size": 5},
                    "hovertext": said,
                    "hoverinfo": "text",
                }
                traces.append(charts.line(x, y, stage, colour, **dots))
        return charts.figure(traces, "Time in the step (ms)", f"Tensor memory ({unit.upper()})", 320)

    about = "The highest point within each stage. Forward passes pile up activations, and backward passes free them."
    return Panel(
        f"Through the step, on rank {where.rank}", about, ask("memory", memory, source, where, by="time"), draw
    )


def by_stage(source: Source, where: Selection) -> Panel:
    def draw(report: Report) -> go.Figure:
        rows, unit = _in_unit(report.rows, "peak_gb")
        rows = [row for row in rows if row["stage"] not in ("start", "end")][:14]
        names = [charts.stage_name(row) for row in rows]
        groups = [charts.stage_of(row) for row in rows]
        drawn = charts.ranking(rows, names, f"peak_{unit}", f"Peak ({unit.upper()})", groups, charts.STAGES)
        return drawn.update_layout(showlegend=False)

    about = "The most that was held while each stage ran."
    return Panel(f"By stage, on rank {where.rank}", about, ask("memory", memory, source, where, by="stage"), draw)


def holders(source: Source, where: Selection) -> Panel:
    def draw(report: Report) -> go.Figure:
        rows, unit = _in_unit(report.rows[:14], "size_gb")
        stated = [dict(re.findall(r"\b(stage|phase)=(\w+)", row["holder"])) for row in rows]
        groups = [charts.stage_of(labels) for labels in stated]
        names = [charts.stage_name(labels) or row["holder"] for labels, row in zip(stated, rows, strict=True)]
        drawn = charts.ranking(rows, names, f"size_{unit}", f"Held ({unit.upper()})", groups, charts.STAGES, width=32)
        return drawn.update_layout(showlegend=False)

    about = "What was alive at the peak. From before the step come parameters and optimizer state."
    return Panel(f"What holds rank {where.rank}'s peak", about, ask("memory", memory, source, where, by="holder"), draw)
