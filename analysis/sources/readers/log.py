"""Convert a trainer's log to a run's `metrics` table and its list of jobs. Its text is not kept."""

import re
import shutil
import time
from contextlib import suppress
from pathlib import Path

import duckdb
import msgspec
import numpy as np

from moescope.analysis.sources import cache
from moescope.analysis.sources.database import connect, literal, parquet, scalar
from moescope.analysis.sources.readers import log_lines
from moescope.analysis.sources.readers.log_jobs import Event, Failure, PrintedJob, printed_jobs
from moescope.analysis.sources.readers.log_steps import FOLLOWING, write_metrics
from moescope.analysis.sources.readers.trainer_state import is_trainer_state, read_state
from moescope.analysis.sources.run_file import Job, Segment
from moescope.planning.errors import InputError

MEMORY = "450MB"  # DuckDB's, which keeps a log of any size within 1 GB.
QUIET_S = 1800  # Enough for a compilation, a checkpoint or an evaluation.
TIME_ZONES_S = 15 * 3600  # A log's clock has no zone.

# Other lines take their place from the last of these, since only the trainer's own stamps are surely on one clock.
_EVENTS = """
    SELECT kind, coalesce(place, '-inf') AS place, time, rank::INTEGER AS rank, detail, position FROM (
        SELECT *, last_value(CASE WHEN kind IN ('step', 'launch', 'training', 'finished', 'stopped', 'checkpoint_s')
                                  THEN {place} END IGNORE NULLS) OVER (ROWS UNBOUNDED PRECEDING) AS place
        FROM lines)
    WHERE kind <> 'step'"""
# An earlier step that is no late copy: the only sign of a restart in a log that was cut down to its steps.
_RESTARTS = """
    SELECT 'restart' AS kind, place - 1e-4 AS place FROM (
        SELECT *, lag(step) OVER () AS step_before, lag(newest) OVER () AS newest_before
        FROM (SELECT step, place, max(place) OVER (ROWS UNBOUNDED PRECEDING) AS newest FROM step_lines))
    WHERE step < step_before AND place > newest_before"""
_DISTINCT_EVENTS = f"""
    SELECT kind, min(place), min(time), rank, detail, lines_before, after_step FROM events
    WHERE kind NOT IN {FOLLOWING} GROUP BY ALL ORDER BY min(place), min(position)"""
_OPTIONAL = ("val_loss", "mfu_pct", "memory_gb", "memory_pct")


class Log(msgspec.Struct, frozen=True):
    """What a log says beside its steps. Its times are on the job's clock, read as if that were UTC."""

    jobs: tuple[Job, ...]
    segments: tuple[Segment, ...]
    failures: tuple[Failure | None, ...]  # For each job.
    device: str | None
    columns: tuple[str, ...]  # Of `metrics`. There are none if the log has no step.
    averages_loss: bool  # Over the steps since the line before. TorchTitan prints one step's.
    quiet_s: float  # How long its job may print nothing and be well.
    grows: bool  # A checkpoint's trainer_state.json never does, so its age says nothing of the job.
    folder: str = ""  # Of its table, in the cache.
    modified: float = 0

    @property
    def status(self) -> str | None:
        """None if an old log breaks off without a word. Its job may have hung, been killed, or gone on elsewhere."""
        last = self.jobs[-1]
        is_old = time.time() - min(last.ended or self.modified, self.modified) > TIME_ZONES_S + self.quiet_s
        if last.status or is_old or not self.grows:
            return last.status
        return "running" if time.time() - self.modified < self.quiet_s else "stalled"

    def table(self, name: str) -> str | None:
        """The query that yields `metrics` or `superseded_metrics`."""
        if not self.columns or name not in ("metrics", "superseded_metrics"):
            return None
        kept = [f"job = {segment.job} AND step <= {segment.last_step or 'step'}" for segment in self.segments]
        rows = f"SELECT {', '.join(self.columns)} FROM {parquet([Path(self.folder, 'metrics.parquet')])}"
        return f"{rows} WHERE {'' if name == 'metrics' else 'NOT '}({' OR '.join(kept)})"


def read_log(files: list[Path]) -> Log:
    """A log grows, so its earlier conversions are removed once nobody can be reading them."""
    versions = cache.use(cache.combine(file.absolute() for file in files))
    modified = max(file.stat().st_mtime for file in files)
    folder = cache.entry(versions / cache.combine(map(cache.identity, files)), lambda draft: _convert(files, draft))
    for version in versions.iterdir():
        with suppress(OSError):
            if version != folder and time.time() - version.stat().st_mtime > cache.IN_USE_S:
                shutil.rmtree(version)
    log = msgspec.json.decode((folder / "log.json").read_bytes(), type=Log)
    return msgspec.structs.replace(log, folder=str(folder), modified=modified)


def _convert(files: list[Path], folder: Path) -> None:
    folder.mkdir()
    with connect() as db:
        db.execute(f"SET memory_limit = '{MEMORY}'; {log_lines.TABLE}")
        if is_state := is_trainer_state(files[0]):
            read_state(db, files)
        else:
            log_lines.read_lines(db, files)
        has_clock = scalar(db, "SELECT 2 * count(time) > count(*) FROM lines WHERE kind = 'step'")
        place = "time" if has_clock else "position::DOUBLE"
        steps = f"kind = 'step' AND step BETWEEN 0 AND 2e9 AND {place} IS NOT NULL"
        db.execute(f"CREATE VIEW step_lines AS SELECT *, {place} AS place FROM lines WHERE {steps}")
        if not has_clock:  # Output that passes through two pipes comes twice, and not always side by side.
            first_copies = "SELECT min(position) FROM step_lines GROUP BY step, printed_ms, printed_s, loss, rate"
            db.execute(f"DELETE FROM lines WHERE kind = 'step' AND position NOT IN ({first_copies})")
        _register_events(db, place)
        jobs = printed_jobs(Event(*row) for row in db.sql(_DISTINCT_EVENTS).fetchall())
        job = f"1 + len(list_filter({literal([job.order for job in jobs[1:]])}::DOUBLE[], lambda begun: begun < place))"
        if len(files) > 1:
            _require_one_run(db, files, job)
        write_metrics(db, jobs, job, folder / "metrics.parquet")
        log = _describe(db, jobs, folder / "metrics.parquet", grows=not is_state)
    (folder / "log.json").write_bytes(msgspec.json.encode(log))


def _register_events(db: duckdb.DuckDBPyConnection, place: str) -> None:
    """The lines that are no steps, each with the steps before it. Ranks' output may arrive out of order."""
    events = db.sql(f"{_EVENTS.format(place=place)} UNION ALL BY NAME {_RESTARTS}").to_arrow_table()
    places, steps = db.sql("SELECT place, step::INTEGER FROM step_lines").fetchnumpy().values()
    order = np.argsort(places, kind="stable")
    lines_before = np.searchsorted(places[order], events["place"].to_numpy(), side="right")
    events = events.append_column("lines_before", [lines_before])
    events = events.append_column("after_step", [np.append(0, steps[order])[lines_before]])
    db.register("events", events)


def _require_one_run(db: duckdb.DuckDBPyConnection, files: list[Path], job: str) -> None:
    """Files may be the ranks of a job, which agree on the loss, or its restarts, which begin at a later step."""
    disagreeing = f"FROM step_lines WHERE loss > 0 GROUP BY {job}, step HAVING min(loss) < max(loss)"
    starts = f"SELECT min(step) AS step, min({job}) AS job FROM step_lines GROUP BY position >> {log_lines.FILE_SHIFT}"
    from_the_start = f"SELECT count(DISTINCT job) FROM ({starts}) WHERE step = (SELECT min(step) FROM step_lines)"
    if scalar(db, f"SELECT count(*) FROM (SELECT 1 {disagreeing})") or scalar(db, from_the_start) > 1:
        raise InputError(
            f"{files[0].parent}: this folder holds the logs of several runs. Name one of them, such as {files[-1]}. "
            "If they are the jobs of one run, join them in order with `cat`."
        )


def _describe(db: duckdb.DuckDBPyConnection, printed: list[PrintedJob], file: Path, grows: bool) -> Log:
    rows = db.sql(f"FROM {parquet([file])}")
    spans = rows.aggregate("job, min(step - steps + 1), max(step), max(time), arg_max(wall_s, step)", "job").fetchall()
    by_job = {number: span for number, *span in spans}

    jobs, failures = [], []
    for number, job in enumerate(printed, 1):
        first_step, last_step, last_time, _ = by_job.get(number, [None] * 4)
        failure, ranks = job.failure(last_step), job.sizes.get("ranks")
        status = "finished" if last_step and last_step == job.sizes.get("train_iters") else job.status
        times = [last_time, job.ended]
        if failure:
            status = "killed" if failure.kind == "killed" else "failed"
            times += [error.time for error in job.errors]
            if last_time and (waited := re.search(r"ran for (\d+) milliseconds", failure.line)):
                times.append(last_time + int(waited[1]) / 1e3)
        ended = max(filter(None, times), default=None)
        jobs.append(Job(number, first_step, last_step, ranks, job.launched, job.started, ended, status))
        failures.append(failure)
    held = [name for name in rows.columns if name not in _OPTIONAL or rows.count(name).fetchall()[0][0]]
    interval_s = by_job[max(by_job)][-1] if by_job else 0  # Between its last two lines.
    return Log(
        jobs=tuple(jobs),
        segments=_segments(jobs, printed),
        failures=tuple(failures),
        device=printed[-1].device,
        columns=tuple(held) if by_job else (),
        averages_loss="memory_pct" not in held,
        quiet_s=QUIET_S + 5 * (interval_s or 0),
        grows=grows,
    )


def _segments(jobs: list[Job], printed: list[PrintedJob]) -> tuple[Segment, ...]:
    """A job keeps its steps up to where a later one began again."""
    segments: list[Segment] = []
    for job in reversed(jobs):
        last_step = segments[0].first_step - 1 if segments else None
        if job.first_step is not None and (last_step is None or job.first_step <= last_step):
            segments.insert(0, Segment(job.first_step, printed[job.job - 1].mesh, last_step, job=job.job))
    return tuple(segments) or (Segment(1, printed[-1].mesh, job=len(jobs)),)
