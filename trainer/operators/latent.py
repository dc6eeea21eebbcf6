"""The queries, keys and values of latent attention (MLA), from its projections' outputs.

A head's features are plain ones and then rotary ones. All keys share one set of rotary features. In plain PyTorch this
takes 30 launches, forward and backward, and the kernels take two.
"""

from typing import Any

import torch
from torch import Tensor

from moescope.instrumentation.torch_private import apply_function
from moescope.trainer.operators.libraries import use_triton


def latent_heads(
    q: Tensor, kv: Tensor, k_rope: Tensor, rotary: tuple[Tensor, Tensor], interleaved: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """[batch, length, heads, features] each, with RoPE applied.

    `q` is [batch, length, heads, plain + rotary], `kv` [batch, length, heads, plain + value] and `k_rope`
    [batch, length, rotary]. `rotary` holds (cos, cos) and (-sin, sin), each as [length, 1, rotary]. If `interleaved`,
    features 2i and 2i + 1 turn together, and end up in two halves. Doing so to both sides changes no score.
    """
    if use_triton(q) and not torch.compiler.is_compiling():
        return apply_function(_LatentHeads, q, kv, k_rope, *rotary, interleaved)
    return reference(q, kv, k_rope, rotary, interleaved)


def reference(
    q: Tensor, kv: Tensor, k_rope: Tensor, rotary: tuple[Tensor, Tensor], interleaved: bool
) -> tuple[Tensor, Tensor, Tensor]:
    q, k_rope = rotate_latent(q, k_rope, rotary, interleaved)
    plain = q.shape[-1] - k_rope.shape[-1]
    k_plain, v = kv.split([plain, kv.shape[-1] - plain], dim=-1)
    return q, torch.cat([k_plain, k_rope[:, :, None].expand(*q.shape[:3], -1)], dim=-1), v.contiguous()


def rotate_latent(q: Tensor, k_rope: Tensor, rotary: tuple[Tensor, Tensor], interleaved: bool) -> tuple[Tensor, Tensor]:
    """RoPE alone, for a ring that unfolds the keys and values itself."""
    q_plain, q_rope = q.split([q.shape[-1] - k_rope.shape[-1], k_rope.shape[-1]], dim=-1)
    q = torch.cat([q_plain, _rotate(q_rope, rotary, interleaved)], dim=-1)
    return q, _rotate(k_rope.unsqueeze(2), rotary, interleaved).squeeze(2)


def _rotate(x: Tensor, rotary: tuple[Tensor, Tensor], interleaved: bool) -> Tensor:
    cos, signed_sin = rotary
    halves = x.unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2) if interleaved else x
    return torch.addcmul(halves * cos.to(x.dtype), halves.roll(x.shape[-1] // 2, dims=-1), signed_sin.to(x.dtype))


class _LatentHeads(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, kv: Tensor, k_rope: Tensor, cos: Tensor, signed_sin: Tensor, interleaved: bool
    ) -> tuple[Tensor, ...]:
        from moescope.trainer.operators import latent_kernel

        ctx.save_for_backward(cos, signed_sin)
        ctx.interleaved = interleaved
        return latent_kernel.forward(q, kv, k_rope, cos, signed_sin, interleaved)

    @staticmethod
    def backward(ctx: Any, d_q: Tensor, d_k: Tensor, d_v: Tensor) -> tuple[Tensor | None, ...]:
        from moescope.trainer.operators import latent_kernel

        cos, signed_sin = ctx.saved_tensors
        return *latent_kernel.backward(d_q, d_k, d_v, cos, signed_sin, ctx.interleaved), None, None, None
