"""Before launch: the fastest meshes that fit."""

from collections.abc import Sequence
from pathlib import Path

import plotly.graph_objects as go

from moescope.analysis.prediction.estimate import plan
from moescope.analysis.report import Report
from moescope.dashboard import charts
from moescope.dashboard.charts import Row
from moescope.dashboard.panel import Panel, Question, command

MESHES = 8


def meshes(model: str | Path, device: str, gpus: int | None, changes: Sequence[str]) -> Panel:
    def draw(report: Report) -> go.Figure:
        rows = report.rows
        groups = ["first choice", *["others"] * (len(rows) - 1)]
        colours = {"first choice": charts.BLUE, "others": charts.PALE}
        names = [mesh_name(row) for row in rows]
        drawn = charts.ranking(rows, names, "tokens_per_s", f"Predicted on {device} (tokens/s)", groups, colours, 70)
        drawn.update_traces(text=None)
        for place, row in enumerate(rows):
            span = [row["low_tokens_per_s"], row["high_tokens_per_s"]]
            drawn.add_trace(charts.line(span, [place, place], "range", charts.GREY, showlegend=not place))
        return drawn.update_layout(margin_r=12)

    shown = command("estimate", str(model), fit=device, gpus=gpus, top=MESHES, changes=list(changes))
    name = model.name if isinstance(model, Path) else None  # An upload's folder means nothing where the job will run.
    question = Question(shown, (), lambda: plan(model, changes, device, gpus, top=MESHES, name=name))
    about = "A prediction from the model's sizes and the device's peaks, not a measurement. The line is its range."
    return Panel("The fastest meshes that fit", about, question, draw)


def mesh_name(row: Row) -> str:
    axes = " × ".join(f"{axis} {row[axis]}" for axis in ("pp", "dp", "cp", "ep") if row[axis] > 1) or "one GPU"
    return axes if row["recompute"] == "none" else f"{axes}, recomputing {row['recompute']}"
