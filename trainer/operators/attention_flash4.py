"""Calls into FlashAttention-4, which takes a square causal mask or none, windows and packed documents.

It gives the log-sum-exp in natural logarithms, and its backward takes any `out` and `lse`, as sinks and a ring need.
"""

from typing import Any

import torch
from torch import Tensor

from moescope.trainer.operators.attention_mask import Mask


def forward(q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Mask) -> tuple[Tensor, Tensor]:
    from flash_attn.cute.interface import _flash_attn_fwd

    batch, heads, length, _ = q.shape
    inputs = [_flash4_layout(x, mask) for x in (q, k, v)]
    out, lse, *_ = _flash_attn_fwd(*inputs, softmax_scale=scale, return_lse=True, **_flash4_mask(q, k, mask))
    if mask.q_documents is not None:
        lse = lse.view(heads, batch, length).transpose(0, 1)
    return _our_layout(out, batch), lse


def backward(
    d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float, mask: Mask
) -> tuple[Tensor, Tensor, Tensor]:
    from flash_attn.cute.interface import _flash_attn_bwd

    if mask.q_documents is not None:
        lse = lse.transpose(0, 1).flatten(1)  # [heads, batch × length]
    inputs = [_flash4_layout(x, mask) for x in (q, k, v, out, d_out)]
    gradients = _flash_attn_bwd(*inputs, lse, softmax_scale=scale, **_flash4_mask(q, k, mask))
    d_q, d_k, d_v = (_our_layout(gradient, len(q)) for gradient in gradients)
    return d_q, d_k, d_v


def _flash4_layout(x: Tensor, mask: Mask) -> Tensor:
    """[batch, length, heads, features], or for packed documents [batch × length, heads, features]."""
    by_token = x.transpose(1, 2)
    return by_token if mask.q_documents is None else by_token.flatten(0, 1)


def _our_layout(x: Tensor, batch: int) -> Tensor:
    return x.view(batch, -1, *x.shape[-2:]).transpose(1, 2)


def _flash4_mask(q: Tensor, k: Tensor, mask: Mask) -> dict[str, Any]:
    length = q.shape[2]
    if (causal := mask.plain(length, k.shape[2])) is not None:
        return {"causal": causal}
    options: dict[str, Any] = {"causal": True}
    if mask.window is not None:
        options |= {"window_size_left": mask.window - 1, "window_size_right": 0}  # It does not count the query.
    if mask.q_documents is not None:
        bounds = document_bounds(mask.q_documents).to(q.device, non_blocking=True)
        # The row's length stands for the longest document's, so that the library picks the same kernel every time.
        options |= {"cu_seqlens_q": bounds, "cu_seqlens_k": bounds, "max_seqlen_q": length, "max_seqlen_k": length}
    return options


def document_bounds(documents: Tensor) -> Tensor:
    """int32 [documents + 1]: where each starts in the rows laid end to end, and then the total length."""
    starts = torch.ones(documents.numel() + 1, dtype=torch.bool, device=documents.device)
    starts[:-1].view(documents.shape)[:, 1:] = documents[:, 1:] != documents[:, :-1]
    return starts.nonzero().flatten().int()
