"""The host's lane of a capture: a piece for each launch call, and the work on the GPU that each had to wait for."""

from typing import NamedTuple

import numpy as np

from moescope.analysis.sources.derived.clocks import SLACK_NS
from moescope.analysis.sources.grouping import NEVER, asof_join, changes, order_by
from moescope.analysis.step.pieces import Pieces, Role
from moescope.analysis.step.replay import Edges, Link

STALL_NS = 1_000_000  # Python takes some tens of microseconds for a launch. A host that takes this long did more.
FULL_QUEUE = 950  # With about a thousand launches pending, CUDA makes the host wait.


class Kernels(Pieces):
    """With the columns that only building the graph needs. A time that was not recorded is NEVER."""

    launched: np.ndarray  # When its launch call returned.
    synced: np.ndarray  # When the last sync before that call returned.
    caller: np.ndarray
    stretch: np.ndarray  # Of consecutive steps. Each is a window of the replay.


class HostSteps(NamedTuple):
    """For each `rank_step`. Where it marks no steps, the start is later than all times and the ends are earlier."""

    start: np.ndarray
    end: np.ndarray
    earlier_work_end: np.ndarray  # Of the steps before these, which the graph does not hold.


def host_lane(kernels: Kernels, steps: HostSteps) -> tuple[Pieces, Edges]:
    """Its pieces are numbered from the last kernel on. The replay of a CUDA graph is one call."""
    calls = _Calls(kernels, steps)
    first_kernel, awaited, has_synced = calls.first_kernel, calls.awaited_kernels(), calls.has_synced

    waited_for_earlier_work = has_synced & (awaited < 0)
    earlier_work_end = steps.earlier_work_end[first_kernel.rank_step]
    resumed = np.maximum(calls.previous, np.minimum(earlier_work_end, first_kernel.synced))
    began = np.where(waited_for_earlier_work, resumed, calls.previous)
    lane = kernels.take(
        first_kernel.rows,
        start=np.minimum(began, calls.returned),
        end=calls.returned,
        name=first_kernel.caller,
        role=Role.LAUNCH,
        stream=-1,
        chained=~calls.is_first,
        meeting=-1,
        leaves_early=False,
        lacks_peers=False,
    )

    rows = len(kernels) + np.arange(len(lane))
    call_of_kernel = rows[np.cumsum(calls.opens_call) - 1]
    return lane, Edges.joined(
        Edges.of(call_of_kernel, calls.by_launch),
        Edges.of(awaited[has_synced], rows[has_synced], Link.SYNC),
        Edges.of(awaited[~has_synced], rows[~has_synced]),
    )


class _Calls:
    """The launch calls, rank by rank in order of time."""

    def __init__(self, kernels: Kernels, steps: HostSteps) -> None:
        self.kernels = kernels
        launched = kernels[kernels.launched > NEVER]
        launched = launched[order_by(launched.rank_step, launched.launched, launched.start)]
        self.by_launch = launched.rows
        self.by_end = launched[order_by(launched.rank_step, launched.end)]
        self.opens_call = changes(launched.rank_step) | changes(launched.launched)
        self.first_kernel = first_kernel = launched[self.opens_call]

        self.is_first = changes(first_kernel.rank_step)
        # A call may return after its kernel has started.
        self.returned = np.minimum(first_kernel.launched, first_kernel.start)
        step_start = np.minimum(steps.start[first_kernel.rank_step], self.returned)
        self.previous = np.where(self.is_first, step_start, np.roll(self.returned, 1))
        self.has_synced = first_kernel.synced > self.previous

    def awaited_kernels(self) -> np.ndarray:
        """For each call, the kernel whose end the host waited for before it, or -1."""
        kernels, by_end, first_kernel = self.kernels, self.by_end, self.first_kernel
        last_done = asof_join(by_end.rank_step, by_end.end, first_kernel.rank_step, self.returned)
        done_count = np.maximum(last_done + 1, np.searchsorted(by_end.rank_step, first_kernel.rank_step))
        pending = np.flatnonzero(self.opens_call) - done_count
        is_queue_full = np.abs(pending - FULL_QUEUE) < FULL_QUEUE // 10
        last_done = by_end.row_of(last_done)

        awaited, after_sync = np.where(is_queue_full, last_done, -1), first_kernel[self.has_synced]
        awaited[self.has_synced] = asof_join(kernels.rank_step, kernels.end, after_sync.rank_step, after_sync.synced)
        ends_too_late = kernels.end[awaited] > first_kernel.start
        awaited[ends_too_late | (awaited == first_kernel.rows)] = -1

        is_pause = self.returned - self.previous > 4 * SLACK_NS
        is_explained = self.is_first | self.has_synced | (awaited >= 0)
        paused = np.flatnonzero(is_pause & ~is_explained)
        awaited[paused] = self._awaited_in_untraced_calls(paused, last_done[paused])
        return awaited

    def _awaited_in_untraced_calls(self, calls: np.ndarray, last_done: np.ndarray) -> np.ndarray:
        """A host waited if it wakes right at a kernel's end, or if it stalls and is back while the GPU still works."""
        kernels, by_end, returned = self.kernels, self.by_end, self.returned[calls]
        next_to_end = asof_join(by_end.rank_step, by_end.end, self.first_kernel.rank_step[calls], returned, later=True)
        running = kernels[by_end.row_of(next_to_end)]
        is_running = (next_to_end >= 0) & (running.launched < returned)
        nearest = kernels[np.where(is_running, running.rows, last_done)]

        pause_ns = returned - self.previous[calls]
        since_end = returned - nearest.end
        woke_at_its_end = np.abs(since_end) <= SLACK_NS // 2
        stalled_beside_it = (pause_ns > STALL_NS) & (10 * since_end < pause_ns)
        was_launched = nearest.launched < returned
        return np.where(was_launched & (woke_at_its_end | stalled_beside_it), nearest.rows, -1)
