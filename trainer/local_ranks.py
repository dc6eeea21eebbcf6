"""Without torchrun: starts a process for each rank on this machine, and sees to it that they end together."""

import ctypes
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from moescope.instrumentation import torch_private
from moescope.instrumentation.liveness import note_first_exit
from moescope.trainer.failures import RankLost, for_user
from moescope.trainer.job import Job
from moescope.trainer.log import say

PR_SET_PDEATHSIG = 1  # From prctl.h.

RunRank = Callable[[Job, str, int, int, dist.Store, list[int]], bool]


class RankFailure(NamedTuple):
    time: float
    error: Exception


def start_ranks(run_rank: RunRank, job: Job, device: str, received: list[int]) -> bool:
    """Returns whether the job got to its end. `received` has the signals that ask it to stop."""
    # Forking saves each rank the seconds that imports take. CUDA, nsys and macOS do not survive it.
    forks = device == "cpu" and sys.platform == "linux" and "NSYS_PROFILING_SESSION_ID" not in os.environ
    if forks:
        torch_private.import_compiler()
        import torch.distributed.fsdp  # noqa: F401
    context: Any = multiprocessing.get_context("fork" if forks else "spawn")
    ranks: dict[Connection, Any] = {}
    with tempfile.TemporaryDirectory(prefix="moescope-") as folder:
        try:
            for rank in range(job.config.mesh.size):
                outcome, report = context.Pipe(duplex=False)
                arguments = (run_rank, job, device, rank, os.path.join(folder, "store"), report, os.getpid())
                process = context.Process(target=_local_rank, args=arguments, name=f"rank {rank}")
                process.start()
                report.close()
                ranks[outcome] = process
            return _wait_for_ranks(ranks, received, job.run)
        finally:
            for process in ranks.values():
                process.kill()
            for process in ranks.values():
                process.join()


def _wait_for_ranks(ranks: dict[Connection, Any], received: list[int], run: Path) -> bool:
    """Wait for all ranks, or for the first that fails. The others' errors would only follow from its."""
    running, finished, ranks_told = list(ranks), True, False
    while running:
        if received and not ranks_told:
            say("stopping with a checkpoint after this step. Press Ctrl-C again to stop at once.")
            ranks_told = True
            for process in ranks.values():
                process.terminate()
        failures = []
        for pipe in wait(running, timeout=0.2):
            assert isinstance(pipe, Connection)
            running.remove(pipe)
            outcome = _outcome(pipe, ranks[pipe], run)
            if isinstance(outcome, RankFailure):
                failures.append(outcome)
            finished = finished and outcome is True
        if failures:
            late = [_outcome(pipe, ranks[pipe], run) for pipe in running if pipe.poll(0.1)]
            failures += [outcome for outcome in late if isinstance(outcome, RankFailure)]
            raise min(failures, key=lambda failure: failure.time).error
    return finished


def _outcome(pipe: Connection, process: Any, run: Path) -> Any:
    try:
        return pipe.recv()
    except EOFError:
        process.join()
    code = process.exitcode
    how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
    hint = " The system does that when memory runs out: see `moescope estimate`." if code == -signal.SIGKILL else ""
    note_first_exit(run, int(process.name.removeprefix("rank ")), how)
    return RankFailure(0.0, RankLost(f"{process.name} {how}.{hint} Continue with --resume."))


def _local_rank(
    run_rank: RunRank, job: Job, device: str, rank: int, store: str, report: Connection, parent: int
) -> None:
    received: list[int] = []
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The terminal sends Ctrl-C to all, and the parent passes it on.
    signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
    if sys.platform == "linux":  # Die with the parent, even if it is killed.
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        return
    size = job.config.mesh.size
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // size))
    try:
        report.send(run_rank(job, device, rank, rank, dist.FileStore(store, size), received))
    except Exception as error:
        report.send(RankFailure(time.monotonic(), for_user(error, rank, job.run)))
        signal.pause()  # Until the parent ends all ranks. Leaving now would fail the peers, with errors of their own.
