"""The headline: what a source is, whether it is healthy, and what to try. In plain text, for any medium."""

import re
from collections.abc import Sequence
from dataclasses import replace

import plotly.graph_objects as go

from moescope.analysis.diagnosis.diagnose import diagnose
from moescope.analysis.diagnosis.finding import MEANINGS, steps_text
from moescope.analysis.diagnosis.routing_cost import routing_cost as find_routing_cost
from moescope.analysis.report import Report
from moescope.analysis.selection import Selection
from moescope.analysis.sources.source import Source
from moescope.analysis.timeline.steps import summary
from moescope.dashboard import charts
from moescope.dashboard.charts import Row
from moescope.dashboard.markup import Tile, Tone
from moescope.dashboard.panel import Panel, Question, Refusal, ask
from moescope.dashboard.text import number

_TITLES = {"exposed_comm": "Exposed communication", "gc_pause": "Collector pauses", "small_gemms": "Small GEMMs"}
TYPICAL_STEPS = 20  # Enough for a steady mean, and quick in a run of any length.


def headline(source: Source, where: Selection) -> Question:
    return ask("summary", summary, source, Selection(step=where.step))


def findings(source: Source, where: Selection, ep: int | None = None) -> Question:
    return ask("diagnose", diagnose, source, where, ep=ep)


def typical(where: Selection, steps: Sequence[int]) -> Selection:
    """The selection, or where it names no step, these."""
    return replace(where, step=steps_text(steps)) if where.step is None and steps else where


def tiles(row: Row) -> list[Tile]:
    ranks, steps = (
        f"{row['ranks']} rank{'s' * (row['ranks'] != 1)}",
        f"{row['steps']:,} step{'s' * (row['steps'] != 1)}",
    )
    axes = " × ".join(axis.replace("=", " ") for axis in (row["mesh"] or "").split() if not axis.endswith("=1"))
    rate, mfu = row["tokens_per_s"], row["mfu_pct"]
    no_mfu = "needs a GPU's known peak" if rate else "needs a run's config"
    return [
        Tile("Device", row["device"], "", " · ".join(filter(None, [steps, row["status"]]))),
        Tile("Mesh", axes or ranks, "", ranks if axes else "no parallel axes" if row["mesh"] else "axes not recorded"),
        Tile("Step time", number(row["step_ms"]), "ms", "median of the steady steps"),
        Tile(
            "Throughput",
            number(rate),
            "tokens/s" * bool(rate),
            "all ranks together" if rate else "needs a run's metrics",
        ),
        Tile(
            "MFU", "–" if mfu is None else f"{mfu:.1f}", "%" * bool(mfu), "model FLOPs over the peak" if mfu else no_mfu
        ),
    ]


def verdict(report: Report | Refusal) -> tuple[Tone, str, str]:
    if not isinstance(report, Report):
        return "plain", "Not diagnosed.", str(report)
    if not (rows := report.rows):
        return "good", "Healthy.", "None of the causes that this source can show costs enough to matter."
    first = rows[0]
    rest = f"{title(first)} costs most: {cost(first)}." if first["cost_ms"] is not None else f"{title(first)}."
    return "bad", f"{len(rows)} finding{'s' * (len(rows) > 1)}.", rest


def title(row: Row) -> str:
    place = ", ".join(f"{key} {row[key]}" for key in ("rank", "layer") if row[key] is not None)
    return (_TITLES.get(row["cause"]) or row["cause"].replace("_", " ").capitalize()) + f" ({place})" * bool(place)


def cost(row: Row) -> str:
    if row["cost_ms"] is None:
        return "not priced" if row["step"] is None else f"from step {row['step']}"
    return f"{number(row['cost_ms'])} ms a step" + (f", {row['share_pct']:.0f}% of it" if row["share_pct"] else "")


def card(row: Row) -> tuple[str, str, str, str, str]:
    """The title, cost, meaning, evidence and action. Each medium has its own way to the evidence's command."""
    evidence = row["evidence"].removesuffix(f" See: {row['command']}")
    action = re.sub(r"--set [^\s,]+(?: --set [^\s,]+)*", r"`\g<0>`", row["action"])
    return title(row), cost(row), MEANINGS[row["cause"]], evidence, action


def routing_cost(source: Source, where: Selection) -> Panel:
    def draw(report: Report) -> go.Figure:
        rows = report.rows
        layers, said = [row["layer"] for row in rows], [charts.describe(f"layer {row['layer']}", row) for row in rows]
        series = {"wait_ms": ("all waiting for the busiest rank", 0.3), "cost_ms": ("what overlap does not hide", 1)}
        traces = [
            go.Bar(
                x=layers, y=[row[column] for row in rows], name=name, hovertext=said, hoverinfo="text",
                marker_color=charts.RED, opacity=opacity,
            )
            for column, (name, opacity) in series.items()
        ]  # fmt: skip
        return charts.figure(traces, "Layer", "Time a step (ms)", barmode="overlay", xaxis=charts.whole_ticks(layers))

    about = "In each batch the ranks wait for the one whose experts got most tokens. Hover for the experts to blame."
    return Panel("What imbalance costs", about, ask("routing-cost", find_routing_cost, source, where), draw)


def routing_fit(source: Source, where: Selection) -> Panel:
    def draw(report: Report) -> go.Figure:
        rows = report.rows[-3000:]
        traces = []
        for index, rank in enumerate(sorted({row["rank"] for row in rows})):
            own = [row for row in rows if row["rank"] == rank]
            colour = charts.SERIES[index % len(charts.SERIES)]
            dots = {"mode": "markers", "marker": {"color": colour, "size": 6, "opacity": 0.6}}
            x, y = [row["assignments"] for row in own], [row["time_ms"] for row in own]
            traces.append(charts.line(x, y, f"rank {rank}", colour, **dots))
        ends = [pick(rows, key=lambda row: row["assignments"]) for pick in (min, max)]
        x, y = [row["assignments"] for row in ends], [row["fitted_ms"] for row in ends]
        traces.append(charts.line(x, y, "fit", charts.GREY, mode="lines"))
        return charts.figure(traces, "Assignments served", "Expert time (ms)", 320, yaxis_rangemode="tozero")

    about = (
        "A dot is one batch on one rank. A rank far to the right got more tokens; one above the line is simply slow."
    )
    question = ask("routing-cost", find_routing_cost, source, where, by="batch")
    return Panel(f"Time against tokens in layer {where.layer}", about, question, draw)
