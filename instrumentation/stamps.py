"""Stages' times inside a CUDA graph. An event would keep only its last replay, so a kernel logs the GPU's clock."""

from collections import defaultdict
from typing import Any, NamedTuple

import torch

from moescope.instrumentation.clocks import to_host
from moescope.instrumentation.labels import StageLabels

CAPACITY = 1 << 16  # Stamps in a step: about 20 for each layer and microbatch.
_NOW = -1  # The code of a stamp that ties the GPU's clock to the step's end.


class StampLog(NamedTuple):
    rows: Any  # [1 + CAPACITY, 2]. The first row holds the count, and each other a code and nanoseconds.
    now: Any  # The same, with one stamp.
    labels: tuple[StageLabels, ...]  # By half the code. An odd code is a stage's end.


class Stamps:
    """Made before a capture begins, since Triton cannot load a kernel during one."""

    def __init__(self, device: torch.device) -> None:
        from moescope.instrumentation.stamp_kernel import log_time

        self._log_time = log_time
        self._rows = torch.zeros(1 + CAPACITY, 2, dtype=torch.int64, device=device)
        self._now = torch.zeros(2, 2, dtype=torch.int64, device=device)
        self._labels: list[StageLabels] = []
        self._codes: dict[StageLabels, int] = {}
        log_time(self._now, _NOW)

    def stamp(self, labels: StageLabels, is_end: bool) -> None:
        if labels not in self._codes:
            self._codes[labels] = 2 * len(self._labels)
            self._labels.append(labels)
        self._log_time(self._rows, self._codes[labels] + is_end)

    def cursor(self) -> torch.Tensor:
        return self._rows[0]

    def copy(self) -> StampLog:
        rows = to_host(self._rows, True)
        self._now[0].zero_()
        self._log_time(self._now, _NOW)
        return StampLog(rows, to_host(self._now, True), tuple(self._labels))


def stamped_stages(log: StampLog, now_ns: int) -> list[tuple[StageLabels, int, int]]:
    """Each stage that was replayed, with its start and end on the clock of `now_ns`."""
    offset, stages = now_ns - int(log.now[1, 1]), []
    begun: dict[int, list[int]] = defaultdict(list)
    for code, nanoseconds in log.rows[1 : 1 + log.rows[0, 0]].tolist():
        if code % 2 == 0:
            begun[code].append(nanoseconds)
        elif begun[code - 1]:
            stages.append((log.labels[code // 2], begun[code - 1].pop() + offset, nanoseconds + offset))
    return stages
