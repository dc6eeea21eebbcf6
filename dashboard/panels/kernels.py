"""Which kernels and ranges take the time, and who launches them."""

from collections.abc import Sequence
from functools import partial

import plotly.graph_objects as go

from moescope.analysis.report import Report
from moescope.analysis.selection import Selection
from moescope.analysis.sources.source import Source
from moescope.analysis.timeline.kernels import By, heavy_kernels, kernel_callers, kernel_spread
from moescope.analysis.timeline.ranges import range_times
from moescope.dashboard import charts
from moescope.dashboard.charts import Row
from moescope.dashboard.panel import Panel, Question, ask, command
from moescope.dashboard.text import label


def ranking(
    source: Source, where: Selection, by: By = "kernel", match: str = "", top: int = 20, width: int = 56
) -> Panel:
    things = "kernels" if source.on_gpu or not source.contents.traces else "CPU operators"
    title = f"Heaviest {things}" if by == "kernel" else f"{things[0].upper()}{things[1:]} by {by}"
    about = "Total time over the selected ranks, with its share of all. A class is told from the name."
    question = ask("kernels", heavy_kernels, source, where, by=by, match=match, top=top)

    return Panel(title, about, question, partial(_ranking, by, source, width))


def _names(by: By, rows: Sequence[Row]) -> list[str]:
    match by:
        case "kernel":
            return [row["kernel_name"] for row in rows]
        case "class" | "stage":
            return [row[by] or "unlabelled" for row in rows]
        case "stream":
            return [f"rank {row['rank']}, stream {row['stream']}" for row in rows]
        case _:
            return [f"no {by}" if row[by] is None else f"{by} {row[by]}" for row in rows]


def _ranking(by: By, source: Source, width: int, report: Report) -> go.Figure:
    rows, groups, colours = report.rows, [], None
    names = _names(by, rows)
    if by in ("kernel", "class"):
        groups, colours = [charts.class_of(row["class"]) for row in rows], charts.CLASSES
    elif by == "stage":
        groups = [charts.stage_of(row) for row in rows]
        colours = charts.stage_colours(groups)
    drawn = charts.ranking(
        rows, names, "total_time_ms", f"Total time on {label(source.device)} (ms)", groups, colours, width
    )
    return drawn.update_layout(showlegend=by == "kernel")


def spread(source: Source, where: Selection, name: str) -> Panel:
    def draw(report: Report) -> go.Figure:
        rows = report.rows
        bars = go.Bar(
            x=[row["from_ms"] * 1e3 for row in rows],
            y=[row["instances"] for row in rows],
            width=[(row["to_ms"] - row["from_ms"]) * 1e3 * 0.92 for row in rows],
            offset=0,
            marker_color=charts.BLUE,
            hovertemplate="from %{x:,.4~r} µs: %{y:,} instances<extra></extra>",
        )
        return charts.figure([bars], "Duration (µs)", "Instances", yaxis=charts.whole_ticks([0, *bars.y]))

    shown = command("kernel", source, name, where, by="duration")
    about = "Several humps mean several shapes. A long tail means waiting, or sharing the device."
    return Panel(
        "Durations", about, Question(shown, (source,), lambda: kernel_spread(source, name, where), where), draw
    )


def callers(source: Source, where: Selection, name: str) -> Panel:
    def draw(report: Report) -> go.Figure:
        rows = report.rows
        names = [_caller(row) for row in rows]
        return charts.stage_ranking(rows, names, "total_time_ms", "Total time (ms)", width=36)

    shown = command("kernel", source, name, where, by="caller")
    about = "The stage, or else the innermost range, and the operator that were open at its launch."
    return Panel("Callers", about, Question(shown, (source,), lambda: kernel_callers(source, name, where), where), draw)


def _caller(row: Row) -> str:
    parts = [charts.stage_name(row), row["range_name"], row["operator"]]
    return " · ".join(filter(None, parts)) or "no range or operator"


def ranges(source: Source, where: Selection, top: int = 20) -> Panel:
    value, axis = ("gpu_time_ms", "GPU time") if source.on_gpu else ("cpu_time_ms", "Time on the host")

    def draw(report: Report) -> go.Figure:
        rows = report.rows[:60]
        return charts.ranking(rows, [row["range_name"] for row in rows], value, f"{axis} (ms)")

    about = "A range is a stretch of code that the job named, with NVTX or the PyTorch profiler."
    return Panel("Time under each range", about, ask("ranges", range_times, source, where, top=top), draw)
