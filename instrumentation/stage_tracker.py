"""The stage that an attached model is in, forward and backward.

Forward, the stage changes where a boundary's call begins and ends. Autograd runs its nodes in the reverse of the order
in which they were made. So a hook on the node that made a stage's last tensor fires as that stage's backward begins.
Nothing is added to the graph, and no gradient changes.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor

from moescope.instrumentation import torch_private
from moescope.instrumentation.memory import StageLabels
from moescope.instrumentation.recorder import Recorder
from moescope.instrumentation.timing import Span

WHOLE_LAYER = "layer"  # On a step that is not timed, backward shows only its layer, for the heartbeat.
_CLAIMED = "moescope"  # In a node's metadata: an earlier stage made it.
_AROUND_EXPERTS = {"f": ("dispatch", "combine"), "b": ("combine", "dispatch")}


class StageTracker:
    def __init__(self, recorder: Recorder, has_exchange: bool, guard: Callable[..., Callable[..., None]]) -> None:
        self.is_detailed = False  # Whether this step is timed, or a profiler listens.
        self.timed_by_loop: set[str] = set()  # Stages that would otherwise be counted twice.
        self.place: StageLabels | None = None
        self.backward_microbatch: int | None = None  # Of the backward pass in progress, for what it recomputes.
        self._recorder, self._has_exchange = recorder, has_exchange
        self._span: Span | None = None
        self._enter_backward, self._leave_backward = guard(self._on_node), guard(self.reset)
        self._awaits_end = False

    def switch(self, place: StageLabels | None) -> None:
        """End the current stage, and begin the one at `place`."""
        if place and not self._has_exchange and place[2] in ("dispatch", "combine"):
            place = (place[0], place[1], "mlp", place[3])  # Sorting tokens on one rank is the experts' own work.
        if place and place[2] in self.timed_by_loop:
            place = None
        if place == self.place:
            return
        previous, span, self.place, self._span = self.place, self._span, place, None
        if span and previous:
            span.__exit__(None, None, None)
            self._mark_empty_exchange(previous, 1)
        if place:
            self._mark_empty_exchange(place, 0)
            microbatch, layer, stage, phase = place
            self._span = Recorder.stage(self._recorder, stage, layer, phase, microbatch).__enter__()

    def discard(self) -> None:
        """End the current stage without a row."""
        if self._span:
            self._span.start = None
        self.reset()

    def fail(self) -> None:
        """End the current stage as one that raised, so that a crash is reported in it."""
        span, self.place, self._span = self._span, None, None
        if span:
            span.__exit__(Exception, Exception(), None)

    def reset(self) -> None:
        self._awaits_end = False
        self.switch(None)

    def claim(self, values: Any, microbatch: int | None, layer: int | None, stage: str | None) -> None:
        """Have backward enter a stage when it reaches what made these tensors, unless an earlier stage made them."""
        for value in _shallow(values):
            node: Any = value.grad_fn if isinstance(value, Tensor) else None
            if node is not None and _CLAIMED not in node.metadata:
                node.metadata[_CLAIMED] = True
                node.register_prehook(_BackwardHook(self._enter_backward, microbatch, layer, stage))

    def _on_node(self, microbatch: int | None, layer: int | None, stage: str | None, phase: str) -> None:
        if not self._recorder.in_step:
            return
        if not self._awaits_end:
            self._awaits_end = True
            torch_private.after_backward(self._leave_backward)
        self.backward_microbatch = microbatch
        self.switch(None if stage is None else (microbatch, layer, stage, phase))

    def _mark_empty_exchange(self, place: StageLabels, side: int) -> None:
        """As in moescope's trainer, a rank that holds all the experts has an empty dispatch and combine."""
        microbatch, layer, stage, phase = place
        if stage == "mlp" and self.is_detailed and not self._has_exchange and phase in _AROUND_EXPERTS:
            with Recorder.stage(self._recorder, _AROUND_EXPERTS[phase][side], layer, phase, microbatch):
                pass


class _BackwardHook:
    __slots__ = ("_enter", "_has_run", "_place")

    def __init__(self, enter: Callable[..., None], *place: int | str | None) -> None:
        self._enter, self._place, self._has_run = enter, place, False

    def __call__(self, gradients: object) -> None:
        # A zero-bubble schedule runs a node again, for the weights' gradients.
        self._enter(*self._place, "w" if self._has_run else "b")
        self._has_run = True


def _shallow(values: Any) -> Iterable[Any]:
    if isinstance(values, Mapping):
        return values.values()
    return values if isinstance(values, tuple | list) else (values,)
