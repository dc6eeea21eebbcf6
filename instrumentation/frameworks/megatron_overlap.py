"""Where Megatron overlaps an exchange with compute, on two streams. What no computing stage covers of it is exposed."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from moescope.instrumentation import torch_private
from moescope.instrumentation.attached.forward_hooks import ForwardHooks, Pass
from moescope.instrumentation.attached.interception import Call
from moescope.instrumentation.attached.recorder import AttachedRecorder
from moescope.instrumentation.frameworks.layout import Arguments, first_tensor, is_a
from moescope.instrumentation.frameworks.megatron import overlaps, read_loss, read_tokens
from moescope.instrumentation.labels import StageLabels

_STAGES = {
    "pre_process": "embed", "attn": "attention", "pre_dispatch_computation": "attention", "moe_dispatch": "dispatch",
    "mlp": "mlp", "moe_combine": "combine", "mtp_post_process": "aggregate", "post_process": "head",
}  # fmt: skip


def follow_overlap(recorder: AttachedRecorder, hooks: ForwardHooks) -> None:
    """The 1F1B overlap schedule never calls the model. It builds a plan of nodes for each microbatch."""
    model = hooks.chunk.entries[0].module
    if overlaps(model):
        recorder.interceptor.follow(type(model), "build_schedule_plan", None, _Plans(recorder, hooks, model).follow)


class _Plans:
    def __init__(self, recorder: AttachedRecorder, hooks: ForwardHooks, model: nn.Module) -> None:
        self._recorder, self._hooks, self._model = recorder, hooks, model
        self._layers = {id(one.owner): one.layer for one in hooks.chunk.boundaries if one.opens_layer}
        self._begin = recorder.interceptor.guard(self._begin_node)
        self._end = recorder.interceptor.guard(self._end_node)

    def follow(self, call: Call) -> None:
        if call.args[0] is not self._model or (plan := call.result) is None:
            return
        arguments = vars(plan.state)
        current = self._hooks.new_pass(self._hooks, self._model.training)
        current.tokens, chunk = read_tokens(arguments), self._hooks.chunk
        if chunk.has_embedding:
            self._follow_node(plan.pre_process, current, None, "embed", None)
        if plan.post_process is not None:
            loss_arguments = {name: arguments.get(name) for name in ("labels", "loss_mask")}
            self._follow_node(plan.post_process, current, None, "head", partial(self._add_loss, loss_arguments))
        for layer_plan in map(plan.get_layer, range(plan.num_layers())):
            layer = next(self._layers[id(one)] for one in layer_plan.layer.modules() if id(one) in self._layers)
            is_dense = layer not in chunk.moe_modules
            for node in (node for node in vars(layer_plan).values() if is_a(node, "ScheduleNode")):
                stage = _STAGES.get(node.name, "aggregate")
                ends_layer = stage == ("mlp" if is_dense else "combine")
                on_output = partial(self._hooks.watch_output, layer) if ends_layer else None
                self._follow_node(node, current, layer, "attention" if is_dense else stage, on_output)

    def _follow_node(
        self, node: Any, current: Pass, layer: int | None, stage: str, on_output: Callable[[Any], None] | None
    ) -> None:
        """These functions run on the node's own stream, once that has waited for the node before."""
        for name, phase in (("forward_func", "f"), ("backward_func", "b")):
            labels = (current.microbatch, layer, stage, phase)
            timed = partial(self._run, getattr(node, name), current, labels, on_output if phase == "f" else None)
            setattr(node, name, timed)
        if getattr(node, "delay_wgrad_compute", False) and node.bwd_dw_callables:
            labels = (current.microbatch, layer, stage, "w")
            node.bwd_dw_callables = [
                _Delayed(partial(self._run, one.backward_dw, current, labels, None)) for one in node.bwd_dw_callables
            ]

    def _run(self, function: Any, current: Pass, labels: StageLabels, on_output: Any, *args: Any) -> Any:
        self._begin(current, labels)
        output = function(*args)
        self._end(on_output, output)
        return output

    def _begin_node(self, current: Pass, labels: StageLabels) -> None:
        stages = self._recorder.stages
        self._hooks.current, stages.backward_microbatch = current, current.microbatch
        if labels[3] == "b":
            self._recorder.note_backward()
        stages.switch(None if current.microbatch is None else labels)

    def _end_node(self, on_output: Callable[[Any], None] | None, output: Any) -> None:
        current, self._hooks.current = self._hooks.current, None
        if on_output and current and current.microbatch is not None:
            on_output(output)
        self._recorder.stages.switch(None)

    def _add_loss(self, arguments: Arguments, output: Any) -> None:
        total, weight, _ = read_loss(arguments, output)
        if total is not None and weight is not None:
            self._recorder.add_loss(total, weight)


class _Delayed:
    def __init__(self, backward_dw: Callable[[], None]) -> None:
        self.backward_dw = backward_dw


def follow_shared_experts(recorder: AttachedRecorder, hooks: ForwardHooks) -> None:
    """With `moe_shared_expert_overlap` their two products run on a stream of their own, during the exchange."""
    for layer, moe in hooks.chunk.moe_modules.items():
        if getattr(moe, "shared_expert_overlap", False) and getattr(moe, "shared_experts", None) is not None:
            for linear in (moe.shared_experts.linear_fc1, moe.shared_experts.linear_fc2):
                beside = _Beside(recorder, layer)
                recorder.interceptor.around(linear, None, beside.enter, beside.leave)


class _Beside:
    """A stage that runs while the tracker's goes on."""

    def __init__(self, recorder: AttachedRecorder, layer: int) -> None:
        self._recorder, self._stages, self._layer = recorder, recorder.stages, layer
        self._span: Any = None

    def enter(self, *_: object) -> None:
        if self._stages.labels and self._recorder.timeline.is_detailed:
            phase = "b" if torch_private.in_backward() else "f"
            self._span = self._stages.open((self._stages.labels[0], self._layer, "aggregate", phase))

    def leave(self, output: Any, *_: object) -> None:
        span, self._span = self._span, None
        if span:
            span.__exit__(None, None, None)
            if (tensor := first_tensor(output)) is not None and tensor.grad_fn is not None:
                guard = self._recorder.interceptor.guard
                tensor.grad_fn.register_prehook(guard(self.enter))
                tensor.grad_fn.register_hook(guard(lambda *_: self.leave(None)))
