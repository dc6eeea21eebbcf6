"""The order of the check's parts, and the report that is written as they finish."""

import json
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.gpu_check import loop, packages, training
from benchmarks.gpu_check.runner import Row, Runner, rows_of, set_options
from benchmarks.gpu_check.training import BF16

LIMIT_S, DRY_RUN_LIMIT_S = 570, 3600
SCORES = "diagnose and whatif against the measured change"
# The dry run shrinks the benchmark to this: it shows that the script works, and measures nothing.
DRY_BENCHMARK = (
    "model.num_layers=1 train.seq_len=32 train.global_batch=1 train.micro_batch=1 record.memory_step=0 "
    "train.compile=true"
)

Section = tuple[str, list[Row]]


def write(scratch: Path, out: Path, dry_run: bool, only_score: bool) -> int:
    """Returns the exit status."""
    start, gpus, title = time.monotonic(), 0, "Scores of the captures kept by a GPU check"
    if only_score and not (out / loop.MEASURED).is_file():
        print(f"error: {out} has no {loop.MEASURED}. Name the folder of an earlier check with --out.", file=sys.stderr)
        return 2
    if not only_score:
        import torch

        gpus = torch.cuda.device_count()
        if not gpus and not dry_run:
            print("cannot answer: PyTorch sees no GPU. Add --dry-run to go through it on the CPU.", file=sys.stderr)
            return 3
        title = f"GPU check on {gpus} × {torch.cuda.get_device_name()}" if gpus else "DRY RUN: nothing ran on a GPU"
        out.mkdir(parents=True, exist_ok=True)
        (out / "log.txt").write_text("")
        (out / loop.MEASURED).unlink(missing_ok=True)
    text, passed = f"# {title}\n\n{packages.installed()}.\n", True
    if lacking := packages.missing(() if only_score else packages.TO_ANALYSE + packages.TO_RESUME):
        advice = (
            f"{packages.how_to_get(lacking)} The parts that need them are left out. To score the captures without "
            "them, bring the report's folder to another machine, and run this there with `--score`."
        )
        print(f"note: {advice}", file=sys.stderr)
        text += f"\n{advice}\n"
    runner = Runner(scratch, out, start + (LIMIT_S if gpus else DRY_RUN_LIMIT_S), gpus)
    path = out / ("scores.md" if only_score else "report.md")
    for heading, rows in [(SCORES, rows_of(partial(loop.score, runner)))] if only_score else _sections(runner):
        failed = sum(row["passed"] is False for row in rows)
        passed = passed and bool(rows) and not failed
        print(f"{time.monotonic() - start:4.0f} s  {heading}: {failed} of {len(rows)} failed", file=sys.stderr)
        text += f"\n## {heading}\n\n{_table(rows)}\n"
        path.write_text(text + "\nUNFINISHED\n")
    verdict = "PASS" if passed else "FAIL"
    if not (json.loads((out / loop.MEASURED).read_text())["on_gpu"] if only_score else gpus):
        verdict += " (dry run)"
    elif lacking:
        verdict += f" (without the parts that need {', '.join(lacking)})"
    path.write_text(f"{text}\n{verdict}, after {time.monotonic() - start:.0f} s\n")
    print(f"{path}\n{verdict}")
    return 0 if passed else 1


def _sections(runner: Runner) -> Iterator[Section]:
    from moescope.checks.operator_cases import OPERATORS

    yield from _untimed_sections(runner, OPERATORS)
    yield "Training, recording and capture with planted faults", rows_of(partial(loop.train_and_capture, runner))
    if not packages.missing(packages.TO_ANALYSE):
        yield SCORES, rows_of(partial(loop.score, runner))
    yield "Operators at full width", rows_of(partial(_timings, runner, *(OPERATORS if runner.gpus else ["swiglu"])))
    for precision in ("bf16", "fp8") if runner.gpus else ("bf16",):
        yield f"Throughput in {precision}", rows_of(partial(_throughput, runner, precision))


def _untimed_sections(runner: Runner, operators: tuple[str, ...]) -> Iterator[Section]:
    """On a GPU these run at once, since most of their time goes to compiling."""
    compiled = f"{BF16} train.compile=true train.recompute=full"
    runs = [("tiny-qwen3", BF16, "train.precision=fp8"), ("tiny-deepseek-v2", compiled)]
    if runner.gpus:
        runs += [(preset, BF16) for preset in ("tiny-deepseek-v3", "tiny-gpt-oss", "tiny-qwen3.5")]
    if runner.gpus > 1:
        runs += [("tiny-qwen3", f"{BF16} parallel.{axis}=2") for axis in ("ep", "pp", "dp")]
        runs += [("tiny-deepseek-v2", f"{BF16} parallel.cp=2")]
    pieces = {
        "cuDNN's latent attention at 192/128": training.cudnn_latent_attention,
        "the exchange through a one-rank NCCL group": training.exchange,
        "a resume": training.resume,
        "attach": training.attach,
    }
    groups = [(operator,) for operator in operators] if runner.gpus else [operators]
    with ThreadPoolExecutor(16 if runner.gpus else 1) as pool:
        losses = [pool.submit(rows_of, partial(training.losses, runner, *run)) for run in runs]
        kernels = [pool.submit(rows_of, partial(training.kernels, runner, *group)) for group in groups]
        others = [pool.submit(rows_of, partial(piece, runner), check=name) for name, piece in pieces.items()]
        for heading, futures in [
            ("Short training runs", losses),
            ("Kernels on ragged and empty inputs", kernels),
            ("Libraries, the exchange, a resume and attach", others),
        ]:
            yield heading, [row for future in futures for row in future.result()]


def _timings(runner: Runner, *operators: str) -> Iterator[Row]:
    yield from map(json.loads, runner.python("benchmarks.operators", *operators).splitlines())


def _throughput(runner: Runner, precision: str) -> Iterator[Row]:
    options = [] if runner.gpus else [*set_options(DRY_BENCHMARK), "--steps=2"]
    result = json.loads(runner.python("benchmarks.throughput", f"--set=train.precision={precision}", *options))
    judged = runner.gpus and precision == "bf16" and not isinstance(result["ratio"], str)
    yield result | {"passed": result["ratio"] >= result["target"] if judged else None}


def _table(rows: list[Row]) -> str:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    verdicts = {True: "yes", False: "**NO**", None: "not judged"}
    cells = [[verdicts[row[name]] if name == "passed" else row.get(name, "") for name in columns] for row in rows]
    lines = [columns, ["---"] * len(columns), *cells]
    return "\n".join("| " + " | ".join(map(_cell, line)) + " |" for line in lines)


def _cell(value: object) -> str:
    return " ".join(str(value).replace("|", "/").split())
