"""Calls into FlashAttention-4, FlashAttention-3 and PyTorch's cuDNN attention.

All take a square causal mask or none, and FlashAttention-4 also windows and packed documents. Sinks need nothing of a
library: they are merged in afterwards, through the log-sum-exp.

All give the log-sum-exp in natural logarithms, and their backward takes any `out` and `lse`, as a ring needs.
"""

from typing import Any

import torch
from torch import Tensor

from moescope.instrumentation import torch_private
from moescope.trainer.operators.attention_mask import Mask

# The key and value widths for which the libraries have a backward: equal ones, and latent attention's.
WIDTHS = ((64, 64), (96, 96), (128, 128), (192, 128), (256, 256))


def takes(q: Tensor, k: Tensor, v: Tensor) -> bool:
    return (q.shape[3], v.shape[3]) in WIDTHS and q.shape[2] % 64 == k.shape[2] % 64 == 0


def flash4_takes(q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> bool:
    lengths = q.shape[2], k.shape[2]
    return (q.shape[3], v.shape[3]) in WIDTHS and (mask.is_self_attention(*lengths) or mask.plain(*lengths) is not None)


def flash4(q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Mask) -> tuple[Tensor, Tensor]:
    from flash_attn.cute.interface import _flash_attn_fwd

    batch, heads, length, _ = q.shape
    inputs = [_flash4_layout(x, mask) for x in (q, k, v)]
    out, lse, *_ = _flash_attn_fwd(*inputs, softmax_scale=scale, return_lse=True, **_flash4_mask(q, k, mask))
    if mask.q_documents is not None:
        lse = lse.view(heads, batch, length).transpose(0, 1)
    return _our_layout(out, batch), lse


def flash4_backward(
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


def flash3(q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool) -> tuple[Tensor, Tensor]:
    from flash_attn_interface import _flash_attn_forward

    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out, lse, *_ = _flash_attn_forward(q, k, v, softmax_scale=scale, causal=causal)
    return out.transpose(1, 2), lse


def flash3_backward(
    d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float, causal: bool
) -> tuple[Tensor, Tensor, Tensor]:
    from flash_attn_interface import _flash_attn_backward

    d_out, q, k, v, out = (x.transpose(1, 2) for x in (d_out, q, k, v, out))
    d_q, d_k, d_v = map(torch.empty_like, (q, k, v))
    _flash_attn_backward(d_out, q, k, v, out, lse, dq=d_q, dk=d_k, dv=d_v, softmax_scale=scale, is_causal=causal)
    return d_q.transpose(1, 2), d_k.transpose(1, 2), d_v.transpose(1, 2)


def cudnn_takes(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> bool:
    question = torch.backends.cuda.SDPAParams(q, k, v, None, 0.0, causal, q.shape[1] != k.shape[1])
    return takes(q, k, v) and torch.backends.cuda.can_use_cudnn_attention(question)


def cudnn(q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool) -> tuple[Tensor, Tensor]:
    out, lse, *_ = torch_private.cudnn_attention(q, k, v, None, True, 0.0, causal, scale=scale)
    return out, lse.reshape(q.shape[:3])


def cudnn_backward(
    d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float, causal: bool
) -> tuple[Tensor, Tensor, Tensor]:
    seed = q.new_empty((), dtype=torch.int64)  # Read only for dropout.
    lengths = None, None, q.shape[2], k.shape[2]
    return torch_private.cudnn_attention_backward(
        d_out, q, k, v, out, lse.unsqueeze(-1), seed, seed, None, *lengths, 0.0, causal, scale=scale
    )
