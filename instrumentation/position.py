"""A rank's current step and stage. The training thread writes them to shared memory, which outlives a killed rank."""

import mmap
import os
import sys
from collections import deque
from functools import lru_cache
from pathlib import Path
from time import time_ns

from moescope.instrumentation import liveness
from moescope.instrumentation.labels import StageLabels
from moescope.instrumentation.liveness import POSITION_BYTES, STEP_BYTES, Position

TRAIL_LENGTH = 4096  # Stages. A GPU is never further than that behind its host.
_NO_STAGE: StageLabels = (None, None, "", None)
_BEFORE, _WAITING, _AFTER = ord("b"), ord("w"), ord("a")  # The letters of liveness.STAGE_STATES.
_STAGE = slice(STEP_BYTES, POSITION_BYTES)


class PositionTracker:
    """The hot path: no method here but `share` makes a system call, or waits."""

    def __init__(self, last_step: int) -> None:
        self.moves = 0  # Counts stage changes, so that the heartbeat can see progress.
        # The epoch nanoseconds, step and labels of the last stages that were entered.
        self.trail: deque[tuple[int, int, StageLabels]] = deque(maxlen=TRAIL_LENGTH)
        self._memory: bytearray | mmap.mmap = bytearray(POSITION_BYTES)
        self._step, self._labels = last_step, _NO_STAGE
        self.mark_step(last_step, in_step=False)

    def share(self, run: Path, rank: int) -> str | None:
        """Move into a mapped file, and return a path by which the node's other ranks can map it too.

        A mapping on a network file system would stop the training thread whenever that is slow.
        """
        if sys.platform != "linux":
            return None
        if liveness.on_local_disk(run):
            descriptor = os.open(liveness.rank_file(run, rank, ".position"), os.O_RDWR | os.O_CREAT, 0o666)
        else:
            descriptor = os.memfd_create("moescope-position")
        self._file = open(descriptor, "r+b", buffering=0)  # noqa: SIM115 The path lasts as long as it is open.
        self._file.write(self._memory)
        mapped = mmap.mmap(descriptor, POSITION_BYTES)
        mapped[:], self._memory = self._memory, mapped
        return f"/proc/{os.getpid()}/fd/{descriptor}"

    def unshare(self) -> None:
        self._memory = bytearray(self._memory)
        if file := vars(self).pop("_file", None):
            file.close()

    def mark_step(self, step: int, in_step: bool) -> None:
        self._step = step
        self._memory[:STEP_BYTES] = f"{step} {int(in_step)}".encode().ljust(STEP_BYTES)
        self.enter(_NO_STAGE, encode(_NO_STAGE))
        self._memory[STEP_BYTES] = _BEFORE

    def enter(self, labels: StageLabels, encoded: bytes) -> None:
        self._memory[_STAGE] = encoded
        self._labels = labels
        self.moves += 1
        self.trail.append((time_ns(), self._step, labels))

    def wait(self, labels: StageLabels, encoded: bytes) -> None:
        self._memory[_STAGE] = encoded
        self._memory[STEP_BYTES] = _WAITING
        self._labels = labels
        self.moves += 1

    def leave(self, labels: StageLabels, error: object) -> None:
        """The position is left as it is if the stage failed, or if another thread has entered a later one."""
        self.moves += 1
        if labels is self._labels and error is None:
            self._memory[STEP_BYTES] = _AFTER

    def read(self) -> Position:
        return liveness.decode_position(bytes(self._memory)) or Position(step=self._step)


def trail_label(step: int, labels: StageLabels) -> str:
    microbatch, layer, stage, phase = labels
    return Position(step=step, microbatch=microbatch, layer=layer, stage=stage or None, phase=phase).label


@lru_cache(maxsize=1 << 16)
def encode(labels: StageLabels) -> bytes:
    microbatch, layer, stage, phase = ("" if value is None else value for value in labels)
    size = POSITION_BYTES - STEP_BYTES
    return f"i|{microbatch}|{layer}|{phase}|{stage}".encode()[:size].ljust(size)
