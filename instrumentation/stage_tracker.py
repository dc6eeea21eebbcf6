"""The stage that an attached model is in, forward and backward.

Forward, the stage changes where a boundary's call begins and ends. Autograd runs its nodes in the reverse of the order
in which they were made. So a hook on the node that made a stage's last tensor fires as that stage's backward begins.
Nothing is added to the graph, and no gradient changes.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor

from moescope.instrumentation import torch_private
from moescope.instrumentation.labels import STAGE, StageLabels
from moescope.instrumentation.recorder import Recorder
from moescope.instrumentation.timing import Span

WHOLE_LAYER = "layer"  # On a step that is not timed, backward shows only its layer, for the heartbeat.
_CLAIMED = "moescope"  # In a node's metadata: an earlier stage made it.
_BEFORE_EXPERTS = {"f": "dispatch", "b": "combine"}  # The exchange on each side of `mlp`, by phase.
_AFTER_EXPERTS = {"f": "combine", "b": "dispatch"}


class StageTracker:
    def __init__(self, recorder: Recorder, has_exchange: bool, guard: Callable[..., Callable[..., None]]) -> None:
        self.is_detailed = False  # Whether this step is timed, or a profiler listens.
        self.timed_by_loop: set[str] = set()  # Stages that would otherwise be counted twice.
        self.labels: StageLabels | None = None
        self.backward_microbatch: int | None = None  # Labels what the running backward pass recomputes.
        self._recorder, self._has_exchange = recorder, has_exchange
        self._span: Span | None = None
        self._enter_backward, self._leave_backward = guard(self._on_node), guard(self.reset)
        self._awaits_end = False

    def switch(self, labels: StageLabels | None) -> None:
        """End the current stage, and begin the one with these labels."""
        if labels and not self._has_exchange and labels[STAGE] in ("dispatch", "combine"):
            microbatch, layer, _, phase = labels
            labels = (microbatch, layer, "mlp", phase)  # Sorting tokens on one rank counts as the experts' work.
        if labels and labels[STAGE] in self.timed_by_loop:
            labels = None
        if labels == self.labels:
            return
        previous, span, self.labels, self._span = self.labels, self._span, labels, None
        if span and previous:
            span.__exit__(None, None, None)
            self._mark_empty_exchange(previous, _AFTER_EXPERTS)
        if labels:
            self._mark_empty_exchange(labels, _BEFORE_EXPERTS)
            microbatch, layer, stage, phase = labels
            self._span = Recorder.stage(self._recorder, stage, layer, phase, microbatch).__enter__()

    def discard(self) -> None:
        """End the current stage without a row."""
        if self._span:
            self._span.start = None
        self.reset()

    def fail(self) -> None:
        """End the current stage as one that raised, so that a crash is reported in it."""
        span, self.labels, self._span = self._span, None, None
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

    def _mark_empty_exchange(self, labels: StageLabels, exchange_by_phase: dict[str, str]) -> None:
        """As in moescope's trainer, a rank that holds all the experts has an empty dispatch and combine."""
        microbatch, layer, stage, phase = labels
        if stage == "mlp" and self.is_detailed and not self._has_exchange and phase in exchange_by_phase:
            with Recorder.stage(self._recorder, exchange_by_phase[phase], layer, phase, microbatch):
                pass


class _BackwardHook:
    __slots__ = ("_enter", "_has_run", "_labels")

    def __init__(self, enter: Callable[..., None], *labels: int | str | None) -> None:
        self._enter, self._labels, self._has_run = enter, labels, False

    def __call__(self, gradients: object) -> None:
        # A zero-bubble schedule runs a node again, for the weights' gradients.
        self._enter(*self._labels, "w" if self._has_run else "b")
        self._has_run = True


def _shallow(values: Any) -> Iterable[Any]:
    if isinstance(values, Mapping):
        return values.values()
    return values if isinstance(values, tuple | list) else (values,)
