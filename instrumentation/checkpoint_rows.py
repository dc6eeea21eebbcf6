"""A job that is killed right after a checkpoint must not have lost the rows before it.

They are saved while the checkpoint is written, and its end waits for what is left of that.
"""

import time
from collections.abc import Callable
from typing import Self

from moescope.instrumentation.background.thread import Background, Flush
from moescope.instrumentation.handover import DEVICE_WAIT_S, Handover
from moescope.instrumentation.labels import StageLabels
from moescope.instrumentation.timing import TimedSpan, Timeline

# One checkpoint waits at most this long. All together wait at most that, and this share of the job's age.
WAIT_S, WAIT_SHARE = 2, 0.01


class CheckpointRows:
    def __init__(self, handover: Handover, background: Background, attempt: Callable[..., None]) -> None:
        self._handover, self._background, self._attempt = handover, background, attempt
        self._started, self._waited_s = time.monotonic(), 0.0
        self._flush: Flush | None = None

    def begin_saving(self) -> None:
        self._attempt(self._request_flush)

    def await_saving(self) -> None:
        flush, self._flush, began = self._flush, None, time.monotonic()
        allowed_s = WAIT_S + WAIT_SHARE * (began - self._started) - self._waited_s
        if flush and allowed_s > 0:
            flush.done.wait(min(allowed_s, WAIT_S))
            self._waited_s += time.monotonic() - began

    def _request_flush(self) -> None:
        self._handover.poll(DEVICE_WAIT_S)  # Saving weights waits for the device anyway.
        self._flush = self._background.request_flush()


class CheckpointSpan(TimedSpan):
    __slots__ = ("_rows",)

    def __init__(self, timeline: Timeline, labels: StageLabels, rows: CheckpointRows) -> None:
        super().__init__(timeline, labels)
        self._rows = rows

    def __enter__(self) -> Self:
        super().__enter__()
        self._rows.begin_saving()
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._rows.await_saving()
        super().__exit__(kind, error, traceback)
