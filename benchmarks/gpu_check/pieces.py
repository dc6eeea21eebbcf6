"""The check's pieces, with what matters most first."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from benchmarks.gpu_check import loop, packages, training
from benchmarks.gpu_check.runner import Row, Runner, set_options
from benchmarks.gpu_check.training import BF16

# The dry run shrinks the benchmark to this: it shows that the script works, and measures nothing.
DRY_BENCHMARK = (
    "model.num_layers=1 train.seq_len=32 train.global_batch=1 train.micro_batch=1 record.memory_step=0 "
    "train.compile=true train.compiler=aot_eager"
)
SCORES = "diagnose and whatif against the measured change"


class Piece(NamedTuple):
    name: str
    heading: str  # Neighbours with one heading share a table.
    run: Callable[[Runner], Iterator[Row]]
    limit_s: int
    is_timed: bool = False  # Then it has the machine to itself. The others spend their time compiling, and run at once.


def all_pieces(gpus: int) -> list[Piece]:
    from moescope.checks.operator_cases import OPERATORS

    layer = "One layer of DeepSeek-V2-Lite, through the exchange"
    pieces = [
        Piece("layer-compiled", layer, partial(_layer, "compiled"), 150, is_timed=True),
        Piece("layer-eager", layer, partial(_layer, "eager"), 60, is_timed=True),
        Piece("products", "The layer's products", partial(_layer, "products"), 90, is_timed=True),
    ]
    runs = {
        "qwen3": ("tiny-qwen3", BF16, "train.precision=fp8"),
        "compiled": ("tiny-deepseek-v2", f"{BF16} train.compile=true train.recompute=full"),
        **{family: (f"tiny-{family}", BF16) for family in ("deepseek-v3", "gpt-oss", "qwen3.5", "granite")},
    }
    if gpus != 1:
        runs |= {axis: ("tiny-qwen3", f"{BF16} parallel.{axis}=2") for axis in ("ep", "pp", "dp")}
        runs["cp"] = ("tiny-deepseek-v2", f"{BF16} parallel.cp=2")
    for name, (preset, *variants) in runs.items():
        losses = partial(training.losses, preset=preset, variants=variants)
        pieces.append(Piece(f"train-{name}", "Short training runs", losses, 150))
    for name in OPERATORS:
        kernels = partial(training.kernels, operator=name)
        pieces.append(Piece(f"kernels-{name}", "Kernels on ragged and empty inputs", kernels, 150))
    others = "The exchange, a resume and attach"
    pieces += [
        Piece("exchange", others, training.exchange, 150),
        Piece("resume", others, training.resume, 150),
        Piece("attach", others, training.attach, 150),
        Piece("faults", "Training and capture with planted faults", loop.train_and_capture, 90, is_timed=True),
    ]
    if not packages.missing(packages.TO_ANALYSE):
        pieces.append(Piece("scores", SCORES, loop.score, 60, is_timed=True))
    for precision in ("bf16", "fp8"):
        pieces.append(
            Piece(f"throughput-{precision}", "Throughput", partial(_throughput, precision), 150, is_timed=True)
        )
    return [*pieces, Piece("operators", "Operators at full width", _operators, 120, is_timed=True)]


def _layer(part: str, runner: Runner) -> Iterator[Row]:
    for row in runner.lines("benchmarks.layer", part):
        is_judged = runner.gpus and part == "compiled"
        yield row | {"passed": row["time_ms"] <= row["pithtrain_ms"] if is_judged else None}


def _operators(runner: Runner) -> Iterator[Row]:
    yield from runner.lines("benchmarks.operators")


def _throughput(precision: str, runner: Runner) -> Iterator[Row]:
    options = [] if runner.gpus else [*set_options(DRY_BENCHMARK), "--steps=2"]
    result = json.loads(runner.python("benchmarks.throughput", f"--set=train.precision={precision}", *options))
    is_judged = runner.gpus and precision == "bf16" and not isinstance(result["ratio"], str)
    yield result | {"passed": result["ratio"] >= result["target"] if is_judged else None}
