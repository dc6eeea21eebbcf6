"""Differential attention (arXiv:2410.05258): the difference of two softmax maps cancels the noise common to both."""

import math

import torch
from torch import Tensor, nn

from moescope.planning.architecture import Architecture
from moescope.trainer.models.layer import Context, Core
from moescope.trainer.models.parts import CustomInit, RMSNorm


class Lambda(CustomInit):
    """λ = exp(q1 · k1) − exp(q2 · k2) + λ_init, shared by a layer's heads."""

    init: Tensor

    def __init__(self, head_dim: int, layer: int) -> None:
        super().__init__()
        self.layer = layer
        self.q1, self.k1, self.q2, self.k2 = (nn.Parameter(torch.empty(head_dim)) for _ in range(4))
        self.register_buffer("init", torch.empty(1))  # As a plain number it would cost each layer a compilation.

    def initial_value(self, name: str, noise: Tensor) -> Tensor:
        return noise.fill_(0.8 - 0.6 * math.exp(-0.3 * self.layer)) if name == "init" else 0.1 * noise

    def forward(self) -> Tensor:
        return (self.q1.float() @ self.k1.float()).exp() - (self.q2.float() @ self.k2.float()).exp() + self.init


class Differential(Core):
    """Two neighbouring heads make one, with both their maps and their values side by side: the projections stay."""

    def __init__(self, arch: Architecture, layer: int, plain: Core) -> None:
        super().__init__(plain.scale, plain.window)
        self.second_share = Lambda(arch.head_dim, layer)
        self.norm = RMSNorm(2 * arch.value_dim, 1e-5)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, context: Context, sinks: Tensor | None = None) -> Tensor:
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.unflatten(2, (-1, 2)).flatten(3).transpose(1, 2)
        first, second = (
            context.attend(q[:, i::2], k[:, i::2], v, self.scale, self.window, None if sinks is None else sinks[i::2])
            for i in range(2)
        )
        heads = (first - self.second_share().to(v.dtype) * second).transpose(1, 2)
        return (self.norm(heads) * (1 - self.second_share.init).to(v.dtype)).flatten(2)
