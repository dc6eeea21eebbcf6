"""Token scatter and gather in Triton. Indices are int64, and so are the offsets made from them.

A STRIDE is the distance between rows, which exceeds the width where they are part of a message.
"""

from functools import cache

import triton
import triton.language as tl
from torch import Tensor

from moescope.trainer.operators.grids import cdiv, next_power_of_2

TILE = 2048


@triton.jit
def _copy_rows(
    origins: tl.tensor,
    targets: tl.tensor,
    filled: tl.tensor,
    inside: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """From and to a column of pointers. A row that is not `filled` gets zeros."""
    for first in range(0, WIDTH, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        tl.store(targets + column, tl.load(origins + column, filled & (column < WIDTH), 0), inside & (column < WIDTH))


@triton.jit
def scatter_tokens(
    tokens: tl.tensor,
    weights: tl.tensor,
    sources: tl.tensor,
    rows: tl.tensor,
    row_weights: tl.tensor,
    num_rows: tl.tensor,
    STRIDE: tl.constexpr,
    WEIGHTS_STRIDE: tl.constexpr,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    source = tl.load(sources + row, row < num_rows, -1)
    _copy_rows(tokens + source // K * STRIDE, rows + row * WIDTH, source >= 0, row < num_rows, WIDTH, COLUMNS)
    if weights is not None:
        weight = tl.load(weights + source // K * WEIGHTS_STRIDE + source % K, source >= 0, 0.0)
        tl.store(row_weights + row, weight, row < num_rows)


@triton.jit
def gather_tokens(
    rows: tl.tensor,
    slots: tl.tensor,
    row_weights: tl.tensor,
    tokens: tl.tensor,
    slot_values: tl.tensor,
    num_tokens: tl.tensor,
    STRIDE: tl.constexpr,
    VALUES_STRIDE: tl.constexpr,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """With `slot_values` this is the scatter's backward, which also copies `row_weights` to their slots."""
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for j in range(K):
        row = tl.load(slots + token * K + j, token < num_tokens, -1)
        total += tl.load(rows + row * WIDTH + column, (row >= 0) & (column < WIDTH), 0.0).to(tl.float32)
        if slot_values is not None:
            weight = tl.load(row_weights + row, row >= 0, 0.0)
            if tl.program_id(1) == 0:
                tl.store(slot_values + token * VALUES_STRIDE + j, weight, token < num_tokens)
    tl.store(tokens + token * STRIDE + column, total, (token < num_tokens) & (column < WIDTH))


def scatter(tokens: Tensor, sources: Tensor, k: int) -> Tensor:
    return _scatter(tokens, None, sources, None, 0, k)


def scatter_weighted(tokens: Tensor, weights: Tensor, sources: Tensor) -> tuple[Tensor, Tensor]:
    weights, row_weights = _with_dense_rows(weights), weights.new_empty(*sources.shape)
    return _scatter(tokens, weights, sources, row_weights, weights.stride(0), weights.shape[1]), row_weights


def scatter_backward(d_rows: Tensor, d_row_weights: Tensor, slots: Tensor, d_tokens: Tensor, d_weights: Tensor) -> None:
    _gather(d_rows, slots, d_row_weights, d_tokens, d_weights, d_weights.stride(0))


def gather(rows: Tensor, slots: Tensor) -> Tensor:
    tokens = rows.new_empty(slots.shape[0], rows.shape[1])
    _gather(rows, slots, None, tokens, None, 0)
    return tokens


@cache
def tile(width: int) -> tuple[int, int]:
    """The rows and columns that a program moves at once."""
    columns = min(next_power_of_2(width), 1024)
    return min(TILE // columns, 128), columns


def _scatter(
    tokens: Tensor, weights: Tensor | None, sources: Tensor, row_weights: Tensor | None, weights_stride: int, k: int
) -> Tensor:
    num_rows, width, tokens = sources.shape[0], tokens.shape[1], _with_dense_rows(tokens)
    rows, block = tokens.new_empty(num_rows, width), tile(width)
    scatter_tokens[cdiv(num_rows, block[0]),](
        tokens, weights, sources, rows, row_weights, num_rows, tokens.stride(0), weights_stride, k, width, *block
    )
    return rows


def _gather(
    rows: Tensor, slots: Tensor, row_weights: Tensor | None, tokens: Tensor, slot_values: Tensor | None, stride: int
) -> None:
    (num_tokens, k), width = slots.shape, rows.shape[1]
    row_weights, block = None if row_weights is None else row_weights.contiguous(), tile(width)
    gather_tokens[cdiv(num_tokens, block[0]), cdiv(width, block[1])](
        rows.contiguous(),
        slots,
        row_weights,
        tokens,
        slot_values,
        num_tokens,
        tokens.stride(0),
        stride,
        k,
        width,
        *block,
    )


def _with_dense_rows(matrix: Tensor) -> Tensor:
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()
