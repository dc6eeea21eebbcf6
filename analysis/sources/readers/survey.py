"""Store a table as it is converted: drop rows with impossible times, cut overrunning kernels, and survey the rest."""

import threading
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from moescope.analysis.report import counted
from moescope.analysis.sources.columns import among, codes, distinct, extend, numbers
from moescope.analysis.sources.derived import classes
from moescope.analysis.sources.grouping import NEVER, GroupBy, changes
from moescope.analysis.sources.readers.events import COLUMNS, LATEST_NS
from moescope.analysis.sources.readers.parts import Part, read_parts, write_part

OVERRUN_NS = 200_000  # Kernels of one stream may overlap a little, as with programmatic dependent launch.
_POSITION = r"^(rank=\d|PP:\d+[FBIW]0$)"


@dataclass(slots=True)
class Survey:
    parts: list[Part] = field(default_factory=list)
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

    def finish(self, kernels_folder: Path) -> Survey:
        zeros = self._keep_those_with_zeros(kernels_folder) if self._with_zeros else 0
        self._survey.parts.sort(key=lambda part: part.name)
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

    def _keep_those_with_zeros(self, kernels_folder: Path) -> int:
        """Returns how many rows were left out."""
        are_lost = _far_from_zero({*self._folder.glob(f"{self._table}-*"), *kernels_folder.glob("kernels-*")})
        left_out = 0
        for file, process in self._with_zeros:
            rows = read_parts([file], self._table, COLUMNS[self._table])
            kept = rows.filter(numbers(rows, "start_ns") != 0) if are_lost else rows
            left_out += len(rows) - len(kept)
            file.unlink()
            if len(kept):
                self._keep(file, process, kept)
        return left_out

    def _keep(self, file: Path, process: int, rows: pa.Table) -> None:
        if self._table == "kernels":
            rows = self._cut_overruns(rows)
            with self._lock:
                self._survey_kernels(rows)
        write_part(file, rows)
        self._survey.parts.append(_describe(file.name, self._table, process, rows))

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
        return extend(kernels, {"end_ns": ends})

    def _survey_kernels(self, kernels: pa.Table) -> None:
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


def _describe(name: str, table: str, process: int, rows: pa.Table) -> Part:
    starts, ends = numbers(rows, "start_ns"), numbers(rows, "end_ns", NEVER)
    part = Part(name, table, process, len(rows), int(starts.min()), int(max(starts.max(), ends.max())))
    if table in ("calls", "ranges"):
        threads = numbers(rows, "thread")
        part.threads = distinct(threads[changes(threads)])[0].tolist()
    else:
        devices, device_of_row = distinct(numbers(rows, "device"))
        part.devices = dict(zip(devices.tolist(), np.bincount(device_of_row).tolist(), strict=True))
    if table == "ranges":
        names = rows["name"].combine_chunks()
        for code in np.flatnonzero(pc.match_substring_regex(names.dictionary, _POSITION)):
            if len(named := starts[codes(names) == code]):
                part.positions.append((int(named.min()), names.dictionary[code].as_py()))
    elif table == "copies":
        part.graph_devices = np.unique(numbers(rows, "device")[among(rows, "kind", "graph")]).tolist()
    elif table == "kernels" and len(described := _stating(rows, "description")):
        firsts = rows.take(described[GroupBy(codes(rows["description"])[described]).first]).to_pylist()
        part.groups = [(row["description"], row.get("communicator"), row.get("group_size")) for row in firsts]
    return part


def _stating(rows: pa.Table, column: str) -> np.ndarray:
    """The rows that have a value in a column, which a format may lack."""
    return np.flatnonzero(rows[column].is_valid()) if column in rows.column_names else np.arange(0)


def _grouped(ids: np.ndarray) -> np.ndarray:
    """A stable order by small ids. As one or two bytes they are sorted in linear time."""
    return np.argsort(ids.astype(np.min_scalar_type(ids.max())), kind="stable")


def _has_times(table: str, batch: pa.Table) -> np.ndarray:
    starts, ends = numbers(batch, "start_ns", NEVER), numbers(batch, "end_ns", NEVER)
    ended = (starts <= ends) & (ends <= LATEST_NS)
    if table == "ranges":  # One may still be open when the capture ends.
        ended |= ends == NEVER
    return (starts > -LATEST_NS) & (starts < LATEST_NS) & ended


def _far_from_zero(files: set[Path]) -> bool:
    """Zero is a real time in a trace that starts there, and a lost timestamp where all others lie far from it."""
    count, first, last = 0, LATEST_NS, 0
    for file in files:
        starts = np.unique(numbers(read_parts([file], "kernels", ["start_ns"]), "start_ns"))
        if len(starts := starts[starts > 0]):
            count, first, last = count + len(starts), min(first, int(starts[0])), max(last, int(starts[-1]))
    return count > 0 and (first >= 10**9 or (count >= 10 and first > 100 * (last - first) / count))


def _overruns(kernels: pa.Table) -> tuple[np.ndarray, np.ndarray]:
    """The rows of one process that outlast the whole of the next kernel in their stream, and when that one starts."""
    starts, ends = numbers(kernels, "start_ns"), numbers(kernels, "end_ns")
    streams = GroupBy(numbers(kernels, "device"), numbers(kernels, "stream"))
    order = np.argsort(starts, kind="stable")  # Nearly in order already, and so quicker than one sort by both.
    order = order[_grouped(streams.ids[order])]
    earlier, later = order[:-1], order[1:]
    overlaps = ends[earlier] - starts[later] > OVERRUN_NS
    earlier, later, launches = earlier[overlaps], later[overlaps], numbers(kernels, "correlation")
    # The branches of one CUDA graph run side by side, and may be reported on one stream.
    in_one_graph = (launches[earlier] == launches[later]) & (launches[earlier] >= 0)
    overruns = (streams.ids[earlier] == streams.ids[later]) & (ends[earlier] > ends[later]) & ~in_one_graph
    earlier, later = earlier[overruns], later[overruns]
    # Where many overlap, the profiler's stream is no queue, and the durations are not at fault.
    rare = np.bincount(streams.ids[earlier], minlength=streams.size) <= streams.count // 8
    kept = rare[streams.ids[earlier]]
    return earlier[kept], starts[later[kept]]
