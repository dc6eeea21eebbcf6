"""Evidence and advice for when a rank steadily takes longer than its peers over the same work."""

from dataclasses import replace
from typing import Any

from moescope.analysis.diagnosis.finding import Ask, Finding, ms
from moescope.analysis.diagnosis.pricing import Cost
from moescope.analysis.live.hosts import describe_rank, host_of
from moescope.analysis.prediction.fixes import Fixes
from moescope.analysis.prediction.rank_costs import slow_nodes, slow_rank_costs
from moescope.analysis.selection import spans_text
from moescope.analysis.sources.source import Source
from moescope.analysis.step.peers import SlowRank

# The cores of a shared CPU differ by several percent, and so do layers that are only built alike. GPUs that run the
# very same layers are compared more finely.
SHARE_PCT, STAGE_PEERS_SHARE_PCT = 8, 3
FAULTY = 0.15  # A GPU that is this much slower than its twins is named, even where something else hides its cost.


def least_pct(fixes: Fixes) -> float:
    certain = [slow.slower for slow in fixes.slow_ranks if slow.has_stage_peers and not fixes.graph.on_cpu]
    if not certain:
        return SHARE_PCT
    return 0 if max(certain) >= FAULTY else STAGE_PEERS_SHARE_PCT


def describe(cost: Cost, source: Source) -> list[Finding]:
    """A finding for each slow rank."""
    nodes, found = slow_nodes(cost.fixes), []
    for together in slow_rank_costs(cost.fixes, cost.after, cost.cost_ms):
        for slow, cost_ms in together.shares():
            rank_cost = replace(cost, cost_ms=cost_ms, share=slow.excess)
            evidence, action = _evidence(rank_cost, slow, source), _action(slow)
            node = int(cost.graph.layout.node[slow.rank])
            if node in nodes:
                mates = spans_text(rank for rank in cost.graph.ranks.tolist() if cost.graph.layout.node[rank] == node)
                evidence += f" So does every rank of its node, {mates}."
                action = f"Drain the node of ranks {mates}, and check its cooling, its power supply and its other jobs."
            if len(together.ranks) > 1:
                ranks = spans_text((other.rank for other in together.ranks), most=8)
                evidence += f" Ranks {ranks} hide each other's cost, so they share the {ms(together.cost_ms)} of all."
            host = host_of(source, slow.rank, next(iter(cost.graph.steps), None))
            fields: dict[str, Any] = rank_cost.fields() | {"rank": slow.rank, "host": host}
            found.append(
                Finding(
                    cause="slow_rank", evidence=evidence, action=action, ask=Ask("stragglers", cost.where), **fields
                )
            )
    return found


def _evidence(cost: Cost, slow: SlowRank, source: Source) -> str:
    name = describe_rank(source, slow.rank, next(iter(cost.graph.steps), None))
    who, excess = f"R{name[1:]}", ms(cost.graph.per_step_ms(slow.excess.total.sum()))
    if slow.on_host:
        return f"{who} stands idle for its host, which takes {excess} more than its peers' hosts {cost.graph.period}."
    stage, most = next(iter(cost.by("stage").items()), (None, 0.0))
    layer = cost.main("layer")
    largest = "" if stage is None else f" The largest part is {stage} ({ms(most)})"
    largest += "" if stage is None else "." if layer is None else f", nearly all in layer {layer}."
    work = "the same work" if slow.has_stage_peers else "layers that are built alike"
    times = f"{1 + slow.slower:.2f}×"
    return f"{who} steadily takes {times} its peers' time over {work}, {excess} more {cost.graph.period}.{largest}"


def _action(slow: SlowRank) -> str:
    if slow.on_host:
        return (
            f"Check rank {slow.rank}'s host: CPU affinity, other processes on its cores, and code that only this rank "
            "runs, such as logging."
        )
    return (
        f"Check rank {slow.rank}'s device and host: clocks, temperature and power cap, other processes on its cores, "
        "CPU affinity. Move the rank to another device; if it stays slow, the cause is code that only this rank runs."
    )
