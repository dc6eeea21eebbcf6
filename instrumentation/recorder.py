"""The one object through which a training loop writes a run."""

import gc
import logging
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from moescope.instrumentation import process_end, schema, torch_private
from moescope.instrumentation.background.root import Facts, RunSettings
from moescope.instrumentation.background.step_tables import StepRecord, StepTables
from moescope.instrumentation.background.thread import STUCK_AFTER_S, Background
from moescope.instrumentation.background.tokens import TokenBudget, TokenRows
from moescope.instrumentation.background.trackers import require_installed
from moescope.instrumentation.checkpoint_rows import CheckpointRows, CheckpointSpan
from moescope.instrumentation.clocks import CudaClock, HostClock
from moescope.instrumentation.graphs import GraphWatcher
from moescope.instrumentation.handover import DEVICE_WAIT_S, Handover
from moescope.instrumentation.heartbeat import Heartbeat
from moescope.instrumentation.heartbeat_probes import is_out_of_memory
from moescope.instrumentation.job import Job
from moescope.instrumentation.loop_routes import LoopRoutes
from moescope.instrumentation.memory import allocator_figures
from moescope.instrumentation.position import PositionTracker
from moescope.instrumentation.profilers import StepProfilers
from moescope.instrumentation.ranges import Range, listening
from moescope.instrumentation.redaction import as_fields, without_secrets
from moescope.instrumentation.routing import Copies, StepRouting
from moescope.instrumentation.sampling import Sampler
from moescope.instrumentation.schema import RecordingError
from moescope.instrumentation.timing import Bookmark, Span, TimedSpan, Timeline

Afterwards = Callable[[], Mapping[str, float]]


class Recorder:
    """Records a run. In a distributed job every rank makes one, after `init_process_group`.

    docs/recording.md describes the arguments.
    """

    is_attached = False

    def __init__(
        self,
        run: str | Path,
        *,
        num_layers: int = 0,
        num_experts: int = 0,
        top_k: int = 0,
        expert_groups: int = 1,
        device: torch.device | str | None = None,
        mesh: Mapping[str, int] | None = None,
        placement: Mapping[int, list[list[int]]] | None = None,
        batch_shape: tuple[int, int] | None = None,
        info: Any = None,
        resume_after: int | None = None,
        routing_tokens: int = 65536,
        routing_every: int = 0,
        token_ids: bool = False,
        timing_every: int = 100,
        capture_step: int | None = None,
        memory_step: int | None = None,
        memory_snapshot: bool = False,
        alone: bool = False,
        stall_after_s: float = 15,
        tensorboard: bool | str | Path = False,
        wandb_project: str | None = None,
    ) -> None:
        if not 0 <= num_experts <= schema.MAX_EXPERTS or (num_experts and min(num_layers, top_k) < 1):
            raise RecordingError(
                f"num_experts = {num_experts}, num_layers = {num_layers} and top_k = {top_k} describe no model. "
                f"Give all three, with at most {schema.MAX_EXPERTS} experts, or none for a dense model."
            )
        if not 0 < stall_after_s < 1e9:
            raise RecordingError(f"stall_after_s = {stall_after_s} is no length of time. Give seconds, such as 60.")
        schema.require_path(run)
        require_installed(tensorboard, wandb_project)
        self.run, self.job = Path(run).absolute(), Job(device, mesh, alone)
        process_end.end_earlier(self.run, even_if_open=self.is_attached)
        job, position = self.job, PositionTracker(resume_after or 0)
        self.timeline = Timeline(CudaClock(job.device) if job.on_gpu else HostClock(), position)
        self.routing = StepRouting(job.device, num_layers, num_experts)
        self.on_close = ExitStack()  # Undoes what was hooked into the process or into a model.

        budget = TokenBudget(routing_tokens if batch_shape or not resume_after else 0, job, batch_shape)
        self._sampler = Sampler(job, budget, routing_every, timing_every, capture_step, memory_step)
        sizes = {"num_layers": num_layers, "num_experts": num_experts, "top_k": top_k, "expert_groups": expert_groups}
        record = {"routing_tokens": routing_tokens, "routing_every": routing_every, "timing_every": timing_every}
        record |= {"memory_step": memory_step, "token_ids": token_ids}  # type: ignore[dict-item]
        settings = RunSettings(
            info=as_fields(info) | {"routing": sizes, "record": record},
            placement=dict(placement) if placement else None,
            resume_after=resume_after,
            step_tokens=batch_shape[0] * batch_shape[1] if batch_shape else None,
            tensorboard=tensorboard,
            wandb_project=wandb_project,
            raises=not self.is_attached,
        )
        rows = TokenRows(job, schema.routing_metadata(num_experts, top_k), token_ids)
        self._device = _describe(job.device)
        self._heartbeat = Heartbeat(self.run, job, self.timeline, stall_after_s)
        tables = StepTables(job, rows, budget, self.is_attached)
        self.background = Background(self.run, job, settings, tables, self._heartbeat, dict(self._device))
        if job.rank == 0 and self.background.started.wait(STUCK_AFTER_S) and self.background.error:
            self.background.end()
            raise self.background.error
        self.background.tell(Facts(routing=sizes))

        self._last_number = resume_after  # None while nobody has numbered a step.
        self._steps = 0  # That this job has ended.
        self._handover = Handover(self.timeline.clock, self.background.submit)
        self._checkpoint_rows = CheckpointRows(self._handover, self.background, self.attempt)
        self._profilers = StepProfilers(self.run, job, self.timeline, self.background, memory_snapshot)
        self._routes = LoopRoutes(self.routing, self.timeline, num_layers, num_experts, self.note_fault)
        self._notes: set[str] = set()
        self._closed = False

        # The step in progress.
        self._record: StepRecord | None = None
        self._microbatch: int | None = None

        gc.callbacks.append(self.timeline.on_gc)
        self.on_close.callback(gc.callbacks.remove, self.timeline.on_gc)
        self.graphs = GraphWatcher(self)
        process_end.follow(self)

    @property
    def last_step(self) -> int:
        return self.background.notice.origin + self._steps if self._last_number is None else self._last_number

    @property
    def steps_ended(self) -> int:
        """By this job."""
        return self._steps

    @property
    def in_step(self) -> bool:
        return self._record is not None

    @contextmanager
    def step(self, number: int | None = None, afterwards: Afterwards | None = None) -> Iterator[None]:
        """One iteration of the loop: the next, unless numbered. One that raises leaves only its memory and faults.

        `afterwards` is called as an evaluation, outside the step's time, and returns more metrics.
        """
        is_past = number is not None and number <= (self.last_step if self._steps else self._last_number or 0)
        if self.in_step or is_past or (self._closed and process_end.is_followed(self)):
            state = "is closed" if self._closed else "is in a step" if self.in_step else f"is past {self.last_step}"
            raise RecordingError(f"step {number or self.last_step + 1} cannot begin: the recorder {state}.")
        if self.background.error and self.background.notice.job and not self.is_attached:
            raise self.background.error
        self.attempt(self._begin_step, number)
        try:
            yield
            if afterwards:
                self.attempt(self._profilers.stop)
                with Recorder.stage(self, "eval"):
                    self.metrics(**afterwards())
        except BaseException as error:
            self.attempt(self._abandon_step, error)
            raise
        self.attempt(self._end_step)

    @contextmanager
    def microbatch(self, index: int) -> Iterator[None]:
        """States the microbatch for the stages and router calls inside, unless they state their own."""
        outer, self._microbatch = self._microbatch, index
        opened = Range(f"microbatch={index}")
        try:
            yield
        finally:
            opened.close()
            self._microbatch = outer

    def stage(
        self, name: str, layer: int | None = None, phase: str | None = None, microbatch: int | None = None
    ) -> Span:
        """A context manager around one stage. Those inside a checkpoint, an evaluation or a rollout are not timed."""
        timeline = self.timeline
        labels = (self._microbatch if microbatch is None else microbatch, layer, name, phase)
        span = timeline.quick_span(labels)
        if layer is None:
            self.attempt(self._handover.poll)
            if span.part == "checkpoint" and timeline.part != "checkpoint":
                return CheckpointSpan(timeline, labels, self._checkpoint_rows)
        return TimedSpan(timeline, labels) if timeline.is_detailed or listening() else span

    def route(
        self,
        layer: int,
        expert_ids: Tensor,
        weights: Tensor | None = None,
        *,
        microbatch: int | None = None,
        mask: Tensor | None = None,
        samples: Tensor | Sequence[int] | None = None,
        positions: Tensor | None = None,
        token_ids: Tensor | None = None,
        domains: Sequence[str] | None = None,
        scores: Tensor | None = None,
    ) -> None:
        """One router's decision: ids and weights as [tokens, k] or [sequences, length, k]. An id of -1 is no expert.

        A call outside a step is evaluation, and one during backward is recomputation. Neither is counted.
        """
        microbatch = self._microbatch if microbatch is None else microbatch
        self._routes.add(layer, microbatch, expert_ids, weights, scores, mask, samples, positions, token_ids, domains)

    def copies(self, experts: Mapping[int, Sequence[int]], assignments: Tensor) -> None:
        """What this rank's spare slots held in each layer of the step, and served: [layers, microbatches, slots]."""
        if self.routing.is_sampled or self.routing.by_token:
            self.routing.copies = Copies(experts, self.routing.to_host(assignments, torch.int32))

    def metrics(self, **values: float | Tensor | None) -> None:
        """Numbers for this step's row of `metrics`. Tensors are read later. The lowest rank that gives one counts."""
        if self._record is None:
            raise RecordingError("metrics were given outside a step. Give them inside `with recorder.step():`.")
        self._record.given |= self._numbers(values)

    def update(self, **info: Any) -> None:
        """Add to run.json."""
        if self.job.rank == 0:
            self.background.tell(Facts(without_secrets(info)))

    def flush(self) -> bool:
        """Wait for the finished steps' rows, and say whether they are all on the disk."""
        self.attempt(self._handover.poll, DEVICE_WAIT_S)
        flush = self.background.request_flush()
        return self.background.wait(flush.done) and flush.is_saved

    def close(self, status: str | None = None) -> None:
        """With no status the run has finished, unless an error is on its way out, as in a `finally` clause."""
        if status is None:
            self.close_after(None if isinstance(error := sys.exception(), StopIteration) else error)
        elif not self._closed:
            self._closed = True
            self.attempt(self.on_close.close)
            self.attempt(self._amend_last_step)
            self.attempt(self._handover.poll, DEVICE_WAIT_S if status == "finished" else 2)  # It may hang.
            self._heartbeat.release_signals()
            self.background.close(status)
            if self.background.error and self.background.notice.job and status != "failed" and not self.is_attached:
                raise self.background.error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close_after(error)

    # For the rest of this package

    def attempt(self, function: Callable[..., object], *arguments: Any) -> None:
        """Call a part of the recorder. Whatever goes wrong in it, the job goes on."""
        try:
            function(*arguments)
        except Exception as error:
            self.note_fault(error)

    def note_fault(self, error: Exception) -> None:
        logging.getLogger("moescope").debug("recording failed", exc_info=error)
        self.note(f"Part of a step was not recorded, and training goes on: {type(error).__name__}: {error}")

    def note(self, message: str) -> None:
        if message not in self._notes and len(self._notes) < 100:
            self._notes.add(message)
            self.background.note(without_secrets(message))

    def close_after(self, error: BaseException | None) -> None:
        if not self._closed:
            if error is not None:
                self.attempt(self._abandon_step, error)
            self.close(process_end.status_after(error))

    def close_at_exit(self, error: BaseException | None) -> None:
        if error is None and self._heartbeat.has_failed:  # A launcher caught it, as torch.multiprocessing does.
            self.close("failed")
        self.close_after(error)

    def close_in_forked_child(self) -> None:
        """The run is the parent's. Here steps and stages do nothing that anyone sees."""
        self._closed = True
        self.timeline.position.unshare()
        self.background.close_in_forked_child()

    @property
    def is_open(self) -> bool:
        return not self._closed

    @property
    def has_ended(self) -> bool:
        return self._closed and self.background.has_ended

    # Steps

    def _begin_step(self, number: int | None) -> None:
        """Also for a step that has begun and done no work, once its number is known."""
        self._profilers.stop(is_whole=False)
        self._handover.poll()
        step = self.last_step + 1 if number is None else number
        if number is None and self._last_number is not None:
            number = step
        self._record = record = StepRecord(number, self._steps + 1)
        plan = self._sampler.plan(step, record.index, self.background.notice)
        record.is_sampled, record.keeps_tokens = plan.is_sampled, plan.keeps_tokens
        timeline = self.timeline
        self._routes.begin_step()
        if not self.is_attached:  # There a step is open from the end of the last, and its work begins later.
            self._heartbeat.begin_step(step)
        self.routing.begin(plan.is_sampled, plan.keeps_tokens is not None)
        self.graphs.begin_step()
        timeline.compute_stream = None if self.is_attached else timeline.clock.current_stream()
        timeline.follow(plan.is_sampled, None, None)
        timeline.leave_all()
        self._profilers.start(step, plan)

    def _step_number(self) -> int:
        return (self._record and self._record.number) or self.last_step + 1

    def _end_step(self, at: Bookmark | None = None) -> None:
        """`at` is its end, if that has only now turned out to be it."""
        if (record := self._record) is None:
            return
        timeline, step = self.timeline, self._step_number()
        self.attempt(self._profilers.stop)
        self._routes.in_step = False
        self._record, self._steps, self._last_number = None, record.index, record.number
        self._heartbeat.end_step(step)
        record.routing = self.routing.end()
        record.stamps = self.graphs.copy_stamps() if record.is_sampled else None
        window = timeline.cut(at or timeline.bookmark())
        if self.job.on_gpu:
            record.device_memory = allocator_figures(self.job.device)
            peak = record.device_memory.get("peak_bytes")
            self._heartbeat.device_memory = peak and round(peak / self._device["memory_bytes"], 4)
        timeline.follow(self._sampler.is_due(step + 1, record.index + 1), None, None)
        self._handover.add(record, window)

    def _abandon_step(self, error: BaseException | None) -> None:
        """Its time counts for the next step, if the loop goes on."""
        is_failure = error is not None and process_end.status_after(error) == "failed"
        # The data has ended. On its way through a generator, that becomes the cause of a RuntimeError.
        if error is not None and is_failure and not isinstance(error.__cause__ or error, StopIteration):
            self._heartbeat.note_failure(error)
        if (record := self._record) is None:
            return
        step = self._step_number()
        self.attempt(self._profilers.stop, False, error is not None and is_out_of_memory(error))
        self._record, self._routes.in_step = None, False
        self.timeline.spans = []
        if is_failure:
            routing = self.routing.end()._replace(batches=[], calls=[])
            self._handover.add(StepRecord(step, record.index, routing=routing))

    def _amend_last_step(self) -> None:
        """A checkpoint or an evaluation after the last step has no next step to belong to."""
        if self._steps and not self.in_step:
            tail = self.timeline.cut(self.timeline.bookmark())
            self._handover.add(StepRecord(self._last_number, self._steps), tail, is_tail=True)

    def _numbers(self, values: Mapping[str, float | Tensor | None]) -> dict[str, float | Tensor]:
        numbers: dict[str, float | Tensor] = {}
        for name, value in values.items():
            if name == "step" or (isinstance(value, Tensor) and value.numel() != 1):
                raise RecordingError(f"the metric {name} cannot be stored. Give one number, and leave out the step.")
            if not all(placement.is_replicate() for placement in getattr(value, "placements", ())):
                self.note(f"The {name} that the loop gives is one rank's part of a DTensor. Give its full_tensor().")
            elif isinstance(value, Tensor):
                numbers[name] = self.routing.to_host(torch_private.local_part(value).reshape(()), torch.float64)
            elif value is not None:
                numbers[name] = float(value)
        return numbers


def _describe(device: torch.device) -> dict[str, Any]:
    if device.type != "cuda":
        return {"name": device.type, "memory_bytes": None}
    properties = torch.cuda.get_device_properties(device)
    return {"name": properties.name, "memory_bytes": properties.total_memory, "uuid": getattr(properties, "uuid", None)}
