"""Find the waits for other ranks that a `timing` table shows only as gaps."""

from typing import NamedTuple

import numpy as np

from moescope.analysis.sources.columns import take
from moescope.analysis.sources.derived.clocks import SLACK_NS
from moescope.analysis.sources.grouping import GroupBy, asof_join, changes
from moescope.analysis.step.meetings import DATA, TOGETHER, WORLD, Meetings
from moescope.analysis.step.pieces import SLIVER, Pieces, Role
from moescope.analysis.step.pipeline import Handovers
from moescope.analysis.step.timing_rows import COMPUTE_STREAM


class GapWaits(NamedTuple):
    """Each waits either in a group, or for one row of another rank. The other is -1."""

    before: np.ndarray  # The row that it stands before.
    start: np.ndarray
    end: np.ndarray
    group: np.ndarray
    awaited: np.ndarray


def find_gap_waits(
    pieces: Pieces, rank_step: np.ndarray, handovers: Handovers, meetings: Meetings, step_ns: float
) -> GapWaits:
    """The pipeline's come first: one for each handover that has no receive."""
    gaps = _Gaps(pieces, rank_step, meetings, step_ns)
    is_untraced = handovers.receive < 0
    receives = gaps.waiting_for(handovers.consumer[is_untraced], handovers.producer[is_untraced])
    rows = gaps.of_operations_with_long_gaps(apart_from=receives.before)
    axes = [WORLD, DATA, *meetings.inner_axes]
    axis = meetings.shown_axis(rows, gaps.ready[rows], pieces.start[rows], axes)
    together = gaps.ending_together(rows[axis >= 0], axis[axis >= 0])
    one_by_one = gaps.ending_as_another_rank_arrives(rows[axis < 0])
    return GapWaits(*map(np.concatenate, zip(receives, together, one_by_one, strict=True)))


class _Gaps:
    """A row's gap lasts from when it was `ready` until its start."""

    def __init__(self, pieces: Pieces, rank_step: np.ndarray, meetings: Meetings, step_ns: float) -> None:
        self.pieces, self.meetings = pieces, meetings
        self.sliver_ns, self.rank_steps = step_ns / SLIVER, rank_step[-1] + 1
        main = np.flatnonzero(pieces.stream == COMPUTE_STREAM)
        follows = ~changes(rank_step[main])
        self.previous = np.full(len(pieces), -1)
        self.previous[main[follows]] = np.roll(main, 1)[follows]
        ready = np.where(self.previous >= 0, pieces.end[self.previous], pieces.start)

        # Compute also waits for its own rank's transfers.
        can_block = (pieces.role != Role.PIPELINE) | (pieces.blocked > 0)
        side = np.flatnonzero((pieces.stream != COMPUTE_STREAM) & can_block)
        if len(side):
            ended = asof_join(rank_step[side], pieces.end[side], rank_step[main], pieces.start[main])
            ready[main] = np.maximum(ready[main], take(pieces.end[side], ended, 0))
        self.ready = np.minimum(ready, pieces.start)

    def waiting_for(self, rows: np.ndarray, awaited: np.ndarray) -> GapWaits:
        until = np.clip(self.pieces.end[awaited], self.ready[rows], self.pieces.start[rows])
        return GapWaits(rows, self.ready[rows], until, np.full(len(rows), -1), awaited)

    def of_operations_with_long_gaps(self, apart_from: np.ndarray) -> np.ndarray:
        pieces, is_candidate = self.pieces, self.previous >= 0
        is_candidate[apart_from] = False
        rows = np.flatnonzero(is_candidate)
        operations = GroupBy(pieces.stage[rows], pieces.phase[rows], pieces.microbatch[rows] >= 0)
        gap = pieces.start[rows] - self.ready[rows]
        has_a_long_one = operations.max(gap) > self.sliver_ns / 10
        adds_up = operations.sum(gap) > self.sliver_ns * self.rank_steps
        return rows[(has_a_long_one | adds_up)[operations.ids]]

    def ending_together(self, rows: np.ndarray, axis: np.ndarray) -> GapWaits:
        start = self.pieces.start
        group = self.meetings.groups(rows, axis, self.ready[rows], start[rows])
        rows, groups = rows[group >= 0], GroupBy(group[group >= 0])
        last_arrival = groups.max(self.ready[rows])[groups.ids]
        until = np.minimum(last_arrival, start[rows])
        return GapWaits(rows, self.ready[rows], until, groups.ids, np.full(len(rows), -1))

    def ending_as_another_rank_arrives(self, rows: np.ndarray) -> GapWaits:
        """Long gaps that end just after some rank has reached the same place in the step."""
        pieces, previous = self.pieces, self.previous[rows]
        place = self.meetings.along(rows, WORLD).ids
        gap = pieces.start[rows] - self.ready[rows]
        # Among a step's many passes, some short gaps end that way by chance.
        least_ns = np.where(pieces.microbatch[rows] < 0, self.sliver_ns / 10, self.sliver_ns)
        is_long = gap > least_ns
        began = pieces.start[rows[is_long]]
        arrived_last = asof_join(place, pieces.end[previous], place[is_long], began + SLACK_NS)
        awaited = take(previous, arrived_last)
        explains = (awaited >= 0) & (began - pieces.end[awaited] < TOGETHER * gap[is_long])
        return self.waiting_for(rows[is_long][explains], awaited[explains])
