"""Join kernels and copies to the calls that launched them, and work out why the GPU was idle before each."""

import re

import numpy as np
import pyarrow as pa

from moescope.analysis.sources.columns import among, named, nullable, numbers, pick, take
from moescope.analysis.sources.derived.intervals import reach_in_lane
from moescope.analysis.sources.derived.threads import ThreadAxis
from moescope.analysis.sources.grouping import NEVER, asof_join, join

_BLOCKS = re.compile(r"Synchronize|^(cuda|cu|hip)(Mem)?Free(Host)?(_v\d)?$|Memcpy(?!.*Async)")


class Launches:
    """For each row of activity, its launch call's start and end, and that start as a point on the threads' axis."""

    def __init__(self, activity: pa.Table, calls: pa.Table, axis: ThreadAxis) -> None:
        self.activity, self._calls = activity, calls
        self.process, wanted = numbers(activity, "process"), numbers(activity, "correlation")
        # A runtime call and the driver call inside it can share an id. The outer one is the launch.
        outer_last = np.argsort(numbers(calls, "start_ns"), kind="stable")[::-1]
        # Correlation ids restart in each process, so the id alone would join across ranks.
        keys = [numbers(calls, column)[outer_last] for column in ("process", "correlation")]
        self._call = np.where(wanted >= 0, take(outer_last, join(keys, [self.process, wanted])), -1)
        self.known = self._call >= 0
        self.starts = take(numbers(calls, "start_ns"), self._call, NEVER)
        self.ends = take(numbers(calls, "end_ns"), self._call, NEVER)
        self.points = take(axis.spans(calls)[0], self._call)

    def columns(self, rank_keys: np.ndarray) -> dict[str, pa.Array | np.ndarray]:
        starts, ends = numbers(self.activity, "start_ns"), numbers(self.activity, "end_ns")
        busy_until = reach_in_lane(rank_keys, starts, ends)
        idle_from = np.where(busy_until == NEVER, starts, np.minimum(starts, busy_until))
        host_late = np.clip(self.ends, idle_from, starts) - idle_from

        sync_process, sync_starts, sync_ends = np.concatenate((self._blocking_calls(), self._spins()), axis=1)
        last_sync = np.full(len(starts), -1)
        last_sync[self.known] = asof_join(sync_process, sync_ends, self.process[self.known], self.starts[self.known])
        # The host was late because of a sync if it stood in one when the device went idle, and launched only after it.
        sync = asof_join(sync_process, sync_ends, self.process, idle_from, later=True)
        synced = (sync >= 0) & (take(sync_starts, sync) <= idle_from) & (take(sync_ends, sync) <= self.starts)
        return {
            "thread": pick(self._calls["thread"], self._call),
            "launch": pick(self._calls["name"], self._call),
            "launch_start_ns": nullable(self.starts, ~self.known),
            "launch_end_ns": nullable(self.ends, ~self.known),
            "sync_end_ns": nullable(take(sync_ends, last_sync), last_sync < 0),
            "idle_ns": starts - idle_from,
            "idle_launch_ns": np.where(synced, 0, host_late),
            "idle_sync_ns": np.where(synced, host_late, 0),
            "idle_between_ns": np.where(self.known, starts - idle_from - host_late, 0),
        }

    def _blocking_calls(self) -> np.ndarray:
        """The process, start and end of each call in which the host waits for the GPU."""
        activity, calls = self.activity, self._calls
        is_blocking = named(calls, "name", _BLOCKS.search)
        # An "asynchronous" copy to pageable host memory returns only when it is done.
        to_host = among(activity, "kind", "copy") & named(activity, "name", lambda name: "DtoH" in name)
        is_blocking[self._call[to_host & (self.ends >= numbers(activity, "end_ns"))]] = True
        return np.array([numbers(calls, column)[is_blocking] for column in ("process", "start_ns", "end_ns")])

    def _spins(self) -> np.ndarray:
        """The same for syncs that no call shows: DeepEP's host spins on memory until its notify kernel ends."""
        notifies = np.flatnonzero(self.known & named(self.activity, "name", lambda name: "::notify_dispatch" in name))
        process, launches = self.process[notifies], self.starts[self.known]
        following = asof_join(self.process[self.known], launches, process, self.starts[notifies] + 1, later=True)
        next_launch = take(launches, following, NEVER)
        waited = next_launch > numbers(self.activity, "start_ns")[notifies]
        spin_ends = np.minimum(next_launch, numbers(self.activity, "end_ns")[notifies])
        return np.array([process, self.ends[notifies], spin_ends])[:, waited]
