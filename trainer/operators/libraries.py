"""Which libraries serve a device. A run records the answers, and `moescope doctor` says how to get the rest."""

import os
from functools import cache
from importlib.metadata import distributions
from typing import Literal

import torch
from torch import Tensor

from moescope.planning.config import Config
from moescope.planning.errors import InputError
from moescope.planning.families import Qwen35Moe

# Triton's own switch. With it set, the kernels run on a CPU, slowly, in place of their PyTorch definitions.
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
GPU_EXTRA = "pip install 'moescope[gpu]'"


def installed(package: str) -> str:
    """Its version, or nothing. By distribution, since FlashAttention-2 ships a module of FlashAttention-4's name."""
    return next((found.version for found in distributions(name=package)), "")


HAS_FLASH_ATTN_4 = bool(installed("flash-attn-4"))  # A constant, which compiled code can read.


def use_triton(x: Tensor) -> bool:
    return x.is_cuda or INTERPRETED


@cache
def generation(device: torch.device) -> int:
    """8 for Ampere, 9 for Hopper, 10 for Blackwell, 0 for a CPU."""
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0


def has_flash_attention(device: torch.device) -> bool:
    return HAS_FLASH_ATTN_4 and torch.cuda.get_device_capability(device)[0] in (9, 10)


@cache
def fp8_library(device: torch.device) -> Literal["deep-gemm", "triton", "reference"]:
    if device.type != "cuda":
        return "triton" if INTERPRETED else "reference"
    return "deep-gemm" if generation(device) in (9, 10) and installed("deep_gemm") else "triton"


def require_fp8(device: torch.device) -> None:
    if device.type == "cuda" and generation(device) not in (9, 10):
        raise InputError("train.precision = fp8 needs a GPU of the H100's or the B200's generation. Use bf16 here.")


def power_of_two_scales(device: torch.device) -> bool:
    """Blackwell's tensor cores apply block scales themselves, but only exponents."""
    return generation(device) >= 10


@cache
def why_no_fla(device: torch.device) -> str | None:
    """What keeps flash-linear-attention from running the delta rule on this GPU, with the way out."""
    if not installed("fla-core"):
        return f"flash-linear-attention is not installed. Run {GPU_EXTRA}"
    triton = tuple(int(part) for part in installed("triton").partition("+")[0].split(".")[:3] if part.isdigit())
    if generation(device) == 9 and (3, 4) <= triton < (3, 7, 1) and not installed("tilelang"):
        return f"under Triton {installed('triton')}, flash-linear-attention needs tilelang on Hopper. Run {GPU_EXTRA}"
    return None


def describe(config: Config, device: torch.device) -> dict[str, str]:
    """The first choices, for run.json. A mask or a shape that a library lacks goes to the Triton kernel."""
    on_gpu, precision = device.type == "cuda", config.train.precision
    if not on_gpu:
        attention = "triton" if INTERPRETED else "cpu"
    else:
        attention = "triton" if precision == "fp32" else "flash-attn-4" if has_flash_attention(device) else "sdpa"
    choices = {
        "kernels": "triton" if on_gpu else "triton-interpreter" if INTERPRETED else "reference",
        "attention": attention,
        "gemm": fp8_library(device) if precision == "fp8" else "pytorch",
    }
    if precision == "fp8":
        choices["fp8_scales"] = "power-of-two" if power_of_two_scales(device) else "fp32"
    if isinstance(config.model, Qwen35Moe):
        choices["delta_rule"] = "fla" if on_gpu and precision != "fp32" and not why_no_fla(device) else "python-loop"
    return choices
