"""Chooses between GPUs and the CPU, and readies a rank's process for its device."""

import ctypes
import os
import platform
from dataclasses import replace

import torch

from moescope.planning.counts import parameters
from moescope.planning.errors import InputError
from moescope.planning.memory import MAX_LAYERS, stage_peak
from moescope.trainer.job import Job, under_torchrun

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # From malloc.h.


def choose_device(job: Job) -> str:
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
