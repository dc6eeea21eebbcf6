"""Work out a row of `metrics` for each step that a log prints: its time, and the pauses before it."""

from pathlib import Path

import duckdb

from moescope.analysis.sources.database import literal, scalar
from moescope.analysis.sources.readers.log_jobs import PrintedJob

# The kinds of line that belong to the step before them.
FOLLOWING = ("validation", "eval_ms", "checkpoint", "checkpoint_ms", "checkpoint_s", "memory_mb", "mean_step_s")

_JOBS = "CREATE TABLE jobs (job INT, first_step INT, started DOUBLE, ranks INT, seq_length INT, job_tokens INT8)"
_HAS_WHOLE_SECONDS = "SELECT coalesce(bool_and(time = round(time) AND NOT has_milliseconds), false) FROM step_lines"
# Every rank may print a step. In TorchTitan the ranks outside the last pipeline stage print a loss of -1 or less.
_STEPS = """
    CREATE TABLE steps AS
    SELECT *, row_number() OVER job_steps AS place, lag(step) OVER job_steps AS step_before,
           lag(time) OVER job_steps AS time_before, lead(step) OVER job_steps AS next_step
    FROM (SELECT {job} AS job, step::INTEGER AS step, min(time) AS time, max(wall_s) AS wall_s,
                 max(loss) FILTER (rate IS NULL OR NOT loss <= -1) AS loss, max(aux_loss) AS aux_loss,
                 max(grad_norm) AS grad_norm, max(lr) AS lr, max(coalesce(printed_ms / 1e3, printed_s)) AS printed_s,
                 bool_or(nan_steps > 0) AS had_nan, max(batch) AS batch, max(tokens) AS tokens, avg(rate) AS rate,
                 avg(mfu_pct) AS mfu_pct, max(memory_gib) * 2 ** 30 / 1e9 AS memory_gb, max(memory_pct) AS memory_pct
          FROM step_lines GROUP BY ALL)
    WINDOW job_steps AS (PARTITION BY job ORDER BY step)"""
# What followed each logged step. Ranks print one save several times, and a rank may print several saves.
_AFTER_STEPS = """
    CREATE TABLE following AS
    SELECT job, step, max(checkpoint_s) AS checkpoint_s, max(eval_s) AS eval_s, bool_or(saves) AS saves,
           max(val_loss) AS val_loss, max(memory_gb) AS peak_gb, max(mean_step_s) AS mean_step_s
    FROM (SELECT {job} AS job, after_step AS step, rank, bool_or(kind = 'checkpoint') AS saves,
                 coalesce(max(value) FILTER (kind = 'checkpoint_s'),
                          sum(DISTINCT value / 1e3) FILTER (kind = 'checkpoint_ms')) AS checkpoint_s,
                 sum(DISTINCT value / 1e3) FILTER (kind = 'eval_ms') AS eval_s,
                 last(value) FILTER (kind = 'validation') AS val_loss,
                 max(value * 2 ** 20 / 1e9) FILTER (kind = 'memory_mb') AS memory_gb,
                 last(value) FILTER (kind = 'mean_step_s') AS mean_step_s
          FROM (SELECT * REPLACE (place + 1e-5 AS place), try_cast(detail AS DOUBLE) AS value FROM events
                WHERE kind IN {kinds})
          GROUP BY ALL)
    GROUP BY ALL"""
_INTERVALS = """
    CREATE VIEW intervals AS
    SELECT *, next_step IS NULL AS is_last,
           step - coalesce(step_before, CASE WHEN first_step <= step THEN first_step - 1 END,
                           greatest(2 * step - next_step, 0)) AS logged_steps,
           coalesce(wall_s, time - coalesce(time_before, started)) AS clock_s,
           coalesce(had_save AND saving_s IS NULL, false) AS has_untimed_save,
           coalesce(had_eval AND evaluating_s IS NULL, false) AS has_untimed_eval
    FROM steps JOIN jobs USING (job) LEFT JOIN following USING (job, step)
    LEFT JOIN (SELECT job, step AS step_before, checkpoint_s AS saving_s, eval_s AS evaluating_s, saves AS had_save,
                      val_loss IS NOT NULL AS had_eval FROM following) USING (job, step_before)"""
# A line gives the mean of the steps since the line before. A pause of unknown length is what the clock has left over.
_METRICS = """
    WITH spans AS (
        SELECT *, greatest(logged_steps, 1) AS steps,
               CASE WHEN clock_s >= 0 THEN clock_s - coalesce(saving_s, 0) - coalesce(evaluating_s, 0) END AS busy_s
        FROM intervals),
    timed AS NOT MATERIALIZED (
        SELECT *, CASE
            -- Megatron prints a job's first step by itself, and then counts it into the next line's mean.
            WHEN place = 2 AND printed_s * steps > busy_s + {tick_s} AND busy_s > 0 THEN busy_s / steps
            WHEN printed_s IS NOT NULL THEN printed_s
            WHEN busy_s > 30 * {tick_s} AND NOT (has_untimed_save OR has_untimed_eval) THEN busy_s / steps
            WHEN clock_s IS NULL OR {tick_s} > 0 THEN job_tokens / nullif(rate * ranks, 0) END AS step_s
        FROM spans),
    paused AS (
        SELECT *, greatest(busy_s - steps * coalesce(step_s, usual_s), 0) AS left_s
        FROM timed LEFT JOIN (SELECT job, approx_quantile(step_s, 0.5) AS usual_s FROM timed GROUP BY job) USING (job)),
    parts AS (
        SELECT *, coalesce(saving_s, CASE WHEN has_untimed_save AND NOT has_untimed_eval THEN left_s END, 0) AS saved_s,
               coalesce(evaluating_s, CASE WHEN has_untimed_eval AND NOT has_untimed_save THEN left_s END, 0)
                   AS evaluated_s,
               CASE WHEN is_last THEN coalesce(checkpoint_s, 0) ELSE 0 END AS last_save_s,
               CASE WHEN is_last THEN coalesce(eval_s, 0) ELSE 0 END AS last_eval_s
        FROM paused)
    SELECT step,
           -- Megatron leaves out a loss that is not a number, and prints 0 where every step was skipped.
           CASE WHEN batch IS NULL OR loss <> 0 THEN loss
                WHEN had_nan OR isnan(grad_norm) THEN 'nan'::DOUBLE END AS loss,
           aux_loss, grad_norm, lr, coalesce(step_s, CASE WHEN clock_s IS NULL THEN mean_step_s END) AS step_time_s,
           coalesce(coalesce(tokens, batch * seq_length, job_tokens) / nullif(step_s, 0), rate * ranks) AS tokens_per_s,
           CASE WHEN clock_s >= 0 THEN clock_s ELSE steps * step_s + saved_s + evaluated_s END
               + last_save_s + last_eval_s AS wall_s,
           time, saved_s + last_save_s AS checkpoint_s, evaluated_s + last_eval_s AS eval_s, NULL::DOUBLE AS rollout_s,
           val_loss, mfu_pct, coalesce(memory_gb, peak_gb) AS memory_gb, memory_pct, steps, job
    FROM parts"""


def write_metrics(db: duckdb.DuckDBPyConnection, jobs: list[PrintedJob], job_of_line: str, file: Path) -> None:
    """From the tables `step_lines` and `events`. `job_of_line` is SQL for a job's number at a `place`."""
    db.execute(_JOBS)
    for number, job in enumerate(jobs, 1):
        sizes = [job.sizes.get(name) or None for name in ("ranks", "seq_length", "tokens")]
        values = ", ".join(map(literal, [number, job.first_step, job.started, *sizes]))
        db.execute(f"INSERT INTO jobs VALUES ({values})")
    db.execute(_STEPS.format(job=job_of_line))
    db.execute(_AFTER_STEPS.format(job=job_of_line, kinds=FOLLOWING))
    has_whole_seconds = scalar(db, _HAS_WHOLE_SECONDS)
    db.execute(f"DROP VIEW step_lines; DROP TABLE lines; {_INTERVALS}")
    db.execute(f"COPY ({_METRICS.format(tick_s=int(has_whole_seconds))}) TO {literal(file)} (FORMAT parquet)")
