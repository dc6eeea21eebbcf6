"""How long does one MoE layer take on one GPU, and how fast is each of its products? `python -m benchmarks.layer`

The layer has DeepSeek-V2-Lite's widths and a microbatch of 2,048 tokens. All take the same six experts, so each has
2,048 rows, and together they have the rows that a rank gets at ep 8. The tokens pass through the exchange, in an NCCL
group of one rank, so they cross no link. One line of JSON per figure.

PithTrain's 5.1 ms follows from its published 115,000 tokens/s on 8 H100s, which is 142 ms for a microbatch of 27 layers
and a head.
"""

import argparse
import json
import statistics
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from benchmarks.gpu_check.runner import Row, metric
from benchmarks.operators import milliseconds
from moescope.planning.config import Config, load_config
from moescope.planning.counts import layer_shapes
from moescope.trainer import launch
from moescope.trainer.device import tune_process
from moescope.trainer.job import Job, plan_job
from moescope.trainer.operators import fp8, gemm
from moescope.trainer.operators.attention import attention

PITHTRAIN_MS = 5.1
PRESET, WARM_UP, TIMED = "deepseek-v2-lite", 2, 4
# With so small a vocabulary and so many microbatches, the head and the optimizer are under 2% of a step.
SETTINGS = (
    "model.num_layers=2 model.dense_layers=[] model.num_experts=6 model.vocab_size=272 train.global_batch=32 "
    "parallel.ep=1 parallel.schedule=dualpipev record.routing_tokens=0 record.timing_every=0 record.memory_step=0"
)
DRY_RUN = "model.hidden_size=128 model.num_heads=2 model.expert_width=128 train.seq_len=128 train.global_batch=2"


def train_through_exchange(job: Job) -> int:
    """Train on one rank with an expert-parallel group, so that tokens travel through it. Counts the all-to-alls."""
    join_groups = launch.join_groups

    def with_group_of_one(*args: Any) -> Any:
        return replace(join_groups(*args), ep=dist.new_group([0]))

    calls, all_to_all = [], dist.all_to_all_single
    with (
        mock.patch.object(launch, "join_groups", with_group_of_one),
        mock.patch.object(dist, "all_to_all_single", lambda *args: calls.append(None) or all_to_all(*args)),
    ):
        launch.launch(job)
    return len(calls)


def layer_time(settings: list[str], compiled: bool) -> Row:
    """Forward, backward and weight gradients of a layer and microbatch, from the trainer's own step time."""
    with tempfile.TemporaryDirectory() as folder:
        job = plan_job(PRESET, [*settings, f"train.compile={compiled}"], Path(folder, "run"), until=WARM_UP + TIMED)
        train_through_exchange(job)
        seconds = [time for step, time in metric(job.run, "step_time_s").items() if step > WARM_UP]
    layer_ms = 1e3 * statistics.median(seconds) / (job.config.model.num_layers * job.config.microbatches)
    return {"layer": "compiled" if compiled else "eager", "time_ms": round(layer_ms, 2), "pithtrain_ms": PITHTRAIN_MS}


def products(config: Config, device: torch.device, repeats: int) -> Iterator[Row]:
    """Each projection's three products in bf16 and in FP8, quantising included, and then attention."""
    arch, tokens = config.model, config.train.seq_len
    normal = partial(torch.randn, device=device, dtype=torch.bfloat16)

    def timed(name: str, flops: float, function: Any, *inputs: Any) -> Row:
        time_ms = milliseconds(function, inputs, repeats)
        return {"product": name, "time_ms": time_ms, "tflops": round(flops / time_ms / 1e9, 1)}

    for name, shape in layer_shapes(arch, 0).items():
        if len(shape) < 2 or name.startswith("router"):
            continue
        *experts, out, width = shape
        rows, label = tokens * (experts[0] if experts else 1), f"{name.removesuffix('.weight')} {list(shape)}"
        ends = torch.arange(tokens, rows + 1, tokens, dtype=torch.int32, device=device) if experts else None
        x, grad, weight, total = (
            normal(rows, width),
            normal(rows, out),
            normal(shape),
            torch.zeros(shape, device=device),
        )
        forward, backward = (fp8.quantise(matrix, fp8.BLOCK) for matrix in (weight, weight.mT))
        for precision, library, weights in (("bf16", gemm, (weight, weight.mT)), ("fp8", fp8, (forward, backward))):
            flops = 2 * rows * out * width
            yield timed(f"{label} forward, {precision}", flops, library.matmul, x, weights[0], ends)
            yield timed(f"{label} input gradient, {precision}", flops, library.matmul, grad, weights[1], ends)
            yield timed(f"{label} weight gradient, {precision}", flops, library.add_weight_grad, total, grad, x, ends)
    widths = arch.head_dim, arch.head_dim, arch.value_dim
    q, k, v = (normal(1, tokens, arch.num_heads, width).transpose(1, 2).requires_grad_() for width in widths)
    flops = 3.5 * tokens * arch.mixer(0).flops(tokens)  # The backward is 2.5 forwards, as FlashAttention counts it.
    yield timed("attention, forward and backward", flops, attention, q, k, v, arch.head_dim**-0.5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["compiled", "eager", "products"], nargs="?", help="by default all three")
    chosen, on_gpu = parser.parse_args().part, torch.cuda.is_available()
    settings = SETTINGS.split() + ([] if on_gpu else [*DRY_RUN.split(), "train.compiler=aot_eager"])
    tune_process("cuda" if on_gpu else "cpu")
    device = torch.device("cuda", 0) if on_gpu else torch.device("cpu")
    for part in [chosen] if chosen else ["compiled", "eager", "products"]:
        if part == "products":
            rows = products(load_config(PRESET, settings), device, repeats=9 if on_gpu else 1)
        else:
            rows = iter([layer_time(settings, compiled=part == "compiled")])
        for row in rows:
            name = torch.cuda.get_device_name() if on_gpu else "CPU, at tiny sizes"
            print(json.dumps(row | {"device": name}), flush=True)


if __name__ == "__main__":
    main()
