"""A fresh model's values. Each tensor, and each expert, has a seed of its own, so every mesh starts alike."""

import hashlib
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from moescope.planning.architecture import Architecture
from moescope.trainer.models.build import build_model
from moescope.trainer.models.parts import CustomInit

_INTO_RESIDUAL = (".out.weight", ".down.weight")


class InitialWeights:
    def __init__(self, arch: Architecture, seed: int) -> None:
        self.arch, self.seed = arch, seed
        self.model = build_model(arch)

    def get(self, name: str, rows: Sequence[int] | None = None) -> Tensor:
        path, _, leaf = name.rpartition(".")
        shape = getattr(self.model.get_submodule(path), leaf).shape
        if ".experts." not in name:
            whole = self._draw(name, shape, name)
            return whole if rows is None else whole[list(rows)]
        experts = range(self.arch.num_experts) if rows is None else rows
        return torch.stack([self._draw(name, shape[1:], f"{name} {expert}") for expert in experts])

    def _draw(self, name: str, shape: torch.Size, key: str) -> Tensor:
        digest = hashlib.blake2b(f"{self.seed} {key}".encode(), digest_size=8).digest()
        noise = torch.randn(shape, generator=torch.Generator().manual_seed(int.from_bytes(digest)), device="cpu")
        path, _, leaf = name.rpartition(".")
        if isinstance(module := self.model.get_submodule(path), CustomInit):
            return module.initial_value(leaf, noise)
        if len(shape) == 1:
            return noise.zero_()
        std = self.arch.init_std
        if self.arch.scale_residual_init and name.endswith(_INTO_RESIDUAL):
            std /= math.sqrt(2 * self.arch.num_layers)  # As in GPT-2, so that depth does not swell the residual stream.
        return noise.mul_(std)
