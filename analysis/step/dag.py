"""When each node of a graph ends, if it starts as soon as all that it waits for has ended.

Nodes lie in lanes, such as a GPU's streams: a `chained` node waits for the node before it. Edges join the lanes. Along
a lane, a node's end is the lane's running sum of durations plus a delay that only an edge can raise. So a replay is a
running maximum over the edges, and takes three numpy calls for each hop between lanes, however many ranks make that
hop side by side, and however many nodes lie between two hops.
"""

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from moescope.analysis.sources.grouping import GroupBy, changes, order_by

NodeTimes = Callable[[np.ndarray], np.ndarray]
_WINDOW_CELLS = 4096  # How many nodes one round of `_sweep` looks at, over all lanes.


class Dag:
    """A lane begins at time 0. A cycle, which a damaged record can hold, is broken at its earliest node."""

    def __init__(
        self, chained: np.ndarray, sources: np.ndarray, targets: np.ndarray, recorded_time: NodeTimes | None = None
    ) -> None:
        self.size = len(chained)
        # A run is a stretch of one lane. The runs of one level wait only for runs of earlier levels.
        first_node, run_length, level_width = _sweep(chained, sources, targets, recorded_time)
        first_run = _sum_before(level_width)
        level = np.arange(len(level_width), dtype=np.int32).repeat(level_width)
        by_node = order_by(first_node)
        run = by_node.astype(np.int32).repeat(run_length[by_node])

        # An edge that reaches no later level closes a cycle. A run follows the node before it, or node -1 at time 0.
        node_level = level[run]
        given = np.flatnonzero(node_level[sources] < node_level[targets]).astype(np.int32)
        sources = np.concatenate([sources[given], np.where(chained[first_node], first_node - 1, -1)], dtype=np.int32)
        targets = np.concatenate([targets[given], first_node], dtype=np.int32)
        given = np.append(given, np.full(len(first_node), -1, np.int32))

        # The edges stand in the order in which the sweep visited their targets.
        first_visit = _sum_before(run_length)
        visit = (first_visit - first_node).astype(np.int32)[run] + np.arange(self.size, dtype=np.int32)
        order = order_by(visit[targets])
        self._sources, self._targets, self._given = sources[order], targets[order], given[order]
        edges_before = np.zeros(self.size + 1, np.int32)
        np.cumsum(np.bincount(visit[targets], minlength=self.size), out=edges_before[1:])
        self._level_bounds = [*edges_before[first_visit[first_run]].tolist(), len(order)]
        self._last_edge = edges_before[1:][visit] - 1  # The last edge into a node's run, up to the node.
        self._feeds = np.append(self._last_edge, np.int32(len(order)))[self._sources]

        # One running maximum serves a whole level, since each run's values are lifted above those of the one before.
        self._lift = np.int64(2**61 // (int(level_width.max(initial=0)) + 1))
        place_in_level = (np.arange(len(first_node)) - first_run[level]).astype(np.int32)
        self._lifts = np.append(place_in_level[run[self._targets]], np.int32(0))
        self._bias = (self._lifts[:-1] - self._lifts[self._feeds]) * self._lift

    def ends(self, durations: np.ndarray, cut: np.ndarray | None = None, nodes: np.ndarray | None = None) -> np.ndarray:
        """The ends of `nodes`, or of all. Durations are integers, and `cut` marks edges to leave out."""
        return self._ends(*self._delays(durations, cut), slice(None) if nodes is None else nodes)

    def longest_paths(self, durations: np.ndarray, nodes: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """For the node that ends last in each group of these, the chain that sets its end. The chains are joined."""
        sums, delays = self._delays(durations, None)
        last_nodes = nodes[GroupBy(groups).argmax(self._ends(sums, delays, nodes))]
        raises = np.append(True, delays[1:-1] != delays[:-2])
        raises[self._level_bounds[:-1]] = True
        binding = np.maximum.accumulate(np.where(raises, np.arange(len(raises), dtype=np.int32), 0))
        stretches = []
        for node in last_nodes[::-1].tolist():
            while node >= 0:  # Once for each hop between lanes.
                edge = binding[self._last_edge[node]]
                stretches.append((self._targets[edge], node))
                node = self._sources[edge]
        firsts, lasts = np.array(stretches[::-1], np.int64).reshape(-1, 2).T
        return _ranges(firsts, lasts - firsts + 1)

    def _ends(self, sums: np.ndarray, delays: np.ndarray, nodes: np.ndarray | slice) -> np.ndarray:
        edges = self._last_edge[nodes]
        delay = delays[edges] - self._lifts[edges] * self._lift
        return delay + sums[1:][nodes]

    def _delays(self, durations: np.ndarray, cut: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        sums = np.zeros(len(durations) + 2, np.int64)
        np.cumsum(durations, out=sums[1:-1])
        weights = sums[1:].take(self._sources)  # Node -1 finds the last entry, which is 0.
        weights -= sums.take(self._targets)
        weights += self._bias
        if cut is not None:
            weights[np.append(cut, False)[self._given]] -= 2**61
        delays, feeds = np.zeros(len(weights) + 1, np.int64), self._feeds
        for low, high in pairwise(self._level_bounds):
            offered = delays.take(feeds[low:high])
            offered += weights[low:high]
            np.maximum.accumulate(offered, out=delays[low:high])
        return sums[:-1], delays


def _sweep(
    chained: np.ndarray, sources: np.ndarray, targets: np.ndarray, recorded_time: NodeTimes | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A topological sort in which every free lane advances as far as it can in each round.

    Returns each run's first node and length, level by level, and the number of runs in each level.
    """
    count, longest = len(chained), 512
    followers = targets[order_by(sources)]
    first_follower = np.zeros(count + 1, np.int32)
    np.cumsum(np.bincount(sources, minlength=count), out=first_follower[1:])
    missing = np.bincount(targets, minlength=count + longest + 1).astype(np.int32)
    continues = np.append(chained, np.zeros(longest + 1, bool))
    free = continues & (missing == 0)  # It waits for nothing but the node before it.
    is_next = np.append(~chained, False)  # It is the first of its lane that is not done.
    ahead, one = np.arange(1, longest + 1), np.int32(1)

    starts, lengths, done = [np.arange(0)], [np.arange(0)], 0
    active = np.flatnonzero(is_next & (missing[: count + 1] == 0))
    while done < count:
        if not len(active):
            stuck = np.flatnonzero(is_next)
            active = stuck[:1] if recorded_time is None else stuck[[recorded_time(stuck).argmin()]]
        # Each active lane runs up to the first node that still waits, or to the end of the window.
        is_next[active] = False
        width = max(_WINDOW_CELLS // len(active), 6)
        window = free[active[:, None] + ahead[:width]]
        window[:, -1] = False
        length = window.argmin(axis=1) + 1
        following = active + length
        is_next[following[continues[following]]] = True

        first = first_follower[active]
        reached = followers[_ranges(first, first_follower[following] - first)]
        np.subtract.at(missing, reached, one)
        released = reached[missing[reached] == 0]
        free[released] = continues[released]
        starts.append(active[::-1])  # Later nodes have larger running sums, and so smaller delays.
        lengths.append(length[::-1])
        done += int(length.sum())
        candidates = np.concatenate([released, following[missing[following] == 0]])
        active = np.sort(candidates[is_next[candidates]])
        active = active[changes(active)]
    widths = np.array([len(level) for level in starts[1:]], np.int64)
    return np.concatenate(starts), np.concatenate(lengths), widths


def _sum_before(counts: np.ndarray) -> np.ndarray:
    return counts.cumsum() - counts


def _ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`arange(start, start + length)` for each pair, joined."""
    offsets = (starts - _sum_before(lengths)).repeat(lengths)
    return offsets + np.arange(len(offsets))
