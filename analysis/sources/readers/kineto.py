"""PyTorch profiler JSON as our four tables. One pass over the file yields them all."""

import json
import re
from collections import Counter, defaultdict
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from moescope.analysis.sources.columns import numbers, parquet_writer, take
from moescope.analysis.sources.readers import events, kineto_json, kineto_repair
from moescope.analysis.sources.readers.kineto_columns import Batch, category
from moescope.analysis.sources.readers.kineto_json import Event, Header, Scalar
from moescope.analysis.sources.readers.text import Text

_BLOCK_BYTES = 128 << 10  # The objects of so much JSON stay in the processor's cache.
_BATCH_ROWS = 100_000
_ON_HOST = ("calls", "ranges")


def convert(file: Path, folder: Path) -> None:
    """Write the tables and `about.json` into a new folder."""
    text = Text(file, _BLOCK_BYTES)
    for read in (kineto_json.read, kineto_repair.read):
        with ExitStack() as stack:
            tables = _Tables(folder, stack)
            if header := read(text, tables.add):
                identity = tables.finish()
                break
    assert header is not None  # The repair gives an answer or raises.
    header.notes[:0] = text.notes
    header.partial |= text.cut
    (folder / "about.json").write_text(json.dumps(_about(header, identity)))


class _Tables:
    """The host's events are written as they come. A device's wait for the end, which shows who launched them."""

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self._files = {table: folder / table / "0.parquet" for table in events.COLUMNS}
        self._batches = {table: Batch(table) for table in events.COLUMNS}
        self._held: dict[str, list[pa.Table]] = defaultdict(list)
        self._processes: dict[str, Counter[int]] = {table: Counter() for table in _ON_HOST}
        self._identity = 0
        self._writers: dict[str, pq.ParquetWriter] = {}
        for table, file in self._files.items():
            file.parent.mkdir(parents=True, exist_ok=True)
            self._writers[table] = stack.enter_context(parquet_writer(file, self._batches[table].columns()))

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
        """Write what is left. Returns what tells this capture from another."""
        for table in events.COLUMNS:
            self._flush(table)
        self._writers["calls"].close()
        launchers, on_host = self._processes["calls"], self._processes["calls"] + self._processes["ranges"]
        likeliest = next(iter(launchers)) if len(launchers) == 1 else max(on_host, key=on_host.__getitem__, default=0)
        calls = None
        if len(launchers) > 1:
            with pq.ParquetFile(self._files["calls"]) as stored:
                calls = stored.read(["process", "correlation", "start_ns"])
        for table, batches in self._held.items():
            for batch in batches:
                process = np.full(len(batch), likeliest) if calls is None else _launchers(batch, calls, likeliest)
                self._writers[table].write_table(batch.set_column(0, "process", pa.array(process, pa.int64())))
        return self._identity % 2**64

    def _flush(self, table: str) -> None:
        if not len(self._batches[table]):
            return
        rows, self._batches[table] = self._batches[table].columns(), Batch(table)
        self._identity += _checksum(rows)
        if table in _ON_HOST:
            processes, counts = np.unique(numbers(rows, "process"), return_counts=True)
            self._processes[table].update(dict(zip(processes.tolist(), counts.tolist(), strict=True)))
            self._writers[table].write_table(rows)
        else:
            self._held[table].append(rows)


def _launchers(activity: pa.Table, calls: pa.Table, otherwise: int) -> np.ndarray:
    """Processes repeat each other's correlation ids, so the launch is the last call with the id before the start."""
    ids, starts = (np.append(numbers(calls, name), numbers(activity, name)) for name in ("correlation", "start_ns"))
    order = np.lexsort((starts, ids))
    latest = np.empty_like(order)
    latest[order] = take(order, np.maximum.accumulate(np.where(order < len(calls), np.arange(len(order)), -1)))
    call, wanted = latest[len(calls) :], ids[len(calls) :]
    return take(numbers(calls, "process"), np.where((ids[call] == wanted) & (wanted >= 0), call, -1), otherwise)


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
        "base_ns": _count(fields.get("baseTimeNanoseconds"), 2**62) or 0,
        "identity": f"{rank} {identity}",
        "partial": header.partial,
        "notes": header.notes,
    }


def _count(value: Any, limit: int) -> int | None:
    digits = re.fullmatch(r"(\d{1,19})(\.0*)?", str(value), re.ASCII)
    return int(digits[1]) if digits and int(digits[1]) < limit else None
