"""What all families have in common: RMSNorm, SwiGLU and RoPE. On a GPU, torch.compile fuses this plain PyTorch."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moescope.planning.architecture import Architecture
from moescope.trainer.models.linear import Linear


class CustomInit(nn.Module):
    """A module whose tensors do not start like the rest: matrices at `model.init_std`, vectors at zero."""

    def initial_value(self, name: str, noise: Tensor) -> Tensor:
        """The first value of its parameter or buffer `name`, given standard normal noise of that shape."""
        raise NotImplementedError


class RMSNorm(CustomInit):
    def __init__(self, width: int, eps: float, zero_centred: bool = False) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width))
        self.eps, self.zero_centred = eps, zero_centred

    def initial_value(self, name: str, noise: Tensor) -> Tensor:
        return noise.fill_(0 if self.zero_centred else 1)

    def forward(self, x: Tensor) -> Tensor:
        if self.zero_centred:  # In bf16, 1 + weight would round most of the weight away.
            return F.rms_norm(x.float(), self.weight.shape, 1 + self.weight.float(), self.eps).to(x.dtype)
        return F.rms_norm(x, self.weight.shape, self.weight, self.eps)


def swiglu(gate_up: Tensor) -> Tensor:
    """The last axis holds the gate, then the up projection."""
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate) * up


class GatedMLP(nn.Module):
    def __init__(self, hidden_size: int, width: int) -> None:
        super().__init__()
        self.gate_up = Linear(hidden_size, 2 * width)
        self.down = Linear(width, hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(swiglu(self.gate_up(x)))


def rotate(x: Tensor, rotary: tuple[Tensor, Tensor]) -> Tensor:
    """RoPE on [batch, length, heads, features]: feature i turns together with feature i + features / 2."""
    cos, signed_sin = rotary
    return torch.addcmul(x * cos.to(x.dtype), x.roll(x.shape[-1] // 2, dims=-1), signed_sin.to(x.dtype))


def rotary_table(arch: Architecture, positions: Tensor) -> tuple[Tensor, Tensor]:
    """The two factors of `rotate`, each [length, 1, features], stretched by YaRN (arXiv:2309.00071) if it is on."""
    pairs = torch.arange(arch.rotary_dim // 2, dtype=torch.float32, device=positions.device)
    frequencies = 1 / arch.rope_theta ** (2 * pairs / arch.rotary_dim)
    if arch.yarn_factor > 1:
        # Pairs that turn often within the original length stay as they are, slow ones are interpolated.
        low, high = _pair_turning(arch, arch.yarn_beta_fast), _pair_turning(arch, arch.yarn_beta_slow)
        if arch.yarn_truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, arch.rotary_dim - 1)
        ramp = ((pairs - low) / (high - low or 1e-3)).clamp(0, 1)
        frequencies = frequencies.lerp(frequencies / arch.yarn_factor, ramp)
    gain = yarn_gain(arch, 1.0)
    if arch.yarn_mscale and arch.yarn_mscale_all_dim:
        gain = yarn_gain(arch, arch.yarn_mscale) / yarn_gain(arch, arch.yarn_mscale_all_dim)
    angles = positions.float()[:, None, None] * frequencies
    cos, sin = angles.cos() * gain, angles.sin() * gain
    return torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)


def yarn_gain(arch: Architecture, mscale: float) -> float:
    """By how much YaRN lengthens queries and keys, to keep attention as sharp over the longer context."""
    return 1 + 0.1 * mscale * math.log(arch.yarn_factor)


def _pair_turning(arch: Architecture, turns: float) -> float:
    """The index of the pair of features that makes this many turns over the original length."""
    return arch.rotary_dim / 2 * math.log(arch.yarn_original_length / (2 * math.pi * turns), arch.rope_theta)
