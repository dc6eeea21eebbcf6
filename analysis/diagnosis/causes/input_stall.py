"""The step waits for its batch."""

from moescope.analysis.costs.model import CostModel
from moescope.analysis.costs.pricing import Cost, Removal
from moescope.analysis.diagnosis.cause import Case, Cause
from moescope.analysis.diagnosis.evidence import in_host_time, in_stages, priced, rank_words
from moescope.analysis.diagnosis.finding import Finding, ms


def removes(case: Case, model: CostModel) -> Removal | None:
    return None if model.host.loader is None else Removal(model.host.loader)


def describe(case: Case, cost: Cost) -> list[Finding]:
    step, rank = cost.step, cost.main("rank")
    if step.record == "timing":
        ask = in_stages(step, rank, stage=cost.largest("stage"))
    else:
        ask = in_host_time(step, rank, "loader")
    action = "Put tokenized data on a local disk, and load ahead of the step in more worker processes."
    if rank is not None and len(step.graph.ranks) > 1:
        action = f"Look at the storage and the network of rank {rank}'s node. {action}"
    evidence = f"{rank_words(rank).capitalize()} waits {ms(ask.value)} {step.period} for its batch."
    if rank is None and cost.cost_ms > 2 * ask.value:
        evidence += " The ranks' batches are late in turn, and each time all wait."
    return [priced(cost, evidence, action, ask)]


NEEDS = "a stage or range named for data loading"
CAUSE = Cause(name="input_stall", meaning=__doc__, needs=NEEDS, removes=removes, describe=describe)
