"""One rank takes longer than its peers over the same work, and they wait for it."""

from dataclasses import replace

from moescope.analysis.costs.devices import CPU_TIMES, SLOWER, SlowRank
from moescope.analysis.costs.model import CostModel
from moescope.analysis.costs.pricing import NOTABLE_PCT, Cost, Removal
from moescope.analysis.costs.ranks import slow_rank_costs
from moescope.analysis.diagnosis.cause import Case, Cause
from moescope.analysis.diagnosis.evidence import priced
from moescope.analysis.diagnosis.finding import Ask, Figure, Finding, ms
from moescope.analysis.live.hosts import describe_rank, host_of
from moescope.analysis.selection import spans_text
from moescope.analysis.step.step import Step
from moescope.analysis.timeline.readings import readings_against_peers


def removes(case: Case, model: CostModel) -> Removal | None:
    devices, step = model.devices, model.step
    if not devices.were_compared:
        return None
    if step.on_cpu or not devices.run_same_layers:  # Cores differ, and so do layers that are only built alike.
        return Removal(devices.excess, NOTABLE_PCT * CPU_TIMES - 2)
    # A GPU that is far slower than its twins is faulty, even where something else hides its cost.
    lost = [(slow.times - 1) * (len(slow.steps) or 1) / len(step.times.step) for slow in devices.slow]
    return Removal(devices.excess, 0 if max(lost, default=0) >= 3 * SLOWER else NOTABLE_PCT / 2)


def describe(case: Case, cost: Cost) -> list[Finding]:
    """A finding for each slow rank."""
    step, slow_ranks = cost.step, cost.model.devices.slow
    alone = slow_rank_costs(step) if cost.after or slow_ranks[1:] else {slow_ranks[0].rank: cost.cost_ms}
    costs = slow_rank_costs(step, cost.after) if cost.after else alone
    owner, nodes = step.graph.pieces.rank[cost.share.pieces], _slow_nodes(step, slow_ranks)
    findings = []
    for slow in sorted(slow_ranks, key=lambda slow: -costs[slow.rank]):
        of_rank = replace(cost, cost_ms=float(costs[slow.rank]), share=cost.share.only(owner == slow.rank))
        evidence, action = _evidence(of_rank, slow), _action(slow.rank)
        if mates := nodes.get(step.graph.layout.node[slow.rank]):
            evidence += f" So does every rank of its node, {mates}."
            action = f"Drain the node of ranks {mates}, and check its cooling, its power supply and its other jobs."
        if alone[slow.rank] != costs[slow.rank]:
            evidence += f" With no other cause removed, it costs {ms(alone[slow.rank])} {step.period}."
        evidence += readings_against_peers(case.source, slow.rank, slow.steps, [other.rank for other in slow_ranks])
        figure = Figure("per_step_ms", float(alone[slow.rank]), {"rank": slow.rank})
        ask = Ask("stragglers", step.where, {"top": 0}, figure)
        began = slow.steps[0] if slow.steps != step.steps else None
        ended = slow.steps[-1] if slow.steps[-1:] != step.steps[-1:] else None
        host = host_of(case.source, slow.rank, next(iter(step.steps), None))
        place = {"rank": slow.rank, "layer": _slow_layer(of_rank, slow), "host": host}
        findings.append(priced(of_rank, evidence, action, ask, step=began, last_step=ended, **place))
    return findings


def _slow_nodes(step: Step, slow_ranks: list[SlowRank]) -> dict[int, str]:
    """The ranks of each node on which all are slow, and about equally."""
    node, found = step.graph.layout.node, {}
    for index in {int(node[slow.rank]) for slow in slow_ranks} - {-1}:
        slower = {slow.rank: slow.times - 1 for slow in slow_ranks if node[slow.rank] == index}
        are_all = len(slower) == (node[step.graph.ranks] == index).sum() > 1
        if are_all and max(slower.values()) <= 4 * min(slower.values()):
            found[index] = spans_text(slower)
    return found


def _evidence(cost: Cost, slow: SlowRank) -> str:
    step, name = cost.step, describe_rank(cost.step.source, slow.rank, next(iter(cost.step.steps), None))
    if slow.steps == step.steps:
        when = "steadily"
    elif slow.steps == step.steps[-len(slow.steps) :]:
        when = f"from step {slow.steps[0]} on"
    else:
        when = f"in steps {spans_text(slow.steps, most=4)}"
    work = "the same work" if cost.model.devices.run_same_layers else "layers that are built alike"
    evidence = f"R{name[1:]} takes {slow.times:.2f}× its peers' time over {work}, {when}."
    stage, stage_ms = next(iter(cost.by("stage").items()), (None, 0.0))
    if stage is not None:
        layer = _slow_layer(cost, slow)
        within = "" if layer is None else f", nearly all in layer {layer}"
        evidence += f" The largest part is {stage} ({ms(stage_ms)} {step.period}){within}."
    return evidence


def _slow_layer(cost: Cost, slow: SlowRank) -> int | None:
    """The one layer that holds most of the loss, if the rank has others."""
    if (layer := cost.main("layer")) is None:
        return None
    pieces = cost.step.graph.pieces
    held = pieces.layer[(pieces.rank == slow.rank) & pieces.computes]
    return layer if ((held >= 0) & (held != layer)).any() else None


def _action(rank: int) -> str:
    return (
        f"Check rank {rank}'s device and host: clocks, temperature and power cap, other processes on its cores, CPU "
        "affinity. Move the rank to another device; if it stays slow, the cause is code that only this rank runs."
    )


NEEDS = "the times of several ranks"
CAUSE = Cause(name="slow_rank", meaning=__doc__, needs=NEEDS, removes=removes, describe=describe)
