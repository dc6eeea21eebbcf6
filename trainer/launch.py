"""Starts the processes that a job's mesh needs, or joins torchrun's, and sees to it that they end together."""

import ctypes
import multiprocessing
import os
import platform
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing.errors import record

from moescope.instrumentation import torch_private
from moescope.instrumentation.liveness import note_first_exit
from moescope.instrumentation.schema import RecordingError, locked, read_run, write_run
from moescope.planning.counts import parameters
from moescope.planning.errors import InputError
from moescope.planning.memory import MAX_LAYERS, stage_peak
from moescope.trainer import hangs, network
from moescope.trainer.job import Job, under_torchrun
from moescope.trainer.log import say
from moescope.trainer.parallel.groups import join_groups
from moescope.trainer.pretrain import TrainingFailed, pretrain

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
STOP_FILE_VARIABLE = "MOESCOPE_STOP_FILE"  # Names a file whose appearance stops the job, as recipes/torchrun.sh needs.
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # From malloc.h.
PR_SET_PDEATHSIG = 1  # From prctl.h.


class RankFailure(NamedTuple):
    time: float
    error: Exception


class RankLost(TrainingFailed):
    """A rank died or gave up on a collective. The heartbeats may show that another is at fault."""


def launch(job: Job, explain: hangs.Explain | None = None) -> int:
    """Run a job. Returns the exit status: 0, or 128 plus the signal that stopped it early, with a checkpoint."""
    device, train = _device_type(job), job.config.train
    if train.compile == "auto":
        job = replace(job, config=replace(job.config, train=replace(train, compile=device == "cuda")))
    with _stop_signals() as received:
        if under_torchrun():
            finished = _join_torchrun(job, device, received, explain)
            if not finished and STOP_FILE_VARIABLE in os.environ:
                # torchrun would report any other status as a crash. The recipe finds this, and gives the right one.
                Path(os.environ[STOP_FILE_VARIABLE]).write_text("stopped\n")
                return 0
        elif job.config.mesh.size == 1:
            finished = _run_rank(job, device, 0, 0, dist.HashStore(), received)
        else:
            try:
                finished = _start_ranks(job, device, received)
            except (TrainingFailed, InputError, KeyboardInterrupt) as error:
                _record_end(job.run, "stopped" if isinstance(error, KeyboardInterrupt) else "failed")
                if isinstance(error, RankLost):
                    raise TrainingFailed(hangs.with_culprit(str(error), job.run, explain)) from None
                raise
    return 0 if finished else 128 + (received or [signal.SIGTERM])[0]


def _record_end(run: Path, status: str) -> None:
    """Rank 0 may have been ended before it could say so. If another job holds the run, the status is that job's."""
    with suppress(RecordingError, OSError), locked(run):
        if (info := read_run(run))["status"] == "running":
            write_run(run, info | {"status": status})


def _device_type(job: Job) -> str:
    wanted, gpus = job.config.train.device, torch.cuda.device_count()
    if wanted == "cpu" or (wanted == "auto" and not gpus):
        _require_host_memory(job)
        return "cpu"
    needed = int(os.environ.get("LOCAL_RANK", 0)) + 1 if under_torchrun() else job.config.mesh.size
    if gpus < needed:
        raise InputError(
            f"the job needs {needed} {'GPUs' if needed > 1 else 'GPU'} on this machine, and PyTorch sees {gpus}. "
            "Use a smaller mesh, start several nodes with torchrun, or --set train.device=cpu."
        )
    return "cuda"


def _require_host_memory(job: Job) -> None:
    """A CPU job that is too large would not fail: it would bring the machine down."""
    mesh, memory = job.config.mesh, os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    config = replace(job.config, train=replace(job.config.train, device="cpu"))
    needed = 16 * parameters(config.model)  # The weights with their gradients and two moments.
    if config.model.num_layers <= MAX_LAYERS:
        needed = sum(stage_peak(config, stage, imbalance=1.0) for stage in range(mesh.pp)) * mesh.stage_size
    if needed > memory and not under_torchrun():
        raise InputError(
            f"on a CPU the job needs about {needed / 1e9:,.0f} GB of memory, and this machine has {memory / 1e9:,.0f}. "
            "Try a tiny preset, or find GPUs that fit with `moescope estimate CONFIG --fit DEVICE --gpus N`."
        )


@contextmanager
def _stop_signals() -> Iterator[list[int]]:
    """SIGTERM or Ctrl-C asks for a checkpoint after this step. A second Ctrl-C does not wait."""
    received: list[int] = []

    def note(number: int, _: Any) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    before = {number: signal.signal(number, note) for number in STOP_SIGNALS}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _run_rank(job: Job, kind: str, rank: int, local_rank: int, store: dist.Store | None, received: list[int]) -> bool:
    device = torch.device("cuda", local_rank) if kind == "cuda" else torch.device("cpu")
    tune_process(kind)
    if kind == "cuda":
        torch.cuda.set_device(device)
        if job.config.train.precision != "fp32":  # The routers compute in fp32, which only TF32 gives tensor cores.
            torch.set_float32_matmul_precision("high")
    timeout = timedelta(seconds=job.config.parallel.timeout_s)
    if store is None:
        store = dist.PrefixStore("moescope", next(dist.rendezvous("env://", timeout=timeout))[0])
        network.use_shared_network(store, rank, job.config.mesh.size)
    else:
        network.use_loopback()
    backend = "nccl" if kind == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=job.config.mesh.size, timeout=timeout)
    try:
        groups = join_groups(job.config.mesh, device, timeout, job.config.tied_ends, job.config.parallel.nccl_max_sms)
        groups.connect()
        finished = pretrain(job, groups, partial(_told_to_stop, received))
    except BaseException as error:
        if job.config.mesh.size == 1:  # With peers, closing the connections would let their errors come first.
            dist.destroy_process_group()
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or "allocate memory" in str(error):
            raise TrainingFailed(
                f"rank {rank} ran out of memory: {error}\n`moescope memory {job.run}` shows what held it, in more "
                "detail with record.memory_snapshot=true. Try train.recompute=full, or a smaller train.micro_batch."
            ) from error
        raise
    dist.destroy_process_group()
    return finished


def _told_to_stop(received: list[int]) -> bool:
    stop_file = os.environ.get(STOP_FILE_VARIABLE)
    return bool(received) or (stop_file is not None and os.path.exists(stop_file))


def tune_process(device_type: str) -> None:
    """Set up the allocator and the device's queues. On CUDA this must come before the first use of the device."""
    if device_type != "cuda":
        _keep_freed_memory()
        return
    # A rank has more streams than CUDA's default of 8 queues, so compute could queue behind an early receive.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    if "PYTORCH_ALLOC_CONF" not in os.environ:  # The experts' buffers change size in every call.
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")


def _keep_freed_memory() -> None:
    """Have glibc reuse freed tensors, as CUDA's allocator does.

    By default it gives them back and faults them in again, above limits that follow the largest block seen so far. That
    is slow, and makes the rank with the smallest batches the slowest over the same work.
    """
    if platform.libc_ver()[0] == "glibc":
        for option, size in ((M_TRIM_THRESHOLD, 1 << 30), (M_MMAP_THRESHOLD, 32 << 20)):  # The second can be no higher.
            ctypes.CDLL(None).mallopt(option, size)


def _join_torchrun(job: Job, device: str, received: list[int], explain: hangs.Explain | None) -> bool:
    rank = int(os.environ["RANK"])
    if device == "cuda":
        hangs.announce_before_timeout(job.run, rank, job.config.parallel.timeout_s, explain)
    try:  # `record` hands the error to torchrun, which reports the earliest as the root cause.
        return bool(record(_run_rank)(job, device, rank, int(os.environ.get("LOCAL_RANK", 0)), None, received))
    except Exception as error:
        shown = _for_user(error, rank, job.run)
        if isinstance(shown, RankLost) and rank < hangs.EXPLAINING_RANKS:
            shown = TrainingFailed(hangs.with_culprit(str(shown), job.run, explain))
        say(f"error: {shown}")
        os._exit(1 if isinstance(shown, TrainingFailed) else 2)  # A thread may be waiting for a peer for good.


def _start_ranks(job: Job, device: str, received: list[int]) -> bool:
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
                arguments = (job, device, rank, os.path.join(folder, "store"), report, os.getpid())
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


def _local_rank(job: Job, device: str, rank: int, store: str, report: Connection, parent: int) -> None:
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
        report.send(_run_rank(job, device, rank, rank, dist.FileStore(store, size), received))
    except Exception as error:
        report.send(RankFailure(time.monotonic(), _for_user(error, rank, job.run)))
        signal.pause()  # Until the parent ends all ranks. Leaving now would fail the peers, with errors of their own.


def _for_user(error: Exception, rank: int, run: Path) -> Exception:
    """The error as the user is to see it."""
    if isinstance(error, InputError | RecordingError | TrainingFailed):
        return error if isinstance(error, TrainingFailed) else InputError(str(error))
    if hangs.blames_a_peer(error):
        return RankLost(hangs.peer_failure(error, rank, run))
    summary = "".join(traceback.format_exception_only(error)).strip()
    return TrainingFailed(f"rank {rank} failed: {summary}\n\n{''.join(traceback.format_exception(error)).rstrip()}")
