"""The background thread that turns finished steps into Parquet parts. Nothing that fails here stops training."""

import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from moescope.instrumentation import schema

QUEUED_STEPS = 16
# A dead peer or a lost device fails the writer too. It waits this long, so that the job's own error comes first.
WARNING_DELAY_S = 10
DISK_TIMEOUT_S = 120  # How long a step waits for the queue, if the disk hangs, before its rows are dropped.
PART_BYTES = 64 << 20  # The most that a part holds, in memory.
WRITE_AMPLIFICATION = 3  # A rank writes at most this many times the bytes that it leaves on the disk.
# A reader lags by at most a tenth of the job's age, and never by more than this. Fewer saves make fewer, longer parts.
MAX_LAG_S, MAX_METRICS_LAG_S = 120, 30
ROW_GROUP_ROWS = 1 << 17

Rows = Callable[[], dict[str, pa.Table]]  # Waits for one step's data to reach the host, and makes tables of it.


def write_part(rows: pa.Table, path: Path) -> None:
    with schema.whole_file(path) as draft, open(draft, "wb") as file:
        clocks = [name for name in ("start_ns", "end_ns") if name in rows.column_names]
        pq.write_table(
            rows,
            file,
            row_group_size=ROW_GROUP_ROWS,
            compression="zstd",
            write_page_checksum=True,
            use_dictionary=not clocks or ["stage", "phase", "layer", "microbatch", "step", "rank"],
            column_encoding=dict.fromkeys(clocks, "DELTA_BINARY_PACKED") or None,
        )


def write_blocks(load: pa.Table, part: Path) -> None:
    """Sum a sealed part of `load` by blocks of steps, so that no reader has to go through all of a long run."""
    blocks = load.append_column("block", [(load["step"].to_numpy() - 1) // schema.BLOCK_STEPS])
    figures = [("step", "min"), ("step", "max"), ("assignments", "sum"), ("tokens", "sum")]
    sums = blocks.group_by(["block", "layer", "expert"], use_threads=False).aggregate(figures)
    names = {"step_min": "step", "step_max": "last_step", "layer": "layer", "expert": "expert"}
    names |= {"assignments_sum": "assignments", "tokens_sum": "tokens"}
    write_part(sums.select(list(names)).rename_columns(names), part.parent.with_name(schema.BLOCKS) / part.name)


@dataclass(slots=True)
class _Part:
    """A table's newest part, which is written again as it grows, until it is sealed."""

    path: Path
    pieces: list[pa.Table] = field(default_factory=list)
    size: int = 0  # In memory.
    written_bytes: int = 0  # By all its saves together.
    saved: bool = False


class Writer:
    def __init__(self, run: Path, rank: int) -> None:
        self.data_error: schema.RecordingError | None = None  # Bad data, for the training thread to raise.
        self._run, self._rank = run, rank
        self._parts: dict[str, _Part] = {}
        self._started = time.monotonic()
        self._save_due: dict[str, float] = {}
        self._unspent_bytes = 0  # What the sealed parts left of their allowance.
        self._warned: set[str] = set()
        self._queue: queue.Queue[tuple[int, Rows] | threading.Event | None] = queue.Queue(QUEUED_STEPS)
        self._stalled = False
        self._lost: tuple[float, Exception] | None = None
        self._thread = threading.Thread(target=self._work, name="moescope-writer", daemon=True)
        self._thread.start()

    def submit(self, step: int, rows: Rows) -> None:
        try:
            self._queue.put((step, rows), timeout=0 if self._stalled else DISK_TIMEOUT_S)
            self._stalled = False
        except queue.Full:
            self._stalled = True
            self._warn(
                "stalled", f"{self._run}: the disk does not answer. Steps from {step} go unrecorded till it does."
            )

    def flush(self, timeout_s: float = DISK_TIMEOUT_S) -> bool:
        """Wait for all that was submitted, and say whether it is on the disk."""
        done = threading.Event()
        with suppress(queue.Full):
            self._queue.put(done, timeout=timeout_s)
            return done.wait(timeout_s) and all(part.saved for part in list(self._parts.values()))
        return False

    def close(self, failed: bool = False) -> None:
        self.flush(5 if failed else DISK_TIMEOUT_S)  # After a failure it may wait for a dead peer.
        with suppress(queue.Full):
            self._queue.put_nowait(None)
            self._thread.join(1)
        if not failed:
            self._warn_of_lost_step()

    def _work(self) -> None:
        while True:
            request = None
            with suppress(queue.Empty):
                if (request := self._queue.get(timeout=1)) is None:
                    return
            try:
                if isinstance(request, tuple):
                    self._add(*request)
                flushing = isinstance(request, threading.Event)
                for table, part in list(self._parts.items()):
                    due = time.monotonic() >= self._save_due.get(table, 0)
                    if not part.saved and (flushing or due or part.size >= PART_BYTES):
                        self._save(table, part)
            except schema.RecordingError as error:
                self.data_error = self.data_error or error
            except Exception as error:
                self._lost = self._lost or (time.monotonic(), error)
            if self._lost and time.monotonic() > self._lost[0] + WARNING_DELAY_S:
                self._warn_of_lost_step()
            if isinstance(request, threading.Event):
                request.set()

    def _add(self, step: int, rows: Rows) -> None:
        for table, piece in rows().items():
            if len(piece):
                if table not in self._parts:
                    self._parts[table] = _Part(self._run / table / schema.part_name(step, self._rank))
                part = self._parts[table]
                part.pieces.append(piece)
                part.size += piece.get_total_buffer_size()
                part.saved = False

    def _save(self, table: str, part: _Part) -> None:
        now = time.monotonic()
        max_lag_s = MAX_METRICS_LAG_S if table == "metrics" else MAX_LAG_S
        self._save_due[table] = now + min(max((now - self._started) / 10, 1), max_lag_s)
        # A job may log a new metric at any step.
        part.pieces = [pa.concat_tables(part.pieces, promote_options="default").combine_chunks()]
        try:
            write_part(part.pieces[0], part.path)
            part.saved = True
            self._seal_if_spent(table, part)
        except OSError as error:
            self._warn(
                f"disk {error.errno}",
                f"{part.path} cannot be written: {error.strerror or error}. Training goes on. Rows wait in memory for "
                f"space, up to {PART_BYTES >> 20} MB per table, and are lost beyond that.",
            )
            if part.size >= PART_BYTES:
                self._parts.pop(table, None)

    def _seal_if_spent(self, table: str, part: _Part) -> None:
        """Start a new part once this one is full, or one more save could exceed WRITE_AMPLIFICATION."""
        file_bytes = part.path.stat().st_size
        part.written_bytes += file_bytes
        allowance = WRITE_AMPLIFICATION * file_bytes - part.written_bytes
        # `metrics` is small and is read whole, so it spends what the others left and stays in few files.
        borrowed = self._unspent_bytes if table == "metrics" else 0
        if part.size < PART_BYTES and allowance + borrowed >= file_bytes:
            return
        self._unspent_bytes += allowance
        del self._parts[table]
        if table == "load":
            steps = part.pieces[0]["step"]
            if part.size >= PART_BYTES or steps[-1].as_py() - steps[0].as_py() >= schema.BLOCK_STEPS:
                write_blocks(part.pieces[0], part.path)

    def _warn_of_lost_step(self) -> None:
        lost, self._lost = self._lost, None
        if lost:
            self._warn(type(lost[1]).__name__, f"{self._run}: a step was not recorded: {lost[1]}")

    def _warn(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            schema.warn(message)
