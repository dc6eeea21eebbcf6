"""Each rank of a run's newest job as it is now: its last heartbeat, and what else is known of it."""

import math
import os
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec

from moescope.instrumentation import liveness
from moescope.instrumentation.liveness import Beat, Failure, Position, ProcessState, Sighting
from moescope.planning.errors import InputError

# A rank is silent after this long without a beat, or after SILENT_BEATS of its intervals if that is longer.
SILENT_S, SILENT_BEATS = 15, 4
# Saving may hold the GIL or the file system, and with it the heartbeat, for this many times as long.
EXCUSED_SILENCE = 4
LATE_S = 5  # A beat this late means nothing: clocks differ, and debuggers and samplers stop a process for a moment.
MAX_BEAT_BYTES = 16 << 20

# `silent` is frozen, killed or cut off, where nobody can see the process. `ended` closed its recorder.
Life = Literal["alive", "silent", "stopped", "dead", "ended"]

_DECODER = msgspec.json.Decoder(Beat)
_SIGNALS = {"Aborted": "SIGABRT", "Segmentation fault": "SIGSEGV", "Bus error": "SIGBUS"}


@dataclass(frozen=True, slots=True)
class RankState:
    run: Path
    rank: int
    life: Life
    beat: Beat
    position: Position
    exact: bool  # Whether `position` is where it stopped, and not just where its last beat found it.
    silent_s: float  # Since its last beat.
    process: ProcessState | None  # As this machine or a neighbour sees it.
    last_seen_as: ProcessState | None  # By a neighbour, after its own last beat.
    lived_until: float  # The last time at which its process is known to have existed.
    dead_by: float  # If it has died, when a neighbour saw that, or else when its next beat was due.
    death: str  # Continues "rank 3 ...", where a launcher or a signal's handler could tell.

    @property
    def failure(self) -> Failure | None:
        """Not one that the loop caught and got over."""
        return self.beat.failure if self.beat.ended in (None, "failed") else None

    @property
    def failed_in_a_wait(self) -> bool:
        return self.beat.failure is not None and self.beat.failure.kind in ("echo", "timeout")

    @property
    def is_in_collective(self) -> bool:
        return self.beat.collectives is not None and any(op.pending for op in self.beat.collectives.operations)

    @property
    def is_stalled(self) -> bool:
        return self.beat.still_s >= self.beat.stall_after_s

    @property
    def is_stopped(self) -> bool:
        return "stopped" in (self.process, self.last_seen_as)

    @property
    def is_gone(self) -> bool:
        return self.life in ("dead", "silent")

    @property
    def aborted(self) -> bool:
        return "SIGABRT" in self.death

    @property
    def was_killed(self) -> bool:
        """From outside, if it is gone. SIGKILL leaves no trace."""
        return not self.death or "SIGKILL" in self.death or "SIGTERM" in self.death


def read_beats(run: Path) -> list[Beat]:
    """By rank. A rank on a node that does not share this disk has none."""
    folder = run / liveness.FOLDER
    try:
        files = [folder / name for name in sorted(os.listdir(folder)) if re.fullmatch(r"rank\d+\.json", name)]
    except (FileNotFoundError, NotADirectoryError):
        return []
    return [beat for file in files if (beat := _read_beat(file))]


def _read_beat(file: Path) -> Beat | None:
    """A beat is written in place, so a read that falls into a write is repeated."""
    problem = "it changes while it is read"
    for pause_s in (0.02, 0.1, 0.5, 1, 2, 4, 0):  # On a loaded node a writer can be held up between two pages.
        try:
            with file.open("rb") as stream:
                stat = os.fstat(stream.fileno())
                data = stream.read(min(stat.st_size, MAX_BEAT_BYTES))
            if not data:  # The rank is starting, or the disk was full when it did.
                return None
            beat = _DECODER.decode(data)
            if beat.format != liveness.FORMAT:
                raise InputError(f"{file} has format {beat.format}, and this moescope reads 1. Upgrade it.")
            if beat.count == beat.count_again:
                return beat
        except FileNotFoundError:  # A resume has just set it aside.
            return None
        except msgspec.DecodeError as error:
            problem = str(error)
        if pause_s > 0.1 and abs(time.time() - stat.st_mtime) > SILENT_S:  # Nobody is writing it.
            break
        time.sleep(pause_s)
    raise InputError(f"{file}: this heartbeat is damaged ({problem}). Copy it again, or remove it.")


def job_time(run: Path, beats: Sequence[Beat]) -> float:
    """The time on the job's clock, which is this machine's unless the files show that the two are far apart."""
    now = time.time()
    newest = max((beat for beat in beats if not beat.ended), key=lambda beat: beat.time, default=None)
    if not newest or abs(now - newest.time) < LATE_S + newest.interval_s:
        return now
    file = liveness.rank_file(run, newest.rank, ".json")
    try:
        is_old = now - file.stat().st_mtime > LATE_S + newest.interval_s
    except OSError:
        return now
    if (is_old and newest.time < now) or liveness.process_state(newest.process) == "dead":
        return now
    # The beat looks old in a fresh file, or comes from the future. Only a living job writes another.
    time.sleep(2 * min(newest.interval_s, 10))
    again = _read_beat(file)
    if again and again.count != newest.count:
        return newest.time
    return max(now, newest.time + EXCUSED_SILENCE * silence_limit_s(newest) + 1)


def silence_limit_s(beat: Beat) -> float:
    return max(SILENT_S, SILENT_BEATS * beat.interval_s)


def fullest_memory(beats: Sequence[Beat]) -> tuple[float | None, float | None]:
    """The shares in use of the fullest GPU and of the fullest host."""
    device = max((beat.device_memory for beat in beats if beat.device_memory), default=None)
    return device, max((beat.host_memory for beat in beats if beat.host_memory), default=None)


def rank_states(run: Path, beats: Sequence[Beat], now: float) -> list[RankState]:
    sightings: dict[int, tuple[float, Sighting]] = {}
    witnesses = [(beat.failure.time if beat.failure else beat.time, beat) for beat in beats if beat.sightings]
    for seen_at, beat in sorted(witnesses, key=lambda witness: witness[0]):
        sightings |= {sighting.rank: (seen_at, sighting) for sighting in beat.sightings}
    return [_rank_state(run, beat, now, *sightings.get(beat.rank, (0, None))) for beat in beats]


def _rank_state(run: Path, beat: Beat, now: float, seen_at: float, sighting: Sighting | None) -> RankState:
    rank = beat.rank
    process = None if beat.ended else liveness.process_state(beat.process)
    if process == "dead":  # It may have ended in good order since its beat was read.
        beat = _read_beat(liveness.rank_file(run, rank, ".json")) or beat
    if seen_at <= beat.time:
        sighting = None
    seen_as = sighting.process if sighting else None
    if process is None and not beat.ended and (seen_as == "dead" or now - seen_at < silence_limit_s(beat)):
        process = seen_as
    silent_s = max(now - beat.time, 0)
    position, exact = beat.position, True
    if not beat.ended and (process in ("dead", "stopped") or silent_s > 2 * beat.interval_s or seen_as == "dead"):
        last = _mapped_position(run, rank) or (sighting and sighting.position)
        position, exact = (last, True) if last else (position, beat.still_s > 0)
    life = _life(beat, position, process, silent_s)
    lived_until = seen_at if seen_as in ("alive", "stopped") else beat.time
    dead_by = min(seen_at if seen_as == "dead" else math.inf, lived_until + beat.interval_s)
    death = _last_signal(run, rank) if life in ("dead", "silent") else ""
    return RankState(run, rank, life, beat, position, exact, silent_s, process, seen_as, lived_until, dead_by, death)


def _life(beat: Beat, position: Position, process: ProcessState | None, silent_s: float) -> Life:
    if beat.ended:
        return "ended"
    if process == "dead":
        return "dead"
    if process == "stopped" and silent_s > LATE_S + beat.interval_s:
        return "stopped"
    limit_s = silence_limit_s(beat)
    in_long_stage = position.state == "in" and liveness.is_long_stage(position.stage or "")
    same_place = position.in_step == beat.position.in_step and position.step == beat.position.step
    if process == "alive" and in_long_stage:
        limit_s = liveness.LONG_ACTIVITY_S
    elif in_long_stage or not position.in_step or (beat.excuse and same_place):
        limit_s = max(EXCUSED_SILENCE * limit_s, beat.excused_s if process == "alive" else 0)
    if process == "alive":  # A call that holds the GIL may be as long as any other.
        limit_s = max(limit_s, beat.stall_after_s)
    return "silent" if silent_s > limit_s else "alive"


def _mapped_position(run: Path, rank: int) -> Position | None:
    return liveness.decode_position(_head(liveness.rank_file(run, rank, ".position")))


def _last_signal(run: Path, rank: int) -> str:
    stacks = _head(liveness.rank_file(run, rank, ".signal.txt")).decode(errors="replace")
    if fatal := re.match(r"Fatal Python error: (.+)", stacks):
        return f"was killed by {_SIGNALS.get(fatal[1], 'a fatal signal')}"
    return "was killed by SIGTERM" if stacks else ""


def _head(file: Path) -> bytes:
    """Enough for a position or a signal's name. Empty if there is no such file."""
    try:
        with file.open("rb") as stream:
            return stream.read(liveness.POSITION_BYTES)
    except OSError:
        return b""
