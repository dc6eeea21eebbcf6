"""A fresh model's values. Each tensor, and each expert, has a seed of its own, so every mesh starts alike."""

import hashlib
from collections.abc import Sequence

import torch
from torch import Tensor

from moescope.planning.architecture import Architecture
from moescope.trainer.models.build import build_model
from moescope.trainer.models.parts import CustomInit


class InitialWeights:
    def __init__(self, arch: Architecture, seed: int) -> None:
        self.arch, self.seed = arch, seed
        self.model = build_model(arch)

    def get(self, name: str, experts: Sequence[int] | None = None) -> Tensor:
        path, _, leaf = name.rpartition(".")
        shape = getattr(self.model.get_submodule(path), leaf).shape
        if ".experts." not in name:
            return self._draw(name, shape, name)
        ids = range(self.arch.num_experts) if experts is None else experts
        return torch.stack([self._draw(name, shape[1:], f"{name} {expert}") for expert in ids])

    def _draw(self, name: str, shape: torch.Size, key: str) -> Tensor:
        digest = hashlib.blake2b(f"{self.seed} {key}".encode(), digest_size=8).digest()
        noise = torch.randn(shape, generator=torch.Generator().manual_seed(int.from_bytes(digest)), device="cpu")
        path, _, leaf = name.rpartition(".")
        if isinstance(module := self.model.get_submodule(path), CustomInit):
            return module.initial_value(leaf, noise)
        return noise.mul_(self.arch.init_std) if len(shape) > 1 else noise.zero_()
