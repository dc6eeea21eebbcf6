"""PyTorch's memory snapshots, as a run's `memory` and `memory_holders` tables. No code is run from them."""

import re
from pathlib import Path
from typing import Any

import msgspec

from moescope.analysis.sources import cache
from moescope.analysis.sources.database import parquet
from moescope.analysis.sources.readers.pickled import load_pickle
from moescope.instrumentation import schema
from moescope.instrumentation.snapshot import Replay, devices, replay, source_line
from moescope.planning.errors import InputError

TABLES = ("memory", "memory_holders")
MOST_POINTS = 2000  # Of one device's history. Each is the highest of its stretch.


class FailedAllocation(msgspec.Struct, frozen=True):
    size: int
    line: str
    allocated: int
    reserved: int
    device_free: int | None


class Snapshot(msgspec.Struct, frozen=True):
    """One device in one file. Sizes are in bytes."""

    step: int | None
    rank: int
    has_history: bool
    peak: int
    reserved: int  # The most that the allocator had taken from the device.
    fragmented: int  # Free, but in segments that live blocks keep from being given back or joined.
    largest_free: int
    is_expandable: bool
    failed: FailedAllocation | None


def is_snapshot(file: Path) -> bool:
    with file.open("rb") as stream:
        head = stream.read(256)
    return head.startswith(b"\x80") and bool(re.search(rb"segments|device_traces", head))


def read_snapshots(files: list[Path]) -> list[Snapshot]:
    parts = ((_converted(file) / "snapshots.json").read_bytes() for file in files)
    snapshots = [snapshot for part in parts for snapshot in msgspec.json.decode(part, type=list[Snapshot])]
    if len({(snapshot.step, snapshot.rank) for snapshot in snapshots}) < len(snapshots):
        raise InputError(
            f"{files[0].parent}: the names of its snapshots do not tell their ranks and steps apart. "
            f"Name one, such as {files[-1]}."
        )
    return snapshots


def table(files: list[Path], name: str) -> str:
    return f"FROM {parquet(_converted(file) / f'{name}.parquet' for file in files)}"


def _converted(file: Path) -> Path:
    return cache.entry(cache.use(cache.identity(file)) / cache.TABLES, lambda draft: _convert(file, draft))


def _convert(file: Path, folder: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    content, (step, rank) = load_pickle(file), _named(file)
    snapshots: list[Snapshot] = []
    rows: dict[str, list[dict[str, Any]]] = {name: [] for name in TABLES}
    try:
        used = devices(content)
        for device in used:
            history = replay(content, device)
            snapshots.append(_summary(history, step, device if rank is None or len(used) > 1 else rank))
            place = {"step": step, "rank": snapshots[-1].rank}
            rows["memory"] += [place | point for point in _points(history)]
            for holder, (tensors, size) in history.holders.items():
                rows["memory_holders"].append(place | {"holder": holder, "tensors": tensors, "bytes": size})
        tables = {name: pa.Table.from_pylist(rows[name], schema.arrow_schema(name)) for name in TABLES}
    except (LookupError, TypeError, AttributeError, ValueError, OverflowError) as error:
        raise InputError(
            f"{file} is no whole memory snapshot ({type(error).__name__}: {error}). "
            "Write one with torch.cuda.memory._dump_snapshot."
        ) from None
    folder.mkdir()
    (folder / "snapshots.json").write_bytes(msgspec.json.encode(snapshots))
    for name, rows_table in tables.items():
        pq.write_table(rows_table, folder / f"{name}.parquet")


def _named(file: Path) -> tuple[int | None, int | None]:
    """Its step and rank, which only its name and its folder's state, as TorchTitan and Megatron write them."""
    step = re.search(r"(?:step|iter(?:ation)?)[_-]?0*(\d{1,9})", f"{file.name} {file.parent.name}")
    rank = re.search(r"rank[_-]?(\d{1,6})|^(\d{6})_step|snapshot_(\d{1,5})\.", file.name)
    return int(step[1]) if step else None, int(rank[rank.lastindex or 0]) if rank else None


def _summary(history: Replay, step: int | None, rank: int) -> Snapshot:
    free = [[block["size"] for block in s["blocks"] if block["state"] == "inactive"] for s in history.segments]
    stranded = [sum(sizes) for sizes, s in zip(free, history.segments, strict=True) if len(sizes) < len(s["blocks"])]
    failed = None
    for index, event in enumerate(history.events):
        if event["action"] == "oom":
            levels = history.allocated[index], history.reserved[index]
            line = source_line(event.get("frames", []))
            failed = FailedAllocation(event["size"], line, *levels, event.get("device_free"))
    return Snapshot(
        step=step,
        rank=rank,
        has_history=bool(history.events),
        peak=history.allocated[history.peak],
        reserved=max(*history.reserved, history.allocated[history.peak]),  # A history may leave segments out.
        fragmented=sum(stranded),
        largest_free=max((size for sizes in free for size in sizes), default=0),
        is_expandable=any(segment.get("is_expandable") for segment in history.segments),
        failed=failed,
    )


def _points(history: Replay) -> list[dict[str, Any]]:
    """Older versions give events no time, and their order stands in for it."""
    events, allocated = history.events, history.allocated
    stride = -(-len(allocated) // MOST_POINTS)
    failures = [index for index, event in enumerate(events) if event["action"] == "oom"][-1:]
    points = []
    for start in range(0, len(allocated), stride):
        last = min(start + stride, len(allocated)) - 1
        points.append(
            {
                "stage": "out_of_memory" if failures and start <= failures[0] <= last else None,
                "end_ns": 1000 * events[max(last - 1, 0)].get("time_us", last) if events else 0,
                "allocated_bytes": allocated[last],
                "peak_bytes": max(allocated[start : last + 1]),
                "reserved_bytes": max(history.reserved[start : last + 1]),
            }
        )
    return points
