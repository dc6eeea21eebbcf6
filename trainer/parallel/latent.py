"""Latent attention in a ring: each rank projects the keys and values again from the latent that it was passed."""

import torch
from torch import Tensor

from moescope.trainer.operators import fp8, gemm


class UpProjection:
    """Keys and values from a latent, and the way back for their gradients. All are [batch, heads, length, features]."""

    def __init__(self, weight: Tensor, in_fp8: bool, q: Tensor, k_rope: Tensor) -> None:
        self.weight, self.in_fp8 = weight, in_fp8
        self.heads, self.plain_width = q.shape[1], q.shape[3] - k_rope.shape[3]

    def keys_and_values(self, latent: Tensor, k_rope: Tensor) -> tuple[Tensor, Tensor]:
        batch, _, length, _ = latent.shape
        projected = self._matmul(latent.flatten(0, 2), self.weight).view(batch, length, self.heads, -1)
        k_plain, v = projected.tensor_split([self.plain_width], dim=-1)
        k = torch.cat([k_plain, k_rope.transpose(1, 2).expand(-1, -1, self.heads, -1)], dim=-1)
        return k.transpose(1, 2), v.transpose(1, 2)

    def backward(self, latent: Tensor, d_k: Tensor, d_v: Tensor, d_weight: Tensor) -> tuple[Tensor, Tensor]:
        """The gradients of the latent and of `k_rope`. The weight's is added to `d_weight`."""
        d_plain, d_rope = d_k.tensor_split([self.plain_width], dim=-1)
        d_projected = torch.cat([d_plain.transpose(1, 2), d_v.transpose(1, 2)], dim=-1).flatten(2).flatten(0, 1)
        (fp8 if self.in_fp8 else gemm).add_weight_grad(d_weight, d_projected, latent.flatten(0, 2))
        d_latent = self._matmul(d_projected, self.weight.T).view(latent.shape)
        return d_latent, d_rope.sum(1, keepdim=True, dtype=torch.float32)

    def _matmul(self, x: Tensor, weight: Tensor) -> Tensor:
        return fp8.matmul(x, fp8.quantise(weight, fp8.BLOCK)) if self.in_fp8 else gemm.matmul(x, weight)
