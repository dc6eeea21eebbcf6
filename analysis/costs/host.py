"""What the host's time went to. Each nanosecond goes to one thing, the first of `HostTime`'s that has evidence."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from moescope.analysis.sources.database import literal
from moescope.analysis.sources.derived.clocks import on_aligned_clock
from moescope.analysis.sources.derived.intervals import Cover
from moescope.analysis.sources.grouping import GroupBy
from moescope.analysis.step.graph import StepGraph
from moescope.analysis.step.launches import STALL_NS
from moescope.analysis.step.pieces import LOADER_NAMES, Pieces, Role, Rows, arrays
from moescope.analysis.step.replay import NOTHING, Link, Share
from moescope.analysis.step.step import Step
from moescope.analysis.step.times import ALLOCATOR_CALLS

_GC_NAMES = r"(?i)^(python[ _]|stage=)?gc\b|garbage.?collect"
_ALIGNED = f"{on_aligned_clock('start_ns')} AS start_ns, {on_aligned_clock('end_ns')} AS end_ns"
_LAUNCHING_THREADS = "(SELECT DISTINCT (rank, thread) FROM activity)"
_NAMED = f"""
    WITH named AS (SELECT name, CASE WHEN regexp_matches(name, {literal(_GC_NAMES)}) THEN 'gc'
                                     WHEN regexp_matches(name, {literal(LOADER_NAMES)}) THEN 'data' END AS doing
                   FROM (SELECT DISTINCT name FROM ranges)),
    marked AS (SELECT file, rank, thread, start_ns, end_ns,
                      coalesce(doing, CASE WHEN marks = 'stage' AND stage IN ('gc', 'data') THEN stage END) AS doing
               FROM ranges LEFT JOIN named USING (name)),
    spans AS (
        -- A loader that runs on a thread of its own holds nothing up.
        SELECT file, rank, start_ns, end_ns, doing FROM marked
        WHERE doing = 'gc' OR doing = 'data' AND (rank, thread) IN {_LAUNCHING_THREADS}
        UNION ALL SELECT file, rank, start_ns, end_ns, 'allocator' FROM calls
        WHERE regexp_matches(name, {literal(ALLOCATOR_CALLS)}))
    SELECT rank, {on_aligned_clock("start_ns")} AS start, {on_aligned_clock("end_ns")} AS "end", doing
    FROM spans JOIN clocks USING (file, rank)"""
# Of all that was open for most of a stall, the shortest says most about it.
_STALLED_IN = f"""
    WITH open AS MATERIALIZED (
        SELECT rank, thread, name, {_ALIGNED} FROM (
            SELECT file, rank, thread, name, start_ns, end_ns FROM calls
            UNION ALL SELECT file, rank, thread, name, start_ns, end_ns FROM host_ranges
            WHERE marks IS DISTINCT FROM 'step' AND NOT name LIKE 'rank=%')
        JOIN clocks USING (file, rank)
        WHERE end_ns - start_ns > {STALL_NS // 2} AND (rank, thread) IN {_LAUNCHING_THREADS})
    SELECT name, count(*) AS stalls, sum(ns) AS ns FROM (
        SELECT any_value(stalls.end_ns - stalls.start_ns) AS ns, arg_min(name, open.end_ns - open.start_ns) AS name
        FROM stalls LEFT JOIN open ON open.rank = stalls.rank AND stalls.end_ns - stalls.start_ns
             < 2 * (least(open.end_ns, stalls.end_ns) - greatest(open.start_ns, stalls.start_ns))
        GROUP BY stalls.rank, stalls.start_ns)
    GROUP BY name ORDER BY ns DESC, name"""


class HostTime(NamedTuple):
    """None where the record cannot show it."""

    gc: Share | None = None
    loader: Share | None = None
    allocator: Share | None = None
    syncs: Share | None = None  # What it would have done while the GPU worked, had it not waited for the GPU.
    stalls: Share | None = None  # The few long gaps between launch calls.
    launches: Share | None = None  # The many short ones.


def host_time(step: Step) -> HostTime:
    return _of_timing(step) if step.record == "timing" else _of_capture(step)


def idle_ns(step: Step, share: Share) -> np.ndarray:
    """For each of these launch calls, how much of its part the rank's GPU stood idle."""
    graph, pieces = step.graph, step.graph.pieces.on_one_axis()
    on_device, calls = pieces[pieces.role != Role.LAUNCH], pieces[share.pieces]
    assert graph.earlier_work_end is not None
    since_earlier_work = graph.pieces.end[calls.rows] - graph.earlier_work_end[calls.rank_step]
    host_ns = np.clip(since_earlier_work, 0, graph.durations.work[calls.rows]).astype(np.int64)
    busy_ns = Cover(on_device.start, on_device.end).within(calls.end - host_ns, calls.end)
    return np.minimum(host_ns - busy_ns, share.work)


def stalled_in(step: Step, stalls: Share) -> list[tuple[str | None, int, float]]:
    """The ranges, operators and calls that the host was in, each with its number of stalls and their nanoseconds."""
    longest = stalls.only(np.argsort(-stalls.work)[:1000])
    calls = step.graph.pieces[longest.pieces]
    spans = {"rank": calls.rank, "start_ns": calls.end - longest.work.astype(np.int64), "end_ns": calls.end}
    with step.source.open(["calls", "activity", "clocks"]) as db:
        db.register("stalls", pa.table(spans))
        db.execute(f"CREATE TEMP VIEW host_ranges AS {step.source.capture.host_ranges()}")
        return db.sql(_STALLED_IN).fetchall()


def _of_timing(step: Step) -> HostTime:
    gc = _held_up_by_pauses(step)
    loading = np.flatnonzero(step.graph.pieces.role == Role.DATA)
    if not len(loading):
        return HostTime(gc)
    return HostTime(gc, Share(loading, step.graph.durations.without(gc).work[loading]))


def _held_up_by_pauses(step: Step) -> Share:
    graph, pieces, work = step.graph, step.graph.pieces, step.graph.durations.work
    assert graph.pauses is not None
    struck = _during(graph, graph.pauses, pieces[np.arange(len(pieces))])
    if not len(struck.pieces):
        return struck
    paused, gap = np.zeros((2, len(pieces)))
    paused[struck.pieces], gap[struck.pieces] = struck.work, struck.gap
    # A member that pauses during a transfer holds up all of them.
    members = pieces[pieces.meets & pieces.communicates]
    longest_pause = GroupBy(members.meeting).max_over(paused[members.rows])
    paused[members.rows] = np.minimum(longest_pause, work[members.rows])
    if not step.on_cpu:
        # A GPU works through its queue while the host is paused, so a pause counts as far as a piece ran long.
        usual = pieces.group_by("rank", "layer", "stage", "phase").mean_over(work, only=paused == 0)
        paused = np.clip(work - usual, 0, paused)
    rows = np.flatnonzero(paused + gap)
    return Share(rows, paused[rows], gap[rows])


def _of_capture(step: Step) -> HostTime:
    graph, pieces, edges = step.graph, step.graph.pieces, step.graph.edges
    calls = pieces[pieces.role == Role.LAUNCH]
    if not len(calls):
        return HostTime()
    table = step.source.query(["ranges", "calls", "activity", "clocks"], _NAMED)
    doings, spans = table["doing"].to_numpy(), Pieces(**vars(arrays(table)))
    left, named = graph.durations.work.copy(), dict[str, Share]()
    for doing in [doing for doing in ("gc", "data", "allocator") if doing in doings]:
        # Spans of several kinds may overlap, so each kind gets what it adds to those before it.
        covered = _during(graph, spans[np.isin(doings, [*named, doing])], calls)
        uncovered = graph.durations.work[covered.pieces] - covered.work
        added = Share(covered.pieces, left[covered.pieces] - uncovered)
        named[doing], left[covered.pieces] = added.only(added.work > 0), uncovered

    after_sync = edges.waiting[edges.link == Link.SYNC]
    waited = pieces[after_sync].ns - graph.durations.work[after_sync]
    syncs = Share(after_sync, np.clip(waited, 0, left[after_sync]))
    # What would stall the GPU even without the sync is a stall from its beginning.
    syncs = syncs.only(left[after_sync] - syncs.work <= STALL_NS)
    left[syncs.pieces] -= syncs.work
    rest = Share(calls.rows, left[calls.rows])
    is_stall = rest.work > STALL_NS
    return HostTime(
        gc=named.get("gc"),
        loader=named.get("data"),
        allocator=named.get("allocator", NOTHING),
        syncs=syncs,
        stalls=rest.only(is_stall),
        launches=rest.only(~is_stall),
    )


def _during(graph: StepGraph, spans: Pieces, chosen: Rows) -> Share:
    """How much of these pieces' work and gaps lay within the spans of their rank."""
    chosen = chosen[np.isin(chosen.rank, spans.rank)]
    if not len(chosen):
        return NOTHING
    # One time axis holds all ranks, one after another.
    low, high, ranks = int(spans.start.min()), int(spans.end.max()), np.unique(spans.rank)

    def on_axis(times: np.ndarray, rank: np.ndarray) -> np.ndarray:
        shift = np.searchsorted(ranks, rank) * (high - low + 1)
        return np.clip(times, low, high) - low + shift

    def covered(start: np.ndarray, end: np.ndarray) -> np.ndarray:
        return cover.within(on_axis(start, chosen.rank), on_axis(end, chosen.rank)).astype(float)

    cover = Cover(on_axis(spans.start, spans.rank), on_axis(spans.end, spans.rank))
    gap, work = (ns[chosen.rows].astype(np.int64) for ns in graph.durations)
    began = chosen.end - work
    started = np.minimum(chosen.start, began)
    ready = started - np.maximum(gap, 0)
    share = Share(chosen.rows, covered(began, chosen.end), covered(ready, started))
    return share.only(share.total > 0)
