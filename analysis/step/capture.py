"""The step graph of a capture of GPUs: each kernel follows its launch, its stream, and the events that it waits on."""

from types import SimpleNamespace

import numpy as np

from moescope.analysis.sources.columns import batches, numbers, take
from moescope.analysis.sources.derived.clocks import SLACK_NS, on_aligned_clock
from moescope.analysis.sources.grouping import NEVER, GroupBy, asof_join, changes, join, order_by
from moescope.analysis.sources.source import Source
from moescope.analysis.step.graph import Edges, Link, RankLayout, StepGraph, Wiring, started_ahead
from moescope.analysis.step.pieces import PHASE_SQL, SLIVER, Names, Pieces, Role, arrays, read_columns, text_column
from moescope.analysis.step.times import StepTimes

BACK_TO_BACK_NS = 5_000  # A kernel that starts this soon after it could have waited for nothing else.
STALL_NS = 1_000_000  # Python takes some tens of microseconds for a launch. A host that takes this long did more.
FULL_QUEUE = 950  # With about a thousand launches pending, CUDA makes the host wait.

_HOST_STEPS = f"""
    WITH on_host AS (
        SELECT rank, min({on_aligned_clock("start_ns")}) AS start, max({on_aligned_clock("end_ns")}) AS "end"
        FROM ranges JOIN clocks USING (file, rank) WHERE marks = 'step' AND step IN {{steps}} GROUP BY rank),
    earlier_steps AS (
        SELECT rank, max({on_aligned_clock("end_ns")}) AS ended
        FROM activity JOIN clocks USING (file, rank) WHERE step < {{steps[0]}} GROUP BY rank)
    SELECT rank, start, "end", coalesce(ended, start) AS earlier_work_end
    FROM on_host LEFT JOIN earlier_steps USING (rank)"""
# Work in no step was launched before the capture began, or between two steps. It counts where it lies among theirs.
_ACTIVITY = f"""
    WITH extent AS (
        SELECT rank, min(start_ns) AS first_ns, max(end_ns) AS last_ns
        FROM (SELECT rank, step, start_ns, end_ns FROM activity
              UNION ALL SELECT rank, step, start_ns, end_ns FROM steps)
        WHERE coalesce(step, -1) IN {{steps}} GROUP BY rank)
    SELECT id, rank, stream::INTEGER AS stream, step::INTEGER AS step, microbatch::INTEGER AS microbatch,
           layer::SMALLINT AS layer, stage, {PHASE_SQL} AS phase, name, class, c.collective,
           coalesce(operator, range_name, launch) AS caller,
           (CASE WHEN c.pipeline THEN {Role.PIPELINE}
                 WHEN c.axis = 'ep' OR c.collective = 'all_to_all' AND c.axis IS NULL
                      OR class = 'communication' AND stage IN ('dispatch', 'combine') THEN {Role.EXCHANGE}
                 WHEN class = 'communication' THEN {Role.COLLECTIVE}
                 WHEN kind IN ('copy', 'memset') THEN {Role.COPY}
                 WHEN stage = 'mlp' OR stage IS NULL AND class = 'grouped_gemm' THEN {Role.EXPERTS}
                 ELSE {Role.COMPUTE} END)::TINYINT AS role,
           {on_aligned_clock("start_ns")} AS start, {on_aligned_clock("end_ns")} AS "end",
           {on_aligned_clock("launch_end_ns")} AS launched, {on_aligned_clock("sync_end_ns")} AS synced,
           CASE WHEN members > 1 THEN match END AS match, coalesce(NOT complete, false)::TINYINT AS lacks_peers
    FROM activity JOIN clocks USING (file, rank) JOIN extent USING (rank)
         LEFT JOIN (SELECT id, pipeline, collective, axis, members, match, complete FROM collectives) c USING (id)
    WHERE start >= {{since}} AND (step IN {{steps}} OR step IS NULL AND end_ns > first_ns AND start_ns <= last_ns)"""


def capture_graph(source: Source, times: StepTimes) -> StepGraph:
    steps = (*times.step.tolist(), times.step[0].item())
    stages, names, kinds = Names(), Names(), Names()
    texts = {"stage": stages, "name": names, "caller": names, "class": kinds, "collective": kinds}
    with source.open(["activity", "clocks", "collectives", "steps"]) as db:
        sql = _ACTIVITY.format(steps=steps, since=times.since_ns)
        read = read_columns(batches(db, sql), texts, {"launched": NEVER, "synced": NEVER})
    if not len(read["id"]):
        raise source.lacks("kernels after its start-up", "capture a later step, in which the job computes")
    order = order_by(GroupBy(read["rank"], read["stream"]).ids, read["start"], read["end"])
    read = {name: read.pop(name)[order] for name in list(read)} | {"blocked": np.zeros(len(order), np.int8)}
    pieces, extra = Pieces(*(read.pop(column) for column in Pieces.__slots__)), SimpleNamespace(**read)
    count = len(pieces)
    host = arrays(source.query(["ranges", "activity", "clocks"], _HOST_STEPS.format(steps=steps)))

    recorded, recording_ranks = _recorded_waits(source, extra.id)
    inferred = _inferred_waits(pieces, extra.launched, recorded, recording_ranks)
    launches, launch_edges = _launches(pieces, extra, host, times.since_ns)
    group, leaves_early = _collectives(pieces, _with_fused_exchanges(pieces, extra.match, list(names.codes)))
    exchanges = np.flatnonzero((group >= 0) & (pieces.role == Role.EXCHANGE))
    exchanges = exchanges[order_by(pieces.name[exchanges])]
    split = started_ahead(pieces, exchanges, GroupBy(group[exchanges]))
    classes, collectives = (_by_name(pieces, codes, names, kinds) for codes in (read["class"], extra.collective))
    layout = _layout(source, pieces, group, "grouped_gemm" in classes)
    begin = _begin(pieces, group, host, times)

    pieces.rearrange(slice(None), [launches])
    chained = ~changes(pieces.rank) & ~changes(pieces.stream)
    group = np.append(group, np.full(len(launches), -1, np.int32))
    flags = np.zeros((2, len(pieces)), bool)
    flags[:, :count] = leaves_early, extra.lacks_peers
    wiring = Wiring(chained, Edges.joined(recorded, inferred, split, launch_edges), group, flags[0])
    notes = []
    if len(inferred.link) > len(recorded.link):
        notes.append("Where the trace records no stream's wait, a kernel is taken to need what last ended on another.")
    return StepGraph(
        pieces, wiring, GroupBy(pieces.rank), np.zeros(len(begin), np.int32), begin, layout,
        list(stages.codes), list(names.codes), flags[1], [], notes, None, classes, collectives,
    )  # fmt: skip


def _by_name(pieces: Pieces, codes: np.ndarray, names: Names, texts: Names) -> list[str | None]:
    """A text that follows from a kernel's name, for each name."""
    of_name = np.full(len(names.codes), -1)
    np.maximum.at(of_name, pieces.name, codes)
    return text_column(list(texts.codes), of_name).to_pylist()


def _begin(pieces: Pieces, group: np.ndarray, host: SimpleNamespace, times: StepTimes) -> np.ndarray:
    """Ranks that share a collective begin together, unless that is more than the steps' length before a rank's end."""
    ranks = GroupBy(pieces.rank)
    first, last = ranks.min(pieces.start), ranks.max(pieces.end)
    row = join([host.rank], [pieces.rank[ranks.first]])
    first = np.minimum(first, np.maximum(take(host.start, row, -NEVER), times.since_ns))
    last = np.maximum(last, take(host.end, row, NEVER))
    is_tied = ranks.max(group) >= 0
    earliest = np.where(is_tied, first[is_tied].min(initial=-NEVER), first)
    return np.maximum(earliest, last - round(1e6 * times.ms.sum()))


def _with_fused_exchanges(pieces: Pieces, match: np.ndarray, names: list[str]) -> np.ndarray:
    """DeepGEMM's mega kernel holds the experts' exchange too, so ranks that end one together met in it."""
    rows = np.flatnonzero(np.array(["mega_moe" in name for name in names])[pieces.name] & pieces.computes)
    rows = rows[order_by(pieces.end[rows])]
    match = match.copy()
    match[rows] = match.max() + np.cumsum(np.diff(pieces.end[rows], prepend=NEVER) > SLACK_NS)
    return match


def _collectives(pieces: Pieces, match: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each piece's group, and whether it had ended before the last member began."""
    group, leaves_early = np.full(len(pieces), -1, np.int32), np.zeros(len(pieces), bool)
    rows = np.flatnonzero(match >= 0)
    groups, start, end = GroupBy(match[rows]), pieces.start[rows], pieces.end[rows]
    group[rows] = np.where(groups.count[groups.ids] > 1, groups.ids, -1)
    leaves_early[rows] = end + 5 * (end - start) // SLIVER < groups.max(start)[groups.ids]
    return group, leaves_early


def _recorded_waits(source: Source, ids: np.ndarray) -> tuple[Edges, np.ndarray]:
    """The waits between streams that the trace states, and the ranks that have any."""
    waits = arrays(source.query("waits", "SELECT rank, after_id, id FROM waits WHERE after_id IS NOT NULL"))
    if not len(waits.id):
        return Edges.of(np.arange(0), np.arange(0)), np.arange(0)
    return Edges.of(join([ids], [waits.after_id]), join([ids], [waits.id])), np.unique(waits.rank)


def _inferred_waits(pieces: Pieces, launched: np.ndarray, recorded: Edges, recording_ranks: np.ndarray) -> Edges:
    """Waits between streams: those that a gap shows, and for ranks whose trace records none, those that may be."""
    opens_stream = changes(pieces.rank) | changes(pieces.stream)
    stream = np.cumsum(opens_stream)
    by_end = order_by(pieces.rank, pieces.end)
    ended_last = asof_join(pieces.rank[by_end], pieces.end[by_end], pieces.rank, pieces.start)
    # Where that is of the same stream, go back to before that stream's latest unbroken run of ends.
    before_run = np.maximum.accumulate(np.where(changes(stream[by_end]), np.arange(len(by_end)), 0)) - 1
    is_own = (ended_last >= 0) & (stream[by_end[ended_last]] == stream)
    ended_last = np.where(is_own, before_run[ended_last], ended_last)
    waiting = np.flatnonzero((ended_last >= 0) & (pieces.rank[by_end[ended_last]] == pieces.rank))
    awaited = by_end[ended_last[waiting]]
    # An event is recorded before it is waited on.
    launched_first = (launched[awaited] <= launched[waiting]) | (launched[waiting] == NEVER)
    is_possible = launched_first & (pieces.start[awaited] < pieces.start[waiting])
    awaited, waiting = awaited[is_possible], waiting[is_possible]

    ready = np.maximum(np.where(opens_stream, NEVER, np.roll(pieces.end, 1)), launched)
    np.maximum.at(ready, recorded.waiting, pieces.end[recorded.awaited])
    is_shown = (pieces.end[awaited] > ready[waiting]) & (pieces.start[waiting] - BACK_TO_BACK_NS > ready[waiting])

    states_none = ~np.isin(pieces.rank, recording_ranks)
    is_first_to_wait = changes(awaited) | (np.diff(waiting, prepend=-1) != 1)
    # A transfer that is labelled with a pass is needed by that pass, and not by whatever happens to come next.
    of_a_pass = pieces.communicates & (pieces.phase > 0) & states_none
    is_guessed = ~is_shown & states_none[waiting] & is_first_to_wait & ~(of_a_pass[awaited] & pieces.computes[waiting])
    work = np.flatnonzero(pieces.computes)
    transfers = np.flatnonzero(of_a_pass & ~np.isin(stream, stream[work]))
    users = pieces.next_user(transfers, work, [pieces.step, pieces.rank, pieces.microbatch, pieces.phase])
    return Edges.joined(
        Edges.of(awaited[is_shown], waiting[is_shown]),
        Edges.of(awaited[is_guessed], waiting[is_guessed], Link.GUESSED),
        Edges.of(transfers, users, Link.GUESSED),
    )


def _launches(pieces: Pieces, extra: SimpleNamespace, host: SimpleNamespace, since_ns: int) -> tuple[Pieces, Edges]:
    """The host's lane on each rank, a piece for each launch call, with its edges. A graph's replay is one call."""
    kernels = np.flatnonzero(extra.launched > NEVER)
    kernels = kernels[order_by(pieces.rank[kernels], extra.launched[kernels], pieces.start[kernels])]
    opens_call = changes(pieces.rank[kernels]) | changes(extra.launched[kernels])
    first_kernel = kernels[opens_call]
    rank, calls = pieces.rank[first_kernel], len(pieces) + np.arange(len(first_kernel))
    # A call may return after its kernel has started.
    returned = np.minimum(extra.launched[first_kernel], pieces.start[first_kernel])
    is_first = changes(rank)
    host_row = join([host.rank], [rank])
    step_start = take(host.start, host_row, -NEVER)
    previous = np.where(is_first, np.minimum(np.maximum(step_start, since_ns), returned), np.roll(returned, 1))

    # A sync waited for what ended last before it returned, and so does a launch that finds the queue full.
    by_end = kernels[order_by(pieces.rank[kernels], pieces.end[kernels])]
    ends = pieces.rank[by_end], pieces.end[by_end]
    done = asof_join(*ends, rank, returned)
    pending = np.flatnonzero(opens_call) - np.maximum(done + 1, np.searchsorted(ends[0], rank))
    has_synced = extra.synced[first_kernel] > previous
    is_full = np.abs(pending - FULL_QUEUE) < FULL_QUEUE // 10
    awaited = take(by_end, np.where(is_full, done, -1))
    awaited[has_synced] = asof_join(pieces.rank, pieces.end, rank[has_synced], extra.synced[first_kernel[has_synced]])
    awaited[(pieces.end[awaited] > pieces.start[first_kernel]) | (awaited == first_kernel)] = -1

    # A host waited in an untraced call if it pauses and wakes right at a kernel's end, or if it stalls and comes back
    # while the GPU still works.
    paused = np.flatnonzero(~is_first & (awaited < 0) & ~has_synced & (returned - previous > 4 * SLACK_NS))
    pause_ns = (returned - previous)[paused]
    running = take(by_end, asof_join(*ends, rank[paused], returned[paused], later=True))
    is_running = (running >= 0) & (extra.launched[running] < returned[paused])
    nearest = np.where(is_running, running, take(by_end, done[paused]))
    since_end = returned[paused] - pieces.end[nearest]
    has_waited = (np.abs(since_end) <= SLACK_NS // 2) | ((pause_ns > STALL_NS) & (10 * since_end < pause_ns))
    awaited[paused] = np.where(has_waited & (extra.launched[nearest] < returned[paused]), nearest, -1)

    # A sync may also wait for an earlier step's work, which the graph does not hold.
    earlier_work_end = np.minimum(take(host.earlier_work_end, host_row, NEVER), extra.synced[first_kernel])
    began = np.where(has_synced & (awaited < 0), np.maximum(previous, earlier_work_end), previous)
    labels = {"name": extra.caller[first_kernel], "role": Role.LAUNCH, "stream": -1}
    launches = pieces.take(first_kernel, start=np.minimum(began, returned), end=returned, **labels)
    return launches, Edges.joined(
        Edges.of(calls[np.cumsum(opens_call) - 1], kernels),
        Edges.of(awaited[has_synced], calls[has_synced], Link.SYNC),
        Edges.of(awaited[~has_synced], calls[~has_synced]),
    )


def _layout(source: Source, pieces: Pieces, group: np.ndarray, has_grouped_gemms: bool) -> RankLayout:
    size = int(pieces.rank.max()) + 1
    stated = source.query(
        ["ranks", "clocks"],
        f"""SELECT rank, pp, ep_size, offset_ns,
                   CASE WHEN host IS NOT NULL THEN dense_rank() OVER (ORDER BY host) - 1 END AS node
            FROM ranks JOIN clocks USING (file, rank) WHERE rank < {size}""",
    )
    pp_stage, ep_size, node, offset_ns = np.full((4, size), -1)
    for values, column in ((pp_stage, "pp"), (ep_size, "ep_size"), (node, "node"), (offset_ns, "offset_ns")):
        values[numbers(stated, "rank")] = numbers(stated, column)

    transfers = np.flatnonzero((group >= 0) & (pieces.role == Role.PIPELINE))
    pairs, ranks = GroupBy(group[transfers]), pieces.rank[transfers]
    links = np.unique((pairs.min(ranks).astype(np.int64) * size + pairs.max(ranks))[pairs.count == 2])
    pipeline, depth = np.arange(size), np.zeros(size, np.int64)
    for lower, higher in zip(*np.divmod(links, size), strict=True):
        pipeline[higher], depth[higher] = pipeline[lower], depth[lower] + 1
    is_present = np.bincount(pieces.rank) > 0
    pp_stage = np.where(is_present, depth if (pp_stage[is_present] < 0).any() else pp_stage, -1)

    exchanges = np.flatnonzero((group >= 0) & (pieces.role == Role.EXCHANGE))
    if not len(exchanges) and has_grouped_gemms:  # Tokens may also travel by all-gather and reduce-scatter.
        exchanges = np.flatnonzero((group >= 0) & (pieces.role == Role.COLLECTIVE))
    groups, ep_group = GroupBy(group[exchanges]), np.full(size, -1)
    ep_group[pieces.rank[exchanges]] = groups.min(pieces.rank[exchanges])[groups.ids]
    return RankLayout(pp_stage, pipeline, np.where(ep_size == 1, -1, ep_group), node, offset_ns)
