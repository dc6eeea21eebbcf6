"""Where the ranks of a `timing` table meet. Ranks that come apart and leave together have waited for each other."""

from collections.abc import Mapping

import numpy as np

from moescope.analysis.sources.derived.clocks import SLACK_NS
from moescope.analysis.sources.grouping import GroupBy
from moescope.analysis.step.pieces import SLIVER, Role, Rows

TOGETHER = 0.25  # They leave at most this far apart, against how far apart they came.
_FASTEST_AXES_FIRST = ("tp", "ep", "cp")
AXES = ("world", "data", "cp", "ep", "tp")  # The widest first. `data` is a pipeline stage's ranks with one tp slice.
WORLD, DATA, CP, EP, TP = range(5)


class Meetings:
    """A row meets the rows of its peers along one axis of the mesh that have its labels and its turn."""

    def __init__(self, mesh: Mapping[str, int], pp_stage: np.ndarray, place: np.ndarray) -> None:
        """`place` is each rank's among those of its pipeline stage."""
        self.sizes = {axis: mesh.get(axis, 1) for axis in _FASTEST_AXES_FIRST}
        self.inner_axes = [axis for axis in (CP, EP, TP) if self.sizes[AXES[axis]] > 1]
        self.peers = np.zeros((len(AXES), len(place)), np.int32)  # For each axis, a number that peers share.
        place, stride = np.maximum(place, 0), 1
        self.peers[DATA] = GroupBy(pp_stage, place % self.sizes["tp"]).ids
        for axis, size in self.sizes.items():
            along_slower, along_faster = place // (stride * size), place % stride
            self.peers[AXES.index(axis)] = GroupBy(pp_stage, along_slower, along_faster).ids
            stride *= size

    def likely_axis(self, transfers: Rows) -> np.ndarray:
        """By their role alone."""
        is_exchange = (transfers.role == Role.EXCHANGE) & (EP in self.inner_axes)
        within_layer = next((axis for axis in (TP, CP) if axis in self.inner_axes), DATA)
        return np.select([is_exchange, transfers.in_microbatch, transfers.in_pipeline], [EP, within_layer, WORLD], DATA)

    def along(self, chosen: Rows, axis: np.ndarray | int) -> GroupBy:
        layer = np.where(axis == WORLD, -1, chosen.layer)
        labels = chosen.group_by("step", "microbatch", "stage", "phase", layer).ids
        # Ranks end a step with different numbers of some rows, so turns are counted from the end.
        backwards = GroupBy(labels[::-1], chosen.rank[::-1])
        turn = backwards.row_number()[::-1]
        return GroupBy(labels, turn, self.peers[axis, chosen.rank])

    def shown_axis(self, chosen: Rows, axes: list[int]) -> np.ndarray:
        """For each row, the first of these axes along which the rows of its stage are seen to meet, or -1."""
        operations = chosen.group_by("stage", "phase", "in_microbatch")
        is_sampled = chosen.microbatch < 4  # A few microbatches of each step show it as well as all.
        sample, operation = chosen[is_sampled], operations.ids[is_sampled]

        def by_operation(ns: np.ndarray) -> np.ndarray:
            return np.bincount(operation, ns, operations.size)

        sliver = by_operation(sample.ns) / SLIVER
        shown = np.full(operations.size, -1)
        for axis in reversed(axes):
            meetings = self.along(sample, axis)
            last_arrival = meetings.max_over(sample.start)
            came_apart = by_operation(last_arrival - sample.start)
            left_apart = by_operation(meetings.max_over(sample.end) - sample.end)
            left_before_last = by_operation(np.maximum(last_arrival - sample.end, 0))
            # Ranks that also come together show it only by ending closer together than any two kernels would.
            exact = sliver / 10 if axis in (CP, TP) else 0
            leave_together = left_apart < TOGETHER * came_apart + exact
            shown[leave_together & (left_before_last <= sliver)] = axis
        return shown[operations.ids]

    def numbered(self, chosen: Rows, axis: np.ndarray | int) -> np.ndarray:
        """A number for each row's meeting, or -1. Those who had left before another came met among themselves."""
        meeting = self.along(chosen, axis).ids.astype(np.int64)
        clock_error = np.maximum(5 * chosen.ns // SLIVER, np.minimum(chosen.ns, SLACK_NS))
        latest_leaving = chosen.end + clock_error
        unsettled = np.arange(len(chosen))
        while len(unsettled):
            within = GroupBy(meeting[unsettled])
            left_early = latest_leaving[unsettled] < within.max_over(chosen.start[unsettled])
            unsettled = unsettled[left_early]
            meeting[unsettled] = meeting.max() + 1 + within.ids[left_early]
        members = np.bincount(meeting)[meeting]
        return np.where(members > 1, meeting, -1)
