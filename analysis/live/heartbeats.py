"""Each rank of a run's newest job as it is now: its last heartbeat, and what else is known of it."""

import math
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec

from moescope.instrumentation import liveness
from moescope.instrumentation.liveness import Beat, Position, ProcessState, Sighting
from moescope.planning.errors import InputError

# A rank is silent after this long without a beat, or after SILENT_BEATS of its intervals if that is longer.
SILENT_S, SILENT_BEATS = 15, 4
# Saving may hold the GIL or the file system, and with it the heartbeat, for this many times as long.
EXCUSED_SILENCE = 4
STOPPED_S = 5  # Debuggers and samplers stop a process for a moment.
CLOCK_SKEW_S = 5
MAX_BEAT_BYTES = 16 << 20

# `silent` is frozen, killed or cut off, where nobody can see the process. `ended` closed its recorder.
Life = Literal["alive", "silent", "stopped", "dead", "ended"]

_DECODER = msgspec.json.Decoder(Beat)


@dataclass(frozen=True, slots=True)
class RankState:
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


def read_beats(run: Path) -> list[Beat]:
    """By rank. A rank on a node that does not share this disk has none."""
    try:
        names = sorted(os.listdir(run / liveness.FOLDER))
    except (FileNotFoundError, NotADirectoryError):
        return []
    folder = os.path.join(run, liveness.FOLDER)
    files = (name for name in names if name.startswith("rank") and name[4:].removesuffix(".json").isdigit())
    return [beat for name in files if (beat := _read_beat(os.path.join(folder, name)))]


def _read_beat(file: str) -> Beat | None:
    """A beat is written in place, so a read that falls into a write is repeated."""
    problem = "it changes while it is read"
    for pause_s in (0.02, 0.1, 0.5, 1, 2, 4, 0):  # On a loaded node a writer can be held up between two pages.
        try:
            with open(file, "rb") as stream:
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
    beating = [beat for beat in beats if not beat.ended]
    if not beating:
        return now
    newest = max(beating, key=lambda beat: beat.time)
    if abs(now - newest.time) < CLOCK_SKEW_S + newest.interval_s or liveness.process_state(newest.process) == "dead":
        return now
    file = liveness.rank_file(run, newest.rank, ".json")
    try:
        written_s_ago = now - file.stat().st_mtime
    except OSError:
        return now
    if newest.time < now and written_s_ago > CLOCK_SKEW_S + newest.interval_s:
        return now
    # The beat looks old in a fresh file, or comes from the future. Only a living job writes another.
    time.sleep(2 * min(newest.interval_s, 10))
    again = _read_beat(str(file))
    if again and again.count != newest.count:
        return newest.time
    return max(now, newest.time + EXCUSED_SILENCE * silence_limit_s(newest) + 1)


def silence_limit_s(beat: Beat) -> float:
    return max(SILENT_S, SILENT_BEATS * beat.interval_s)


def rank_states(run: Path, beats: Sequence[Beat], now: float) -> list[RankState]:
    sightings: dict[int, tuple[float, Sighting]] = {}
    witnesses = [(beat.failure.time if beat.failure else beat.time, beat) for beat in beats if beat.sightings]
    for seen_at, beat in sorted(witnesses, key=lambda witness: witness[0]):
        sightings |= {sighting.rank: (seen_at, sighting) for sighting in beat.sightings}
    return [_rank_state(run, beat, now, *sightings.get(beat.rank, (0, None))) for beat in beats]


def _rank_state(run: Path, beat: Beat, now: float, seen_at: float, sighting: Sighting | None) -> RankState:
    process = None if beat.ended else liveness.process_state(beat.process)
    if process == "dead":  # It may have ended in good order since its beat was read.
        beat = _read_beat(str(liveness.rank_file(run, beat.rank, ".json"))) or beat
    if sighting and seen_at <= beat.time:
        sighting = None
    seen_as = sighting.process if sighting else None
    if process is None and not beat.ended and (seen_as == "dead" or now - seen_at < silence_limit_s(beat)):
        process = seen_as
    silent_s = max(now - beat.time, 0)
    position, exact = beat.position, True
    if not beat.ended and (process in ("dead", "stopped") or silent_s > 2 * beat.interval_s or seen_as == "dead"):
        last = _mapped_position(run, beat.rank) or (sighting and sighting.position)
        position, exact = (last, True) if last else (position, beat.still_s > 0)
    life = _life(beat, position, process, silent_s)
    lived_until = seen_at if seen_as in ("alive", "stopped") else beat.time
    dead_by = min(seen_at if seen_as == "dead" else math.inf, lived_until + beat.interval_s)
    return RankState(beat.rank, life, beat, position, exact, silent_s, process, seen_as, lived_until, dead_by)


def _life(beat: Beat, position: Position, process: ProcessState | None, silent_s: float) -> Life:
    if beat.ended:
        return "ended"
    if process == "dead":
        return "dead"
    if process == "stopped" and silent_s > STOPPED_S + beat.interval_s:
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
    try:
        with liveness.rank_file(run, rank, ".position").open("rb") as file:
            return liveness.decode_position(file.read(liveness.POSITION_BYTES))
    except OSError:
        return None
