"""Stages. Each is a named range, moves the rank's position, adds to a part of its step, and if sampled is a row."""

import re
import time
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, NamedTuple, Self

from moescope.instrumentation import ranges
from moescope.instrumentation.clocks import CudaClock, HostClock, Mark, Read
from moescope.instrumentation.labels import COMM_STAGES, GC_STAGE, Label, StageLabels
from moescope.instrumentation.memory import MemoryTracker
from moescope.instrumentation.position import PositionTracker, encode
from moescope.instrumentation.stamps import Stamps

MIN_GC_PAUSE_NS = 200_000  # Young-generation collections are frequent, and take microseconds.
MAX_MARKS = 500_000  # In a step that never ends, the rest goes untimed.

COMPUTE, UNTIMED = "compute", "untimed"
ASIDES = ("checkpoint", "eval", "rollout")  # No stage inside these is timed, and no token counted.
_WAITING = ("comm", "data")  # No compute happens in these parts.
_PART_BY_NAME = {
    "checkpoint": "checkpoint|ckpt|save", "eval": "eval|validat", "rollout": "rollout|generat",
    "data": "^data", "optimizer": "^optim", UNTIMED: "^capture$",
}  # fmt: skip


class StageRow(NamedTuple):
    labels: StageLabels
    start_ns: int
    end_ns: int
    blocked_ns: int


class Bookmark(NamedTuple):
    """A moment of the timeline, and how much it held then."""

    mark: Mark
    part: str
    switches: int
    spans: int


class Window(NamedTuple):
    """The timeline of one step."""

    switches: list[tuple[Mark, str]]  # Where each part began. The last is the step's end.
    spans: list["TimedSpan"]
    gc_ns: int

    def marks(self) -> list[Mark]:
        waits = (mark for span in self.spans for wait in span.waits for mark in wait)
        ends = (mark for span in self.spans for mark in (span.start, span.end))
        return [*waits, *ends, *(mark for mark, _ in self.switches)]

    def part_ns(self, read: Read, start_ns: int) -> tuple[dict[str, int], int]:
        """The time in each part since `start_ns`, where the step before ended, and this one's end."""
        totals: dict[str, int] = {}
        since, current = start_ns, self.switches[0][1]
        for mark, part in self.switches[1:]:
            now = max(read(mark), since)  # Marks on different streams need not be in order.
            totals[current] = totals.get(current, 0) + now - since
            since, current = now, part
        return totals, since


class Timeline:
    """All of a rank's time since its last step ended."""

    def __init__(self, clock: HostClock | CudaClock, position: PositionTracker) -> None:
        self.clock, self.position = clock, position
        self.is_sampled = self.is_detailed = False  # The second: whether a stage needs more than a Span.
        self.memory: MemoryTracker | None = None
        self.stamps: Stamps | None = None  # Set while a CUDA graph is captured.
        self.compute_stream: object = clock.current_stream()  # None if stages may compute on any stream.
        self.part = UNTIMED
        self.spans: list[TimedSpan] = []
        self.quick_span = lru_cache(maxsize=1 << 16)(partial(Span, self))
        self._switches: list[tuple[Mark, str]] = [(clock.mark(), UNTIMED)]
        self._open: list[tuple[object, str]] = []  # What has entered a part, innermost last.
        self._gc_ns = 0
        self._gc_start: tuple[int, ranges.Range | None] = (0, None)

    def follow(self, is_sampled: bool, memory: MemoryTracker | None, stamps: Stamps | None) -> None:
        self.is_sampled, self.memory, self.stamps = is_sampled, memory, stamps
        self.is_detailed = is_sampled or memory is not None or stamps is not None

    def switch(self, part: str) -> None:
        if len(self._switches) >= MAX_MARKS:
            part, self.is_sampled = UNTIMED, False
        if part != self.part:
            self.part = part
            if (mark := self.clock.mark()) is not None:
                self._switches.append((mark, part))

    def enter(self, owner: object, part: str) -> None:
        """Begin a part, unless it runs beside compute or inside an aside."""
        is_beside = self.compute_stream is not None and self.clock.current_stream() != self.compute_stream
        if not (is_beside or self.part in ASIDES):
            self._open.append((owner, part))
            self.switch(part)

    def leave(self, owner: object) -> None:
        opened = self._open
        if opened and opened[-1][0] is owner:
            opened.pop()
        elif any(entry[0] is owner for entry in opened):
            self._open = [entry for entry in opened if entry[0] is not owner]
        else:
            return
        self.rest()

    def rest(self) -> None:
        self.switch(self._open[-1][1] if self._open else UNTIMED)

    def leave_all(self) -> None:
        self._open = []
        self.rest()

    def bookmark(self) -> Bookmark:
        return Bookmark(self.clock.mark(), self.part, len(self._switches), len(self.spans))

    def relabel(self, since: Bookmark, part: str) -> None:
        """All since that moment turns out to have been this aside, or untimed."""
        now = self.clock.mark()
        self._switches[since.switches :] = [(since.mark, part), (now, self.part)]
        del self.spans[since.spans :]
        if self.is_sampled and part in ASIDES:
            aside = TimedSpan(self, (None, None, part, None))
            aside.start, aside.end = since.mark, now
            self.spans.append(aside)

    def cut(self, at: Bookmark) -> Window:
        """End a step's window at that moment. What has happened since belongs to the next."""
        boundary = (at.mark, at.part)
        window = Window([*self._switches[: at.switches], boundary], self.spans[: at.spans], self._gc_ns)
        self._switches, self.spans = [boundary, *self._switches[at.switches :]], self.spans[at.spans :]
        self._gc_ns = 0
        return window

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
        self._gc_ns += end - (start or end)
        if self.is_sampled and start and end - start >= MIN_GC_PAUSE_NS and self.part not in ASIDES:
            pause = TimedSpan(self, (None, None, GC_STAGE, None))
            pause.start, pause.end, pause.blocks = start, end, True
            self.spans.append(pause)


class Span:
    """A stage that leaves no row, as in most steps. A small model opens a thousand in a step, so they are reused.

    On a GPU each change of part costs an event. So there the model's stages are all `compute`, with their gaps.
    """

    __slots__ = ("_encoded", "_is_fine", "_position", "_timeline", "_wait", "labels", "part")

    def __init__(self, timeline: Timeline, labels: StageLabels) -> None:
        _, layer, stage, _ = labels
        self._timeline, self._position, self.labels = timeline, timeline.position, labels
        self._encoded, self.part = encode(labels), _part_of(stage, layer is not None)
        is_in_model = stage in ("embed", "head") or (layer is not None and stage != "pipeline")
        self._is_fine = is_in_model and isinstance(timeline.clock, CudaClock)
        self._wait: SpanWait | None = None

    def __enter__(self) -> Self:
        self._position.enter(self.labels, self._encoded)
        if not self._is_fine:
            self._timeline.enter(self, self.part)
        elif self._timeline.part is UNTIMED:
            self._timeline.switch(COMPUTE)
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._position.leave(self.labels, error)
        if not self._is_fine:
            self._timeline.leave(self)

    def until(self, work: Any) -> None:
        """Let the stage last until `work`, an asynchronous collective or a future, completes."""

    def waiting(self) -> "SpanWait":
        """Wrap the call in which compute blocks on this stage."""
        self._wait = self._wait or SpanWait(self)
        return self._wait


class SpanWait:
    __slots__ = ("_span",)

    def __init__(self, span: Span) -> None:
        self._span = span

    def __enter__(self) -> None:
        span = self._span
        span._position.wait(span.labels, span._encoded)
        if not span._is_fine:
            span._timeline.enter(self, "data" if span.part == "data" else "comm")

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        span = self._span
        span._position.leave(span.labels, error)
        if not span._is_fine:
            span._timeline.leave(self)


class TimedSpan(Span):
    """One execution of a stage that is timed, followed for memory, or named for a profiler."""

    __slots__ = ("_range", "_stamps", "blocks", "completed", "end", "outlives", "start", "waits")

    def __init__(self, timeline: Timeline, labels: StageLabels) -> None:
        super().__init__(timeline, labels)
        self.start: Mark = None
        self.end: Mark = None
        self.completed: int | None = None
        self.blocks = self.outlives = False
        self.waits: tuple[tuple[Mark, Mark], ...] = ()

    def __enter__(self) -> Self:
        timeline = self._timeline
        is_timed = timeline.part not in ASIDES
        is_named = ranges.listening() and self.part is not UNTIMED  # A capture's own range begins inside that stage.
        self._range = ranges.Range(_name(self.labels)) if is_named else None
        self._stamps = timeline.stamps if is_timed else None
        super().__enter__()
        if timeline.memory:
            timeline.memory.enter(self.labels)
        if self._stamps:
            self._stamps.stamp(self.labels, is_end=False)
        elif is_timed and timeline.is_sampled:
            self.blocks = self.part in _WAITING and timeline.clock.current_stream() == timeline.compute_stream
            self.start = timeline.clock.mark()
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        timeline = self._timeline
        if self._stamps and timeline.stamps:
            self._stamps.stamp(self.labels, is_end=True)
        elif self.start is not None and (end := timeline.clock.mark()) is not None:
            self.end = end
            timeline.spans.append(self)
        if timeline.memory and error is None:
            timeline.memory.leave(self.labels)
        super().__exit__(kind, error, traceback)
        if self._range:
            self._range.close()

    def until(self, work: Any) -> None:
        """Where the moment of completion cannot be had, the stage lasts until the wait for it ends."""
        self.outlives = True
        if isinstance(self.start, int):
            with suppress(RuntimeError):  # gloo's sends and receives have no future.
                future = work.get_future() if hasattr(work, "get_future") else work
                future.add_done_callback(self._complete)

    def waiting(self) -> "TimedWait":
        return TimedWait(self)

    def row(self, read: Read) -> StageRow:
        start, end = read(self.start), read(self.end)
        waits = [(read(began), read(ended)) for began, ended in self.waits]
        blocked = (end - start if self.blocks else 0) + sum(ended - began for began, ended in waits)
        # The callback needs the interpreter's lock, so it can come after the wait has ended.
        endings = [ended for _, ended in waits[-1:]] + ([self.completed] if self.completed else [])
        return StageRow(self.labels, start, max(end, min(endings)) if self.outlives and endings else end, blocked)

    def _complete(self, future: object) -> None:
        self.completed = time.monotonic_ns()


class TimedWait(SpanWait):
    __slots__ = ("_range", "_start")
    _span: TimedSpan

    def __enter__(self) -> None:
        span = self._span
        self._range = ranges.Range(_name(span.labels) + " wait=1") if ranges.listening() else None
        super().__enter__()
        self._start = None if span.start is None else span._timeline.clock.mark()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        span = self._span
        if self._start is not None and (end := span._timeline.clock.mark()) is not None:
            span.waits += ((self._start, end),)
        super().__exit__(kind, error, traceback)
        if self._range:
            self._range.close()


@lru_cache(maxsize=1 << 12)
def _part_of(stage: str, in_layer: bool) -> str:
    """Which of schema.STEP_PARTS a stage's time goes to. A loop may name its own stages."""
    if stage in COMM_STAGES:
        return "comm"
    named = (part for part, pattern in _PART_BY_NAME.items() if re.search(pattern, stage.lower()))
    return COMPUTE if in_layer else next(named, COMPUTE)


def is_waiting(labels: StageLabels) -> bool:
    _, layer, stage, _ = labels
    return _part_of(stage, layer is not None) in _WAITING


@lru_cache(maxsize=1 << 16)
def _name(labels: StageLabels) -> str:
    microbatch, layer, stage, phase = labels
    return str(Label(microbatch=microbatch, layer=layer, stage=stage, phase=phase))
