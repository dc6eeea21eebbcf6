"""A rank's current step and stage. The training thread writes them to shared memory, which outlives a killed rank."""

import mmap
import os
import tempfile
import time
from collections import deque
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from moescope.instrumentation import liveness
from moescope.instrumentation.labels import STAGE, StageLabels
from moescope.instrumentation.liveness import POSITION_BYTES, STEP_BYTES, Position

TRAIL_LENGTH = 4096  # Stages. A GPU is never further than that behind its host.
_NO_STAGE: StageLabels = (None, None, "", None)
_BEFORE, _WAITING, _AFTER = ord("b"), ord("w"), ord("a")  # The letters of liveness.STAGE_STATES.


class PositionTracker:
    """The hot path: no method here makes a system call, or waits."""

    def __init__(self, last_step: int) -> None:
        self.moves = 0  # Counts stage changes, so that the heartbeat can see progress.
        self.long_stage: str | None = None  # A checkpoint or the like that is open. It may have stages inside.
        # The epoch nanoseconds, step and labels of the last stages that were entered.
        self.trail: deque[tuple[int, int, StageLabels]] = deque(maxlen=TRAIL_LENGTH)
        self._memory: bytearray | mmap.mmap = bytearray(POSITION_BYTES)
        self._step, self._labels = last_step, _NO_STAGE
        self.mark_step(last_step, in_step=False)

    def share(self, run: Path, rank: int) -> Path | None:
        """Move into a mapped file, and return its path. Outside the run folder, it is for the caller to remove.

        A mapping on a network file system would stop the training thread whenever that is slow.
        """
        with suppress(OSError, ValueError):
            path = liveness.rank_file(run, rank, ".position")
            if not liveness.on_local_disk(run):
                descriptor, name = tempfile.mkstemp(prefix="moescope-", dir="/dev/shm")
                os.close(descriptor)
                path = Path(name)
            path.write_bytes(self._memory)
            with open(path, "r+b") as file:
                self._memory = mmap.mmap(file.fileno(), POSITION_BYTES)
            return path
        return None

    def mark_step(self, step: int, in_step: bool) -> None:
        self._step = step
        self._memory[:STEP_BYTES] = f"{step} {int(in_step)}".encode().ljust(STEP_BYTES)
        self.enter(_NO_STAGE)
        self._memory[STEP_BYTES] = _BEFORE

    def enter(self, labels: StageLabels) -> None:
        encoded, is_long = _encode(labels)
        self._memory[STEP_BYTES:] = encoded
        self._labels = labels
        self.moves += 1
        self.trail.append((time.time_ns(), self._step, labels))
        if is_long:
            self.long_stage = labels[STAGE]

    def wait(self, labels: StageLabels) -> None:
        self._memory[STEP_BYTES:] = _encode(labels)[0]
        self._memory[STEP_BYTES] = _WAITING
        self._labels = labels
        self.moves += 1

    def leave(self, labels: StageLabels, failed: bool = False) -> None:
        """The position is left as it is if the stage failed, or if another thread has entered a later one."""
        self.moves += 1
        if labels is self._labels and not failed:
            self._memory[STEP_BYTES] = _AFTER
        if labels[STAGE] == self.long_stage:
            self.long_stage = None

    def read(self) -> Position:
        return liveness.decode_position(bytes(self._memory)) or Position(step=self._step)


def trail_label(step: int, labels: StageLabels) -> str:
    microbatch, layer, stage, phase = labels
    return Position(step=step, microbatch=microbatch, layer=layer, stage=stage or None, phase=phase).label


@lru_cache(maxsize=1 << 16)
def _encode(labels: StageLabels) -> tuple[bytes, bool]:
    microbatch, layer, stage, phase = ("" if value is None else value for value in labels)
    size = POSITION_BYTES - STEP_BYTES
    return f"i|{microbatch}|{layer}|{phase}|{stage}".encode()[:size].ljust(size), liveness.is_long_stage(labels[STAGE])
