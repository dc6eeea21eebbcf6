"""Attention to each block of keys that comes round the ring, merged into one softmax, and its backward.

Forward and backward are custom operators, which the compiler calls without tracing their communication.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from moescope.instrumentation.torch_private import group_by_name
from moescope.trainer.data.loader import zigzag
from moescope.trainer.operators.attention import add_sinks, attend, attend_backward, merge, sinks_backward
from moescope.trainer.operators.attention_mask import Mask
from moescope.trainer.parallel.latent import UpProjection
from moescope.trainer.parallel.ring import Ring, hops, pass_on, unpacked


def ring_attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, sinks: Tensor | None, documents: Tensor | None,
    ring: Ring,
) -> Tensor:  # fmt: skip
    """Causal attention over [batch, heads, this rank's positions, features]. `documents` covers the whole length."""
    return _forward(q, k, v, None, sinks, documents, scale, window, False, ring.group_name)[0]


def latent_ring_attention(
    q: Tensor, latent: Tensor, k_rope: Tensor, up_weight: Tensor, in_fp8: bool, scale: float, documents: Tensor | None,
    ring: Ring,
) -> Tensor:  # fmt: skip
    """[batch, positions, heads, features] to [batch, positions, heads × value features], as `Core` does.

    `latent` and the rotated `k_rope` are [batch, positions, features]. `up_weight` projects the latent to each head's
    key features without position, followed by its value features.
    """
    payload = latent.unsqueeze(1), k_rope.unsqueeze(1)
    out, _ = _forward(q.transpose(1, 2), *payload, up_weight, None, documents, scale, None, in_fp8, ring.group_name)
    return out.transpose(1, 2).flatten(2)


def _pairs(
    group: ProcessGroup, source: int, length: int, window: int | None, documents: Tensor | None
) -> Iterator[tuple[slice, slice, Mask]]:
    """Which of this rank's queries see which of the source's keys, and how."""
    rank, cp, half = group.rank(), group.size(), length // 2
    query_blocks, key_blocks = zigzag(rank, cp, length * cp), zigzag(source, cp, length * cp)
    early, late, both = slice(half), slice(half, None), slice(None)
    if window is not None:
        pairs = [
            (queries, keys, query_block.start - key_block.start)
            for queries, query_block in zip((early, late), query_blocks, strict=True)
            for keys, key_block in zip((early, late), key_blocks, strict=True)
            if not Mask(query_block.start - key_block.start, window).hides_all(half, half)
        ]
    elif source == rank:  # Without a window only the order of positions matters, and one call per hop does.
        pairs = [(both, both, 0)]
    elif source < rank:
        pairs = [(both, early, half)]
    else:
        pairs = [(late, both, length)]
    for queries, keys, offset in pairs:
        if documents is None:
            yield queries, keys, Mask(offset, window)
        else:
            q_documents, k_documents = _select(documents, query_blocks), _select(documents, key_blocks)
            yield queries, keys, Mask(offset, window, q_documents[:, queries], k_documents[:, keys])


def _select(documents: Tensor, blocks: tuple[range, ...]) -> Tensor:
    return torch.cat([documents[:, block.start : block.stop] for block in blocks], dim=1)


@torch.library.custom_op("moescope::ring_attention", mutates_args=())
def _forward(
    q: Tensor, first: Tensor, second: Tensor, up_weight: Tensor | None, sinks: Tensor | None, documents: Tensor | None,
    scale: float, window: int | None, in_fp8: bool, group_name: str,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`first` and `second` are the payload: keys and values, or with `up_weight` the latent and `k_rope`."""
    group = group_by_name(group_name)
    projection = None if up_weight is None else UpProjection(up_weight, in_fp8, q, second)
    out = q.new_zeros(*q.shape[:3], _value_width(q, second, up_weight), dtype=torch.float32)
    lse = out.new_full(q.shape[:3], -torch.inf)
    for source, payload in hops(first, second, group):
        for queries, keys, mask in _pairs(group, source, q.shape[2], window, documents):
            seen = [tensor[:, :, keys] for tensor in payload]
            k, v = seen if projection is None else projection.keys_and_values(*seen)
            block = attend(q[:, :, queries], k, v, scale, mask)
            out[:, :, queries], lse[:, :, queries] = merge(out[:, :, queries], lse[:, :, queries], *block)
    if sinks is not None:  # Once for the whole ring, not once per hop.
        out, lse = add_sinks(out, lse, sinks)
    return out.to(q.dtype).contiguous(), lse.contiguous()


@torch.library.custom_op("moescope::ring_attention_backward", mutates_args=())
def _backward(
    d_out: Tensor, q: Tensor, first: Tensor, second: Tensor, up_weight: Tensor | None, out: Tensor, lse: Tensor,
    documents: Tensor | None, scale: float, window: int | None, in_fp8: bool, group_name: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """The gradients of q, of the payload and of `up_weight`. The last is from this rank's queries, as any weight's."""
    group = group_by_name(group_name)
    projection = None if up_weight is None else UpProjection(up_weight, in_fp8, q, second)
    d_q, receive = q.new_zeros(q.shape, dtype=torch.float32), None
    d_weight = d_q.new_zeros(0 if up_weight is None else up_weight.shape)
    for source, payload in hops(first, second, group):
        message = d_q.new_zeros(first.numel() + second.numel())
        for queries, keys, mask in _pairs(group, source, q.shape[2], window, documents):
            seen = [tensor[:, :, keys] for tensor in payload]
            k, v = seen if projection is None else projection.keys_and_values(*seen)
            block_d_out, block_q, block_out, block_lse = (tensor[:, :, queries] for tensor in (d_out, q, out, lse))
            block_d_q, d_k, d_v = attend_backward(block_d_out, block_q, k, v, block_out, block_lse, scale, mask)
            d_q[:, :, queries] += block_d_q
            d_seen = (d_k, d_v) if projection is None else projection.backward(seen[0], d_k, d_v, d_weight)
            for total, gradient in zip(unpacked(message, first, second), d_seen, strict=True):
                total[:, :, keys] += gradient
        # The gradients follow their payload one hop behind, and the last hop brings them home.
        receive = pass_on(message if receive is None else message.add_(receive()), group)
    assert receive is not None
    # Copied, since an operator's outputs may not share memory.
    d_first, d_second = (gradient.to(q.dtype, copy=True) for gradient in unpacked(receive(), first, second))
    return d_q.to(q.dtype), d_first, d_second, d_weight.to(q.dtype)


def _value_width(q: Tensor, second: Tensor, up_weight: Tensor | None) -> int:
    if up_weight is None:
        return second.shape[3]
    plain_width = q.shape[3] - second.shape[3]
    return up_weight.shape[0] // q.shape[1] - plain_width


@_forward.register_fake
def _forward_shapes(q: Tensor, first: Tensor, second: Tensor, up_weight: Tensor | None, *_: Any) -> tuple[Tensor, ...]:
    return q.new_empty(*q.shape[:3], _value_width(q, second, up_weight)), q.new_empty(q.shape[:3], dtype=torch.float32)


@_backward.register_fake
def _backward_shapes(
    d_out: Tensor, q: Tensor, first: Tensor, second: Tensor, up_weight: Tensor | None, *_: Any
) -> tuple[Tensor, ...]:
    shapes = q.shape, first.shape, second.shape, (0,) if up_weight is None else up_weight.shape
    return tuple(q.new_empty(shape) for shape in shapes)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:6], *output)
    ctx.settings = inputs[6:]


def _gradients(ctx: Any, d_out: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    q, first, second, up_weight, sinks, documents, out, lse = ctx.saved_tensors
    d_q, d_first, d_second, d_weight = _backward(d_out, q, first, second, up_weight, out, lse, documents, *ctx.settings)
    d_sinks = None if sinks is None else sinks_backward(d_out, out, lse, sinks)
    return d_q, d_first, d_second, None if up_weight is None else d_weight, d_sinks, None, None, None, None, None


_forward.register_autograd(_gradients, setup_context=_save)
