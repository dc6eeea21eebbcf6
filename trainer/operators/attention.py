"""Causal attention over [batch, heads, length, features]. Keys may have fewer heads, and values another width.

`attention` is the whole operator, and `choose` the one place where an implementation is chosen. `attend`, `merge` and
`attend_backward` are its pieces, for ring attention to run a block of keys at a time.
"""

from types import ModuleType
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from moescope.instrumentation.torch_private import apply_function
from moescope.trainer.operators import attention_cpu
from moescope.trainer.operators.attention_mask import Mask
from moescope.trainer.operators.custom import custom_op
from moescope.trainer.operators.libraries import has_flash_attention, use_triton

# The key and value widths for which the GPU libraries have a backward: equal ones, and latent attention's.
LIBRARY_WIDTHS = ((64, 64), (96, 96), (128, 128), (192, 128), (256, 256))
# On Hopper and Blackwell cuDNN is the fastest of PyTorch's own, which not every release knows.
SDPA_ORDER = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def choose(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask, needs_lse: bool
) -> Literal["flash-attn-4", "sdpa", "triton", "cpu"]:
    """By the device and what is installed. Sinks and a ring need the log-sum-exp, which PyTorch's call lacks."""
    lengths, widths = (q.shape[2], k.shape[2]), (q.shape[3], v.shape[3])
    is_plain = mask.plain(*lengths) is not None
    if not use_triton(q):
        return "sdpa" if is_plain and not needs_lse and widths[0] == widths[1] else "cpu"
    if q.is_cuda and q.dtype != torch.float32 and widths in LIBRARY_WIDTHS:
        if has_flash_attention(q.device) and (is_plain or mask.is_self_attention(*lengths)):
            return "flash-attn-4"
        if is_plain and not needs_lse:
            return "sdpa"
    return "triton"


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
) -> Tensor:
    """`window` counts the query itself. `sinks` [heads] are logits that take probability and give no value.

    `documents` [batch, length] are best left on the host: FlashAttention-4 needs their number there.
    """
    mask = Mask(0, window, documents, documents, blocks, block_size)
    if choose(q, k, v, mask, needs_lse=sinks is not None) == "sdpa":
        with sdpa_kernel(SDPA_ORDER, set_priority=True):  # Autograd has this one's backward.
            return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
    return apply_function(_Attention, q, k, v, sinks, scale, window, documents, blocks, block_size)


def attend(q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Mask) -> tuple[Tensor, Tensor]:
    """Output and fp32 log-sum-exp for one block of keys, with no autograd. A query that sees none gets 0 and -inf."""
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


def _implementation(q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> ModuleType:
    """The module whose `forward` and `backward` run. The backward has the same inputs, and so gets the same one."""
    match choose(q, k, v, mask, needs_lse=True):
        case "flash-attn-4":
            from moescope.trainer.operators import attention_flash4

            return attention_flash4
        case "triton":
            from moescope.trainer.operators import attention_kernel

            return attention_kernel
    return attention_cpu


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
    q: Tensor, k: Tensor, v: Tensor, scale: float, offset: int, window: int | None, q_documents: Tensor | None,
    k_documents: Tensor | None, blocks: Tensor | None, block_size: int,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    mask = Mask(offset, window, q_documents, k_documents, blocks, block_size)
    out, lse = _implementation(q, k, v, mask).forward(*map(_by_token, (q, k, v)), scale, mask)
    return _by_token(out), lse.contiguous()


@custom_op("attention_backward", lambda d_out, q, k, v, *_: tuple(_empty(x, x.shape[3]) for x in (q, k, v)))
def _backward(
    d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float, offset: int,
    window: int | None, q_documents: Tensor | None, k_documents: Tensor | None, blocks: Tensor | None, block_size: int,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    mask = Mask(offset, window, q_documents, k_documents, blocks, block_size)
    backward = _implementation(q, k, v, mask).backward
    d_q, d_k, d_v = backward(*map(_by_token, (d_out, q, k, v, out)), lse.contiguous(), scale, mask)
    return _by_token(d_q), _by_token(d_k), _by_token(d_v)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, scale: float, window: int | None,
        documents: Tensor | None, blocks: Tensor | None, block_size: int,
    ) -> Tensor:  # fmt: skip
        out, lse = attend(q, k, v, scale, Mask(0, window, documents, documents, blocks, block_size))
        if sinks is not None:
            out, lse = add_sinks(out, lse, sinks)
        ctx.save_for_backward(q, k, v, out, lse, sinks, documents, blocks)
        ctx.scale, ctx.window, ctx.block_size = scale, window, block_size
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, sinks, documents, blocks = ctx.saved_tensors
        mask = Mask(0, ctx.window, documents, documents, blocks, ctx.block_size)
        d_sinks = None if sinks is None else sinks_backward(d_out, out, lse, sinks)
        return *attend_backward(d_out, q, k, v, out, lse, ctx.scale, mask), d_sinks, None, None, None, None, None
