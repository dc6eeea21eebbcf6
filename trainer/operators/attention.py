"""Causal attention over [batch, heads, length, features]. Keys may have fewer heads, and values another width.

`attention` is the whole operator, and `choose` the one place where an implementation is chosen. `attend`, `merge` and
`attend_backward` are its pieces, for ring attention to run a block of keys at a time.
"""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from moescope.instrumentation import torch_private
from moescope.instrumentation.torch_private import apply_function
from moescope.trainer.operators.custom import custom_op
from moescope.trainer.operators.libraries import has_flash_attention, use_triton

# The key and value widths for which the GPU libraries have a backward: equal ones, and latent attention's.
LIBRARY_WIDTHS = ((64, 64), (96, 96), (128, 128), (192, 128), (256, 256))
# On Hopper and Blackwell cuDNN is the fastest of PyTorch's own, which not every release knows.
SDPA_ORDER = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Mask(NamedTuple):
    """Query i sees key j if 0 <= i + offset - j < window, in the same document, and in a block that it chose.

    Document ids never fall along a row. They may lie on the host, where reading them does not wait for the device.
    """

    offset: int = 0  # The first query's position less the first key's.
    window: int | None = None
    q_documents: Tensor | None = None  # [batch, queries]
    k_documents: Tensor | None = None  # [batch, keys]
    blocks: Tensor | None = None  # bool [batch, heads, queries, blocks of keys]
    block_size: int = 1

    def hides_all(self, queries: int, keys: int) -> bool:
        return queries + self.offset <= 0 or (self.window is not None and self.offset - keys + 1 >= self.window)

    def plain(self, queries: int, keys: int) -> bool | None:
        """True for a square causal mask and False for none at all, which every library has. Otherwise None."""
        slides = self.window is not None and self.window < queries + self.offset
        if slides or self.q_documents is not None or self.blocks is not None:
            return None
        if self.offset == 0 and queries == keys:
            return True
        return False if self.offset >= keys - 1 else None

    def is_self_attention(self, queries: int, keys: int) -> bool:
        """Whether queries and keys are the same positions, with at most a window and documents to hide some."""
        return self.offset == 0 and queries == keys and self.blocks is None

    def visible(self, queries: int, keys: int, device: torch.device) -> Tensor:
        """bool [batch or 1, heads or 1, queries, keys]."""
        seen = torch.ones(1, 1, queries, keys, dtype=torch.bool, device=device).tril_(self.offset)
        if self.window is not None:
            seen.triu_(self.offset - self.window + 1)
        if self.q_documents is not None and self.k_documents is not None:
            same_document = self.q_documents[:, None, :, None] == self.k_documents[:, None, None, :]
            seen = seen & same_document.to(device)
        if self.blocks is not None:
            seen = seen & self.blocks.repeat_interleave(self.block_size, dim=-1)[..., :keys]
        return seen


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
        with sdpa_kernel(SDPA_ORDER, set_priority=True):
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


def _forward_and_backward(q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> tuple[Callable[..., Any], Callable[..., Any]]:
    match choose(q, k, v, mask, needs_lse=True):
        case "flash-attn-4":
            from moescope.trainer.operators import attention_flash4

            return attention_flash4.forward, attention_flash4.backward
        case "triton":
            from moescope.trainer.operators import attention_kernel

            return attention_kernel.forward, attention_kernel.backward
    return cpu_forward, cpu_backward


def cpu_forward(q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Mask) -> tuple[Tensor, Tensor]:
    """PyTorch's fused attention for CPUs, which wants one width for keys and values."""
    causal, bias = _cpu_mask(q, k, mask)
    out, lse = torch_private.cpu_attention(*_one_width(q, k, v), 0.0, causal, attn_mask=bias, scale=scale)
    return out[..., : v.shape[-1]], lse if bias is None else lse + bias.amax(-1)


def cpu_backward(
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
    q: Tensor, k: Tensor, v: Tensor, scale: float, offset: int, window: int | None, q_documents: Tensor | None,
    k_documents: Tensor | None, blocks: Tensor | None, block_size: int,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    mask = Mask(offset, window, q_documents, k_documents, blocks, block_size)
    forward, _ = _forward_and_backward(q, k, v, mask)
    out, lse = forward(*map(_by_token, (q, k, v)), scale, mask)
    return _by_token(out), lse.contiguous()


@custom_op("attention_backward", lambda d_out, q, k, v, *_: tuple(_empty(x, x.shape[3]) for x in (q, k, v)))
def _backward(
    d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float, offset: int,
    window: int | None, q_documents: Tensor | None, k_documents: Tensor | None, blocks: Tensor | None, block_size: int,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    mask = Mask(offset, window, q_documents, k_documents, blocks, block_size)
    _, backward = _forward_and_backward(q, k, v, mask)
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
