"""The host waits for the GPU, whose queue is then empty."""

from moescope.analysis.costs.host import stalled_in
from moescope.analysis.costs.model import CostModel
from moescope.analysis.costs.pricing import Cost, Removal
from moescope.analysis.diagnosis.cause import Case, Cause
from moescope.analysis.diagnosis.evidence import (
    GROUPED_GEMM,
    NEEDS_LAUNCHES,
    in_host_time,
    inside,
    loops_over_experts,
    priced,
    rank_words,
    short_name,
)
from moescope.analysis.diagnosis.finding import Finding, ms
from moescope.analysis.report import counted
from moescope.analysis.step.launches import STALL_NS


def removes(case: Case, model: CostModel) -> Removal | None:
    return None if model.host.syncs is None else Removal(model.host.syncs)


def describe(case: Case, cost: Cost) -> list[Finding]:
    step, rank, caller = cost.step, cost.main("rank"), short_name(cost.largest("name"))
    ask = in_host_time(step, rank, "syncs")
    evidence = (
        f"After it has waited for the GPU, the host of {rank_words(rank)} takes {ms(ask.value)} {step.period} to "
        f"launch again. Of {counted(len(cost.share.pieces), 'such gap')}, those before {caller} take longest."
    )
    action = (
        f"Find what reads a value back just before {caller}: .item(), .tolist(), .cpu(), nonzero, or a branch on a "
        "tensor. Keep the value on the device, or read it a step later."
    )
    long = cost.share.only(cost.share.work > STALL_NS)
    if long.work.sum() > cost.share.work.sum() / 2:
        evidence += f" Most of that time is in gaps of over 1 ms, above all {inside(stalled_in(step, long)[0][0])}."
        action += " It gains as much to shorten what the host does in those gaps."
    return [priced(cost, evidence, f"{GROUPED_GEMM} {action}" if loops_over_experts(step) else action, ask)]


CAUSE = Cause(name="host_sync", meaning=__doc__, needs=NEEDS_LAUNCHES, removes=removes, describe=describe)
