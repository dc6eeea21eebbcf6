"""transformers' Trainer and its subclasses, such as TRL's: the steps, and the loss and gradient norm that it logs."""

import inspect
import re
from typing import Any

from torch import Tensor, nn

from moescope.instrumentation.attached.interception import Call
from moescope.instrumentation.attached.recorder import SKIPPED, AttachedRecorder
from moescope.instrumentation.background.shares import SQUARED_NORM
from moescope.instrumentation.frameworks.layout import is_a
from moescope.instrumentation.patching import loaded

_EVAL_LOSS = re.compile(r"eval_(.+_)?loss")  # With several datasets, each has its name in the middle.


def follow_trainer(recorder: AttachedRecorder, model: nn.Module, given: Any) -> None:
    """Given only a model, its Trainer is found as that begins to call its callbacks."""
    follower = _TrainerFollower(recorder, model, given)
    follower.install()
    recorder.on_first_pass.append(follower.install)  # The program may import the Trainer later.


class _TrainerFollower:
    def __init__(self, recorder: AttachedRecorder, model: nn.Module, given: Any) -> None:
        self._recorder, self._model, self._given = recorder, model, given
        self._trainer: Any = None
        self._losses: list[Tensor] = []
        self._is_installed = False

    def install(self) -> None:
        if not self._is_installed and (handler := loaded("transformers.trainer_callback", "CallbackHandler")):
            self._is_installed = True
            self._recorder.interceptor.follow(handler, "call_event", self._on_event)
            if self._given is not None:
                self._bind(self._given)

    def _bind(self, trainer: Any) -> None:
        recorder, self._trainer = self._recorder, trainer
        recorder.interceptor.follow(trainer, "training_step", None, self._on_loss)
        recorder.interceptor.follow(trainer, "_get_grad_norm", None, lambda call: self._on_norm(call.result))
        recorder.time(trainer, "evaluate", "eval")
        recorder.time(trainer, "_save_checkpoint", "checkpoint")
        recorder.time(trainer, "save_model", "checkpoint")
        recorder.time(trainer, "_generate", "rollout")  # TRL's, also where another engine generates.
        if is_a(trainer, "SFTTrainer") and "nll" in getattr(trainer.args, "loss_type", "nll"):
            recorder.loss_is_objective = True  # It works the same cross-entropy out again, from the log-probabilities.

    def _on_event(self, call: Call) -> None:
        handler, event, _, state = call.args[:4]
        if self._trainer is None or self._trainer.callback_handler is not handler:
            is_ours = event in ("on_train_begin", "on_step_begin") and self._is_ours(handler.model)
            if not is_ours or (trainer := _calling_trainer(handler)) is None:
                return
            self._bind(trainer)
        recorder = self._recorder
        match event:
            case "on_step_begin":
                self._losses = []
                recorder.begin_trainer_step(state.global_step + 1)
            case "on_optimizer_step" if self._trainer.accelerator.optimizer_step_was_skipped:
                recorder.state.found[SKIPPED] = 1
            case "on_step_end":
                self._add_loss()
                recorder.end_trainer_step()
            case "on_evaluate":
                losses = {name: value for name, value in call.kwargs["metrics"].items() if _EVAL_LOSS.fullmatch(name)}
                recorder.metrics(**{"val" + name.removeprefix("eval"): value for name, value in losses.items()})

    def _is_ours(self, model: Any) -> bool:
        return isinstance(model, nn.Module) and (self._model in model.modules() or model in self._model.modules())

    def _on_loss(self, call: Call) -> None:
        if isinstance(call.result, Tensor):
            self._losses.append(call.result.detach())

    def _on_norm(self, norm: Any) -> None:
        found = self._recorder.state.found
        if norm is not None and not is_a(norm, "DTensor"):
            found.pop(SQUARED_NORM, None)
            found["grad_norm"] = norm

    def _add_loss(self) -> None:
        """What it logs includes the auxiliary loss. Where there is one, the model's cross-entropy stands instead."""
        recorder = self._recorder
        is_wanted = self._trainer is self._given and not (recorder.has_cross_entropy and recorder.has_aux_loss)
        if self._losses and is_wanted:
            recorder.state.found["loss"] = sum(self._losses)


def _calling_trainer(handler: Any) -> Any:
    frame = inspect.currentframe()
    while frame and getattr(frame.f_locals.get("self"), "callback_handler", None) is not handler:
        frame = frame.f_back
    return frame.f_locals["self"] if frame else None
