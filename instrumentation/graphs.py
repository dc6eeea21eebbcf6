"""CUDA graphs. What the recorder launches during a capture is replayed with the rest, and no Python runs then."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import torch

from moescope.instrumentation import torch_private
from moescope.instrumentation.patching import wrap
from moescope.instrumentation.stamps import StampLog, Stamps
from moescope.instrumentation.timing import ASIDES, COMPUTE, UNTIMED

if TYPE_CHECKING:
    from moescope.instrumentation.recorder import Recorder


@dataclass(slots=True)
class Graph:
    """What happened while one was captured."""

    counts_tokens: bool = False
    after_replay: list[Callable[[], None]] = field(default_factory=list)  # Such as the end of a step.


class GraphWatcher:
    def __init__(self, recorder: "Recorder") -> None:
        self.capturing: Graph | None = None
        self.before_replay: Callable[[], None] = lambda: None  # Of a graph that counts tokens.
        self._recorder, self._timeline = recorder, recorder.timeline
        self._graphs: WeakKeyDictionary[Any, Graph] = WeakKeyDictionary()
        self._stamps: Stamps | None = None
        self._graphed_calls = 0
        wrap(recorder.on_close, torch.cuda.CUDAGraph, "capture_begin", self._begin_capture)
        wrap(recorder.on_close, torch.cuda.CUDAGraph, "capture_end", self._end_capture)
        wrap(recorder.on_close, torch.cuda.CUDAGraph, "replay", self._replay)

    def begin_step(self) -> None:
        if self._stamps:
            self._stamps.cursor().zero_()

    def copy_stamps(self) -> StampLog | None:
        return self._stamps.copy() if self._stamps else None

    def _begin_capture(self, original: Callable[..., Any], graph: Any, *args: Any, **kwargs: Any) -> Any:
        self._recorder.attempt(self._prepare)
        result = original(graph, *args, **kwargs)
        self.capturing, self._graphed_calls = Graph(), self._recorder.routing.graphed_calls
        self._timeline.clock.in_graph = True
        self._timeline.follow(self._timeline.is_sampled, self._timeline.memory, self._stamps)
        return result

    def _prepare(self) -> None:
        for tally in self._recorder.routing.tallies.values():
            tally.prepare_for_graphs()
        if self._stamps is None and self._recorder.job.on_gpu:
            self._stamps = Stamps(self._recorder.job.device)

    def _end_capture(self, original: Callable[..., Any], graph: Any, *args: Any, **kwargs: Any) -> Any:
        captured, self.capturing, self._timeline.clock.in_graph = self.capturing, None, False
        self._timeline.follow(self._timeline.is_sampled, self._timeline.memory, None)
        if captured:
            captured.counts_tokens = self._recorder.routing.graphed_calls > self._graphed_calls
            self._recorder.attempt(self._graphs.__setitem__, graph, captured)
        return original(graph, *args, **kwargs)

    def _replay(self, original: Callable[..., Any], graph: Any) -> Any:
        recorder, timeline, captured = self._recorder, self._timeline, self._graphs.get(graph)
        if captured is None or not (captured.counts_tokens or captured.after_replay):
            return original(graph)
        if captured.counts_tokens and (timeline.part in ASIDES or torch_private.in_backward()):
            return self._replay_uncounted(original, graph)
        if captured.counts_tokens:
            recorder.attempt(self.before_replay)
        if timeline.part is UNTIMED:
            recorder.attempt(timeline.enter, graph, COMPUTE if captured.counts_tokens else "optimizer")
        result = original(graph)
        recorder.attempt(timeline.leave, graph)
        for action in captured.after_replay:
            recorder.attempt(action)
        return result

    def _replay_uncounted(self, original: Callable[..., Any], graph: Any) -> Any:
        """The graph of a training pass also serves its recomputation, or an evaluation."""
        buffers = [buffer for tally in self._recorder.routing.tallies.values() for buffer in tally.buffers()]
        buffers += [self._stamps.cursor()] if self._stamps else []
        before = [buffer.clone() for buffer in buffers]
        result = original(graph)
        for buffer, values in zip(buffers, before, strict=True):
            buffer.copy_(values)
        return result
