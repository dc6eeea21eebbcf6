"""A table of the stretches in which a rank stood still for the pipeline, for queries to join."""

import hashlib
from collections.abc import Iterator
from itertools import groupby

import numpy as np
import pyarrow as pa

from moescope.analysis.selection import Selection
from moescope.analysis.sources.columns import nullable
from moescope.analysis.sources.source import Source
from moescope.analysis.step import capture
from moescope.analysis.step.build import Record, graph_in_use
from moescope.analysis.step.exposed_time import recorded_waiting
from moescope.analysis.step.graph import StepGraph
from moescope.analysis.step.sample import Sample, rows_of_one_rank
from moescope.analysis.step.timing import timing_graph

ROWS_AT_A_TIME = 2_000_000
_COLUMNS = "step INTEGER, rank INTEGER, microbatch INTEGER, layer INTEGER, start_ns BIGINT, end_ns BIGINT"


def pipeline_waits(source: Source, where: Selection, record: Record) -> str:
    """A query for the selection's waits, with `step, rank, microbatch, layer, start_ns, end_ns`."""
    steps = Selection(step=where.step)
    table = f"pipeline_waits_{hashlib.sha256(f'{record} {steps}'.encode()).hexdigest()[:16]}"
    with source.open([]) as db:
        if not db.sql(f"FROM duckdb_tables() WHERE table_name = '{table}'").fetchall():
            found = [_waits(graph) for graph in _graphs(source, steps, record)]
            rows = "SELECT * FROM found" if found else "SELECT NULL, NULL, NULL, NULL, NULL, NULL WHERE false"
            if found:
                db.register("found", pa.concat_tables(found))
            db.execute(f"BEGIN; CREATE OR REPLACE TABLE {table} ({_COLUMNS}); INSERT INTO {table} {rows}; COMMIT")
    return f"FROM {table} WHERE {where.condition()}"


def _graphs(source: Source, where: Selection, record: Record) -> Iterator[StepGraph]:
    if record == "capture":
        if source.query("collectives", "FROM collectives WHERE pipeline LIMIT 1").num_rows:
            with source.open(capture.TABLES, where) as db:
                yield from filter(None, [capture.capture_graph(db, with_host=False)])
        return
    run = source.run
    assert run
    rows = rows_of_one_rank(source, where)
    if (graph := graph_in_use(source)) and rows.keys() <= set(graph.steps):
        yield graph
        return
    for _, of_segment in groupby(rows, lambda step: run.segment_at(step).first_step):
        steps = list(of_segment)
        segment = run.segment_at(steps[0])
        sql = f"FROM timing WHERE step = {steps[0]} AND stage = 'pipeline' LIMIT 1"
        if segment.mesh.get("pp", 1) > 1 or source.query("timing", sql).num_rows:
            count = max(ROWS_AT_A_TIME // (rows[steps[0]] * (segment.ranks or 1)), 1)
            for first in range(0, len(steps), count):
                yield timing_graph(source, Sample(steps[first : first + count], segment, {}, []))


def _waits(graph: StepGraph) -> pa.Table:
    pieces, waiting = graph.pieces, recorded_waiting(graph)
    stood = waiting.in_pipeline & (waiting.exposed_ns > 0)
    rows = waiting.transfers[stood]
    end = pieces.end[rows]
    if graph.record == "timing":  # Back on the table's own clocks.
        end = end - graph.marks["clock_offset"][pieces.rank[rows]]
    labels = {
        name: nullable(getattr(pieces, name)[rows].astype(np.int32)) for name in ("step", "rank", "microbatch", "layer")
    }
    return pa.table(labels | {"start_ns": end - waiting.exposed_ns[stood], "end_ns": end})
