"""Two sources side by side, and what a change would bring."""

from collections.abc import Sequence

import plotly.graph_objects as go

from moescope.analysis.diagnosis.whatif import whatif
from moescope.analysis.report import Report, counted
from moescope.analysis.selection import Selection
from moescope.analysis.sources.source import Source
from moescope.analysis.timeline.diff import diff
from moescope.analysis.training.validate import validate
from moescope.dashboard import charts
from moescope.dashboard.charts import Row
from moescope.dashboard.markup import Tile, Tone
from moescope.dashboard.panel import Panel, Question, ask
from moescope.dashboard.text import distinct_names, number

_CHANGES = {
    "faster": charts.BLUE, "vanished": charts.SKY, "slower": charts.RED, "appeared": charts.ORANGE,
    "noise": charts.PALE, "same": charts.GREY, "no verdict": charts.GRID,
}  # fmt: skip


def speed(a: Source, b: Source, where: Selection, force: bool = False) -> Panel:
    def draw(report: Report) -> go.Figure:
        rows = report.rows
        units = " or ".join(dict.fromkeys(row["per"] for row in rows))
        names = [
            row["name"] if row["kind"] == "step" else f"{row['kind']} · {name}"
            for row, name in zip(rows, distinct_names([row["name"] for row in rows], 40), strict=True)
        ]
        drawn = charts.ranking(
            rows, [row["name"] for row in rows], "change_ms", f"Change from A to B (ms per {units})",
            [row["verdict"] or "no verdict" for row in rows], _CHANGES,
        )  # fmt: skip
        reach = max(abs(row["change_ms"]) for row in rows) * 1.3 or 1
        return drawn.update_layout(yaxis=charts.rows_axis(names, 50), xaxis_range=[-reach, reach], margin_r=12)

    about = "The largest changes by stage, range and kernel. Noise is a change that steps of one source differ by too."
    return Panel("What changed", about, ask("diff", diff, a, b, where, top=8, force=force), draw)


def speed_verdict(report: Report) -> tuple[Tone, str, str]:
    """Green only for equal work that is faster by more than a known noise."""
    whole = report.rows[0]
    tones: dict[str, Tone] = {"faster": "good", "slower": "bad"}
    if whole["verdict"] is not None and whole["noise_ms"] is None:
        times = f"A {whole['per']} takes {number(whole['a_ms'])} ms in A and {number(whole['b_ms'])} ms in B."
        return "plain", "Too little to tell a change from noise.", f"{times} That takes two on each side."
    return tones.get(whole["verdict"], "plain"), report.headline, ""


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
            traces, "Step", "Loss (nats per token)", hovermode="x unified", xaxis=charts.whole_ticks(steps)
        )
        if departed := [step for step, departs in zip(steps, columns["departs"], strict=True) if departs]:
            drawn.add_vline(departed[0], line={"color": charts.RED, "width": 1}, annotation_text=" first departure")
        return drawn

    about = "Runs train alike if loss and gradient norm stay within a tolerance of each other at every shared step."
    return Panel(
        "Loss, step by step", about, ask("validate", validate, a, b, Selection(step=where.step), top=400), draw
    )


def loss_verdict(report: Report) -> tuple[Tone, str, str]:
    return ("good", "PASS.", report.headline) if report.passed else ("bad", "FAIL.", report.headline)


def prediction(source: Source, where: Selection, changes: Sequence[str]) -> Panel:
    def draw(report: Report) -> go.Figure:
        (row,) = report.rows
        kinds = {"measured": charts.GREY, "predicted": charts.BLUE}
        rows = [{"step_ms": row[f"{kind}_ms"]} for kind in kinds]
        return charts.ranking(rows, list(kinds), "step_ms", "Step time (ms)", list(kinds), kinds)

    about = "The measured step, and the same step replayed under the change."
    question = ask("whatif", whatif, source, Selection(step=where.step), changes=list(changes))
    return Panel("Prediction", about, question, draw)


def prediction_tiles(row: Row) -> list[Tile]:
    kind = "an extrapolation" if row["extrapolated"] else "a prediction"
    tiles = [
        Tile("Measured step", number(row["measured_ms"]), "ms"),
        Tile("Predicted step", number(row["predicted_ms"]), "ms", f"{kind}, on {counted(row['ranks'], 'rank')}"),
        Tile("Change", f"{row['change_pct']:+.1f}", "%", "below 0 is faster"),
    ]
    waits = {"bubble_ms": "Predicted bubble", "exposed_comm_ms": "Exposed communication"}
    return tiles + [
        Tile(name, number(row[key]), "ms", "predicted") for key, name in waits.items() if row[key] is not None
    ]


def placements(question: Question, proposed: str) -> Panel:
    def column(report: Report) -> str:
        """A single summed count has no held-out batches."""
        return "fitted_imbalance" if report.table["held_out_imbalance"].null_count else "held_out_imbalance"

    def draw(report: Report) -> go.Figure:
        names = report.table["placement"].to_pylist()
        groups = ["proposed" if name == proposed else "baselines" for name in names]
        colours = {"baselines": charts.PALE, "proposed": charts.BLUE}
        batches = "unseen batches" if column(report) == "held_out_imbalance" else "these counts"
        axis = f"Busiest rank's load on {batches} (× the mean)"
        drawn = charts.ranking(report.rows, names, column(report), axis, groups, colours)
        return drawn.add_vline(1, line_width=1, line_color=charts.GREY)

    about = (
        "`by_mean` packs by mean load, and `by_covariance` also separates experts that surge together. `eplb` and "
        "`with_copies` also give each rank copies. 1 is even."
    )
    return Panel("Before and after", about, question, draw)
