"""Store a table as it is converted: drop rows with impossible times, cut overrunning kernels, and survey the rest.

The survey is all that numbering the ranks and classing the kernels need, so neither reads a table.
"""

import re
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa

from moescope.analysis.report import counted
from moescope.analysis.sources.columns import among, codes, distinct, numbers
from moescope.analysis.sources.derived import classes
from moescope.analysis.sources.grouping import GroupBy
from moescope.analysis.sources.readers.events import COLUMNS
from moescope.analysis.sources.readers.parts import read_part, write_part

OVERRUN_NS = 200_000  # Kernels of one stream may overlap a little, as with programmatic dependent launch.
_LATEST_NS = 4 * 10**18  # Sums of two times must fit 64 bits.
_NO_TIME = -(2**63)
_PID = 0xFFFFFF  # Nsight keeps the machine in the bits above.
_POSITION = re.compile(r"rank=\d|PP:\d+[FBIW]0$")


@dataclass(slots=True)
class ProcessSurvey:
    start_ns: int = _LATEST_NS
    end_ns: int = -_LATEST_NS
    rows: int = 0
    parts: list[str] = field(default_factory=list)  # The names of its files.
    main_thread: int | None = None  # The thread that has the process's id, if that has a row.
    devices: dict[int, int] = field(default_factory=dict)  # How many rows each has.
    graph_devices: set[int] = field(default_factory=set)  # Those that replay CUDA graphs whose kernels were not traced.
    groups: list[tuple[str, str | None, int | None]] = field(default_factory=list)  # Description, communicator, size.
    positions: dict[str, int] = field(default_factory=dict)  # When each range began that states its place in the job.


@dataclass(slots=True)
class Survey:
    processes: dict[int, ProcessSurvey] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    kernel_ns: int = 0
    ambiguous_ns: dict[str, int] = field(default_factory=dict)  # Of kernels whose name leaves open if they communicate.
    recorded: set[str] = field(default_factory=set)  # Those of them that the profiler recorded as collectives.


class TableWriter:
    """Takes a table's rows in chunks, from any thread and in any order."""

    def __init__(self, table: str, folder: Path) -> None:
        self._table, self._folder = table, folder
        self._survey, self._lock = Survey(), threading.Lock()
        self._untimed = self._overruns = 0
        self._cut_ns: Counter[str] = Counter()
        self._with_zeros: list[tuple[Path, int]] = []  # Whether zero is a time shows only when all rows are known.

    def add(self, name: str, chunk: pa.Table) -> None:
        """The names of the chunks sort in the order of their rows."""
        is_timed = _has_times(self._table, chunk)
        if not is_timed.all():
            with self._lock:
                self._untimed += int((~is_timed).sum())
            chunk = chunk.filter(is_timed)
        processes, process_of_row = distinct(numbers(chunk, "process"))
        chunk = chunk.select([column for column in COLUMNS[self._table] if column in chunk.column_names])
        chunk = chunk.take(_grouped(process_of_row)) if len(processes) > 1 else chunk
        sizes = np.bincount(process_of_row)
        for process, size, end in zip(processes.tolist(), sizes, np.cumsum(sizes), strict=True):
            file, rows = self._folder / f"{self._table}-{name}-{process}.parquet", chunk.slice(end - size, size)
            if numbers(rows, "start_ns").all():
                self._keep(file, process, rows)
            else:
                write_part(file, rows)
                self._with_zeros.append((file, process))

    def finish(self, kernel_parts: Callable[[], list[Path]]) -> Survey:
        zeros, are_lost = 0, False
        if self._with_zeros:
            parts = list(self._folder.glob(f"{self._table}-*"))
            are_lost = _far_from_zero(parts if self._table == "kernels" else parts + kernel_parts())
        for file, process in sorted(self._with_zeros):
            rows = read_part(file, self._table, COLUMNS[self._table])
            kept = rows.filter(numbers(rows, "start_ns") != 0) if are_lost else rows
            zeros += len(rows) - len(kept)
            file.unlink()
            if len(kept):
                self._keep(file, process, kept)

        notes = self._survey.notes
        if self._untimed:
            notes.append(f"left out {self._untimed:,} of its {self._table} with a negative duration or no time")
        if zeros:
            notes.append(f"left out {zeros:,} of its {self._table} with a zero timestamp")
        if self._overruns:
            name, cut_ns = self._cut_ns.most_common(1)[0]
            notes.append(
                f"the duration of {counted(self._overruns, 'kernel')} overruns later kernels of the same stream, which "
                f"cannot be, so it is cut where the next starts; that takes {cut_ns / 1e6:,.3f} ms from {name[:80]}"
            )
        return self._survey

    def _keep(self, file: Path, process: int, rows: pa.Table) -> None:
        if self._table == "kernels":
            rows = self._cut_overruns(rows)
        write_part(file, rows)
        starts = numbers(rows, "start_ns")
        first_ns, last_ns = int(starts.min()), int(max(starts.max(), numbers(rows, "end_ns", _NO_TIME).max()))
        with self._lock:
            found = self._survey.processes.setdefault(process, ProcessSurvey())
            found.start_ns, found.end_ns = min(found.start_ns, first_ns), max(found.end_ns, last_ns)
            found.rows += len(rows)
            found.parts.append(file.name)
            if self._table in ("calls", "ranges"):
                _survey_host(found, process, rows)
            elif self._table in ("kernels", "copies"):
                _count_devices(found, rows)
            if self._table == "copies":
                found.graph_devices.update(np.unique(numbers(rows, "device")[among(rows, "kind", "graph")]).tolist())
            elif self._table == "kernels":
                self._survey_kernels(found, rows)

    def _cut_overruns(self, kernels: pa.Table) -> pa.Table:
        rows, new_ends = _overruns(kernels)
        if not len(rows):
            return kernels
        ends = numbers(kernels, "end_ns").copy()
        with self._lock:
            self._overruns += len(rows)
            for name, cut_ns in zip(kernels["name"].take(rows).to_pylist(), ends[rows] - new_ends, strict=True):
                self._cut_ns[name] += int(cut_ns)
        ends[rows] = new_ends
        return kernels.set_column(kernels.column_names.index("end_ns"), "end_ns", pa.array(ends))

    def _survey_kernels(self, found: ProcessSurvey, kernels: pa.Table) -> None:
        survey, names = self._survey, kernels["name"].combine_chunks()
        durations = numbers(kernels, "end_ns") - numbers(kernels, "start_ns")
        counts, totals = np.bincount(codes(names)), np.bincount(codes(names), durations)
        recorded = np.bincount(codes(names)[_stating(kernels, "collective")], minlength=len(counts))
        survey.kernel_ns += int(durations.sum())
        used = np.flatnonzero(counts)
        for code, name in zip(used, names.dictionary.take(used).to_pylist(), strict=True):
            if classes.is_ambiguous(name):
                survey.ambiguous_ns[name] = survey.ambiguous_ns.get(name, 0) + int(totals[code])
                if recorded[code] == counts[code]:
                    survey.recorded.add(name)
        if len(described := _stating(kernels, "description")):
            firsts = described[GroupBy(codes(kernels["description"].combine_chunks())[described]).first]
            for row in kernels.select(["description", "communicator", "group_size"]).take(firsts).to_pylist():
                if (group := tuple(row.values())) not in found.groups:
                    found.groups.append(group)


def _stating(rows: pa.Table, column: str) -> np.ndarray:
    """The rows that have a value in a column, which a format may lack."""
    return np.flatnonzero(rows[column].is_valid()) if column in rows.column_names else np.arange(0)


def _grouped(ids: np.ndarray) -> np.ndarray:
    """A stable order by small ids. As one or two bytes they are sorted in linear time."""
    return np.argsort(ids.astype(np.min_scalar_type(ids.max())), kind="stable")


def _survey_host(found: ProcessSurvey, process: int, rows: pa.Table) -> None:
    if found.main_thread is None:
        threads = numbers(rows, "thread")
        found.main_thread = next((thread for thread in (process, process & _PID) if thread in threads), None)
    if "kind" in rows.column_names:  # Ranges have one, and calls do not.
        for name in filter(_POSITION.match, rows["name"].combine_chunks().dictionary.to_pylist()):
            if len(starts := numbers(rows, "start_ns")[among(rows, "name", name)]):
                found.positions[name] = min(int(starts.min()), found.positions.get(name, _LATEST_NS))


def _count_devices(found: ProcessSurvey, rows: pa.Table) -> None:
    devices, device_of_row = distinct(numbers(rows, "device"))
    for device, count in zip(devices.tolist(), np.bincount(device_of_row).tolist(), strict=True):
        found.devices[device] = found.devices.get(device, 0) + count


def _has_times(table: str, batch: pa.Table) -> np.ndarray:
    starts, ends = numbers(batch, "start_ns", _NO_TIME), numbers(batch, "end_ns", _NO_TIME)
    ended = (starts <= ends) & (ends <= _LATEST_NS)
    if table == "ranges":  # One may still be open when the capture ends.
        ended |= ends == _NO_TIME
    return (starts > -_LATEST_NS) & (starts < _LATEST_NS) & ended


def _far_from_zero(parts: list[Path]) -> bool:
    """Zero is a real time in a trace that starts there, and a lost timestamp where all others lie far from it."""
    count, first, last = 0, _LATEST_NS, 0
    for part in parts:
        starts = np.unique(numbers(read_part(part, "kernels", ["start_ns"]), "start_ns"))
        if len(starts := starts[starts > 0]):
            count, first, last = count + len(starts), min(first, int(starts[0])), max(last, int(starts[-1]))
    return count > 0 and (first >= 10**9 or (count >= 10 and first > 100 * (last - first) / count))


def _overruns(kernels: pa.Table) -> tuple[np.ndarray, np.ndarray]:
    """The rows of one process that outlast the whole of the next kernel in their stream, and when that one starts."""
    starts, ends = numbers(kernels, "start_ns"), numbers(kernels, "end_ns")
    if not np.any(ends - starts > OVERRUN_NS):
        return np.arange(0), np.arange(0)
    streams = GroupBy(numbers(kernels, "device"), numbers(kernels, "stream"))
    order = np.argsort(starts, kind="stable")  # Nearly in order already, and so quicker than one sort by both.
    order = order[_grouped(streams.ids[order])]
    earlier, later = order[:-1], order[1:]
    suspects = np.flatnonzero((ends - starts > OVERRUN_NS)[earlier])
    earlier, later, launches = earlier[suspects], later[suspects], numbers(kernels, "correlation")
    # The branches of one CUDA graph run side by side, and may be reported on one stream.
    in_one_graph = (launches[earlier] == launches[later]) & (launches[earlier] >= 0)
    overruns = (streams.ids[earlier] == streams.ids[later]) & (ends[earlier] > ends[later]) & ~in_one_graph
    overruns &= ends[earlier] - starts[later] > OVERRUN_NS
    earlier, later = earlier[overruns], later[overruns]
    # Where many overlap, the profiler's stream is no queue, and the durations are not at fault.
    rare = np.bincount(streams.ids[earlier], minlength=streams.size) <= streams.count // 8
    kept = rare[streams.ids[earlier]]
    return earlier[kept], starts[later[kept]]
