"""Latent attention's heads in Triton. A program has one token, and takes its heads a few at a time."""

from functools import cache

import triton
import triton.language as tl
from torch import Tensor

from moescope.trainer.operators.grids import next_power_of_2

HEADS_AT_ONCE = 16


@triton.jit
def _copy_features(
    origins: tl.tensor, targets: tl.tensor, inside: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    column = tl.arange(0, COLUMNS)[None, :]
    tl.store(targets + column, tl.load(origins + column, inside & (column < WIDTH)), inside & (column < WIDTH))


@triton.jit
def _angles(
    cos: tl.tensor, signed_sin: tl.tensor, position: tl.tensor, pair: tl.tensor, PAIRS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    at = position * (2 * PAIRS) + PAIRS + pair  # The second half has the sine with its own sign.
    return tl.load(cos + at, pair < PAIRS, 0.0).to(tl.float32), tl.load(signed_sin + at, pair < PAIRS, 0.0).to(
        tl.float32
    )


@triton.jit
def _turned(
    first: tl.tensor, second: tl.tensor, inside: tl.tensor, cos: tl.tensor, sin: tl.tensor
) -> tuple[tl.tensor, ...]:
    """The pairs at these two pointers, turned by the angle."""
    x, y = tl.load(first, inside, 0.0).to(tl.float32), tl.load(second, inside, 0.0).to(tl.float32)
    return x * cos - y * sin, y * cos + x * sin


@triton.jit
def latent_rope_forward(
    q_in: tl.tensor,
    kv: tl.tensor,
    k_rope: tl.tensor,
    cos_table: tl.tensor,
    sin_table: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    length: tl.tensor,
    ROPE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    PLAIN: tl.constexpr,
    PAIRS: tl.constexpr,
    VALUE: tl.constexpr,
    STEP: tl.constexpr,
    PARTNER: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    PAIR_BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, pair = tl.program_id(0).to(tl.int64), tl.arange(0, PAIR_BLOCK)[None, :]
    cos, sin = _angles(cos_table, sin_table, token % length, pair, PAIRS)
    shared = k_rope + token * ROPE_STRIDE + STEP * pair
    k_first, k_second = _turned(shared, shared + PARTNER, pair < PAIRS, cos, sin)
    for first in range(0, HEADS, HEAD_BLOCK):
        head = first + tl.arange(0, HEAD_BLOCK)[:, None]
        row, inside = token * HEADS + head, head < HEADS
        start, kv_row, paired = row * (PLAIN + 2 * PAIRS), kv + row * (PLAIN + VALUE), inside & (pair < PAIRS)
        _copy_features(q_in + start, q + start, inside, PLAIN, COLUMNS)
        _copy_features(kv_row, k + start, inside, PLAIN, COLUMNS)
        _copy_features(kv_row + PLAIN, v + row * VALUE, inside, VALUE, COLUMNS)
        pairs, halves = q_in + start + PLAIN + STEP * pair, start + PLAIN + pair
        q_first, q_second = _turned(pairs, pairs + PARTNER, paired, cos, sin)
        tl.store(q + halves, q_first, paired)
        tl.store(q + halves + PAIRS, q_second, paired)
        tl.store(k + halves, k_first, paired)
        tl.store(k + halves + PAIRS, k_second, paired)


@triton.jit
def latent_rope_backward(
    d_q: tl.tensor,
    d_k: tl.tensor,
    d_v: tl.tensor,
    cos_table: tl.tensor,
    sin_table: tl.tensor,
    d_q_in: tl.tensor,
    d_kv: tl.tensor,
    d_k_rope: tl.tensor,
    length: tl.tensor,
    HEADS: tl.constexpr,
    PLAIN: tl.constexpr,
    PAIRS: tl.constexpr,
    VALUE: tl.constexpr,
    STEP: tl.constexpr,
    PARTNER: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    PAIR_BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, pair = tl.program_id(0).to(tl.int64), tl.arange(0, PAIR_BLOCK)[None, :]
    cos, sin = _angles(cos_table, sin_table, token % length, pair, PAIRS)
    k_x, k_y = tl.zeros((1, PAIR_BLOCK), tl.float32), tl.zeros((1, PAIR_BLOCK), tl.float32)
    for first in range(0, HEADS, HEAD_BLOCK):
        head = first + tl.arange(0, HEAD_BLOCK)[:, None]
        row, inside = token * HEADS + head, head < HEADS
        start, kv_row, paired = row * (PLAIN + 2 * PAIRS), d_kv + row * (PLAIN + VALUE), inside & (pair < PAIRS)
        _copy_features(d_q + start, d_q_in + start, inside, PLAIN, COLUMNS)
        _copy_features(d_k + start, kv_row, inside, PLAIN, COLUMNS)
        _copy_features(d_v + row * VALUE, kv_row + PLAIN, inside, VALUE, COLUMNS)
        pairs, halves = d_q_in + start + PLAIN + STEP * pair, start + PLAIN + pair
        d_x, d_y = _turned(d_q + halves, d_q + halves + PAIRS, paired, cos, -sin)
        tl.store(pairs, d_x, paired)
        tl.store(pairs + PARTNER, d_y, paired)
        d_x, d_y = _turned(d_k + halves, d_k + halves + PAIRS, paired, cos, -sin)
        k_x += tl.sum(d_x, 0, keep_dims=True)
        k_y += tl.sum(d_y, 0, keep_dims=True)
    shared = d_k_rope + token * (2 * PAIRS) + STEP * pair
    tl.store(shared, k_x, pair < PAIRS)
    tl.store(shared + PARTNER, k_y, pair < PAIRS)


def forward(
    q: Tensor, kv: Tensor, k_rope: Tensor, cos: Tensor, signed_sin: Tensor, interleaved: bool
) -> tuple[Tensor, ...]:
    (batch, length, heads, width), rotary = q.shape, cos.shape[-1]
    value = kv.shape[-1] - (width - rotary)
    k_rope = k_rope.reshape(batch * length, rotary)  # A view, where it is some columns of a projection's output.
    k_rope = k_rope if k_rope.stride(1) == 1 else k_rope.contiguous()
    outputs = q.new_empty(*q.shape), q.new_empty(*q.shape), q.new_empty(batch, length, heads, value)
    latent_rope_forward[batch * length,](
        q.contiguous(), kv.contiguous(), k_rope, cos.contiguous(), signed_sin.contiguous(), *outputs, length,
        k_rope.stride(0), *_sizes(heads, width, rotary, value, interleaved),
    )  # fmt: skip
    return outputs


def backward(
    d_q: Tensor, d_k: Tensor, d_v: Tensor, cos: Tensor, signed_sin: Tensor, interleaved: bool
) -> tuple[Tensor, ...]:
    (batch, length, heads, width), rotary, value = d_q.shape, cos.shape[-1], d_v.shape[-1]
    d_kv = d_q.new_empty(batch, length, heads, width - rotary + value)
    outputs = d_q.new_empty(*d_q.shape), d_kv, d_q.new_empty(batch, length, rotary)
    latent_rope_backward[batch * length,](
        d_q.contiguous(), d_k.contiguous(), d_v.contiguous(), cos.contiguous(), signed_sin.contiguous(), *outputs,
        length, *_sizes(heads, width, rotary, value, interleaved),
    )  # fmt: skip
    return outputs


@cache
def _sizes(heads: int, width: int, rotary: int, value: int, interleaved: bool) -> tuple[int, ...]:
    plain, pairs = width - rotary, rotary // 2
    blocks = min(next_power_of_2(heads), HEADS_AT_ONCE), next_power_of_2(pairs), next_power_of_2(max(plain, value))
    step, partner = (2, 1) if interleaved else (1, pairs)  # From one pair to the next, and within a pair.
    return heads, plain, pairs, value, step, partner, *blocks
