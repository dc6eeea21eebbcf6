"""Work out whether a run is running, stalled, killed or finished from its heartbeats, since run.json may be stale."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal
from weakref import WeakKeyDictionary

from moescope.analysis.live.culprits import Culprit, find_culprits
from moescope.analysis.live.endings import Ending, failure_of, find_ending, is_in_collective
from moescope.analysis.live.heartbeats import RankState, job_time, rank_states, read_beats, silence_limit_s
from moescope.analysis.live.wait_graph import Blocked, RankView, WaitGraph
from moescope.analysis.report import counted
from moescope.analysis.sources.run_file import Run, load_run
from moescope.instrumentation import liveness, schema
from moescope.instrumentation.labels import COMM_STAGES
from moescope.instrumentation.liveness import Beat

if TYPE_CHECKING:
    from moescope.analysis.sources.source import Source

Status = Literal["running", "stalled", "killed", "stopped", "failed", "finished"]
STATUSES: tuple[Status, ...] = ("running", "stalled", "killed", "stopped", "failed", "finished")

STARTING_S = 120  # From claiming the folder to the first heartbeat.
# A run without heartbeats shows that it lives only by its parts, which its writer saves at least every two minutes.
QUIET_PARTS_S = 600


@dataclass(frozen=True, slots=True)
class RunStatus:
    status: Status
    reason: str  # A sentence.
    run: Run
    ranks: Sequence[RankState] = ()  # Empty for a run without heartbeats.
    ending: Ending = field(default_factory=Ending)  # Which rank failed or died first.
    graph: WaitGraph | None = None  # Who waits for whom, if the job stands still or ended so.
    culprits: Sequence[Culprit] = ()  # The roots of that waiting.

    @property
    def healthy(self) -> bool:
        """Whether nothing has ended or halted the job against its will. It may still be slow."""
        return self.status in ("running", "stopped", "finished")

    @property
    def still_s(self) -> float | None:
        """How long it is since any rank moved."""
        return min((_still_s(state) for state in self.ranks if state.life != "ended"), default=None)


_RECENT: "WeakKeyDictionary[Source, tuple[float, RunStatus]]" = WeakKeyDictionary()


def run_status(folder: Path) -> RunStatus:
    """It reads run.json and the heartbeats, and no table."""
    beats = read_beats(folder)
    return status_at(folder, beats, job_time(folder, beats))


def status_of(source: "Source") -> RunStatus | None:
    """None if the source is no run. Questions that follow closely on each other get the same answer."""
    if source.run is None:
        return None
    asked, status = _RECENT.get(source, (0.0, None))
    if status is None or time.monotonic() > asked + liveness.TICK_S:
        status = run_status(source.run.folder)
        _RECENT[source] = (time.monotonic(), status)
    return status


def unhealthy(source: "Source") -> str | None:
    """A sentence if the source is a run that has failed, been killed or stalled. No verdict may then pass it whole."""
    if source.log and source.log.status in ("failed", "killed", "stalled"):
        return f"{source.path} is not healthy: its status is {source.log.status}. `diagnose` says more."
    status = status_of(source)
    if status is None or status.healthy:
        return None
    return f"{source.path} is not healthy: its status is {status.status}. {status.reason} `diagnose` says more."


def status_at(folder: Path, beats: Sequence[Beat], now: float) -> RunStatus:
    """`now` is on the job's clock."""
    ranks = rank_states(folder, beats, now)
    run = load_run(folder)  # After the beats, since rank 0 writes its last one after run.json.
    if not ranks:
        return _without_heartbeats(run)
    if run.status == "finished":  # Rank 0 has. Another may yet have failed, or be stuck in the last step.
        ended_well = not any(state.beat.ended == "failed" or _is_in_training(state, run) for state in ranks)
        if ended_well:
            return RunStatus("finished", "It trained to its end.", run, ranks)
    ends = {state.beat.ended for state in ranks}
    if run.status == "failed" or any(failure_of(state) and state.life != "alive" for state in ranks):
        return _ended_badly("failed", "It ended in an error.", run, ranks)
    if run.status == "stopped" or None not in ends:
        if run.status != "stopped" and "failed" in ends:
            return _ended_badly("failed", "It ended in an error.", run, ranks)
        if run.status != "stopped" and ends == {"finished"}:
            return RunStatus("finished", "It trained to its end.", run, ranks)
        return RunStatus("stopped", "It was told to stop before its end.", run, ranks)
    return _unended(run, ranks)


def _is_in_training(state: RankState, run: Run) -> bool:
    return state.life != "ended" and (state.position.in_step or state.position.step < (run.last_step or 0))


def _unended(run: Run, ranks: Sequence[RankState]) -> RunStatus:
    working = [state for state in ranks if state.life != "ended"]
    if dead := [state for state in working if state.life == "dead"]:
        return _ended_badly(
            "killed", f"{len(dead)} of its {counted(len(ranks), 'rank')} died without an error.", run, ranks
        )
    if all(state.life == "silent" and state.process is None for state in working):
        silent_s = min(state.silent_s for state in working)
        return _ended_badly("killed", f"No rank has sent a heartbeat for {duration(silent_s)}.", run, ranks)
    unheard = _waiting_unheard(ranks)
    frozen = [state for state in working if state.life in ("silent", "stopped") and state.rank not in unheard]
    working = [state for state in working if state.rank not in unheard]
    if not frozen and not _all_stand_still(working):
        step = max(state.position.step for state in ranks)
        return RunStatus("running", f"It is at step {step}.", run, ranks)
    graph = wait_graph(run, ranks)
    culprits = find_culprits(graph)
    if not frozen and (excuse := _excuse(working, culprits)):
        return RunStatus("running", excuse, run, ranks, graph=graph)
    still_s = max(state.silent_s for state in frozen) if frozen else min(map(_still_s, working))
    reason = f"{'A rank has not run' if frozen else 'No rank has moved'} for {duration(still_s)}."
    if (ending := find_ending(run.folder, ranks)).failures:  # It caught its error, or hangs in cleaning up after it.
        return RunStatus("stalled", reason, run, ranks, ending, graph)
    return RunStatus("stalled", reason, run, ranks, graph=graph, culprits=culprits)


def _ended_badly(status: Status, reason: str, run: Run, ranks: Sequence[RankState]) -> RunStatus:
    """The job may have hung first, and only then been ended by a timeout or by hand."""
    ending = find_ending(run.folder, ranks)
    graph = wait_graph(run, ranks)
    if ending.deaths and ending.deaths[0].from_outside:
        return RunStatus("killed", f"Rank {ending.deaths[0].state.rank} was killed.", run, ranks, ending, graph)
    if ending.all_killed:
        status, reason = "killed", f"Its {len(ranks)} ranks died within a second of each other."
    if ending.deaths:  # It aborted, or crashed.
        status, reason = "failed", f"Rank {ending.deaths[0].state.rank} {ending.deaths[0].how}."
    if ending.failures or ending.deaths:
        return RunStatus(status, reason, run, ranks, ending, graph)
    heard = [state for state in ranks if graph.views[state.rank].blocked != Blocked.UNRECORDED]
    moving = [state for state in heard if state.life != "ended" and not graph.views[state.rank].frozen]
    if not ending.timed_out and not (moving and _all_stand_still(moving)):
        return RunStatus(status, reason, run, ranks, ending)
    culprits = find_culprits(graph)
    if not ending.timed_out and _excuse(moving, culprits):
        return RunStatus(status, reason, run, ranks, ending)
    return RunStatus(status, reason, run, ranks, ending, graph, culprits)


def _still_s(state: RankState) -> float:
    return state.beat.still_s + (state.silent_s if state.life != "alive" else 0)


def _all_stand_still(ranks: Sequence[RankState]) -> bool:
    return all(state.beat.still_s >= state.beat.stall_after_s for state in ranks)


def _excuse(ranks: Sequence[RankState], culprits: Sequence[Culprit]) -> str | None:
    """Why the job may stand still, if a rank that it waits for is at work on something long. A deadlock has none."""
    if any(culprit.reason in ("frozen", "mismatch", "sizes", "order", "undecided", "device") for culprit in culprits):
        return None
    named = {culprit.rank for culprit in culprits}
    for state in (state for state in ranks if state.rank in named or None in named or not named):
        if state.beat.excuse and state.beat.still_s < state.beat.excused_s:
            return f"It has waited {duration(state.beat.still_s)} for rank {state.rank} ({state.beat.excuse})."
    return None


def _waiting_unheard(ranks: Sequence[RankState]) -> set[int]:
    """DeepEP holds the GIL while it waits, which stops the heartbeat too. So where a rank stands still outside all
    communication, those that fell silent before it were waiting for it.
    """
    outside = [state for state in ranks if state.beat.still_s and _blocked(state) == Blocked.NO]
    outside = [state for state in outside if state.beat.collectives and not is_in_collective(state)]
    if not outside:
        return set()
    heard_until = max(state.beat.time for state in outside)
    unheard = set()
    for state in ranks:
        is_silent = heard_until - state.beat.time > 2 * state.beat.interval_s and state.life != "ended"
        existed = "stopped" not in (state.process, state.last_seen_as) and state.last_seen_as != "dead"
        may_exchange = state.position.stage in COMM_STAGES or (state.beat.on_gpu and not state.exact)
        if is_silent and existed and may_exchange:
            unheard.add(state.rank)
    return unheard


def _blocked(state: RankState) -> Blocked:
    beat, position = state.beat, state.position
    if beat.call or position.state == "waiting" or (beat.failure and beat.failure.kind in ("echo", "timeout")):
        return Blocked.IN_CALL
    return Blocked.IN_COMM_STAGE if position.state == "in" and position.stage in COMM_STAGES else Blocked.NO


def wait_graph(run: Run, ranks: Sequence[RankState]) -> WaitGraph:
    """Who waits for whom, as of each rank's last heartbeat."""
    newest = max(state.beat.time for state in ranks)
    views = dict.fromkeys(range(run.segments[-1].ranks or 0), RankView())
    any_alive, unheard = any(state.life == "alive" for state in ranks), _waiting_unheard(ranks)
    for state in ranks:
        beat, position = state.beat, state.position
        frozen = False
        if state.rank in unheard:
            views[state.rank] = RankView(blocked=Blocked.UNRECORDED)
            continue
        if state.life not in ("alive", "ended"):  # What counts is whether it ceased to run before the rest did.
            silent_first = newest - beat.time > silence_limit_s(beat)
            frozen = silent_first or "stopped" in (state.process, state.last_seen_as)
            frozen |= state.life == "silent" and (any_alive or state.process == "alive")
        views[state.rank] = RankView(
            collectives=None if frozen else beat.collectives,
            frozen=frozen,
            blocked=_blocked(state),
            on_gpu=beat.on_gpu,
            step=position.step,
            trail=tuple(beat.trail),
        )
    return WaitGraph(views)


def _without_heartbeats(run: Run) -> RunStatus:
    """An older moescope wrote it, or `live/` was removed. The lock and the age of the parts have to tell."""
    match run.status:
        case "failed":
            return RunStatus("failed", "It ended in an error.", run)
        case "finished":
            return RunStatus("finished", "It trained to its end.", run)
        case "running":
            pass
        case _:  # A loop may close its recorder with any word.
            return RunStatus("stopped", "It was told to stop before its end.", run)
    folder = run.folder
    # Putting a part in place changes its folder.
    written = [folder / name for name in (schema.RUN_FILE, schema.CHECKPOINTS, *schema.TABLES)]
    quiet_s = max(time.time() - max(path.stat().st_mtime for path in written if path.exists()), 0)
    lock = _lock_state(folder)
    quiet = f"It has no heartbeats, and has written nothing for {duration(quiet_s)}."
    if lock == "held":
        return RunStatus("running" if quiet_s < QUIET_PARTS_S else "stalled", f"Its job holds the lock. {quiet}", run)
    starting = (folder / liveness.FOLDER).is_dir() and quiet_s < STARTING_S and not os.listdir(folder / liveness.FOLDER)
    # Locks on a network file system may not reach other machines.
    if starting or (lock == "free" and quiet_s < QUIET_PARTS_S and not liveness.on_local_disk(folder)):
        return RunStatus("running", quiet, run)
    return RunStatus("killed", f"No process holds its lock. {quiet}", run)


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
