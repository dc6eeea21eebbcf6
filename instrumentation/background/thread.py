"""The thread that does all of a rank's recording that may take time: tables, files, and talking to other ranks.

The training thread only puts requests in its queue. Nothing that fails or hangs here holds up a step.
"""

import math
import queue
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from moescope.instrumentation import schema
from moescope.instrumentation.background.folder import FolderLock
from moescope.instrumentation.background.link import Link, writes_parts
from moescope.instrumentation.background.root import Facts, Notice, Root, RunSettings
from moescope.instrumentation.background.shares import Collector, Row, Share
from moescope.instrumentation.background.step_tables import StepRecord, StepTables
from moescope.instrumentation.heartbeat import Heartbeat
from moescope.instrumentation.job import Job
from moescope.instrumentation.machine import Machine, host_memory
from moescope.instrumentation.schema import RecordingError
from moescope.instrumentation.writer import Writer

QUEUE_BYTES = 512 << 20  # What may wait for a disk that hangs. Later steps go unrecorded.
TICK_S = 0.25
STUCK_AFTER_S = 10  # A flush gives up on a disk or a rank that has made no progress for this long.
PATIENCE_S = 30  # How long a step's rows wait for a rank that has not given its own.
READING_EVERY_S = 10  # Of the machine. A wide job takes fewer.


@dataclass(frozen=True, slots=True)
class Progress:
    """How far a rank and all those below it have got."""

    saved: float = 0  # The last step whose rows they have saved or passed on, on request.
    meeting: float = 0  # The last meeting that they have come to.


_GONE = Progress(math.inf, math.inf)


@dataclass(slots=True)
class Flush:
    peers_s: float  # How long it waits for other ranks.
    step: int = 0
    deadline: float = 0
    is_saved: bool = False
    done: threading.Event = field(default_factory=threading.Event)


class Background:
    def __init__(
        self, run: Path, job: Job, settings: RunSettings, tables: StepTables, heartbeat: Heartbeat, device: Row
    ) -> None:
        self.notice = Notice()  # Rank 0's last. The training thread reads it.
        self.error: RecordingError | None = None  # A mistake of the program's, for the training thread to raise.
        self.started, self._ended = threading.Event(), threading.Event()
        self._run, self._job, self._settings, self._tables, self._heartbeat = run, job, settings, tables, heartbeat
        self._device, self._training_thread = device, threading.get_native_id()
        self._queue: queue.SimpleQueue[tuple[Callable[[], None], int]] = queue.SimpleQueue()
        self._queued_bytes = 0
        self._alive_at = time.monotonic()
        self._warned: set[str] = set()
        self._link = Link(job, run.name, self._receive)
        self._collector = Collector([job.rank, *self._link.children], PATIENCE_S * (1 if job.rank else 1.5))
        self._writer = Writer(run, job.rank, self._may_write, self._warn)
        self._lock: FolderLock | None = None
        self._root: Root | None = None
        self._has_notice = threading.Event()  # Or will never get one.
        self._below = dict.fromkeys(self._link.children, Progress())
        self._own, self._reported = Progress(), Progress()
        self._last_step = 0
        self._flushes: list[Flush] = []
        self._late: set[int] = set()  # Ranks that a flush has waited for in vain.
        self._writes: list[Callable[[Writer], None]] = []
        self._has_begun = False
        self._readings: list[Row] = []
        self._reading_due = 0.0
        self._is_closed = self._must_end = False
        # Arrow imports pandas for its first array. In the thread that would slow the first steps, which are sampled.
        pa.array([0])
        self._thread = threading.Thread(target=self._work, name="moescope-background", daemon=True)
        self._thread.start()

    # For the training thread

    def submit(self, record: StepRecord) -> None:
        self._put(partial(self._add_step, record), record.nbytes)

    def tell(self, facts: Facts) -> None:
        self._put(partial(self._pass_on, facts))

    def find_out(self, read: Callable[[], dict[str, Any]]) -> None:
        """For keys of run.json that take a file to learn."""
        self._put(lambda: self._pass_on(Facts(read())))

    def note(self, message: str) -> None:
        """Warn once, and keep the message in run.json, for every answer about the run to repeat."""
        self._put(partial(self._note, message))

    def write(self, step: int, function: Callable[[Writer], None]) -> None:
        """For a step's files, and for rows that only this rank has."""
        self._put(partial(self._begin_job, step))
        self._put(partial(self._writes.append, function))

    def request_flush(self, peers_s: float = STUCK_AFTER_S) -> Flush:
        self._put(partial(self._begin_flush, flush := Flush(peers_s)))
        return flush

    def wait(self, event: threading.Event, limit_s: float = STUCK_AFTER_S) -> bool:
        """Wait for as long as the thread gets on with its work, and not at all if it is stuck already."""
        while not event.is_set() and time.monotonic() < self._alive_at + limit_s and self._thread.is_alive():
            event.wait(0.05)
        return event.is_set()

    def meet(self, meeting: int, limit_s: float) -> bool:
        """Wait until all ranks have come to a meeting. Only the capture of a step needs that."""
        self._put(lambda: setattr(self, "_own", replace(self._own, meeting=meeting)))
        deadline = time.monotonic() + limit_s
        while self.notice.meeting < meeting and time.monotonic() < deadline:
            time.sleep(0.0005)
        return self.notice.meeting >= meeting

    def close(self, status: str) -> None:
        """Rows that other ranks still send are written afterwards, for as long as the process lives."""
        closed = threading.Event()
        flush = self.request_flush(1 if status == "failed" else STUCK_AFTER_S)
        if not self.wait(flush.done) and not self._has_notice.is_set():
            schema.warn(f"{self._run}: rank {self._job.rank} recorded nothing, since it could not reach rank 0.")
            self.end()
            return
        self._put(partial(self._close, status, closed))
        if self.wait(closed):
            self._ended.wait(1)
        else:
            schema.warn(f"{self._run}: the disk does not answer, so rank {self._job.rank}'s last rows may be lost.")

    def end(self) -> None:
        """Wait for no other rank any longer."""
        self._must_end = True
        self._has_notice.set()
        self._put(lambda: None)
        self.wait(self._ended, 3 * STUCK_AFTER_S)

    @property
    def has_ended(self) -> bool:
        return self._ended.is_set()

    def close_in_forked_child(self) -> None:
        self._link.close_in_forked_child()
        if self._lock:
            self._lock.release()

    def _put(self, request: Callable[[], None], nbytes: int = 0) -> None:
        if nbytes and self._queued_bytes > QUEUE_BYTES:
            self._warn("stalled", f"{self._run}: the disk does not answer. Steps go unrecorded till it does.")
            return
        self._queued_bytes += nbytes
        self._queue.put((request, nbytes))

    # For the link's threads

    def _receive(self, rank: int, message: Share | Facts | Progress | Notice | None) -> None:
        match message:
            case Notice():
                self.notice = message
                self._has_notice.set()
                self._put(partial(self._link.announce, message))
            case Share():
                self._put(partial(self._collector.add, rank, message), message.nbytes)
            case Facts():
                self.tell(message)
            case _ if rank in self._below:
                self._put(partial(self._hear_progress, rank, message or _GONE))

    # The thread itself

    def _work(self) -> None:
        try:
            self._start()
        except (RecordingError, OSError) as error:
            way_out = "Name a folder that is writable and has free space."
            cause = f"{self._run} cannot be written: {error}. {way_out}" if isinstance(error, OSError) else error
            self.error, self._must_end = RecordingError(str(cause)), True
            if self._job.rank:
                schema.warn(f"{cause} Rank {self._job.rank} records nothing.")
        self.started.set()
        if self._root and not self._must_end:
            self._attempt(self._root.write_endings)
        while not self._must_end and not (self._is_closed and self._all_below_have_left()):
            try:
                request, nbytes = self._queue.get(timeout=TICK_S)
                self._queued_bytes -= nbytes
                self._attempt(request)
            except queue.Empty:
                pass
            self._attempt(self._advance)
        self._attempt(self._finish)
        self._ended.set()

    def _attempt(self, request: Callable[[], None]) -> None:
        try:
            request()
        except RecordingError as error:
            self.error = self.error or error
            self._attempt(partial(self._note, str(error)))
        except Exception as error:
            self.note(f"Part of a step was not recorded, and training goes on: {type(error).__name__}: {error}")

    def _start(self) -> None:
        job = self._job
        self._link.start()
        if job.rank:
            self._has_notice.wait()  # Rank 0 first sets aside what an earlier job left.
            if self._must_end:
                return
        self._lock = FolderLock(self._run)
        if job.rank == 0:
            self._lock.take(exclusive=True)
            self._root = Root(self._run, job, self._settings, self._writer, self._heartbeat, self._warn)
            self._has_notice.set()
        self._lock.take(exclusive=False)
        self._machine = Machine(self._training_thread, self._device.pop("uuid", None))
        device = self._device | {"host_memory_bytes": host_memory()[1]}
        self._pass_on(Facts(devices={job.rank: (socket.gethostname(), device)}))
        self._heartbeat.start(self._lock.is_intact)
        self._advance()

    def _may_write(self) -> bool:
        self._alive_at = time.monotonic()
        if not (self._lock and self._lock.is_intact()):
            self._warn("removed", f"{self._run} was removed, so this recorder writes no more. Training goes on.")
            return False
        return True

    def _add_step(self, record: StepRecord) -> None:
        step = self.notice.origin + record.index if record.number is None else record.number
        is_whole = record.end_ns is not None
        self._begin_job(step)
        if is_whole and record.index == 1 and self._root:
            self._root.note_start(record, self._job.clock_offset)
        try:
            share = self._tables.share(step, record, self._machine.step_figures() if is_whole else {})
        finally:
            self._last_step = step if is_whole else self._last_step
        if is_whole:
            if record.index == 1:
                self._read_machine()
            share.rows["machine"], self._readings = [row | {"step": step} for row in self._readings], []
        if share.ranks or share.given or share.means:
            self._collector.add(self._job.rank, share)
        else:  # The step failed, and its faults cannot wait for ranks that never end it.
            self._write(share.step, share.rows)

    def _begin_job(self, step: int) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._tables.begin_job(step)
            self._pass_on(Facts(first_step=step))

    def _read_machine(self) -> None:
        self._reading_due = time.monotonic() + READING_EVERY_S * max(self._job.size / 256, 1)
        reading = {"rank": self._job.rank, "time": self._job.now()} | self._machine.read()
        self._readings = [*self._readings[-100:], reading]

    def _hear_progress(self, child: int, progress: Progress) -> None:
        self._below[child] = progress
        self._late.discard(child)
        if progress is _GONE:
            self._collector.leave(child)

    def _all_below_have_left(self) -> bool:
        return all(progress is _GONE for progress in self._below.values())

    def _pass_on(self, facts: Facts) -> None:
        if self._root:
            self._root.learn(facts)
        else:
            self._link.send_up(facts)

    def _note(self, message: str) -> None:
        if self._warn(message, message):
            self._pass_on(Facts(note=message))

    def _warn(self, kind: str, message: str) -> bool:
        if is_new := kind not in self._warned and len(self._warned) < 100:
            self._warned.add(kind)
            schema.warn(message)
        return is_new

    def _begin_flush(self, flush: Flush) -> None:
        flush.step, flush.deadline = self._last_step, time.monotonic() + flush.peers_s
        self._flushes.append(flush)

    def _advance(self) -> None:
        """Pass on or write what is ready, answer the flushes that are complete, and keep the other ranks informed."""
        now = self._alive_at = time.monotonic()
        if self._last_step and now >= self._reading_due:
            self._read_machine()
        for flush in self._flushes:
            if now > flush.deadline:
                self._late |= {child for child, progress in self._below.items() if progress.saved < flush.step}
        awaited = [progress.saved for child, progress in self._below.items() if child not in self._late]
        saved_below = min(awaited, default=math.inf)
        is_ready = self._root.is_ready if self._root else self.notice.is_ready
        complete = [
            flush
            for flush in self._flushes
            if flush.step <= saved_below and (is_ready or not self._has_begun or now > flush.deadline)
        ]
        saved = max([self._own.saved, *(flush.step for flush in complete)])
        if is_ready and self.notice.save_through <= min(saved_below, self._last_step):
            saved = max(saved, self.notice.save_through)
        for share in self._collector.take(through=saved):
            self._deliver(share)

        is_saved = not self._has_begun
        if is_ready:  # Until then, the rows that these take the place of have not been set aside.
            while self._writes and self._may_write():
                self._attempt(partial(self._writes.pop(0), self._writer))
            is_saved = self._writer.save(everything=bool(complete) or saved > self._own.saved or self._is_closed)
        self._own = replace(self._own, saved=saved)
        self._report_progress(is_flushing=bool(complete))
        for flush in complete:
            self._flushes.remove(flush)
            flush.is_saved = is_saved and not self._late
            flush.done.set()

    def _report_progress(self, is_flushing: bool) -> None:
        progress = replace(self._own, meeting=min(one.meeting for one in (self._own, *self._below.values())))
        if self._root:
            wanted = max((flush.step for flush in self._flushes), default=0)
            notice = self._root.advance(wanted, progress.meeting, is_flushing, self._may_write)
            if notice != self.notice:
                self.notice = notice
                self._link.announce(notice)
        elif progress != self._reported:
            self._reported = progress
            self._link.send_up(progress)

    def _deliver(self, share: Share) -> None:
        """If the parent is gone, a rank writes what it can by itself."""
        if writes_parts(self._job.rank, self._job.size):
            self._write_parts(share)
        if self._root:
            self._root.write(share)
            self._write(share.step, share.rows)
        elif not self._link.send_up(share):
            self._write_parts(share)
            self._write(share.step, share.rows)
            self._writer.add("rank_steps", share.step, list(share.ranks.values()), replace=True)

    def _write_parts(self, share: Share) -> None:
        for table, pieces in share.parts.items():
            for piece in pieces:
                self._writer.add(table, share.step, piece)
        share.parts = {}

    def _write(self, step: int, tables: dict[str, list[Any]]) -> None:
        for table, rows in tables.items():
            self._writer.add(table, step, rows)

    def _close(self, status: str, closed: threading.Event) -> None:
        try:
            self._is_closed, self._flushes = True, []
            self._collector.leave(self._job.rank)
            for share in self._collector.take(through=self._last_step):
                self._deliver(share)
            if self._root:
                self._root.close("failed" if self.error and self._settings.raises else status, self._last_step)
            self._advance()
            self._heartbeat.close(status)
        finally:
            closed.set()

    def _finish(self) -> None:
        try:
            if self._is_closed:
                for share in self._collector.take(through=math.inf):
                    self._deliver(share)
                self._advance()
                self._writer.close()
            if self._root:
                self._root.finish(self._may_write)
        finally:
            self._heartbeat.close(None)
            if self._lock:
                self._lock.release()
            self._link.close()
