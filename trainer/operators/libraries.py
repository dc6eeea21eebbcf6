"""Which implementation serves a device. The operators `match` on these answers, and a run records them."""

import os
from functools import cache
from importlib.metadata import distributions
from importlib.util import find_spec
from typing import Literal

import torch
from torch import Tensor

from moescope.planning.errors import InputError

# Triton's own switch. With it set, the kernels run on a CPU, slowly, in place of the references.
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"

AttentionLibrary = Literal["flash-attn-4", "flash-attn", "cudnn", "triton", "cpu"]  # "flash-attn" is version 3.


def use_triton(x: Tensor) -> bool:
    return x.is_cuda or INTERPRETED


@cache
def generation(device: torch.device) -> int:
    """8 for Ampere, 9 for Hopper, 10 for Blackwell, 0 for a CPU."""
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0


@cache
def attention_library(device: torch.device, dtype: torch.dtype) -> AttentionLibrary:
    """The first choice. A mask or a shape that the library lacks goes to the Triton kernel."""
    if device.type != "cuda":
        return "triton" if INTERPRETED else "cpu"
    if dtype == torch.float32:
        return "triton"
    # Found by its distribution, since FlashAttention-2 ships an early, different copy of the same module.
    if generation(device) in (9, 10) and any(distributions(name="flash-attn-4")):
        return "flash-attn-4"
    return "flash-attn" if generation(device) == 9 and find_spec("flash_attn_interface") else "cudnn"


@cache
def fp8_library(device: torch.device) -> Literal["deep-gemm", "triton", "reference"]:
    if device.type != "cuda":
        return "triton" if INTERPRETED else "reference"
    return "deep-gemm" if generation(device) in (9, 10) and find_spec("deep_gemm") else "triton"


def power_of_two_scales(device: torch.device) -> bool:
    """Blackwell's tensor cores apply block scales themselves, but only exponents."""
    return generation(device) >= 10


def describe(device: torch.device, dtype: torch.dtype, fp8: bool) -> dict[str, str]:
    """The choices in force, for run.json."""
    if fp8 and device.type == "cuda" and generation(device) not in (9, 10):
        raise InputError("train.precision = fp8 needs a GPU of the H100's or the B200's generation. Use bf16 here.")
    choices = {
        "kernels": "triton" if device.type == "cuda" else "triton-interpreter" if INTERPRETED else "reference",
        "attention": attention_library(device, dtype),
        "gemm": fp8_library(device) if fp8 else "pytorch",
    }
    return choices | ({"fp8_scales": "power-of-two" if power_of_two_scales(device) else "fp32"} if fp8 else {})
