"""Tokens/s and MFU of `moescope train` beside transformers with its grouped-GEMM experts.

Both train the same Qwen3-MoE on the same batches, with AdamW and clipping, each in a process of its own. Both are tuned
alike: the same allocator settings, a frozen garbage collector, and torch.compile if the config asks for it. A fresh
router is unbalanced, so balance is forced: each router does its work, and the same even choice then replaces its own.
Ours is the whole trainer, with its recorder on. A shared CPU's speed drifts, so there the two take turns, step by step.
"""

import argparse
import gc
import json
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
import torch
import torch.nn.functional as F

from moescope.instrumentation import Recorder, schema
from moescope.planning.config import Config, load_config
from moescope.planning.counts import flops_per_token
from moescope.planning.devices import find_device
from moescope.planning.hf_config import to_hf
from moescope.trainer.balance import forced_expert_ids
from moescope.trainer.data.loader import open_loader, rank_sequences
from moescope.trainer.device import tune_process
from moescope.trainer.job import plan_job
from moescope.trainer.launch import launch

GiveWay = Callable[[], None]  # Lets the other side take a step, and returns when that is done.
STEPS, KEPT = 25, 10
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
CONFIG = Path(__file__).parent / "configs" / ("one-gpu.toml" if DEVICE.type == "cuda" else "cpu.toml")
TARGET = 1.5 if DEVICE.type == "cuda" else None  # Speed on a CPU is no target.


def train_moescope(settings: Sequence[str], steps: int, give_way: GiveWay) -> tuple[list[float], float]:
    """The seconds that each step took, and the last loss."""
    step = Recorder.step

    @contextmanager
    def in_turn(recorder: Recorder, *args: Any, **options: Any) -> Iterator[None]:
        with step(recorder, *args, **options):
            yield
        with recorder.stage("eval"):  # Any other wait between steps would be part of the next one's time.
            give_way()

    Recorder.step = in_turn
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder, "run")
        launch(plan_job(str(CONFIG), settings, run, until=steps))
        rows = sorted(
            (row for part in schema.parts(run, "metrics") for row in pq.read_table(part).to_pylist()),
            key=lambda row: row["step"],
        )
    return [row["step_time_s"] for row in rows], rows[-1]["loss"]


def train_transformers(settings: Sequence[str], steps: int, give_way: GiveWay) -> tuple[list[float], float]:
    """A plain loop. In bf16 it keeps no fp32 master weights, which only saves it time."""
    import transformers

    config = load_config(CONFIG, settings)
    arch, train, adamw = config.model, config.train, config.optimizer
    with DEVICE:
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**to_hf(arch)),
            dtype=torch.float32 if train.precision == "fp32" else torch.bfloat16,
            attn_implementation="sdpa",
            experts_implementation="grouped_mm",
        )
    even_ids = forced_expert_ids(arch, torch.arange(train.seq_len, device=DEVICE).repeat(train.micro_batch))
    for layer in model.model.layers:
        if config.balance.forced:
            layer.mlp.gate.register_forward_hook(lambda _, __, outputs: (*outputs[:2], even_ids))
        if train.compile is True or (train.compile == "auto" and DEVICE.type == "cuda"):
            layer.compile(backend=train.compiler)
    optimizer = torch.optim.AdamW(model.parameters(), adamw.lr, adamw.betas, adamw.eps, adamw.weight_decay, fused=True)
    loader = open_loader(config)
    gc.freeze()

    def train_step(step: int) -> float:
        total = torch.zeros((), device=DEVICE)
        for index in range(config.microbatches):
            batch = loader.batch(step, rank_sequences(config, 0, index))
            logits = model(batch.tokens.to(DEVICE), use_cache=False).logits
            loss = F.cross_entropy(logits.flatten(0, 1).float(), batch.targets.to(DEVICE).flatten())
            (loss / config.microbatches).backward()
            total += loss.detach() / config.microbatches
        torch.nn.utils.clip_grad_norm_(model.parameters(), adamw.clip_norm)
        optimizer.step()
        optimizer.zero_grad()
        return total.item()

    seconds = []
    for step in range(1, steps + 1):
        start, last = time.perf_counter(), train_step(step)
        seconds.append(time.perf_counter() - start)
        give_way()
    return seconds, last


def peak_flops(config: Config) -> float | None:
    """A GPU's bf16 or fp32 peak from its data sheet. A CPU's is the best rate that a large product reaches here."""
    wide = config.train.precision == "fp32"
    if DEVICE.type == "cuda":
        device = find_device(torch.cuda.get_device_name())
        return device and device.tflops["fp32" if wide else "bf16"] * 1e12
    a, b = torch.randn(2, 2048, 2048).to(torch.float32 if wide else torch.bfloat16)
    seconds = []
    for _ in range(6):
        start = time.perf_counter()
        F.linear(a, b)
        seconds.append(time.perf_counter() - start)
    return 2 * 2048**3 / min(seconds)


def _side(train: Callable[..., Any], barrier: Any, first: bool, *arguments: Any) -> Any:
    def give_way() -> None:
        barrier.wait()
        barrier.wait()

    tune_process(DEVICE.type)
    try:
        if not first:
            barrier.wait()
        result = train(*arguments, give_way)
        if first:
            barrier.wait()
        return result
    except BaseException:
        barrier.abort()
        raise


def measure(settings: Sequence[str] = (), steps: int = STEPS) -> dict[str, Any]:
    config = load_config(CONFIG, settings)
    train, peak, rows = config.train, peak_flops(config), {}
    sides = {"moescope": train_moescope} | ({"transformers": train_transformers} if find_spec("transformers") else {})
    together, spawn = len(sides) if DEVICE.type == "cpu" else 1, multiprocessing.get_context("spawn")
    with spawn.Manager() as manager, ProcessPoolExecutor(together, spawn, max_tasks_per_child=1) as pool:
        barrier = manager.Barrier(together)
        jobs = [pool.submit(_side, side, barrier, side is train_moescope, settings, steps) for side in sides.values()]
    for name, job in zip(sides, jobs, strict=True):
        seconds, loss = job.result()
        rate = train.global_batch * train.seq_len / statistics.median(seconds[-KEPT:])
        mfu = peak and round(100 * rate * flops_per_token(config.model, train.seq_len) / peak, 1)
        rows[name] = {"tokens_per_s": round(rate), "mfu_pct": mfu, "loss": round(loss, 3)}
        print(
            f"{name}: {rows[name]}, steps of {min(seconds[-KEPT:]):.3f} to {max(seconds[-KEPT:]):.3f} s",
            file=sys.stderr,
        )
    ours, peer = (rows.get(name, {}).get("tokens_per_s") for name in ("moescope", "transformers"))
    return {
        "device": torch.cuda.get_device_name() if DEVICE.type == "cuda" else f"CPU, {torch.get_num_threads()} threads",
        "config": " ".join([CONFIG.name, *settings]),
        "precision": train.precision,
        "balance": "forced" if config.balance.forced else "the routers' own",
        "steps": steps,
        "peak_tflops": peak and round(peak / 1e12, 3),
        **rows,
        "ratio": round(ours / peer, 2) if peer else "not measured: transformers is not installed",
        "target": TARGET,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="change the config")
    parser.add_argument("--steps", type=int, default=STEPS, help=f"the median is of the last {KEPT}")
    options = parser.parse_args()
    print(json.dumps(measure(options.set, options.steps), indent=2))


if __name__ == "__main__":
    main()
