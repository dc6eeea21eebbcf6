"""A recorder that finds the steps of someone else's loop by itself.

A step ends with the optimizer's, and the next begins at once. That is the one moment which every rank of a pipeline
reaches without waiting for another's forward pass, so the recorder's own collectives cannot deadlock there.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from moescope.instrumentation import ranges, schema
from moescope.instrumentation.clocks import Mark
from moescope.instrumentation.frameworks.layout import Loss
from moescope.instrumentation.interception import Interceptor
from moescope.instrumentation.labels import LAYER_STAGES
from moescope.instrumentation.recorder import Recorder
from moescope.instrumentation.stage_tracker import StageTracker
from moescope.instrumentation.timing import Span

MAX_NOTES = 20


@dataclass(slots=True)
class StepState:
    """What the hooks have seen in the step in progress."""

    passes: Counter[object] = field(default_factory=Counter)  # Of each chunk, or of a layer that is called alone.
    losses: list[Loss] = field(default_factory=list)
    grad_norms: dict[int, Tensor] = field(default_factory=dict)  # By the first of the parameters that were clipped.
    metrics: dict[str, float | Tensor] = field(default_factory=dict)
    optimizer: object = None  # The one that is stepping. It may step others.
    idle_until: Mark = None  # The end of an evaluation that came before the step's first pass.
    is_over: bool = False  # It ends as the next pass begins.


class _NeverTrained(BaseException):
    """Drops the step that began after the last optimizer step."""


class AttachedRecorder(Recorder):
    def __init__(self, run: str | Path, *, evaluation: bool, gathers_tokens: bool, **options: Any) -> None:
        super().__init__(run, **options)
        self.job, self.evaluation = self._job, evaluation
        self.state = StepState()
        self.can_time = True
        self.router_calls = self.uncounted_passes = 0
        self._notes: list[str] = []
        self._open_step: AbstractContextManager[None] | None = None
        self._loop_marks_steps = False
        self._step_number = 0
        self._finished: tuple[Any, ...] | None = None  # The last step, held back so that the loop can add metrics.
        self._job_has_losses: tuple[bool, bool] | None = None
        self.on_close.callback(self._finish_run)
        self.interceptor = Interceptor(self.on_close, self.job.device, self.note)
        self.stages = StageTracker(self, gathers_tokens or self.job.mesh["ep"] > 1, self.interceptor.guard)

    @property
    def is_between_steps(self) -> bool:
        """Whether an optimizer step has ended, and no pass has followed it yet."""
        return self._finished is not None

    def note(self, message: str) -> None:
        """Warn once, and keep the message in run.json, for every answer about the run to repeat."""
        if message not in self._notes and len(self._notes) < MAX_NOTES:
            self._notes.append(message)
            schema.warn(message)
            self.update(recording_notes=self._notes)

    def stop_timing(self, reason: str) -> None:
        self.can_time = False
        self.stages.discard()
        self.note(reason)

    def begin_pass(self, training: bool) -> bool:
        """Make sure of a step for a forward pass, and say whether the pass counts."""
        if not (training or self.evaluation):
            self.uncounted_passes += 1
            return False
        if self.state.is_over:
            self._end_step()
        self.begin_step()
        if not self.in_step:
            return False
        if not self.state.passes:
            self._submit_held_step()
            self._timeline.position.mark_step(self._step_number, in_step=True)
            self.state.is_over = self._open_step is not None and not training
        self.stages.is_detailed = self._timeline.spans is not None or bool(self._timeline.memory) or ranges.listening()
        return True

    def number_samples(self, numbered: int, count: int) -> range:
        return self.job.sample_numbers(self._first_step, numbered, count)

    def end_uncounted_pass(self) -> None:
        if self._open_step and not self.state.passes:
            self.state.idle_until = self._timeline.clock.mark()

    def begin_step(self) -> None:
        if not (self.in_step or self._loop_marks_steps):
            step = super().step()
            step.__enter__()
            self._open_step, self._step_number, self.state = step, self.last_step + 1, StepState()
            self.end_of_work()  # Until the first pass, the loop may save a checkpoint or evaluate.

    def after_optimizer(self, in_backward: bool) -> None:
        if self._open_step is None or not self.state.passes:
            return
        if in_backward:  # An optimizer for each parameter, run as its gradient arrives.
            self.state.is_over = True
            return
        self._end_step()
        self.begin_step()

    @contextmanager
    def step(self, number: int | None = None, *args: Any, **kwargs: Any) -> Iterator[None]:
        """From the loop's first call on, it marks all the steps."""
        self._loop_marks_steps = True
        self._end_step()
        self._submit_held_step()
        with super().step(number, *args, **kwargs):
            self.state, self._step_number = StepState(), number or self.last_step + 1
            try:
                yield
            finally:
                self.stages.reset()
            self.interceptor.guard(self._add_metrics)()
        self._submit_held_step()

    def stage(
        self, name: str, layer: int | None = None, phase: str | None = None, microbatch: int | None = None
    ) -> Span:
        """A stage that the loop times is no longer timed by the hooks."""
        self.stages.timed_by_loop.add(name)
        if name in LAYER_STAGES and self.can_time:
            self.stop_timing("The loop times its layers' stages itself, so attach does not.")
        return super().stage(name, layer, phase, microbatch)

    def metrics(self, **values: float | Tensor | None) -> None:
        """Given between an optimizer step and the next pass, they belong to the step that has just ended."""
        if self._finished is None:
            super().metrics(**values)
            return
        current, self._metrics = self._metrics, self._finished[2]
        try:
            super().metrics(**values)
        finally:
            self._metrics = current

    def flush(self) -> bool:
        self._submit_held_step()
        return super().flush()

    def _submit(self, step: int, marks: tuple[Mark, Mark], *rows: Any) -> None:
        self._submit_held_step()
        self._finished = (step, (self.state.idle_until or marks[0], marks[1]), *rows)

    def _submit_held_step(self) -> None:
        finished, self._finished = self._finished, None
        if finished:
            super()._submit(*finished)

    def _end_step(self) -> None:
        step, self._open_step = self._open_step, None
        if step is None:
            return
        self.stages.reset()
        if not self.state.passes:
            step.__exit__(_NeverTrained, _NeverTrained(), None)
            return
        if not self._error_outside:
            self.interceptor.guard(self._add_metrics)()
        step.__exit__(None, None, None)
        self.state = StepState()

    def _add_metrics(self) -> None:
        """What the hooks saw, unless the loop has given a metric of that name. Every rank calls this."""
        found = self.state.metrics | self._mean_losses()
        if norms := list({id(norm): norm for norm in self.state.grad_norms.values()}.values()):
            found.setdefault("grad_norm", norms[0] if len(norms) == 1 else torch.stack(norms).norm())
        self.metrics(**{name: value for name, value in found.items() if name not in (self._metrics or {})})

    def _mean_losses(self) -> dict[str, float | Tensor]:
        """Over the step's passes on all ranks. In a pipeline only the last stage has any."""
        losses = self.state.losses
        aux_losses = [loss.aux_loss for loss in losses if loss.aux_loss is not None]
        if self._job_has_losses is None or self.job.size == 1:
            any_loss, any_aux_loss = map(any, zip(*self.job.gather((bool(losses), bool(aux_losses))), strict=True))
            self._job_has_losses = (any_loss, any_aux_loss)
        has_loss, has_aux_loss = self._job_has_losses
        if not has_loss:
            return {}
        zero = torch.zeros((), device=self.job.device)
        columns = ([loss.total for loss in losses], [loss.weight for loss in losses], aux_losses)
        sums = [sum((value.to(zero) for value in column if value is not None), zero) for column in columns]
        total, weight, aux_total, aux_count = self.job.sum(torch.stack([*sums, zero + len(aux_losses)]))
        return {"loss": total / weight} | ({"aux_loss": aux_total / aux_count} if has_aux_loss else {})

    def _finish_run(self) -> None:
        self.interceptor.guard(self._end_step)()
        self._submit_held_step()
        if self._error_outside or (self.last_step >= self._first_step and self.router_calls):
            return
        if self.last_step >= self._first_step:
            if self.job.mesh["pp"] == 1:
                self.note(
                    "No routing was recorded: the model ran, but not its routers. A fused kernel may replace them."
                )
        elif self.uncounted_passes:
            self.note(
                f"Nothing was recorded: all {self.uncounted_passes} forward pass(es) ran in eval mode or without "
                "gradients. Call model.train(), or give attach evaluation=True to record such passes, as of generate()."
            )
        else:
            self.note(
                "Nothing was recorded: the model was not called while attached. Attach the one that the loop runs."
            )
