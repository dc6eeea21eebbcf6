"""Follow an attached model's forward passes: which of them count, their tokens and their loss."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from moescope.instrumentation import torch_private
from moescope.instrumentation.attached.generation import Generation
from moescope.instrumentation.attached.interception import Tensors, ignore
from moescope.instrumentation.attached.recorder import AttachedRecorder
from moescope.instrumentation.attached.stage_tracker import Interruption, tensors_in
from moescope.instrumentation.frameworks.layout import (
    Arguments,
    Chunk,
    EntryPoint,
    Loss,
    Tokens,
    first_tensor,
    losses_in,
)
from moescope.instrumentation.patching import called_from


@dataclass(slots=True)
class Pass:
    depth: int  # The index of the entry point that began it.
    microbatch: int | None  # None if it does not count, or not yet.
    tokens: Tokens = field(default_factory=Tokens)
    uncounted_stage: Interruption | None = None
    batches: dict[int, int | None] = field(default_factory=dict)  # Each one's index in the step, by its tokens.
    # Where only its backward will show whether it counts, or for which step: the counting that waits for that.
    postponed: list[Callable[[], None]] | None = None

    def now_or_in_backward(self, count: Callable[..., None], *tensors: Tensor | None) -> None:
        if self.postponed is not None:  # Compiled code reuses the tensors' memory.
            self.postponed.append(partial(count, *(None if one is None else one.detach().clone() for one in tensors)))
        elif self.microbatch is not None:
            count(*tensors)


class ForwardHooks:
    """The passes of one chunk."""

    def __init__(self, recorder: AttachedRecorder, chunk: Chunk) -> None:
        self.chunk = chunk
        self.current: Pass | None = None
        self.lone_passes: dict[int, Pass] = {}  # For layers that are called outside any pass.
        self.generation = Generation(recorder)
        self._recorder, self._stages = recorder, recorder.stages
        self._is_described = False
        self._last: Pass | None = None  # If its counting is postponed.
        self._count_postponed = recorder.interceptor.guard(self._on_backward)

    def install(self) -> None:
        interceptor = self._recorder.interceptor
        for depth, entry in enumerate(self.chunk.entries):
            begin, end = partial(self._begin_pass, depth), partial(self._end_pass, depth)
            interceptor.observe(entry.module, partial(_read_tokens, entry), begin, "before", keeps_tensors=True)
            interceptor.around(entry.module, None, ignore, partial(self._claim_outputs, depth), innermost=False)
            interceptor.observe(entry.module, partial(_read_loss, entry), end, "finally")
        self.generation.install(self.chunk.entries[0].module)

    def pass_of(self, layer: int) -> Pass | None:
        return self.current or self.lone_passes.get(layer)

    def new_pass(self, key: object, training: bool, depth: int = 0) -> Pass:
        recorder = self._recorder
        # Before its first microbatch, a stage of torch.distributed.pipelining runs the model on made-up inputs.
        is_inferring_shapes = not recorder.state.passes[key] and called_from("inference", "pipelining")
        if is_inferring_shapes or not recorder.begin_pass(training):
            return Pass(depth, None)
        return Pass(depth, recorder.next_microbatch(key))

    def watch_output(self, layer: int, output: Any) -> None:
        """For the first layer that shows a NaN, and for the sizes of what the experts are sent."""
        recorder, hidden = self._recorder, first_tensor(output)
        if hidden is None or not recorder.routing.tallies:
            return
        hidden = torch_private.local_part(hidden)
        recorder.routing.tally(hidden.device).watch(layer, hidden, recorder.timeline.clock.is_capturing())
        if not self._is_described:
            self._is_described, grid = True, self.current.tokens.grid if self.current else None
            sizes = {"hidden_size": hidden.shape[-1], "activation_bytes": hidden.element_size()}
            length = hidden.shape[-2] if grid is None else grid.shape[1]
            recorder.describe("sizes", sizes | recorder.layout.read_sizes(length))

    def on_compiled_backward(self) -> None:
        """It does not show whose it is, and is taken for the last pass's."""
        if self._last:
            self._on_backward(self._last)

    def _begin_pass(self, depth: int, tensors: Tensors, has_gradients: bool) -> None:
        if torch_private.in_backward():
            return
        if self.current is None or depth <= self.current.depth:  # Otherwise the pass has reached an inner entry.
            if self.current:  # Compiled code raised, and told nobody.
                self._recorder.end_uncounted_pass(self.current.uncounted_stage, None)
            self._stages.reset()
            self._stages.recomputing.clear()
            self.current = self._open(depth, has_gradients)
            self._last = None if self.current.postponed is None else self.current
        given = zip(Tokens(*tensors), self.current.tokens, strict=True)
        self.current.tokens = Tokens(*(outer if inner is None else inner for inner, outer in given))
        self.current.batches = {}  # A wrapper may call its model twice, with other sequences.

    def _open(self, depth: int, has_gradients: bool) -> Pass:
        """A loop may train in eval mode, as `from_pretrained` leaves a model, or evaluate with gradients on."""
        recorder, chunk, in_eval_mode = self._recorder, self.chunk, not self.chunk.entries[depth].module.training
        recorder.trains_in_eval_mode &= in_eval_mode
        opened = self.new_pass(self, has_gradients and (recorder.trains_in_eval_mode or not in_eval_mode), depth)
        is_in_doubt = (in_eval_mode and not recorder.evaluation) or recorder.state.may_begin_at is not None
        if has_gradients and is_in_doubt and not recorder.is_aside and not recorder.timeline.clock.is_capturing():
            opened.postponed = []
        if opened.microbatch is None:
            opened.uncounted_stage = recorder.begin_uncounted_pass(in_eval_mode, opened.postponed is not None)
        elif chunk.has_embedding or (chunk.has_head and not chunk.layers):
            self._stages.switch((opened.microbatch, None, "embed" if chunk.has_embedding else "head", "f"))
        return opened

    def _claim_outputs(self, depth: int, output: Any, _: bool) -> None:
        recorder, current = self._recorder, self.current
        if torch_private.in_backward() or not current or current.depth != depth:
            return
        if current.postponed is not None:
            for tensor in tensors_in(output):
                if tensor.grad_fn is not None:
                    tensor.grad_fn.register_prehook(lambda gradients: self._count_postponed(current))
        if current.microbatch is not None:
            layer = None if self.chunk.has_head else max(self.chunk.layers, default=None)
            stage = "head" if self.chunk.has_head else "embed" if layer is None else "aggregate"
            self._stages.claim(output, current.microbatch, layer, stage)
        if current.microbatch is not None or current.postponed is not None:
            loss, _aux_loss = losses_in(output)
            if loss is not None and loss.requires_grad and not recorder.loss_is_objective:
                recorder.loss_is_watched = True
                loss.register_hook(self._on_loss_gradient)

    def _on_loss_gradient(self, gradient: Tensor | None) -> None:
        if gradient is not None:
            self._recorder.loss_is_objective = True

    def _on_backward(self, reached: Pass) -> None:
        recorder, postponed, reached.postponed = self._recorder, reached.postponed, None
        if postponed is None:
            return
        if reached.microbatch is None:
            recorder.recount_as_training()
            reached.microbatch = recorder.next_microbatch(self)
        for count in postponed:
            count()

    def _end_pass(self, depth: int, tensors: Tensors, has_gradients: bool) -> None:
        recorder, current = self._recorder, self.current
        if current is None or current.depth != depth or torch_private.in_backward():
            return
        self.current = None
        if current.microbatch is None:
            recorder.end_uncounted_pass(current.uncounted_stage, None if tensors else Exception())
        elif tensors:
            self._stages.reset()
            self._stages.backward_microbatch = current.microbatch
        else:  # It raised. The loop may try a smaller batch.
            self._stages.fail()
            recorder.state.awaits_backward = False
        if not tensors:
            return
        self.generation.end_pass(current.tokens)
        if Loss(*tensors).total is not None:
            current.now_or_in_backward(recorder.add_loss, *tensors)
        if current.microbatch is not None and not recorder.state.awaits_backward and recorder.evaluation:
            recorder.may_end_step()


def _read_tokens(entry: EntryPoint, arguments: Arguments, output: object) -> Tokens:
    return entry.read_tokens(arguments) if entry.read_tokens else Tokens()


def _read_loss(entry: EntryPoint, arguments: Arguments, output: object) -> Loss:
    return entry.read_loss(arguments, output) if entry.read_loss else Loss()
