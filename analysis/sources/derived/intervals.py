"""Arithmetic on many time intervals at once. Intervals hold their start and not their end."""

import numpy as np

from moescope.analysis.sources.columns import split_by, take
from moescope.analysis.sources.grouping import NEVER, GroupBy, order_by
from moescope.planning.errors import InputError

MAX_DEPTH = 10_000


def reach_before(ends: np.ndarray) -> np.ndarray:
    """For intervals in order of start: the latest end among those before each."""
    return np.maximum.accumulate(np.concatenate(([NEVER], ends)))[:-1]


def reach_in_lane(lanes: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """For intervals in any order: the latest end among those of its lane that start before each, or NEVER."""
    reach = np.empty_like(ends)
    for rows in split_by(np.argsort(starts, kind="stable"), lanes):
        reach[rows] = reach_before(ends[rows])
    return reach


def nearest(ordered: np.ndarray, times: np.ndarray) -> np.ndarray:
    """For each time, the index of the nearest value in a sorted array."""
    later = np.minimum(np.searchsorted(ordered, times), len(ordered) - 1)
    earlier = np.maximum(later - 1, 0)
    return np.where(np.abs(ordered[later] - times) <= np.abs(times - ordered[earlier]), later, earlier)


class Cover:
    """The union of some intervals."""

    def __init__(self, starts: np.ndarray, ends: np.ndarray) -> None:
        order = np.argsort(starts, kind="stable")
        starts, ends = np.append(NEVER, starts[order]), np.append(NEVER, ends[order])
        self._starts = np.maximum(starts, reach_before(ends))
        self._lengths = np.maximum(ends - self._starts, 0)
        self._before = np.cumsum(self._lengths) - self._lengths

    def with_more(self, starts: np.ndarray, ends: np.ndarray) -> "Cover":
        return Cover(np.append(self._starts[1:], starts), np.append((self._starts + self._lengths)[1:], ends))

    def within(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """How much of each of these intervals it covers."""
        return self._until(ends) - self._until(starts)

    def _until(self, times: np.ndarray) -> np.ndarray:
        piece = np.searchsorted(self._starts, times, side="right") - 1
        return self._before[piece] + np.minimum(times - self._starts[piece], self._lengths[piece])


def end_to_end(lanes: GroupBy, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """What to add to each lane's times to lay all lanes on one axis, so that they are worked out at once."""
    first = lanes.min(starts)
    lengths = lanes.max(ends) - first + 1
    return np.cumsum(lengths) - lengths - first


def exposure(
    busy: Cover, starts: np.ndarray, ends: np.ndarray, all_arrived: np.ndarray, in_pipeline: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """How long nothing in `busy` ran beside each transfer, and the part of that before its last member came.

    Where transfers overlap, the time goes to the one that started first. The pipeline's come last, since a receive is
    posted early and stays open through everything.
    """
    exposed, late = np.zeros((2, len(starts)), np.int64)
    for is_pipeline in (False, True):
        rows = np.flatnonzero(in_pipeline == is_pipeline)
        rows = rows[order_by(starts[rows])]
        counted_from = np.clip(reach_before(ends[rows]), starts[rows], ends[rows])
        joined = np.clip(all_arrived[rows], counted_from, ends[rows])
        exposed[rows] = ends[rows] - counted_from - busy.within(counted_from, ends[rows])
        late[rows] = joined - counted_from - busy.within(counted_from, joined)
        if not is_pipeline and in_pipeline.any():
            busy = busy.with_more(starts[rows], ends[rows])
    return exposed, late


class RangeStacks:
    """The chosen ones of some ranges, whose threads lie end to end on one axis. Answers are rows of all, or −1."""

    def __init__(self, starts: np.ndarray, ends: np.ndarray, chosen: np.ndarray) -> None:
        rows = np.flatnonzero(chosen)
        self._size, self._rows = len(starts), rows[np.lexsort((-ends[rows], starts[rows]))]
        self._starts, self._ends = starts[self._rows], ends[self._rows]
        self._enclosing = _enclosing(self._ends)

    def innermost(self, points: np.ndarray) -> np.ndarray:
        """The range opened last among those open at each point."""
        at = np.searchsorted(self._starts, points, side="right") - 1
        closed = np.flatnonzero(at >= 0)
        while len(closed := closed[(at[closed] >= 0) & (self._ends[at[closed]] <= points[closed])]):
            at[closed] = self._enclosing[at[closed]]
        return take(self._rows, at)

    def parents(self) -> np.ndarray:
        """The innermost range that encloses each."""
        found = np.full(self._size, -1)
        found[self._rows] = take(self._rows, self._enclosing)
        return found


def _enclosing(ends: np.ndarray) -> np.ndarray:
    """For ranges in order of start, the nearest earlier one that ends no sooner."""
    reach = reach_before(ends)
    candidate = np.where(ends > reach, -1, np.arange(len(ends)) - 1)
    unresolved = np.flatnonzero(candidate >= 0)
    for _ in range(MAX_DEPTH):
        unresolved = unresolved[ends[candidate[unresolved]] < ends[unresolved]]
        if not len(unresolved):
            return candidate
        # All that lie between a candidate and its own candidate end sooner still, so they are skipped at once.
        candidate[unresolved] = candidate[candidate[unresolved]]
    raise InputError(f"its ranges nest more than {MAX_DEPTH:,} deep. Check that each push has its pop.")
