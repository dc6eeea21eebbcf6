"""The one object through which a training loop writes a run."""

import atexit
import gc
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self

import pyarrow as pa
import torch
from torch import Tensor

from moescope.instrumentation import schema, torch_private
from moescope.instrumentation.capture import captured
from moescope.instrumentation.clocks import CudaClock, HostClock, Mark
from moescope.instrumentation.copies import Copies, with_copies
from moescope.instrumentation.folder import PROFILE_ASKED, ROUTING_ASKED, RunFolder
from moescope.instrumentation.heartbeat import Heartbeat
from moescope.instrumentation.heartbeat_probes import is_out_of_memory
from moescope.instrumentation.job import RankGroup
from moescope.instrumentation.memory import MemoryTracker, keep_allocator_history, peak_share
from moescope.instrumentation.nsys import STEP_VARIABLE
from moescope.instrumentation.position import PositionTracker
from moescope.instrumentation.ranges import Range, listening
from moescope.instrumentation.routing import RouterCall, StepRouting, TokenBudget, to_host
from moescope.instrumentation.schema import RecordingError
from moescope.instrumentation.timing import Span, StageTimeline, compute_ms, timing_rows
from moescope.instrumentation.trackers import Trackers, require_installed
from moescope.instrumentation.writer import Rows, Writer

# How many of a job's first steps are sampled. On a CPU that is all of a short run. On a GPU a sampled step records
# two events for each stage, which holds the host back, so there it is the warm-up and four steady steps.
EARLY_STEPS_CPU, EARLY_STEPS_GPU = 100, 6

Afterwards = Callable[[], Mapping[str, float]]


class Recorder:
    """Records a run. In a distributed job every rank makes one, after `init_process_group`, and takes the same steps.

    docs/recording.md describes the arguments.
    """

    def __init__(
        self,
        run: str | Path,
        *,
        num_layers: int = 0,
        num_experts: int = 0,
        top_k: int = 0,
        device: torch.device | str | None = None,
        mesh: Mapping[str, int] | None = None,
        placement: Mapping[int, list[list[int]]] | None = None,
        batch_shape: tuple[int, int] | None = None,
        info: Mapping[str, Any] | None = None,
        resume_after: int | None = None,
        routing_tokens: int = 65536,
        routing_every: int = 0,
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
        device = torch.device(device or ("cuda" if torch.cuda.is_initialized() else "cpu"))
        cuda = device.type == "cuda"
        if cuda and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        self.run = Path(run).absolute()
        self.last_step = resume_after or 0
        self._first_step = self.last_step + 1
        self._early_steps = EARLY_STEPS_GPU if cuda else EARLY_STEPS_CPU
        self._num_layers, self._num_experts, self._batch_shape = num_layers, num_experts, batch_shape
        self._routing_every, self._timing_every = routing_every, timing_every
        self._capture_step = capture_step or int(os.environ.get(STEP_VARIABLE, 0))
        self._memory_step, self._snapshots = memory_step, memory_snapshot and cuda

        self._job = RankGroup(device, mesh, alone)
        sizes = {"num_layers": num_layers, "num_experts": num_experts, "top_k": top_k}
        record = {"routing_tokens": routing_tokens, "routing_every": routing_every, "timing_every": timing_every}
        about = {**(info or {}), "routing": sizes, "record": record | {"memory_step": memory_step}}
        self._folder = RunFolder(self.run, self._job, about, dict(placement) if placement else None, resume_after)
        self._writer = Writer(self.run, self._job.rank)
        position = PositionTracker(self.last_step)
        self._timeline = StageTimeline(CudaClock(device) if cuda else HostClock(), position)
        self._heartbeat = Heartbeat(self.run, self._job, position, stall_after_s)
        wanted = (tensorboard, wandb_project) if self._job.rank == 0 else (False, None)
        self._trackers = Trackers(self.run, self._first_step, about.get("config"), *wanted)
        self._budget = TokenBudget(routing_tokens if batch_shape or not resume_after else 0, self._job, batch_shape)
        self._routing_metadata = schema.routing_metadata(num_experts, top_k)
        self._sequences = Counter[int]()  # Seen by each layer, to number the samples that come without numbers.

        # The step in progress.
        self._metrics: dict[str, float | Tensor] | None = None
        self._routing: StepRouting | None = None
        self._copies: Copies | None = None
        self._calls = Counter[int]()
        self._microbatch: int | None = None
        self._error_outside: BaseException | None = None  # One that ended the job without passing through `step`.

        self.on_close = ExitStack()  # Undoes what was hooked into the process or into a model.
        self._closed = False
        gc.callbacks.append(self._timeline.on_gc)
        self.on_close.callback(gc.callbacks.remove, self._timeline.on_gc)
        atexit.register(self._close_at_exit)
        if self._snapshots:
            keep_allocator_history()

    @property
    def in_step(self) -> bool:
        return self._metrics is not None

    @contextmanager
    def step(self, number: int | None = None, afterwards: Afterwards | None = None) -> Iterator[None]:
        """One optimizer step: the next, unless numbered. One that raises leaves no rows but those of its memory.

        `afterwards` is called once the step's clock has stopped, as for an evaluation, and returns more metrics.
        """
        step = self.last_step + 1 if number is None else number
        if self._closed or self.in_step or step <= self.last_step:
            state = "is closed" if self._closed else "is in a step" if self.in_step else f"is past {self.last_step}"
            raise RecordingError(f"step {step} cannot begin: the recorder {state}. Steps count up from 1, one by one.")
        if self._writer.data_error:
            raise self._writer.data_error
        began = time.monotonic()
        self._heartbeat.begin_step(step)
        with self._noting_failure():
            yield from self._record_step(step, afterwards)
        if self.last_step == step:
            self._heartbeat.end_step(step, time.monotonic() - began)

    def end_of_work(self) -> None:
        """For hooks that keep a step open until the next begins: what follows may be a checkpoint, and is no stall."""
        self._timeline.position.mark_step(self.last_step, in_step=False)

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
        """A context manager around one stage. Stages do not nest."""
        timeline = self._timeline
        labels = (self._microbatch if microbatch is None else microbatch, layer, name, phase)
        if timeline.spans is None and timeline.memory is None and not listening():
            return timeline.untimed(labels)
        return Span(timeline, labels)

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
    ) -> None:
        """One router's decision: ids and weights as [tokens, k] or [sequences, length, k]. An id of -1 is no expert.

        A call outside a step is evaluation, and one during backward is recomputation. Neither is counted.
        """
        if (routing := self._routing) is None or torch_private.in_backward():
            return
        if not (self._num_experts and 0 <= layer < self._num_layers):
            raise RecordingError(
                f"layer {layer} is not among num_layers = {self._num_layers} with num_experts = {self._num_experts}. "
                "Give the recorder the whole model's sizes."
            )
        if expert_ids.dim() < 2 or expert_ids.is_floating_point() or expert_ids.dtype == torch.bool:
            raise RecordingError(
                f"layer {layer}: expert_ids is {expert_ids.dtype} {list(expert_ids.shape)}. "
                "Give integers as [tokens, k]; of a [tokens, experts] map, give its top-k indices."
            )
        if microbatch is None:
            microbatch = self._calls[layer] if self._microbatch is None else self._microbatch
            self._calls[layer] += 1
        ids = expert_ids if expert_ids.dim() == 2 else expert_ids.flatten(0, -2)
        if samples is None:
            shaped = (tensor for tensor in (token_ids, mask) if tensor is not None and tensor.dim() == 2)
            sequences = len(expert_ids) if expert_ids.dim() > 2 else len(next(shaped, domains or [""]))
            samples = self._number(layer, sequences)
        if routing.by_token:
            routing.add(RouterCall(layer, microbatch, domains, ids, mask, weights, samples, positions, token_ids))
        else:
            routing.add(RouterCall(layer, microbatch, None, ids, mask, None, None, None, None))

    def copies(self, experts: Mapping[int, Sequence[int]], assignments: Tensor) -> None:
        """What this rank's spare slots held in each layer of the step, and served: [layers, microbatches, slots]."""
        self._copies = Copies(experts, assignments)

    def metrics(self, **values: float | Tensor | None) -> None:
        """Numbers for this step's row of `metrics`. Tensors are read after the step. Rank 0's values are written."""
        if self._metrics is None:
            raise RecordingError("metrics were given outside a step. Give them inside `with recorder.step():`.")
        for name, value in values.items():
            if name == "step" or (isinstance(value, Tensor) and value.numel() != 1):
                raise RecordingError(f"the metric {name} cannot be stored. Give one number, and leave out the step.")
            if value is not None and self._job.rank == 0:
                self._metrics[name] = (
                    to_host(value, torch.float64, self._job) if isinstance(value, Tensor) else float(value)
                )

    def update(self, **info: Any) -> None:
        """Add to run.json."""
        self._folder.update(**info)

    def flush(self) -> bool:
        """Wait for the finished steps' rows, as before a checkpoint, and say whether they are all on the disk."""
        return self._writer.flush()

    def close(self, status: str | None = None) -> None:
        """With no status the run has finished, unless an error is on its way out, as in a `finally` clause."""
        if self._closed:
            return
        if status is None:
            self._close_after(None if isinstance(error := sys.exception(), StopIteration) else error)
            return
        self.on_close.close()
        self._closed = True
        atexit.unregister(self._close_at_exit)
        self._writer.close(failed=status == "failed")
        data_error = self._writer.data_error
        ended = "failed" if data_error else status
        if data_error and status != "failed":
            self._heartbeat.note_failure(data_error)
        self._folder.update(status=ended, last_step=self.last_step)
        self._heartbeat.close(ended)
        self._trackers.close(failed=ended == "failed")
        self._folder.release()
        if data_error and status != "failed":
            raise data_error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._close_after(error)

    def _close_after(self, error: BaseException | None) -> None:
        status = _status_after(error)
        if error is not None and status == "failed" and not self._closed:
            self._heartbeat.note_failure(error)
            self._error_outside = error if self._timeline.position.read().in_step else None
        self.close(status)

    def _close_at_exit(self) -> None:
        error = getattr(sys, "last_value", None)
        if error is None and self._heartbeat.has_failed:  # A launcher caught it, as torch.multiprocessing does.
            self.close("failed")
        self._close_after(error)

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # The data has ended. On its way through a generator, that becomes the cause of a RuntimeError.
            if not isinstance(error.__cause__ or error, StopIteration):
                self._heartbeat.note_failure(error)
            raise

    def _record_step(self, step: int, afterwards: Afterwards | None) -> Iterator[None]:
        job, clock = self._job, self._timeline.clock
        asked = job.broadcast(self._folder.take_triggers() if job.rank == 0 else 0)
        all_tokens = bool(asked & ROUTING_ASKED) or _due(step, self._routing_every)
        capture = bool(asked & PROFILE_ASKED) or step == self._capture_step
        early = self._timing_every > 0 and step < self._first_step + self._early_steps
        sampled = bool(asked) or capture or early or _due(step, self._timing_every)
        if sampled and not early:
            job.align_clocks()
        self._heartbeat.capturing = capture
        with ExitStack() as stack:
            if capture:
                stack.enter_context(captured(self.run / schema.PROFILES / f"step{step}-rank{job.rank}.json.gz", job))
            stack.callback(Range(job.label).close)
            stack.callback(Range(f"step={step}").close)
            stack.enter_context(self._watch_memory(step, step == self._memory_step and not capture))
            stack.enter_context(self._noting_failure())  # Before the above, which take seconds to finish.
            metrics: dict[str, float | Tensor] = {}
            self._metrics = metrics
            by_token = all_tokens or self._budget.has_tokens_left(step)
            self._routing = routing = StepRouting(job, self._num_layers, self._num_experts, by_token)
            self._calls.clear()
            self._timeline.begin(sampled)
            began = clock.mark()
            try:
                yield
            finally:
                self._metrics = self._routing = None
                spans = self._timeline.end()
            if self._error_outside:  # The hooks are closing a step that failed, so it is dropped.
                return
            ended = clock.mark()
        self.last_step = step
        self._heartbeat.device_memory = peak_share(job.device, job.devices[job.rank]["memory_bytes"])
        routing_rows: Rows = dict  # A dense model has no routing tables.
        if self._num_experts:
            routing_rows = routing.end(step, sampled, None if all_tokens else self._budget)
        copies, self._copies = self._copies, None
        if copies and (sampled or by_token):
            routing_rows = with_copies(routing_rows, copies, step, job)
        if afterwards:
            self.end_of_work()
            metrics |= {name: float(value) for name, value in afterwards().items()}
        self._submit(step, (began, ended), metrics, spans, routing_rows)

    def _number(self, layer: int, sequences: int) -> range:
        numbered = self._sequences[layer]
        self._sequences[layer] += sequences
        return self._job.sample_numbers(self._first_step, numbered, sequences)

    @contextmanager
    def _watch_memory(self, step: int, throughout: bool) -> Iterator[None]:
        """Follow memory through the step if asked, and in any step say what was held when it ran out."""
        job, out_of_memory = self._job, False
        snapshot = self.run / schema.SNAPSHOTS / f"step{step}-rank{job.rank}.pickle" if self._snapshots else None
        if throughout:
            self._timeline.memory = MemoryTracker(job.device, snapshot)
            self._timeline.memory.begin()
        try:
            yield
            out_of_memory = self._error_outside is not None and is_out_of_memory(self._error_outside)
        except (RuntimeError, MemoryError) as error:
            out_of_memory = is_out_of_memory(error)
            raise
        finally:
            memory, self._timeline.memory = self._timeline.memory, None
            if memory or out_of_memory:
                tables = (memory or MemoryTracker(job.device, snapshot)).finish(
                    step, job.rank, job.clock_offset, out_of_memory
                )
                self._writer.submit(step, lambda: tables)

    def _submit(
        self,
        step: int,
        marks: tuple[Mark, Mark],
        metrics: dict[str, float | Tensor],
        spans: list[Span],
        routing_rows: Rows,
    ) -> None:
        job, clock, offset_ns = self._job, self._timeline.clock, self._job.clock_offset
        copied = clock.mark()

        def rows() -> dict[str, pa.Table]:
            read = clock.reader(copied)
            tables = routing_rows()
            if spans:
                tables["timing"] = timing_rows(spans, step, job.rank, read, offset_ns)
                self._heartbeat.note_compute(step, compute_ms(tables["timing"]))
            if "routing" in tables:
                tables["routing"] = tables["routing"].replace_schema_metadata(self._routing_metadata)
            if job.rank == 0:
                row: dict[str, Any] = dict.fromkeys(schema.TABLES["metrics"])
                row |= {"step": step, "step_time_s": (read(marks[1]) - read(marks[0])) / 1e9}
                row |= {name: float(value) for name, value in metrics.items()}
                if row["tokens_per_s"] is None and row["step_time_s"]:
                    routed = tables["load"]["tokens"][:1].to_pylist() if "load" in tables else []
                    seen = [self._batch_shape[0] * self._batch_shape[1]] if self._batch_shape else routed
                    row["tokens_per_s"] = seen[0] / row["step_time_s"] if seen else None
                kinds = {name: pa.int32() if name == "step" else pa.float64() for name in row}
                tables["metrics"] = pa.table({name: pa.array([row[name]], kinds[name]) for name in row})
                self._heartbeat.note_metrics(row)
                self._trackers.log(row, tables.get("load"))
            return tables

        self._writer.submit(step, rows)


def _status_after(error: BaseException | None) -> str:
    if isinstance(error, SystemExit):  # From 128 on, an exit status stands for a signal.
        failed = error.code not in (None, 0) and not (isinstance(error.code, int) and error.code >= 128)
        return "failed" if failed else "stopped"
    return "finished" if error is None else "failed" if isinstance(error, Exception) else "stopped"


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
