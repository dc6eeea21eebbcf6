"""Where the ranks of a `timing` table meet. Ranks that come apart and leave together have waited for each other."""

from collections.abc import Mapping
from math import prod

import numpy as np

from moescope.analysis.sources.derived.clocks import SLACK_NS
from moescope.analysis.sources.grouping import GroupBy
from moescope.analysis.step.pieces import SLIVER, Pieces, Role

TOGETHER = 0.25  # They leave at most this far apart, against how far apart they came.
_FASTEST_AXES_FIRST = ("tp", "ep", "cp")
AXES = ("world", "data", "cp", "ep", "tp")  # The widest first. `data` is a pipeline stage's ranks with one tp slice.
WORLD, DATA, CP, EP, TP = range(5)


class Meetings:
    """A row meets the rows of its peers along one axis of the mesh that have its labels and its turn."""

    def __init__(self, pieces: Pieces, mesh: Mapping[str, int], pp_stage: np.ndarray, place: np.ndarray) -> None:
        """`place` is each rank's among those of its pipeline stage."""
        self.pieces, self.sizes = pieces, {axis: mesh.get(axis, 1) for axis in _FASTEST_AXES_FIRST}
        place = np.maximum(place, 0)
        self.peers = np.zeros((len(AXES), len(place)), np.int32)  # For each axis, a number that peers share.
        self.peers[DATA] = GroupBy(pp_stage, place % self.sizes["tp"]).ids
        for index, axis in enumerate(_FASTEST_AXES_FIRST):
            stride = prod(self.sizes[faster] for faster in _FASTEST_AXES_FIRST[:index])
            along_slower, along_faster = place // (stride * self.sizes[axis]), place % stride
            self.peers[AXES.index(axis)] = GroupBy(pp_stage, along_slower, along_faster).ids
        self.inner_axes = [axis for axis in (CP, EP, TP) if self.sizes[AXES[axis]] > 1]

    def likely_axis(self, rows: np.ndarray) -> np.ndarray:
        """For transfers, by their role alone."""
        role, is_frequent = self.pieces.role[rows], self.pieces.microbatch[rows] >= 0
        within_layer = next((axis for axis in (TP, CP) if axis in self.inner_axes), DATA)
        choices = [(role == Role.EXCHANGE) & (EP in self.inner_axes), is_frequent, role == Role.PIPELINE]
        return np.select(choices, [EP, within_layer, WORLD], DATA)

    def along(self, rows: np.ndarray, axis: np.ndarray | int) -> GroupBy:
        pieces = self.pieces
        layer = np.where(axis == WORLD, -1, pieces.layer[rows])
        labels = GroupBy(*pieces.columns(rows, "step", "microbatch", "stage", "phase").values(), layer).ids
        # Ranks end a step with different numbers of some rows, so turns are counted from the end.
        turn = GroupBy(labels[::-1], pieces.rank[rows[::-1]]).row_number()[::-1]
        return GroupBy(labels, turn, self.peers[axis, pieces.rank[rows]])

    def shown_axis(self, rows: np.ndarray, arrived: np.ndarray, left: np.ndarray, axes: list[int]) -> np.ndarray:
        """For each row, the first of these axes along which the rows of its stage are seen to meet, or -1."""
        pieces = self.pieces
        operations = GroupBy(pieces.stage[rows], pieces.phase[rows], pieces.microbatch[rows] >= 0)
        # A few microbatches of each step show it as well as all.
        sample = np.flatnonzero(pieces.microbatch[rows] < 4)
        rows, arrived, left = rows[sample], arrived[sample], left[sample]

        def by_operation(ns: np.ndarray) -> np.ndarray:
            return np.bincount(operations.ids[sample], ns, operations.size)

        sliver = by_operation(left - arrived) / SLIVER
        shown = np.full(operations.size, -1)
        for axis in reversed(axes):
            groups = self.along(rows, axis)
            last_arrival = groups.max(arrived)[groups.ids]
            came_apart = by_operation(last_arrival - arrived)
            left_apart = by_operation(groups.max(left)[groups.ids] - left)
            left_before_last = by_operation(np.maximum(last_arrival - left, 0))
            # Ranks that also come together show it only by ending closer together than any two kernels would.
            exact = sliver / 10 if axis in (CP, TP) else 0
            leave_together = left_apart < TOGETHER * came_apart + exact
            shown[leave_together & (left_before_last <= sliver)] = axis
        return shown[operations.ids]

    def groups(self, rows: np.ndarray, axis: np.ndarray | int, arrived: np.ndarray, left: np.ndarray) -> np.ndarray:
        """A number for each row's meeting, or -1. Those who had left before another came met among themselves."""
        group = self.along(rows, axis).ids.astype(np.int64)
        inside = left - arrived
        clock_error = np.maximum(5 * inside // SLIVER, np.minimum(inside, SLACK_NS))
        latest_leaving = left + clock_error
        open_rows = np.arange(len(rows))
        while len(open_rows):
            within = GroupBy(group[open_rows])
            left_early = latest_leaving[open_rows] < within.max(arrived[open_rows])[within.ids]
            open_rows = open_rows[left_early]
            group[open_rows] = group.max() + 1 + within.ids[left_early]
        return np.where(np.bincount(group)[group] > 1, group, -1)
