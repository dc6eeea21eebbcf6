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
    main = np.flatnonzero(pieces.stream == COMPUTE_STREAM)
    follows = ~changes(rank_step[main])
    previous = np.full(len(pieces), -1)
    previous[main[follows]] = np.roll(main, 1)[follows]
    ready = np.where(previous >= 0, pieces.end[previous], pieces.start)
    # Compute also waits for its own rank's transfers.
    side = np.flatnonzero((pieces.stream != COMPUTE_STREAM) & ((pieces.role != Role.PIPELINE) | (pieces.blocked > 0)))
    if len(side):
        ended = asof_join(rank_step[side], pieces.end[side], rank_step[main], pieces.start[main])
        ready[main] = np.maximum(ready[main], take(pieces.end[side], ended, 0))
    ready = np.minimum(ready, pieces.start)

    def waiting_for(rows: np.ndarray, awaited: np.ndarray) -> GapWaits:
        until = np.clip(pieces.end[awaited], ready[rows], pieces.start[rows])
        return GapWaits(rows, ready[rows], until, np.full(len(rows), -1), awaited)

    receives = waiting_for(handovers.consumer[handovers.receive < 0], handovers.producer[handovers.receive < 0])
    previous[receives.before] = -1
    rows = np.flatnonzero(previous >= 0)
    operations = GroupBy(pieces.stage[rows], pieces.phase[rows], pieces.microbatch[rows] >= 0)
    gap = pieces.start[rows] - ready[rows]
    is_long = gap > step_ns / SLIVER / 10
    has_long_gaps = (operations.sum(is_long) > 0) | (operations.sum(gap) > step_ns * (rank_step[-1] + 1) / SLIVER)
    rows = rows[has_long_gaps[operations.ids]]

    axis = meetings.shown_axis(rows, ready[rows], pieces.start[rows], [WORLD, DATA, *meetings.inner_axes])
    met, rows = rows[axis >= 0], rows[axis < 0]
    group = meetings.groups(met, axis[axis >= 0], ready[met], pieces.start[met])
    met, groups = met[group >= 0], GroupBy(group[group >= 0])
    until = np.minimum(groups.max(ready[met])[groups.ids], pieces.start[met])
    together = GapWaits(met, ready[met], until, groups.ids, np.full(len(met), -1))

    # Any other long gap may end just after some rank has reached the same place in the step.
    place, gap = meetings.along(rows, WORLD).ids, pieces.start[rows] - ready[rows]
    # Among a step's many passes, some short gaps end that way by chance.
    long = np.flatnonzero(gap > step_ns / SLIVER / np.where(pieces.microbatch[rows] < 0, 10, 1))
    began = pieces.start[rows[long]]
    awaited = take(previous[rows], asof_join(place, pieces.end[previous[rows]], place[long], began + SLACK_NS))
    explains = (awaited >= 0) & (began - pieces.end[awaited] < TOGETHER * gap[long])
    one_by_one = waiting_for(rows[long[explains]], awaited[explains])
    return GapWaits(*map(np.concatenate, zip(receives, together, one_by_one, strict=True)))
