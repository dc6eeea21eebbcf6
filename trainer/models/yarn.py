"""YaRN (arXiv:2309.00071), which stretches RoPE over a longer context. With `yarn_factor` 1 it changes nothing."""

import math

import torch
from torch import Tensor

from moescope.planning.architecture import Architecture


def stretched(arch: Architecture, frequencies: Tensor) -> Tensor:
    """Pairs that turn often within the original length stay as they are, and slow ones are interpolated."""
    if arch.yarn_factor == 1:
        return frequencies
    low, high = _pair_turning(arch, arch.yarn_beta_fast), _pair_turning(arch, arch.yarn_beta_slow)
    if arch.yarn_truncate:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, arch.rotary_dim - 1)
    pairs = torch.arange(len(frequencies), dtype=torch.float32, device=frequencies.device)
    ramp = ((pairs - low) / (high - low or 1e-3)).clamp(0, 1)
    return frequencies.lerp(frequencies / arch.yarn_factor, ramp)


def rotary_gain(arch: Architecture) -> float:
    if arch.yarn_mscale and arch.yarn_mscale_all_dim:
        return yarn_gain(arch, arch.yarn_mscale) / yarn_gain(arch, arch.yarn_mscale_all_dim)
    return yarn_gain(arch, 1.0)


def yarn_gain(arch: Architecture, mscale: float) -> float:
    """By how much YaRN lengthens queries and keys, to keep attention as sharp over the longer context."""
    return 1 + 0.1 * mscale * math.log(arch.yarn_factor)


def _pair_turning(arch: Architecture, turns: float) -> float:
    """The index of the pair of features that makes this many turns over the original length."""
    return arch.rotary_dim / 2 * math.log(arch.yarn_original_length / (2 * math.pi * turns), arch.rope_theta)
