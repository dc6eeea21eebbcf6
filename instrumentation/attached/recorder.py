"""A recorder that finds the steps of someone else's loop by itself.

A step is open from the end of the one before, so that a CUDA graph's replay always has one to count for. What ends it
is the first of these that the job has: its own `recorder.step()`, a trainer that was found, the model's optimizers.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from moescope.instrumentation import torch_private
from moescope.instrumentation.attached.interception import Call, Interceptor
from moescope.instrumentation.attached.stage_tracker import Interruption, StageTracker
from moescope.instrumentation.background.rollouts import Rollout
from moescope.instrumentation.background.root import Facts
from moescope.instrumentation.background.step_tables import StepRecord
from moescope.instrumentation.frameworks.layout import ModelLayout
from moescope.instrumentation.labels import LAYER_STAGES, StageLabels
from moescope.instrumentation.recorder import Recorder
from moescope.instrumentation.timing import ASIDES, COMPUTE, Bookmark, Span

COMPARED_STEPS = 8  # After a rollout, training passes are held against it for this many steps.
LOSS_EXPECTED_BY = 200  # Steps. A loop may give its loss only as often as it logs.
SKIPPED = "update_skipped"  # A metric, which is 1 in a step whose gradients were thrown away.

Number = float | Tensor
LabelsOf = Callable[[Call], StageLabels | None]


@dataclass(slots=True)
class StepState:
    """What the hooks have seen in the step in progress."""

    is_working: bool = False
    passes: Counter[object] = field(default_factory=Counter)  # Of each chunk, or of a layer that is called alone.
    awaits_backward: bool = False  # Whether the last training pass has had none yet.
    has_backward: bool = False
    optimizers: set[int] = field(default_factory=set)  # The ids of those that have stepped.
    found: dict[str, Number] = field(default_factory=dict)  # Metrics, of which the ranks' mean is taken.
    over_at: Bookmark | None = None  # Where it ended, unless another of the model's optimizers follows.
    cleared_at: Bookmark | None = None  # Of gradients, after a forward pass. It ended there, unless backward follows.
    may_begin_at: Bookmark | None = None  # The next step, if the pass that began there clears this one's gradients.
    may_train_since: Bookmark | None = None  # The last pass in eval mode with gradients, which backward may yet reach.
    clears_after_forward: bool = False  # Whether the loop called zero_grad between a pass and its backward.


class AttachedRecorder(Recorder):
    is_attached = True

    def __init__(self, run: str | Path, layout: ModelLayout, *, evaluation: bool, **options: Any) -> None:
        super().__init__(run, **options)
        self.layout, self.evaluation = layout, evaluation
        self.driver: Literal["loop", "trainer", "optimizer"] = "optimizer"
        self.state = StepState()
        self.labelled_domains: str | Sequence[str] | None = None
        self.thread = threading.get_ident()  # That of the last pass.
        self.on_first_pass: list[Callable[[], None]] = []
        self.interceptor = Interceptor(self.on_close, self.note_fault, layout.refuses_hooks)
        self.stages = StageTracker(self, layout.gathers_tokens or self.job.mesh["ep"] > 1, self.interceptor.guard)
        self.stages.on_backward = self.note_backward
        self.graphs.before_replay = self.begin_work

        self.router_calls = self.uncounted_passes = 0
        self.model_gives_loss = self.has_loss = self.has_aux_loss = self.has_trained = self.loss_is_watched = False
        self.loss_is_objective = False  # Whether backward has come through the model's own loss.
        self.trains_in_eval_mode = False
        with torch.inference_mode(False):
            # The loss's total and weight, and the auxiliary loss's. Graphs add to it too.
            self._loss_sums = torch.zeros(2, 2, dtype=torch.float32, device=self.job.device)
        self._compared_until = 0
        self._evaluation_began: Bookmark | None = None  # Of passes in eval mode with no training between them.
        self.attempt(self._begin_step, None)

    # For the loop

    @contextmanager
    def step(self, number: int | None = None, *args: Any, **kwargs: Any) -> Iterator[None]:
        """From the loop's first call on, it marks all the steps."""
        if self.driver != "loop":
            self.attempt(self._end_or_drop_step)
            self.driver = "loop"
        with super().step(number, *args, **kwargs):
            self.attempt(self.begin_work)
            yield

    def stage(
        self, name: str, layer: int | None = None, phase: str | None = None, microbatch: int | None = None
    ) -> Span:
        """A stage that the loop times is no longer timed by the hooks."""
        self.attempt(self.settle)
        self.stages.timed_by_loop.add(name)
        if name in LAYER_STAGES and not self.stages.is_off:
            self.stop_timing("The loop times its layers' stages itself, so attach does not.")
        return super().stage(name, layer, phase, microbatch)

    def metrics(self, **values: Number | None) -> None:
        """Given between a step's end and the next pass, they belong to the step that has just ended."""
        self.has_loss |= values.get("loss") is not None
        if self.state.is_working or not self._steps:
            super().metrics(**values)
        else:
            self._handover.add(StepRecord(self._last_number, self._steps, given=self._numbers(values)))

    def domains(self, names: str | Sequence[str] | None) -> None:
        """Label the passes that follow: one name for all their sequences, or a name for each."""
        self.labelled_domains = names

    def flush(self) -> bool:
        self.attempt(self.settle)
        return super().flush()

    def close(self, status: str | None = None) -> None:
        if status is not None and self.is_open:
            self.attempt(self._finish_run, status)
        super().close(status)
        # The program may go on to another model, which needs this one's memory.
        self.layout, self.on_first_pass = ModelLayout(self.layout.framework), []

    def close_at_exit(self, error: BaseException | None) -> None:
        """`raise SystemExit` leaves no trace, but a job that has finished is not in the middle of a step."""
        if error is None and self._steps and self.state.awaits_backward and self.state.over_at is None:
            self.close("stopped")
        super().close_at_exit(error)

    # For the hooks

    @property
    def has_cross_entropy(self) -> bool:
        """Whether the model returns a loss, and the loop has not been seen to minimise something else."""
        is_passed_by = self.loss_is_watched and (self.has_trained or self.state.has_backward)
        return self.model_gives_loss and (self.loss_is_objective or not is_passed_by)

    @property
    def is_aside(self) -> bool:
        """Whether the loop is in a stage inside which nothing counts, such as an evaluation."""
        return self.stages.held is not None or self.timeline.part in ASIDES

    def begin_work(self) -> None:
        """A pass that counts begins, or a trainer's step."""
        self.settle()
        self._evaluation_began = None
        if self.in_step and not self.state.is_working:
            self.state.is_working = True
            self._heartbeat.begin_step(self._step_number())

    def begin_pass(self, training: bool) -> bool:
        """Whether a forward pass counts."""
        self.thread = threading.get_ident()
        while self.on_first_pass:
            self.attempt(self.on_first_pass.pop())
        if self.timeline.clock.is_capturing():
            return training
        self._handover.poll()
        if self.is_aside or not (training or self.evaluation):
            self.uncounted_passes += 1
            return False
        cleared_at, self.state.cleared_at = self.state.cleared_at, None
        if cleared_at and self.has_trained and not self.trains_in_eval_mode:  # Else it may have been a trial pass.
            self.skip_update(cleared_at)
        self.begin_work()
        state = self.state
        if state.clears_after_forward and not state.awaits_backward:
            state.may_begin_at = self.timeline.bookmark()
        state.awaits_backward = training
        return self.in_step

    def next_microbatch(self, chunk: object) -> int:
        """Every schedule takes a chunk's microbatches in order."""
        self.state.passes[chunk] += 1
        return self.state.passes[chunk] - 1

    def recount_as_training(self) -> None:
        """Backward has reached a pass that was taken for an evaluation."""
        since, self.state.may_train_since = self.state.may_train_since, None
        if since:
            self.timeline.relabel(since, COMPUTE)
        self.trains_in_eval_mode = True
        self.begin_work()
        self.note_backward()

    def skip_update(self, at: Bookmark) -> None:
        """The step turns out to have ended there, with no update. A pass since then is the next one's."""
        before = self.state
        before.found[SKIPPED] = 1
        self.end_step(at)
        if before.may_begin_at is at:
            self.begin_work()
            self.state.passes, self.state.awaits_backward = before.passes, True

    def begin_trainer_step(self, number: int | None) -> None:
        if self.driver == "loop":
            return
        self.driver, self.state.over_at = "trainer", None
        if not self._steps or self.state.is_working:  # Passes before it warm up a graph, or were of a step that raised.
            self._begin_step(self._record.number if self._record else None)
        if number is not None:
            self.number_step(number)
        self.begin_work()

    def number_step(self, number: int) -> None:
        """A trainer that starts again from an earlier step, under one recorder, has its steps counted on."""
        is_later = number > (self.last_step if self._steps else self._last_number or 0)
        if self.driver != "loop" and self._record and self._record.number != number and is_later:
            self._begin_step(number)

    def note_backward(self) -> None:
        state = self.state
        state.clears_after_forward |= state.cleared_at is not None
        state.has_backward, state.awaits_backward, state.cleared_at, state.may_begin_at = True, False, None, None

    def end_trainer_step(self, error: BaseException | None = None) -> None:
        if self.driver == "trainer" and error is None:
            self.end_step()
        elif self.driver == "trainer":
            self._abandon_step(error)
            self._begin_step(None)

    def end_step(self, at: Bookmark | None = None) -> None:
        if graph := self.graphs.capturing:
            graph.after_replay.append(partial(self._end_replayed_step, self.state.found.copy()))
            return
        self.attempt(self._end_step, at)
        self._begin_step(None)

    def may_end_step(self) -> None:
        """The step is over here, unless an optimizer of the model steps before anything else happens."""
        if self.driver == "optimizer" and not self.timeline.clock.is_capturing():
            self.state.over_at = self.timeline.bookmark()

    def settle(self) -> None:
        if self.state.over_at and not torch_private.in_backward() and not self.timeline.clock.is_capturing():
            self.end_step(self.state.over_at)

    def add_loss(self, total: Tensor, weight: Tensor, aux_loss: Tensor | None = None) -> None:
        self.model_gives_loss, self.has_aux_loss = True, aux_loss is not None
        aux_weight = torch.full_like(total, aux_loss is not None)
        values = [total, weight, aux_weight if aux_loss is None else aux_loss, aux_weight]
        self._loss_sums += torch.stack(values).view(2, 2).to(self._loss_sums)

    def add_rollout(self, rollout: Rollout) -> None:
        if self._record:
            self._record.rollouts.append(rollout)
            self._compared_until, self.routing.by_token = self._record.index + COMPARED_STEPS, True

    def describe(self, key: str, value: Any) -> None:
        """Add to run.json, from any rank."""
        self.background.tell(Facts({key: value}))

    def stop_timing(self, reason: str) -> None:
        self.stages.is_off = True
        self.stages.discard()
        self.note(reason)

    def interrupt(self, labels: StageLabels | None) -> Interruption | None:
        """Begin a stage around the model's, if the training thread runs it. Nothing is timed inside an aside."""
        is_ours = threading.get_ident() == self.thread or torch_private.in_backward()
        if labels is None or not is_ours or self.timeline.part in ASIDES:
            return None
        _, _, stage, _ = labels
        if stage in (*ASIDES, "data"):
            self.settle()
        if self.evaluation and stage in ("eval", "rollout"):
            return None
        if stage != "data":
            self._evaluation_began = self._evaluation_began if stage == "eval" else None
        return self.stages.interrupt(labels, hold=stage in (*ASIDES, "no_grad", "compile"))

    def time(self, owner: Any, name: str, stage: str | LabelsOf) -> None:
        """Make a function's calls a stage."""
        labels_of = (lambda call: (None, None, stage, None)) if isinstance(stage, str) else stage
        self.interceptor.follow(
            owner,
            name,
            lambda call: self.interrupt(labels_of(call)),
            lambda call: self.stages.resume(call.state, call.error),
        )

    def begin_uncounted_pass(self, is_evaluation: bool, may_train: bool) -> Interruption | None:
        """What lies between two passes in eval mode, such as loading their data, is evaluation too."""
        began = self._evaluation_began
        if is_evaluation and began and not self.is_aside:
            self.timeline.relabel(began, "eval")
            self.state.may_train_since = None
        if may_train:
            self.settle()
            self.state.may_train_since = self.timeline.bookmark()
        return self.interrupt((None, None, "eval" if is_evaluation else "no_grad", None))

    def end_uncounted_pass(self, interruption: Interruption | None, error: BaseException | None) -> None:
        was_evaluation = interruption is not None and self.stages.held == "eval"
        self.stages.resume(interruption, error)
        if was_evaluation:
            self._evaluation_began = self.timeline.bookmark()

    # Steps

    def _begin_step(self, number: int | None) -> None:
        super()._begin_step(number)
        self.state, self._evaluation_began = StepState(), None
        self.routing.by_token |= self._steps < self._compared_until
        self._loss_sums.zero_()

    def _end_step(self, at: Bookmark | None = None) -> None:
        self.attempt(self.stages.reset)
        self.attempt(self._add_found_metrics)
        super()._end_step(at)
        self.state = StepState()
        if self._steps == LOSS_EXPECTED_BY:
            self._explain_missing_loss()

    def _end_replayed_step(self, found: Mapping[str, Number]) -> None:
        """The graph's tensors, such as its gradient norm, now hold this replay's values."""
        if self.driver == "optimizer":
            self.state.found = {**found, **self.state.found}
            self.end_step()

    def _end_or_drop_step(self) -> None:
        """The step that is open after the last may have done no work."""
        if self.state.over_at or (self.state.is_working and self.driver == "optimizer"):
            self._end_step(self.state.over_at)
        else:
            self._abandon_step(None)

    def _abandon_step(self, error: BaseException | None) -> None:
        if self.state.over_at:
            self._end_step(self.state.over_at)
        self.stages.fail()
        self.state = StepState()
        super()._abandon_step(error)

    def _add_found_metrics(self) -> None:
        if (record := self._record) is None:
            return
        self.has_trained |= self.state.has_backward
        record.means = {name: [value, 1] for name, value in self._numbers(self.state.found).items()}
        if self.has_cross_entropy:
            means = self.routing.to_host(
                torch.stack([self._loss_sums[:, 0] / self._loss_sums[:, 1], self._loss_sums[:, 1]])
            )
            record.means.setdefault("loss", [means[0, 0], means[1, 0]])
            record.means.setdefault("aux_loss", [means[0, 1], means[1, 1]])
        self.has_loss |= "loss" in record.means

    def _explain_missing_loss(self) -> None:
        if self.has_loss or not self.has_trained or not any(chunk.has_head for chunk in self.layout.chunks):
            return
        reason = "the model's own is not what the loop minimises" if self.model_gives_loss else "the model returns none"
        self.note(
            f"No loss was recorded: {reason}. Give attach the Trainer in the model's place, or call "
            "recorder.metrics(loss=...)."
        )

    def _finish_run(self, status: str) -> None:
        is_one_long_step = self.driver == "optimizer" and not (self._steps or self.state.over_at)
        is_one_long_step &= self.state.has_backward and max(self.state.passes.values(), default=0) > 1
        if status == "finished":
            self._end_or_drop_step()
        else:
            self._abandon_step(None)
        self._explain_missing_loss()
        if is_one_long_step:
            self.note("No optimizer's step was seen, so all passes are one step. Mark each with `recorder.step()`.")
        if status != "finished" or (self._steps and self.router_calls):
            return
        if self._steps:
            if any(chunk.routers for chunk in self.layout.chunks):
                self.note(
                    "No routing was recorded: steps ran, but not the model's routers. A fused kernel may replace them, "
                    "or a trainer the model, as `model_init` does."
                )
        elif self.uncounted_passes:
            passes = (
                "its one forward pass" if self.uncounted_passes == 1 else f"all {self.uncounted_passes} forward passes"
            )
            self.note(
                f"Nothing was recorded: {passes} ran in eval mode or without gradients, and no backward followed. "
                "Give attach evaluation=True to record such passes, as of generate()."
            )
        else:
            self.note(
                "Nothing was recorded: the model was not called while attached. Attach the one that the loop runs."
            )
