"""Training jobs that are alive together and take turns, a step each, so that a machine's drift hits all alike."""

import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil


@dataclass(frozen=True, slots=True)
class Trainee:
    train: Callable[[], object]  # Runs in a process of its own, from which the job's ranks are forked.
    ranks: int
    log: Path


def take_turns(trainees: Mapping[str, Trainee], steps: int) -> dict[str, list[float]]:
    """Returns, for each job and step, the share of the time for which other work kept a thread from a core."""
    os.environ["OMP_NUM_THREADS"] = "1"
    server = multiprocessing.get_context("forkserver")
    server.set_forkserver_preload(["moescope.trainer.launch", "torch._dynamo", "torch.distributed.fsdp"])
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # The jobs would wait for their turns for good.
    processes, turns, dones = {}, {}, {}
    disturbed: dict[str, list[float]] = {name: [] for name in trainees}

    def wait(name: str) -> None:
        for _ in range(trainees[name].ranks):
            while not dones[name].acquire(timeout=1):
                if not processes[name].is_alive():
                    sys.exit(f"{name} failed: see {trainees[name].log}")

    def release(name: str) -> None:
        for _ in range(trainees[name].ranks):
            turns[name].release()

    try:
        for name, trainee in trainees.items():
            turns[name], dones[name] = server.Semaphore(0), server.Semaphore(0)
            processes[name] = server.Process(target=_train_in_turns, args=(trainee, steps, turns[name], dones[name]))
            processes[name].start()
        for name in trainees:
            wait(name)
        for _ in range(steps):
            for name in trainees:
                before, began = _disturbed_s(), time.monotonic()
                release(name)
                wait(name)
                disturbed[name].append((_disturbed_s() - before) / (time.monotonic() - began))
        for name, process in processes.items():
            release(name)
            process.join()
    finally:
        for process in processes.values():
            process.kill()
    return disturbed


def _train_in_turns(trainee: Trainee, steps: int, turn: Any, done: Any) -> None:
    from moescope.instrumentation import Recorder

    def wait(recorder: Recorder) -> None:
        with recorder.stage("eval"):  # Any other wait between steps would be part of the next one's time.
            done.release()
            turn.acquire()

    @contextmanager
    def in_turn(recorder: Recorder, number: int, **options: Any) -> Iterator[None]:
        wait(recorder)
        with step(recorder, number, **options):
            yield
        if number == steps:
            wait(recorder)

    step, Recorder.step = Recorder.step, in_turn
    with trainee.log.open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    trainee.train()


def _disturbed_s() -> float:
    """How long the hypervisor has held a core back, plus how long some thread has waited for one. Linux counts both."""
    stolen, pressure = getattr(psutil.cpu_times(), "steal", 0), Path("/proc/pressure/cpu")  # No library reads pressure.
    return stolen + (int(pressure.read_text().split()[4].removeprefix("total=")) / 1e6 if pressure.exists() else 0)
