"""Which kernels take the time, who launches them, and how near they come to the device's peaks."""

from functools import partial

import plotly.graph_objects as go

from moescope.analysis.report import Report
from moescope.analysis.selection import Selection
from moescope.analysis.sources.source import Source
from moescope.analysis.timeline import roofline as rooflines
from moescope.analysis.timeline.kernels import By, heavy_kernels, kernel_callers, kernel_spread
from moescope.analysis.timeline.ranges import range_times
from moescope.dashboard import charts
from moescope.dashboard.panel import Panel, Question, ask, command
from moescope.dashboard.text import label, shorten


def ranking(
    source: Source, where: Selection, by: By = "kernel", match: str = "", top: int = 20, width: int = 56
) -> Panel:
    things = "kernels" if source.on_gpu or not source.contents.traces else "CPU operators"
    title = f"Heaviest {things}" if by == "kernel" else f"{things[0].upper()}{things[1:]} by {by}"
    about = "Total time over the selected ranks, with its share of all. A class is told from the name."
    question = ask("kernels", heavy_kernels, source, where, by=by, match=match, top=top)
    return Panel(title, about, question, partial(_ranking, by, source, width))


def _ranking(by: By, source: Source, width: int, report: Report) -> go.Figure:
    rows, groups, colours = report.rows, [], None
    match by:
        case "kernel" | "class":
            names = [row["kernel_name" if by == "kernel" else by] for row in rows]
            groups, colours = [charts.class_of(row["class"]) for row in rows], charts.CLASSES
        case "stage":
            names = [row["stage"] or "unlabelled" for row in rows]
            groups, colours = [charts.stage_of(row) for row in rows], charts.STAGES
        case "stream":
            names = [f"rank {row['rank']}, stream {row['stream']}" for row in rows]
        case "layer" | "rank":
            names = [f"no {by}" if row[by] is None else f"{by} {row[by]}" for row in rows]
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
    return Panel("Durations", about, Question(shown, (source,), lambda: kernel_spread(source, name, where)), draw)


def callers(source: Source, where: Selection, name: str) -> Panel:
    def draw(report: Report) -> go.Figure:
        rows = report.rows
        parts = ([charts.stage_name(row), row["range_name"], row["operator"]] for row in rows)
        names = [" · ".join(filter(None, each)) or "no range or operator" for each in parts]
        stages = [charts.stage_of(row) for row in rows]
        drawn = charts.ranking(rows, names, "total_time_ms", "Total time (ms)", stages, charts.STAGES, width=36)
        return drawn.update_layout(showlegend=False)

    shown = command("kernel", source, name, where, by="caller")
    about = "The stage, or else the innermost range, and the operator that were open at its launch."
    return Panel("Callers", about, Question(shown, (source,), lambda: kernel_callers(source, name, where)), draw)


def ranges(source: Source, where: Selection, top: int = 20) -> Panel:
    def draw(report: Report) -> go.Figure:
        rows = report.rows[:60]
        value, axis = ("gpu_time_ms", "GPU time") if source.on_gpu else ("cpu_time_ms", "Time on the host")
        return charts.ranking(rows, [row["range_name"] for row in rows], value, f"{axis} (ms)")

    about = "A range is a stretch of code that the job named, with NVTX or the PyTorch profiler."
    return Panel("Time under each range", about, ask("ranges", range_times, source, where, top=top), draw)


def roofline(source: Source, where: Selection, by: rooflines.By | None = None, device: str | None = None) -> Panel:
    about = (
        "What each operator or stage achieved, against how much it computes for each byte that it moves. Under the "
        "slope memory limits it, and under the flat compute does. A larger dot takes more time."
    )
    question = ask("roofline", rooflines.roofline, source, where, by=by, device=device, top=60)
    return Panel("Roofline", about, question, _roofline)


def _roofline(report: Report) -> go.Figure:
    rows = [row for row in report.rows if row["flop_per_byte"] and row["tflop_s"]]
    if not rows:  # Without bytes there is no place along the roof.
        return charts.ranking(report.rows, report.table["name"].to_pylist(), "tflop_s", "Achieved (TFLOP/s)")
    intensities = [row["flop_per_byte"] for row in rows]
    traces: list[go.Scatter] = []
    roofs = {row["peak_tflop_s"]: row for row in rows if row["peak_tflop_s"] and row["peak_gb_s"]}
    for peak, row in roofs.items():
        slope = row["peak_gb_s"] / 1e3
        x = [min(*intensities, peak / slope) / 2, peak / slope, max(*intensities, peak / slope) * 2]
        name = f"{row['precision'] or 'bf16'} peak, {peak:g} TFLOP/s"
        dash = ("solid", "dash", "dot")[len(traces) % 3]
        roof = {"mode": "lines", "hoverinfo": "name", "line": {"color": charts.GREY, "dash": dash}}
        traces.append(charts.line(x, [x[0] * slope, peak, peak], name, charts.GREY, **roof))
    longest = max(row["time_ms"] for row in rows)
    for index, name in enumerate(dict.fromkeys(row["name"] for row in rows)):
        own = [row for row in rows if row["name"] == name]
        colour = charts.STAGES.get(name) or charts.SERIES[index % len(charts.SERIES)]
        traces.append(
            go.Scatter(
                x=[row["flop_per_byte"] for row in own],
                y=[row["tflop_s"] for row in own],
                mode="markers",
                name=label(shorten(name, 30)),
                marker={"color": colour, "size": [8 + 22 * (row["time_ms"] / longest) ** 0.5 for row in own]},
                hovertext=[charts.describe(name, row) for row in own],
                hoverinfo="text",
            )
        )
    log = {"type": "log", "dtick": 1, "showgrid": True}
    return charts.figure(
        traces, "Arithmetic intensity (FLOP/byte)", "Achieved (TFLOP/s)", 460, xaxis=log, yaxis=log, showlegend=True
    )
