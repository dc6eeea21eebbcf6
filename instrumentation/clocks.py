"""Timestamps on the host or on a CUDA stream, and copies from the device. None of them makes the host wait.

Only the training thread calls CUDA. A call from another could abort the capture of a CUDA graph.
"""

import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

Mark = Any  # Nanoseconds on the host's monotonic clock, or a DeviceMark.
Read = Callable[[Mark], int]

DRIFT = 2e-5  # By how much a GPU's clock may run ahead of its host's.


class DeviceMark(NamedTuple):
    event: Any
    host_ns: int  # When it was queued. The device got to it then, or later.


class HostClock:
    mark = staticmethod(time.monotonic_ns)
    current_stream = staticmethod(threading.get_ident)  # On a CPU, threads play the part of streams.
    in_graph = False

    def is_capturing(self) -> bool:
        return self.in_graph

    def has_passed(self, mark: Mark) -> bool:
        return True

    def reader(self, marks: list[Mark]) -> Read:
        return int


class CudaClock:
    def __init__(self, device: torch.device) -> None:
        self.in_graph = False  # Whether a capture was seen to begin. One that began unseen shows only on its stream.
        self._device = device
        self._anchor: tuple[DeviceMark, int] | None = None  # An earlier mark, and its time on the host's clock.

    def current_stream(self) -> torch.cuda.Stream:
        return torch.cuda.current_stream(self._device)

    def is_capturing(self) -> bool:
        return self.in_graph or torch.cuda.is_current_stream_capturing()

    def mark(self) -> Mark:
        """None while a graph is captured, since nothing runs then."""
        if self.is_capturing():
            return None
        event, host_ns = torch.cuda.Event(enable_timing=True), time.monotonic_ns()
        event.record(self.current_stream())
        return DeviceMark(event, host_ns)

    def has_passed(self, mark: Mark) -> bool:
        return not isinstance(mark, DeviceMark) or mark.event.query()

    def reader(self, marks: list[Mark]) -> Read:
        """What turns these marks, which have all passed, into nanoseconds on the host's clock.

        Events only measure against each other. But none ran before it was queued, and one that found the device idle
        ran at once, so the latest start that any of them implies is the true one.
        """
        on_device = [mark for mark in marks if isinstance(mark, DeviceMark)]
        last = on_device[-1]
        before_last = {id(mark): round(mark.event.elapsed_time(last.event) * 1e6) for mark in on_device}
        bounds = [mark.host_ns + before_last[id(mark)] for mark in on_device]
        if self._anchor:
            earlier, earlier_ns = self._anchor
            bounds.append(earlier_ns + round(earlier.event.elapsed_time(last.event) * 1e6 * (1 - DRIFT)))
        last_ns = max(bounds)
        self._anchor = (last, last_ns)
        return lambda mark: mark if isinstance(mark, int) else last_ns - before_last[id(mark)]


def to_host(tensor: Tensor, is_awaited: bool, dtype: torch.dtype | None = None) -> Tensor:
    """A copy that the caller cannot alter. If `is_awaited`, it is only there once a later mark has passed."""
    return tensor.detach().to("cpu", dtype or tensor.dtype, non_blocking=is_awaited, copy=True)


def to_numpy(value: Any) -> Any:
    """Arrays in place of the tensors in a value. Even freeing pinned memory calls CUDA, so each is copied out."""
    match value:
        case Tensor():
            return np.array(value.numpy())
        case dict():
            return {key: to_numpy(item) for key, item in value.items()}
        case list():
            return [to_numpy(item) for item in value]
        case tuple() if hasattr(value, "_fields"):
            return type(value)(*map(to_numpy, value))
    return value
