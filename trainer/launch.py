"""From a checked job to the training loop: each rank joins the process group and the mesh, and calls `pretrain`."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing.errors import record

from moescope.instrumentation.schema import RecordingError, locked, read_run, write_run
from moescope.planning.errors import InputError
from moescope.trainer import hangs, network
from moescope.trainer.device import choose_device, tune_process
from moescope.trainer.failures import RankLost, TrainingFailed, for_user
from moescope.trainer.job import Job, under_torchrun
from moescope.trainer.local_ranks import start_ranks
from moescope.trainer.log import say
from moescope.trainer.parallel.groups import join_groups
from moescope.trainer.pretrain import pretrain

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
STOP_FILE_VARIABLE = "MOESCOPE_STOP_FILE"  # Names a file whose appearance stops the job, as recipes/torchrun.sh needs.


def launch(job: Job, explain: hangs.Explain | None = None) -> int:
    """Run a job. Returns the exit status: 0, or 128 plus the signal that stopped it early, with a checkpoint."""
    device, train = choose_device(job), job.config.train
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
                finished = start_ranks(_run_rank, job, device, received)
            except (TrainingFailed, InputError, KeyboardInterrupt) as error:
                _record_end(job.run, "stopped" if isinstance(error, KeyboardInterrupt) else "failed")
                if isinstance(error, RankLost):
                    raise TrainingFailed(hangs.with_culprit(str(error), job.run, explain)) from None
                raise
    return 0 if finished else 128 + (received or [signal.SIGTERM])[0]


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


def _record_end(run: Path, status: str) -> None:
    """Rank 0 may have been ended before it could say so. If another job holds the run, the status is that job's."""
    with suppress(RecordingError, OSError), locked(run):
        if (info := read_run(run))["status"] == "running":
            write_run(run, info | {"status": status})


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


def _told_to_stop(received: list[int]) -> bool:
    stop_file = os.environ.get(STOP_FILE_VARIABLE)
    return bool(received) or (stop_file is not None and os.path.exists(stop_file))


def _join_torchrun(job: Job, device: str, received: list[int], explain: hangs.Explain | None) -> bool:
    rank = int(os.environ["RANK"])
    if device == "cuda":
        hangs.announce_before_timeout(job.run, rank, job.config.parallel.timeout_s, explain)
    try:  # `record` hands the error to torchrun, which reports the earliest as the root cause.
        return bool(record(_run_rank)(job, device, rank, int(os.environ.get("LOCAL_RANK", 0)), None, received))
    except Exception as error:
        shown = for_user(error, rank, job.run)
        if isinstance(shown, RankLost) and rank < hangs.EXPLAINING_RANKS:
            shown = TrainingFailed(hangs.with_culprit(str(shown), job.run, explain))
        say(f"error: {shown}")
        os._exit(1 if isinstance(shown, TrainingFailed) else 2)  # A thread may be waiting for a peer for good.
