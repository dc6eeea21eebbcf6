"""The step graph of a capture of GPUs: each kernel follows its launch, its stream, and the events that it waits on."""

import numpy as np

from moescope.analysis.sources.columns import batches, numbers, take
from moescope.analysis.sources.derived.clocks import SLACK_NS, on_aligned_clock
from moescope.analysis.sources.grouping import NEVER, GroupBy, changes, join, order_by
from moescope.analysis.sources.source import Source
from moescope.analysis.step.graph import RankLayout, StepGraph, started_ahead
from moescope.analysis.step.launches import STALL_NS, HostSteps, LaunchRecords, host_lane
from moescope.analysis.step.pieces import PHASE_SQL, SLIVER, Names, Pieces, Role, read_columns, text_column
from moescope.analysis.step.replay import Edges, Wiring
from moescope.analysis.step.streams import inferred_stream_waits, recorded_stream_waits
from moescope.analysis.step.times import StepTimes

_HOST_STEPS = f"""
    WITH on_host AS (
        SELECT rank, min({on_aligned_clock("start_ns")}) AS start, max({on_aligned_clock("end_ns")}) AS "end"
        FROM ranges JOIN clocks USING (file, rank) WHERE marks = 'step' AND step IN {{steps}} GROUP BY rank),
    earlier_steps AS (
        SELECT rank, max({on_aligned_clock("end_ns")}) AS ended
        FROM activity JOIN clocks USING (file, rank) WHERE step < {{steps[0]}} GROUP BY rank)
    SELECT rank, greatest(start, {{since}}) AS start, "end", coalesce(ended, on_host.start) AS earlier_work_end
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
_STATED_LAYOUT = """
    SELECT rank, pp, ep_size, offset_ns,
           CASE WHEN host IS NOT NULL THEN dense_rank() OVER (ORDER BY host) - 1 END AS node
    FROM ranks JOIN clocks USING (file, rank) WHERE rank < $size"""


def capture_graph(source: Source, times: StepTimes) -> StepGraph:
    stages, names, kinds = Names(), Names(), Names()
    texts = {"stage": stages, "name": names, "caller": names, "class": kinds, "collective": kinds}
    columns, host_steps = _read(source, times, texts)
    pieces = Pieces(*(columns.pop(name) for name in Pieces.__slots__))
    classes = _of_each_name(pieces, columns["class"], names, kinds)
    collectives = _of_each_name(pieces, columns["collective"], names, kinds)

    recorded, recording_ranks = recorded_stream_waits(source, columns["id"])
    inferred = inferred_stream_waits(pieces, columns["launched"], recorded, recording_ranks)
    records = LaunchRecords(columns["launched"], columns["synced"], columns["caller"])
    launches, launch_edges = host_lane(pieces, records, host_steps)
    match = _with_fused_exchanges(pieces, columns["match"], list(names.codes))
    group, leaves_early = _collectives(pieces, match)
    edges = Edges.joined(recorded, inferred, _split_exchanges(pieces, group), launch_edges)
    layout = _layout(source, pieces, group, "grouped_gemm" in classes)
    begin = _begin(pieces, group, host_steps, times)

    def with_launches(values: np.ndarray, of_a_launch: int = 0) -> np.ndarray:
        return np.pad(values, (0, len(launches)), constant_values=of_a_launch)

    pieces.rearrange(slice(None), [launches])
    chained = ~changes(pieces.rank) & ~changes(pieces.stream)
    group, leaves_early = with_launches(group, -1), with_launches(leaves_early)
    guess = "Where the trace records no stream's wait, a kernel is taken to need what last ended on another."
    return StepGraph(
        pieces=pieces,
        wiring=Wiring(chained, edges, group, leaves_early, pieces.role == Role.PIPELINE, pieces.timeline),
        rank_steps=GroupBy(pieces.rank),
        window=np.zeros(len(begin), np.int32),
        begin=begin,
        layout=layout,
        stages=list(stages.codes),
        names=list(names.codes),
        lacks_peers=with_launches(columns["lacks_peers"] > 0),
        warnings=_clock_warnings(source),
        notes=[guess] if len(inferred.link) > len(recorded.link) else [],
        kernel_classes=classes,
        collectives=collectives,
    )


def _read(source: Source, times: StepTimes, texts: dict[str, Names]) -> tuple[dict[str, np.ndarray], HostSteps]:
    """The activity stands stream by stream, in order of time."""
    steps = times.step.tolist()
    chosen = {"steps": (*steps, steps[0]), "since": times.since_ns}
    with source.open(["activity", "clocks", "collectives", "steps", "ranges"]) as db:
        rows = batches(db, _ACTIVITY.format(**chosen))
        columns = read_columns(rows, texts, {"launched": NEVER, "synced": NEVER})
        host_steps = db.sql(_HOST_STEPS.format(**chosen)).to_arrow_table()
    if not len(columns["id"]):
        raise source.lacks("kernels after its start-up", "capture a later step, in which the job computes")
    streams = GroupBy(columns["rank"], columns["stream"])
    order = order_by(streams.ids, columns["start"], columns["end"])
    for name in columns:  # One at a time, so that memory does not double.
        columns[name] = columns[name][order]
    columns["blocked"] = np.zeros(len(order), np.int8)
    return columns, HostSteps(*(column.to_numpy() for column in host_steps.columns))


def _clock_warnings(source: Source) -> list[str]:
    error_ns = source.query("clocks", "SELECT max(error_ns) FROM clocks")[0][0].as_py()
    if error_ns <= STALL_NS:
        return []
    return [
        f"The ranks' clocks cannot be aligned to within {error_ns / 1e6:,.1f} ms: the ends of their collectives differ "
        "neither steadily nor by a steady drift. Shorter waits between ranks mean nothing."
    ]


def _of_each_name(pieces: Pieces, codes: np.ndarray, names: Names, texts: Names) -> list[str | None]:
    """A text that follows from a kernel's name, such as its class."""
    of_name = np.full(len(names.codes), -1)
    np.maximum.at(of_name, pieces.name, codes)
    return text_column(list(texts.codes), of_name).to_pylist()


def _begin(pieces: Pieces, group: np.ndarray, host: HostSteps, times: StepTimes) -> np.ndarray:
    """Ranks that share a collective begin together, unless that is more than the steps' length before a rank's end."""
    ranks = GroupBy(pieces.rank)
    row = join([host.rank], [pieces.rank[ranks.first]])
    first = np.minimum(ranks.min(pieces.start), take(host.start, row, -NEVER))
    last = np.maximum(ranks.max(pieces.end), take(host.end, row, NEVER))
    has_peers = ranks.max(group) >= 0
    together = first[has_peers].min(initial=-NEVER)
    length_ns = round(1e6 * times.ms.sum())
    return np.maximum(np.where(has_peers, together, first), last - length_ns)


def _with_fused_exchanges(pieces: Pieces, match: np.ndarray, names: list[str]) -> np.ndarray:
    """DeepGEMM's mega kernel holds the experts' exchange too, so ranks that end one together met in it."""
    is_fused = np.array(["mega_moe" in name for name in names])
    rows = np.flatnonzero(is_fused[pieces.name] & pieces.computes)
    rows = rows[order_by(pieces.end[rows])]
    ends_apart = np.diff(pieces.end[rows], prepend=NEVER) > SLACK_NS
    match = match.copy()
    match[rows] = match.max() + np.cumsum(ends_apart)
    return match


def _collectives(pieces: Pieces, match: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each piece's group, and whether it had ended before the last member began."""
    rows = np.flatnonzero(match >= 0)
    matches = GroupBy(match[rows])
    group = np.full(len(pieces), -1, np.int32)
    group[rows] = np.where(matches.count[matches.ids] > 1, matches.ids, -1)

    start, end = pieces.start[rows], pieces.end[rows]
    latest_end = end + 5 * (end - start) // SLIVER
    leaves_early = np.zeros(len(pieces), bool)
    leaves_early[rows] = latest_end < matches.max(start)[matches.ids]
    return group, leaves_early


def _split_exchanges(pieces: Pieces, group: np.ndarray) -> Edges:
    """A receive that is split from its send waits for its peers' sends."""
    rows = _members(pieces, group, Role.EXCHANGE)
    rows = rows[order_by(pieces.name[rows])]
    return started_ahead(pieces, rows, GroupBy(group[rows]))


def _members(pieces: Pieces, group: np.ndarray, role: Role) -> np.ndarray:
    return np.flatnonzero((group >= 0) & (pieces.role == role))


def _layout(source: Source, pieces: Pieces, group: np.ndarray, has_grouped_gemms: bool) -> RankLayout:
    """As the trace states it, and otherwise by who communicates with whom."""
    size = int(pieces.rank.max()) + 1
    stated = source.query(["ranks", "clocks"], _STATED_LAYOUT, size=size)

    def by_rank(column: str) -> np.ndarray:
        values = np.full(size, -1)
        values[numbers(stated, "rank")] = numbers(stated, column)
        return values

    pipeline, depth = _pipelines(pieces, group, size)
    is_present = np.bincount(pieces.rank) > 0
    all_state_their_stage = (by_rank("pp")[is_present] >= 0).all()
    pp_stage = np.where(is_present, by_rank("pp") if all_state_their_stage else depth, -1)

    exchanges = _members(pieces, group, Role.EXCHANGE)
    if not len(exchanges) and has_grouped_gemms:  # Tokens may also travel by all-gather and reduce-scatter.
        exchanges = _members(pieces, group, Role.COLLECTIVE)
    groups, ranks = GroupBy(group[exchanges]), pieces.rank[exchanges]
    ep_group = np.full(size, -1)
    ep_group[ranks] = groups.min(ranks)[groups.ids]
    ep_group[by_rank("ep_size") == 1] = -1
    return RankLayout(pp_stage, pipeline, ep_group, by_rank("node"), by_rank("offset_ns"))


def _pipelines(pieces: Pieces, group: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """For each rank, the first rank of its chain of transfers, and how many hops it lies behind that."""
    transfers = _members(pieces, group, Role.PIPELINE)
    pairs, ranks = GroupBy(group[transfers]), pieces.rank[transfers]
    is_pair = pairs.count == 2
    lower, higher = pairs.min(ranks)[is_pair], pairs.max(ranks)[is_pair]
    links = GroupBy(lower, higher).first
    pipeline, depth = np.arange(size), np.zeros(size, np.int64)
    for before, after in zip(lower[links], higher[links], strict=True):
        pipeline[after] = pipeline[before]
        depth[after] = depth[before] + 1
    return pipeline, depth
