"""Memory copies run with no kernel beside them."""

from moescope.analysis.costs.model import CostModel
from moescope.analysis.costs.pricing import Cost, Removal
from moescope.analysis.diagnosis.cause import Case, Cause
from moescope.analysis.diagnosis.evidence import in_stages, priced, rank_words
from moescope.analysis.diagnosis.finding import Finding, ms
from moescope.analysis.step.pieces import Role


def removes(case: Case, model: CostModel) -> Removal | None:
    return Removal(model.all_of(model.graph.pieces.role == Role.COPY)) if model.step.record == "capture" else None


def describe(case: Case, cost: Cost) -> list[Finding]:
    rank, kinds = cost.main("rank"), cost.by("name")
    kind, ask = next(iter(kinds)), in_stages(cost.step, rank, stage="copies")
    action = "Remove the copies (.contiguous(), .clone(), cat) by writing results where they are needed."
    if "HtoD" in kind or "DtoH" in kind:
        action = (
            "Keep on the device what is copied again and again, such as offloaded weights. Copy the rest from pinned "
            "memory on a stream of its own, ahead of its use."
        )
    evidence = (
        f"On {rank_words(rank)}, copies run with no kernel beside them for {ms(ask.value)} {cost.step.period}. "
        f"{kinds[kind] / sum(kinds.values()):.0%} of all copies' time is {kind}."
    )
    return [priced(cost, evidence, action, ask)]


CAUSE = Cause(name="copy_bound", meaning=__doc__, needs="a GPU capture", removes=removes, describe=describe)
