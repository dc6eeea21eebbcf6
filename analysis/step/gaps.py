"""Find the waits for other ranks that a `timing` table shows only as gaps."""

from typing import NamedTuple

import numpy as np

from moescope.analysis.sources.columns import take
from moescope.analysis.sources.derived.clocks import SLACK_NS
from moescope.analysis.sources.grouping import NEVER, GroupBy, asof_join, changes
from moescope.analysis.step.meetings import DATA, TOGETHER, WORLD, Meetings
from moescope.analysis.step.pieces import SLIVER, Pieces, Rows
from moescope.analysis.step.pipeline import Handovers
from moescope.analysis.step.timing_rows import COMPUTE_STREAM


class GapWaits(NamedTuple):
    """Each waits either in a meeting, or for one row of another rank. The other is -1."""

    before: np.ndarray  # The row that it stands before.
    start: np.ndarray
    end: np.ndarray
    meeting: np.ndarray
    awaited: np.ndarray


def find_gap_waits(pieces: Pieces, handovers: Handovers, meetings: Meetings, step_ns: float) -> GapWaits:
    """The pipeline's come first: one for each handover that has no receive."""
    gaps, previous = _gaps(pieces)
    is_untraced = handovers.receive < 0
    receives = _waiting_for(gaps[handovers.consumer[is_untraced]], pieces[handovers.producer[is_untraced]])

    is_candidate = previous >= 0
    is_candidate[receives.before] = False
    long = _of_operations_with_long_gaps(gaps[is_candidate], step_ns / SLIVER, pieces.rank_step[-1] + 1)
    axis = meetings.shown_axis(long, [WORLD, DATA, *meetings.inner_axes])
    together, others = long[axis >= 0], long[axis < 0]
    in_meetings = _ending_together(together, meetings.numbered(together, axis[axis >= 0]))
    place = meetings.along(others, WORLD).ids
    one_by_one = _ending_as_another_rank_arrives(others, pieces[previous[others.rows]], place, step_ns / SLIVER)
    return GapWaits(*map(np.concatenate, zip(receives, in_meetings, one_by_one, strict=True)))


def _gaps(pieces: Pieces) -> tuple[Pieces, np.ndarray]:
    """For each piece: the stretch from when it was ready until it started, and the piece before it on compute."""
    main = pieces[pieces.stream == COMPUTE_STREAM]
    previous = np.full(len(pieces), -1)
    previous[main.rows] = np.where(changes(main.rank_step), -1, np.roll(main.rows, 1))
    ready = np.where(previous >= 0, pieces.end[previous], pieces.start)

    # Compute also waits for its own rank's transfers.
    can_block = ~pieces.in_pipeline | (pieces.blocked > 0)
    side = pieces[can_block & (pieces.stream != COMPUTE_STREAM)]
    ended_last = asof_join(side.rank_step, side.end, main.rank_step, main.start)
    ready[main.rows] = np.maximum(ready[main.rows], take(side.end, ended_last, NEVER))
    return pieces.replace(start=np.minimum(ready, pieces.start), end=pieces.start), previous


def _waiting_for(gaps: Rows, awaited: Rows) -> GapWaits:
    until = np.clip(awaited.end, gaps.start, gaps.end)
    return GapWaits(gaps.rows, gaps.start, until, np.full(len(gaps), -1), awaited.rows)


def _of_operations_with_long_gaps(gaps: Rows, sliver_ns: float, rank_steps: int) -> Rows:
    operations = gaps.group_by("stage", "phase", "in_microbatch")
    has_a_long_one = operations.max(gaps.ns) > sliver_ns / 10
    adds_up = operations.sum(gaps.ns) > sliver_ns * rank_steps
    return gaps[(has_a_long_one | adds_up)[operations.ids]]


def _ending_together(gaps: Rows, meeting: np.ndarray) -> GapWaits:
    gaps, meetings = gaps[meeting >= 0], GroupBy(meeting[meeting >= 0])
    until = np.minimum(meetings.max_over(gaps.start), gaps.end)
    return GapWaits(gaps.rows, gaps.start, until, meetings.ids, np.full(len(gaps), -1))


def _ending_as_another_rank_arrives(gaps: Rows, previous: Rows, place: np.ndarray, sliver_ns: float) -> GapWaits:
    """Long gaps that end just after some rank has reached the same place in the step."""
    # Among a step's many passes, some short gaps end that way by chance.
    is_long = gaps.ns > np.where(gaps.in_microbatch, sliver_ns, sliver_ns / 10)
    long = gaps[is_long]
    arrived_last = asof_join(place, previous.end, place[is_long], long.end + SLACK_NS)
    awaited = previous[arrived_last]
    ends_soon_after = long.end - awaited.end < TOGETHER * long.ns
    is_explained = (arrived_last >= 0) & ends_soon_after
    return _waiting_for(long[is_explained], awaited[is_explained])
