"""How much work does the host do for one MoE layer? `python -m benchmarks.host`

One rank of DeepSeek-V2-Lite at ep 8 runs its real CUDA branches on the tests' stand-in device: compiled, as a GPU runs
by default, and eager. The figures are for one layer and microbatch: forward, backward and weight gradients.

Inductor writes its Triton kernels as for a GPU, and none is built or run. Eager launches are counted on fake tensors at
the released widths, and compiled ones on tiny tensors. The host's time is taken on tiny tensors, and given as a
multiple of the time of a tiny `x + x`. It leaves out what CUDA's and Triton's own launch calls take, which the count of
launches stands for. No figure here is a GPU's.

What recording adds is measured inside its calls, in steps of their own: a difference of two steps is noisier than it.
"""

import argparse
import json
import multiprocessing
import sys
import tempfile
import time
import timeit
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from moescope.instrumentation import Recorder
from moescope.planning.config import Config, load_config
from moescope.planning.placement import Placement
from moescope.trainer.balance import Balancer
from moescope.trainer.data.corpus import open_corpus
from moescope.trainer.data.loader import Loader
from moescope.trainer.executor import Executor
from moescope.trainer.models.build import build_model
from moescope.trainer.parallel.groups import join_groups
from moescope.trainer.parallel.sharding import Sharding
from moescope.trainer.parallel.spares import Spares
from tests.standin import counts as standin

TARGETS = {"launches": 100, "host_syncs": 1, "host_ratio": 1750, "recording_launches": 3, "recording_pct": 2}
PRESET, LAYER, MICROBATCH = "deepseek-v2-lite", 1, 1  # The first MoE layer, once the step has gathered it.
SETTINGS = ("model.num_layers=2", "train.global_batch=24")
# Attention keeps its widths and a multiple of 64 positions, which decide the library that runs it.
TINY = (
    "model.vocab_size=272", "model.hidden_size=16", "model.num_heads=1", "model.kv_lora_rank=16",
    "model.dense_width=16", "model.expert_width=16", "train.seq_len=64",
)  # fmt: skip
RECORDERS_STAGE = Recorder.stage  # Before the stand-in wraps it.
ADDITIONS = 200  # Timed together, which takes about as long as a stage.


class Finished(BaseException):
    """Leaves the recorder's step as no failure. Its rows cannot be made from tensors without values."""


class Metered:
    """Stands between the executor and its recorder, and adds up how far `read()` moves in the MoE layer's calls."""

    def __init__(self, recorder: Recorder, read: Callable[[], int]) -> None:
        self.total, self._recorder, self._read = 0, recorder, read

    def call(self, function: Callable[..., Any], *args: Any, **options: Any) -> Any:
        before = self._read()
        result = function(*args, **options)
        self.total += self._read() - before
        return result

    def stage(self, name: str, layer: Any = None, phase: Any = None, microbatch: Any = None) -> Any:
        if (microbatch, layer) != (MICROBATCH, LAYER):
            return self._recorder.stage(name, layer, phase, microbatch)
        return MeteredSpan(self, self.call(RECORDERS_STAGE, self._recorder, name, layer, phase, microbatch))

    def route(self, layer: int, *args: Any, **options: Any) -> None:
        route = self._recorder.route
        if (options["microbatch"], layer) == (MICROBATCH, LAYER):
            route = partial(self.call, route)
        route(layer, *args, **options)


@dataclass
class MeteredSpan:
    meter: Metered
    span: Any

    def __enter__(self) -> None:
        self.meter.call(self.span.__enter__)

    def __exit__(self, *error: object) -> None:
        self.meter.call(self.span.__exit__, *error)

    def waiting(self) -> "MeteredSpan":
        return MeteredSpan(self.meter, self.meter.call(self.span.waiting))


def made_up_counts(config: Config) -> Callable[[torch.Size], Any]:
    """The dispatch's counts, were the routing even: for each rank, its experts' assignments and then its tokens."""
    tokens, arch = config.train.micro_batch * config.train.seq_len, config.model
    per_rank = arch.num_experts // config.mesh.ep + config.parallel.spare_experts
    per_expert = [tokens * arch.top_k // (per_rank * config.mesh.ep)] * per_rank
    return lambda shape: [[[*per_expert, tokens // 2]] * config.mesh.ep] * 2


@contextmanager
def first_rank(config: Config, mode: Any) -> Iterator[Callable[..., int]]:
    """Rank 0 of the job, built and run under `mode`. Gives the function that runs a step's schedule.

    Given a meter's `read`, that returns the recorder's part in it.
    """
    device, mesh, arch, train = torch.device("cuda", 0), config.mesh, config.model, config.train
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=mesh.size)
    groups = join_groups(mesh, device, timedelta(minutes=1))
    loader = Loader(open_corpus("", arch.vocab_size), train.seed, train.global_batch, train.seq_len)
    model, placement = build_model(arch), Placement(mesh.ep)
    parts = [part for chunk in config.parts(0).values() for part in chunk]
    routers = {layer: model.layer(layer).router for layer in arch.moe_layers}
    with (
        tempfile.TemporaryDirectory() as folder,
        Recorder(
            folder, num_layers=arch.num_layers, num_experts=arch.num_experts, top_k=arch.top_k, device=device,
            routing_tokens=0, timing_every=0, alone=True,
        ) as recorder,
        suppress(Finished),
        recorder.step(1),
        mode(),
    ):  # fmt: skip
        spares = Spares(config, model, parts, placement, groups) if config.parallel.spare_experts else None
        sharding = Sharding(model, parts, placement, groups, torch.bfloat16, spares)
        balancer = Balancer(config, routers, groups)
        executor = Executor(config, model, sharding, balancer, placement, loader, groups, recorder)

        def step(read: Callable[[], int] | None = None) -> int:
            executor.recorder = Metered(recorder, read) if read else recorder
            executor.run(1)
            sharding.finish_reduce(recorder)
            return executor.recorder.total if read else 0

        yield step
        raise Finished


@contextmanager
def counting(device: standin.Counts, compiled: bool) -> Iterator[None]:
    with nullcontext() if compiled else standin.fake_tensors(), device:
        yield


def count_calls(
    preset: str = PRESET, settings: Sequence[str] = (), compiled: bool = False
) -> dict[standin.Stage, Counter[tuple[str, str]]]:
    """For each stage of a step, how often each kind and name of call was made. Needs a process of its own."""
    config = load_config(preset, [*SETTINGS, *(TINY if compiled else ()), *settings, f"train.compile={compiled}"])
    device = standin.Counts(made_up_counts(config))
    device.install()
    if compiled:
        standin.compile_without_building(device)
        standin.skip_products()

    with first_rank(config, partial(counting, device, compiled)) as step:
        step()
    return dict(device.calls)


def recording_launches() -> int:
    """Recording stands outside what is compiled, so eager code shows them. Needs a process of its own."""
    config = load_config(PRESET, [*SETTINGS, "train.compile=False"])
    device = standin.Counts(made_up_counts(config))
    device.install()
    with first_rank(config, partial(counting, device, compiled=False)) as step:
        return step(lambda: totals(device.calls[device.stage])["launches"])


def time_host(repeats: int, compiled: bool) -> tuple[dict[standin.Stage, float], float, float]:
    """Microseconds in each stage, in the layer's recording, and for `x + x`. Needs a process of its own.

    Each is the least of many tries, as in `timeit`: whatever else the machine does can only add to them.
    """
    config = load_config(PRESET, [*SETTINGS, *TINY, f"train.compile={compiled}"])
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # The tensors hold whatever was in their memory.
    names = {"x": torch.ones(8)}
    device = standin.Counts(made_up_counts(config))
    device.install()
    standin.compile_without_building(device)
    standin.leave_only_host_work()
    steps, recording_ns, additions_s = [], [], []
    with first_rank(config, nullcontext) as step:
        for _ in range(repeats):
            device.host_ns.clear()
            step()
            steps.append(device.host_ns.copy())
            recording_ns.append(step(time.perf_counter_ns))
            additions_s.append(timeit.timeit("x + x", number=ADDITIONS, globals=names) / ADDITIONS)
    stage_us = {stage: min(tried[stage] for tried in steps) / 1e3 for stage in steps[0]}
    return stage_us, min(recording_ns) / 1e3, min(additions_s) * 1e6


def totals(calls: Counter[tuple[str, str]]) -> dict[str, int]:
    """Copies between host and device count as ATen launches."""
    kinds = Counter[str]()
    for (kind, _), times in calls.items():
        kinds[kind] += times
    return {
        "launches": sum(kinds[kind] for kind in standin.LAUNCHES),
        "aten": kinds["aten"] + kinds["copy"],
        "triton": kinds["triton"],
        "nccl": kinds["nccl"],
        "host_syncs": kinds["host_sync"],
        "events": kinds["event"],
    }


def in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *args).result()


def measure(compiled: bool, repeats: int, names: bool) -> dict[str, float]:
    """Prints a row for each stage, and returns the MoE layer's figures."""
    counted = in_new_process(count_calls, PRESET, (), compiled)
    stages = {stage: calls for stage, calls in counted.items() if stage[0] == MICROBATCH}
    stage_us, recording_us, addition_us = in_new_process(time_host, repeats, compiled)
    layer = sum((calls for stage, calls in stages.items() if stage[1] == LAYER), Counter[tuple[str, str]]())
    print(f"{'compiled' if compiled else 'eager':<22}" + "".join(f"{name:>12}" for name in (*totals(layer), "host_us")))
    for stage, calls in stages.items():
        _, index, name, phase = stage
        label = f"{name} {phase}" if index is None else f"layer {index} {name} {phase}"
        print(f"{label:<22}" + "".join(f"{figure:>12.0f}" for figure in (*totals(calls).values(), stage_us[stage])))
        if names:
            print("    " + ", ".join(f"{name} × {times}" for (_, name), times in calls.items()))
    host_us = sum(us for stage, us in stage_us.items() if stage[:2] == (MICROBATCH, LAYER))
    times = {"host_us": round(host_us), "host_ratio": round(host_us / addition_us), "recording_us": round(recording_us)}
    return totals(layer) | times | {"recording_pct": round(100 * recording_us / (host_us - recording_us), 2)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--names", action="store_true", help="also list what each stage launches")
    parser.add_argument("--repeats", type=int, default=200, help="how many steps are timed")
    options = parser.parse_args()
    eager, compiled = (measure(compiled, options.repeats, options.names) for compiled in (False, True))
    compiled["recording_launches"] = in_new_process(recording_launches)
    missed = [f"{name} is over {most}" for name, most in TARGETS.items() if compiled[name] > most]
    print(f"FAIL: compiled, {', '.join(missed)}" if missed else "PASS")
    print(json.dumps(compiled | {"eager": eager, "device": "stand-in"}))
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
