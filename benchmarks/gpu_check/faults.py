"""One training job that is healthy at first, and then has each planted fault in turn, for a few steps and a capture."""

import statistics
import time
from collections import Counter
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks.gpu_check.loop import CONFIG, HEALTHY
from benchmarks.gpu_check.runner import Row, metric
from moescope.instrumentation.sampling import Sampler
from moescope.instrumentation.schema import PROFILES
from moescope.trainer.data.loader import Loader
from moescope.trainer.executor import Executor
from moescope.trainer.job import plan_job
from moescope.trainer.launch import launch
from moescope.trainer.models.layer import Layer

PHASES = (HEALTHY, "input_stall", "host_sync", "launch_bound")  # A fault has the name of the cause that it should give.
# Each fault adds this to a step of about 100 ms. The planted kernels are few enough to take a small part of it: their
# time leaves with the fault, but stays in a replay that only removes the cause.
FAULT_S, LAUNCHES = 0.03, 1_000


def train_with_faults(run: Path, settings: list[str], dry_run: bool) -> list[Row]:
    """For each phase, its capture, the time of the captured step, and the median time of the steps before it."""
    warm_up, timed, shrink = (1, 1, 100) if dry_run else (6, 5, 1)
    captured = {phase: warm_up + (index + 1) * (timed + 1) for index, phase in enumerate(PHASES)}
    run_step, read_batch, attention = Executor.run, Loader.batch, Layer.attention
    plan = Sampler.plan
    job = plan_job(str(CONFIG), settings, run, until=max(captured.values()))
    due: set[str] = set()  # The fault that has yet to strike in this step.
    passes = Counter[Layer]()  # In this step.

    def strikes(fault: str) -> bool:
        was_due = fault in due
        due.discard(fault)
        return was_due

    def faulty_step(executor: Executor, step: int) -> Any:
        due.clear()
        passes.clear()
        due.update(phase for phase, last in captured.items() if last - timed <= step <= last)
        return run_step(executor, step)

    def capturing_plan(sampler: Sampler, step: int, *args: Any) -> Any:
        # A first capture, which nothing uses, warms the profiler up.
        sampler._capture_step = step if step in (warm_up, *captured.values()) else None
        return plan(sampler, step, *args)

    def faulty_batch(loader: Loader, *args: Any) -> Any:
        if strikes("input_stall"):
            time.sleep(FAULT_S)
        return read_batch(loader, *args)

    def faulty_attention(layer: Layer, hidden: torch.Tensor, *args: Any) -> Any:
        passes[layer] += 1
        if "host_sync" in due and layer is next(iter(passes)) and passes[layer] > 1:
            # Without the sync, the last microbatch's queued backward would hide what the host does next.
            hidden.flatten()[0].item()
            _keep_host_busy(FAULT_S / (job.config.microbatches - 1))
        if strikes("launch_bound"):
            counter = torch.zeros((), device=hidden.device)
            for _ in range(LAUNCHES // shrink):
                counter.add_(1)
                _keep_host_busy(FAULT_S / LAUNCHES)
        return attention(layer, hidden, *args)

    with (
        mock.patch.object(Executor, "run", faulty_step),
        mock.patch.object(Sampler, "plan", capturing_plan),
        mock.patch.object(Loader, "batch", faulty_batch),
        mock.patch.object(Layer, "attention", faulty_attention),
    ):
        launch(job)
    seconds = metric(run, "step_time_s")
    return [
        {
            "phase": phase,
            "capture": str(run / PROFILES / f"step{last}-rank0.json.gz"),
            "captured_ms": 1e3 * seconds[last],
            "unprofiled_ms": 1e3 * statistics.median(seconds[step] for step in range(last - timed, last)),
        }
        for phase, last in captured.items()
    ]


def _keep_host_busy(seconds: float) -> None:
    """As a loop of Python does. A sleep this short would overshoot."""
    until = time.perf_counter() + seconds
    while time.perf_counter() < until:
        pass
