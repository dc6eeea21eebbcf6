"""The step graph of a capture of GPUs: each kernel follows its launch, its stream, and the events that it waits on."""

import numpy as np
import pyarrow as pa

from moescope.analysis.sources.columns import batches, numbers, take
from moescope.analysis.sources.derived.clocks import SLACK_NS, on_aligned_clock
from moescope.analysis.sources.grouping import NEVER, GroupBy, changes, join, order_by
from moescope.analysis.sources.source import Source
from moescope.analysis.step.graph import RankLayout, StepGraph, started_ahead
from moescope.analysis.step.launches import STALL_NS, HostSteps, Kernels, host_lane
from moescope.analysis.step.pieces import (
    PHASE_SQL,
    SLIVER,
    Names,
    Pieces,
    Role,
    Rows,
    arrays,
    query,
    read_columns,
    text_column,
)
from moescope.analysis.step.replay import Edges
from moescope.analysis.step.streams import inferred_stream_waits, recorded_stream_waits
from moescope.analysis.step.times import StepTimes

_HOST_STEPS = f"""
    WITH on_host AS (
        SELECT rank, stretch, min(step) AS first_step, max({on_aligned_clock("end_ns")}) AS "end",
               min({on_aligned_clock("coalesce(previous_end_ns, start_ns)")}) AS start
        FROM steps JOIN clocks USING (file, rank) JOIN chosen USING (step) GROUP BY rank, stretch),
    on_device AS (
        SELECT rank, step, max({on_aligned_clock("end_ns")}) AS ended
        FROM activity JOIN clocks USING (file, rank) WHERE step < {{last_opener}} GROUP BY rank, step)
    SELECT on_host.rank, stretch, greatest(start, {{since}}) AS start, "end", coalesce(ended, start) AS earlier_work_end
    FROM on_host ASOF LEFT JOIN on_device ON on_host.rank = on_device.rank AND first_step > step"""
# Work in no step has no launch record, or was launched outside the marked steps. It counts where it lies among theirs.
_ACTIVITY = f"""
    WITH extent AS (
        SELECT rank, stretch, min(step) AS first_step, max(step) AS last_step, min(start_ns) AS first_ns,
               max(end_ns) AS last_ns
        FROM (SELECT rank, coalesce(step, -1) AS step, start_ns, end_ns FROM activity
              UNION ALL SELECT rank, step, coalesce(previous_end_ns, start_ns), end_ns FROM steps)
        JOIN chosen USING (step) GROUP BY rank, stretch)
    SELECT id, rank, stretch, stream::INTEGER AS stream, step::INTEGER AS step, microbatch::INTEGER AS microbatch,
           layer::SMALLINT AS layer, stage, {PHASE_SQL} AS phase, name, class, c.collective,
           coalesce(operator, CASE WHEN range_name NOT IN (SELECT marker FROM steps) THEN range_name END,
                    CASE WHEN contains(launch, 'Graph') THEN launch ELSE name END) AS caller,
           (CASE WHEN c.pipeline THEN {Role.PIPELINE}
                 WHEN c.axis = 'ep' OR c.collective = 'all_to_all' AND c.axis IS NULL
                      OR class = 'communication' AND stage IN ('dispatch', 'combine') THEN {Role.EXCHANGE}
                 WHEN class = 'communication' THEN {Role.COLLECTIVE}
                 WHEN kind IN ('copy', 'memset') THEN {Role.COPY}
                 WHEN stage = 'mlp' OR stage IS NULL AND class = 'grouped_gemm' THEN {Role.EXPERTS}
                 ELSE {Role.COMPUTE} END)::TINYINT AS role,
           {on_aligned_clock("start_ns")} AS start, {on_aligned_clock("end_ns")} AS "end",
           {on_aligned_clock("launch_end_ns")} AS launched, {on_aligned_clock("sync_end_ns")} AS synced,
           CASE WHEN members > 1 THEN match END AS match, members::INTEGER AS members,
           coalesce(NOT complete, false)::TINYINT AS lacks_peers
    FROM activity JOIN clocks USING (file, rank) JOIN extent USING (rank)
         LEFT JOIN (SELECT id, pipeline, collective, axis, members, match, complete FROM collectives) c USING (id)
    WHERE start >= {{since}}
    AND coalesce(step BETWEEN first_step AND last_step, end_ns > first_ns AND start_ns <= last_ns)"""
_STATED_LAYOUT = """
    SELECT rank, pp, ep_size, offset_ns,
           CASE WHEN host IS NOT NULL THEN dense_rank() OVER (ORDER BY host) - 1 END AS node
    FROM ranks JOIN clocks USING (file, rank) WHERE rank < $size"""


def capture_graph(source: Source, times: StepTimes) -> StepGraph:
    stages, names, kinds = Names(), Names(), Names()
    texts = {"stage": stages, "name": names, "caller": names, "class": kinds, "collective": kinds}
    columns, marked = _read(source, times, texts)
    ids, match, members = columns.pop("id"), columns.pop("match"), columns.pop("members")
    classes = _of_each_name(columns["name"], columns.pop("class"), names, kinds)
    collectives = _of_each_name(columns["name"], columns.pop("collective"), names, kinds)
    kernels = Kernels(**columns)
    del columns
    rank_steps = GroupBy(kernels.rank, kernels.stretch)
    kernels.rank_step, firsts = rank_steps.ids, kernels[rank_steps.first]
    kernels.chained = ~changes(kernels.rank_step) & ~changes(kernels.stream)
    _join_collectives(kernels, _with_fused_exchanges(kernels, match, list(names.codes)), members)
    layout = _layout(source, kernels, "grouped_gemm" in classes)
    window, host_steps = firsts.stretch, _of_each_rank_step(marked, firsts)
    begin = _begin(kernels, rank_steps, host_steps, times)
    del rank_steps, firsts

    recorded, recording_ranks = recorded_stream_waits(source, kernels, ids)
    inferred = inferred_stream_waits(kernels, recorded, recording_ranks)
    launches, launch_edges = host_lane(kernels, host_steps)
    edges = Edges.joined(recorded, inferred, _split_exchanges(kernels), launch_edges)
    del kernels.launched, kernels.synced, kernels.caller, kernels.stretch
    kernels.rearrange(slice(None), launches)
    kernels.pp_stage = layout.pp_stage.astype(np.int16)[kernels.rank]
    guess = "Where the trace records no stream's wait, a kernel is taken to need what last ended on another."
    return StepGraph(
        pieces=kernels,
        edges=edges,
        window=window,
        begin=begin,
        layout=layout,
        stages=list(stages.codes),
        names=list(names.codes),
        warnings=_clock_warnings(source),
        notes=[guess] if len(inferred.link) > len(recorded.link) else [],
        earlier_work_end=host_steps.earlier_work_end,
        kernel_classes=classes,
        collectives=collectives,
    )


def _read(source: Source, times: StepTimes, texts: dict[str, Names]) -> tuple[dict[str, np.ndarray], pa.Table]:
    """The activity stands stream by stream, in order of time."""
    last_opener = times.step[changes(times.stretch)][-1]
    with source.open(["activity", "clocks", "collectives", "steps"]) as db:
        db.register("chosen", pa.table({"step": times.step, "stretch": times.stretch.astype(np.int16)}))
        rows = batches(db, _ACTIVITY.format(since=times.since_ns))
        columns = read_columns(rows, texts, {"launched": NEVER, "synced": NEVER})
        marked = db.sql(_HOST_STEPS.format(since=times.since_ns, last_opener=last_opener)).to_arrow_table()
    if not len(columns["id"]):
        raise source.lacks("kernels after its start-up", "capture a later step, in which the job computes")
    streams = GroupBy(columns["rank"], columns["stretch"], columns["stream"])
    order = order_by(streams.ids, columns["start"], columns["end"])
    for name in columns:  # One at a time, so that memory does not double.
        columns[name] = columns[name][order]
    columns["lacks_peers"] = columns["lacks_peers"] > 0
    columns["blocked"] = np.zeros(len(order), np.int8)
    return columns, marked


def _of_each_rank_step(marked: pa.Table, firsts: Rows) -> HostSteps:
    steps = arrays(marked)
    row = join([steps.rank, steps.stretch], [firsts.rank, firsts.stretch])
    return HostSteps(
        take(steps.start, row, -NEVER), take(steps.end, row, NEVER), take(steps.earlier_work_end, row, NEVER)
    )


def _clock_warnings(source: Source) -> list[str]:
    [error_ns] = source.row("clocks", "SELECT max(error_ns) FROM clocks")
    if error_ns <= STALL_NS:
        return []
    return [
        f"The ranks' clocks cannot be aligned to within {error_ns / 1e6:,.1f} ms: the ends of their collectives differ "
        "neither steadily nor by a steady drift. Shorter waits between ranks mean nothing."
    ]


def _of_each_name(name: np.ndarray, codes: np.ndarray, names: Names, texts: Names) -> list[str | None]:
    """A text that follows from a kernel's name, such as its class."""
    of_name = np.full(len(names.codes), -1)
    np.maximum.at(of_name, name, codes)
    return text_column(list(texts.codes), of_name).to_pylist()


def _begin(kernels: Kernels, rank_steps: GroupBy, host: HostSteps, times: StepTimes) -> np.ndarray:
    """Ranks that share a collective begin together, unless that is more than the steps' length before a rank's end."""
    window = kernels.stretch[rank_steps.first]
    first = np.minimum(rank_steps.min(kernels.start), host.start)
    last = np.maximum(rank_steps.max(kernels.end), host.end)
    has_peers = rank_steps.max(kernels.meeting) >= 0
    together = GroupBy(window).min_over(np.where(has_peers, first, -NEVER))
    return np.maximum(np.where(has_peers, together, first), last - times.stretch_ns[window])


def _with_fused_exchanges(kernels: Pieces, match: np.ndarray, names: list[str]) -> np.ndarray:
    """DeepGEMM's mega kernel holds the experts' exchange too, so ranks that end one together met in it."""
    is_fused = np.array(["mega_moe" in name for name in names])
    fused = kernels[is_fused[kernels.name] & kernels.computes]
    fused = fused[order_by(fused.end)]
    ends_apart = np.diff(fused.end, prepend=NEVER) > SLACK_NS
    match[fused.rows] = match.max() + np.cumsum(ends_apart)
    return match


def _join_collectives(kernels: Pieces, match: np.ndarray, captured: np.ndarray) -> None:
    """`captured` counts each one's members in the whole capture, of which the chosen steps may lack some."""
    members = kernels[match >= 0]
    meetings = GroupBy(match[members.rows], members.stretch)
    present = meetings.count[meetings.ids]
    has_peers = present > 1
    kernels.lacks_peers[members.rows] |= present < captured[members.rows]
    kernels.meeting = np.full(len(kernels), -1, np.int32)
    kernels.meeting[members.rows] = np.where(has_peers, meetings.ids, -1)

    latest_end = members.end + 5 * members.ns // SLIVER
    kernels.leaves_early = np.zeros(len(kernels), bool)
    kernels.leaves_early[members.rows] = latest_end < meetings.max_over(members.start)


def _split_exchanges(kernels: Pieces) -> Edges:
    """A receive that is split from its send waits for its peers' sends."""
    exchanges = _members(kernels, Role.EXCHANGE)
    exchanges = exchanges[order_by(exchanges.name)]
    return started_ahead(exchanges, GroupBy(exchanges.meeting))


def _members(kernels: Pieces, role: Role) -> Rows:
    return kernels[kernels.meets & (kernels.role == role)]


def _layout(source: Source, kernels: Pieces, has_grouped_gemms: bool) -> RankLayout:
    """As the trace states it, and otherwise by who communicates with whom."""
    size = int(kernels.rank.max()) + 1
    stated = source.query(["ranks", "clocks"], _STATED_LAYOUT, size=size)

    def by_rank(column: str) -> np.ndarray:
        values = np.full(size, -1)
        values[numbers(stated, "rank")] = numbers(stated, column)
        return values

    pipeline, depth = _pipelines(_members(kernels, Role.PIPELINE), size)
    is_present = np.bincount(kernels.rank) > 0
    all_state_their_stage = (by_rank("pp")[is_present] >= 0).all()
    pp_stage = np.where(is_present, by_rank("pp") if all_state_their_stage else depth, -1)

    exchanges = _members(kernels, Role.EXCHANGE)
    if not len(exchanges) and has_grouped_gemms:  # Tokens may also travel by all-gather and reduce-scatter.
        exchanges = _members(kernels, Role.COLLECTIVE)
    ep_group = np.full(size, -1)
    ep_group[exchanges.rank] = GroupBy(exchanges.meeting).min_over(exchanges.rank)
    ep_group[by_rank("ep_size") == 1] = -1
    return RankLayout(pp_stage, pipeline, ep_group, by_rank("node"), by_rank("offset_ns"))


def _pipelines(transfers: Rows, size: int) -> tuple[np.ndarray, np.ndarray]:
    """For each rank, the first rank of its chain of transfers, and how many hops it lies behind that."""
    sql = "SELECT DISTINCT min(rank), max(rank) FROM transfers GROUP BY meeting HAVING count(*) = 2 ORDER BY ALL"
    links = query(sql, transfers=transfers.columns("rank", "meeting"))
    pipeline, depth = np.arange(size), np.zeros(size, np.int64)
    for before, after in zip(*links.to_pydict().values(), strict=True):
        pipeline[after] = pipeline[before]
        depth[after] = depth[before] + 1
    return pipeline, depth
