"""What several causes share: a priced finding, the questions that show its figure, and what the job already does."""

import re
from typing import Any

import numpy as np

from moescope.analysis.costs.pricing import Cost
from moescope.analysis.diagnosis.finding import Ask, Figure, Finding
from moescope.analysis.report import Report
from moescope.analysis.selection import Selection
from moescope.analysis.step.pieces import Role
from moescope.analysis.step.step import Step
from moescope.analysis.timeline.breakdown import host_breakdown
from moescope.analysis.timeline.kernels import heavy_kernels
from moescope.analysis.timeline.stages import grouped_stages, has_stages

NEEDS_LAUNCHES = "a GPU capture with the host's launches"
GROUPED_GEMM = (
    "The experts run one after another, each with its own matrix products: run a layer's experts as one grouped GEMM."
)


def priced(cost: Cost, evidence: str, action: str, ask: Ask, **fields: Any) -> Finding:
    """It names the rank and the layer that hold most of the cost, unless `fields` say otherwise."""
    known: dict[str, Any] = {
        "cost_ms": cost.cost_ms,
        "share_pct": cost.share_pct,
        "rank": cost.main("rank"),
        "layer": cost.main("layer"),
    }
    return Finding(cause=cost.cause, evidence=evidence, action=action, ask=ask, **known | fields)


def figure_in(report: Report, column: str, **row: object) -> Figure:
    matching = (found for found in report.rows if all(found[key] == value for key, value in row.items()))
    return Figure(column, sum(found[column] or 0 for found in matching), row)


def in_stages(step: Step, rank: int | None, column: str = "per_step_ms", **row: object) -> Ask:
    """The step's parts, on one rank or on the mean one."""
    stages = grouped_stages(step.source, Selection(step.where.step, rank), ["stage"])
    return ask_stages(step, rank, figure_in(stages, column, **row))


def ask_stages(step: Step, rank: int | None, figure: Figure) -> Ask:
    question, by = ("stages", "stage") if has_stages(step.source) else ("replay", "part")
    return Ask(question, Selection(step.where.step, rank), {"by": by}, figure)


def in_host_time(step: Step, rank: int | None, doing: str, column: str = "per_step_ms") -> Ask:
    """What the host's time went to, on one rank or on the mean one."""
    where = Selection(step.where.step, rank)
    return Ask("breakdown", where, {"by": "host"}, figure_in(host_breakdown(step, where), column, doing=doing))


def in_kernels(step: Step, kernel: str) -> Ask:
    figure = figure_in(heavy_kernels(step.source, step.where, top=0), "total_time_ms", kernel_name=kernel)
    return Ask("kernels", step.where, {"top": 0}, figure)


def rank_words(rank: int | None) -> str:
    return "the mean rank" if rank is None else f"rank {rank}"


def short_name(name: str | None) -> str:
    return re.split(r"(?<=\w)[<(]", (name or "an unnamed kernel").removeprefix("void "))[0][:80]


def inside(name: str | None) -> str:
    """Where the host was."""
    return f"in {short_name(name)}" if name else "in no traced range, operator or call"


def uses_graphs(step: Step) -> bool:
    return step.source.query("activity", "FROM activity WHERE contains(launch, 'GraphLaunch') LIMIT 1").num_rows > 0


def is_compiled(step: Step) -> bool:
    return any(re.match(r"triton_(poi|red|per|tem)_fused", name) for name in step.graph.names)


def loops_over_experts(step: Step) -> bool:
    """Whether a layer's experts take many plain matrix products, where a grouped GEMM takes two or three."""
    pieces, classes = step.graph.pieces, np.array([*step.graph.kernel_classes, None])
    products = pieces[(pieces.role == Role.EXPERTS) & (classes[pieces.name] == "gemm")]
    if not len(products) or "grouped_gemm" in classes:
        return False
    # A run of the experts' products ends at the next attention kernel.
    passes = np.cumsum(pieces.computes & (classes[pieces.name] == "attention"))
    layers = products.group_by(passes[products.rows], "rank", "step", "microbatch", "layer", "phase")
    return bool(np.median(layers.count) > 8)
