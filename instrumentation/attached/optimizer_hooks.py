"""Follow the optimizers of an attached model: their time, the learning rate, and where a step ends."""

import gc
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from moescope.instrumentation import torch_private
from moescope.instrumentation.attached.gradient_norm import GradientNorm
from moescope.instrumentation.attached.interception import Call
from moescope.instrumentation.attached.recorder import SKIPPED, AttachedRecorder
from moescope.instrumentation.patching import called_from

OPTIMIZER = (None, None, "optimizer", None)


class OptimizerHooks:
    def __init__(self, recorder: AttachedRecorder, parts: Sequence[nn.Module]) -> None:
        self.norm = GradientNorm(recorder, parts)
        self._recorder, self._parts = recorder, parts
        self._is_ours: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()
        self._covered: dict[int, int] = {}  # By an optimizer's id, how many of the model's parameters it has.
        self._trained = 0  # How many the model has that take gradients.
        self._scaled: object = None  # The optimizer that a gradient scaler is stepping, or skipping.
        self._stepping: object = None  # The outermost. It may step others.
        self._interruption: Any = None
        self._has_updated = self._has_stepped = False

    def install(self) -> None:
        recorder, interceptor = self._recorder, self._recorder.interceptor
        self._begin_update = interceptor.guard(self._begin_plain)
        begin, end = interceptor.guard(self._on_step), interceptor.guard(self._end_plain)
        before = register_optimizer_step_pre_hook(lambda optimizer, args, kwargs: begin(optimizer, args, kwargs))
        after = register_optimizer_step_post_hook(lambda optimizer, args, kwargs: end(optimizer))
        recorder.on_close.callback(before.remove)
        recorder.on_close.callback(after.remove)
        interceptor.follow(torch.amp.GradScaler, "step", self._begin_scaled, self._end_scaled)
        interceptor.follow(torch.optim.Optimizer, "zero_grad", None, self._on_zero_grad)
        interceptor.follow(nn.Module, "zero_grad", None, self._on_module_zero_grad)
        self.norm.install()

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
        """A loop that clears gradients which no optimizer has used has skipped an update.

        Many loops clear them between a pass and its backward. Then that pass is already the next step's.
        """
        recorder = self._recorder
        if recorder.driver != "optimizer" or recorder.state.over_at or self._stepping is not None:
            return
        if recorder.state.may_begin_at:
            recorder.skip_update(recorder.state.may_begin_at)
        state = recorder.state
        if state.awaits_backward:
            state.cleared_at = recorder.timeline.bookmark()
        elif state.has_backward:
            if self._has_stepped:  # Or else the loop updates the weights by hand.
                state.found[SKIPPED] = 1
            recorder.may_end_step()

    # torch.optim

    def _on_step(self, optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A closure, as Lightning gives, runs the passes inside `step`. The update begins when it returns."""
        is_positional = len(args) > 1  # The first is the optimizer itself.
        closure = args[1] if is_positional else kwargs.get("closure")
        if not callable(closure) or self._stepping is not None or not self._owns(optimizer):
            self._begin_plain(optimizer)
            return None

        def then_update(*given: Any, **named: Any) -> Any:
            loss = closure(*given, **named)
            self._begin_update(optimizer)
            return loss

        if is_positional:
            return (args[0], then_update, *args[2:]), kwargs
        return args, kwargs | {"closure": then_update}

    def _begin_plain(self, optimizer: torch.optim.Optimizer) -> None:
        if not (self._stepping or self._owns(optimizer)) or self._only_makes_state():
            return
        self._has_updated = True
        is_outermost = self.begin(optimizer)
        # A gradient scaler leaves it to a fused optimizer to unscale the gradients, and to skip the update.
        if (overflowed := getattr(optimizer, "found_inf", None)) is not None:
            self._recorder.state.found[SKIPPED] = overflowed > 0
        if is_outermost or self._owns(optimizer):
            self.norm.measure(getattr(optimizer, "grad_scale", None))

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
        if optimizer not in self._is_ours:
            trained = [one for part in self._parts for one in part.parameters() if one.requires_grad]
            self._trained, self._covered[id(optimizer)] = len(trained), _count_held(optimizer, trained)
            self._is_ours[optimizer] = self._covered[id(optimizer)] > 0 or _holds_master_weights(optimizer, trained)
        return self._is_ours[optimizer]

    def _completes_the_model(self, optimizer: object) -> bool:
        stepped = {*self._recorder.state.optimizers, id(optimizer)}
        return not self._covered[id(optimizer)] or sum(self._covered.get(one, 0) for one in stepped) >= self._trained


def _parameters_of(optimizer: Any) -> list[Tensor]:
    return [parameter for group in getattr(optimizer, "param_groups", ()) for parameter in group["params"]]


def _count_held(optimizer: Any, parameters: Sequence[Tensor]) -> int:
    return len(set(map(id, _parameters_of(optimizer))).intersection(map(id, parameters)))


def _holds_master_weights(optimizer: Any, trained: Sequence[Tensor]) -> bool:
    """Copies in a higher precision are as many as the model's, and then no optimizer has the model's own."""
    if sum(one.numel() for one in _parameters_of(optimizer)) != sum(one.numel() for one in trained):
        return False
    others = (one for one in gc.get_objects() if issubclass(type(one), torch.optim.Optimizer))
    return not any(_count_held(other, trained) for other in others)
