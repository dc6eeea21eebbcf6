"""Every step that a run's jobs trained, in order, each beside the time that it should have taken."""

from itertools import pairwise
from typing import NamedTuple, cast

import numpy as np
import pyarrow as pa

from moescope.analysis.sources.run_file import Segment
from moescope.analysis.sources.source import Source
from moescope.analysis.step.times import WARM_UP_STEPS, profiled_steps
from moescope.analysis.training.pace import Pace, fit_pace
from moescope.analysis.training.series import noise_of

HINT = "record the job, or give its printed log. transformers times its steps only with include_num_input_tokens_seen"

_ROWS = """
    SELECT step, {steps}::INTEGER AS steps, {job} AS job, {is_kept} AS is_kept, step_time_s AS seconds,
           tokens_per_s * step_time_s AS tokens, coalesce(wall_s, step_time_s) AS wall_s,
           coalesce(checkpoint_s, 0) AS checkpoint_s, coalesce(eval_s, 0) AS eval_s, coalesce(rollout_s, 0) AS rollout_s
    FROM {table} WHERE coalesce(wall_s, {unclocked}) BETWEEN 0 AND 1e9"""


class Stretch(NamedTuple):
    """Steady steps with the same ranks and batch. A resume or a ramp-up may change those, and so the step's time."""

    rows: np.ndarray
    work: np.ndarray  # Each step's, where the number of tokens varies from step to step. The median is 1.
    pace: Pace  # Of their times over their work.


class History:
    """An array for each column. A row is a step, or in a log the `steps` since the line before, with their mean time.

    Steps that were trained again are there too, and are not `is_kept`. Rows after `last_step` are left out.
    """

    def __init__(self, source: Source, last_step: int | None = None) -> None:
        # Format 1 does not number its jobs, and they precede any that are numbered.
        numbered = enumerate(source.segments, -len(source.segments))
        segments = {segment.job or index: segment for index, segment in numbered}
        columns = _read(source, segments, last_step)
        self.step, self.steps, self.job, self.is_kept = (columns[n] for n in ("step", "steps", "job", "is_kept"))
        self.wall_s, self.checkpoint_s, self.eval_s = (columns[n] for n in ("wall_s", "checkpoint_s", "eval_s"))
        self.rollout_s, self.tokens = columns["rollout_s"], columns["tokens"]
        # A rollout comes every few steps, and is as long as the policy's answers: it is work, and no stall.
        self.seconds = columns["seconds"] - self.rollout_s

        job_starts = np.flatnonzero(np.diff(self.job, prepend=self.job[0] - 1))
        job_rows = np.diff(job_starts, append=len(self.job))
        ranks = {job: segment.ranks for job, segment in segments.items()} | {job.job: job.ranks for job in source.jobs}
        self.ranks = np.repeat([ranks.get(job) or np.nan for job in self.job[job_starts]], job_rows)
        steps_before = self.step - self.steps - np.repeat((self.step - self.steps)[job_starts], job_rows)
        self.is_warm_up = steps_before < WARM_UP_STEPS
        self.is_profiled = np.isin(self.step, profiled_steps(source) if source.run else []) & ~self.is_warm_up
        self.stretches = self._fit()
        if self._extend_warm_up(job_starts):
            self.stretches = self._fit()

    @staticmethod
    def of(source: Source, last_step: int | None = None) -> "History":
        """Several questions need the whole run's, and a long one takes seconds."""
        if last_step:
            return History(source, last_step)
        if History not in source.held:
            source.held[History] = History(source)
        return cast(History, source.held[History])

    def first_step(self, row: int) -> int:
        return int(self.step[row] - self.steps[row] + 1)

    def best_seconds(self) -> np.ndarray:
        """Each row's step time at the steady best pace. A row that is not steady takes that of the next that is."""
        if not self.stretches:
            busy_s = self.wall_s - self.checkpoint_s - self.eval_s - self.rollout_s
            return np.full(len(self.step), np.median(busy_s / self.steps))
        rows = np.concatenate([stretch.rows for stretch in self.stretches])
        best = np.concatenate([stretch.pace.best_yet[-1] * stretch.work for stretch in self.stretches])
        following = np.searchsorted(rows, np.arange(len(self.step)))
        return best[np.minimum(following, len(rows) - 1)]

    def _fit(self) -> list[Stretch]:
        rows = np.flatnonzero((self.seconds > 0) & ~self.is_warm_up & ~self.is_profiled)
        tokens, seconds = self.tokens[rows], self.seconds[rows]
        other_ranks = np.abs(np.diff(self.ranks[rows])) > 0
        other_batch = np.abs(np.diff(tokens)) > 1e-6 * tokens[1:]
        batch_varies = other_batch.sum() > len(rows) / 10
        work = _work(seconds, tokens) if batch_varies else np.ones(len(rows))
        changes = np.flatnonzero(other_ranks if batch_varies else other_ranks | other_batch) + 1
        return [
            Stretch(rows[first:end], work[first:end], fit_pace(seconds[first:end] / work[first:end]))
            for first, end in pairwise([0, *changes, len(rows)])
            if end > first
        ]

    def _extend_warm_up(self, job_starts: np.ndarray) -> bool:
        """Compilation and autotuning can outlast a job's first steps. Says whether they did.

        They ebb away, so a step that takes twice as long as the one before it is a stall of its own.
        """
        flares_up = np.append(False, (self.seconds[1:] > 2 * self.seconds[:-1]) & ~self.is_warm_up[:-1])
        is_slow = self.is_warm_up | self.is_profiled
        for stretch in self.stretches:
            is_slow[stretch.rows] = stretch.pace.stalls & ~flares_up[stretch.rows]
        before = self.is_warm_up.sum()
        for first, end in pairwise([*job_starts, len(is_slow)]):
            leading = slice(first, first + is_slow[first:end].argmin())
            self.is_warm_up[leading] = ~self.is_profiled[leading]
        return bool(self.is_warm_up.sum() > before)


def sorted_columns(source: Source, tables: list[str], sql: str, keys: list[str]) -> dict[str, np.ndarray]:
    """A query's answer. Sorted by DuckDB and fetched whole, millions of steps would take three times their size."""
    with source.open(tables) as db:
        reader = db.sql(sql).to_arrow_reader(1 << 17)
        pieces = {field.name: [pa.array([], field.type).to_numpy(False)] for field in reader.schema}
        for batch in reader:
            for name, arrays in pieces.items():
                arrays.append(batch[name].to_numpy(zero_copy_only=False).copy())
    order = np.lexsort([np.concatenate(pieces[key]) for key in reversed(keys)])
    return {name: np.concatenate(pieces.pop(name))[order] for name in list(pieces)}


def _read(source: Source, segments: dict[int, Segment], last_step: int | None) -> dict[str, np.ndarray]:
    source.require("metrics", HINT)
    firsts = [f"WHEN step >= {segment.first_step} THEN {job}" for job, segment in segments.items()]
    job = f"CASE {' '.join(reversed(firsts))} ELSE {min(segments)} END"
    forms = {"steps": "steps", "unclocked": "NULL"} if source.log else {"steps": "1", "unclocked": "step_time_s"}
    queries = {"metrics": _ROWS.format(table="metrics", job=job, is_kept=True, **forms)}
    if source.has(table := "superseded_metrics"):
        queries[table] = _ROWS.format(table=table, job="job", is_kept=False, **forms)
    columns = sorted_columns(source, list(queries), " UNION ALL ".join(queries.values()), ["job", "step"])
    selected = np.flatnonzero(columns["is_kept"] & (columns["step"] <= (last_step or np.inf)))
    if not len(selected):
        raise source.lacks("step times", HINT)
    return {name: column[: selected[-1] + 1] if last_step else column for name, column in columns.items()}


def _work(seconds: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """Tokens count only as far as they explain the changes from one step to the next."""
    relative = np.nan_to_num(tokens / np.nanmedian(tokens), nan=1).clip(1e-3)
    noises = {power: noise_of(np.log(seconds / relative**power)) for power in (0, 0.25, 0.5, 0.75, 1)}
    power = min(noises, key=noises.__getitem__)
    # No noise at all is left where a loop states the same tokens/s for every step.
    return relative ** (power if 1e-9 < noises[power] < 0.8 * noises[0] else 0)
