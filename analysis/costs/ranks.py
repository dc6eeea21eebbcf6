"""What each rank costs the step: its part of what the replay gains without the time that it takes above its peers."""

from collections.abc import Sequence

import numpy as np

from moescope.analysis.costs.model import CostModel
from moescope.analysis.costs.pricing import Removal, durations_without, ms_without
from moescope.analysis.sources.grouping import GroupBy
from moescope.analysis.step.graph import Durations, Share
from moescope.analysis.step.pieces import Role
from moescope.analysis.step.step import Step


def split_by_rank(
    step: Step, share: Share, after: Sequence[Removal] = (), weight: np.ndarray | None = None
) -> np.ndarray:
    """Each rank's part of the gain from removing a share, in milliseconds. The one with most of it is removed first.

    Ranks that hide each other's cost, as those of one node do, divide their joint gain by their `weight`, which is by
    default their part of the share.
    """
    owner = step.graph.pieces.rank[share.pieces]
    weight = np.bincount(owner, share.total, len(step.graph.layout.node)) if weight is None else weight
    ranks = np.argsort(-weight, kind="stable")[: (weight > 0).sum()]
    base, tiers = durations_without(step, after), list[tuple[np.ndarray, float]]()
    step_ms, done = ms_without(step, after, base), 0
    while done < len(ranks):
        until = done + 1 if done < 4 else 4 * done  # Each replay of a wide job takes long.
        removed = share if until >= len(ranks) else share.only(np.isin(owner, ranks[:until]))
        shorter_ms = ms_without(step, after, base.without(removed))
        tier, gain_ms = ranks[done:until], step_ms - shorter_ms
        while tiers and tiers[-1][1] / len(tiers[-1][0]) < gain_ms / len(tier):
            above, above_ms = tiers.pop()
            tier, gain_ms = np.append(above, tier), above_ms + gain_ms
        tiers.append((tier, gain_ms))
        step_ms, done = shorter_ms, until
    costs = np.zeros(len(weight))
    for tier, gain_ms in tiers:
        costs[tier] = max(gain_ms, 0) * weight[tier] / weight[tier].sum()
    return costs


def slow_rank_costs(step: Step, after: Sequence[Removal] = ()) -> np.ndarray:
    devices, graph = step.derived(CostModel).devices, step.graph
    lost = np.bincount(graph.pieces.rank[devices.excess.pieces], devices.excess.work, len(graph.layout.node))
    is_slow = np.isin(np.arange(len(lost)), [slow.rank for slow in devices.slow])
    return split_by_rank(step, devices.excess, after, np.maximum(lost, 1) * is_slow)


def rank_costs(step: Step) -> np.ndarray:
    """By rank. Slow ranks are priced first, and then all that any rank takes longer than its peers, steadily or not."""
    graph, slow = step.graph, Removal(step.derived(CostModel).devices.excess)
    durations = durations_without(step, [slow])
    late, costs = _above_peers(step, durations), slow_rank_costs(step)
    late = late.only(costs[graph.pieces.rank[late.pieces]] == 0)
    # A rank that is never on the longest chain delays nobody.
    critical = late.only(np.isin(late.pieces, graph.longest_chain(durations)[0]))
    weight = np.bincount(graph.pieces.rank[critical.pieces], critical.total, len(costs))
    return costs + split_by_rank(step, late.only(weight[graph.pieces.rank[late.pieces]] > 0), [slow], weight)


def _above_peers(step: Step, durations: Durations) -> Share:
    graph, pieces = step.graph, step.graph.pieces
    pp_stage = graph.layout.pp_stage[pieces.rank]
    # The host's time and the gaps are compared as wholes, and compute stage by stage.
    stage, layer = (np.where(pieces.computes, label, -2) for label in (pieces.stage, pieces.layer))
    is_own = ~pieces.communicates & (pieces.role != Role.APART)
    above = []
    for times, keys in ((durations.work * is_own, [pieces.role, stage, layer]), (np.maximum(durations.gap, 0), [])):
        operations = GroupBy(pieces.step, pp_stage, *keys)
        of_rank = GroupBy(operations.ids, pieces.rank)
        totals, peers = of_rank.sum(times), GroupBy(operations.ids[of_rank.first])
        share = np.maximum(1 - peers.quantile(totals)[peers.ids] / np.maximum(totals, 1), 0)
        above.append(times * share[of_rank.ids])
    late = Share(np.arange(len(pieces)), *above)
    return late.only(late.total > 0)
