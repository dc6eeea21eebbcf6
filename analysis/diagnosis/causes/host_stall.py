"""The host stops launching for long stretches."""

import re
from dataclasses import replace

import numpy as np

from moescope.analysis.costs.host import idle_ns, stalled_in
from moescope.analysis.costs.model import CostModel
from moescope.analysis.costs.pricing import NOTABLE_PCT, Cost, Removal
from moescope.analysis.costs.ranks import split_by_rank
from moescope.analysis.diagnosis.cause import Case, Cause
from moescope.analysis.diagnosis.evidence import NEEDS_LAUNCHES, in_host_time, inside, priced, rank_words, short_name
from moescope.analysis.diagnosis.finding import Finding, ms

_ADVICE = {
    r"^(e?poll|p?select|sem_|pthread_cond|futex|p?read|recv|accept|wait)": (
        "It waits there for another process or thread, most often the data loader's workers. Load further ahead with "
        "more of them, and put a range named `data` around the loader to be sure."
    ),
    r"sleep": "Find what sleeps there.",
    r"GraphLaunch": (
        "A large graph takes long to launch, above all under a profiler. Launch it while the GPU still has work, or "
        "fuse its kernels."
    ),
    r"^(cuda|cu|hip)\w*Launch": (
        "A kernel's first launch loads it, and a profiler may empty its buffers in any launch. Capture more and later "
        "steps. If they stall too, look for shapes that keep changing."
    ),
}


def removes(case: Case, model: CostModel) -> Removal | None:
    return None if model.host.stalls is None else Removal(model.host.stalls)


def describe(case: Case, cost: Cost) -> list[Finding]:
    """A finding for each rank whose own stalls cost much, or one for all where they stall alike."""
    step, graph = cost.step, cost.step.graph
    owner = graph.pieces.rank[cost.share.pieces]
    stalled_ms = step.per_step_ms(np.bincount(owner, idle_ns(step, cost.share), len(graph.layout.node)))
    least_ms = NOTABLE_PCT / 100 * step.measured_ms
    # A stall that the GPU works through is no evidence. A rank stands out if it idles twice as long as quicker ones.
    usual_ms = np.quantile(stalled_ms[graph.ranks], 0.25, method="lower")
    stands_out = stalled_ms > usual_ms + max(usual_ms, least_ms)
    if not stands_out.any() or 2 * stands_out.sum() > max(len(graph.ranks), 16):
        return [_finding(cost, cost.main("rank"))]
    # The other ranks' stalls are ordinary, and what they add is divided among those that stand out.
    costs = split_by_rank(step, cost.share, cost.after, stalled_ms * stands_out)
    ranks = sorted(np.flatnonzero(stands_out).tolist(), key=lambda rank: -costs[rank])
    return [_finding(replace(cost, cost_ms=costs[rank], share=cost.share.only(owner == rank)), rank) for rank in ranks]


def _finding(cost: Cost, rank: int | None) -> Finding:
    step, ask = cost.step, in_host_time(cost.step, rank, "stalls", "gpu_idle_ms")
    places = stalled_in(step, cost.share)
    name, _, longest_ns = places[0]
    share = longest_ns / sum(ns for _, _, ns in places)
    count, longest = len(cost.share.pieces), ms(cost.share.work.max() / 1e6)
    stalls = f"once, for {longest}" if count == 1 else f"{count:,} times in all, for up to {longest}"
    evidence = (
        f"The GPU of {rank_words(rank)} idles for {ms(ask.value)} {step.period} while its host stalls {stalls}. "
        f"{share:.0%} of that time the host is {inside(name)}."
    )
    action = next((advice for pattern, advice in _ADVICE.items() if re.search(pattern, name or "")), None)
    tools = "`py-spy record` shows Python's stack, and nsys --trace=osrt the system calls."
    if share < 0.5:
        action = f"Stalls in no one place come from garbage collection, or from other work on the host's cores. {tools}"
    elif name is None:
        action = (
            "The capture does not show whether it loads a batch, logs, collects garbage or is kept from its core. Put "
            f"a range named `data` around the loader. {tools}"
        )
    elif action is None:
        action = f"Find what takes so long in {short_name(name)}. {tools}"
    return priced(cost, evidence, action, ask, rank=rank)


CAUSE = Cause(name="host_stall", meaning=__doc__, needs=NEEDS_LAUNCHES, removes=removes, describe=describe)
