"""Follow the optimizer of an attached model: its time, the learning rate, the gradient norm and the step's end."""

from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from moescope.instrumentation import torch_private
from moescope.instrumentation.attached_recorder import AttachedRecorder
from moescope.instrumentation.frameworks.layout import ModelLayout, all_modules, is_a


class OptimizerHooks:
    def __init__(self, recorder: AttachedRecorder, layout: ModelLayout, parts: Sequence[nn.Module]) -> None:
        self._recorder, self._layout, self._parts = recorder, layout, parts
        self._parameter_ids: set[int] = set()
        mesh = recorder.job.mesh
        is_split = any(mesh.get(axis, 1) > 1 for axis in ("pp", "ep", "tp"))
        is_flattened = any(is_a(module, "FullyShardedDataParallel", "DeepSpeedEngine") for module in all_modules(parts))
        self._holds_all_gradients = not (is_split or is_flattened)

    def install(self) -> None:
        recorder, interceptor = self._recorder, self._recorder.interceptor
        self._begin = torch.compiler.disable(interceptor.guard(self._on_begin))
        self._end = torch.compiler.disable(interceptor.guard(self._on_end))
        before = register_optimizer_step_pre_hook(lambda optimizer, args, kwargs: self._begin(optimizer))
        after = register_optimizer_step_post_hook(lambda optimizer, args, kwargs: self._end(optimizer, None))
        recorder.on_close.callback(before.remove)
        recorder.on_close.callback(after.remove)
        for cls in self._layout.optimizer_classes:
            interceptor.replace(cls, "step", self._wrap_step(vars(cls)["step"]))
        if recorder.job.mesh["pp"] == 1:  # In a pipeline rank 0, which writes the metrics, logs a placeholder.
            for cls in self._layout.logger_classes:
                interceptor.replace(cls, "log", self._wrap_log(vars(cls)["log"]))
        for module, name in torch_private.gradient_clippers():
            interceptor.replace(module, name, self._wrap_clipping(getattr(module, name)))

    def _wrap_step(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(original)
        def step(optimizer: object, *args: Any, **kwargs: Any) -> Any:
            self._begin(optimizer)
            result = original(optimizer, *args, **kwargs)
            self._end(optimizer, result)
            return result

        return step

    def _wrap_log(self, original: Callable[..., Any]) -> Callable[..., Any]:
        record = self._recorder.interceptor.guard(lambda args: self._recorder.metrics(loss=args[1]))

        @wraps(original)
        def log(logger: object, *args: Any, **kwargs: Any) -> Any:
            if len(args) > 1 and self._recorder.is_between_steps:
                record(args)
            return original(logger, *args, **kwargs)

        return log

    def _wrap_clipping(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """The norm before clipping exists nowhere else, and costs nothing here."""
        on_clipping = torch.compiler.disable(self._recorder.interceptor.guard(self._on_clipping))

        @wraps(original)
        def clip(
            parameters: Tensor | Iterable[Tensor], max_norm: float, total_norm: Tensor, *args: Any, **kwargs: Any
        ) -> Any:
            parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
            on_clipping(parameters, total_norm)
            return original(parameters, max_norm, total_norm, *args, **kwargs)

        return clip

    def _on_clipping(self, parameters: list[Tensor], norm: Tensor) -> None:
        if not parameters:
            return
        if id(parameters[0]) not in self._parameter_ids:  # Sharding replaces a model's parameters.
            self._parameter_ids = {id(parameter) for part in self._parts for parameter in part.parameters()}
        if id(parameters[0]) in self._parameter_ids:
            whole = norm.full_tensor() if isinstance(norm, DTensor) else norm
            self._recorder.state.grad_norms.setdefault(id(parameters[0]), whole)

    def _on_begin(self, optimizer: Any) -> None:
        recorder, state = self._recorder, self._recorder.state
        if not (recorder.in_step and state.passes):
            return
        groups = optimizer.param_groups if isinstance(optimizer, torch.optim.Optimizer) else []
        if groups and (rate := groups[0].get("lr")) is not None:
            state.metrics.setdefault("lr", rate)
        if torch_private.in_backward() or state.optimizer is not None:
            return
        state.optimizer = optimizer
        if recorder.can_time:
            recorder.stages.switch((None, None, "optimizer", None))
        # A gradient scaler leaves the gradients of a fused optimizer scaled.
        is_plain = isinstance(optimizer, torch.optim.Optimizer) and getattr(optimizer, "grad_scale", None) is None
        if is_plain and self._holds_all_gradients and not state.grad_norms and "grad_norm" not in state.metrics:
            self._measure_gradients()

    def _measure_gradients(self) -> None:
        """For a loop that does not clip. The norm of sharded gradients would take a collective, so it is left out."""
        gradients = [parameter.grad for part in self._parts for parameter in part.parameters()]
        present = [gradient for gradient in gradients if gradient is not None]
        if present and all(type(gradient) is Tensor and not gradient.is_sparse for gradient in present):
            self._recorder.state.metrics["grad_norm"] = nn.utils.get_total_norm(present)

    def _on_end(self, optimizer: object, result: Any) -> None:
        in_backward = torch_private.in_backward()
        if optimizer is not self._recorder.state.optimizer and not in_backward:
            return
        self._recorder.state.optimizer = None
        if isinstance(result, tuple) and len(result) > 1 and result[1]:
            self._recorder.state.metrics["grad_norm"] = result[1]
        if not in_backward:
            self._recorder.stages.reset()
        self._recorder.after_optimizer(in_backward)
