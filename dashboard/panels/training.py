"""Training curves, and where the run's wall clock went."""

from collections.abc import Mapping
from functools import partial

import plotly.graph_objects as go

from moescope.analysis.report import Report
from moescope.analysis.selection import Selection
from moescope.analysis.sources.source import Source
from moescope.analysis.training.curves import SPIKY, curves
from moescope.analysis.training.goodput import PARTS, goodput, goodput_over_time
from moescope.dashboard import charts, text
from moescope.dashboard.panel import Panel, Question, command

BUCKETS, LIFE_BUCKETS = 400, 200
AXES = {
    "loss": "Loss (nats per token)",
    "grad_norm": "Gradient norm",
    "lr": "Learning rate",
    "tokens_per_s": "Throughput (tokens/s)",
    "step_time_s": "Step time (s)",
    "aux_loss": "Auxiliary loss",
    "rollout_s": "Rollout (s)",
    "memory_gb": "GPU memory (GB)",
}
_PART_COLOURS = {
    "training": charts.GREEN, "slow_steps": charts.ORANGE, "checkpoints": charts.BLUE, "evaluation": charts.SKY,
    "startup": charts.STAGES["embed"], "redone": charts.RED, "between_jobs": charts.PALE,
    "after_last_step": charts.STAGES["reduce_grads"], "profiling": charts.PINK, "unrecorded": charts.GREY,
}  # fmt: skip
HELD_OUT = "val_loss"  # Drawn beside the loss.
MAIN = ("loss", "grad_norm", "lr", "tokens_per_s")


def question(runs: Mapping[str, Source], where: Selection) -> Question:
    sources, steps = tuple(runs.values()), Selection(step=where.step)
    return Question(
        command("metrics", *sources, steps, buckets=BUCKETS), sources, lambda: curves(sources, steps, BUCKETS), steps
    )


def metrics(report: Report) -> list[str]:
    """The columns that are curves, including a job's custom metrics."""
    others = ("source", "step", "last_step", *(f"{end}_{name}" for end in ("min", "max") for name in SPIKY))
    return [name for name in report.table.column_names if name not in others]


def training(
    runs: Mapping[str, Source],
    where: Selection,
    metrics: tuple[str, ...] = MAIN,
    log: bool = False,
    marked: object = None,
) -> Panel:
    """`marked` is a step to point at."""
    about = "Loss is the cross-entropy alone, and the gradient norm is taken before clipping. "
    about += "Where steps are pooled, a band shows their lowest and highest."
    names = {str(source.path): name for name, source in runs.items()}
    draw = partial(_draw, names, metrics, log, marked)
    if metrics == ("step_time_s",):
        about = "Without checkpoints and evaluation. Where steps are pooled, a band shows their lowest and highest."
        return Panel("Step time", about, question(runs, where), draw)
    if metrics == ("loss",):
        return Panel("Loss", "The cross-entropy alone.", question(runs, where), draw)
    return Panel("Training curves", about, question(runs, where), draw)


def wall_clock(source: Source) -> Panel:
    def draw(report: Report) -> go.Figure:
        unit, per_hour = _clock_unit(sum(report.table["hours"].to_pylist()))
        rows = [row | {unit: row["hours"] * per_hour} for row in report.rows if row["share_pct"] >= 0.05]
        groups, names = [row["part"] for row in rows], [PARTS[row["part"]] for row in rows]
        axis = f"Wall clock ({unit})"
        if (gpu_hours := report.table["gpu_hours"]).null_count == 0 and source.device != "CPU":
            axis += f", of {text.number(sum(gpu_hours.to_pylist()))} GPU-hours in all"
            names = [
                f"{name}: {text.number(row['gpu_hours'])} GPU-hours" for name, row in zip(names, rows, strict=True)
            ]
        return charts.ranking(rows, names, unit, axis, groups, _PART_COLOURS, width=64).update_layout(showlegend=False)

    about = "From the run's first start to its last end. Training is the steps that count, at the steady best pace."
    asked = Question(command("diagnose", source, by="time"), (source,), lambda: goodput(source))
    return Panel("Where the wall clock goes", about, asked, draw)


def life(source: Source) -> Panel:
    def draw(report: Report) -> go.Figure:
        rows = report.rows
        whole_h = max(row["to_h"] for row in rows)
        unit, per_hour = _clock_unit(whole_h)
        traces = []
        for part, colour in _PART_COLOURS.items():
            if of_part := [row for row in rows if row["part"] == part and row["to_h"] > row["from_h"]]:
                bars = go.Bar(
                    x=[row["from_h"] * per_hour for row in of_part],
                    y=[100 * row["hours"] / (row["to_h"] - row["from_h"]) for row in of_part],
                    width=[(row["to_h"] - row["from_h"]) * per_hour for row in of_part],
                    showlegend=sum(row["hours"] for row in of_part) > whole_h / 2000,  # Less cannot be seen.
                    offset=0, name=PARTS[part], marker={"color": colour, "line_width": 0},
                    customdata=[text.number(row["step"]) for row in of_part],
                    hovertemplate=f"{PARTS[part]}: %{{y:.1f}}%<br>step %{{customdata}}<extra></extra>",
                )  # fmt: skip
                traces.append(bars)
        reached = {row["to_h"] * per_hour: row["step"] for row in rows}  # The line breaks where no job trains.
        traces.append(
            charts.line(list(reached), list(reached.values()), "step", charts.BLUE, yaxis="y2", showlegend=False)
        )
        drawn = charts.figure(
            traces, f"Since the first start ({unit})", "Wall clock (%)", 380, barmode="stack", showlegend=True
        )
        above = drawn.layout.yaxis.to_plotly_json() | {
            "domain": [0.62, 1],
            "title": {"text": "Step"},
            "rangemode": "tozero",
        }
        return drawn.update_layout(yaxis={"domain": [0, 0.54], "range": [0, 100]}, yaxis2=above)

    about = "Above, the step that it had reached: a restart sets it back. Below, what each stretch of time went to."
    shown = command("metrics", source, by="time", buckets=LIFE_BUCKETS)
    return Panel(
        "The life of the run", about, Question(shown, (source,), lambda: goodput_over_time(source, LIFE_BUCKETS)), draw
    )


def _clock_unit(hours: float) -> tuple[str, int]:
    """With how many of it make an hour."""
    return ("hours", 1) if hours > 2 else ("minutes", 60) if hours > 0.05 else ("seconds", 3600)


def _draw(names: Mapping[str, str], metrics: tuple[str, ...], log: bool, marked: object, report: Report) -> go.Figure:
    columns = report.table
    # Another trainer may record nothing but its step time.
    recorded = [name for name in metrics if name in columns.column_names and columns[name].null_count < len(columns)]
    metrics = tuple(recorded) or ("step_time_s",)
    rows, titles = report.rows, [AXES.get(metric) or charts.label(metric) for metric in metrics]
    drawn = charts.grid("Step", titles, 270, [row["step"] for row in rows], hovermode="x unified")
    for place, metric in enumerate(metrics):
        on = charts.cell(place)
        for index, (path, name) in enumerate(names.items()):
            run_rows = [row for row in rows if row["source"] == path]
            steps, colour = [row["step"] for row in run_rows], charts.SERIES[index % len(charts.SERIES)]
            if metric in SPIKY and any(row["last_step"] > row["step"] for row in run_rows):
                edge = [row[f"min_{metric}"] for row in run_rows] + [row[f"max_{metric}"] for row in reversed(run_rows)]
                band = {"fill": "toself", "fillcolor": colour, "opacity": 0.22, "hoverinfo": "skip", "mode": "none"}
                drawn.add_scatter(x=steps + steps[::-1], y=edge, showlegend=False, **band, **on)
            values = [row.get(metric) for row in run_rows]
            drawn.add_trace(charts.line(steps, values, name, colour, showlegend=not place, **on))
            if metric == "loss" and (held_out := [row for row in run_rows if row.get(HELD_OUT) is not None]):
                x, y = [row["last_step"] for row in held_out], [row[HELD_OUT] for row in held_out]
                dotted = {"mode": "lines+markers", "line": {"color": colour, "dash": "dot"}}
                drawn.add_trace(charts.line(x, y, f"{name}, held out", colour, **dotted, **on))
        if marked is not None:
            rule = {"x0": marked, "x1": marked, "xref": on["xaxis"], "y0": 0, "y1": 1, "yref": f"{on['yaxis']} domain"}
            drawn.add_shape(type="line", line={"color": charts.RED, "width": 1, "dash": "dot"}, **rule)
        drawn.layout[on["yaxis"].replace("y", "yaxis")].update(
            type="log" if log and metric in SPIKY else "linear",
            rangemode="normal" if metric in ("loss", "grad_norm") else "tozero",
            exponentformat="e" if metric == "lr" else "SI",
        )
    return drawn
