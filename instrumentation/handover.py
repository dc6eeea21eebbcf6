"""Steps that the host has ended, waiting until the device has run them. Then they go to the background thread."""

import time
from collections import deque
from collections.abc import Callable

from moescope.instrumentation.background.step_tables import StepRecord
from moescope.instrumentation.clocks import CudaClock, HostClock, Mark, to_numpy
from moescope.instrumentation.timing import Window

DEVICE_WAIT_S = 120  # How long a flush waits for the device to run the steps that the host has ended.


class Handover:
    def __init__(self, clock: HostClock | CudaClock, submit: Callable[[StepRecord], None]) -> None:
        self._clock, self._submit = clock, submit
        self._waiting: deque[tuple[StepRecord, Window | None, list[Mark], bool]] = deque()
        self._last_end_ns: int | None = None

    def add(self, record: StepRecord, window: Window | None = None, is_tail: bool = False) -> None:
        """Of the window after the job's last step, only checkpoints and evaluation are kept, as that step's."""
        marks = [*(window.marks() if window else ()), self._clock.mark()]
        self._waiting.append((record, window, marks, is_tail))
        self.poll()

    def poll(self, wait_s: float = 0) -> None:
        deadline = time.monotonic() + wait_s
        while self._waiting and not self._clock.is_capturing():
            if all(map(self._clock.has_passed, reversed(self._waiting[0][2]))):
                self._hand_over(*self._waiting.popleft())
            elif time.monotonic() < deadline:
                time.sleep(0.001)
            else:
                return

    def _hand_over(self, record: StepRecord, window: Window | None, marks: list[Mark], is_tail: bool) -> None:
        if window:
            read = self._clock.reader(marks)
            start_ns = read(window.switches[0][0]) if self._last_end_ns is None else self._last_end_ns
            part_ns, self._last_end_ns = window.part_ns(read, start_ns)
            if is_tail:
                record.part_ns = {part: part_ns[part] for part in ("checkpoint", "eval") if part in part_ns}
            else:
                record.part_ns, record.end_ns, record.gc_ns = part_ns, self._last_end_ns, window.gc_ns
                record.stages = [span.row(read) for span in window.spans] if record.is_sampled else []
                record.copied_ns = read(marks[-1])
        for name in ("given", "means", "routing", "stamps", "rollouts"):
            setattr(record, name, to_numpy(getattr(record, name)))
        self._submit(record)
