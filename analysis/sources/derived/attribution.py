"""Give each piece of activity its launch and labels, and each range the kernels launched inside it.

This goes a process at a time, because correlation ids restart in each and would otherwise join across ranks.
"""

import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from moescope.analysis.sources.columns import (
    BATCH_ROWS,
    among,
    concat,
    each,
    nullable,
    numbers,
    parquet_writer,
    pick,
    rename,
    take,
)
from moescope.analysis.sources.derived import classes
from moescope.analysis.sources.derived.intervals import Stacks, reach_before
from moescope.analysis.sources.derived.launches import Launches
from moescope.analysis.sources.derived.process import Process
from moescope.analysis.sources.derived.scopes import Scopes
from moescope.analysis.sources.readers.events import COLUMNS
from moescope.analysis.sources.readers.trace import Trace
from moescope.analysis.timeline.shapes import tensor_bytes
from moescope.planning.errors import InputError

SIDE_BY_SIDE_KERNELS = 400_000  # Two processes with fewer each fit in memory at once.
_PLACED = ["thread", "name", "start_ns", "end_ns"]
_LAUNCHED = ["kind", "name", "start_ns", "end_ns", "correlation"]


def attribute(trace: Trace, table: str, folder: Path) -> None:
    """Write `N.parquet` for each process, and `processes.json`, into a new folder.

    `table` is `activity`, `ranges`, or `totals`: each range name's sums, which take a quarter of the time.
    """
    tables: dict[str, Callable[..., dict[str, Any]]] = {"ranges": _ranges, "totals": _totals}
    work = (tables | {"activity": partial(_activity, ranked=trace.about["rank"] is not None)})[table]
    folder.mkdir()
    matching = "kernels to their launches" if table == "activity" else "ranges to their kernels"
    trace.progress(f"Matching {matching} in {trace.file.name}")
    extents = trace.extents() or [(0, 0, 0)]
    last = max(end for _, _, end in extents)

    def one(index: int, process: int, start: int, end: int) -> dict[str, Any]:
        found = work(Process(trace, process, last), folder / f"{index}.parquet")
        return found | {"process": process, "start_ns": start, "end_ns": end}

    small = trace.rows("kernels") / len(extents) < SIDE_BY_SIDE_KERNELS
    try:
        with ThreadPoolExecutor(2 if small else 1) as pool:
            processes = list(pool.map(one, range(len(extents)), *zip(*extents, strict=True)))
    except InputError as error:
        raise InputError(f"{trace.file}: {error}") from None
    (folder / "processes.json").write_text(json.dumps(processes))


def _read(process: Process, columns: list[str]) -> tuple[Scopes, Launches]:
    users = concat(list(process.ranges(_PLACED, kind="user")))
    activity, calls = process.fetch(["kernels", "copies"], columns), process.fetch(["calls"], [*_PLACED, "correlation"])
    return Scopes(users, process.main_thread()), Launches(activity, calls)


def _counts(launches: Launches) -> dict[str, Any]:
    activity = launches.activity
    is_kernel = among(activity, "kind", "kernel")
    lost = (numbers(activity, "end_ns") - numbers(activity, "start_ns"))[is_kernel & ~launches.known]
    return {"kernels": int(is_kernel.sum()), "unattributed": len(lost), "unattributed_ns": int(lost.sum())}


def _totals(process: Process, part: Path) -> dict[str, Any]:
    scopes, launches = _read(process, _LAUNCHED)
    launched, sums, cut = _Launched(launches, scopes), [], 0
    for batch in process.ranges([*_PLACED, "annotation"]):
        cut += int(numbers(batch, "cut").sum())
        batch = batch.filter(batch["annotation"])
        threads, starts, ends = (numbers(batch, column) for column in ("thread", "start_ns", "end_ns"))
        _, kernels, gpu_ns = launched.inside(threads, starts, ends)
        rows = {"instances": np.ones_like(starts), "cpu_ns": ends - starts, "kernels": kernels, "gpu_ns": gpu_ns}
        named = pa.table({"name": batch["name"]} | rows).group_by("name", use_threads=False)
        sums.append(named.aggregate([(column, "sum") for column in rows]).rename_columns(["name", *rows]))
    pq.write_table(concat(sums), part)
    return _counts(launches) | {"cut": cut}


def _ranges(process: Process, part: Path) -> dict[str, Any]:
    scopes, launches = _read(process, [*_LAUNCHED, "device"])
    launched, writer = _Launched(launches, scopes), None
    for batch in process.ranges(list(COLUMNS["ranges"])):
        threads, starts, ends = (numbers(batch, column) for column in ("thread", "start_ns", "end_ns"))
        first, kernels, gpu_ns = launched.inside(threads, starts, ends)
        added = scopes.at(threads, starts) | {
            "marks": rename(batch, "name", scopes.states),
            "kernels": kernels,
            "gpu_ns": gpu_ns,
            "device": pick(launches.activity["device"], first),
        }
        table = _extend(batch, added)
        writer = writer or parquet_writer(part, table)
        writer.write_table(table)
    assert writer is not None  # There is always a batch.
    writer.close()
    return {}


def _activity(process: Process, part: Path, ranked: bool) -> dict[str, Any]:
    scopes, launches = _read(process, list(COLUMNS["kernels"]))
    activity, launched = launches.activity, _Launched(launches, scopes)
    relevant, cut = [], 0
    for batch in process.ranges([name for name in COLUMNS["ranges"] if name not in ("process", "annotation")]):
        first, _, _ = launched.inside(*(numbers(batch, column) for column in ("thread", "start_ns", "end_ns")))
        cut += int(numbers(batch, "cut").sum())
        relevant.append(batch.filter(~among(batch, "kind", "user") & ((first >= 0) | (numbers(batch, "bytes") >= 0))))
    inner = concat(relevant)
    relevant.clear()
    is_kernel = among(activity, "kind", "kernel")
    kernel_class = pc.if_else(is_kernel, rename(activity, "name", classes.kernel_class), activity["kind"])
    one_rank = ranked or scopes.position["rank"] is not None
    added = {"class": kernel_class} | launches.columns(one_rank)
    added |= scopes.at(launches.threads, launches.starts) | _operators(inner, launches)
    table = _extend(activity, added)
    table = _extend(table, _communication(table, inner, launches) | {"added_ns": _added(table, one_rank)})
    with parquet_writer(part, table) as writer:
        writer.write_table(table, row_group_size=BATCH_ROWS)
    devices = numbers(activity, "device")
    return scopes.position | {
        "devices": np.unique(devices[~among(activity, "kind", "copy", "memset")]).tolist(),
        "copying_devices": np.unique(devices).tolist(),
        **_counts(launches),
        "cut": cut,
    }


class _Launched:
    """Running totals of what each thread launched, so that a range's share is the difference of two."""

    def __init__(self, launches: Launches, scopes: Scopes) -> None:
        activity = launches.activity
        is_kernel = among(activity, "kind", "kernel")
        kernel_ns = (numbers(activity, "end_ns") - numbers(activity, "start_ns")) * is_kernel
        borrows = scopes.borrows(launches.threads, launches.starts)
        self._threads = {}
        for thread in {*np.unique(launches.threads[launches.known]), scopes.main_thread} - {-1}:
            own = np.flatnonzero((launches.threads == thread) | (borrows & (thread == scopes.main_thread)))
            own = own[np.argsort(launches.starts[own], kind="stable")]
            totals = (np.append(0, np.cumsum(values[own])) for values in (is_kernel, kernel_ns))
            self._threads[thread] = (own, launches.starts[own], *totals)

    def inside(self, threads: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, ...]:
        """For each range: the first activity launched in it (or −1), how many kernels, and their summed time."""
        first, kernels, gpu_ns = np.full(len(starts), -1), np.zeros_like(starts), np.zeros_like(starts)
        for thread, (own, times, counts, durations) in self._threads.items():
            asked = np.flatnonzero(threads == thread)
            low, high = np.searchsorted(times, starts[asked]), np.searchsorted(times, ends[asked])
            first[asked] = take(own, np.where(high > low, low, -1))
            kernels[asked], gpu_ns[asked] = counts[high] - counts[low], durations[high] - durations[low]
        return first, kernels, gpu_ns


def _added(activity: pa.Table, one_rank: bool) -> np.ndarray:
    """What each row adds to the union of its rank's compute, communication, copies or memsets, whichever it is of."""
    starts, ends, devices = (numbers(activity, column) for column in ("start_ns", "end_ns", "device"))
    sorts = among(activity, "class", classes.COMMUNICATION).astype(np.int64)
    sorts += 2 * among(activity, "kind", "copy") + 3 * among(activity, "kind", "memset")
    unions, added = 4 * devices * (not one_rank) + sorts, np.zeros_like(starts)
    for union in np.unique(unions):
        own = np.flatnonzero(unions == union)
        own = own[np.argsort(starts[own], kind="stable")]
        added[own] = np.maximum(ends[own] - np.maximum(starts[own], reach_before(ends[own])), 0)
    return added


def _innermost(ranges: pa.Table, chosen: np.ndarray, launches: Launches) -> np.ndarray:
    stacks = Stacks(*(numbers(ranges, column)[chosen] for column in ("thread", "start_ns", "end_ns")))
    return take(np.flatnonzero(chosen), stacks.innermost(launches.threads, launches.starts))


def _operators(inner: pa.Table, launches: Launches) -> dict[str, Any]:
    operator = _innermost(inner, among(inner, "kind", "operator"), launches)
    names = {"operator": "name", "operator_start_ns": "start_ns"} | {n: n for n in ("shapes", "dtypes", "scalars")}
    return {name: pick(inner[column], operator) for name, column in names.items()}


def _communication(activity: pa.Table, inner: pa.Table, launches: Launches) -> dict[str, Any]:
    """Fill in each communication kernel's operation, communicator and size from the ranges around its launch."""
    is_comm = among(activity, "class", classes.COMMUNICATION)
    # `nccl:all_to_all` says more than the `ncclGroupEnd` inside it or the SendRecv kernel that it launches.
    names_one = each(inner, "name", lambda name: ":" in name and classes.collective(name) is not None, 0) > 0
    call = _innermost(inner, names_one & among(inner, "kind", "library"), launches)
    stated = [rename(activity, column, classes.collective) for column in ("collective", "name")]
    operation = pc.coalesce(stated[0], pick(rename(inner, "name", classes.collective), call), stated[1])

    # A range with a payload tells of the next communication kernel that its thread launches.
    sizes, sent, source = numbers(inner, "bytes"), np.zeros((2, len(is_comm))), np.full(len(is_comm), -1)
    receives = each(inner, "name", lambda name: "Recv" in name, 0)
    threads, starts = numbers(inner, "thread"), numbers(inner, "start_ns")
    for thread in np.unique(threads[sizes >= 0]):
        own = np.flatnonzero(is_comm & (launches.threads == thread))
        own = own[np.argsort(launches.starts[own], kind="stable")]
        telling = np.flatnonzero((threads == thread) & (sizes >= 0))
        kernel = take(own, np.searchsorted(launches.starts[own], starts[telling]))
        telling, kernel = telling[kernel >= 0], kernel[kernel >= 0]
        np.add.at(sent, (receives[telling], kernel), sizes[telling])
        source[kernel] = telling
    from_shapes = take(_input_bytes(inner, names_one), call)
    size = np.where(source >= 0, sent.max(axis=0), from_shapes).astype(np.int64)
    return {
        "collective": pc.if_else(is_comm, operation, pa.scalar(None, pa.string())).cast(pa.string()),
        "bytes": pc.coalesce(activity["bytes"], nullable(size, (size < 0) | ~is_comm)),
        **{name: pc.coalesce(activity[name], pick(inner[name], source)) for name in ("communicator", "group_size")},
    }


def _input_bytes(ranges: pa.Table, chosen: np.ndarray) -> np.ndarray:
    described = ranges.filter(chosen)
    both = pc.binary_join_element_wise(*(described[name].cast(pa.string()) for name in ("shapes", "dtypes")), "|")

    def size(text: str) -> int:
        total = sum(tensor_bytes(*text.split("|", 1)))
        return int(total) if 0 < total < 2**62 else -1

    sizes = np.full(len(ranges), -1)
    sizes[chosen] = each(pa.table({"both": pc.dictionary_encode(both.combine_chunks())}), "both", size)
    return sizes


def _extend(table: pa.Table, added: dict[str, Any]) -> pa.Table:
    return pa.table({name: table[name] for name in table.column_names} | added)
