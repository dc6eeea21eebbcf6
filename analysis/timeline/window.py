"""What ran when: a stretch of the timeline, in no more pieces than a screen can show."""

from moescope.analysis.report import Report
from moescope.analysis.selection import ALL, Selection
from moescope.analysis.sources.source import Source, Subquery
from moescope.analysis.timeline.record_choice import CAPTURE_HINT, device_note, timing_note, uses_timing
from moescope.instrumentation.labels import COMM_STAGES

CRITICAL_LANE = "critical path"
_LABELS = "step, microbatch, layer, stage, phase"


def pieces(source: Source, where: Selection) -> tuple[Subquery, list[str]]:
    """A query with what ran on each lane of each rank, on aligned clocks, and notes on where that comes from."""
    if uses_timing(source, where):
        sql = f"""
            SELECT rank, CASE WHEN stage = 'gc' THEN 'collector' WHEN stage = 'pipeline' THEN 'pipeline'
                              WHEN stage IN {COMM_STAGES} THEN 'communication' ELSE 'compute' END AS lane,
                   concat_ws(' ', stage, phase) AS name, 'stage' AS kind, {_LABELS}, start_ns, end_ns
            FROM timing"""
        return Subquery(["timing"], sql), [timing_note(source)]
    if source.on_gpu:
        sql = f"""
            SELECT rank, concat('stream ', stream) AS lane, name, class AS kind, {_LABELS},
                   start_ns + offset_ns AS start_ns, end_ns + offset_ns AS end_ns
            FROM activity JOIN clocks USING (file, rank)
            UNION ALL SELECT rank, '{CRITICAL_LANE}', name, kind, {_LABELS}, start_ns, end_ns FROM critical_path"""
        return Subquery(["activity", "clocks", "critical_path"], sql), [device_note(source)]
    source.require("ranges", CAPTURE_HINT)
    sql = f"""
        SELECT rank, concat('thread ', thread) AS lane, name, 'range' AS kind, {_LABELS}, start_ns, end_ns
        FROM ranges WHERE rank IS NOT NULL AND (marks IN ('stage', 'wait') OR stage IS NULL AND marks IS NULL)"""
    return Subquery(["ranges"], sql), ["This capture has no GPU kernels, so these are its ranges on the host."]


def window(
    source: Source, where: Selection = ALL, start_ms: float = 0, end_ms: float | None = None, limit: int = 4000
) -> Report:
    """Times count from the start of the chosen steps on any rank. Past `limit` pieces, neighbours merge."""
    rows, notes = pieces(source, where)
    extent = f"SELECT min(start_ns), max(end_ns) FROM ({rows})"
    origin, last = source.query(rows.tables, extent, Selection(step=where.step)).to_pylist()[0].values()
    if origin is None:
        raise source.lacks("timed work", CAPTURE_HINT)
    low = origin + round(start_ms * 1e6)
    high = last if end_ms is None else origin + round(end_ms * 1e6)
    visible = f"FROM ({rows}) WHERE end_ns >= {low} AND start_ns <= {high}"
    count, lanes = (
        source.query(rows.tables, f"SELECT count(*), count(DISTINCT (rank, lane)) {visible}", where)
        .to_pylist()[0]
        .values()
    )
    times = f"(min(start_ns) - {origin}) / 1e6 AS start_ms, (max(end_ns) - {origin}) / 1e6 AS end_ms"
    if count <= limit:
        sql = f"SELECT rank, lane, {times}, name, kind, {_LABELS}, count(*) AS pieces, "
        sql += f"sum(end_ns - start_ns) / 1e6 AS busy_ms {visible} GROUP BY rank, lane, start_ns, name, kind, {_LABELS}"
    else:
        width = (high - low) // max(limit // lanes, 1) + 1
        longest = ", ".join(
            f"arg_max_null({c}, end_ns - start_ns) AS {c}" for c in f"name, kind, {_LABELS}".split(", ")
        )
        sql = f"SELECT rank, lane, {times}, {longest}, count(*) AS pieces, sum(end_ns - start_ns) / 1e6 AS busy_ms "
        sql += f"{visible} GROUP BY rank, lane, (greatest(start_ns, {low}) - {low}) // {width}"
        notes = [
            *notes,
            f"{count:,} pieces are merged into stretches of {width / 1e6:.3g} ms. Narrow the window to separate them.",
        ]
    return source.report(rows.tables, f"{sql} ORDER BY rank, lane, start_ms", where, notes)
