"""What this machine can do, and how to get the rest."""

import json
import os
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pyarrow as pa

from moescope.analysis.report import Report
from moescope.analysis.sources import cache

TRAIN_EXTRA = "pip install 'moescope[train]'"
GPU_EXTRA = "pip install 'moescope[gpu]'"
DEEP_GEMM_ADVICE = "install deep_gemm from github.com/deepseek-ai/DeepGEMM; our Triton kernels serve until then"
NSYS_ADVICE = "install Nsight Systems from developer.nvidia.com/nsight-systems, and put nsys on PATH"
# In a process of its own, so that a broken torch or driver is reported and does not take the doctor down.
_PROBE = """
import json, torch, torch.distributed as dist
names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
backends = [name for name in ("gloo", "nccl") if dist.is_available() and dist.is_backend_available(name)]
found = {"torch": torch.__version__, "gpus": names, "backends": backends}
if names:
    from moescope.trainer.operators.libraries import why_no_fla
    found["why_no_fla"] = why_no_fla(torch.device("cuda", 0))
print(json.dumps(found))
"""


def doctor(nsys: Path | None) -> Report:
    """One row per ability. `nsys` is the one that a capture would use."""
    torch, failure = _probe_torch()
    gpus, backends = torch.get("gpus", []), torch.get("backends", [])
    nsys_version = nsys and _last_line([str(nsys), "--version"])
    on_path = nsys_version if shutil.which("nsys") else None
    fla = None if torch.get("why_no_fla") else _versions("fla-core")
    abilities = [
        ("read traces and runs", _versions("duckdb", "pyarrow"), "pip install moescope"),
        ("show the dashboard", _versions("streamlit", "plotly"), "pip install moescope"),
        ("keep conversions", _cache(), "set MOESCOPE_CACHE to a writable folder"),
        ("read .nsys-rep files", on_path, f"put {nsys.parent} on PATH" if nsys else NSYS_ADVICE),
        ("train", torch and _versions("torch", "safetensors"), failure or TRAIN_EXTRA),
        ("train on several processes", ", ".join(backends), "install a torch that has torch.distributed"),
        ("train on a GPU", gpus and f"{len(gpus)} × {gpus[0]}", "use a machine with an NVIDIA GPU and a CUDA torch"),
        ("run Triton kernels", gpus and _versions("triton"), "they need a GPU, and triton from the train extra"),
        ("attend with FlashAttention-4", _versions("flash-attn-4"), f"flash-attn-4 is missing: {GPU_EXTRA}"),
        ("run Qwen3.5's delta rule fast", fla, torch.get("why_no_fla") or f"fla-core is missing: {GPU_EXTRA}"),
        ("multiply in FP8 with DeepGEMM", _versions("deep_gemm"), DEEP_GEMM_ADVICE),
        ("capture with the PyTorch profiler", torch and _versions("torch"), TRAIN_EXTRA),
        ("capture with Nsight Systems", _versions("nvtx") and nsys_version, TRAIN_EXTRA if nsys else NSYS_ADVICE),
        ("use Hugging Face tokenizers", _versions("tokenizers"), TRAIN_EXTRA),
        ("log to TensorBoard", _versions("tensorboard"), "pip install tensorboard"),
        ("log to Weights & Biases", _versions("wandb"), "pip install wandb"),
        ("launch with SLURM", shutil.which("sbatch"), "use a cluster's login node"),
    ]
    rows = [
        {"ability": ability, "available": bool(found), "found": found or None, "to_get_it": None if found else advice}
        for ability, found, advice in abilities
    ]
    python = ".".join(map(str, sys.version_info[:3]))
    note = f"{_versions('moescope') or 'moescope'} on Python {python}, at {sys.executable}."
    return Report(pa.Table.from_pylist(rows), (note,))


def _probe_torch() -> tuple[dict, str | None]:
    if not _versions("torch"):
        return {}, None
    output = _last_line([sys.executable, "-c", _PROBE], or_error=True) or "it did not answer"
    try:
        return json.loads(output), None
    except ValueError:
        return {}, f"reinstall torch, which fails to start: {output}"


def _last_line(command: list[str], or_error: bool = False) -> str | None:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=120)
    except (OSError, subprocess.TimeoutExpired):
        return None
    if done.returncode and not or_error:
        return None
    lines = (done.stderr if done.returncode else done.stdout).strip().splitlines()
    return lines[-1] if lines else None


def _versions(*packages: str) -> str | None:
    try:
        return ", ".join(f"{package} {metadata.version(package)}" for package in packages)
    except metadata.PackageNotFoundError:
        return None


def _cache() -> str | None:
    existing = next(folder for folder in (cache.root(), *cache.root().parents) if folder.exists())
    return str(cache.root()) if existing.is_dir() and os.access(existing, os.W_OK) else None
