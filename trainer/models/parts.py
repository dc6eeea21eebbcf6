"""What all families have in common: RMSNorm, SwiGLU and RoPE. On a GPU, torch.compile fuses this plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moescope.planning.architecture import Architecture
from moescope.trainer.models import yarn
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
    """The two factors of `rotate`, each [length, 1, features], stretched by YaRN if it is on."""
    pairs = torch.arange(arch.rotary_dim // 2, dtype=torch.float32, device=positions.device)
    frequencies = 1 / arch.rope_theta ** (2 * pairs / arch.rotary_dim)
    frequencies, gain = yarn.stretched(arch, frequencies), yarn.rotary_gain(arch)
    angles = positions.float()[:, None, None] * frequencies
    cos, sin = angles.cos() * gain, angles.sin() * gain
    return torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)
