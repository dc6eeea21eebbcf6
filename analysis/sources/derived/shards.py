"""Attribute a capture in shards, each of one large process or of many small ones, which are worked out together.

A job of thousands of ranks then has tens of files, and a query over all ranks opens no more.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import attrgetter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from moescope.analysis.sources.columns import BATCH_ROWS, concat, extend, nullable, numbers
from moescope.analysis.sources.derived.ranks import RankSource, parts_by_process
from moescope.analysis.sources.derived.threads import ThreadAxis
from moescope.analysis.sources.grouping import GroupBy
from moescope.analysis.sources.readers.events import COLUMNS
from moescope.analysis.sources.readers.parts import Part, read_parts
from moescope.analysis.sources.readers.trace import Trace


@dataclass(slots=True)
class Process:
    """One process of one file."""

    file: int
    trace: Trace
    pid: int
    parts: list[Part]
    shift_ns: int  # What puts its times on the capture's axis.
    last_ns: int  # The file's end.
    first_rank: int = -1
    is_one_rank: bool = False  # Otherwise each of its devices is one.
    pp: tuple[int, int | None] = (0, None)  # Its pipeline stage, and the number of stages.
    rank_of_device: dict[int, int] = field(default_factory=dict)


def plan(traces: list[Trace], members: list[RankSource]) -> list[list[Process]]:
    """The processes of each shard, in order of rank. Several share one if all their tables together fit a batch."""
    origin = min(trace.about["base_ns"] for trace in traces)
    processes = {}
    for file, trace in enumerate(traces):
        ends = [part.end_ns for table in ("kernels", "copies", "ranges") for part in trace.parts(table)]
        for pid, parts in parts_by_process(trace).items():
            parts += trace.parts("waits", pid)
            processes[file, pid] = Process(file, trace, pid, parts, trace.about["base_ns"] - origin, max(ends))
    for member in reversed(members):
        process = processes[member.file, member.process]
        process.first_rank = member.rank or 0  # Every member has a rank by now.
        process.is_one_rank = member.whole_process or member.device is None
        process.pp = member.position.get("pp", process.pp)
        if member.device is not None:
            process.rank_of_device[member.device] = process.first_rank

    shards: list[list[Process]] = [[]]  # Even an empty capture gives its tables their columns.
    held = 0
    for process in sorted(processes.values(), key=attrgetter("first_rank")):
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
        self.axis = ThreadAxis([process.parts for process in processes], self._of("shift_ns"), self._of("last_ns"))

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
        """A number that is equal for the rows of one rank."""
        process = numbers(activity, "process")
        return GroupBy(process, np.where(self._of("is_one_rank")[process], 0, numbers(activity, "device"))).ids

    def with_ranks(self, rows: pa.Table, on_host: bool) -> pa.Table:
        """The rows with their rank, file and pid. What the host does for none of its devices goes to its first rank."""
        process = numbers(rows, "process")
        ranks = np.where(on_host | self._of("is_one_rank"), self._of("first_rank"), -1).astype(np.int32)[process]
        if "device" in rows.column_names:
            devices = numbers(rows, "device")
            groups = GroupBy(process, devices)
            stated = [self.processes[process[row]].rank_of_device.get(devices[row], ranks[row]) for row in groups.first]
            ranks = np.array(stated, np.int32)[groups.ids]
        origin = {"rank": nullable(ranks), "file": self._of("file").astype(np.int32)[process]}
        columns = {name: rows[name] for name in rows.column_names if name != "process"}
        return pa.table(origin | {"process": self._of("pid")[process]} | columns)

    def _of(self, field: str) -> np.ndarray:
        """A field of each process."""
        return np.array([getattr(process, field) for process in self.processes], np.int64)

    def _read(self, parts: list[tuple[int, Part]], table: str, names: list[str]) -> pa.Table:
        rows = read_parts([self.processes[index].trace.path(part) for index, part in parts], table, names)
        process = np.repeat(np.array([index for index, _ in parts], np.int64), [part.rows for _, part in parts])
        added = {"process": process}
        if table == "ranges":
            added["cut"] = rows["end_ns"].is_null()
        if rows["end_ns"].null_count:
            rows = extend(rows, {"end_ns": pc.coalesce(rows["end_ns"], self._of("last_ns")[process])})
        if self._of("shift_ns").any():
            added |= {time: numbers(rows, time) + self._of("shift_ns")[process] for time in ("start_ns", "end_ns")}
        return extend(rows, added)
