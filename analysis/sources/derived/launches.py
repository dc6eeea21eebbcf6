"""Join kernels and copies to the calls that launched them, and work out why the GPU was idle before each."""

import re

import numpy as np
import pyarrow as pa

from moescope.analysis.sources.columns import among, map_names, nullable, numbers, pick, take
from moescope.analysis.sources.derived.intervals import RangeStacks, reach_before
from moescope.analysis.sources.grouping import NEVER

_BLOCKS = re.compile(r"Synchronize|^(cuda|cu|hip)(Mem)?Free(Host)?(_v\d)?$|Memcpy(?!.*Async)")


class Launches:
    def __init__(self, activity: pa.Table, calls: pa.Table) -> None:
        starts, ids = numbers(calls, "start_ns"), numbers(calls, "correlation")
        # A runtime call and the driver call inside it can share an id. The outer one is the launch.
        order = np.lexsort((starts, ids))
        wanted = numbers(activity, "correlation")
        call = take(order, np.searchsorted(ids[order], wanted))
        call[(take(ids, call) != wanted) | (wanted < 0)] = -1

        self._calls, self._call = calls, call
        self.activity, self.known = activity, call >= 0
        self.threads = take(numbers(calls, "thread"), call)
        self.starts, self.ends = take(starts, call, NEVER), take(numbers(calls, "end_ns"), call, NEVER)

    def innermost(self, ranges: pa.Table, chosen: np.ndarray) -> np.ndarray:
        """For each piece of activity, the innermost of the chosen ranges that was open at its launch, or −1."""
        stacks = RangeStacks(*(numbers(ranges, column)[chosen] for column in ("thread", "start_ns", "end_ns")))
        return take(np.flatnonzero(chosen), stacks.innermost(self.threads, self.starts))

    def _syncs(self) -> np.ndarray:
        """The starts and ends of the host's waits for the GPU, in order of their ends."""
        activity, calls = self.activity, self._calls
        is_blocking = map_names(calls, "name", lambda name: bool(_BLOCKS.search(name)), missing=0).astype(bool)
        # An "asynchronous" copy to pageable host memory returns only when it is done.
        to_host = among(activity, "kind", "copy") & (map_names(activity, "name", lambda name: "DtoH" in name) > 0)
        is_blocking[self._call[to_host & (self.ends >= numbers(activity, "end_ns"))]] = True
        blocking = [numbers(calls, column)[is_blocking] for column in ("start_ns", "end_ns")]
        syncs = np.concatenate((blocking, self._spins()), axis=1)
        return syncs[:, np.argsort(syncs[1], kind="stable")]

    def _spins(self) -> np.ndarray:
        """Starts and ends of syncs that no call shows: DeepEP's host spins on memory until its notify kernel ends."""
        notifies = np.flatnonzero(
            self.known & (map_names(self.activity, "name", lambda n: "::notify_dispatch" in n) > 0)
        )
        launches = np.sort(self.starts[self.known])
        following = np.append(launches, NEVER)[np.searchsorted(launches, self.starts[notifies], side="right")]
        waited = following > numbers(self.activity, "start_ns")[notifies]
        spin_ends = np.minimum(following, numbers(self.activity, "end_ns")[notifies])
        return np.array([self.ends[notifies], spin_ends])[:, waited]

    def columns(self, one_rank: bool) -> dict[str, pa.Array]:
        """With `one_rank` the process is a rank. Otherwise each of its devices is."""
        sync_starts, sync_ends = self._syncs()
        last_sync = np.searchsorted(sync_ends, self.starts, side="right") - 1
        return {
            "thread": nullable(self.threads),
            "launch": pick(self._calls["name"], self._call),
            "launch_start_ns": nullable(self.starts, ~self.known),
            "launch_end_ns": nullable(self.ends, ~self.known),
            "sync_end_ns": nullable(take(sync_ends, last_sync), last_sync < 0),
            **{
                name: pa.array(values)
                for name, values in self._idle(one_rank, sync_starts, sync_ends, last_sync).items()
            },
        }

    def _idle(
        self, one_rank: bool, sync_starts: np.ndarray, sync_ends: np.ndarray, last_sync: np.ndarray
    ) -> dict[str, np.ndarray]:
        starts, ends, devices = (numbers(self.activity, column) for column in ("start_ns", "end_ns", "device"))
        ranks = np.zeros_like(devices) if one_rank else devices
        idle_from = starts.copy()  # When the device ran out of work.
        for rank in np.unique(ranks):
            rows = np.flatnonzero(ranks == rank)
            rows = rows[np.argsort(starts[rows], kind="stable")]
            idle_from[rows[1:]] = np.minimum(starts[rows], reach_before(ends[rows]))[1:]
        host_late = np.clip(self.ends, idle_from, starts) - idle_from
        # The host was late because of a sync if it stood in one when the device went idle, and launched only after it.
        first_after = np.searchsorted(sync_ends, idle_from)
        synced = (first_after <= last_sync) & (take(sync_starts, first_after) <= idle_from)
        return {
            "idle_ns": starts - idle_from,
            "idle_launch_ns": np.where(synced, 0, host_late),
            "idle_sync_ns": np.where(synced, host_late, 0),
            "idle_between_ns": np.where(self.known, starts - idle_from - host_late, 0),
        }
