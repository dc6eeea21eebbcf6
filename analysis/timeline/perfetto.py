"""Write a selection in the Trace Event format, which ui.perfetto.dev opens."""

import gzip
from pathlib import Path

import pyarrow as pa

from moescope.analysis.report import Report
from moescope.analysis.selection import ALL, Selection
from moescope.analysis.sources.source import Source
from moescope.analysis.timeline.window import open_pieces
from moescope.planning.files import write_whole

# Perfetto drops a slice that overlaps another on its thread without nesting in it. Only a host's ranges are sure to
# nest, so elsewhere a piece that starts before an earlier one has ended is written as an asynchronous slice.
_EVENTS = """
    WITH placed AS (
        SELECT *, kind <> 'range' AND start_ns < coalesce(max(end_ns) OVER earlier, start_ns) AS crosses,
               -- Not the profiler's, or this file would count as one more capture.
               'moescope:' || CASE lane WHEN 'critical path' THEN 'path' ELSE kind END AS category,
               rank + 1 AS pid, 1000000 + dense_rank() OVER (ORDER BY rank, lane) AS tid, row_number() OVER () AS id,
               ((start_ns - min(start_ns) OVER ()) / 1e3)::DECIMAL(18, 3) AS ts,
               ((end_ns - start_ns) / 1e3)::DECIMAL(18, 3) AS dur,
               struct_pack(step, microbatch, layer, stage, phase) AS args
        FROM pieces
        WINDOW earlier AS (PARTITION BY rank, lane ORDER BY start_ns, end_ns
                           ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING))
    SELECT DISTINCT to_json({ph: 'M', name: 'process_name', pid: pid, args: {name: 'rank ' || rank}}) FROM placed
    UNION ALL SELECT DISTINCT to_json({ph: 'M', name: 'thread_name', pid: pid, tid: tid, args: {name: lane}})
    FROM placed
    UNION ALL SELECT to_json(struct_pack(ph := 'X', cat := category, name, pid, tid, ts, dur, args))
    FROM placed WHERE NOT crosses
    UNION ALL SELECT to_json(struct_pack(ph, cat := category, name, pid, tid, id2 := {"local": id::VARCHAR},
                                         ts := CASE ph WHEN 'b' THEN ts ELSE ts + dur END, args))
    FROM placed, (VALUES ('b'), ('e')) AS edges(ph) WHERE crosses"""


def export_perfetto(source: Source, to: Path, where: Selection = ALL) -> Report:
    """One process per rank and one thread per stream, on aligned clocks. A name that ends in .gz is compressed."""
    count = 0

    def write(draft: Path) -> None:
        nonlocal count
        opener = gzip.open if to.suffix == ".gz" else open
        with opener(draft, "wt", encoding="utf-8") as out:
            out.write('{"displayTimeUnit": "ns", "traceEvents": [\n')
            for batch in db.sql(_EVENTS).to_arrow_reader(50_000):
                out.write((",\n" if count else "") + ",\n".join(batch.column(0).to_pylist()))
                count += batch.num_rows
            out.write("\n]}\n")

    with open_pieces(source, where, with_host=True) as (db, note, _):
        write_whole(to, write)
    table = pa.table({"file": [str(to)], "events": [count], "size_mb": [to.stat().st_size / 1e6]})
    return source.answer(table, [note], headline=f"Open {to} at https://ui.perfetto.dev.")
