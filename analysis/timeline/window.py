"""What ran when: a stretch of the timeline, in no more pieces than a screen can show."""

from collections.abc import Iterator
from contextlib import contextmanager

import duckdb

from moescope.analysis.report import Report
from moescope.analysis.selection import ALL, Selection
from moescope.analysis.sources.derived.clocks import on_aligned_clock
from moescope.analysis.sources.source import Source
from moescope.analysis.step.step import Step, choose_record
from moescope.analysis.step.times import CAPTURE_HINT
from moescope.instrumentation.labels import COMM_STAGES

CRITICAL_LANE = "critical path"
_LABELS = "step, microbatch, layer, stage, phase"
_ALIGNED = f"{on_aligned_clock('start_ns')} AS start_ns, {on_aligned_clock('end_ns')} AS end_ns"
_STAGES = f"""
    SELECT rank, CASE WHEN stage = 'gc' THEN 'collector' WHEN stage = 'pipeline' THEN 'pipeline'
                      WHEN stage IN {COMM_STAGES} THEN 'communication' ELSE 'compute' END AS lane,
           concat_ws(' ', stage, phase) AS name, 'stage' AS kind, {_LABELS}, start_ns, end_ns
    FROM timing"""
_KERNELS = f"""
    SELECT rank, concat('stream ', stream) AS lane, name, class AS kind, {_LABELS}, {_ALIGNED}
    FROM activity JOIN clocks USING (file, rank)
    UNION ALL SELECT rank, '{CRITICAL_LANE}', name, kind, {_LABELS}, start_ns, end_ns
    FROM path WHERE rank IS NOT NULL"""
_HOST = f"""
    UNION ALL SELECT rank, concat('thread ', thread), name, 'range', {_LABELS}, {_ALIGNED}
    FROM ranges JOIN clocks USING (file, rank)"""
_RANGES = f"""
    SELECT rank, concat('thread ', thread) AS lane, name, 'range' AS kind, {_LABELS}, start_ns, end_ns
    FROM ranges WHERE rank IS NOT NULL AND (marks IN ('stage', 'wait') OR stage IS NULL AND marks IS NULL)"""


@contextmanager
def open_pieces(
    source: Source, where: Selection, with_host: bool = False
) -> Iterator[tuple[duckdb.DuckDBPyConnection, str]]:
    """A connection and a note on the record. Its view `pieces` has the selection, and `all_pieces` its steps whole."""
    record, note = choose_record(source, where, finest=True), f"Measured on {source.device}."
    if record == "timing":
        tables, sql = ["timing"], _STAGES
    elif record == "capture":
        tables, sql = ["activity", "clocks", *(["ranges"] if with_host else [])], _KERNELS + _HOST * with_host
    else:
        source.require("ranges", CAPTURE_HINT)
        tables, sql, note = ["ranges"], _RANGES, "This capture has no GPU kernels, so these are its ranges on the host."
    source.query(tables[0], f"FROM {tables[0]} LIMIT 0", where)  # Refuses a selection of nothing.
    with source.open(tables, Selection(step=where.step)) as db:
        if record == "capture":
            db.register("path", Step.of(source, where, record).critical_path)
        db.execute(f"CREATE TEMP VIEW all_pieces AS {sql}")
        db.execute(f"CREATE TEMP VIEW pieces AS FROM all_pieces WHERE {where.condition(['rank', 'layer'])}")
        yield db, note


def window(
    source: Source, where: Selection = ALL, start_ms: float = 0, end_ms: float | None = None, limit: int = 4000
) -> Report:
    """Times count from the start of the chosen steps on any rank. Past `limit` pieces, neighbours merge."""
    with open_pieces(source, where) as (db, note):
        extent = f"SELECT min(start_ns), max(end_ns) FROM all_pieces WHERE lane <> '{CRITICAL_LANE}'"
        origin, last = db.sql(extent).fetchall()[0]
        if origin is None:
            raise source.lacks("timed work", CAPTURE_HINT)
        low = origin + round(start_ms * 1e6)
        high = last if end_ms is None else origin + round(end_ms * 1e6)
        visible = f"FROM pieces WHERE end_ns >= {low} AND start_ns <= {high}"
        overview = f"""
            SELECT count(*), count(DISTINCT (rank, lane)),
                   arg_max((name, rank, (end_ns - start_ns) / 1e6), end_ns - start_ns)
                       FILTER (lane <> '{CRITICAL_LANE}')
            {visible}"""
        count, lanes, longest = db.sql(overview).fetchall()[0]
        notes, stretch = [note], f"start_ns, name, kind, {_LABELS}"
        if count > limit:
            width = (high - low) // max(limit // lanes, 1) + 1
            stretch = f"(greatest(start_ns, {low}) - {low}) // {width}"
            notes.append(f"{count:,} pieces are merged into stretches of {width / 1e6:.3g} ms. Narrow the window.")
        of_longest = (f"arg_max_null({c}, end_ns - start_ns) AS {c}" for c in f"name, kind, {_LABELS}".split(", "))
        table = db.sql(
            f"""
            SELECT rank, lane, (min(start_ns) - {origin}) / 1e6 AS start_ms, (max(end_ns) - {origin}) / 1e6 AS end_ms,
                   {", ".join(of_longest)}, count(*) AS pieces, sum(end_ns - start_ns) / 1e6 AS busy_ms
            {visible} GROUP BY rank, lane, {stretch} ORDER BY rank, lane, start_ms"""
        ).to_arrow_table()
    headline = "Nothing runs in this window."
    if longest:
        headline = f"The longest piece in this window is {longest[0][:70]}, on rank {longest[1]}: {longest[2]:,.3f} ms."
    return source.answer(table, notes, headline=headline)
