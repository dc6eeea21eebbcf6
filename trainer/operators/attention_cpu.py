"""Attention on a CPU with the log-sum-exp and any mask, by the kernel behind scaled_dot_product_attention."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from moescope.instrumentation import torch_private
from moescope.trainer.operators.attention_mask import Mask


def forward(q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Mask) -> tuple[Tensor, Tensor]:
    """PyTorch's fused attention for CPUs, which wants one width for keys and values."""
    causal, bias = _causal_or_bias(q, k, mask)
    out, lse = torch_private.cpu_attention(*_one_width(q, k, v), 0.0, causal, attn_mask=bias, scale=scale)
    return out[..., : v.shape[-1]], lse if bias is None else lse + bias.amax(-1)


def backward(
    d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float, mask: Mask
) -> tuple[Tensor, ...]:
    causal, bias = _causal_or_bias(q, k, mask)
    grads = torch_private.cpu_attention_backward(
        *_one_width(d_out, q, k, v, out), lse.nan_to_num(math.nan, neginf=0.0), 0.0, causal, attn_mask=bias, scale=scale
    )
    return tuple(grad[..., : x.shape[-1]] for grad, x in zip(grads, (q, k, v), strict=True))


def _causal_or_bias(q: Tensor, k: Tensor, mask: Mask) -> tuple[bool, Tensor | None]:
    if (causal := mask.plain(q.shape[2], k.shape[2])) is not None:
        return causal, None
    return False, torch.where(mask.visible(q.shape[2], k.shape[2], q.device), 0.0, -math.inf).to(q.dtype)


def _one_width(*tensors: Tensor) -> list[Tensor]:
    width = max(x.shape[-1] for x in tensors)
    return [
        x if x.shape[-1] == width else F.pad(x.transpose(1, 2), (0, width - x.shape[-1])).transpose(1, 2)
        for x in tensors
    ]
