"""DeepSpeed's engine: it numbers the steps, clips by a norm of its own, and steps copies of the weights."""

import math
from typing import Any

from torch import nn

from moescope.instrumentation.attached.interception import Call
from moescope.instrumentation.attached.optimizer_hooks import OptimizerHooks
from moescope.instrumentation.attached.recorder import SKIPPED, AttachedRecorder
from moescope.instrumentation.patching import loaded


def follow_deepspeed(recorder: AttachedRecorder, model: nn.Module, optimizers: OptimizerHooks) -> None:
    follower = _EngineFollower(recorder, model, optimizers)
    follower.install()
    recorder.on_first_pass.append(follower.install)  # A Trainer imports DeepSpeed only as it begins to train.


class _EngineFollower:
    def __init__(self, recorder: AttachedRecorder, model: nn.Module, optimizers: OptimizerHooks) -> None:
        self._recorder, self._model, self._optimizers = recorder, model, optimizers
        self._engine: Any = None
        self._is_installed = self._marks_steps = False

    def install(self) -> None:
        if not self._is_installed and (engine := loaded("deepspeed.runtime.engine", "DeepSpeedEngine")):
            recorder, self._is_installed = self._recorder, True
            recorder.interceptor.follow(engine, "forward", self._on_forward)
            recorder.interceptor.follow(engine, "step", self._begin_update, self._end_update)
            recorder.time(engine, "allreduce_gradients", "reduce_grads")
            recorder.time(engine, "save_checkpoint", "checkpoint")

    def _is_ours(self, engine: Any) -> bool:
        if self._engine is None and self._model in engine.modules():
            self._engine, self._marks_steps = engine, self._recorder.driver == "optimizer"
            self._optimizers.norm.can_measure &= not engine.zero_optimization()
        return engine is self._engine

    def _on_forward(self, call: Call) -> None:
        engine, recorder = call.args[0], self._recorder
        if self._is_ours(engine) and self._marks_steps and not (recorder.state.is_working or recorder.evaluation):
            recorder.number_step(engine.global_steps + 1)

    def _begin_update(self, call: Call) -> int | None:
        engine = call.args[0]
        if not (self._is_ours(engine) and self._optimizers.begin(engine)):
            return None
        if self._marks_steps and (rates := engine.get_lr()):
            self._recorder.state.found["lr"] = rates[0]
        return engine.global_steps

    def _end_update(self, call: Call) -> None:
        """It is called for every microbatch, and updates the weights only after the last."""
        if call.state is None:
            return
        engine, found = call.args[0], self._recorder.state.found
        is_update = engine.global_steps > call.state
        if is_update and not engine.was_step_applied():
            found |= {SKIPPED: 1, "grad_norm": math.inf}
        elif is_update and (norm := engine.get_global_grad_norm()) is not None:
            found["grad_norm"] = norm
        self._optimizers.end(engine, is_last=True, error=call.error, is_update=is_update)
