"""Which rank ended a job. Once one fails or dies the others follow, and their errors and deaths say nothing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from moescope.analysis.live.heartbeats import RankState
from moescope.instrumentation import liveness


@dataclass(frozen=True, slots=True)
class Ending:
    failures: Sequence[RankState] = ()  # The ranks with an error of their own, the earliest first.
    deaths: Sequence[RankState] = ()  # If there are no failures, the ranks that died before the rest.
    timed_out: bool = False  # Without either, whether it was the wait for a collective that ended the job.
    all_killed: bool = False  # Or that all ranks were killed together.


class _FirstExit(msgspec.Struct):
    rank: int
    how: str


def find_ending(run: Path, ranks: Sequence[RankState]) -> Ending:
    failed_at = {state.rank: state.failure.time for state in ranks if state.failure}
    if failures := [state for state in ranks if state.failure and not state.failed_in_a_wait]:
        return Ending(failures=sorted(failures, key=lambda state: failed_at[state.rank]))
    first_exit = _first_exit(run, ranks)
    has_waited = any(state.failure and state.failure.kind == "timeout" for state in ranks)
    # A rank that is killed a moment after its peer may have had the time to notice that.
    are_all_killed = len(ranks) > 1 and all(state.is_gone and state.was_killed for state in ranks)
    if are_all_killed and died_together(ranks) and not (has_waited or first_exit):
        return Ending(all_killed=True)
    deaths = first_exit or _first_deaths(ranks, min(failed_at.values(), default=math.inf))
    # NCCL's watchdog aborts the ranks that have waited too long, which are the healthy ones.
    gave_up = any(state.aborted and state.is_stalled and state.is_in_collective for state in deaths)
    # At its timeout gloo closes its connections, and the peers may tell of that before the rank itself can.
    closed_in_a_wait = any(state.failure and state.beat.still_s and state.is_in_collective for state in ranks)
    if gave_up or has_waited or (closed_in_a_wait and not deaths):
        seen_dead = [state for state in deaths if state.last_seen_as == "dead" and not state.aborted]
        return Ending(deaths=seen_dead, timed_out=True)
    return Ending(deaths=deaths)


def died_together(deaths: Sequence[RankState]) -> bool:
    """By the same means, and as far as their heartbeats show, within a second."""
    last_alive = max(state.lived_until for state in deaths)
    first_gone = min(state.dead_by for state in deaths)
    return len({state.death for state in deaths}) == 1 and last_alive - first_gone <= liveness.TICK_S


def _first_deaths(ranks: Sequence[RankState], first_echo: float) -> list[RankState]:
    lives = {state.life for state in ranks}
    gone = ("dead",) if lives & {"alive", "stopped"} else ("dead", "silent")
    deaths = [state for state in ranks if state.life in gone and state.process in (None, "dead")]
    # A rank that outlived the first broken connection did not break it.
    deaths = [state for state in deaths if not state.failure and state.lived_until < first_echo]
    if "alive" in lives or len(ranks) == 1:
        return deaths
    # A launcher sends SIGTERM to the ranks that outlive the first. A scheduler sends it to all.
    not_terminated = [state for state in deaths if "SIGTERM" not in state.death]
    if first_ones := [state for state in not_terminated if state.last_seen_as == "dead" or state.aborted]:
        return first_ones
    seen = [state for state in deaths if state.last_seen_as == "dead"]
    outlived = len(deaths) - len(not_terminated) + sum(bool(state.failure) for state in ranks)
    return next((few for few in (not_terminated, seen) if 0 < len(few) <= min(outlived, len(ranks) / 2)), [])


def _first_exit(run: Path, ranks: Sequence[RankState]) -> list[RankState]:
    """The rank that a launcher saw die first, if one did."""
    try:
        first = msgspec.json.decode((run / liveness.FOLDER / liveness.FIRST_EXIT_FILE).read_bytes(), type=_FirstExit)
    except (OSError, msgspec.DecodeError):
        return []
    return [replace(state, death=first.how) for state in ranks if state.rank == first.rank]
