"""Where the ranks of a `timing` table meet: in collectives, inside stages that hold one, and in untraced gaps."""

import re
from collections.abc import Mapping
from math import prod

import numpy as np

from moescope.analysis.step.arrays import (
    find_row,
    first_row,
    group_count,
    group_ids,
    group_max,
    group_min,
    last_row,
    occurrence,
    order_by,
)
from moescope.analysis.step.pieces import Pieces, Role

CLOCK_SLACK_NS = 50_000
TOGETHER = 0.25  # Ranks that come out this much closer together than they went in have waited for each other.
WORTH_A_LOOK = 0.002  # Of all ranks' time.
_FASTEST_AXES_FIRST = ("tp", "ep", "cp")


class ProcessGroups:
    """For each rank, a number that it shares with its peers along one axis."""

    def __init__(self, mesh: Mapping[str, int], stages: np.ndarray, pipelines: np.ndarray) -> None:
        self.sizes = {axis: mesh.get(axis, 1) for axis in _FASTEST_AXES_FIRST}
        self._stages, self._places = stages, np.maximum(pipelines, 0)

    def along(self, axis: str) -> np.ndarray:
        """`data` is all of a pipeline stage's ranks that hold the same slice of a tensor."""
        places = self._places
        if axis in ("world", "data"):
            return np.zeros_like(places) if axis == "world" else group_ids(self._stages, places % self.sizes["tp"])
        stride = prod(self.sizes[faster] for faster in _FASTEST_AXES_FIRST[: _FASTEST_AXES_FIRST.index(axis)])
        return group_ids(self._stages, places // (stride * self.sizes[axis]), places % stride)

    def axis_of(self, stage: str, role: int, each_microbatch: bool) -> str:
        """The group that a communication stage runs in, by its name."""
        if role == Role.PIPELINE:
            return "world"
        if role == Role.EXCHANGE and self.sizes["ep"] > 1:
            return "ep"
        if not each_microbatch or re.search(r"param|grad|fsdp|dp", stage):
            return "data"
        named = [axis for axis, hint in (("cp", "ring|cp|context"), ("tp", "")) if re.search(hint, stage)]
        return next((axis for axis in (*named, "cp") if self.sizes[axis] > 1), "data")


def collective_groups(
    pieces: Pieces, slot: np.ndarray, rows: np.ndarray, stages: list[str], groups: ProcessGroups
) -> np.ndarray:
    """For each of these rows, a number that it shares with the other ranks' rows of the same collective."""
    stage, role, each_microbatch = pieces.stage[rows], pieces.role[rows], pieces.microbatch[rows] >= 0
    kind = group_ids(stage, each_microbatch)
    axes = [groups.axis_of(stages[stage[row]], role[row], each_microbatch[row]) for row in first_row(kind)]
    members = np.array([groups.along(axis) for axis in axes or ["world"]], np.int32)[kind, pieces.rank[rows]]
    label = group_ids(pieces.microbatch[rows], pieces.layer[rows], stage, pieces.phase[rows])
    # Ranks close a step with different numbers of `pipeline` rows, so those are counted from the end.
    turn = occurrence(group_ids(slot[rows], label))
    closing = np.flatnonzero(role == Role.PIPELINE)[::-1]
    turn[closing] = occurrence(group_ids(slot[rows[closing]], label[closing]))
    return group_ids(pieces.step[rows], members, label, turn)


def split_by_time(start: np.ndarray, end: np.ndarray, group: np.ndarray) -> np.ndarray:
    """Members that had ended before another began did not wait for it. They form groups of their own, or none (-1)."""
    group, open_rows = group.astype(np.int64), np.arange(len(group))
    latest_end = end + np.maximum((end - start) // 10, np.minimum(end - start, CLOCK_SLACK_NS))
    for _ in range(8):
        within = group_ids(group[open_rows])
        early = latest_end[open_rows] < group_max(within, start[open_rows])[within]
        open_rows = open_rows[early]
        if not len(open_rows):
            break
        group[open_rows] = group.max() + 1 + within[early]
    else:
        group[open_rows] = group.max() + 1 + np.arange(len(open_rows))
    return np.where(np.bincount(group)[group] > 1, group, -1)


def prefetches(pieces: Pieces, slot: np.ndarray, rows: np.ndarray, group: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Edges for gathers that ended before their last member got to them. Its previous gather had started them ahead.

    A rank that waits in such a gather is waiting for that start, and not for a transfer.
    """
    previous = np.roll(rows, 1)
    previous[(previous >= rows) | (slot[previous] != slot[rows])] = -1
    start, end = pieces.start[rows], pieces.end[rows]
    by_start = order_by(start)
    latest = by_start[last_row(group[by_start])][group]
    awaited = previous[latest]
    early = (end < start[latest]) & (awaited >= 0) & (pieces.end[awaited] <= end)
    return awaited[early], rows[early]


def coupled_compute(pieces: Pieces, slot: np.ndarray, groups: ProcessGroups) -> tuple[np.ndarray, np.ndarray]:
    """Compute stages that hold a collective, as ring attention does: their ranks end them together.

    Returns the rows, and their groups.
    """
    each_microbatch = pieces.microbatch >= 0
    found_rows, found_groups, free = [np.arange(0)], [np.arange(0)], pieces.computes
    for axis in ("cp", "tp", "data"):
        if groups.sizes.get(axis) == 1:
            continue
        rows = np.flatnonzero(free & (~each_microbatch if axis == "data" else each_microbatch))
        group = _same_piece(pieces, slot, rows, groups.along(axis), by_layer=True)
        start, end = pieces.start[rows], pieces.end[rows]
        kind = group_ids(pieces.stage[rows], pieces.phase[rows])
        went_in, came_out = (np.bincount(kind, _behind(group, times)) for times in (start, end))
        # Ranks that begin together show it only by ending together more closely than any two kernels would.
        allowance = 0 if axis == "data" else WORTH_A_LOOK * np.bincount(kind, end - start)
        coupled = (came_out < TOGETHER * went_in + allowance)[kind]
        free[rows[coupled]] = False
        found_rows.append(rows[coupled])
        found_groups.append(group[coupled] + max(map(group_count, found_groups)))
    return np.concatenate(found_rows), np.concatenate(found_groups)


def untraced_waits(
    pieces: Pieces, slot: np.ndarray, rows: np.ndarray, ready: np.ndarray, groups: ProcessGroups
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Find pieces that ranks begin together, although each was `ready` for it at another time.

    Returns those of the rows, their groups, and when the last of each group was ready.
    """
    kind = group_ids(pieces.stage[rows], pieces.phase[rows], pieces.microbatch[rows] >= 0)
    total_ns = (group_max(slot, pieces.end) - group_min(slot, pieces.start)).sum()
    idle = (np.bincount(kind, np.maximum(pieces.start[rows] - ready, 0)) > WORTH_A_LOOK * total_ns)[kind]
    rows, ready = rows[idle], ready[idle]
    met_rows, met_groups, met_at, groups_so_far = [rows[:0]], [rows[:0]], [ready[:0]], 0
    for axis in ("world", "data", "ep", "cp", "tp"):
        if groups.sizes.get(axis) == 1 or not len(rows):
            continue
        group = _same_piece(pieces, slot, rows, groups.along(axis), by_layer=axis != "world")
        # What runs once a step differs from turn to turn, and from one pipeline stage to another.
        once = pieces.microbatch[rows] < 0
        turn = np.where(once, occurrence(group_ids(slot[rows], pieces.stage[rows], pieces.phase[rows])), -1)
        kind = group_ids(pieces.stage[rows], pieces.phase[rows], turn)
        went_in, came_out = (np.bincount(kind, _behind(group, times)) for times in (ready, pieces.start[rows]))
        met = (came_out < TOGETHER * went_in)[kind] & (once | (axis != "world"))
        last_ready = np.minimum(group_max(group, ready)[group], np.maximum(pieces.start[rows], ready))
        met_rows.append(rows[met])
        met_groups.append(group[met] + groups_so_far)
        met_at.append(last_ready[met])
        rows, ready, groups_so_far = rows[~met], ready[~met], groups_so_far + group_count(group)
    return np.concatenate(met_rows), np.concatenate(met_groups), np.concatenate(met_at)


def awaited_elsewhere(
    pieces: Pieces, slot: np.ndarray, rows: np.ndarray, before: np.ndarray, ready: np.ndarray, least_ns: float
) -> tuple[np.ndarray, np.ndarray]:
    """Explain long gaps one by one: each ends just after some other rank has reached the same place in the step.

    `before` is the piece before each of the rows. Returns edges, from that other rank's piece to the one after the gap.
    """
    # Among a step's many passes, some short gaps end that way by chance.
    long = pieces.start[rows] - ready > np.where(pieces.microbatch[rows] < 0, least_ns, 10 * least_ns)
    alike = np.isin(pieces.stage[rows], np.unique(pieces.stage[rows[long]]))
    rows, before, ready, long = rows[alike], before[alike], ready[alike], np.flatnonzero(long[alike])
    place = _same_piece(pieces, slot, rows, np.zeros(int(pieces.rank.max()) + 1, np.int32), by_layer=False)
    began = pieces.start[rows[long]]
    awaited = np.append(before, -1)[find_row(place, pieces.end[before], place[long], began + CLOCK_SLACK_NS)]
    explains = (awaited >= 0) & (began - pieces.end[awaited] < TOGETHER * (began - ready[long]))
    return awaited[explains], rows[long[explains]]


def _same_piece(pieces: Pieces, slot: np.ndarray, rows: np.ndarray, members: np.ndarray, by_layer: bool) -> np.ndarray:
    labels = [pieces.microbatch[rows], pieces.stage[rows], pieces.phase[rows]]
    label = group_ids(*labels, pieces.layer[rows]) if by_layer else group_ids(*labels)
    return group_ids(pieces.step[rows], members[pieces.rank[rows]], label, occurrence(group_ids(slot[rows], label)))


def _behind(group: np.ndarray, times: np.ndarray) -> np.ndarray:
    """How long before its group's last member each one came."""
    return group_max(group, times)[group] - times
