"""Time by layer, stage and phase: how much communication is hidden, and how large the pipeline's bubble is."""

from collections.abc import Sequence

from moescope.analysis.report import Report
from moescope.analysis.selection import ALL, Selection
from moescope.analysis.sources.database import literal
from moescope.analysis.sources.source import Source, Subquery
from moescope.analysis.step.bubble import pipeline_waits
from moescope.analysis.timeline.record_choice import device_note, times_stages, timing_note, uses_timing
from moescope.instrumentation.labels import COMM_STAGES, LAYER_STAGES, PHASES
from moescope.planning.errors import InputError

KEYS = ("step", "rank", "microbatch", "layer", "stage", "phase")
BUBBLE, UNLABELLED = "bubble", "unlabelled"
WAITING = (*COMM_STAGES, BUBBLE, "data")  # The rows whose part of a step is compute standing still.
_ORDER = ["data", "embed", *LAYER_STAGES, "head"]

# One row per piece of work: its time, for communication the part hidden, and what it adds to its rank's step.
# Waiting in the pipeline adds to the step as a row of its own, the bubble.
_LABELS = "step, rank, microbatch, layer"
_FROM_TIMING = f"""
    SELECT {_LABELS}, stage, phase, end_ns - start_ns AS time_ns,
           CASE WHEN stage IN {COMM_STAGES} THEN greatest(time_ns - blocked_ns, 0) END AS hidden_ns,
           CASE WHEN stage IN {COMM_STAGES} THEN time_ns - hidden_ns END AS exposed_ns,
           CASE WHEN stage IN ('pipeline', 'gc') THEN NULL WHEN stage IN {COMM_STAGES} THEN blocked_ns
                ELSE time_ns END AS adds_ns
    FROM timing"""
_FROM_KERNELS = f"""
    SELECT {_LABELS}, stage, phase, end_ns - start_ns AS time_ns, NULL::BIGINT AS hidden_ns, NULL::BIGINT AS exposed_ns,
           time_ns AS adds_ns
    FROM activity WHERE class <> 'communication' AND kind IN ('kernel', 'graph')
    UNION ALL SELECT {_LABELS}, CASE WHEN pipeline THEN 'pipeline' ELSE stage END, phase, end_ns - start_ns, hidden_ns,
           end_ns - start_ns - hidden_ns, CASE WHEN NOT pipeline THEN exposed_ns END
    FROM collectives"""
_WITH_BUBBLE = f"""
    {{work}}
    UNION ALL SELECT step, rank, microbatch, NULL, '{BUBBLE}', NULL, end_ns - start_ns, NULL, NULL, end_ns - start_ns
    FROM ({{waits}})"""
_FROM_RANGES = f"""
    SELECT {_LABELS}, stage, phase, (end_ns - start_ns) * (marks = 'stage')::INTEGER AS time_ns,
           NULL::BIGINT AS hidden_ns, CASE WHEN marks = 'wait' THEN end_ns - start_ns END AS exposed_ns,
           CASE WHEN stage NOT IN ('pipeline', 'gc') AND on_main_thread THEN end_ns - start_ns END AS adds_ns
    FROM staged
    UNION ALL SELECT step, rank, microbatch, NULL, '{BUBBLE}', NULL, end_ns - start_ns, NULL, NULL, end_ns - start_ns
    FROM staged WHERE stage = 'pipeline' AND on_main_thread"""
_STAGED = """
    WITH staged AS (
        SELECT *, (rank, thread) IN (SELECT (rank, thread) FROM ranges WHERE stage = 'attention') AS on_main_thread
        FROM ranges WHERE marks IN ('stage', 'wait'))"""


def stage_times(source: Source, where: Selection = ALL, by: Sequence[str] = ("layer", "stage", "phase")) -> Report:
    """Sum the stages' times over all that `by` leaves out. `per_step_ms` is what a row adds to a mean rank's step."""
    by = list(dict.fromkeys(by))
    if not by or any(key not in KEYS for key in by):
        raise InputError(f"--by {','.join(by)} is not a grouping of stages. Choose among {', '.join(KEYS)}.")
    if "stage" not in by:  # A sum over stages would count the pipeline's waits twice.
        by.append("stage")
    work, notes = stage_work(source, where)
    if where.step is None and source.has("metrics") and uses_timing(source, where):
        notes.append("Warm-up and profiled steps are among these, and are slower. --step leaves them out.")
    if not uses_timing(source, where) and not source.has("steps"):
        notes.append("It has no step markers, so per_step_ms is for the whole capture.")
    notes.append(
        "time_ms, hidden_ms and exposed_ms are totals over a row's steps and ranks, and per_step_ms is for one "
        "step of the mean rank. Exposed communication includes waiting for a late peer: `stragglers` and `diagnose` "
        "tell that from transfer."
    )
    within = "".join(f"{key}, " for key in by if key in ("step", "rank"))
    order = {
        "stage": f"list_position({literal(_ORDER)}, stage), stage",
        "phase": f"list_position({list(PHASES)}, phase)",
    }
    return source.report(
        work.tables,
        f"""
        WITH work AS (SELECT * REPLACE (coalesce(stage, '{UNLABELLED}') AS stage) FROM ({work})),
             rank_steps AS (SELECT {within} greatest(count(DISTINCT (rank, step)) FILTER (step IS NOT NULL),
                                                     count(DISTINCT rank), 1) AS rank_steps
                            FROM work GROUP BY ALL)
        SELECT {", ".join(f"work.{key}" for key in by)}, sum(time_ns) / 1e6 AS time_ms,
               sum(hidden_ns) / 1e6 AS hidden_ms, sum(exposed_ns) / 1e6 AS exposed_ms,
               100 * hidden_ms / nullif(hidden_ms + exposed_ms, 0) AS hidden_pct,
               sum(adds_ns) / any_value(rank_steps) / 1e6 AS per_step_ms,
               100 * sum(adds_ns) / nullif(sum(sum(adds_ns)) OVER ({_partition(by)}), 0) AS share_pct
        FROM work JOIN rank_steps ON {_same(by)} GROUP BY {", ".join(f"work.{key}" for key in by)}
        ORDER BY {", ".join(order.get(key, f"work.{key}") for key in by)}""",
        where,
        notes,
    )


def stage_work(source: Source, where: Selection) -> tuple[Subquery, list[str]]:
    """A query with a row for each piece of work, from the best record that the source has, and notes on that record."""
    if uses_timing(source, where):
        work = _WITH_BUBBLE.format(work=_FROM_TIMING, waits=pipeline_waits(source, where, "timing"))
        return Subquery(["timing"], work), [timing_note(source)]
    if has_stages(source):
        if source.on_gpu:
            work = _WITH_BUBBLE.format(work=_FROM_KERNELS, waits=pipeline_waits(source, where, "capture"))
            return Subquery(["activity", "collectives"], work), [device_note(source)]
        return Subquery(["ranges"], _STAGED + _FROM_RANGES), [
            "This capture has no GPU kernels, so these are the ranges' times on the host. "
            "How much communication is hidden is in the run's `timing` table: ask the run folder."
        ]
    raise source.lacks(
        "stage labels",
        "record it with `moescope.instrumentation.attach`, or map the names that `ranges` shows to stages with --names",
    )


def has_stages(source: Source) -> bool:
    if times_stages(source):
        return True
    if not source.contents.traces:
        return False
    signs = (
        {"activity": "stage IS NOT NULL", "collectives": "pipeline"} if source.on_gpu else {"ranges": "marks = 'stage'"}
    )
    return any(source.query(table, f"FROM {table} WHERE {sign} LIMIT 1").num_rows for table, sign in signs.items())


def _partition(by: list[str]) -> str:
    keys = [f"work.{key}" for key in by if key in ("step", "rank")]
    return f"PARTITION BY {', '.join(keys)}" if keys else ""


def _same(by: list[str]) -> str:
    tests = [f"work.{key} IS NOT DISTINCT FROM rank_steps.{key}" for key in by if key in ("step", "rank")]
    return " AND ".join(tests) or "true"
