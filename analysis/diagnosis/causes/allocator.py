"""The priced part of `memory_pressure`: the host waits while the driver allocates and frees memory."""

from moescope.analysis.costs.model import CostModel
from moescope.analysis.costs.pricing import Cost, Removal
from moescope.analysis.diagnosis.cause import Case
from moescope.analysis.diagnosis.evidence import in_host_time, priced, rank_words
from moescope.analysis.diagnosis.finding import Finding, ms
from moescope.analysis.step.times import ALLOCATOR_CALLS

_CALLS = """
    SELECT count(*) FILTER (contains(name, 'Free')) AS frees, count(*) - frees AS allocations
    FROM calls WHERE regexp_matches(name, $allocator) AND (len($steps) = 0 OR EXISTS (
        FROM steps WHERE list_contains($steps, step) AND steps.rank = calls.rank
        AND calls.start_ns BETWEEN steps.start_ns AND steps.end_ns))"""


def removes(case: Case, model: CostModel) -> Removal | None:
    # During start-up the allocator is still filling its cache.
    is_steady = model.step.times.since_ns < 0 or bool(model.step.steps)
    return Removal(model.host.allocator) if model.host.allocator is not None and is_steady else None


def describe(case: Case, cost: Cost) -> list[Finding]:
    rank = cost.main("rank")
    ask = in_host_time(cost.step, rank, "allocator")
    steps, kernels = cost.step.steps, cost.step.graph.pieces.computes.sum()
    (calls,) = case.source.query(["calls", "steps"], _CALLS, allocator=ALLOCATOR_CALLS, steps=steps).to_pylist()
    evidence = (
        f"The host of {rank_words(rank)} waits {ms(ask.value)} {cost.step.period} for the driver, which allocates "
        f"{calls['allocations']:,} times and frees {calls['frees']:,} times in all."
    )
    if 10 * min(calls["allocations"], calls["frees"]) > kernels:
        evidence += " So nearly every tensor goes to the driver: no pool keeps freed memory."
        action = (
            "Switch the caching allocator on: unset PYTORCH_NO_CUDA_MEMORY_CACHING or PYTORCH_NO_HIP_MEMORY_CACHING. "
            "Outside PyTorch, allocate from a pool."
        )
    elif calls["frees"]:
        action = (
            "The allocator gives its cache back and fills it again. Remove any torch.cuda.empty_cache() from the loop. "
            "Otherwise memory is fragmented or nearly full: set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
        )
    else:
        action = "Its cache still grows. If it does in a later capture too, shapes vary or memory leaks."
    return [priced(cost, evidence, action, ask)]
