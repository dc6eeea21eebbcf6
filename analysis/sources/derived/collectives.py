"""Build the tables `collectives` and `clocks`: who took part in each communication kernel, and what it waited for."""

import json
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa

from moescope.analysis.sources.columns import (
    among,
    codes,
    decoded,
    extend,
    fetch,
    map_names,
    nullable,
    numbers,
    split_by,
    take,
    write_parquet,
)
from moescope.analysis.sources.derived import clocks, matching
from moescope.analysis.sources.derived.intervals import Cover, end_to_end, exposure
from moescope.analysis.sources.derived.matching import CommKernels
from moescope.analysis.sources.derived.ranks import RankSource, first_of_each_rank
from moescope.analysis.sources.grouping import GroupBy, order_by
from moescope.analysis.sources.readers.trace import Trace
from moescope.instrumentation.labels import ALL_AXES

LATE_PROFILER_NS = 1_000_000  # A peer whose first event comes so long after a kernel began was not yet being captured.
_KERNELS_AT_ONCE = 2_000_000
_COMMUNICATION = """
    SELECT rank, file, stream, step, microbatch, layer, stage, phase, name, collective, communicator, bytes,
           start_ns, end_ns, coalesce(stage = 'pipeline', false) AS pipeline, group_size, id, axis, sequence, peer,
           direction, is_shard
    FROM {activity} WHERE class = 'communication' AND rank IS NOT NULL"""
_COMPUTE = """
    SELECT rank, start_ns, end_ns FROM {activity}
    WHERE class <> 'communication' AND kind IN ('kernel', 'graph') AND rank BETWEEN {first} AND {last}"""


def write(
    db: duckdb.DuckDBPyConnection, activity: str, traces: list[Trace], members: list[RankSource], folder: Path
) -> None:
    """Write `collectives.parquet`, `clocks.parquet` and `notes.json` into a new folder, from the SQL of `activity`."""
    folder.mkdir()
    comm = fetch(db, _COMMUNICATION.format(activity=activity))
    comm = comm.take(order_by(numbers(comm, "rank"), numbers(comm, "start_ns")))
    ranks, files, starts, ends = (numbers(comm, column) for column in ("rank", "file", "start_ns", "end_ns"))
    firsts = first_of_each_rank(members)
    rank_index = np.searchsorted(np.array([member.rank for member in firsts], np.int64), ranks)
    pipeline = numbers(comm, "pipeline") > 0
    kernels = _kernels(comm, traces, firsts, rank_index)
    all_series = matching.find_series(kernels)

    # Files of one host share a clock, which goes by the first of them.
    hosts: dict[object, int] = {}
    clock_of_file = np.array([hosts.setdefault(t.about["host"] or file, file) for file, t in enumerate(traces)])
    first_ns = int(starts.min()) if len(starts) else 0
    aligned = clocks.align(len(traces), matching.clock_ties(kernels, all_series, clock_of_file[files], first_ns))
    offset_of_file, drift_of_file = aligned.offset_ns[clock_of_file], aligned.drift[clock_of_file]
    offsets = offset_of_file[files] + np.rint(drift_of_file[files] * (ends - first_ns)).astype(np.int64)

    match, by_time = matching.match(kernels, all_series, offsets)
    matches = GroupBy(match)
    last = matches.argmax(starts + offsets)[matches.ids]
    members_seen = matches.count[matches.ids]
    sizes = _group_sizes(comm, firsts, rank_index)
    expected = np.where(kernels.is_transfer, 2, sizes)
    complete = (members_seen >= expected) & ((members_seen > 1) | (expected == 1))

    origin = min(trace.about["base_ns"] for trace in traces)
    began = np.array([member.start_ns - origin + offset_of_file[member.file] for member in firsts], np.int64)
    startup = began[rank_index[last]] - (starts + offsets) > LATE_PROFILER_NS
    all_arrived = np.where(startup, starts, np.clip((starts + offsets)[last] - offsets, starts, ends))

    hidden, exposed, late = times = np.zeros((3, len(ranks)), np.int64)
    ranks_at_once = 1 + _KERNELS_AT_ONCE * len(firsts) // max(sum(trace.rows("kernels") for trace in traces), 1)
    for rows in split_by(np.arange(len(ranks)), rank_index // ranks_at_once):
        compute = fetch(db, _COMPUTE.format(activity=activity, first=ranks[rows[0]], last=ranks[rows[-1]]))
        times[:, rows] = _exposure(compute, ranks[rows], starts[rows], ends[rows], all_arrived[rows], pipeline[rows])
    rest, transfers = exposed - late, complete & ~startup
    sent = numbers(comm, "bytes")
    added = {
        "bytes": nullable(np.where(numbers(comm, "is_shard") > 0, np.where(complete, sent * members_seen, -1), sent)),
        "group_size": nullable(sizes),
        "peer": nullable(kernels.peers.astype(np.int32)),
        "match": match,
        "matched_by": decoded(np.where(members_seen > 1, by_time, -1), ("sequence", "time")),
        "members": members_seen,
        "complete": complete,
        "startup": startup,
        "last_rank": nullable(ranks[last], members_seen < 2),
        "offset_ns": offsets,
        "wait_ns": all_arrived - starts,
        "hidden_ns": hidden,
        "exposed_ns": exposed,
        "pipeline_ns": np.where(pipeline, exposed, 0),
        "late_peer_ns": np.where(pipeline, 0, late),
        "transfer_ns": np.where(transfers & ~pipeline, rest, 0),
        "unknown_ns": np.where(~transfers & ~pipeline, rest, 0),
    }
    write_parquet(folder / "collectives.parquet", [extend(comm.drop_columns("is_shard"), added)])
    member_ranks, member_files = np.array(sorted({(m.rank, m.file) for m in members}), np.int32).reshape(-1, 2).T
    reference = aligned.reference[clock_of_file[member_files]]
    of_members = {
        "file": member_files,
        "rank": member_ranks,
        "offset_ns": offset_of_file[member_files],
        "aligned": reference == reference[:1],
        "drift": drift_of_file[member_files],
        "drift_from_ns": np.full(len(member_files), first_ns),
        "error_ns": np.full(len(member_files), int(aligned.error_ns)),
    }
    write_parquet(folder / "clocks.parquet", [pa.table(of_members)])
    notes = _notes(ranks[last], np.where(startup, ends - starts, 0), (members_seen > 1) & by_time, members_seen > 1)
    if drift_us := round(1e6 * np.abs(aligned.drift).max()):
        notes.append(f"The ranks' clocks drift apart, by up to {drift_us:,} µs a second. That was fitted.")
    (folder / "notes.json").write_text(json.dumps(notes))


def _kernels(comm: pa.Table, traces: list[Trace], members: list[RankSource], rank_index: np.ndarray) -> CommKernels:
    """Which kernels can meet is told by the communicator, or failing that by the axis and the mesh."""
    ranks = numbers(comm, "rank")
    communicators, operations, names = (codes(comm[column]) for column in ("communicator", "collective", "name"))
    axes = map_names(comm, "axis", ALL_AXES.index)
    keys: dict[tuple[str, str], int] = {}
    by_mesh = np.full((len(members), len(ALL_AXES) + 1), -1)  # The last column is for an unknown axis.
    for place, member in enumerate(members):
        for axis, key in member.groups.items():
            by_mesh[place, ALL_AXES.index(axis)] = keys.setdefault((axis, key), len(keys))
    groups = np.where(communicators >= 0, len(keys) + communicators, by_mesh[rank_index, axes])
    operations = GroupBy(operations, np.where(operations < 0, names, -1)).ids

    peers = numbers(comm, "peer").copy()
    # NCCL's own ranges number a peer within its communicator, whose ranks are in the job's order.
    from_nccl = np.array([trace.kind != "kineto" for trace in traces])[numbers(comm, "file")]
    for rows in split_by(np.flatnonzero(from_nccl & (communicators >= 0)), communicators):
        in_group = np.unique(ranks[rows])
        peers[rows] = take(in_group, peers[rows]) if peers[rows].max() < len(in_group) else -1
    is_transfer = (numbers(comm, "pipeline") > 0) & ~among(comm, "collective", "all_reduce", "broadcast")
    is_transfer |= (peers >= 0) & among(comm, "collective", "point_to_point", "send_recv")
    directions = map_names(comm, "direction", lambda direction: direction == "recv")
    peers[~is_transfer | (peers == ranks)] = -1
    starts, ends, sequences = (numbers(comm, column) for column in ("start_ns", "end_ns", "sequence"))
    sequences = np.where(communicators >= 0, sequences, -1)
    return CommKernels(ranks, starts, ends, operations, groups, sequences, is_transfer, peers, directions)


def _group_sizes(comm: pa.Table, members: list[RankSource], rank_index: np.ndarray) -> np.ndarray:
    """As stated, or as the mesh says. Otherwise the whole job's, if some of it is missing and might be in the group."""
    by_mesh = np.full((len(members), len(ALL_AXES) + 1), -1)
    for place, member in enumerate(members):
        world_size = member.world_size or 0
        by_mesh[place] = world_size if world_size > len(members) or world_size == 1 else -1
        for axis, (_, size) in member.position.items():
            if size and axis != "dp":
                by_mesh[place, ALL_AXES.index(axis)] = size
        if world_size and "dp" in member.groups:  # Our trainer shards parameters over all ranks of a pipeline stage.
            by_mesh[place, ALL_AXES.index("dp")] = world_size // (member.position["pp"][1] or 1)
    axes = np.where(comm["communicator"].is_null().to_numpy(), map_names(comm, "axis", ALL_AXES.index), -1)
    stated = numbers(comm, "group_size")
    return np.where(stated >= 0, stated, by_mesh[rank_index, axes])


def _notes(last_ranks: np.ndarray, startup_ns: np.ndarray, by_time: np.ndarray, matched: np.ndarray) -> list[str]:
    notes = []
    if by_time.any():
        notes.append(
            f"{by_time.sum():,} of {matched.sum():,} matched communication kernels have no recorded sequence number or "
            "peer, so their collectives are inferred from ending together."
        )
    if startup_ns.any():
        notes.append(
            f"The profilers started apart: a collective waited {startup_ns.max() / 1e6:,.1f} ms for rank "
            f"{last_ranks[startup_ns.argmax()]}, whose capture had not begun. That is not counted as a late peer."
        )
    return notes


def _exposure(
    compute: pa.Table,
    ranks: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    all_arrived: np.ndarray,
    pipeline: np.ndarray,
) -> tuple[np.ndarray, ...]:
    """Each kernel's time under compute, its exposed time, and the part of that before its last peer came."""
    lanes = GroupBy(np.append(ranks, numbers(compute, "rank")))
    all_starts, all_ends = np.append(starts, numbers(compute, "start_ns")), np.append(ends, numbers(compute, "end_ns"))
    shift, compute_shift = np.split(end_to_end(lanes, all_starts, all_ends)[lanes.ids], [len(ranks)])
    busy = Cover(numbers(compute, "start_ns") + compute_shift, numbers(compute, "end_ns") + compute_shift)
    starts, ends = starts + shift, ends + shift
    return busy.within(starts, ends), *exposure(busy, starts, ends, all_arrived + shift, pipeline)
