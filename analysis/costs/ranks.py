"""What each rank costs the step: its part of what the replay gains without the time that it takes above its peers."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from moescope.analysis.costs.model import CostModel
from moescope.analysis.costs.pricing import Removal, durations_without, ms_without
from moescope.analysis.sources.grouping import GroupBy
from moescope.analysis.step.pieces import Role
from moescope.analysis.step.replay import Durations, Share
from moescope.analysis.step.step import Step


class _Tier(NamedTuple):
    """Ranks that are removed together."""

    ranks: np.ndarray
    gain_ms: float

    @property
    def per_rank_ms(self) -> float:
        return self.gain_ms / len(self.ranks)


def split_by_rank(step: Step, share: Share, after: Sequence[Removal], weight: np.ndarray) -> np.ndarray:
    """Each rank's part of the gain from removing a share, in milliseconds. The one of most weight is removed first.

    Ranks that hide each other's cost, as those of one node do, divide their joint gain by their weights.
    """
    owner = step.graph.pieces.rank[share.pieces]
    ranks = np.argsort(-weight, kind="stable")[: (weight > 0).sum()]
    base = durations_without(step, after)
    step_ms, done = ms_without(step, after, base), 0
    tiers: list[_Tier] = []
    while done < len(ranks):
        until = done + 1 if done < 4 else 4 * done  # Each replay of a wide job takes long.
        removed = share if until >= len(ranks) else share.only(np.isin(owner, ranks[:until]))
        shorter_ms = ms_without(step, after, base.without(removed))
        tier = _Tier(ranks[done:until], step_ms - shorter_ms)
        while tiers and tiers[-1].per_rank_ms < tier.per_rank_ms:
            above = tiers.pop()
            tier = _Tier(np.append(above.ranks, tier.ranks), above.gain_ms + tier.gain_ms)
        tiers.append(tier)
        step_ms, done = shorter_ms, until
    costs = np.zeros(len(weight))
    for members, gain_ms in tiers:
        shares = weight[members] / weight[members].sum()
        costs[members] = shares * max(gain_ms, 0)
    return costs


def slow_rank_costs(step: Step, after: Sequence[Removal] = ()) -> np.ndarray:
    devices, graph = step.derived(CostModel).devices, step.graph
    lost = np.bincount(graph.pieces.rank[devices.excess.pieces], devices.excess.work, len(graph.layout.node))
    is_slow = np.isin(np.arange(len(lost)), list(devices.slow_ranks))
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
    has_weight = weight[graph.pieces.rank[late.pieces]] > 0
    return costs + split_by_rank(step, late.only(has_weight), [slow], weight)


def _above_peers(step: Step, durations: Durations) -> Share:
    pieces = step.graph.pieces
    # The host's time and the gaps are compared as wholes, and compute stage by stage.
    stage, layer = (np.where(pieces.computes, label, -2) for label in (pieces.stage, pieces.layer))
    is_own = ~pieces.communicates & (pieces.role != Role.APART)

    def above_median(times: np.ndarray, *keys: np.ndarray) -> np.ndarray:
        operations = pieces.group_by("step", "pp_stage", *keys)
        of_rank = GroupBy(operations.ids, pieces.rank)
        totals, peers = of_rank.sum(times), GroupBy(operations.ids[of_rank.first])
        usual = peers.quantile(totals)[peers.ids]
        share = np.maximum(1 - usual / np.maximum(totals, 1), 0)
        return times * share[of_rank.ids]

    work = above_median(durations.work * is_own, pieces.role, stage, layer)
    late = Share(np.arange(len(pieces)), work, above_median(np.maximum(durations.gap, 0)))
    return late.only(late.total > 0)
