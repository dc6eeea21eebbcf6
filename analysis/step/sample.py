"""Which steps of a run's `timing` table are worth replaying."""

import re
from dataclasses import dataclass

import numpy as np

from moescope.analysis.selection import Selection, spans_text
from moescope.analysis.sources.run_file import Segment
from moescope.analysis.sources.source import Source
from moescope.instrumentation.labels import GC_STAGE
from moescope.planning.errors import CannotAnswer

WARM_UP_STEPS = 2
START_UP_TIMES = 1.5  # A job's first steps are still start-up while they take this many times its later ones.
MOST_START_UP_STEPS = 8
QUICK_ROWS = 150_000  # Of `timing`, which keeps an answer within a second.
MOST_ROWS = 3_200_000  # A diagnosis of these takes about 1 GB. Twice as many are read of steps that were asked for.
USUAL_STEPS, MOST_STEPS = 4, 200


@dataclass(frozen=True, slots=True)
class Sample:
    steps: list[int]
    segment: Segment
    step_ms: dict[int, float]  # From `metrics`, where it has them.
    notes: list[str]


def times_stages(source: Source) -> bool:
    """Whether the loop timed any stage. The recorder times garbage-collector pauses by itself."""
    sql = f"FROM timing WHERE stage <> '{GC_STAGE}' LIMIT 1"
    return source.definition("timing") is not None and source.query("timing", sql).num_rows > 0


def slowed_steps(source: Source) -> list[int]:
    """Each job's warm-up, and the steps that ran under a profiler."""
    steps = {segment.first_step + later for segment in source.segments for later in range(WARM_UP_STEPS)}
    if source.run and source.run.record.memory_step:
        steps.add(source.run.record.memory_step)
    if source.log and source.has("metrics"):  # A line stands for all steps since the one before.
        lines = source.query(
            "metrics", "SELECT step FROM metrics WHERE list_contains($steps, step - steps + 1)", steps=[*steps]
        )
        steps.update(lines["step"].to_pylist())
    named = [re.match(r"step(\d+)-rank", file.name) for file, _ in source.contents.traces]
    steps.update(int(match[1]) for match in named if match)
    if not all(named) and source.on_gpu:
        steps.update(source.query("steps", "SELECT DISTINCT step FROM steps WHERE whole")["step"].to_pylist())
    return sorted(steps)


def step_condition(steps: list[int]) -> str:
    """In SQL. The plain range lets DuckDB skip the parts that lie outside it."""
    return f"step BETWEEN {steps[0]} AND {steps[-1]} AND step IN {(*steps, steps[0])}"


def sample_steps(source: Source, where: Selection) -> Sample:
    """The latest sampled steps of one mesh that all ranks wrote. Unless only those are asked for, none is start-up."""
    assert source.run
    rows_by_step, slowed, notes = rows_of_one_rank(source, where), set(slowed_steps(source)), []
    steps = [step for step in rows_by_step if step not in slowed] or list(rows_by_step)
    if not steps:
        raise CannotAnswer(f"{source.path} has no sampled step in {where}. `sql` on `timing` lists those that it has.")
    if where.step is None and steps[-1] in slowed:
        notes.append("No sampled step is past warm-up and profiling, so these are judged. Train a few steps more.")
    segment = source.run.segment_at(steps[-1])
    steps = [step for step in steps if step >= segment.first_step] or steps
    step_ms = step_lengths(source, steps)
    if start_up := _start_up(steps, step_ms, segment):
        notes.append(f"Step(s) {spans_text(start_up)} take far longer than the later ones, and count as start-up.")
        steps = steps[len(start_up) :]

    step_rows = max(rows_by_step[step] for step in steps) * (segment.ranks or 1)
    most_rows = MOST_ROWS if where.step is None else 2 * MOST_ROWS
    wanted = min(max(QUICK_ROWS // step_rows, USUAL_STEPS), MOST_STEPS, max(most_rows // step_rows, 1))
    chosen = steps[-wanted:]
    more = " Choose others with --step." if len(steps) > wanted else ""
    notes.insert(0, f"Read {len(chosen)} sampled step(s), {chosen[0]} to {chosen[-1]}.{more}")
    return Sample(chosen, segment, step_ms, notes)


def rows_of_one_rank(source: Source, where: Selection) -> dict[int, int]:
    """The sampled steps in order, each with one rank's rows. Parquet's statistics skip the other ranks' parts."""
    assert source.run
    condition = where.condition(["step"])
    if not times_stages(source) and source.has("metrics"):
        # The table then has rows only for pauses, and the steps that were sampled without one count too.
        every = source.run.record.timing_every
        between = f"AND step % {every} <> 0" if every else ""
        sql = f"""SELECT step, 1 AS rows FROM metrics WHERE {condition} AND (step % {every} = 0
                  OR step <= (SELECT max(step) + 1 FROM timing WHERE true {between})) ORDER BY step"""
        return dict(zip(*source.query(["metrics", "timing"], sql).to_pydict().values(), strict=True))
    rank = source.query("timing", f"SELECT max(rank) FROM (FROM timing WHERE {condition} LIMIT 1)")[0][0].as_py()
    sql = f"SELECT step, count(*) FROM timing WHERE rank = $rank AND {condition} GROUP BY step ORDER BY step"
    return dict(zip(*source.query("timing", sql, rank=rank).to_pydict().values(), strict=True))


def step_lengths(source: Source, steps: list[int]) -> dict[int, float]:
    if source.definition("metrics") is None:
        return {}
    sql = f"""SELECT step, max(step_time_s) * 1e3 FROM metrics
              WHERE {step_condition(steps)} AND isfinite(step_time_s) AND step_time_s > 0 GROUP BY step"""
    return dict(zip(*source.query("metrics", sql).to_pydict().values(), strict=True))


def _start_up(steps: list[int], step_ms: dict[int, float], segment: Segment) -> list[int]:
    """Compilation and autotuning can outlast the steps that always count as warm-up."""
    if len(steps) < 3 or not all(step in step_ms for step in steps):
        return []
    usual = np.median([step_ms[step] for step in steps[len(steps) // 2 :]])
    count = 0
    while count < min(len(steps) // 2, MOST_START_UP_STEPS) and step_ms[steps[count]] > START_UP_TIMES * usual:
        count += 1
    early = steps[0] <= segment.first_step + WARM_UP_STEPS + 1
    # A step that is as slow later on shows a fault that comes and goes.
    recurs = any(step_ms[step] > START_UP_TIMES * usual for step in steps[count:])
    return steps[:count] if early and not recurs else []
