"""What `attach` adds to a step of a transformers model: python -m benchmarks.attach [--rounds N]

Steps differ from each other by more than what is sought, so the cost is not a difference of steps. It is the CPU time
inside every hook, plus all the CPU time of the recorder's threads.
"""

import argparse
import gc
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

from benchmarks.recording import drain
from moescope.instrumentation import attach
from moescope.instrumentation.attached import interception

# The options, and the most that the mode may cost. Per-token routing has the target of benchmarks.recording.
MODES: dict[str, tuple[dict[str, Any], float]] = {
    "load and metrics (every step)": ({"timing_every": 0, "routing_tokens": 0}, 0.01),
    "and every stage's time (a sampled step)": ({"timing_every": 1, "routing_tokens": 0}, 0.01),
    "and per-token routing (the first steps)": ({"timing_every": 1, "routing_every": 1}, 0.03),
}
WARM_UP = 2
# The sizes of benchmarks/configs/cpu.toml.
SIZES = {"vocab_size": 8192, "hidden_size": 512, "num_hidden_layers": 4, "num_attention_heads": 8, "head_dim": 64}
SIZES |= {"num_key_value_heads": 2, "num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 256}
BATCH_SHAPE = (4, 512)


class HookClock:
    """Adds up the training thread's CPU time inside every function through which the model reaches the recorder."""

    def __init__(self) -> None:
        self.seconds, self._depth = 0.0, 0
        guard = interception.Interceptor.guard
        interception.Interceptor.guard = lambda interceptor, function: self._timed(guard(interceptor, function))

    def _timed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any) -> Any:
            began, self._depth = time.thread_time(), self._depth + 1
            result = function(*args)
            self._depth -= 1
            self.seconds += 0 if self._depth else time.thread_time() - began
            return result

        return timed


def other_threads_s() -> float:
    return time.process_time() - time.thread_time()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=6)
    rounds = parser.parse_args().rounds
    torch.set_num_threads(1)  # Idle threads spin, which would count as work.
    clock, tokens = HookClock(), torch.randint(SIZES["vocab_size"], BATCH_SHAPE)
    model = Qwen3MoeForCausalLM(Qwen3MoeConfig(**SIZES, use_cache=False)).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)
    gc.freeze()
    print(f"transformers' Qwen3-MoE, {tokens.numel():,} tokens per step, on one CPU core; {rounds} steps per mode")
    for name, (options, target) in MODES.items():
        samples = []
        with tempfile.TemporaryDirectory() as folder, attach(model, Path(folder, "run"), **options) as recorder:
            for _ in range(WARM_UP + rounds):
                clock.seconds, began, in_background = 0.0, time.thread_time(), other_threads_s()
                model(tokens, labels=tokens).loss.backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
                training = time.thread_time() - began - clock.seconds
                drain(recorder)
                samples.append((clock.seconds, other_threads_s() - in_background, training))
        hooks, threads, step = (statistics.mean(column) for column in zip(*samples[WARM_UP:], strict=True))
        share = (hooks + threads) / step
        print(
            f"{name:42} hooks {1e3 * hooks:4.1f} ms + threads {1e3 * threads:4.1f} ms on {1e3 * step:5.0f} ms: "
            f"{share:.2%}  target {target:.0%}: {'met' if share < target else 'MISSED'}"
        )
    gc.unfreeze()


if __name__ == "__main__":
    main()
