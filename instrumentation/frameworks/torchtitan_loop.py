"""TorchTitan's trainer: its steps, loss and gradient norm, and the time of its loader, checkpoints and validation."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from moescope.instrumentation.attached.interception import Call
from moescope.instrumentation.attached.recorder import AttachedRecorder
from moescope.instrumentation.background.shares import SQUARED_NORM
from moescope.instrumentation.frameworks.layout import EXPERT_ORDER_KEY, is_a, mesh_of
from moescope.instrumentation.patching import defining, loaded, wrap


def follow_torchtitan(recorder: AttachedRecorder, parts: Sequence[nn.Module]) -> None:
    _TrainerFollower(recorder, parts).install()


def _first_loaded(name: str, *modules: str) -> Any:
    """TorchTitan moves its classes from one release to the next."""
    return next(filter(None, (loaded(module, name) for module in modules)), None)


class _TrainerFollower:
    def __init__(self, recorder: AttachedRecorder, parts: Sequence[nn.Module]) -> None:
        self._recorder, self._parts = recorder, parts
        self._trainer: Any = None
        self._is_in_step = self._has_loss = False

    def install(self) -> None:
        recorder, follow = self._recorder, self._recorder.interceptor.follow
        trainer = _first_loaded("Trainer", "torchtitan.trainer", "torchtitan.train", "__main__")
        for cls in defining(trainer, "train_step"):
            wrap(recorder.on_close, cls, "train_step", self._with_timed_data)
            follow(cls, "train_step", self._begin_step, self._end_step)
        logger = _first_loaded("MetricsProcessor", "torchtitan.observability.metrics", "torchtitan.components.metrics")
        follow(logger, "log", self._on_log)
        follow(logger, "log_validation", lambda call: self._on_figure("val_loss", call, 1, "loss"))
        for cls in defining(loaded("torchtitan.components.loss", "BaseLoss"), "__call__"):
            recorder.time(cls, "__call__", self._loss_stage)

    def _bind(self, trainer: Any) -> None:
        """Before 0.4 the trainer is its own engine."""
        recorder, engine = self._recorder, getattr(trainer, "engine", trainer)
        self._trainer, self._engine = trainer, engine
        self._dims = getattr(engine, "parallelism_context", None) or engine.parallel_dims
        if recorder.layout.mesh is not None:
            recorder.layout.mesh |= {"pp": self._dims.pp, "ep": self._dims.ep}
            recorder.job.set_mesh(mesh_of(recorder.job.size, recorder.layout.mesh))
        flops = getattr(engine, "num_flops_per_token", None) or trainer.metrics_processor.num_flops_per_token
        sizes = {"flops_per_token": flops, "parameters": getattr(engine, "model_param_count", None)}
        recorder.layout.read_sizes = lambda length: sizes
        recorder.time(engine, "optim_step", "optimizer")
        recorder.interceptor.follow(engine, "optim_step", self._before_update, self._after_update)
        recorder.time(getattr(trainer, "validator", None), "validate", "eval")
        if checkpointer := getattr(engine, "checkpointer", None):
            recorder.time(checkpointer, "save", lambda call: _checkpoint_stage(checkpointer, call))
            if getattr(checkpointer, "initial_load_in_hf", False):
                folder = checkpointer.initial_load_path or checkpointer.sd_adapter.hf_assets_path
                recorder.background.find_out(lambda: {"expert_order": _expert_order(Path(folder))})

    def _with_timed_data(self, original: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], Iterator):
            args = (_TimedIterator(self._recorder, args[0]), *args[1:])
        return original(trainer, *args, **kwargs)

    def _begin_step(self, call: Call) -> bool:
        trainer = call.args[0]
        models = getattr(trainer, "engine", trainer).model_parts
        if self._is_in_step or not any(model is self._parts[0] for model in models):
            return False
        if trainer is not self._trainer:
            self._bind(trainer)
        completed = getattr(self._engine, "num_completed_steps", None)
        self._recorder.begin_trainer_step(trainer.step if completed is None else completed + 1)
        self._is_in_step = True
        return True

    def _end_step(self, call: Call) -> None:
        if call.state:
            self._is_in_step = False
            self._recorder.end_trainer_step(call.error)

    def _before_update(self, call: Call) -> None:
        """A rank's loss is its tokens' share of the step's. Under a CUDA graph, no hook sees it or the optimizer."""
        engine, dims, found = self._engine, self._dims, self._recorder.state.found
        self._has_loss = True
        if engine.pp_has_last_stage:
            found["loss"] = engine.loss.detach().double() * (dims.dp_replicate * dims.dp_shard * dims.cp)
        found["lr"] = next(iter(engine.optim.optimizers)).param_groups[0]["lr"]

    def _after_update(self, call: Call) -> None:
        if call.error is None and not is_a(call.result, "DTensor"):
            self._recorder.state.found.pop(SQUARED_NORM, None)
            self._recorder.state.found["grad_norm"] = call.result

    def _on_log(self, call: Call) -> None:
        if not self._has_loss:
            self._on_figure("loss", call, 2, "global_avg_loss")

    def _on_figure(self, metric: str, call: Call, index: int, keyword: str) -> None:
        """The other stages of a pipeline log a placeholder."""
        if any(chunk.has_head for chunk in self._recorder.layout.chunks):
            self._recorder.metrics(**{metric: call.args[index] if len(call.args) > index else call.kwargs[keyword]})

    def _loss_stage(self, call: Call) -> Any:
        return self._recorder.stages.backward_microbatch, None, "head", "f"


class _TimedIterator:
    def __init__(self, recorder: AttachedRecorder, batches: Iterator[Any]) -> None:
        self._batches, guard = batches, recorder.interceptor.guard
        self._begin, self._end = guard(recorder.interrupt), guard(recorder.stages.resume)

    def __iter__(self) -> "_TimedIterator":
        return self

    def __next__(self) -> Any:
        interruption = self._begin((None, None, "data", None))
        try:
            return next(self._batches)
        finally:
            self._end(interruption)


def _checkpoint_stage(checkpointer: Any, call: Call) -> Any:
    """It is asked to save after every step."""
    return (None, None, "checkpoint", None) if checkpointer._should_save(*call.args, **call.kwargs) else None


def _expert_order(folder: Path) -> Any:
    return json.loads((folder / "config.json").read_bytes()).get(EXPERT_ORDER_KEY, {})
