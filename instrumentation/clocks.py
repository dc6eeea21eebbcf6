"""Timestamps on the host or on a CUDA stream. They cost the training thread almost nothing: the writer reads them."""

import threading
import time
from collections.abc import Callable
from typing import Any

import torch

Mark = Any  # Nanoseconds on the host's monotonic clock, or a CUDA event.


class HostClock:
    mark = staticmethod(time.monotonic_ns)
    current_stream = staticmethod(threading.get_ident)  # On a CPU, threads play the part of streams.

    def reader(self, last: Mark) -> Callable[[Mark], int]:
        return int


class CudaClock:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._idle = torch.cuda.Stream(device, priority=-1)

    def current_stream(self) -> torch.cuda.Stream:
        return torch.cuda.current_stream(self._device)

    def mark(self) -> Mark:
        return self._record(self.current_stream())

    def reader(self, last: Mark) -> Callable[[Mark], int]:
        """Wait for a step's last mark, and return what turns its marks into nanoseconds on the host's clock.

        Events only measure against each other, in single precision, so each step gets a fresh anchor.
        """
        torch.cuda.set_device(self._device)  # A new thread would otherwise make a context on device 0.
        last.synchronize()
        _, anchor_ns, anchor = min((self._anchor() for _ in range(3)), key=lambda attempt: attempt[0])
        last_ns = anchor_ns - round(last.elapsed_time(anchor) * 1e6)

        def read(mark: Mark) -> int:
            if isinstance(mark, int):
                return mark
            mark.synchronize()  # It may lie on a stream that the step did not wait for.
            return last_ns - round(mark.elapsed_time(last) * 1e6)

        return read

    def _anchor(self) -> tuple[int, int, Mark]:
        """Record an event on an idle stream. Returns the uncertainty of its host time, that time, and the event."""
        before = time.monotonic_ns()
        event = self._record(self._idle)
        event.synchronize()
        after = time.monotonic_ns()
        return after - before, (before + after) // 2, event

    def _record(self, stream: torch.cuda.Stream) -> Mark:
        event = torch.cuda.Event(enable_timing=True, blocking=True)  # Blocking: the writer sleeps and does not spin.
        event.record(stream)
        return event
