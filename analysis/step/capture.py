"""The step graph of a capture of GPUs: each kernel follows its launch, its stream, and the events that it waits on."""

import duckdb
import numpy as np

from moescope.analysis.sources.columns import batches, fetch, numbers
from moescope.analysis.sources.database import literal
from moescope.analysis.sources.derived.intervals import NEVER
from moescope.analysis.step.arrays import find_row, first_row, group_ids, group_max, group_min, last_row, order_by
from moescope.analysis.step.graph import RankLayout, Share, StepGraph, Windows, Wiring
from moescope.analysis.step.pieces import GC_NAMES, LOADER_NAMES, Names, Pieces, Role, integers, next_user

TABLES = ("activity", "clocks", "collectives", "waits", "ranks")
HOST_TABLES = ("ranges", "calls", "steps")
ALLOCATOR_CALLS = r"^(cuda|hip|cu)(Malloc|Free|MemAlloc|MemFree|MemCreate|MemMap|MemUnmap|MemRelease)(_v\d+)?$"
BACK_TO_BACK_NS = 5_000  # A kernel that starts this soon after it could have waited for nothing else.
# A host that takes this long for a launch, and comes back as the GPU works or just as it is done, has waited for the
# GPU in a call that was not traced. From the shorter time on, that holds if it comes back within `WAKING_NS` of an end.
LONG_PAUSE_NS, SHORT_PAUSE_NS, WAKING_NS = 1_000_000, 200_000, 25_000
FULL_QUEUE = 1000  # With about this many launches pending, CUDA makes the host wait.

_ACTIVITY = f"""
    SELECT id, a.rank, a.stream, a.step, a.microbatch, a.layer, a.stage, a.name,
           coalesce(operator, range_name, launch) AS caller, c.collective,
           (CASE a.phase WHEN 'f' THEN 1 WHEN 'b' THEN 2 WHEN 'w' THEN 3 ELSE 0 END)::TINYINT AS phase,
           (CASE WHEN c.pipeline THEN {Role.PIPELINE}
                 WHEN c.axis = 'ep' OR c.collective = 'all_to_all' AND c.axis IS NULL
                      OR class = 'communication' AND a.stage IN ('dispatch', 'combine')
                 THEN {Role.EXCHANGE} WHEN class = 'communication' THEN {Role.COLLECTIVE}
                 WHEN kind IN ('copy', 'memset') THEN {Role.COPY}
                 WHEN a.stage = 'mlp' OR a.stage IS NULL AND class = 'grouped_gemm' THEN {Role.EXPERTS}
                 ELSE {Role.COMPUTE} END)::TINYINT AS role,
           a.start_ns + k.offset_ns AS start_ns, a.end_ns + k.offset_ns AS end_ns,
           CASE WHEN launch_end_ns IS NOT NULL THEN least(launch_end_ns, a.start_ns) + k.offset_ns END AS launched,
           sync_end_ns + k.offset_ns AS synced, CASE WHEN members > 1 THEN match END AS match,
           (class IN ('gemm', 'grouped_gemm'))::TINYINT AS is_gemm, (class = 'grouped_gemm')::TINYINT AS is_grouped,
           (idle_sync_ns > 0)::TINYINT AS after_sync,
           least(idle_launch_ns, 2e9)::INTEGER AS starved
    FROM activity a JOIN clocks k USING (file, rank)
         LEFT JOIN (SELECT id, pipeline, collective, axis, members, match FROM collectives) c USING (id)
    WHERE a.start_ns + k.offset_ns >= {{since}}"""
_HOST = f"""
    WITH named AS (SELECT name, CASE WHEN regexp_matches(name, {literal(GC_NAMES)}) THEN 'gc'
                                     WHEN regexp_matches(name, {literal(LOADER_NAMES)}) THEN 'data' END AS cause
                   FROM (SELECT DISTINCT name FROM ranges)),
    marked AS (SELECT file, rank, thread, start_ns, end_ns,
                      coalesce(cause, CASE WHEN marks = 'stage' AND stage IN ('gc', 'data') THEN stage END) AS cause
               FROM ranges LEFT JOIN named USING (name)),
    stalls AS (
        -- A loader that runs on a thread of its own holds nothing up.
        SELECT file, rank, start_ns, end_ns, cause FROM marked
        WHERE cause = 'gc' OR cause = 'data' AND (rank, thread) IN (SELECT DISTINCT (rank, thread) FROM activity)
        UNION ALL SELECT file, rank, start_ns, end_ns, 'allocator' FROM calls
        WHERE regexp_matches(name, {literal(ALLOCATOR_CALLS)})
        UNION ALL SELECT file, rank, start_ns, end_ns, 'step' FROM steps JOIN clocks USING (rank))
    SELECT rank, start_ns + offset_ns AS start_ns, end_ns + offset_ns AS end_ns, cause
    FROM stalls JOIN clocks USING (file, rank)"""
_COLUMNS = {
    "step": np.int32, "rank": np.int32, "microbatch": np.int32, "layer": np.int16, "phase": np.int8, "role": np.int8,
    "start_ns": np.int64, "end_ns": np.int64, "id": np.int64, "stream": np.int64, "match": np.int64,
    "is_gemm": np.int8, "is_grouped": np.int8, "after_sync": np.int8, "starved": np.int32,
}  # fmt: skip

Intervals = tuple[np.ndarray, np.ndarray, np.ndarray]  # Ranks, starts and ends.
Edges = tuple[np.ndarray, np.ndarray]


def capture_graph(db: duckdb.DuckDBPyConnection, since_ns: int = NEVER, with_host: bool = True) -> StepGraph | None:
    """From views of TABLES, and `with_host` of HOST_TABLES. Its durations are as recorded. None if it is empty."""
    stages, names = Names(), Names()
    pieces, extra = _read_activity(db, since_ns, stages, names)
    if not (count := len(pieces)):
        return None
    host = _host_intervals(db) if with_host else {}
    stream = group_ids(pieces.rank, extra["stream"])
    chained = np.append(False, stream[1:] == stream[:-1])
    recorded, recording_ranks = _recorded_waits(db, extra.pop("id"))
    evident, guessed = _inferred_waits(pieces, stream, extra["launched"], recorded, recording_ranks)
    kernels, launches, synced = _launches(pieces, extra, host, since_ns)
    launching = np.flatnonzero(kernels >= 0)
    edges = [recorded, evident, (count + launching, kernels[launching]), (synced[0], count + synced[1]), guessed]
    awaited, waiting = (np.concatenate(side, dtype=np.int32) for side in zip(*edges, strict=True))

    group = np.full(count + len(launches), -1, np.int32)
    members = np.flatnonzero(extra["match"] >= 0)
    matched = group_ids(extra["match"][members])
    members, matched = members[(whole := np.bincount(matched)[matched] > 1)], group_ids(matched[whole])
    group[members] = matched
    leaves_early = np.zeros(len(group), bool)
    last_start = group_max(matched, pieces.start[members])[matched]
    leaves_early[members] = pieces.end[members] + (pieces.end - pieces.start)[members] // 10 < last_start
    layout = _layout(db, pieces, group[:count], bool(extra.pop("is_grouped").any()))
    steps = _whole_steps(pieces)
    first = group_min(pieces.rank, pieces.start)
    np.minimum.at(first, launches.rank[kernels < 0], launches.start[kernels < 0])
    last, tied = group_max(pieces.rank, pieces.end), np.bincount(pieces.rank[members], minlength=len(first)) > 0

    chained = np.concatenate([chained, np.append(False, launches.rank[1:] == launches.rank[:-1])[: len(launches)]])
    pieces.rearrange(slice(None), [launches])
    ranks = np.flatnonzero(last > NEVER)
    longest = int((last - first)[ranks].max())
    begin = np.where(tied, np.maximum(first[tied].min(initial=-NEVER), last - longest), first)[ranks]
    slot = group_ids(pieces.rank)
    windows = Windows(slot, np.zeros_like(ranks), begin, np.array([longest]), np.zeros(1), max(len(steps), 1))
    wiring = Wiring(
        chained, group, leaves_early, awaited, waiting, np.arange(len(waiting)) >= len(waiting) - len(guessed[0])
    )
    graph = StepGraph("capture", pieces, wiring, windows, layout, list(stages.codes), list(names.codes), steps, False)
    graph.marks = {"stream": extra["stream"], "is_gemm": extra["is_gemm"] > 0, "starved": extra["starved"]}
    graph.marks |= {"launched_piece": kernels, "collective": extra["collective"]}
    if len(guessed[0]) or len(evident[0]) > len(recorded[0]):
        graph.notes.append(
            "The trace does not record all waits between streams, so a kernel is taken to need what last ended on "
            "another stream before it began."
        )
    if len(launches):
        after_sync = count + launching[extra["after_sync"][kernels[launching]] > 0]
        _add_stalls(graph, host, np.arange(count, len(pieces)), after_sync)
    return graph


def _read_activity(
    db: duckdb.DuckDBPyConnection, since_ns: int, stages: Names, names: Names
) -> tuple[Pieces, dict[str, np.ndarray]]:
    """The pieces stream by stream, and the columns that only a capture has."""
    parts: dict[str, list[np.ndarray]] = {}
    for batch in batches(db, _ACTIVITY.format(since=since_ns)):
        read = {column.removesuffix("_ns"): integers(batch, column, dtype) for column, dtype in _COLUMNS.items()}
        read |= {column: integers(batch, column, np.int64, NEVER) for column in ("launched", "synced")}
        read |= {column: names.encode(batch[column]) for column in ("name", "caller", "collective")}
        for column, values in (read | {"stage": stages.encode(batch["stage"]).astype(np.int16)}).items():
            parts.setdefault(column, []).append(values)
    columns = {column: np.concatenate(parts.pop(column)) for column in list(parts)}
    order = order_by(columns["end"])
    for key in (columns["start"], group_ids(columns["rank"], columns["stream"])):
        order = order[order_by(key[order])]
    for column, values in columns.items():
        columns[column] = values[order]
    return Pieces(*(columns.pop(column) for column in Pieces.__slots__)), columns


def _host_intervals(db: duckdb.DuckDBPyConnection) -> dict[str, Intervals]:
    rows = db.sql(_HOST).fetchnumpy()
    rank, start, end, causes = (np.asarray(rows[column]) for column in ("rank", "start_ns", "end_ns", "cause"))
    of_cause = {cause: causes == cause for cause in set(causes.tolist())}
    return {cause: (rank[chosen], start[chosen], end[chosen]) for cause, chosen in of_cause.items()}


def _recorded_waits(db: duckdb.DuckDBPyConnection, ids: np.ndarray) -> tuple[Edges, np.ndarray]:
    waits = fetch(db, "SELECT rank, after_id, id FROM waits WHERE after_id IS NOT NULL")
    if not waits.num_rows:
        return (np.arange(0), np.arange(0)), np.arange(0)
    by_id = order_by(ids)
    asked = np.array([numbers(waits, "after_id"), numbers(waits, "id")])
    rows = by_id[np.minimum(np.searchsorted(ids[by_id], asked), len(ids) - 1)]
    awaited, waiting = rows[:, (ids[rows] == asked).all(axis=0)]
    return (awaited, waiting), np.unique(numbers(waits, "rank"))


def _inferred_waits(
    pieces: Pieces, stream: np.ndarray, launched: np.ndarray, recorded: Edges, recording_ranks: np.ndarray
) -> tuple[Edges, Edges]:
    """Waits between streams: those that a gap shows, and for ranks whose trace records none, those that may be."""
    by_end = order_by(pieces.end)
    by_end = by_end[order_by(pieces.rank[by_end])]
    ended = find_row(pieces.rank[by_end], pieces.end[by_end], pieces.rank, pieces.start)
    # Where that is of the same stream, go back to before that stream's latest unbroken run of ends.
    changes = np.append(True, stream[by_end[1:]] != stream[by_end[:-1]])
    before_run = np.maximum.accumulate(np.where(changes, np.arange(len(changes)), 0)) - 1
    ended = np.where((ended >= 0) & (stream[by_end[ended]] == stream), before_run[ended], ended)
    waiting = np.flatnonzero((ended >= 0) & (pieces.rank[by_end[ended]] == pieces.rank))
    awaited = by_end[ended[waiting]]
    # An event is recorded before it is waited on.
    possible = (pieces.start[awaited] < pieces.start[waiting]) & (
        (launched[awaited] <= launched[waiting]) | (launched[waiting] == NEVER)
    )
    awaited, waiting = awaited[possible], waiting[possible]

    ready = np.maximum(np.where(np.append(False, stream[1:] == stream[:-1]), np.roll(pieces.end, 1), NEVER), launched)
    np.maximum.at(ready, recorded[1], pieces.end[recorded[0]])
    shown = (pieces.end[awaited] > ready[waiting]) & (pieces.start[waiting] - BACK_TO_BACK_NS > ready[waiting])
    guessed = ~shown & ~np.isin(pieces.rank[waiting], recording_ranks)
    guessed &= np.append(True, (awaited[1:] != awaited[:-1]) | (waiting[1:] != waiting[:-1] + 1))[: len(awaited)]
    # A transfer that is labelled with a pass is needed by that pass, and not by whatever happens to come next.
    labelled = pieces.communicates & (pieces.phase > 0) & ~np.isin(pieces.rank, recording_ranks)
    guessed &= ~(labelled[awaited] & pieces.computes[waiting])
    transfers, work = np.flatnonzero(labelled), np.flatnonzero(pieces.computes)
    transfers = transfers[np.bincount(stream[work], minlength=len(stream))[stream[transfers]] == 0]
    user = next_user(pieces, transfers, work, [pieces.step, pieces.rank, pieces.microbatch, pieces.phase])
    return (awaited[shown], waiting[shown]), (
        np.append(awaited[guessed], transfers[user >= 0]),
        np.append(waiting[guessed], user[user >= 0]),
    )


def _launches(
    pieces: Pieces, extra: dict[str, np.ndarray], host: dict[str, Intervals], since_ns: int
) -> tuple[np.ndarray, Pieces, Edges]:
    """The host's lane on each rank: what each launch launched, the launches, and the kernels that they waited for.

    A rank whose step begins with a wait for its batch has one more at that moment, which launches nothing (-1).
    """
    launched, synced = extra.pop("launched"), extra.pop("synced")
    kernels = np.flatnonzero(launched > NEVER)
    kernels = kernels[order_by(launched[kernels])]
    kernels = kernels[order_by(pieces.rank[kernels])]
    rank, time = pieces.rank[kernels], launched[kernels]
    follows = np.append(False, rank[1:] == rank[:-1])[: len(rank)]
    previous_time = np.where(follows, np.roll(time, 1), NEVER)

    # A sync waited for what ended last before it returned, and so does a launch that finds the queue full.
    by_end = kernels[order_by(pieces.end[kernels])]
    by_end = by_end[order_by(pieces.rank[by_end])]
    pending = np.arange(len(time)) - find_row(pieces.rank[by_end], pieces.end[by_end], rank, time)
    pending = np.minimum(pending, np.arange(len(time)) - np.searchsorted(rank, rank))
    until = np.where(np.abs(pending - FULL_QUEUE) < FULL_QUEUE // 20, time, synced[kernels])
    asking = np.flatnonzero(until > previous_time)
    awaited = np.full(len(time), -1)
    awaited[asking] = find_row(pieces.rank, pieces.end, rank[asking], until[asking])
    awaited[(awaited >= 0) & ((pieces.end[awaited] > pieces.start[kernels]) | (awaited == kernels))] = -1

    paused = np.flatnonzero(follows & (awaited < 0) & (time - previous_time > SHORT_PAUSE_NS))
    pause_ns, back = (time - previous_time)[paused], time[paused]
    running = find_row(pieces.rank[by_end], pieces.end[by_end], rank[paused], back, later=True)
    done = find_row(pieces.rank[by_end], pieces.end[by_end], rank[paused], back)
    is_running = (running >= 0) & (launched[by_end[running]] < back)
    nearest = by_end[np.where(is_running, running, done)]
    waited = (pause_ns > LONG_PAUSE_NS) & (back - pieces.end[nearest] < pause_ns // 10)
    waited |= np.abs(back - pieces.end[nearest]) <= WAKING_NS
    waited &= (is_running | (done >= 0)) & (launched[nearest] < back)
    awaited[paused[waited]] = nearest[waited]

    heads = np.flatnonzero(~follows)
    began = _first_stall(host, rank[heads], time[heads], since_ns)
    heads, began = heads[began < time[heads]], began[began < time[heads]]
    labelled = np.insert(kernels, heads, kernels[heads])
    time, awaited = np.insert(time, heads, began), np.insert(awaited, heads, -1)
    launches = pieces.take(labelled, name=extra.pop("caller")[labelled], role=Role.LAUNCH, start=time, end=time)
    continues = np.flatnonzero(launches.rank[1:] == launches.rank[:-1]) + 1
    launches.start[continues] = time[continues - 1]
    waiting = np.flatnonzero(awaited >= 0)
    return np.insert(kernels, heads, -1), launches, (awaited[waiting], waiting)


def _first_stall(host: dict[str, Intervals], ranks: np.ndarray, first_launch: np.ndarray, since_ns: int) -> np.ndarray:
    """When each rank first waited for a batch or a collection, within the step that holds its first launch."""
    found = first_launch.copy()
    if "step" not in host or not len(ranks):
        return found
    step = find_row(host["step"][0], host["step"][1], ranks, first_launch)
    step_start = np.where(step >= 0, np.maximum(host["step"][1][step], since_ns), first_launch)
    for rank, start, _ in (host[cause] for cause in ("data", "gc") if cause in host):
        stall = find_row(rank, start, ranks, step_start, later=True)
        found = np.where(stall >= 0, np.minimum(found, start[stall]), found)
    return found


def _add_stalls(graph: StepGraph, host: dict[str, Intervals], launches: np.ndarray, after_sync: np.ndarray) -> None:
    """Put the host's time down to what it was doing. Where these overlap, the first is the root cause."""
    taken, so_far = np.zeros(len(graph.pieces)), list[Intervals]()
    for cause in ("gc", "data", "allocator"):
        if cause in host:
            so_far.append(host[cause])
            rank, start, end = (np.concatenate(column) for column in zip(*so_far, strict=True))
            covered = graph.overlap(rank, start, end, launches)
            share = Share(covered.pieces, covered.work - taken[covered.pieces])
            graph.stalls[cause], taken[covered.pieces] = share.only(share.work > 0), covered.work
    graph.stalls["sync"] = Share(after_sync, (graph.durations.work - taken)[after_sync])


def _whole_steps(pieces: Pieces) -> list[int]:
    """A sliver of a step at either end of the capture is not one."""
    steps, counts = np.unique(pieces.step[pieces.step >= 0], return_counts=True)
    return steps[2 * counts >= counts.max(initial=0)].tolist()


def _layout(db: duckdb.DuckDBPyConnection, pieces: Pieces, group: np.ndarray, has_grouped_gemms: bool) -> RankLayout:
    size = int(pieces.rank.max()) + 1
    present = np.bincount(pieces.rank) > 0
    stated = fetch(
        db,
        f"""SELECT rank, pp, ep_size, CASE WHEN host IS NOT NULL THEN dense_rank() OVER (ORDER BY host) - 1 END AS node
            FROM ranks WHERE rank < {size}""",
    )
    pp_stage, ep_size, node = np.full((3, size), -1)
    for values, column in ((pp_stage, "pp"), (ep_size, "ep_size"), (node, "node")):
        values[numbers(stated, "rank")] = numbers(stated, column)

    def lowest_member(rows: np.ndarray) -> np.ndarray:
        """For each rank, the lowest rank in the last of these groups that it is part of."""
        lowest, last = group_min(group[rows], pieces.rank[rows]), last_row(pieces.rank[rows], size)
        return np.append(lowest[group[rows]], -1)[last]

    in_pipeline = np.flatnonzero((group >= 0) & (pieces.role == Role.PIPELINE))
    pairs = in_pipeline[np.bincount(group[in_pipeline])[group[in_pipeline]] == 2]
    partner = pieces.rank[pairs[first_row(group[pairs])[group[pairs]]]]
    links = np.unique(partner.astype(np.int64) * size + pieces.rank[pairs])
    pipeline, depth = np.arange(size), np.zeros(size, np.int64)
    for lower, higher in zip(*np.divmod(links, size), strict=True):
        if lower != higher:
            pipeline[higher], depth[higher] = pipeline[lower], depth[lower] + 1
    if (pp_stage[present] < 0).any():
        pp_stage = depth
    exchanges = np.flatnonzero((group >= 0) & (pieces.role == Role.EXCHANGE))
    if not len(exchanges) and has_grouped_gemms:  # Tokens may also travel by all-gather and reduce-scatter.
        exchanges = np.flatnonzero((group >= 0) & (pieces.role == Role.COLLECTIVE))
    ep_group = np.where(ep_size == 1, -1, lowest_member(exchanges))
    return RankLayout(np.where(present, pp_stage, -1), pipeline, ep_group, node)
