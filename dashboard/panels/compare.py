"""Two sources side by side, and what a change would bring."""

from collections.abc import Sequence

import plotly.graph_objects as go

from moescope.analysis.prediction.whatif import whatif
from moescope.analysis.report import Report
from moescope.analysis.selection import Selection
from moescope.analysis.sources.source import Source
from moescope.analysis.timeline.diff import diff
from moescope.analysis.training.validate import validate
from moescope.dashboard import charts
from moescope.dashboard.charts import Row
from moescope.dashboard.markup import Tile, Tone
from moescope.dashboard.panel import Panel, Question, ask
from moescope.dashboard.text import number, shorten

_CHANGES = {
    "faster": charts.BLUE, "vanished": charts.SKY, "slower": charts.RED, "appeared": charts.ORANGE,
    "noise": charts.PALE, "same": charts.GREY,
}  # fmt: skip


def speed(a: Source, b: Source, where: Selection, force: bool = False) -> Panel:
    def draw(report: Report) -> go.Figure:
        rows = report.rows
        names = [
            row["name"] if row["kind"] == "step" else f"{row['kind']} · {shorten(row['name'], 40)}" for row in rows
        ]
        drawn = charts.ranking(
            rows, [row["name"] for row in rows], "change_ms", "Change from A to B (ms a step)",
            [row["verdict"] for row in rows], _CHANGES,
        )  # fmt: skip
        reach = max(abs(row["change_ms"]) for row in rows) * 1.15 or 1
        return drawn.update_layout(yaxis=charts.rows_axis(names, 50), xaxis_range=[-reach, reach], margin_r=12)

    about = "The largest changes by stage, range and kernel. Noise is a change that steps of one source differ by too."
    return Panel("What changed", about, ask("diff", diff, a, b, where, top=8, force=force), draw)


def speed_verdict(step: Row) -> tuple[Tone, str, str]:
    times = f"A step takes {number(step['a_ms'])} ms in A and {number(step['b_ms'])} ms in B"
    times += "." if step["noise_ms"] is None else f"; noise is ±{number(step['noise_ms'])} ms."
    if step["verdict"] not in ("faster", "slower") or step["change_pct"] is None:
        return "plain", "No change beyond noise.", times
    head = f"B's step is {abs(step['change_pct']):.1f}% {'shorter' if step['verdict'] == 'faster' else 'longer'}."
    return "good" if step["verdict"] == "faster" else "bad", head, times


def loss(a: Source, b: Source, where: Selection) -> Panel:
    def draw(report: Report) -> go.Figure:
        columns = report.table.to_pydict()
        steps = columns["step"]
        dotted = {"color": charts.ORANGE, "dash": "dot", "width": 2.4}
        traces = [
            charts.line(steps, columns["a_loss"], "A", charts.BLUE),
            charts.line(steps, columns["b_loss"], "B", charts.ORANGE, line=dotted),
        ]
        drawn = charts.figure(
            traces, "Step", "Loss (nats a token)", hovermode="x unified", xaxis=charts.whole_ticks(steps)
        )
        if departed := [step for step, departs in zip(steps, columns["departs"], strict=True) if departs]:
            drawn.add_vline(departed[0], line={"color": charts.RED, "width": 1}, annotation_text=" first departure")
        return drawn

    about = "Runs train alike if loss and gradient norm stay within a tolerance of each other at every shared step."
    return Panel(
        "Loss, step by step", about, ask("validate", validate, a, b, Selection(step=where.step), top=400), draw
    )


def loss_verdict(report: Report) -> tuple[Tone, str, str]:
    return ("good", "PASS.", report.notes[0]) if report.passed else ("bad", "FAIL.", report.notes[0])


def prediction(source: Source, where: Selection, changes: Sequence[str]) -> Panel:
    def draw(report: Report) -> go.Figure:
        (row,) = report.rows
        kinds = {"measured": charts.GREY, "replayed": charts.PALE, "predicted": charts.BLUE}
        rows = [{"step_ms": row[f"{kind}_ms"]} for kind in kinds]
        return charts.ranking(rows, list(kinds), "step_ms", "Step time (ms)", list(kinds), kinds)

    about = "The measured times, replayed under the change. The replay without it shows how far to trust the model."
    question = ask("whatif", whatif, source, Selection(step=where.step), changes=list(changes))
    return Panel("Prediction", about, question, draw)


def prediction_tiles(row: Row) -> list[Tile]:
    kind = "an extrapolation" if row["extrapolated"] else "a prediction"
    tiles = [
        Tile("Measured step", number(row["measured_ms"]), "ms"),
        Tile("Predicted step", number(row["predicted_ms"]), "ms", f"{kind}, on {row['ranks']} rank(s)"),
        Tile("Change", f"{row['change_pct']:+.1f}", "%", "below 0 is faster"),
    ]
    waits = {"bubble_ms": "Predicted bubble", "exposed_comm_ms": "Exposed communication"}
    return tiles + [
        Tile(name, number(row[key]), "ms", "predicted") for key, name in waits.items() if row[key] is not None
    ]


def placements(question: Question) -> Panel:
    def draw(report: Report) -> go.Figure:
        names = report.table["placement"].to_pylist()
        groups = ["proposed" if name == "by_covariance" else "baselines" for name in names]
        colours = {"baselines": charts.PALE, "proposed": charts.BLUE}
        axis = "Busiest rank's load on unseen batches (× the mean)"
        return charts.ranking(report.rows, names, "held_out_imbalance", axis, groups, colours).add_vline(
            1, line_width=1, line_color=charts.GREY
        )

    about = "`by_mean` packs by mean load, and `by_covariance` also parts experts that surge together. 1 is even."
    return Panel("Before and after", about, question, draw)
