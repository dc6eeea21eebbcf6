"""Follow the optimizers of an attached model: their time, the learning rate, the gradient norm and the step's end."""

import gc
from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from moescope.instrumentation import torch_private
from moescope.instrumentation.attached_recorder import AttachedRecorder
from moescope.instrumentation.frameworks.layout import all_modules, is_a
from moescope.instrumentation.interception import Call
from moescope.instrumentation.patching import called_from
from moescope.instrumentation.shares import SQUARED_NORM

OPTIMIZER = (None, None, "optimizer", None)
SKIPPED = "update_skipped"  # A metric, which is 1 in a step whose gradients were thrown away.


class OptimizerHooks:
    def __init__(self, recorder: AttachedRecorder, parts: Sequence[nn.Module]) -> None:
        self.measures_gradients = not any(is_a(module, "FullyShardedDataParallel") for module in all_modules(parts))
        self._recorder, self._parts = recorder, parts
        self._parameter_ids: set[int] = set()
        self._is_ours: dict[
            int, tuple[object, bool]
        ] = {}  # By an optimizer's id. It is held, so that the id is its own.
        self._covered: dict[int, int] = {}  # How many of the model's parameters each optimizer has.
        self._trained = 0  # How many it has that take gradients.
        self._scaled: object = None  # The optimizer that a gradient scaler is stepping, or skipping.
        self._stepping: object = None  # The outermost. It may step others.
        self._interruption: Any = None
        self._has_updated = self._has_stepped = False
        self._norms: dict[int, Tensor] = {}  # By the first of the parameters that were clipped.
        self._norms_of: object = None  # The step's state.

    def install(self) -> None:
        recorder, interceptor = self._recorder, self._recorder.interceptor
        begin, end = interceptor.guard(self._begin_plain), interceptor.guard(self._end_plain)
        before = register_optimizer_step_pre_hook(lambda optimizer, args, kwargs: begin(optimizer))
        after = register_optimizer_step_post_hook(lambda optimizer, args, kwargs: end(optimizer))
        recorder.on_close.callback(before.remove)
        recorder.on_close.callback(after.remove)
        interceptor.follow(torch.amp.GradScaler, "step", self._begin_scaled, self._end_scaled)
        interceptor.follow(torch.optim.Optimizer, "zero_grad", None, self._on_zero_grad)
        interceptor.follow(nn.Module, "zero_grad", None, self._on_module_zero_grad)
        for module, name in torch_private.gradient_clippers():
            interceptor.follow(module, name, self._on_clipping)
        for module, name in (*torch_private.gradient_norm_functions(), *torch_private.gradient_clippers()):
            recorder.time(module, name, "optimizer")

    # For a framework's own optimizers too

    def begin(self, optimizer: Any) -> bool:
        """Whether this is the outermost optimizer that steps."""
        recorder = self._recorder
        if not recorder.in_step:
            return False
        if id(optimizer) in recorder.state.optimizers:
            recorder.settle()
        groups = getattr(optimizer, "param_groups", None)
        if groups and (rate := groups[0].get("lr")) is not None:
            recorder.state.found.setdefault("lr", rate)
        if self._stepping is not None or torch_private.in_backward():
            return False
        self._stepping, self._interruption = optimizer, recorder.interrupt(OPTIMIZER)
        return True

    def end(self, optimizer: object, is_last: bool, error: BaseException | None = None, is_update: bool = True) -> None:
        """With two optimizers, the step ends with the last."""
        recorder, state = self._recorder, self._recorder.state
        if optimizer is self._stepping:
            self._stepping = None
            recorder.stages.resume(self._interruption, error)
        elif self._stepping is not None:
            return
        if error is not None or not is_update or recorder.driver != "optimizer":
            return
        state.optimizers.add(id(optimizer))
        self._has_stepped = True
        if not torch_private.in_backward() and is_last:
            recorder.end_step()
        else:  # Or there is one for each parameter, which steps as its gradient arrives.
            recorder.may_end_step()

    def drop_gradients(self) -> None:
        """A loop that clears gradients which no optimizer has used has skipped an update."""
        recorder, state = self._recorder, self._recorder.state
        is_whole = state.has_backward and not state.awaits_backward
        if is_whole and state.over_at is None and self._stepping is None and recorder.driver == "optimizer":
            if self._has_stepped:  # Or else the loop updates the weights by hand.
                state.found[SKIPPED] = 1
            recorder.may_end_step()

    # torch.optim

    def _begin_plain(self, optimizer: torch.optim.Optimizer) -> None:
        if not (self._stepping or self._owns(optimizer)) or self._only_makes_state():
            return
        self._has_updated, state = True, self._recorder.state
        is_outermost = self.begin(optimizer)
        # A gradient scaler leaves the gradients of a fused optimizer scaled.
        is_plain = getattr(optimizer, "grad_scale", None) is None and (is_outermost or self._owns(optimizer))
        is_split = any(self._recorder.job.mesh.get(axis, 1) > 1 for axis in ("pp", "ep", "tp"))
        has_norm = "grad_norm" in state.found or SQUARED_NORM in state.found
        if is_plain and self.measures_gradients and not (is_split or has_norm):
            self._measure_gradients()

    def _end_plain(self, optimizer: torch.optim.Optimizer) -> None:
        if self._owns(optimizer) and optimizer is not self._scaled and not self._only_makes_state():
            self.end(optimizer, self._completes_the_model(optimizer))

    def _only_makes_state(self) -> bool:
        """Checkpointing steps an optimizer to give it a state. Any other step without a pass follows a replay."""
        recorder = self._recorder
        return not recorder.state.is_working and (not recorder.router_calls or called_from("init_optim", "checkpoint"))

    def _begin_scaled(self, call: Call) -> None:
        optimizer = call.args[1] if len(call.args) > 1 else call.kwargs["optimizer"]
        if self._owns(optimizer) and self.begin(optimizer):
            self._scaled, self._has_updated = optimizer, False

    def _end_scaled(self, call: Call) -> None:
        optimizer, self._scaled = self._scaled, None
        if optimizer is not None:
            if not self._has_updated:
                self._recorder.state.found[SKIPPED] = 1
            self.end(optimizer, self._completes_the_model(optimizer), call.error)

    def _on_zero_grad(self, call: Call) -> None:
        if self._owns(call.args[0]):
            self.drop_gradients()

    def _on_module_zero_grad(self, call: Call) -> None:
        if any(call.args[0] is part or part in call.args[0].children() for part in self._parts):
            self.drop_gradients()

    def _owns(self, optimizer: Any) -> bool:
        if id(optimizer) not in self._is_ours:
            parameters = _parameters_of(optimizer)
            self._parameter_ids = {id(parameter) for part in self._parts for parameter in part.parameters()}
            self._covered[id(optimizer)] = sum(
                id(one) in self._parameter_ids and one.requires_grad for one in parameters
            )
            self._trained = sum(one.requires_grad for part in self._parts for one in part.parameters())
            is_ours = self._covered[id(optimizer)] > 0 or self._holds_master_weights(parameters)
            self._is_ours[id(optimizer)] = (optimizer, is_ours)
        return self._is_ours[id(optimizer)][1]

    def _holds_master_weights(self, parameters: list[Tensor]) -> bool:
        """Copies in a higher precision are as many as the model's, and then no optimizer has the model's own."""
        trained = (one for part in self._parts for one in part.parameters() if one.requires_grad)
        if sum(one.numel() for one in parameters) != sum(one.numel() for one in trained):
            return False
        others = (one for one in gc.get_objects() if issubclass(type(one), torch.optim.Optimizer))
        return not any(id(one) in self._parameter_ids for other in others for one in _parameters_of(other))

    def _completes_the_model(self, optimizer: object) -> bool:
        if not self._covered[id(optimizer)]:
            return True
        return (
            sum(self._covered.get(one, 0) for one in {*self._recorder.state.optimizers, id(optimizer)}) >= self._trained
        )

    # The gradient norm

    def _on_clipping(self, call: Call) -> None:
        """The norm before clipping exists nowhere else, and costs nothing here."""
        given = dict(zip(("parameters", "max_norm", "total_norm"), call.args, strict=False)) | call.kwargs
        parameters, norm, state = given["parameters"], given["total_norm"], self._recorder.state
        # An iterator is the caller's to use up.
        first = (
            parameters if isinstance(parameters, Tensor) else parameters[0] if isinstance(parameters, list) else None
        )
        if first is not None and id(first) not in self._parameter_ids:  # Sharding replaces a model's parameters.
            self._parameter_ids = {id(parameter) for part in self._parts for parameter in part.parameters()}
        if first is not None and id(first) not in self._parameter_ids:
            return
        if self._norms_of is not state:
            self._norms, self._norms_of = {}, state
        self._norms.setdefault(id(first), norm)
        norms = list({id(one): one for one in self._norms.values()}.values())
        if len(norms) == 1 and not isinstance(norm, DTensor):
            state.found["grad_norm"] = norm
        else:
            state.found.pop("grad_norm", None)
            state.found[SQUARED_NORM] = torch.stack([_share_of_square(one) for one in norms]).sum()

    def _measure_gradients(self) -> None:
        """For a loop that does not clip."""
        gradients = [parameter.grad for part in self._parts for parameter in part.parameters()]
        present = [gradient for gradient in gradients if gradient is not None]
        if present and all(type(gradient) is Tensor and not gradient.is_sparse for gradient in present):
            self._recorder.state.found["grad_norm"] = nn.utils.get_total_norm(present)


def _parameters_of(optimizer: Any) -> list[Tensor]:
    return [parameter for group in getattr(optimizer, "param_groups", ()) for parameter in group["params"]]


def _share_of_square(norm: Tensor) -> Tensor:
    """What, averaged over the ranks, is the norm's square. Making a sharded norm whole here would take a collective."""
    square = torch_private.local_part(norm).detach().float().square()
    if not isinstance(norm, DTensor):
        return square
    return square * prod(norm.device_mesh.size(axis) for axis, kind in enumerate(norm.placements) if kind.is_partial())
