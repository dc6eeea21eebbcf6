"""The thread that reports its rank's step and stage, and saves the evidence when the rank stalls or fails.

It takes part in no collective and never waits for the device, so it goes on when training cannot. A beat is one write
to a file that stays open, which asks nothing of a shared file system's metadata server.
"""

import faulthandler
import json
import math
import os
import statistics
import threading
import time
import traceback
from bisect import bisect
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from moescope.instrumentation import heartbeat_probes as probes
from moescope.instrumentation import liveness, schema
from moescope.instrumentation.fatal_signals import FatalSignals
from moescope.instrumentation.flight_recorder import program_line
from moescope.instrumentation.job import Job
from moescope.instrumentation.liveness import LONG_ACTIVITY_S, TICK_S, Beat, Failure
from moescope.instrumentation.machine import cpu_wait_s, host_memory
from moescope.instrumentation.neighbours import Neighbours
from moescope.instrumentation.position import trail_label
from moescope.instrumentation.timing import ASIDES, Timeline

BEATS_PER_S = 512  # The limit for a whole job: each of 4,096 ranks beats every 8 s.
STALL_STEPS = 5  # A stall is no progress for this many typical steps, or for `stall_after_s` if that is longer.
BETWEEN_STEPS_S = 300  # Loops load data, log and save there, and need not say so.
FAILURE_WAIT_S = 4
TRAIL_KEPT = 64
PAGE_BYTES = 4096  # The file is padded to this size, so that a beat still fits when the disk is full.


class Heartbeat:
    def __init__(self, run: Path, job: Job, timeline: Timeline, stall_after_s: float) -> None:
        self.device_memory: float | None = None
        self._run, self._job, self._timeline, self._min_stall_s = run, job, timeline, stall_after_s
        self._position = timeline.position
        self._interval_s = max(TICK_S, job.size / BEATS_PER_S)
        self._training_thread = threading.current_thread()
        self._step_times: deque[float] = deque(maxlen=15)
        self._pauses: deque[float] = deque(maxlen=15)  # Between steps.
        self._step_began = self._step_ended = 0.0
        self._metrics: dict[str, float | str] = {}
        self._failure: Failure | None = None
        self._unsaved_traceback: str | None = None
        self._ended: str | None = None

        self._progress = (-1, -1)  # Stage changes and collectives, as of the last tick.
        self._moved, self._still_s = job.now(), 0.0
        self._inspect_at_s = 0.0  # After this long without progress, the flight recorder is read again.
        self._standstill: dict = {}  # What that showed, as fields of a Beat.
        self._saved_evidence = False
        self._host_memory: tuple[float, float | None] = (-math.inf, None)

        self._count, self._file_bytes = 0, PAGE_BYTES
        self._descriptor: int | None = None
        self._position_file: str | None = None
        self._warned = self._is_closing = False
        self._signals = FatalSignals()
        self._neighbours = Neighbours(run, job)
        self._wake, self._saved_failure = threading.Event(), threading.Event()
        self._ticked = time.monotonic()
        self._thread = threading.Thread(target=self._work, name="moescope-heartbeat", daemon=True)

    # For the training thread

    @property
    def has_failed(self) -> bool:
        """Whether the last step raised."""
        return self._failure is not None

    def begin_step(self, step: int) -> None:
        self._training_thread, self._step_began = threading.current_thread(), time.monotonic()
        if self._step_ended:
            self._pauses.append(self._step_began - self._step_ended)
        self._failure = None  # The loop has caught it, and goes on.
        self._position.mark_step(step, in_step=True)

    def end_step(self, step: int) -> None:
        self._step_ended = time.monotonic()
        if self._step_began:
            self._step_times.append(self._step_ended - self._step_began)
        self._step_began = 0
        self._position.mark_step(step, in_step=False)

    def note_failure(self, error: BaseException) -> None:
        """The job is ending, and a launcher may kill it at any moment. So this waits briefly for the evidence."""
        message = "".join(traceback.format_exception_only(error)).strip()
        message = probes.shareable(message)[: probes.MAX_MESSAGE_CHARS]
        kind = probes.classify(error)
        if self._failure and (self._failure.message == message or kind in ("echo", "timeout")):
            return  # Or a follow-on error, from cleaning up.
        self._saved_failure.clear()
        self._failure = Failure(kind=kind, message=message, time=self._job.now(), position=self._position.read())
        self._unsaved_traceback = probes.shareable("".join(traceback.format_exception(error)))
        self._wake.set()
        self._saved_failure.wait(max(self._ticked + TICK_S + FAILURE_WAIT_S - time.monotonic(), 0))

    def release_signals(self) -> None:
        self._signals.release()

    # For the background thread

    def start(self, is_intact: Callable[[], bool]) -> None:
        """`is_intact` says whether the run's folder is still this job's."""
        run, rank = self._run, self._job.rank
        self._is_intact, self._process = is_intact, liveness.this_process()
        self._local_disk = liveness.on_local_disk(run)
        try:
            (run / liveness.FOLDER).mkdir(exist_ok=True)
            self._descriptor = os.open(liveness.rank_file(run, rank, ".json"), os.O_WRONLY | os.O_CREAT, 0o666)
            self._position_file = self._position.share(run, rank)
            self._signals.watch(liveness.rank_file(run, rank, ".signal.txt"))
        except OSError as error:
            self._warn(error)
        self._beat()
        self._thread.start()

    @property
    def step(self) -> int:
        """The one that the host is in, or has last ended."""
        return self._position.read().step

    def note_metrics(self, row: Mapping[str, float | None]) -> None:
        given = {name: row.get(name) for name in schema.TABLES["metrics"]}
        self._metrics = {
            name: value if math.isfinite(value) else str(value) for name, value in given.items() if value is not None
        }

    def close(self, status: str | None) -> None:
        if self._thread.is_alive() and not self._is_closing:
            self._ended, self._is_closing = status, True
            self._wake.set()
            self._thread.join(10)

    # The thread itself

    def _work(self) -> None:
        ticked, starved_s = time.monotonic(), 0.0
        beat_due = ticked + self._interval_s * (self._job.rank + 1) / self._job.size  # Ranks take turns.
        while not self._is_closing:
            self._wake.wait(min(TICK_S, 0.1) if self._neighbours.is_searching_eagerly else TICK_S)
            self._wake.clear()
            now, total_starved_s = time.monotonic(), cpu_wait_s(self._training_thread.native_id or 0)
            # If this thread was held up too, as in a paused container, the rank had no chance to move.
            elapsed_s = max(min(now - ticked, 2 * TICK_S) - max(total_starved_s - starved_s, 0), 0)
            ticked = self._ticked = now
            starved_s = total_starved_s
            try:
                self._save_failure()
                self._neighbours.search(self._process)
                self._signals.follow_program()
                if self._tick(elapsed_s) or now >= beat_due:
                    beat_due = now + self._interval_s - TICK_S / 2
                    self._beat()
            except Exception as error:  # Were this thread to end, a healthy rank would look dead.
                self._warn(error)
                self._beat()
        self._beat()
        self._signals.close(remove_if_empty=self._is_intact())
        self._position.unshare()
        if self._descriptor is not None:
            os.close(self._descriptor)

    def _save_failure(self) -> None:
        stacks, self._unsaved_traceback = self._unsaved_traceback, None
        if stacks:
            try:
                self._standstill |= {"sightings": self._neighbours.sightings()}
                self._beat()
                self._inspect(save=True, stacks=stacks)
                self._beat()
            finally:
                self._saved_failure.set()

    def _tick(self, elapsed_s: float) -> bool:
        """Follow the rank's progress. Returns whether to write a beat at once."""
        progress = (self._position.moves, probes.collectives_issued())
        if progress != self._progress:
            self._progress, self._moved, self._still_s = progress, self._job.now(), 0.0
            self._inspect_at_s = max(2.0, 2 * (self._step_s() or 0))
            if not self._failure:
                self._standstill, self._saved_evidence = {}, False
            return False
        self._still_s += elapsed_s
        if self._failure:  # What was found when it failed is what counts.
            return False
        stall_after_s = self._stall_after_s()
        stalled = not self._saved_evidence and self._still_s >= max(stall_after_s, self._excuse()[1])
        if stalled or self._still_s >= self._inspect_at_s:
            self._inspect_at_s = min(2 * self._still_s, self._still_s + 60)
            self._saved_evidence |= stalled
            self._inspect(save=stalled)
            return True
        return False

    def _step_s(self) -> float | None:
        return statistics.median_low(times) if (times := list(self._step_times)) else None

    def _stall_after_s(self) -> float:
        return max(self._min_stall_s, STALL_STEPS * (self._step_s() or 0))

    def _excuse(self) -> tuple[str | None, float]:
        """A legitimate reason for the rank to make no progress, such as a checkpoint, and the seconds it allows."""
        position, part = self._position.read(), self._timeline.part
        in_long_stage = position.state == "in" and liveness.is_long_stage(position.stage or "")
        activity = part if part in ASIDES else position.stage if in_long_stage else None
        if not activity and self._still_s:
            activity = probes.long_activity(probes.stacks(), self._training_thread.ident or 0)
        if activity or not self._step_times:
            return activity or "start-up", LONG_ACTIVITY_S
        if position.in_step:
            return None, 0
        # A loop may wait there for minutes in every step, as for a rollout. Its first pauses show whether it does.
        pauses = list(self._pauses)
        usual_s = LONG_ACTIVITY_S if len(pauses) < 2 else STALL_STEPS * max(pauses)
        return "between steps", max(BETWEEN_STEPS_S, usual_s)

    def _inspect(self, save: bool, stacks: str | None = None) -> None:
        """Find the collectives that the rank is in, and label each with the stage that issued it."""
        trail, dumps = self._position.trail.copy(), probes.dump_flight_recorders()
        collectives = probes.summarise_collectives(dumps)
        entered = [time_ns for time_ns, _, _ in trail]
        for operation in collectives.operations:
            if index := bisect(entered, operation.issued_ns):
                operation.place = trail_label(*trail[index - 1][1:])
        labels = [trail_label(step, place) for _, step, place in list(trail)[-TRAIL_KEPT:]]
        found = {"collectives": collectives, "trail": labels}
        # After an error gloo shows nothing as pending, so what was seen while the rank waited is worth more.
        self._standstill = found | self._standstill if self._failure else found
        if save and self._is_intact():
            with suppress(OSError):
                self._save_evidence(dumps, stacks)

    def _save_evidence(self, dumps: dict[str, bytes], stacks: str | None) -> None:
        rank = self._job.rank
        with open(liveness.rank_file(self._run, rank, ".stacks.txt"), "w") as file:
            print(stacks or f"No progress for {self._still_s:.0f} s.\n", file=file, flush=True)
            faulthandler.dump_traceback(file)
        for backend, dump in dumps.items():
            name = f"{backend}-rank{rank:05d}.json"
            with schema.whole_file(self._run / liveness.FOLDER / liveness.FLIGHT_FOLDER / name) as draft:
                draft.write_bytes(dump)

    def _beat(self) -> None:
        if self._descriptor is None:
            return
        if time.monotonic() > self._host_memory[0] + 10:
            self._host_memory = (time.monotonic(), host_memory()[0])
        if self._standstill and not self._failure:  # After a failure, what counts is how they were at that moment.
            self._standstill["sightings"] = self._neighbours.sightings()
        self._count += 1
        stack = probes.stacks().get(self._training_thread.ident or 0, [])
        excuse, excused_s = self._excuse()
        beat = Beat(
            count=self._count,
            rank=self._job.rank,
            time=self._job.now(),
            interval_s=self._interval_s,
            process=self._process,
            on_gpu=self._job.device.type == "cuda",
            position=self._position.read(),
            position_file=self._position_file,
            call=probes.distributed_call(stack),
            frame=program_line(stack),
            moved=self._moved,
            still_s=round(self._still_s, 3),
            stall_after_s=self._stall_after_s(),
            excuse=excuse,
            excused_s=excused_s,
            step_s=self._step_s(),
            device_memory=self.device_memory,
            host_memory=self._host_memory[1],
            metrics=self._metrics,
            failure=self._failure,
            ended=self._ended,
            count_again=self._count,
            **self._standstill,
        )
        text = json.dumps(beat, default=_fields, separators=(",", ":")).encode()
        self._file_bytes = max(self._file_bytes, len(text))
        try:
            os.pwrite(self._descriptor, text.ljust(self._file_bytes), 0)
            if not self._local_disk:  # A network file system would keep the write from other machines for a while.
                os.fsync(self._descriptor)
        except OSError as error:
            self._warn(error)

    def _warn(self, error: Exception) -> None:
        if not self._warned:
            self._warned = True
            schema.warn(f"{self._run}: rank {self._job.rank}'s heartbeat is incomplete ({error}). Training goes on.")


def _fields(value: Any) -> dict[str, Any]:
    """`asdict` would copy every value first, which is most of a beat's cost."""
    return {field.name: getattr(value, field.name) for field in fields(value)}
