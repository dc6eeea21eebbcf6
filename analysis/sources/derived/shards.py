"""Attribute a capture in shards, each of one large process or of many small ones, which are worked out together.

A job of thousands of ranks then has tens of files, and a query over all ranks opens no more.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from moescope.analysis.sources.columns import BATCH_ROWS, concat, extend, nullable, numbers, take
from moescope.analysis.sources.derived.ranks import RankSource, parts_by_process
from moescope.analysis.sources.derived.threads import ThreadAxis
from moescope.analysis.sources.grouping import GroupBy, join
from moescope.analysis.sources.readers.events import COLUMNS
from moescope.analysis.sources.readers.parts import Part, read_parts
from moescope.analysis.sources.readers.trace import Trace


@dataclass(frozen=True, slots=True)
class Process:
    """One process of one file."""

    file: int
    trace: Trace
    pid: int
    parts: list[Part]
    members: list[RankSource]
    shift_ns: int  # What puts its times on the capture's axis.
    last_ns: int  # The file's end.

    @property
    def is_one_rank(self) -> bool:
        """Otherwise each of its devices is one."""
        return any(member.whole_process or member.device is None for member in self.members)


def plan(traces: list[Trace], members: list[RankSource]) -> list[list[Process]]:
    """The processes of each shard, in order of rank. Several share one if all their tables together fit a batch."""
    members_of = defaultdict(list)
    for member in members:
        members_of[member.file, member.process].append(member)
    origin = min(trace.about["base_ns"] for trace in traces)
    processes = []
    for file, trace in enumerate(traces):
        ends = [part.end_ns for table in ("kernels", "copies", "ranges") for part in trace.parts(table)]
        shift_ns, last_ns = trace.about["base_ns"] - origin, max(ends, default=0)
        for pid, parts in parts_by_process(trace).items():
            parts += trace.parts("waits", pid)
            processes.append(Process(file, trace, pid, parts, members_of[file, pid], shift_ns, last_ns))
    processes.sort(key=lambda process: process.members[0].rank or 0 if process.members else -1)

    shards: list[list[Process]] = [[]]  # Even an empty capture gives its tables their columns.
    held = 0
    for process in processes:
        rows = sum(part.rows for part in process.parts)
        if held and held + rows > BATCH_ROWS:
            shards.append([])
            held = 0
        shards[-1].append(process)
        held += rows
    return shards


class Shard:
    """Reads the rows of some processes, on the capture's time axis. A row's `process` is an index into `processes`."""

    def __init__(self, processes: list[Process]) -> None:
        self.processes = processes
        self._whole: dict[str, pa.Table] = {}
        self._shift_ns = np.array([process.shift_ns for process in processes], np.int64)
        self._last_ns = np.array([process.last_ns for process in processes], np.int64)
        self._is_one_rank = np.array([process.is_one_rank for process in processes], bool)
        self.axis = ThreadAxis([process.parts for process in processes], self._shift_ns, self._last_ns)

    def batches(self, table: str, names: list[str]) -> Iterator[pa.Table]:
        """These columns of all rows, in one batch or more. A range that the capture's end closes is marked as `cut`."""
        parts = [(index, part) for index, process in enumerate(self.processes) for part in process.parts]
        parts = [(index, part) for index, part in parts if part.table == table]
        if len(self.processes) == 1 and parts:  # Its ranges may not fit in memory.
            yield from (self._read([part], table, names) for part in parts)
            return
        if table not in self._whole:  # Opening a small part takes longer than reading it, so each is opened once.
            self._whole[table] = self._read(parts, table, list(COLUMNS[table]))
        added = [name for name in self._whole[table].column_names if name not in COLUMNS[table]]
        yield self._whole[table].select(names + added)

    def fetch(self, tables: list[str], names: list[str]) -> pa.Table:
        return concat([batch for table in tables for batch in self.batches(table, names)])

    def rank_keys(self, activity: pa.Table) -> np.ndarray:
        """A number that is equal for the rows of one rank, which is a process or else one of its devices."""
        process = numbers(activity, "process")
        return GroupBy(process, np.where(self._is_one_rank[process], 0, numbers(activity, "device"))).ids

    def with_ranks(self, rows: pa.Table, on_host: bool) -> pa.Table:
        """The rows with their rank, file and pid. What the host does for none of its devices goes to its first rank."""
        process = numbers(rows, "process")
        first_ranks = np.array([p.members[0].rank if p.members else -1 for p in self.processes], np.int32)
        ranks = np.where(on_host | self._is_one_rank[process], first_ranks[process], -1)
        if "device" in rows.column_names:
            members = [(index, member) for index, p in enumerate(self.processes) for member in p.members]
            on_devices = [(index, member.device, member.rank) for index, member in members if member.device is not None]
            owners, devices, device_ranks = np.array(on_devices, np.int64).reshape(-1, 3).T
            member = join([owners, devices], [process, numbers(rows, "device")])
            ranks = np.where(member >= 0, take(device_ranks, member), ranks)
        files = np.array([p.file for p in self.processes], np.int32)
        pids = np.array([p.pid for p in self.processes], np.int64)
        origin = pa.table({"rank": nullable(ranks.astype(np.int32)), "file": files[process], "process": pids[process]})
        return extend(origin, {name: rows[name] for name in rows.column_names if name != "process"})

    def _read(self, parts: list[tuple[int, Part]], table: str, names: list[str]) -> pa.Table:
        rows = read_parts([self.processes[index].trace.path(part) for index, part in parts], table, names)
        process = np.repeat(np.array([index for index, _ in parts], np.int64), [part.rows for _, part in parts])
        added = {"process": process}
        if table == "ranges":
            added["cut"] = rows["end_ns"].is_null()
        if rows["end_ns"].null_count:
            rows = extend(rows, {"end_ns": pc.coalesce(rows["end_ns"], self._last_ns[process])})
        if self._shift_ns.any():
            added |= {time: numbers(rows, time) + self._shift_ns[process] for time in ("start_ns", "end_ns")}
        return extend(rows, added)
