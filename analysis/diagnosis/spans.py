"""The `timing` table of the steps worth judging, with each stage's time split into work, pauses and waiting."""

from dataclasses import dataclass
from itertools import accumulate

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from moescope.analysis.diagnosis.finding import steps_text
from moescope.analysis.routing import layout
from moescope.analysis.selection import Selection
from moescope.analysis.sources.columns import numbers
from moescope.analysis.sources.derived.intervals import Cover
from moescope.analysis.sources.source import Source
from moescope.analysis.timeline.basis import times_stages, timing_note
from moescope.analysis.timeline.steps import slowed_steps
from moescope.instrumentation.labels import AXES, COMM_STAGES, GC_STAGE
from moescope.planning.errors import CannotAnswer
from moescope.planning.mesh import Mesh

ROWS = 150_000  # Of `timing`, which keeps an answer within a second.
FEWEST_STEPS = 4  # Read whatever their size.
FIRST_SAMPLED_STEPS = 100  # Of each job, as the recorder has it.

_ROWS_BY_STEP = "SELECT step, rank, count(*) AS rows FROM {} GROUP BY ALL"
# The member of a collective that stood blocked least waited for no peer, so its time is what the transfer costs. This
# needs no common clock. In a pipeline the transfer is what follows the start of the send.
_SPANS = f"""
    CREATE TEMP TABLE spans AS
    WITH lanes AS (
        SELECT *, stage IN {COMM_STAGES} AS comm,
               CASE WHEN comm THEN blocked_ns ELSE end_ns - start_ns END AS lane_ns, {{paused}} AS pause_ns,
               CASE WHEN stage IN ('dispatch', 'combine') THEN rank // {{ep}} ELSE rank // {{stage_ranks}} END AS team
        FROM stages),
    collectives AS (
        SELECT *, row_number() OVER (PARTITION BY step, rank, microbatch, layer, stage, phase ORDER BY start_ns) AS turn
        FROM lanes WHERE comm AND stage <> 'pipeline'),
    sends AS (SELECT step, microbatch, phase, rank % {{stage_ranks}} AS line, start_ns AS sent_ns
              FROM lanes WHERE stage = 'pipeline' AND layer IS NULL AND microbatch IS NOT NULL),
    split AS (
        SELECT *, 0 AS transfer_ns FROM lanes WHERE NOT comm
        UNION ALL BY NAME
        SELECT *, min(lane_ns - pause_ns) OVER members AS transfer_ns
        FROM collectives WINDOW members AS (PARTITION BY step, microbatch, layer, stage, phase, team, turn)
        UNION ALL BY NAME
        SELECT own.*, CASE WHEN own.layer IS NULL THEN 0
                           ELSE least(lane_ns - pause_ns, coalesce(end_ns - sent_ns, 0)) END AS transfer_ns
        FROM (FROM lanes WHERE stage = 'pipeline') own ASOF LEFT JOIN sends
        ON (own.step = sends.step AND own.microbatch = sends.microbatch AND own.phase = sends.phase
            AND own.rank % {{stage_ranks}} = line AND own.end_ns > sent_ns))
    SELECT step, rank, microbatch, layer, stage, phase, start_ns, end_ns, pause_ns / 1e6 AS pause_ms,
           (paused_ns - pause_ns) / 1e6 AS harmless_ms, (lane_ns - pause_ns) * (NOT comm)::INT / 1e6 AS work_ms,
           transfer_ns / 1e6 AS transfer_ms, (lane_ns - pause_ns - transfer_ns) * comm::INT / 1e6 AS wait_ms
    FROM split"""
# A GPU works through its queue while the host is paused, so a pause counts only as far as the stage ran long.
_PAUSED_ON_GPU = (
    "least(paused_ns, greatest(lane_ns - median(lane_ns - paused_ns) OVER (PARTITION BY rank, layer, stage, phase), 0))"
)


@dataclass(frozen=True, slots=True)
class Sample:
    steps: list[int]
    mesh: Mesh
    notes: list[str]

    @property
    def where(self) -> Selection:
        return Selection(step=steps_text(self.steps))

    @property
    def condition(self) -> str:
        """In SQL. The plain range lets DuckDB skip the parts that lie outside it."""
        return f"step BETWEEN {self.steps[0]} AND {self.steps[-1]} AND step IN {(*self.steps, self.steps[0])}"


def sample(source: Source, where: Selection) -> Sample:
    """The latest sampled steps of one mesh that all ranks wrote. Unless asked for, no warm-up or profiled one."""
    summary = layout.summaries(source, "timing", _ROWS_BY_STEP.format("part"))
    listed = summary or f"({_ROWS_BY_STEP.format('timing')})"
    tables = [] if summary else ["timing"]
    if not times_stages(source) and source.has("metrics"):
        # The table then has rows only for pauses, and the steps that were sampled without one count too.
        every = source.run.record.timing_every if source.run else 0
        first = source.segments[-1].first_step + FIRST_SAMPLED_STEPS
        tables = ["metrics"]
        listed = f"(SELECT step, 1 AS rows FROM metrics WHERE step < {first} OR step % {every} = 0)"
    sql = f"""SELECT step, count(*) AS ranks, sum(rows)::BIGINT AS rows FROM {listed}
              WHERE {where.condition(["step"])} GROUP BY step ORDER BY step DESC"""
    rows = source.query(tables, sql).to_pylist()
    slowed = set(slowed_steps(source))
    steady = [row for row in rows if row["step"] not in slowed] or (rows if where.step is not None else [])
    if not steady:
        chosen = f"in {where}" if where.step is not None else "past warm-up and profiling"
        raise CannotAnswer(
            f"{source.path} has no sampled step {chosen}. Train a few steps more, or name one with --step."
        )
    segment = [each for each in source.segments if each.first_step <= steady[0]["step"]][-1:] or list(source.segments)
    steady = [row for row in steady if row["step"] >= segment[0].first_step] or steady
    ranks = max(row["ranks"] for row in steady)
    whole = [row for row in steady if row["ranks"] == ranks]
    kept = whole[: max(sum(total <= ROWS for total in accumulate(row["rows"] for row in whole)), FEWEST_STEPS)]
    steps = sorted(row["step"] for row in kept)
    mesh = Mesh(*((segment[0].mesh).get(axis) or 1 for axis in AXES))
    note = f"{timing_note(source)} Read {len(steps)} sampled step(s), {steps[0]} to {steps[-1]}."
    return Sample(steps, mesh, [note + " Choose others with --step." * (len(kept) < len(whole))])


def create_spans(db: duckdb.DuckDBPyConnection, source: Source, chosen: Sample) -> None:
    """From the view `timing`, make the tables `pauses` and `spans`."""
    db.execute(f"CREATE TEMP TABLE sampled AS FROM timing WHERE {chosen.condition} AND end_ns >= start_ns")
    db.execute(f"CREATE TEMP TABLE pauses AS FROM sampled WHERE stage = '{GC_STAGE}'")
    pauses = db.sql("SELECT rank, start_ns, end_ns FROM pauses").fetchnumpy()
    stages = db.sql(f"FROM sampled WHERE stage <> '{GC_STAGE}'").to_arrow_table()
    ranks, ends = numbers(stages, "rank"), numbers(stages, "end_ns")
    # Compute stands blocked through the end of a communication stage.
    comm = pc.is_in(stages["stage"], pa.array(COMM_STAGES)).to_numpy()
    starts = np.where(comm, ends - numbers(stages, "blocked_ns", 0), numbers(stages, "start_ns"))
    paused = np.zeros(len(ranks), np.int64)
    for rank in np.unique(pauses["rank"]):
        own, theirs = ranks == rank, pauses["rank"] == rank
        paused[own] = Cover(pauses["start_ns"][theirs], pauses["end_ns"][theirs]).within(starts[own], ends[own])
    db.register("stages", stages.append_column("paused_ns", [paused]))
    counted = "paused_ns" if source.device == "CPU" or not paused.any() else _PAUSED_ON_GPU
    db.execute(_SPANS.format(paused=counted, ep=chosen.mesh.ep, stage_ranks=chosen.mesh.dense_shards))
