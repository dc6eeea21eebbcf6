"""Which rank ended a job. Once one fails or dies the others follow, and their errors and deaths say nothing."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from moescope.analysis.live.heartbeats import RankState
from moescope.instrumentation import liveness
from moescope.instrumentation.liveness import Failure

_SIGNALS = {"Aborted": "SIGABRT", "Segmentation fault": "SIGSEGV", "Bus error": "SIGBUS"}
TOGETHER_S = 1


@dataclass(frozen=True, slots=True)
class Death:
    """A rank whose process ended with no error of its own."""

    state: RankState
    how: str | None  # Continues "rank 3 ...", where a launcher or a signal's handler could tell.

    @property
    def aborted(self) -> bool:
        return "SIGABRT" in (self.how or "")

    @property
    def from_outside(self) -> bool:
        return self.how is None or "SIGKILL" in self.how or "SIGTERM" in self.how


@dataclass(frozen=True, slots=True)
class Ending:
    failures: tuple[tuple[RankState, Failure], ...] = ()  # The ranks with an error of their own, the earliest first.
    deaths: tuple[Death, ...] = ()  # If there are no failures, the ranks that died before the rest.
    timed_out: bool = False  # Without either, whether it was the wait for a collective that ended the job.
    all_killed: bool = False  # Or that all ranks were killed together.


class _FirstExit(msgspec.Struct):
    rank: int
    how: str


def find_ending(run: Path, ranks: Sequence[RankState]) -> Ending:
    failures = [(state, failure) for state in ranks if (failure := failure_of(state))]
    failures.sort(key=lambda pair: pair[1].time)
    if original := [(state, failure) for state, failure in failures if failure.kind not in ("echo", "timeout")]:
        return Ending(failures=tuple(original))
    # A rank that is killed a moment after its peer may have had the time to notice that.
    unclosed = [Death(state, _last_signal(run, state.rank)) for state in ranks if state.life in ("dead", "silent")]
    has_waited = any(failure.kind == "timeout" for _, failure in failures)
    are_all_killed = len(unclosed) == len(ranks) > 1 and unclosed[0].from_outside and died_together(unclosed)
    if are_all_killed and not (has_waited or _first_exit(run)):
        return Ending(all_killed=True)
    # A rank that outlived the first broken connection did not break it.
    first_echo = failures[0][1].time if failures else math.inf
    deaths = _first_deaths(run, ranks, first_echo)
    # NCCL's watchdog aborts the ranks that have waited too long, which are the healthy ones.
    gave_up = [death for death in deaths if death.aborted and _was_waiting(death.state)]
    # At its timeout gloo closes its connections, and the peers may tell of that before the rank itself can.
    closed_in_a_wait = not deaths and any(state.beat.still_s and is_in_collective(state) for state, _ in failures)
    if gave_up or closed_in_a_wait or has_waited:
        return Ending(
            deaths=tuple(d for d in deaths if d not in gave_up and d.state.last_seen_as == "dead" and not d.aborted),
            timed_out=True,
        )
    return Ending(deaths=tuple(deaths))


def died_together(deaths: Sequence[Death]) -> bool:
    """By the same means, and as far as their heartbeats show, within a second."""
    last_alive = max(max(death.state.lived_until, death.state.beat.time) for death in deaths)
    first_gone = min(death.state.dead_by for death in deaths)
    return len({death.how for death in deaths}) == 1 and last_alive - first_gone <= TOGETHER_S


def failure_of(state: RankState) -> Failure | None:
    """Not one that the loop caught and got over."""
    return state.beat.failure if state.beat.ended in (None, "failed") else None


def is_in_collective(state: RankState) -> bool:
    operations = state.beat.collectives.operations if state.beat.collectives else []
    return any(operation.pending for operation in operations)


def _was_waiting(state: RankState) -> bool:
    return state.beat.still_s >= state.beat.stall_after_s and is_in_collective(state)


def _first_deaths(run: Path, ranks: Sequence[RankState], before: float) -> list[Death]:
    lives = {state.life for state in ranks}
    gone = ("dead",) if lives & {"alive", "stopped"} else ("dead", "silent")
    vanished = [state for state in ranks if state.life in gone and state.process in (None, "dead")]
    vanished = [state for state in vanished if not failure_of(state) and state.lived_until < before]
    if first := _first_exit(run):
        return [Death(state, first.how) for state in ranks if state.rank == first.rank]
    deaths = [Death(state, _last_signal(run, state.rank)) for state in vanished]
    if "alive" in lives or len(ranks) == 1:
        return deaths
    # A launcher sends SIGTERM to the ranks that outlive the first. A scheduler sends it to all.
    not_terminated = [death for death in deaths if "SIGTERM" not in (death.how or "")]
    seen = [death for death in deaths if death.state.last_seen_as == "dead"]
    if first_ones := [death for death in not_terminated if death in seen or death.aborted]:
        return first_ones
    outlived = len(deaths) - len(not_terminated) + sum(bool(failure_of(state)) for state in ranks)
    return next((few for few in (not_terminated, seen) if 0 < len(few) <= min(outlived, len(ranks) / 2)), [])


def _first_exit(run: Path) -> _FirstExit | None:
    try:
        return msgspec.json.decode((run / liveness.FOLDER / liveness.FIRST_EXIT_FILE).read_bytes(), type=_FirstExit)
    except (OSError, msgspec.DecodeError):
        return None


def _last_signal(run: Path, rank: int) -> str | None:
    try:
        with liveness.rank_file(run, rank, ".signal.txt").open(errors="replace") as file:
            first_line = file.readline(200)
    except OSError:
        return None
    if fatal := re.match(r"Fatal Python error: (.+)", first_line):
        return f"was killed by {_SIGNALS.get(fatal[1], 'a fatal signal')}"
    return "was killed by SIGTERM" if first_line else None
