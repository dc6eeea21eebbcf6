"""The critical path: from the last activity to end, back through whatever each piece of work waited for last.

Each activity is two nodes, its run on the device and its launch on the host. Traces do not record which event a stream
waited on, so that is inferred: work that had been launched, and whose stream was free, waited for what ended last.
"""

from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from moescope.analysis.sources.columns import fetch, numbers, pick, take
from moescope.analysis.sources.derived.intervals import NEVER

BACK_TO_BACK_NS = 5_000  # A kernel that starts this soon after the one before it in its stream waited for nothing else.
_KINDS = ("kernel", "communication", "copy", "launch", "wait")
_LABELS = ("rank", "stream", "step", "microbatch", "layer", "stage", "phase")

_ACTIVITY = """
    SELECT a.rank, a.stream, a.step, a.microbatch, a.layer, a.stage, a.phase, a.name,
           coalesce(operator, range_name, launch) AS caller,
           CASE WHEN class = 'communication' THEN 1 WHEN kind IN ('copy', 'memset') THEN 2 ELSE 0 END AS kind,
           a.start_ns + k.offset_ns AS start_ns, a.end_ns + k.offset_ns AS end_ns,
           least(launch_end_ns, CASE WHEN launch_end_ns IS NOT NULL THEN a.start_ns END) + k.offset_ns AS launched_ns,
           launch_start_ns + k.offset_ns AS launching_ns, sync_end_ns + k.offset_ns AS synced_ns, match
    FROM activity a JOIN clocks k USING (file, rank)
         LEFT JOIN (SELECT DISTINCT ON (rank, stream, start_ns, end_ns) * FROM collectives WHERE members > 1)
         USING (rank, stream, start_ns, end_ns)"""


def derive(db: duckdb.DuckDBPyConnection, file: Path) -> None:
    """Write the path's pieces in order of time, from the views `activity`, `clocks` and `collectives`."""
    activity = fetch(db, _ACTIVITY)
    starts, ends = numbers(activity, "start_ns"), numbers(activity, "end_ns")
    launched = numbers(activity, "launched_ns", NEVER)
    before = _predecessors(activity, starts, ends, launched)

    # A collective is held up by its last member, so the path goes on from that one's start.
    match, begins = numbers(activity, "match"), np.arange(len(starts))
    members = np.flatnonzero(match >= 0)
    members = members[np.argsort(starts[members], kind="stable")]
    last = np.full(match.max(initial=0) + 1, -1)
    last[match[members]] = members
    members = members[starts[last[match[members]]] < ends[members]]
    begins[members] = last[match[members]]
    before[: len(starts)] = before[begins]

    path = _follow(before, int(ends.argmax()))[::-1] if len(ends) else np.arange(0)
    on_device, piece = path < len(starts), path % max(len(starts), 1)
    # Each node gives two pieces: the wait until it began, which on the host is the launching itself, and its run.
    begun = np.where(on_device, starts[begins[piece]], launched[piece])
    ended = np.where(on_device, ends[piece], launched[piece])
    origin = starts.min(initial=-NEVER)
    times = np.maximum.accumulate(np.append(origin, np.column_stack((begun, ended)).ravel()))
    kinds = np.column_stack((np.where(on_device, 4, 3), numbers(activity, "kind")[piece])).ravel()
    kept = np.flatnonzero(np.diff(times) > 0)
    piece, kinds = np.repeat(piece, 2)[kept], kinds[kept]
    table = {name: pick(activity[name], piece) for name in (*_LABELS, "name", "caller")}
    table |= {
        "kind": pa.array(_KINDS).dictionary_encode().take(kinds),
        "start_ns": times[kept],
        "end_ns": times[kept + 1],
    }
    pq.write_table(pa.table(table), file)


def _predecessors(activity: pa.Table, starts: np.ndarray, ends: np.ndarray, launched: np.ndarray) -> np.ndarray:
    """What each node waited for last, or −1. Node i is a run, and node n + i its launch."""
    count = len(starts)
    ranks, streams = numbers(activity, "rank"), numbers(activity, "stream")
    launching, synced = numbers(activity, "launching_ns", NEVER), numbers(activity, "synced_ns", NEVER)
    before = np.full(2 * count, -1)
    for rank in np.unique(ranks):
        own = np.flatnonzero(ranks == rank)
        own = own[np.lexsort((starts[own], ends[own]))]
        # Only what stands earlier in this order can be waited for, which keeps work of no duration from cycles.
        ended = np.minimum(np.searchsorted(ends[own], starts[own], side="right"), np.arange(len(own))) - 1
        before[own] = take(own, ended)
        host_bound = own[launched[own] > take(ends, before[own], NEVER)]
        before[host_bound] = count + host_bound
        queued = own[np.argsort(streams[own], kind="stable")]
        earlier, later = queued[:-1], queued[1:]
        follows = (streams[earlier] == streams[later]) & (starts[later] - ends[earlier] <= BACK_TO_BACK_NS)
        follows &= (launched[later] <= ends[earlier]) & (starts[earlier] <= starts[later])
        before[later[follows]] = earlier[follows]

        calls = own[launched[own] > NEVER]
        calls = calls[np.argsort(launching[calls], kind="stable")]
        before[count + calls[1:]] = count + calls[:-1]
        # After a sync the host goes on from the work that it waited for, if that ended after the launch before.
        awaited = take(own, np.searchsorted(ends[own], synced[calls], side="right") - 1)
        blocked = take(ends, awaited, NEVER) > np.append(NEVER, launched[calls][:-1])
        blocked &= take(ends, awaited) < ends[calls]
        before[count + calls[blocked]] = awaited[blocked]
    return before


def _follow(before: np.ndarray, node: int) -> np.ndarray:
    """The nodes from this one back, found by doubling the stride. A damaged trace can hold a cycle, which ends it."""
    path, stride = np.array([node]), np.append(before, -1)
    while path[-1] >= 0 and len(path) <= len(before):
        path, stride = np.append(path, stride[path]), stride[stride]
    path = path[path >= 0]
    return path[: len(np.unique(path))]
