"""Stages: each is a named range, and on a sampled step a row of `timing`."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc

from moescope.instrumentation import ranges, schema
from moescope.instrumentation.clocks import CudaClock, HostClock, Mark
from moescope.instrumentation.labels import COMM_STAGES, GC_STAGE, STAGE, Label, StageLabels
from moescope.instrumentation.memory import MemoryTracker
from moescope.instrumentation.position import PositionTracker

BLOCKING = frozenset((*COMM_STAGES, "data", GC_STAGE))  # No compute happens in these.
MIN_GC_PAUSE_NS = 200_000  # Young-generation collections are frequent, and take microseconds.


class StageTimeline:
    """Collects the spans of the step in progress."""

    def __init__(self, clock: HostClock | CudaClock, position: PositionTracker) -> None:
        self.clock, self.position = clock, position
        self.spans: list[Span] | None = None  # None unless the step is sampled.
        self.compute_stream: object = None
        self.memory: MemoryTracker | None = None
        self.untimed = lru_cache(maxsize=1 << 16)(partial(UntimedSpan, self))  # Cached by their labels.
        self._gc_start: tuple[int, ranges.Range | None] = (0, None)

    def begin(self, sampled: bool) -> None:
        self.spans = [] if sampled else None
        self.compute_stream = self.clock.current_stream()

    def end(self) -> "list[Span]":
        spans, self.spans = self.spans, None
        return spans or []

    def on_gc(self, moment: str, info: dict[str, int]) -> None:
        """For `gc.callbacks`. A garbage collection stops all threads, and is timed on the host even with a GPU."""
        if moment == "start":
            named = info["generation"] > 0 and ranges.listening()
            self._gc_start = (time.monotonic_ns(), ranges.Range(f"stage={GC_STAGE}") if named else None)
            return
        (start, opened), end = self._gc_start, time.monotonic_ns()
        self._gc_start = (0, None)
        if opened:
            opened.close()
        if (spans := self.spans) is not None and start and end - start >= MIN_GC_PAUSE_NS:
            pause = Span(self, (None, None, GC_STAGE, None))
            pause.start, pause.end, pause.blocks = start, end, True
            spans.append(pause)


class Span:
    """One execution of a stage. This is the hot path: a small model opens a thousand of these in a step."""

    __slots__ = ("_range", "_timeline", "blocks", "completed", "end", "labels", "outlives", "start", "waits")

    def __init__(self, timeline: StageTimeline, labels: StageLabels) -> None:
        self._timeline, self.labels = timeline, labels
        self.start: Mark = None
        self.end: Mark = None
        self.completed: Mark = None
        self.blocks = self.outlives = False
        self.waits: tuple[tuple[Mark, Mark], ...] = ()

    def __enter__(self) -> Self:
        timeline = self._timeline
        timeline.position.enter(self.labels)
        self._range = ranges.Range(_name(self.labels)) if ranges.listening() else None
        if timeline.memory:
            timeline.memory.enter(self.labels)
        if timeline.spans is not None:
            self.blocks = self.labels[STAGE] in BLOCKING and timeline.clock.current_stream() == timeline.compute_stream
            self.start = timeline.clock.mark()
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        timeline = self._timeline
        if self.start is not None and (spans := timeline.spans) is not None:
            self.end = timeline.clock.mark()
            spans.append(self)
        if timeline.memory and error is None:
            timeline.memory.leave(self.labels)
        timeline.position.leave(self.labels, failed=error is not None)
        if self._range:
            self._range.close()

    def until(self, work: Any) -> None:
        """Let the stage last until `work`, an asynchronous collective or a future, completes.

        Where the moment of completion cannot be had, the stage lasts until the wait for it ends.
        """
        self.outlives = True
        if self.start is not None and isinstance(self._timeline.clock, HostClock):
            with suppress(RuntimeError):  # gloo's sends and receives have no future.
                future = work.get_future() if hasattr(work, "get_future") else work
                future.add_done_callback(self._complete)

    def waiting(self) -> "SpanWait":
        """Wrap the call in which compute blocks on this stage."""
        return SpanWait(self, self._timeline)

    def _complete(self, future: object) -> None:
        self.completed = time.monotonic_ns()


class UntimedSpan(Span):
    """A stage of a step that is not sampled, while no profiler listens. It only keeps the rank's position."""

    __slots__ = ("_position",)

    def __init__(self, timeline: StageTimeline, labels: StageLabels) -> None:
        super().__init__(timeline, labels)
        self._position = timeline.position

    def __enter__(self) -> Self:
        self._position.enter(self.labels)
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._position.leave(self.labels, error is not None)


class SpanWait:
    __slots__ = ("_range", "_span", "_start", "_timeline")

    def __init__(self, span: Span, timeline: StageTimeline) -> None:
        self._span, self._timeline = span, timeline

    def __enter__(self) -> None:
        self._timeline.position.wait(self._span.labels)
        self._range = ranges.Range(_name(self._span.labels) + " wait=1") if ranges.listening() else None
        self._start = None if self._timeline.spans is None else self._timeline.clock.mark()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self._start is not None:
            self._span.waits += ((self._start, self._timeline.clock.mark()),)
        self._timeline.position.leave(self._span.labels, failed=error is not None)
        if self._range:
            self._range.close()


@lru_cache(maxsize=1 << 16)
def _name(labels: StageLabels) -> str:
    microbatch, layer, stage, phase = labels
    return str(Label(microbatch=microbatch, layer=layer, stage=stage, phase=phase))


def timing_rows(spans: list[Span], step: int, rank: int, read: Callable[[Mark], int], offset_ns: int) -> pa.Table:
    starts, ends, blocked = [], [], []
    for span in spans:
        start, end = read(span.start), read(span.end)
        waited = end - start if span.blocks else 0
        known = [span.completed] if span.completed else []
        for began, ended in span.waits:
            known.append(read(ended))
            waited += known[-1] - read(began)
        if span.outlives and known:
            # The callback needs the interpreter's lock, so it can come after the wait has ended.
            end = max(end, min(known[0], known[-1]) if span.completed else known[-1])
        starts.append(start + offset_ns)
        ends.append(end + offset_ns)
        blocked.append(waited)
    microbatches, layers, stages, phases = zip(*(span.labels for span in spans), strict=True)
    steps, ranks = [step] * len(spans), [rank] * len(spans)
    return schema.from_columns("timing", [steps, microbatches, layers, ranks, stages, phases, starts, ends, blocked])


def compute_ms(timing: pa.Table) -> float:
    """The time of a rank's step in the stages that wait for no peer."""
    rows = timing.filter(~pc.field("stage").isin(list(BLOCKING)))
    return (pc.sum(pc.subtract(rows["end_ns"], rows["start_ns"])).as_py() or 0) / 1e6
