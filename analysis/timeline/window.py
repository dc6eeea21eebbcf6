"""What ran when: a stretch of the timeline, in no more pieces than a screen can show."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import duckdb
import pyarrow as pa

from moescope.analysis.report import Report
from moescope.analysis.selection import ALL, Selection, spans_text
from moescope.analysis.sources.derived.clocks import on_aligned_clock
from moescope.analysis.sources.source import Source
from moescope.analysis.step.step import Step, choose_record
from moescope.analysis.step.times import CAPTURE_HINT
from moescope.analysis.timeline.delay import delaying_ranks, few_ranks_note, why_slow
from moescope.instrumentation.labels import COMM_STAGES
from moescope.planning.errors import CannotAnswer

CRITICAL_LANE = "critical path"
_LABELS = "step, microbatch, layer, stage, phase"
_ALIGNED = f"{on_aligned_clock('start_ns')} AS start_ns, {on_aligned_clock('end_ns')} AS end_ns"
_STAGES = f"""
    SELECT rank, CASE WHEN stage = 'gc' THEN 'collector' WHEN stage = 'pipeline' THEN 'pipeline'
                      WHEN stage IN {COMM_STAGES} THEN 'communication' ELSE 'compute' END AS lane,
           concat_ws(' ', stage, phase) AS name, 'stage' AS kind, {_LABELS},
           start_ns + coalesce(offset_ns, 0) AS start_ns, end_ns + coalesce(offset_ns, 0) AS end_ns
    FROM timing LEFT JOIN offsets USING (rank)"""
_KERNELS = f"""
    SELECT rank, concat('stream ', stream) AS lane, name, class AS kind, {_LABELS}, {_ALIGNED}
    FROM activity JOIN clocks USING (file, rank)"""
_PATH = f"""
    UNION ALL SELECT rank, '{CRITICAL_LANE}', name, kind, {_LABELS}, start_ns, end_ns
    FROM path WHERE rank IS NOT NULL"""
_HOST = f"""
    UNION ALL SELECT rank, concat('thread ', thread), name, 'range', {_LABELS}, {_ALIGNED}
    FROM ranges JOIN clocks USING (file, rank)"""
_RANGES = f"""
    SELECT rank, concat('thread ', thread) AS lane, name, 'range' AS kind, {_LABELS}, start_ns, end_ns
    FROM ranges WHERE rank IS NOT NULL AND (marks IN ('stage', 'wait') OR stage IS NULL AND marks IS NULL)"""
_EXTENT = f"SELECT min(start_ns), max(end_ns) FROM all_pieces WHERE lane <> '{CRITICAL_LANE}'"


class Pieces(NamedTuple):
    db: duckdb.DuckDBPyConnection  # Its view `pieces` has the selection, and `all_pieces` its steps whole.
    note: str  # On the record.
    step: Step | None  # What the critical path is of, if there is one.


@contextmanager
def open_pieces(source: Source, where: Selection, with_host: bool = False) -> Iterator[Pieces]:
    record, note = choose_record(source, where, finest=True), f"Measured on {source.device}."
    if record == "timing":
        tables, sql = ["timing"], _STAGES
    elif record == "capture":
        tables, sql = ["activity", "clocks"], _KERNELS
        if with_host:
            tables, sql = [*tables, "ranges"], sql + _HOST
    else:
        source.require("ranges", CAPTURE_HINT)
        tables, sql, note = ["ranges"], _RANGES, "This capture has no GPU kernels, so these are its ranges on the host."
    source.query(tables[0], f"FROM {tables[0]} LIMIT 0", where)  # Refuses a selection of nothing.
    try:
        step = Step.of(source, where, record) if record else None
    except CannotAnswer:  # A step that was cut short has pieces, but no path.
        step = None
    with source.open(tables, Selection(step=where.step)) as db:
        offsets = step.graph.layout.clock_offset_ns if step else [0]
        db.register("offsets", pa.table({"rank": pa.array(range(len(offsets)), pa.int32()), "offset_ns": offsets}))
        if step:
            db.register("path", step.critical_path)
            sql += _PATH
        db.execute(f"CREATE TEMP VIEW all_pieces AS {sql}")
        db.execute(f"CREATE TEMP VIEW pieces AS FROM all_pieces WHERE {where.condition(['rank', 'layer'])}")
        yield Pieces(db, note, step)


def window(
    source: Source,
    where: Selection = ALL,
    start_ms: float = 0,
    end_ms: float | None = None,
    limit: int = 4000,
    most_ranks: int = 0,
) -> Report:
    """Times count from the start of the chosen steps on any rank. Past `limit` pieces, neighbours merge.

    Of more than `most_ranks`, the rows keep to those that delayed the step. The headline is of all: it says
    why the step took so long, or of a part of it what lasts longest there.
    """
    with open_pieces(source, where) as (db, note, step):
        origin, last = db.sql(_EXTENT).fetchall()[0]
        if origin is None:
            raise source.lacks("timed work", CAPTURE_HINT)
        low = origin + round(start_ms * 1e6)
        high = last if end_ms is None else origin + round(end_ms * 1e6)
        visible = f"FROM pieces WHERE end_ns >= {low} AND start_ns <= {high}"
        ranks = [rank for rank in step.graph.ranks.tolist() if where.holds("rank", rank)] if step else _ranks(db)
        said = [why_slow(step) if step else "", _longest(db, visible, len(ranks))]
        is_whole = not start_ms and end_ms is None
        headline, *notes = filter(None, [*(said if is_whole else reversed(said)), note])
        if 0 < most_ranks < len(ranks):
            shown = delaying_ranks(source, where, most_ranks) if step else ranks[:most_ranks]
            visible += f" AND {Selection(rank=spans_text(shown)).condition()}"
            notes.insert(0, few_ranks_note(shown, len(ranks)) if step else few_ranks_note(shown, len(ranks), None))
        count, lanes = db.sql(f"SELECT count(*), count(DISTINCT (rank, lane)) {visible}").fetchall()[0]
        stretch = f"start_ns, name, kind, {_LABELS}"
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
    return source.answer(table, notes, headline=headline)


def _ranks(db: duckdb.DuckDBPyConnection) -> list[int]:
    return [rank for (rank,) in db.sql("SELECT DISTINCT rank FROM pieces WHERE rank NOT NULL ORDER BY 1").fetchall()]


def _longest(db: duckdb.DuckDBPyConnection, visible: str, ranks: int) -> str:
    sql = f"SELECT name, rank, end_ns - start_ns {visible} AND lane <> '{CRITICAL_LANE}' ORDER BY 3 DESC, 2, 1 LIMIT 1"
    for name, rank, length_ns in db.sql(sql).fetchall():
        among = "of any selected rank " if ranks > 1 else ""
        return f"The longest piece {among}in this window is {name[:70]}, on rank {rank}: {length_ns / 1e6:,.3f} ms."
    return "Nothing runs in this window."
