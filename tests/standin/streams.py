"""Streams and events that track what is ordered after what, by vector clocks as in PyTorch's stream sanitizer.

Work runs at once, so its values are right whatever the code waits for. What would race on a GPU raises `Race`.
"""

import itertools
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

Clock = dict["Stream", int]  # For each stream, the last of its launches that is known to have finished.


class Race(AssertionError):
    """On a GPU, the result would depend on timing."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.stream: Stream | None = None
        self.clock: Clock = {}  # What this thread has waited for.


thread = _Thread()
streams: list["Stream"] = []
_numbers = itertools.count(7)  # CUPTI's number for the default stream.


def _advance(clock: Clock, other: Clock) -> None:
    for stream, launch in list(other.items()):
        if clock.get(stream, 0) < launch:
            clock[stream] = launch


class Event:
    on_record = staticmethod(lambda: None)
    on_sync = staticmethod(lambda name: None)

    def __init__(self, enable_timing: bool = False, blocking: bool = False, **_: object) -> None:
        self.enable_timing, self.clock, self.time_ns = enable_timing, {}, None

    def record(self, stream: "Stream | None" = None) -> None:
        self.clock, self.time_ns = dict((stream or current_stream()).clock), time.monotonic_ns()
        Event.on_record()

    def wait(self, stream: "Stream | None" = None) -> None:
        (stream or current_stream()).wait_event(self)

    def query(self) -> bool:
        _advance(thread.clock, self.clock)
        return True

    def synchronize(self) -> None:
        _advance(thread.clock, self.clock)
        Event.on_sync("cudaEventSynchronize")

    def elapsed_time(self, end: "Event") -> float:
        if not (self.enable_timing and end.enable_timing) or None in (self.time_ns, end.time_ns):
            raise RuntimeError("both events must be made with enable_timing=True, and recorded")
        return (end.time_ns - self.time_ns) / 1e6


class Stream:
    def __init__(self, device: object = None, priority: int = 0) -> None:
        self.priority, self.cuda_stream = priority, next(_numbers)
        self.clock: Clock = {}
        self.freed_in_use: list[Access] = []  # Uses of freed memory, which must end before this stream allocates.
        streams.append(self)

    def __repr__(self) -> str:
        return f"stream {self.cuda_stream}"

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: Event) -> None:
        _advance(self.clock, event.clock)

    def wait_stream(self, other: "Stream") -> None:
        self.wait_event(other.record_event())

    def synchronize(self) -> None:
        _advance(thread.clock, self.clock)
        Event.on_sync("cudaStreamSynchronize")

    def launch(self, name: str) -> "Access":
        self.clock[self] = self.clock.get(self, 0) + 1
        return Access(self, self.clock[self], name)

    def is_after(self, access: "Access") -> bool:
        """Whether what is launched on this stream now would start after that access has ended."""
        return self.clock.get(access.stream, 0) >= access.launch or access.has_ended()


DEFAULT = Stream()


def current_stream(device: object = None) -> Stream:
    return thread.stream or DEFAULT


def set_stream(stream: Stream) -> None:
    thread.stream = stream


@contextmanager
def use_stream(stream: Stream | None) -> Iterator[None]:
    before, thread.stream = thread.stream, stream or thread.stream
    try:
        yield
    finally:
        thread.stream = before


def synchronize(device: object = None) -> None:
    for stream in streams:
        _advance(thread.clock, stream.clock)
    Event.on_sync("cudaDeviceSynchronize")


class Access(NamedTuple):
    stream: Stream
    launch: int
    name: str

    def __str__(self) -> str:
        return f"{self.name} on {self.stream}"

    def has_ended(self) -> bool:
        """Whether this thread has waited for it."""
        return thread.clock.get(self.stream, 0) >= self.launch


class Block:
    """A storage's memory on the device. The caching allocator hands it out again on the stream that allocated it."""

    def __init__(self, size: int, stream: Stream) -> None:
        while stream.freed_in_use:
            if not stream.is_after(use := stream.freed_in_use.pop()):
                raise Race(f"{stream} may reuse a tensor that was freed with no record_stream, while {use} needs it")
        self.size, self.stream = size, stream
        self.recorded = {stream}  # By Tensor.record_stream. The allocator waits for these.
        self.last_write = stream.launch("its allocation")  # Until then the memory may have been another tensor's.
        self.last_uses: dict[Stream, Access] = {}

    def use(self, access: Access, writes: bool) -> None:
        for earlier in [self.last_write, *self.last_uses.values()] if writes else [self.last_write]:
            if not access.stream.is_after(earlier):
                verb = "writes" if writes else "reads"
                raise Race(f"{access} {verb} a tensor with no wait_event after {earlier}")
        self.last_uses[access.stream] = access
        if writes:
            self.last_write = access

    def free(self) -> None:
        for use in self.last_uses.values():
            if not any(stream.is_after(use) for stream in self.recorded):
                self.stream.freed_in_use.append(use)
