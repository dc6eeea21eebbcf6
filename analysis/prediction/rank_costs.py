"""What each rank costs the step: the replay's gain when it keeps its peers' pace."""

from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from moescope.analysis.prediction.fixes import BUBBLE, Fixes
from moescope.analysis.step.peers import SlowRank, above_peers

MOST_REPLAYS = 6  # Of slow ranks. The least slow are priced together.
NODE_SPREAD = 4  # Ranks whose slow-downs differ by more than this factor have no common cause in their node.
REPLAYED_PIECES = 12_000_000  # All replays of the other ranks together.


class PricedTogether(NamedTuple):
    ranks: list[SlowRank]
    cost_ms: float  # Of all of them.

    def shares(self) -> list[tuple[SlowRank, float]]:
        """Each rank's part of the cost, in proportion to the time that it takes above its peers."""
        excess = np.array([max(slow.excess.total.sum(), 1) for slow in self.ranks])
        return list(zip(self.ranks, (self.cost_ms * excess / excess.sum()).tolist(), strict=True))


class RankCosts(NamedTuple):
    per_step_ms: np.ndarray  # By rank.
    bounded: int  # So many ranks were not replayed, and are given the most that they could cost.


def slow_rank_costs(fixes: Fixes, after: Sequence[str] = (), total_ms: float | None = None) -> list[PricedTogether]:
    """The slowest first, each priced without those above it.

    Ranks that hide each other's cost share it: those of one node, and any whose removal gains less than the next one's.
    """
    graph, tiers = fixes.graph, dict[object, list[SlowRank]]()
    nodes = slow_nodes(fixes)
    for slow in fixes.slow_ranks:
        node = graph.layout.node[slow.rank]
        tiers.setdefault(("node", node) if node in nodes else slow.rank, []).append(slow)
    listed = list(tiers.values())
    if len(listed) > MOST_REPLAYS:
        least_slow = [slow for tier in listed[MOST_REPLAYS - 1 :] for slow in tier]
        listed = [*listed[: MOST_REPLAYS - 1], least_slow]
    if len(listed) == 1 and total_ms is not None:
        return [PricedTogether(listed[0], total_ms)]

    durations, step_ms = fixes.durations(after), fixes.step_ms(after)
    found: list[PricedTogether] = []
    for tier in listed:
        durations = durations.without(*(slow.excess for slow in tier))
        shorter = graph.step_ms(durations) - (fixes.bubble_ms(durations) if BUBBLE in after else 0)
        priced, step_ms = PricedTogether(tier, step_ms - shorter), shorter
        while found and found[-1].cost_ms / len(found[-1].ranks) < priced.cost_ms / len(priced.ranks):
            above = found.pop()
            priced = PricedTogether(above.ranks + priced.ranks, above.cost_ms + priced.cost_ms)
        found.append(priced)
    return [PricedTogether(ranks, max(cost_ms, 0.0)) for ranks, cost_ms in found]


def slow_nodes(fixes: Fixes) -> set[int]:
    """The nodes whose ranks are all slow, and about equally."""
    node, slower = fixes.graph.layout.node, dict[int, list[float]]()
    for slow in fixes.slow_ranks:
        slower.setdefault(int(node[slow.rank]), []).append(slow.slower)
    present = node[fixes.graph.ranks]
    return {
        index
        for index, ranks in slower.items()
        if index >= 0 and len(ranks) == (present == index).sum() > 1 and max(ranks) <= NODE_SPREAD * min(ranks)
    }


_priced: WeakKeyDictionary[Fixes, RankCosts] = WeakKeyDictionary()


def rank_costs(fixes: Fixes) -> RankCosts:
    """Slow ranks are priced first. Each other rank is then priced alone, so that no cost is counted twice."""
    if fixes not in _priced:
        _priced[fixes] = _price_ranks(fixes)
    return _priced[fixes]


def _price_ranks(fixes: Fixes) -> RankCosts:
    graph = fixes.graph
    costs = np.zeros(len(graph.layout.node))
    for together in slow_rank_costs(fixes) if fixes.slow_ranks else ():
        for slow, cost_ms in together.shares():
            costs[slow.rank] = cost_ms
    removed = ["slow_rank"] if fixes.slow_ranks else []
    durations, step_ms = fixes.durations(removed), fixes.step_ms(removed)
    late = above_peers(graph, durations, fixes.alike)
    late = late.only(~np.isin(graph.pieces.rank[late.pieces], [slow.rank for slow in fixes.slow_ranks]))
    owner = graph.pieces.rank[late.pieces]
    # Nothing gains more than it takes off the longest chain.
    on_path = np.isin(late.pieces, graph.longest_chains(durations)[0])
    at_most = np.bincount(owner[on_path], late.total[on_path], len(costs)) * graph.per_step_ms(1)
    candidates = np.argsort(-at_most, kind="stable")[: (at_most > 0).sum()]
    replayed = min(max(REPLAYED_PIECES // len(graph.pieces), 2), 64)
    for rank in candidates[:replayed]:
        at_most[rank] = max(step_ms - graph.step_ms(durations.without(late.only(owner == rank))), 0)
    return RankCosts(costs + at_most, len(candidates[replayed:]))
