"""Find each communication kernel's operation, group, size and peer, from the kernel or the ranges around its launch."""

import re
from functools import lru_cache

import numpy as np
import pyarrow as pa

from moescope.analysis.sources.columns import among, codes, decoded, map_names, named, nullable, numbers, pick, take
from moescope.analysis.sources.derived import classes
from moescope.analysis.sources.derived.groups import axis_of
from moescope.analysis.sources.derived.intervals import RangeStacks
from moescope.analysis.sources.derived.launches import Launches
from moescope.analysis.sources.derived.shapes import tensor_bytes
from moescope.analysis.sources.derived.threads import ThreadAxis
from moescope.analysis.sources.grouping import GroupBy, asof_join
from moescope.instrumentation.labels import ALL_AXES

OPERATIONS = tuple(classes.COLLECTIVES)
DIRECTIONS = ("send", "recv")


def describe(launches: Launches, is_comm: np.ndarray, inner: pa.Table, axis: ThreadAxis) -> pa.Table:
    """A row for each of the activity. `inner` are the operators and library ranges that launch or have a payload."""
    activity = launches.activity
    # `nccl:all_to_all` says more than the `ncclGroupEnd` inside it or the SendRecv kernel that it launches.
    operation_of_range = map_names(inner, "name", _operation_of_range)
    names_operation = among(inner, "kind", "library") & (operation_of_range >= 0)
    call = RangeStacks(*axis.spans(inner), names_operation).innermost(launches.points)
    operations = _first_known(
        map_names(activity, "collective", _operation),
        take(operation_of_range, call),
        map_names(activity, "name", _operation),
    )

    payloads, kernels = _payloads(launches, is_comm, inner, axis)
    source, moved = np.full(len(is_comm), -1), np.zeros((2, len(is_comm)))
    source[kernels] = payloads
    direction_of_range = map_names(inner, "name", _direction)
    np.add.at(moved, (np.maximum(direction_of_range[payloads], 0), kernels), numbers(inner, "bytes")[payloads])
    sizes = np.where(source >= 0, moved.max(axis=0), take(_input_bytes(inner, names_operation), call)).astype(np.int64)
    # NCCL's own ranges give one rank's shard of these two, where the PyTorch profiler gives the whole buffer.
    by_shard = among(inner, "name", "ncclAllGather", "ncclReduceScatter")

    single = np.where(np.bincount(kernels, minlength=len(is_comm)) == 1, source, -1)  # A batch has no one peer.
    directions = _first_known(
        map_names(activity, "collective", _direction), take(direction_of_range, single), take(direction_of_range, call)
    )
    of_group = ("communicator", "group_size", "description")
    columns = {name: _stated_or(activity[name], inner[name], source) for name in of_group}
    axes = map_names(pa.table(columns), "description", _axis)
    columns |= {name: _stated_or(activity[name], inner[name], single) for name in ("sequence", "peer")}
    columns |= {
        "collective": decoded(np.where(is_comm, operations, -1), OPERATIONS),
        "bytes": nullable(_first_known(numbers(activity, "bytes"), np.where(is_comm, sizes, -1))),
        "is_shard": take(by_shard, source, 0) > 0,
        "direction": decoded(np.where(is_comm, directions, -1), DIRECTIONS),
        "axis": decoded(np.where(is_comm, axes, -1), ALL_AXES),
    }
    return pa.table(columns)


def _payloads(
    launches: Launches, is_comm: np.ndarray, inner: pa.Table, axis: ThreadAxis
) -> tuple[np.ndarray, np.ndarray]:
    """The ranges with a payload, and the kernel that each describes: the next that its thread launches.

    Only NCCL launches after the range has closed, when a group of calls ends.
    """
    payloads, launched = np.flatnonzero(numbers(inner, "bytes") >= 0), np.flatnonzero(is_comm & launches.known)
    starts, ends = axis.spans(inner.take(payloads))
    points = launches.points[launched]
    following = asof_join(axis.thread(points), axis.time(points), axis.thread(starts), axis.time(starts), later=True)
    kernels = take(launched, following)
    is_nccl = take(named(launches.activity, "name", lambda name: "ccl" in name[:12]), kernels) > 0
    described = (kernels >= 0) & ((take(points, following) < ends) | is_nccl)
    return payloads[described], kernels[described]


def _stated_or(stated: pa.ChunkedArray, of_ranges: pa.ChunkedArray, rows: np.ndarray) -> pa.Array:
    """The activity's own value, or else that of a range."""
    if of_ranges.null_count == len(of_ranges) or not (rows >= 0).any():
        return stated.combine_chunks()
    both = pa.chunked_array([*stated.chunks, *of_ranges.chunks]).unify_dictionaries().combine_chunks()
    missing = stated.is_null().to_numpy() & (rows >= 0)
    return pick(both, np.where(missing, len(stated) + rows, np.arange(len(stated))))


def _first_known(*choices: np.ndarray) -> np.ndarray:
    found = choices[0]
    for choice in choices[1:]:
        found = np.where(found >= 0, found, choice)
    return found


def _operation(name: str) -> int:
    return OPERATIONS.index(operation) if (operation := classes.collective(name)) else -1


@lru_cache(maxsize=1 << 16)
def _operation_of_range(name: str) -> int:
    return _operation(name) if re.match(r"\w+:\w", name) else -1


@lru_cache(maxsize=1 << 16)
def _direction(name: str) -> int:
    match = re.match(r"(?i)(?:[nr]ccl:?)?(send|recv)\b", name)
    return DIRECTIONS.index(match[1].lower()) if match else -1


def _axis(description: str) -> int:
    return ALL_AXES.index(axis) if (axis := axis_of(description)[0]) else -1


def _input_bytes(ranges: pa.Table, chosen: np.ndarray) -> np.ndarray:
    rows = np.flatnonzero(chosen)
    alike = GroupBy(codes(ranges["shapes"])[rows], codes(ranges["dtypes"])[rows])
    inputs = ranges.select(["shapes", "dtypes"]).take(rows[alike.first]).to_pylist()
    totals = [sum(tensor_bytes(**stated)) for stated in inputs]
    sizes = np.full(len(ranges), -1)
    sizes[rows] = np.array([total if 0 < total < 2**62 else -1 for total in totals], np.int64)[alike.ids]
    return sizes
