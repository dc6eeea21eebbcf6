"""Kernels, and short training runs of the tiny presets. None of this is timed, so it can all run at once."""

import math
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.gpu_check import packages
from benchmarks.gpu_check.runner import Row, Runner, metric, rows_of, set_options

BF16 = "train.precision=bf16"
LOSS_TOLERANCE = 0.02


def kernels(runner: Runner, operator: str) -> Iterator[Row]:
    from moescope.checks.operator_cases import FUSED

    part = "kernel" if runner.gpus or operator not in FUSED else "reference"
    found = runner.lines("moescope.checks.operators", part, operator, TRITON_INTERPRET="0" if runner.gpus else "1")
    for _, where, case, passed, detail in found:
        yield {"on": where, "case": case, "passed": passed, "detail": detail}


def losses(runner: Runner, preset: str, variants: list[str]) -> Iterator[Row]:
    """Each variant must end close to fp32 on a CPU, which the tests hold to transformers."""
    expected = _last_losses(_train(runner, preset, "train.device=cpu"))

    def variant(settings: str) -> Iterator[Row]:
        found = _last_losses(_train(runner, preset, settings))
        close = all(math.isclose(found[name], expected[name], rel_tol=LOSS_TOLERANCE) for name in expected)
        yield found | {"cpu_fp32_loss": expected["loss"], "passed": close}

    for settings in variants:
        yield from rows_of(partial(variant, settings), preset=preset, settings=settings)


def resume(runner: Runner) -> Iterator[Row]:
    """The first step after a checkpoint shows the weights and the data's order, the second the optimizer's state."""
    if lacking := packages.missing(packages.TO_RESUME):
        yield {"passed": None, "detail": f"needs {', '.join(lacking)}"}
        return
    settings = f"{BF16} train.steps=4 train.checkpoint_every=2"
    run = _train(runner, "tiny-qwen3", settings)
    unbroken = metric(run, "loss")
    shutil.rmtree(run / "checkpoints" / "step-00000004")
    shutil.rmtree(run / "metrics")
    resumed = metric(_train(runner, "tiny-qwen3", settings, "--resume", run=run), "loss")
    worst = max(abs(resumed[step] / unbroken[step] - 1) for step in (3, 4))
    yield {"passed": sorted(resumed) == [3, 4] and worst < 1e-4, "detail": f"losses differ by {worst:.1e}"}


def exchange(runner: Runner) -> Iterator[Row]:
    """In a group of one, every token comes back to where it was, so the losses are those of a run with no exchange."""
    small = "train.global_batch=4 train.micro_batch=1 train.seq_len=16 train.steps=2 model.num_layers=2"
    settings, run = f"{small} {BF16} parallel.schedule=dualpipev", runner.new_run()
    calls = runner.probe("exchange", run, *settings.split())
    found, expected = metric(run, "grad_norm"), metric(_train(runner, "tiny-qwen3", settings), "grad_norm")
    worst = max(abs(found[step] / expected[step] - 1) for step in expected)
    yield {
        "passed": calls > 0 and worst < LOSS_TOLERANCE,
        "detail": f"{calls} all-to-alls; gradient norms differ by {worst:.1e}",
    }


def attach(runner: Runner) -> Iterator[Row]:
    yield from runner.lines("benchmarks.gpu_check.attached", *([] if runner.gpus else ["--stand-in"]))


def _train(runner: Runner, preset: str, settings: str, *options: str, run: Path | None = None) -> Path:
    size = (
        "train.steps=20 train.eval_every=20" if runner.gpus else "train.steps=3 train.eval_every=3 model.num_layers=2"
    )
    base, run = f"train.global_batch=16 train.micro_batch=8 train.eval_batches=1 {size}", run or runner.new_run()
    runner.python("moescope.cli", "train", preset, *set_options(f"{base} {settings}"), f"--out={run}", *options)
    return run


def _last_losses(run: Path) -> dict[str, float]:
    by_step = {name: metric(run, name) for name in ("loss", "val_loss")}
    return {name: round(values[max(values)], 4) for name, values in by_step.items()}
