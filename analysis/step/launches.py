"""The host's lane of a capture: a piece for each launch call, and the work on the GPU that each had to wait for."""

from typing import NamedTuple

import numpy as np

from moescope.analysis.sources.columns import take
from moescope.analysis.sources.derived.clocks import SLACK_NS
from moescope.analysis.sources.grouping import NEVER, asof_join, changes, join, order_by
from moescope.analysis.step.pieces import Pieces, Role
from moescope.analysis.step.replay import Edges, Link

STALL_NS = 1_000_000  # Python takes some tens of microseconds for a launch. A host that takes this long did more.
FULL_QUEUE = 950  # With about a thousand launches pending, CUDA makes the host wait.


class LaunchRecords(NamedTuple):
    """For each kernel. A time that was not recorded is NEVER."""

    launched: np.ndarray  # When its launch call returned.
    synced: np.ndarray  # When the last sync before that call returned.
    caller: np.ndarray


class HostSteps(NamedTuple):
    """For each rank that marks its steps."""

    rank: np.ndarray
    start: np.ndarray
    end: np.ndarray
    earlier_work_end: np.ndarray  # Of the steps before these, which the graph does not hold.


def host_lane(pieces: Pieces, records: LaunchRecords, steps: HostSteps) -> tuple[Pieces, Edges]:
    """Its pieces are numbered from the last of `pieces` on. The replay of a CUDA graph is one call."""
    calls = _Calls(pieces, records, steps)
    awaited = calls.awaited_kernels()
    has_synced = calls.has_synced

    waited_for_earlier_work = has_synced & (awaited < 0)
    earlier_work_end = take(steps.earlier_work_end, calls.step_row, NEVER)
    resumed = np.maximum(calls.previous, np.minimum(earlier_work_end, calls.synced))
    began = np.where(waited_for_earlier_work, resumed, calls.previous)
    lane = pieces.take(
        calls.first_kernel,
        start=np.minimum(began, calls.returned),
        end=calls.returned,
        name=records.caller[calls.first_kernel],
        role=Role.LAUNCH,
        stream=-1,
    )

    rows = len(pieces) + np.arange(len(lane))
    call_of_kernel = rows[np.cumsum(calls.opens_call) - 1]
    return lane, Edges.joined(
        Edges.of(call_of_kernel, calls.kernels),
        Edges.of(awaited[has_synced], rows[has_synced], Link.SYNC),
        Edges.of(awaited[~has_synced], rows[~has_synced]),
    )


class _Calls:
    """The launch calls, rank by rank in order of time."""

    def __init__(self, pieces: Pieces, records: LaunchRecords, steps: HostSteps) -> None:
        self.pieces, self.launched = pieces, records.launched
        kernels = np.flatnonzero(self.launched > NEVER)
        by_launch = order_by(pieces.rank[kernels], self.launched[kernels], pieces.start[kernels])
        self.kernels = kernels = kernels[by_launch]
        self.by_end = kernels[order_by(pieces.rank[kernels], pieces.end[kernels])]
        self.opens_call = changes(pieces.rank[kernels]) | changes(self.launched[kernels])
        self.first_kernel = first_kernel = kernels[self.opens_call]

        self.rank = pieces.rank[first_kernel]
        self.is_first = changes(self.rank)
        self.step_row = join([steps.rank], [self.rank])
        # A call may return after its kernel has started.
        self.returned = np.minimum(self.launched[first_kernel], pieces.start[first_kernel])
        step_start = np.minimum(take(steps.start, self.step_row, -NEVER), self.returned)
        self.previous = np.where(self.is_first, step_start, np.roll(self.returned, 1))
        self.synced = records.synced[first_kernel]
        self.has_synced = self.synced > self.previous

    def awaited_kernels(self) -> np.ndarray:
        """For each call, the kernel whose end the host waited for before it, or -1."""
        pieces, rank, has_synced = self.pieces, self.rank, self.has_synced
        ranks_by_end = pieces.rank[self.by_end]
        last_done = asof_join(ranks_by_end, pieces.end[self.by_end], rank, self.returned)
        done_count = np.maximum(last_done + 1, np.searchsorted(ranks_by_end, rank))
        pending = np.flatnonzero(self.opens_call) - done_count
        is_queue_full = np.abs(pending - FULL_QUEUE) < FULL_QUEUE // 10
        last_done = take(self.by_end, last_done)

        awaited = np.where(is_queue_full, last_done, -1)
        awaited[has_synced] = asof_join(pieces.rank, pieces.end, rank[has_synced], self.synced[has_synced])
        ends_too_late = pieces.end[awaited] > pieces.start[self.first_kernel]
        awaited[ends_too_late | (awaited == self.first_kernel)] = -1

        is_pause = self.returned - self.previous > 4 * SLACK_NS
        paused = np.flatnonzero(is_pause & ~self.is_first & ~has_synced & (awaited < 0))
        awaited[paused] = self._awaited_in_untraced_calls(paused, last_done[paused])
        return awaited

    def _awaited_in_untraced_calls(self, calls: np.ndarray, last_done: np.ndarray) -> np.ndarray:
        """A host waited if it wakes right at a kernel's end, or if it stalls and is back while the GPU still works."""
        pieces, by_end, returned = self.pieces, self.by_end, self.returned[calls]
        next_to_end = asof_join(pieces.rank[by_end], pieces.end[by_end], self.rank[calls], returned, later=True)
        running = take(by_end, next_to_end)
        is_running = (running >= 0) & (self.launched[running] < returned)
        nearest = np.where(is_running, running, last_done)

        pause_ns = returned - self.previous[calls]
        since_end = returned - pieces.end[nearest]
        woke_at_its_end = np.abs(since_end) <= SLACK_NS // 2
        stalled_beside_it = (pause_ns > STALL_NS) & (10 * since_end < pause_ns)
        was_launched = self.launched[nearest] < returned
        return np.where(was_launched & (woke_at_its_end | stalled_beside_it), nearest, -1)
