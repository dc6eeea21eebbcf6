"""Causal attention over [batch, heads, length, features] that also returns each query's log-sum-exp.

Keys and values may have fewer heads than the queries, and values another width. `attention` is the whole operator.
`attend`, `merge` and `attend_backward` are its pieces, for ring attention to run a block of keys at a time.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moescope.instrumentation import torch_private
from moescope.instrumentation.torch_private import apply_function
from moescope.trainer.operators import attention_libraries as libraries
from moescope.trainer.operators.attention_mask import Mask
from moescope.trainer.operators.custom import custom_op
from moescope.trainer.operators.libraries import attention_library


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    window: int | None = None,
    sinks: Tensor | None = None,
    documents: Tensor | None = None,
    blocks: Tensor | None = None,
    block_size: int = 1,
) -> tuple[Tensor, Tensor]:
    """The output, and the fp32 log-sum-exp [batch, heads, length], which carries no gradient.

    `window` counts the query itself. `sinks` [heads] are logits that take probability and give no value.
    `documents` [batch, length] are best left on the host: FlashAttention-4 needs their number there.
    """
    out, lse = apply_function(_Attention, q, k, v, sinks, scale, window, documents, blocks, block_size)
    return out, lse.detach()


def attend(q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Mask) -> tuple[Tensor, Tensor]:
    """Attention to one block of keys, with no autograd. A query that sees none gets zeros and -inf."""
    return _forward(q, k, v, scale, *mask)


def attend_backward(
    d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float, mask: Mask
) -> tuple[Tensor, Tensor, Tensor]:
    """One block's share of the gradients of q, k and v, given the `out` and `lse` of all blocks and the sinks."""
    return _backward(d_out.to(q.dtype), q, k, v, out.to(q.dtype), lse, scale, *mask)


def merge(out: Tensor, lse: Tensor, other: Tensor, other_lse: Tensor) -> tuple[Tensor, Tensor]:
    """Attention to two blocks of keys from attention to each, in fp32."""
    total = torch.logaddexp(lse, other_lse)
    share = (other_lse - total).exp().nan_to_num(0.0).unsqueeze(-1)
    return torch.lerp(out.float(), other.float(), share), total


def add_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor]:
    total = torch.logaddexp(lse, sinks.float().unsqueeze(-1))
    return (out * (lse - total).exp().unsqueeze(-1)).to(out.dtype), total


def sinks_backward(d_out: Tensor, out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    share = (sinks.float().unsqueeze(-1) - lse).exp()
    return -(share * (d_out.float() * out).sum(-1)).sum((0, 2)).to(sinks.dtype)


def reference(q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Mask) -> tuple[Tensor, Tensor]:
    """PyTorch's fused attention for CPUs, which wants one width for keys and values."""
    causal, bias = _cpu_mask(q, k, mask)
    out, lse = torch_private.cpu_attention(*_one_width(q, k, v), 0.0, causal, attn_mask=bias, scale=scale)
    return out[..., : v.shape[-1]], lse if bias is None else lse + bias.amax(-1)


def reference_backward(
    d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float, mask: Mask
) -> tuple[Tensor, ...]:
    causal, bias = _cpu_mask(q, k, mask)
    grads = torch_private.cpu_attention_backward(
        *_one_width(d_out, q, k, v, out), lse.nan_to_num(math.nan, neginf=0.0), 0.0, causal, attn_mask=bias, scale=scale
    )
    return tuple(grad[..., : x.shape[-1]] for grad, x in zip(grads, (q, k, v), strict=True))


def _cpu_mask(q: Tensor, k: Tensor, mask: Mask) -> tuple[bool, Tensor | None]:
    if (causal := mask.plain(q.shape[2], k.shape[2])) is not None:
        return causal, None
    return False, torch.where(mask.visible(q.shape[2], k.shape[2], q.device), 0.0, -math.inf).to(q.dtype)


def _one_width(*tensors: Tensor) -> list[Tensor]:
    width = max(x.shape[-1] for x in tensors)
    return [x if x.shape[-1] == width else _by_token(F.pad(x, (0, width - x.shape[-1]))) for x in tensors]


def _by_token(x: Tensor) -> Tensor:
    """Stored as [batch, length, heads, features], like the projections on both sides. Compiled code relies on it."""
    _, heads, length, width = x.shape
    if x.stride() == (length * heads * width, width, heads * width, 1):
        return x
    return x.transpose(1, 2).contiguous().transpose(1, 2)


def _empty(like: Tensor, width: int) -> Tensor:
    return like.new_empty(like.shape[0], like.shape[2], like.shape[1], width).transpose(1, 2)


@custom_op("attention", lambda q, k, v, *_: (_empty(q, v.shape[3]), q.new_empty(q.shape[:3], dtype=torch.float32)))
def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    offset: int,
    window: int | None,
    q_documents: Tensor | None,
    k_documents: Tensor | None,
    blocks: Tensor | None,
    block_size: int,
) -> tuple[Tensor, Tensor]:
    mask = Mask(offset, window, q_documents, k_documents, blocks, block_size)
    q, k, v = map(_by_token, (q, k, v))
    causal = mask.plain(q.shape[2], k.shape[2])
    match attention_library(q.device, q.dtype):
        case "cpu":
            out, lse = reference(q, k, v, scale, mask)
        case "flash-attn-4" if libraries.flash4_takes(q, k, v, mask):
            out, lse = libraries.flash4(q, k, v, scale, mask)
        case "flash-attn" if causal is not None and libraries.takes(q, k, v):
            out, lse = libraries.flash3(q, k, v, scale, causal)
        case "cudnn" if causal is not None and libraries.cudnn_takes(q, k, v, causal):
            out, lse = libraries.cudnn(q, k, v, scale, causal)
        case _:
            from moescope.trainer.operators import attention_kernel

            out, lse = attention_kernel.forward(q, k, v, scale, mask)
    return _by_token(out), lse.contiguous()


@custom_op("attention_backward", lambda d_out, q, k, v, *_: tuple(_empty(x, x.shape[3]) for x in (q, k, v)))
def _backward(
    d_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    scale: float,
    offset: int,
    window: int | None,
    q_documents: Tensor | None,
    k_documents: Tensor | None,
    blocks: Tensor | None,
    block_size: int,
) -> tuple[Tensor, Tensor, Tensor]:
    mask = Mask(offset, window, q_documents, k_documents, blocks, block_size)
    q, k, v = map(_by_token, (q, k, v))
    tensors = (_by_token(d_out), q, k, v, _by_token(out), lse.contiguous())
    causal = mask.plain(q.shape[2], k.shape[2])
    match attention_library(q.device, q.dtype):
        case "cpu":
            d_q, d_k, d_v = reference_backward(*tensors, scale, mask)
        case "flash-attn-4" if libraries.flash4_takes(q, k, v, mask):
            d_q, d_k, d_v = libraries.flash4_backward(*tensors, scale, mask)
        case "flash-attn" if causal is not None and libraries.takes(q, k, v):
            d_q, d_k, d_v = libraries.flash3_backward(*tensors, scale, causal)
        case "cudnn" if causal is not None and libraries.cudnn_takes(q, k, v, causal):
            d_q, d_k, d_v = libraries.cudnn_backward(*tensors, scale, causal)
        case _:
            from moescope.trainer.operators import attention_kernel

            d_q, d_k, d_v = attention_kernel.backward(*tensors, scale, mask)
    return _by_token(d_q), _by_token(d_k), _by_token(d_v)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        scale: float,
        window: int | None,
        documents: Tensor | None,
        blocks: Tensor | None,
        block_size: int,
    ) -> tuple[Tensor, Tensor]:
        out, lse = attend(q, k, v, scale, Mask(0, window, documents, documents, blocks, block_size))
        if sinks is not None:
            out, lse = add_sinks(out, lse, sinks)
        if not torch.compiler.is_compiling():  # Or each backward would launch a kernel for the zero gradient of lse.
            ctx.set_materialize_grads(False)
        ctx.save_for_backward(q, k, v, out, lse, sinks, documents, blocks)
        ctx.scale, ctx.window, ctx.block_size = scale, window, block_size
        return out, lse

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, sinks, documents, blocks = ctx.saved_tensors
        mask = Mask(0, ctx.window, documents, documents, blocks, ctx.block_size)
        d_sinks = None if sinks is None else sinks_backward(d_out, out, lse, sinks)
        return *attend_backward(d_out, q, k, v, out, lse, ctx.scale, mask), d_sinks, None, None, None, None, None
