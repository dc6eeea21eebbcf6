"""Where a run's wall clock went, from its first start to its last end."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from functools import partial
from itertools import groupby
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from moescope.analysis.live.status import duration, status_of
from moescope.analysis.report import Report, counted
from moescope.analysis.sources.run_file import Job
from moescope.analysis.sources.source import Source
from moescope.analysis.training.history import History
from moescope.planning.errors import CannotAnswer

# Each part, as a sentence names it.
PARTS = {
    "training": "training",
    "startup": "start-up and compilation",
    "checkpoints": "checkpoints",
    "evaluation": "evaluation",
    "slow_steps": "slow steps",
    "redone": "steps redone after a restart",
    "between_jobs": "time between jobs",
    "after_last_step": "hanging or shutting down",
    "profiling": "profiling",
    "unrecorded": "time of which nothing was recorded",
}
COLUMNS = pa.schema({"part": pa.string(), **dict.fromkeys(["hours", "gpu_hours", "share_pct"], pa.float64())})
OVER_TIME = pa.schema(
    {
        "from_h": pa.float64(), "to_h": pa.float64(), "job": pa.int64(), "step": pa.int64(), "part": pa.string(),
        "hours": pa.float64(),
    }
)  # fmt: skip


class Share(NamedTuple):
    """What one part took of a stretch of the wall clock. They sort in the order of time."""

    job: int
    place: int  # Among the job's stretches.
    step: int | None  # The last one reached.
    part: str
    seconds: float
    ranks: float  # NaN if it is not known.


def goodput(source: Source) -> Report:
    """A row for each part that took time. `training` is the steps that count, at the steady best pace."""
    return _by_part(source, _shares(source, 1))


def goodput_over_time(source: Source, buckets: int = 200) -> Report:
    """The same parts, in about this many stretches of the wall clock. No stretch spans two jobs."""
    shares = _shares(source, buckets)
    whole = _by_part(source, shares)
    parts, rows, from_h = whole.table["part"].to_pylist(), [], 0.0
    for _, group in groupby(shares, lambda share: share[:2]):
        stretch = [share for share in group if share.part in parts]
        to_h = from_h + sum(share.seconds for share in stretch) / 3600
        rows += [(from_h, to_h, job if job > 0 else None, step, part, s / 3600) for job, _, step, part, s, _ in stretch]
        from_h = to_h
    restarts = len({share.job for share in shares} - {0}) - 1
    headline = whole.headline + (f" It had {counted(restarts, 'restart')}." if restarts else "")
    return Report(pa.table(list(zip(*rows, strict=True)), schema=OVER_TIME), whole.notes, headline=headline)


def _shares(source: Source, buckets: int) -> list[Share]:
    history = History.of(source)
    shares = sorted([*_within_steps(history, buckets), *_around_steps(source, history)], key=lambda share: share[:2])
    if not any(share.seconds > 0 for share in shares):
        raise source.lacks("step times", "record the job")
    return [share for share in shares if share.seconds > 0]


def _by_part(source: Source, shares: list[Share]) -> Report:
    totals = {part: np.zeros(2) for part in PARTS}
    for share in shares:
        totals[share.part] += share.seconds, share.seconds * share.ranks
    wall_s = sum(seconds for seconds, _ in totals.values())
    rows = [
        (part, seconds / 3600, None if np.isnan(rank_s) else rank_s / 3600, 100 * seconds / wall_s)
        for part, (seconds, rank_s) in totals.items()
        if seconds > 1e-6 * wall_s or part == "training"
    ]
    headline = f"Goodput is {rows[0][3]:.0f}% of {duration(wall_s)}."
    if lost := sorted((row for row in rows[1:] if row[3] >= 0.5), key=lambda row: -row[3]):
        headline += f" The rest: {', '.join(f'{PARTS[part]} {share:.0f}%' for part, _, _, share in lost)}."
    table = pa.table(list(zip(*rows, strict=True)), schema=COLUMNS)
    return source.answer(table, _notes(source), headline=headline)


def goodput_pct(source: Source) -> float | None:
    with suppress(CannotAnswer):
        return goodput(source).rows[0]["share_pct"]
    return None


def is_wasteful(report: Report) -> bool:
    """Whether a run with sound steps still loses too much to be called healthy. Every short run mostly starts up."""
    lost = [row for row in report.rows if row["part"] not in ("training", "startup", "profiling")]
    return sum(row["share_pct"] for row in lost) > 10 and sum(row["hours"] for row in lost) > 1 / 60


def _within_steps(history: History, buckets: int) -> Iterator[Share]:
    """These add up to the rows' `wall_s`."""
    best = history.best_seconds()
    is_unsteady = history.is_warm_up | history.is_profiled
    # A log may show only the sum of some steps and a pause.
    busy = history.wall_s - history.checkpoint_s - history.eval_s
    taken = np.where(np.isnan(history.seconds), best, history.seconds) * history.steps
    excess = taken - best * history.steps
    excess[is_unsteady] = np.maximum(excess[is_unsteady], 0)
    unrecorded = busy - taken - history.rollout_s

    # Noise makes some steps quicker than the pace and a coarse clock some lines, so only sums can be a loss.
    slow = history.is_kept & ~is_unsteady & (excess[history.is_kept & ~is_unsteady].sum() > 0)
    unrecorded *= unrecorded.sum() > 0
    paced = busy - np.where(slow | is_unsteady, excess, 0) - unrecorded
    by_row: dict[str, tuple[np.ndarray, np.ndarray | bool]] = {
        "training": (paced, history.is_kept),
        "redone": (paced, ~history.is_kept),
        "startup": (excess, history.is_warm_up),
        "profiling": (excess, history.is_profiled),
        "slow_steps": (excess, slow),
        "unrecorded": (unrecorded, True),
        "checkpoints": (history.checkpoint_s, True),
        "evaluation": (history.eval_s, True),
    }
    ends_bucket = np.searchsorted(history.wall_s.cumsum(), np.linspace(0, history.wall_s.sum(), buckets + 1)[1:-1])
    lasts = np.unique([*ends_bucket, *np.flatnonzero(np.diff(history.job)), len(history.job) - 1])
    firsts = np.append(0, lasts[:-1] + 1)
    for part, (seconds, counts) in by_row.items():
        sums = np.add.reduceat(np.where(counts, seconds, 0), firsts)
        positive = sums.clip(0)  # What the quick stretches gained is taken off the others.
        positive *= max(sums.sum(), 0) / (positive.sum() or 1)
        for last, part_s in zip(lasts.tolist(), positive.tolist(), strict=True):
            yield Share(int(history.job[last]), last, int(history.step[last]), part, part_s, history.ranks[last])


def _around_steps(source: Source, history: History) -> Iterator[Share]:
    jobs, best = _jobs(source), history.best_seconds()
    past_steps = len(history.step)
    ended = _format_1_start(source, history)
    for job in jobs:
        rows = np.flatnonzero(history.job == job.job)
        share = partial(Share, job.job, ranks=job.ranks or np.nan)
        launched = job.process_started or job.started
        # Of a job that got to no step, all is start-up.
        started = job.started if len(rows) else job.ended or job.started
        if ended and launched:
            yield share(-2, None, "unrecorded" if job is jobs[0] else "between_jobs", launched - ended)
        if launched and started:
            yield share(-1, None, "startup", started - launched)
        ended = started and started + history.wall_s[rows].sum()
        if ended and job.ended and len(rows):
            # A job that is killed takes its last rows with it, and may have ended steps since its last heartbeat.
            unsaved_steps = (job.last_step or 0) - history.step[rows[-1]] if job is not jobs[-1] else 0
            unsaved_s = max(unsaved_steps * best[rows[-1]], 0)
            ended += unsaved_s
            yield share(past_steps, job.last_step, "redone", unsaved_s)
            yield share(past_steps + 1, job.last_step, "after_last_step", job.ended - ended)
        ended = max(ended or 0, job.ended or 0)


def _jobs(source: Source) -> list[Job]:
    """The newest may not have closed. Its heartbeats then say how long it lived."""
    jobs, status = list(source.jobs), status_of(source)
    last_beat = max((state.beat.time for state in status.ranks), default=None) if status else None
    if status and not jobs:  # In format 1, all but the steps is unrecorded, up to the last heartbeat.
        return [Job(0, ranks=status.run.ranks, started=last_beat)]
    if status and status.status != "running" and jobs[-1].ended is None:
        jobs[-1] = msgspec.structs.replace(jobs[-1], ended=last_beat)
    return jobs


def _format_1_start(source: Source, history: History) -> float | None:
    """The run's start, moved on by the steps of the jobs that format 1 recorded."""
    with suppress(KeyError, TypeError, ValueError):
        if source.run and history.job[0] < 0:
            started = datetime.fromisoformat(source.run.info["started"]).timestamp()
            return started + history.wall_s[history.job < 0].sum()
    return None


def _notes(source: Source) -> list[str]:
    notes = []
    if source.run and source.segments[0].job is None:
        status = status_of(source)
        rest = "one part, `unrecorded`" if status and status.ranks else "missing, and goodput is at most this"
        notes.append(
            f"An older moescope timed only the steps, so start-up, checkpoints, evaluation and restarts are {rest}."
        )
    elif any(job.started is None for job in source.jobs) and source.log:
        notes.append("The log does not say when its jobs began, so the time before and between them is missing.")
    if source.device == "CPU":
        notes.append("It ran on a CPU, so gpu_hours are the hours of its processes.")
    return notes
