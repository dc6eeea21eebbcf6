"""The GPU runs out of work between many launch calls, each of them short."""

from moescope.analysis.costs.model import CostModel
from moescope.analysis.costs.pricing import ORDINARY_PCT, Cost, Removal
from moescope.analysis.diagnosis.cause import Case, Cause
from moescope.analysis.diagnosis.evidence import (
    GROUPED_GEMM,
    NEEDS_LAUNCHES,
    in_host_time,
    is_compiled,
    loops_over_experts,
    priced,
    rank_words,
    uses_graphs,
)
from moescope.analysis.diagnosis.finding import Finding, larger_micro_batch, ms, valid_changes
from moescope.analysis.report import counted


def removes(case: Case, model: CostModel) -> Removal | None:
    # The profiler itself slows each launch, which opens gaps of several percent in a job that has none without it.
    return None if model.host.launches is None else Removal(model.host.launches, ORDINARY_PCT)


def describe(case: Case, cost: Cost) -> list[Finding]:
    step, config, rank = cost.step, case.source.config, cost.main("rank")
    ask, owner = in_host_time(step, rank, "launches"), step.graph.pieces.rank[cost.share.pieces]
    calls = (len(owner) / len(step.graph.ranks) if rank is None else (owner == rank).sum()) / len(step.times.step)
    evidence = (
        f"The host of {rank_words(rank)} takes {ms(ask.value)} {step.period} for "
        f"{counted(round(calls), 'launch call')}, and the GPU runs out of work meanwhile."
    )
    remedies = [] if is_compiled(step) else ["torch.compile"]
    remedies += ["more of the step inside its graph" if uses_graphs(step) else "CUDA graphs", "a larger batch"]
    action = f"Launch fewer and larger kernels: {', '.join(remedies)}. Recording stacks or shapes also slows the host."
    if loops_over_experts(step):
        action = f"{GROUPED_GEMM} {action}"
    elif rank is not None and len(step.graph.ranks) > 1:
        action = f"Only rank {rank}'s host is so slow: check its CPU affinity and the other processes on its cores."
    changes = valid_changes(config, {"train.compile": True}, larger_micro_batch(config))
    return [priced(cost, evidence, action, ask, changes=changes)]


CAUSE = Cause(name="launch_bound", meaning=__doc__, needs=NEEDS_LAUNCHES, removes=removes, describe=describe)
