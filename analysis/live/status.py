"""Work out whether a run is running, stalled, killed or finished from its heartbeats, since run.json may be stale."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal, cast

from moescope.analysis.live.culprits import Culprit, find_culprits
from moescope.analysis.live.endings import Ending, find_ending
from moescope.analysis.live.heartbeats import RankState, job_time, rank_states, read_beats
from moescope.analysis.live.wait_graph import WaitGraph, graph_of_heartbeats, waiting_unheard
from moescope.analysis.report import counted
from moescope.analysis.sources.run_file import Run, load_run
from moescope.instrumentation import liveness, schema
from moescope.instrumentation.liveness import Beat

if TYPE_CHECKING:
    from moescope.analysis.sources.source import Source

Status = Literal["running", "stalled", "killed", "stopped", "failed", "finished"]
UNHEALTHY = ("stalled", "killed", "failed")

STARTING_S = 120  # From claiming the folder to the first heartbeat.
# A run without heartbeats shows that it lives only by its parts, which its writer saves at least every two minutes.
QUIET_PARTS_S = 600


@dataclass(frozen=True, slots=True)
class RunStatus:
    status: Status
    reason: str  # A sentence.
    run: Run
    ranks: Sequence[RankState] = ()  # Empty for a run without heartbeats.
    graph: WaitGraph = field(default_factory=WaitGraph)  # Who waits for whom, if the job stands still or ended badly.
    culprits: Sequence[Culprit] = ()  # The roots of that waiting.
    ending: Ending = field(default_factory=Ending)  # Which rank failed or died first.

    @property
    def healthy(self) -> bool:
        """Whether nothing has ended or halted the job against its will. It may still be slow."""
        return self.status not in UNHEALTHY

    @property
    def step(self) -> int | None:
        return max((state.position.step for state in self.ranks), default=self.run.last_step)

    @property
    def still_s(self) -> float | None:
        """How long it is since any rank moved."""
        return min((_still_s(state) for state in self.ranks if state.life != "ended"), default=None)


def run_status(folder: Path) -> RunStatus:
    """It reads run.json and the heartbeats, and no table."""
    beats = read_beats(folder)
    return status_at(folder, beats, job_time(folder, beats))


def status_of(source: "Source") -> RunStatus | None:
    """None if the source is no run. Questions that follow closely on each other get the same answer."""
    if source.run is None:
        return None
    asked, status = cast(tuple, source.held.get(RunStatus, (0.0, None)))
    if status is None or time.monotonic() > asked + liveness.TICK_S:
        status = run_status(source.run.folder)
        source.held[RunStatus] = (time.monotonic(), status)
    return status


def unhealthy(source: "Source") -> str | None:
    """A sentence if the source is a run that has failed, been killed or stalled. No verdict may then pass it whole."""
    job = source.log or status_of(source)
    if job is None or job.status not in UNHEALTHY:
        return None
    reason = f" {job.reason}" if isinstance(job, RunStatus) else ""
    return f"{source.path} is not healthy: its status is {job.status}.{reason} `diagnose` says more."


def status_at(folder: Path, beats: Sequence[Beat], now: float) -> RunStatus:
    """`now` is on the job's clock."""
    ranks = rank_states(folder, beats, now)
    run = load_run(folder)  # After the beats, since rank 0 writes its last one after run.json.
    match _closed_as(run, ranks):
        case "finished":
            return RunStatus("finished", "It trained to its end.", run, ranks)
        case "failed":
            return _ended_badly("failed", "It ended in an error.", run, ranks)
        case "running":
            return _unended(run, ranks) if ranks else _without_heartbeats(run)
        case _:  # A loop may close its recorder with any word.
            return RunStatus("stopped", "It was told to stop before its end.", run, ranks)


def _closed_as(run: Run, ranks: Sequence[RankState]) -> str | None:
    """The job's own word. run.json has only rank 0's: another may yet have failed, or be stuck in the last step."""
    ends = {state.beat.ended for state in ranks}
    is_training = any(_is_in_training(state, run) for state in ranks)
    if not ranks or (run.status == "finished" and "failed" not in ends and not is_training):
        return run.status
    if any(state.failure and state.life != "alive" for state in ranks):
        return "failed"
    if run.status in ("failed", "stopped"):
        return run.status
    if None in ends:
        return "running"
    if "failed" in ends:
        return "failed"
    return "finished" if ends == {"finished"} else "stopped"


def _is_in_training(state: RankState, run: Run) -> bool:
    return state.life != "ended" and (state.position.in_step or state.position.step < (run.last_step or 0))


def _unended(run: Run, ranks: Sequence[RankState]) -> RunStatus:
    working = [state for state in ranks if state.life != "ended"]
    if dead := sum(state.life == "dead" for state in working):
        return _ended_badly("killed", f"{dead} of its {counted(len(ranks), 'rank')} died without an error.", run, ranks)
    if all(state.life == "silent" and state.process is None for state in working):
        silent_s = min(state.silent_s for state in working)
        return _ended_badly("killed", f"No rank has sent a heartbeat for {duration(silent_s)}.", run, ranks)
    unheard = waiting_unheard(ranks)
    working = [state for state in working if state.rank not in unheard]
    frozen = [state for state in working if state.life != "alive"]
    if not frozen and not all(state.is_stalled for state in working):
        step = max(state.position.step for state in ranks)
        return RunStatus("running", f"It is at step {step}.", run, ranks)
    graph = graph_of_heartbeats(ranks, run.segments[-1].ranks or 0)
    culprits = find_culprits(graph)
    if not frozen and (excuse := _excuse(working, culprits)):
        return RunStatus("running", excuse, run, ranks, graph)
    still_s = max(state.silent_s for state in frozen) if frozen else min(map(_still_s, working))
    reason = f"{'A rank has not run' if frozen else 'No rank has moved'} for {duration(still_s)}."
    if (ending := find_ending(run.folder, ranks)).failures:  # It caught its error, or hangs in cleaning up after it.
        return RunStatus("stalled", reason, run, ranks, graph, ending=ending)
    return RunStatus("stalled", reason, run, ranks, graph, culprits)


def _ended_badly(status: Status, reason: str, run: Run, ranks: Sequence[RankState]) -> RunStatus:
    ending = find_ending(run.folder, ranks)
    graph = graph_of_heartbeats(ranks, run.segments[-1].ranks or 0)
    if ending.deaths and ending.deaths[0].was_killed:
        status, reason = "killed", f"Rank {ending.deaths[0].rank} was killed."
    elif ending.deaths:  # It aborted, or crashed.
        status, reason = "failed", f"Rank {ending.deaths[0].rank} {ending.deaths[0].death}."
    elif ending.all_killed:
        status, reason = "killed", f"Its {len(ranks)} ranks died within a second of each other."
    if ending.failures or ending.deaths:
        return RunStatus(status, reason, run, ranks, graph, ending=ending)
    # The job may have hung first, and only then been ended by a timeout or by hand.
    culprits = find_culprits(graph)
    halted = waiting_unheard(ranks) | graph.frozen
    working = [state for state in ranks if state.life != "ended" and state.rank not in halted]
    had_stalled = working and all(state.is_stalled for state in working) and not _excuse(working, culprits)
    return RunStatus(status, reason, run, ranks, graph, culprits if ending.timed_out or had_stalled else (), ending)


def _still_s(state: RankState) -> float:
    return state.beat.still_s + (state.silent_s if state.life != "alive" else 0)


def _excuse(ranks: Sequence[RankState], culprits: Sequence[Culprit]) -> str | None:
    """Why the job may stand still, if a rank that it waits for is at work on something long. A deadlock has none."""
    if any(culprit.reason in ("frozen", "mismatch", "sizes", "order", "undecided", "device") for culprit in culprits):
        return None
    named = {culprit.rank for culprit in culprits}
    for state in (state for state in ranks if state.rank in named or None in named or not named):
        if state.beat.excuse and state.beat.still_s < state.beat.excused_s:
            return f"It has waited {duration(state.beat.still_s)} for rank {state.rank} ({state.beat.excuse})."
    return None


def _without_heartbeats(run: Run) -> RunStatus:
    """An older moescope wrote it, or `live/` was removed. The lock and the age of the parts have to tell."""
    quiet_s = max(time.time() - last_written(run), 0)
    quiet = f"It has no heartbeats, and has written nothing for {duration(quiet_s)}."
    lock, live = _lock_state(run.folder), run.folder / liveness.FOLDER
    if lock == "held":
        return RunStatus("running" if quiet_s < QUIET_PARTS_S else "stalled", f"Its job holds the lock. {quiet}", run)
    is_starting = live.is_dir() and quiet_s < STARTING_S and not any(live.iterdir())
    # Locks on a network file system may not reach other machines.
    if is_starting or (lock == "free" and quiet_s < QUIET_PARTS_S and not liveness.on_local_disk(run.folder)):
        return RunStatus("running", quiet, run)
    return RunStatus("killed", f"No process holds its lock. {quiet}", run)


def last_written(run: Run) -> float:
    """Putting a part in place changes its folder."""
    paths = [run.folder / name for name in (schema.RUN_FILE, schema.CHECKPOINTS, *schema.TABLES)]
    return max(path.stat().st_mtime for path in paths if path.exists())


def _lock_state(folder: Path) -> Literal["held", "free", "none"]:
    """Trying takes the lock for microseconds, which a job that starts at that moment waits out."""
    try:
        import fcntl

        with open(folder / schema.LOCK_FILE, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return "held"
    except FileNotFoundError:
        return "none"
    except (ImportError, OSError):
        pass
    return "free"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
