"""Two sources side by side, and what a change would bring."""

from collections.abc import Sequence

import plotly.graph_objects as go

from moescope.analysis.diagnosis.whatif import whatif
from moescope.analysis.report import Report
from moescope.analysis.selection import Selection
from moescope.analysis.sources.source import Source
from moescope.analysis.timeline.diff import diff
from moescope.analysis.training.validate import validate
from moescope.dashboard import charts
from moescope.dashboard.charts import Row
from moescope.dashboard.markup import Tile, Tone
from moescope.dashboard.panel import Panel, Question, ask
from moescope.dashboard.text import distinct_names, number, shorten

_CHANGES = {
    "faster": charts.BLUE, "vanished": charts.SKY, "slower": charts.RED, "appeared": charts.ORANGE,
    "noise": charts.PALE, "same": charts.GREY, "unequal work": charts.GRID,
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
            [row["verdict"] or "unequal work" for row in rows], _CHANGES,
        )  # fmt: skip
        reach = max(abs(row["change_ms"]) for row in rows) * 1.15 or 1
        return drawn.update_layout(yaxis=charts.rows_axis(names, 50), xaxis_range=[-reach, reach], margin_r=12)

    def state(report: Report) -> str:
        if not (changed := [row for row in report.rows[1:] if row["verdict"] not in (None, "noise", "same")]):
            return "No part changed by more than noise."
        row = max(changed, key=lambda row: abs(row["change_ms"]))
        return f"The largest change is in {shorten(row['name'], 60)}: {row['change_ms']:+.4g} ms per {row['per']}."

    about = "The largest changes by stage, range and kernel. Noise is a change that steps of one source differ by too."
    return Panel("What changed", about, ask("diff", diff, a, b, where, top=8, force=force), draw, state)


def speed_verdict(report: Report) -> tuple[Tone, str, str]:
    """Green only for equal work that is faster by more than a known noise."""
    first = report.rows[0]
    unit = first["per"]
    times = f"The {unit} takes {number(first['a_ms'])} ms in A and {number(first['b_ms'])} ms in B"
    if first["verdict"] is None:
        return "plain", "Not compared: the two hold unequal work.", "Single calls are compared below."
    if first["noise_ms"] is None:
        return "plain", "Too little to tell a change from noise.", f"{times}. That takes two {unit}s on each side."
    times += f"; noise is ±{number(first['noise_ms'])} ms."
    if first["verdict"] not in ("faster", "slower") or first["change_pct"] is None:
        return "plain", "No change beyond noise.", times
    faster = first["verdict"] == "faster"
    head = f"B's {unit} is {abs(first['change_pct']):.1f}% {'shorter' if faster else 'longer'}."
    return "good" if faster else "bad", head, times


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

    def state(report: Report) -> str:
        row = max(report.rows, key=lambda row: abs(row["a_loss"] - row["b_loss"]))
        return (
            f"The losses lie furthest apart at step {row['step']}: {number(row['a_loss'])} and {number(row['b_loss'])}."
        )

    about = "Runs train alike if loss and gradient norm stay within a tolerance of each other at every shared step."
    return Panel(
        "Loss, step by step", about, ask("validate", validate, a, b, Selection(step=where.step), top=400), draw, state
    )


def loss_verdict(report: Report) -> tuple[Tone, str, str]:
    return ("good", "PASS.", report.notes[0]) if report.passed else ("bad", "FAIL.", report.notes[0])


def prediction(source: Source, where: Selection, changes: Sequence[str]) -> Panel:
    def draw(report: Report) -> go.Figure:
        (row,) = report.rows
        kinds = {"measured": charts.GREY, "replayed": charts.PALE, "predicted": charts.BLUE}
        rows = [{"step_ms": row[f"{kind}_ms"]} for kind in kinds]
        return charts.ranking(rows, list(kinds), "step_ms", "Step time (ms)", list(kinds), kinds)

    def state(report: Report) -> str:
        (row,) = report.rows
        return f"The step would take {number(row['predicted_ms'])} ms in place of {number(row['measured_ms'])} ms."

    about = "The measured times, replayed under the change. The replay without it shows how far to trust the model."
    question = ask("whatif", whatif, source, Selection(step=where.step), changes=list(changes))
    return Panel("Prediction", about, question, draw, state)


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

    def state(report: Report) -> str:
        rows = {row["placement"]: row for row in report.rows}
        before, after = rows.get("current", rows["default"]), rows[proposed]
        sentence = f"The imbalance goes from {before[column(report)]:.3f} to {after[column(report)]:.3f}."
        if more := after.get("more_experts_pct"):
            memory = f", or {number(after['memory_mb'])} MB" if after["memory_mb"] else ""
            sentence += f" A rank holds {more:.0f}% more experts{memory}."
        return sentence

    about = (
        "`by_mean` packs by mean load, and `by_covariance` also separates experts that surge together. `eplb` and "
        "`with_copies` also give each rank copies. 1 is even."
    )
    return Panel("Before and after", about, question, draw, state)
