"""What recording adds to a training step: python -m benchmarks.recording [CONFIG] [--rounds N] [--set KEY=VALUE]

One trainer takes real steps under each mode in turn. Steps differ from each other by ten times what is sought, so the
cost is not a difference of steps. It is the time inside every call to the recorder, plus the CPU time of the background
thread until it has dealt with the step and that of the heartbeat's, so that nothing hides on a second core.
"""

import argparse
import gc
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from moescope.instrumentation import Recorder
from moescope.trainer.data.corpus import open_corpus
from moescope.trainer.data.loader import Loader
from moescope.trainer.executor import Executor
from moescope.trainer.job import plan_job
from moescope.trainer.models.linear import delay_weight_grads
from moescope.trainer.parallel.groups import join_groups
from moescope.trainer.pretrain import Trainer

# The recorder's options, and the most that the mode may cost.
MODES = {
    "load and metrics (every step)": ({"timing_every": 0}, 0.01),
    "and timing and dispatch (a sampled step)": ({"timing_every": 1}, None),
    "and per-token routing, unsampled": ({"timing_every": 0, "routing_every": 1}, 0.03),
}


class Clocked:
    """Stands between the trainer and a recorder, and adds up the time on the recorder's side."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.seconds = recorder, 0.0

    def call(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        began = time.perf_counter()
        result = function(*arguments, **options)
        self.seconds += time.perf_counter() - began
        return result

    @contextmanager
    def within(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Iterator[None]:
        context = self.call(function, *arguments, **options)
        self.call(context.__enter__)
        yield
        self.call(context.__exit__, None, None, None)

    def stage(self, *arguments: Any, **options: Any) -> Any:
        return self.within(self.recorder.stage, *arguments, **options)

    def route(self, *arguments: Any, **options: Any) -> None:
        self.call(self.recorder.route, *arguments, **options)


def cpu_s(thread: threading.Thread) -> float:
    return time.clock_gettime(time.pthread_getcpuclockid(thread.ident))


def background_s(recorder: Recorder) -> float:
    return cpu_s(recorder.background._thread)


def drain(recorder: Recorder) -> None:
    """Wait for the background thread, without making it write sooner than it would, as `flush` does."""
    reached = threading.Event()
    recorder.background._put(reached.set)
    reached.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", nargs="?", default="tiny-qwen3")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--set", action="append", default=[])
    options = parser.parse_args()
    torch.set_num_threads(1)  # Idle threads spin, which would count as work.
    folder = tempfile.TemporaryDirectory()
    job = plan_job(options.config, options.set, Path(folder.name, "run"))
    config, arch, train = job.config, job.config.model, job.config.train
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    groups = join_groups(config.mesh, torch.device("cpu"), timedelta(minutes=1))
    trainer = Trainer(job, groups, 0)
    loader = Loader(open_corpus(config.data.path, arch.vocab_size), train.seed, train.global_batch, train.seq_len)
    shared = {"num_layers": arch.num_layers, "num_experts": arch.num_experts, "top_k": arch.slots, "routing_tokens": 0}
    shared["batch_shape"] = (train.global_batch, train.seq_len)
    clocks = {name: Clocked(Recorder(Path(folder.name, name), **shared, **mode)) for name, (mode, _) in MODES.items()}
    parts = (config, trainer.model, trainer.sharding, trainer.balancer, job.placement, loader, groups)
    executors = {name: Executor(*parts, clock) for name, clock in clocks.items()}
    gc.freeze()
    heartbeat = next(iter(clocks.values())).recorder._heartbeat._thread
    started, heartbeat_before = time.perf_counter(), cpu_s(heartbeat)

    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in MODES}
    for turn in range(1, options.rounds + 2):
        for name, clock in clocks.items():
            delay_weight_grads(trainer.model, executors[name].backlog)  # The executors share one model.
            clock.seconds, began, before = 0.0, time.perf_counter(), background_s(clock.recorder)
            with clock.within(clock.recorder.step):
                metrics, _ = trainer.step(turn, executors[name])
                clock.call(clock.recorder.metrics, **metrics)
            training = time.perf_counter() - began - clock.seconds
            drain(clock.recorder)
            if turn > 1:
                samples[name].append((clock.seconds + background_s(clock.recorder) - before, training))

    heartbeat_share = (cpu_s(heartbeat) - heartbeat_before) / (time.perf_counter() - started)
    print(f"{' '.join([options.config, *options.set])} on one CPU core, {options.rounds} steps a mode")
    for name, (_, target) in MODES.items():
        cost, step = map(statistics.mean, zip(*samples[name], strict=True))
        cost += heartbeat_share * step
        verdict = f"  target {target:.0%}: {'met' if cost / step < target else 'MISSED'}" if target else ""
        print(f"{name:42} {1e3 * cost:6.1f} ms on {1e3 * step:5.0f} ms: {cost / step:.2%}{verdict}")
    print(f"of which the heartbeat's thread: {heartbeat_share:.2%}")
    for clock in clocks.values():
        clock.recorder.close()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
