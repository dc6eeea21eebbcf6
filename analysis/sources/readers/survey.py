"""Clean a freshly converted table: drop rows with impossible times, cut overrunning kernels, and summarise the rest.

The summary is all that numbering the ranks and classing the kernels need, so neither reads a table.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from moescope.analysis.sources.columns import among, distinct, map_names, numbers, parquet_writer, read_parquet, take
from moescope.analysis.sources.derived import classes

OVERRUN_NS = 200_000  # Kernels of one stream may overlap a little, as with programmatic dependent launch.
_LATEST_NS = 4 * 10**18  # Sums of two times must fit 64 bits.
_NO_TIME = -(2**63)
_POSITION = re.compile(r"rank=\d|PP:\d+[FBIW]0$")
_READ = {
    "kernels": ["device", "stream", "correlation", "name", "collective", "communicator", "group_size", "description"],
    "copies": ["device", "kind"],
    "ranges": ["name"],
}


class ProcessSurvey(TypedDict):
    process: int
    start_ns: int
    end_ns: int
    devices: list[tuple[int, int]]  # Each device, and how many rows it has.
    graph_devices: list[int]  # Those that replay CUDA graphs whose kernels were not traced.
    groups: list[list[Any]]  # The description, communicator and size of each described process group.
    positions: list[str]  # The names of its ranges that state its place in the job.


class Survey(TypedDict):
    rows: int
    notes: list[str]
    processes: list[ProcessSurvey]
    kernel_ns: int
    ambiguous_ns: dict[str, int]  # Total time, for each kernel whose name does not show if it communicates.
    recorded: list[str]  # Those of them that the profiler recorded as collectives.


def survey(table: str, parts: list[Path], kernel_parts: Callable[[], list[Path]]) -> Survey:
    """Summarise a table's parts, first rewriting them if some rows are invalid."""
    summary = _Summary(table)
    untimed = zeros = overruns = 0
    for batch in _batches(parts, ["process", "start_ns", "end_ns", *_READ.get(table, [])]):
        valid = _has_times(table, batch)
        untimed += len(batch) - int(valid.sum())
        batch = batch if valid.all() else batch.filter(valid)
        zeros += int(np.count_nonzero(numbers(batch, "start_ns") == 0))
        overruns += len(_overruns(batch)[0]) if table == "kernels" else 0
        summary.add(batch)
    if zeros and not _far_from_zero(parts if table == "kernels" else parts + kernel_parts()):
        zeros = 0
    if not (untimed or zeros or overruns):
        return summary.result([])

    summary, notes = _Summary(table), []
    for part in parts:
        _rewrite(table, part, drop_zeros=zeros > 0, summary=summary)
    if untimed:
        notes.append(f"left out {untimed:,} of its {table} with a negative duration or no time")
    if zeros:
        notes.append(f"left out {zeros:,} of its {table} with a zero timestamp")
    if summary.cut_ns:
        name, cut_ns = summary.cut_ns.most_common(1)[0]
        notes.append(
            f"the duration of {overruns:,} kernel(s) overruns later kernels of the same stream, which cannot be, so "
            f"each ends where the next starts; that takes {cut_ns / 1e6:,.3f} ms from {name[:80]}"
        )
    return summary.result(notes)


class _Summary:
    def __init__(self, table: str) -> None:
        self.table, self.rows, self.kernel_ns = table, 0, 0
        self.cut_ns: Counter[str] = Counter()
        self._processes: dict[int, ProcessSurvey] = {}
        self._devices: dict[int, Counter[int]] = {}
        self._ambiguous_ns: Counter[str] = Counter()
        self._recorded: set[str] = set()

    def add(self, batch: pa.Table) -> None:
        self.rows += len(batch)
        starts = numbers(batch, "start_ns")
        ends = np.maximum(numbers(batch, "end_ns", _NO_TIME), starts)
        processes, process_of_row = distinct(numbers(batch, "process"))
        for index, process in enumerate(processes.tolist()):
            rows = process_of_row == index
            start, end = int(starts[rows].min()), int(ends[rows].max())
            found = self._processes.setdefault(
                process,
                ProcessSurvey(
                    process=process, start_ns=start, end_ns=end, devices=[], graph_devices=[], groups=[], positions=[]
                ),
            )
            found["start_ns"], found["end_ns"] = min(found["start_ns"], start), max(found["end_ns"], end)
            if self.table in ("kernels", "copies"):
                devices, device_of_row = distinct(numbers(batch, "device")[rows])
                counts = dict(zip(devices.tolist(), np.bincount(device_of_row).tolist(), strict=True))
                self._devices.setdefault(process, Counter()).update(counts)
            if self.table == "copies":
                replaying = numbers(batch, "device")[rows & among(batch, "kind", "graph")]
                found["graph_devices"] = sorted({*found["graph_devices"], *np.unique(replaying).tolist()})
        if self.table == "kernels":
            self._add_kernels(batch, ends - starts)
        elif self.table == "ranges":
            stating = map_names(batch, "name", lambda name: bool(_POSITION.match(name)), missing=0) > 0
            for row in batch.select(["process", "name"]).filter(stating).to_pylist():
                if row["name"] not in (positions := self._processes[row["process"]]["positions"]):
                    positions.append(row["name"])

    def _add_kernels(self, batch: pa.Table, durations: np.ndarray) -> None:
        self.kernel_ns += int(durations.sum())
        names = batch["name"].combine_chunks()
        codes = names.indices.to_numpy()
        counts, totals = (np.bincount(codes, weights, len(names.dictionary)) for weights in (None, durations))
        recorded = np.bincount(codes, pc.is_valid(batch["collective"]).to_numpy(), len(names.dictionary))
        for code, name in enumerate(names.dictionary.to_pylist()):
            if counts[code] and classes.is_ambiguous(name):
                self._ambiguous_ns[name] += int(totals[code])
                if recorded[code] == counts[code]:
                    self._recorded.add(name)
        if batch["description"].null_count < len(batch):
            described = batch.select(["process", "description", "communicator", "group_size"])
            described = described.filter(pc.is_valid(batch["description"]))
            codes = described["description"].combine_chunks().indices.to_numpy()
            _, firsts = np.unique(distinct(numbers(described, "process"))[1] << 32 | codes, return_index=True)
            for row in described.take(firsts).to_pylist():
                process, *group = row.values()
                if group not in (groups := self._processes[process]["groups"]):
                    groups.append(group)

    def result(self, notes: list[str]) -> Survey:
        for process, counts in self._devices.items():
            self._processes[process]["devices"] = sorted(counts.items())
        return Survey(
            rows=self.rows,
            notes=notes,
            processes=list(self._processes.values()),
            kernel_ns=self.kernel_ns,
            ambiguous_ns=dict(self._ambiguous_ns),
            recorded=sorted(self._recorded),
        )


def _batches(parts: list[Path], names: list[str]) -> Iterator[pa.Table]:
    for part in parts:
        yield from read_parquet(part, names)


def _has_times(table: str, batch: pa.Table) -> np.ndarray:
    starts, ends = numbers(batch, "start_ns", _NO_TIME), numbers(batch, "end_ns", _NO_TIME)
    ended = (starts <= ends) & (ends <= _LATEST_NS)
    if table == "ranges":  # One may still be open when the capture ends.
        ended |= ends == _NO_TIME
    return (starts > -_LATEST_NS) & (starts < _LATEST_NS) & ended


def _far_from_zero(parts: list[Path]) -> bool:
    """Zero is a real time in a trace that starts there, and a lost timestamp where all others lie far from it."""
    count, first, last = 0, _LATEST_NS, 0
    for batch in _batches(parts, ["start_ns"]):
        starts = np.unique(numbers(batch, "start_ns"))
        if len(starts := starts[starts > 0]):
            count, first, last = count + len(starts), min(first, int(starts[0])), max(last, int(starts[-1]))
    return count > 0 and (first >= 10**9 or (count >= 10 and first > 100 * (last - first) / count))


def _overruns(kernels: pa.Table) -> tuple[np.ndarray, np.ndarray]:
    """The rows that outlast the whole of the next kernel in their stream, and when that one starts."""
    starts, ends = numbers(kernels, "start_ns"), numbers(kernels, "end_ns")
    if not np.any(ends - starts > OVERRUN_NS):
        return np.arange(0), np.arange(0)
    streams = np.zeros_like(starts)
    for column in ("process", "device", "stream"):
        values, codes = distinct(numbers(kernels, column))
        streams = streams * len(values) + codes
    _, stream_of_row = distinct(streams)
    order = np.argsort(starts, kind="stable")  # Nearly in order already, and so quicker than one sort by both.
    order = order[np.argsort(stream_of_row[order].astype(np.min_scalar_type(stream_of_row.max())), kind="stable")]
    earlier, later = order[:-1], order[1:]
    launches = numbers(kernels, "correlation")
    # The branches of one CUDA graph run side by side, and may be reported on one stream.
    in_one_graph = (launches[earlier] == launches[later]) & (launches[earlier] >= 0)
    overruns = (streams[earlier] == streams[later]) & (ends[earlier] > ends[later]) & ~in_one_graph
    overruns &= ends[earlier] - starts[later] > OVERRUN_NS
    earlier, later = earlier[overruns], later[overruns]
    # Where many overlap, the profiler's stream is no queue, and the durations are not at fault.
    sizes = np.bincount(stream_of_row)
    rare = np.bincount(stream_of_row[earlier], minlength=len(sizes)) <= sizes // 8
    kept = rare[stream_of_row[earlier]]
    return earlier[kept], take(starts, later[kept])


def _rewrite(table: str, part: Path, drop_zeros: bool, summary: _Summary) -> None:
    draft, writer = part.with_suffix(".mended"), None
    for batch in read_parquet(part):
        valid = _has_times(table, batch)
        batch = batch.filter(valid & (numbers(batch, "start_ns") != 0) if drop_zeros else valid)
        if table == "kernels":
            rows, new_ends = _overruns(batch)
            ends = numbers(batch, "end_ns").copy()
            for name, cut_ns in zip(batch["name"].take(rows).to_pylist(), ends[rows] - new_ends, strict=True):
                summary.cut_ns[name] += int(cut_ns)
            ends[rows] = new_ends
            batch = batch.set_column(batch.column_names.index("end_ns"), "end_ns", pa.array(ends))
        writer = writer or parquet_writer(draft, batch)
        writer.write_table(batch)
        summary.add(batch)
    if writer:
        writer.close()
        draft.replace(part)
