"""What `attach` adds to a step of a transformers model: python -m benchmarks.attach [--rounds N]

Steps differ from each other by more than what is sought, so the cost is not a difference of steps. It is the CPU time
inside every hook, plus all the CPU time of the recorder's threads. The difference is printed beside it, as a check.
"""

import argparse
import copy
import gc
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

from benchmarks.recording import drain
from moescope.instrumentation import attach, interception, optimizer_hooks, stage_tracker

TARGET = 0.01
MODES: dict[str, dict[str, int] | None] = {
    "not attached": None,
    "load and metrics (every step)": {"timing_every": 0, "routing_tokens": 0},
    "and every stage's time (a sampled step)": {"timing_every": 1, "routing_tokens": 0},
    "and per-token routing (the first steps)": {"timing_every": 1, "routing_every": 1},
}
# The sizes of benchmarks/configs/cpu.toml.
SIZES = {"vocab_size": 8192, "hidden_size": 512, "num_hidden_layers": 4, "num_attention_heads": 8, "head_dim": 64}
SIZES |= {"num_key_value_heads": 2, "num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 256}
BATCH_SHAPE = (4, 512)


class HookClock:
    """Adds up the training thread's CPU time inside every function through which the model reaches the recorder."""

    def __init__(self) -> None:
        self.seconds = 0.0
        for kind in (interception._Observer, interception._EagerHook, stage_tracker._BackwardHook):
            self._watch(kind, "__call__")
        for name in ("_on_clipping", "_on_begin", "_on_end"):
            self._watch(optimizer_hooks.OptimizerHooks, name)

    def _watch(self, kind: type, name: str) -> None:
        original: Callable[..., None] = getattr(kind, name)

        def timed(*args: Any) -> None:
            began = time.thread_time()
            original(*args)
            self.seconds += time.thread_time() - began

        setattr(kind, name, timed)


def other_threads_s() -> float:
    return time.process_time() - time.thread_time()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=6)
    rounds = parser.parse_args().rounds
    torch.set_num_threads(1)  # Idle threads spin, which would count as work.
    clock, tokens = HookClock(), torch.randint(SIZES["vocab_size"], BATCH_SHAPE)
    template = Qwen3MoeForCausalLM(Qwen3MoeConfig(**SIZES, use_cache=False)).train()
    gc.freeze()
    print(f"transformers' Qwen3-MoE, {tokens.numel():,} tokens per step, on one CPU core; {rounds} steps per mode")
    baseline = None
    for name, options in MODES.items():
        model = copy.deepcopy(template)
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)
        costs, steps = [], []
        with (
            tempfile.TemporaryDirectory() as folder,
            nullcontext() if options is None else attach(model, Path(folder, "run"), **options) as recorder,
        ):
            for _ in range(rounds + 2):
                clock.seconds, began, in_background = 0.0, time.thread_time(), other_threads_s()
                model(tokens, labels=tokens).loss.backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
                steps.append(time.thread_time() - began)
                if recorder:
                    drain(recorder)
                costs.append(clock.seconds + other_threads_s() - in_background)
        # The writer gets a step when the next begins, so it has its first in the second.
        cost, step = statistics.mean(costs[2:]), statistics.median(steps[2:])
        if baseline is None:
            baseline = step
            print(f"{name:42} {1e3 * step:.0f} ms per step")
            continue
        verdict = "met" if cost / baseline < TARGET else "MISSED"
        print(
            f"{name:42} {1e3 * cost:5.1f} ms: {cost / baseline:.2%}, target {TARGET:.0%} {verdict}; "
            f"whole steps differ by {step / baseline - 1:+.1%}"
        )


if __name__ == "__main__":
    main()
