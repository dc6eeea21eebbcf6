"""Convert PyTorch profiler (Kineto) JSON to Parquet tables, all in one pass over the file."""

import re
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from moescope.analysis.sources.columns import distinct, extend, numbers, take
from moescope.analysis.sources.grouping import asof_join, shared_keys
from moescope.analysis.sources.readers import events, kineto_json, kineto_repair
from moescope.analysis.sources.readers.kineto_columns import EventBatch, category
from moescope.analysis.sources.readers.kineto_json import Event, Header, Scalar
from moescope.analysis.sources.readers.survey import TableWriter
from moescope.analysis.sources.readers.text import TextFile

_BLOCK_BYTES = 128 << 10  # The objects decoded from this much JSON stay in the CPU cache.
_BATCH_ROWS = 100_000
_ON_HOST = ("calls", "ranges")
_LAUNCH = ["process", "correlation", "start_ns"]


def convert(file: Path, writers: dict[str, TableWriter]) -> events.About:
    text, tables = TextFile(file, _BLOCK_BYTES), _Tables(writers)
    header = kineto_json.read(text, tables.add, kineto_repair.read)
    header.notes[:0] = text.notes
    header.partial |= text.cut
    return _about(header, tables.finish())


class _Tables:
    """Writes host events as they come. Device events are held until the end, when their launching process is known."""

    def __init__(self, writers: dict[str, TableWriter]) -> None:
        self._writers = writers
        self._batches = {table: EventBatch(table) for table in events.COLUMNS}
        self._held: dict[str, list[pa.Table]] = defaultdict(list)
        self._processes: dict[str, Counter[int]] = {table: Counter() for table in _ON_HOST}
        self._calls: list[pa.Table] = []
        self._identity = self._chunks = 0

    def add(self, new: list[Event]) -> None:
        groups: dict[str, list[Event]] = {table: [] for table in events.COLUMNS}
        by_category: dict[Scalar, list[Event]] = {}
        for event in new:
            try:
                by_category[event.cat or event.pid].append(event)
            except KeyError:
                by_category[event.cat or event.pid] = group = groups.get(category(event.cat or event.pid)[0], [])
                group.append(event)
        for table, batch in self._batches.items():
            batch.add(groups[table])
            if len(batch) >= _BATCH_ROWS:
                self._flush(table)

    def finish(self) -> int:
        """Write what is left. Returns a checksum that identifies the capture."""
        for table in events.COLUMNS:
            self._flush(table)
        launchers, on_host = self._processes["calls"], self._processes["calls"] + self._processes["ranges"]
        likeliest = next(iter(launchers)) if len(launchers) == 1 else max(on_host, key=on_host.__getitem__, default=0)
        calls, owners = None, None
        if len(launchers) > 1 and self._held["kernels"]:
            calls = pa.concat_tables(self._calls)
            owners = _track_owners(pa.concat_tables(rows.select(_LAUNCH) for rows in self._held["kernels"]), calls)
        for table, batches in self._held.items():
            for batch in batches:
                if owners:
                    tracks, track_of_row = distinct(numbers(batch, "process"))
                    process = np.array([owners.get(track, likeliest) for track in tracks.tolist()])[track_of_row]
                elif calls is not None:
                    process = take(numbers(calls, "process"), _latest_calls(batch, calls), likeliest)
                else:
                    process = np.full(len(batch), likeliest)
                self._write(table, extend(batch, {"process": process}))
        return self._identity % 2**64

    def _flush(self, table: str) -> None:
        if not len(self._batches[table]):
            return
        rows, self._batches[table] = self._batches[table].columns(), EventBatch(table)
        self._identity += _checksum(rows)
        if table in _ON_HOST:
            processes, counts = np.unique(numbers(rows, "process"), return_counts=True)
            self._processes[table].update(dict(zip(processes.tolist(), counts.tolist(), strict=True)))
            self._write(table, rows)
        else:
            self._held[table].append(rows)
        if table == "calls":
            self._calls.append(rows.select(_LAUNCH))

    def _write(self, table: str, rows: pa.Table) -> None:
        self._chunks += 1
        self._writers[table].add(f"{self._chunks:06}", rows)


def _latest_calls(activity: pa.Table, calls: pa.Table) -> np.ndarray:
    """For each row, the last call with its correlation id before its start, or −1. Processes repeat the ids."""
    made, wanted = shared_keys([numbers(calls, "correlation")], [numbers(activity, "correlation")])
    call = asof_join(made, numbers(calls, "start_ns"), wanted, numbers(activity, "start_ns"))
    return np.where(numbers(activity, "correlation") >= 0, call, -1)


def _track_owners(kernels: pa.Table, calls: pa.Table) -> dict[int, int] | None:
    """In a trace of merged ranks, the process that drives each GPU's track. None if they do not pair up.

    Ranks that run the same program use the same ids at the same time, so only their order tells who launched what:
    the order in the file if ranks follow one another in it, or else the order of the ids.
    """
    track_of_row, process_of_call = numbers(kernels, "process"), numbers(calls, "process")
    tracks, processes = (distinct(column)[0].tolist() for column in (track_of_row, process_of_call))
    if len(tracks) != len(processes):
        return None
    by_file = dict(zip(tracks, processes, strict=True))
    by_id = dict(zip(sorted(tracks), sorted(processes), strict=True))
    one_after_another = np.count_nonzero(np.diff(process_of_call)) < len(processes)
    launched = np.count_nonzero(_latest_calls(kernels, calls) >= 0)
    for owners in (by_file, by_id) if one_after_another else (by_id, by_file):
        explained = sum(
            np.count_nonzero(_latest_calls(kernels.filter(track_of_row == t), calls.filter(process_of_call == p)) >= 0)
            for t, p in owners.items()
        )
        if explained >= 0.99 * launched:
            return owners
    return None


def _checksum(rows: pa.Table) -> int:
    """A sum over rows, so that it does not depend on where batches end."""
    mixed = np.zeros(len(rows), np.uint64)
    for column in ("start_ns", "end_ns", "process"):
        mixed = (mixed ^ (mixed >> 29) ^ numbers(rows, column).view(np.uint64)) * np.uint64(0x9E3779B97F4A7C15)
    return int(mixed.sum())


def _about(header: Header, identity: int) -> events.About:
    fields = header.fields
    distributed, devices = fields.get("distributedInfo"), fields.get("deviceProperties")
    distributed = distributed if isinstance(distributed, dict) else {}
    rank = _count(distributed.get("rank"), 2**31)
    names = [device.get("name") for device in devices if isinstance(device, dict)] if isinstance(devices, list) else []
    return {
        "rank": rank,
        "world_size": _count(distributed.get("world_size"), 2**31),
        "devices": sorted({name for name in names if name and isinstance(name, str)}),
        "host": host if isinstance(host := fields.get("host_name"), str) else None,
        "groups": _groups(distributed.get("pg_config"), rank),
        "base_ns": _count(fields.get("baseTimeNanoseconds"), 2**62) or 0,
        "identity": f"{rank} {identity}",
        "partial": header.partial,
        "notes": header.notes,
    }


def _groups(config: Any, rank: int | None) -> dict[str, list[int | None]]:
    """The described process groups that the rank is in."""
    found: dict[str, list[int | None]] = {}
    for group in config if isinstance(config, list) else []:
        match group:
            case {"pg_desc": str(description), "ranks": [int(first), *_] as ranks} if rank in ranks:
                found[description] = [ranks.index(rank), len(ranks), first]
    return found


def _count(value: Any, limit: int) -> int | None:
    digits = re.fullmatch(r"(\d{1,19})(\.0*)?", str(value), re.ASCII)
    return int(digits[1]) if digits and int(digits[1]) < limit else None
