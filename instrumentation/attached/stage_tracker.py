"""The stage that an attached model is in, forward and backward.

Forward, the stage changes where a boundary's call begins and ends. Autograd runs its nodes in the reverse of the order
in which they were made. So a hook on the node that made a stage's last tensor fires as that stage's backward begins.
Nothing is added to the graph, and no gradient changes.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from moescope.instrumentation import ranges, torch_private
from moescope.instrumentation.labels import STAGE, StageLabels
from moescope.instrumentation.recorder import Recorder
from moescope.instrumentation.timing import Span, TimedSpan

WHOLE_LAYER = "layer"  # On a GPU's step that is not timed, backward shows only its layer, for the heartbeat.
_CLAIMED = "moescope"  # In a node's metadata: an earlier stage made it.
_BEFORE_EXPERTS = {"f": "dispatch", "b": "combine"}  # The exchange on each side of `mlp`, by phase.
_AFTER_EXPERTS = {"f": "combine", "b": "dispatch"}


class Interruption(NamedTuple):
    interrupted: StageLabels | None
    held: Span | None  # The stage, if nothing inside it is timed.


class StageTracker:
    def __init__(self, recorder: Recorder, has_exchange: bool, guard: Callable[..., Callable[..., None]]) -> None:
        self.timed_by_loop: set[str] = set()  # Stages that would otherwise be counted twice.
        self.is_off = False
        self.labels: StageLabels | None = None
        self.held: str | None = None  # A stage inside which no other is timed.
        self.backward_microbatch: int | None = None  # Labels what the running backward pass recomputes.
        self.recomputing: list[StageLabels | None] = []  # The stages of backward that a recomputation has interrupted.
        self.backward_nodes = 0  # Counts those of the model that backward has reached.
        self.after_backward: StageLabels | None = None  # The stage from its last node until it returns.
        self._recorder, self._timeline, self._has_exchange = recorder, recorder.timeline, has_exchange
        self.on_backward: Callable[[], None] = lambda: None
        self._span: Span | None = None
        self._enter_backward, self._leave_backward = guard(self.enter_backward), guard(self._end_backward)
        self._awaits_end = False

    @property
    def is_detailed(self) -> bool:
        """Whether backward is split into stages. On a CPU that costs next to nothing."""
        return self._timeline.is_detailed or not self._recorder.job.on_gpu or ranges.listening()

    def switch(self, labels: StageLabels | None) -> None:
        """End the current stage, and begin the one with these labels."""
        if labels and not self._has_exchange and labels[STAGE] in ("dispatch", "combine"):
            microbatch, layer, _, phase = labels
            labels = (microbatch, layer, "mlp", phase)  # Sorting tokens on one rank counts as the experts' work.
        if labels and self._is_left_out(labels):
            labels = None
        if labels == self.labels:
            return
        previous, span, self.labels, self._span = self.labels, self._span, labels, None
        if span and previous:
            span.__exit__(None, None, None)
            self._mark_empty_exchange(previous, _AFTER_EXPERTS)
        if labels:
            self._mark_empty_exchange(labels, _BEFORE_EXPERTS)
            self._span = self.open(labels)

    def open(self, labels: StageLabels) -> Span:
        microbatch, layer, stage, phase = labels
        return Recorder.stage(self._recorder, stage, layer, phase, microbatch).__enter__()

    def interrupt(self, labels: StageLabels, hold: bool = False) -> Interruption | None:
        """Begin a stage inside the current one, which goes on at `resume`. None if it is not timed."""
        if self.held or labels[STAGE] in self.timed_by_loop:
            return None
        interrupted = self.labels
        self.switch(None if hold else labels)
        self.held = labels[STAGE] if hold else None
        return Interruption(interrupted, self.open(labels) if hold else None)

    def resume(self, interruption: Interruption | None, error: BaseException | None = None) -> None:
        if interruption is None:
            return
        if interruption.held:
            self.switch(None)
            self.held = None
            interruption.held.__exit__(None, error, None)
        if error is not None and not isinstance(error, StopIteration):
            self.fail()
        elif interruption.interrupted:
            self.switch(interruption.interrupted)
        else:
            self.rest()

    def discard(self) -> None:
        """End the current stage without a row."""
        if isinstance(self._span, TimedSpan):
            self._span.start = None
        self.rest()

    def fail(self) -> None:
        """End the current stage as one that raised, so that a crash is reported in it."""
        span, self.labels, self._span = self._span, None, None
        if span:
            span.__exit__(Exception, Exception(), None)

    def rest(self) -> None:
        self.switch(None)
        self._timeline.rest()

    def reset(self) -> None:
        self._awaits_end = False
        self.rest()

    def claim(self, values: Any, microbatch: int | None, layer: int | None, stage: str | None) -> None:
        """Have backward enter a stage when it reaches what made these tensors, unless an earlier stage made them."""
        for tensor in tensors_in(values):
            node: Any = tensor.grad_fn
            if node is not None and _CLAIMED not in node.metadata:
                node.metadata[_CLAIMED] = True
                node.register_prehook(_BackwardHook(self._enter_backward, microbatch, layer, stage))

    def enter_backward(self, microbatch: int | None, layer: int | None, stage: str | None, phase: str) -> None:
        if not self._recorder.in_step:
            return
        if not self._awaits_end:
            self._awaits_end = True
            torch_private.after_backward(self._leave_backward)
        self.backward_microbatch = microbatch
        self.backward_nodes += 1
        self.on_backward()
        self.switch(None if stage is None else (microbatch, layer, stage, phase))

    def _end_backward(self) -> None:
        self.reset()
        self.switch(self.after_backward)

    def _is_left_out(self, labels: StageLabels) -> bool:
        is_held = self.held is not None and not self._timeline.clock.in_graph  # A graph's stages are timed in replays.
        return is_held or labels[STAGE] in self.timed_by_loop or (self.is_off and labels[3] is not None)

    def _mark_empty_exchange(self, labels: StageLabels, exchange_by_phase: dict[str, str]) -> None:
        """As in moescope's trainer, a rank that holds all the experts has an empty dispatch and combine."""
        microbatch, layer, stage, phase = labels
        is_wanted = self._timeline.is_detailed or ranges.listening()
        if stage == "mlp" and is_wanted and not self._has_exchange and phase in exchange_by_phase:
            self.open((microbatch, layer, exchange_by_phase[phase], phase)).__exit__(None, None, None)


class _BackwardHook:
    __slots__ = ("_enter", "_has_run", "_labels")

    def __init__(self, enter: Callable[..., None], *labels: int | str | None) -> None:
        self._enter, self._labels, self._has_run = enter, labels, False

    def __call__(self, gradients: object) -> None:
        # A zero-bubble schedule runs a node again, for the weights' gradients.
        self._enter(*self._labels, "w" if self._has_run else "b")
        self._has_run = True


def tensors_in(values: Any) -> list[Tensor]:
    """A call's arguments or outputs, without those that are nested."""
    if isinstance(values, Tensor):
        return [values]
    items = values if isinstance(values, tuple | list) else values.values() if isinstance(values, Mapping) else ()
    return [item for item in items if isinstance(item, Tensor)]
