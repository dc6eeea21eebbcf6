"""RMSNorm in Triton. A program holds whole rows: several if they are narrow, like a head's."""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from moescope.trainer.operators.grids import cdiv, next_power_of_2

TILE = 4096
BACKWARD_PROGRAMS = 512  # Each sums its rows' share of the weight's gradient, so no atomics are needed.
SUM_ROWS, SUM_COLUMNS = 64, 32  # The tile in which those shares are then added up.


@triton.jit
def rms_norm_forward(
    x: tl.tensor,
    weight: tl.tensor,
    y: tl.tensor,
    inverse: tl.tensor,
    rows: tl.tensor,
    eps: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    at, inside = row * WIDTH + column, (row < rows) & (column < WIDTH)
    values = tl.load(x + row * STRIDE + column, inside, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + eps)
    tl.store(inverse + row, scale, row < rows)
    tl.store(y + at, values * scale * tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32), inside)


@triton.jit
def rms_norm_backward(
    grad: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    inverse: tl.tensor,
    d_x: tl.tensor,
    d_weights: tl.tensor,
    rows: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    program, column = tl.program_id(0), tl.arange(0, COLUMNS)[None, :]
    gain = tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32)
    d_gain = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(program * ROWS, rows, tl.num_programs(0) * ROWS):
        row = first + tl.arange(0, ROWS)[:, None].to(tl.int64)
        at, inside = row * WIDTH + column, (row < rows) & (column < WIDTH)
        scale = tl.load(inverse + row, row < rows, 0.0)
        normed = tl.load(x + row * STRIDE + column, inside, 0.0).to(tl.float32) * scale
        d_y = tl.load(grad + at, inside, 0.0).to(tl.float32)
        d_gain += d_y * normed
        d_normed = d_y * gain
        tl.store(d_x + at, (d_normed - normed * (tl.sum(d_normed * normed, 1, keep_dims=True) / WIDTH)) * scale, inside)
    tl.store(d_weights + program * WIDTH + column, tl.sum(d_gain, 0, keep_dims=True), column < WIDTH)


@triton.jit
def rms_norm_weight_grad(
    shares: tl.tensor, total: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, rows, ROWS):
        row = first + tl.arange(0, ROWS)[:, None]
        sums += tl.load(shares + row * WIDTH + column[None, :], (row < rows) & (column[None, :] < WIDTH), 0.0)
    tl.store(total + column, tl.load(total + column, column < WIDTH) + tl.sum(sums, 0), column < WIDTH)


def forward(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    *leading, width = shape = x.shape
    y, inverse = x.new_empty(*shape), x.new_empty(*leading, 1, dtype=torch.float32)
    rows, (block_rows, columns, warps), (x, stride) = inverse.numel(), _tile(width), _as_rows(x, width)
    rms_norm_forward[cdiv(rows, block_rows),](
        x, weight, y, inverse, rows, eps, stride, width, block_rows, columns, num_warps=warps
    )
    return y, inverse


def backward(grad: Tensor, x: Tensor, weight: Tensor, inverse: Tensor, d_weight: Tensor) -> Tensor:
    rows, width = inverse.numel(), x.shape[-1]
    block_rows, columns, warps = _tile(width)
    programs = min(cdiv(rows, block_rows), BACKWARD_PROGRAMS)
    d_x, shares, (x, stride) = x.new_empty(*x.shape), inverse.new_empty(programs, width), _as_rows(x, width)
    rms_norm_backward[programs,](
        grad.contiguous(), x, weight, inverse, d_x, shares, rows, stride, width, block_rows, columns, num_warps=warps
    )
    rms_norm_weight_grad[cdiv(width, SUM_COLUMNS),](shares, d_weight, programs, width, SUM_ROWS, SUM_COLUMNS)
    return d_x


def _as_rows(x: Tensor, width: int) -> tuple[Tensor, int]:
    """With the distance between its rows. Some columns of a wider tensor are read where they lie."""
    if x.is_contiguous() or x.stride(-1) != 1:
        return x.contiguous(), width
    x = x.reshape(-1, width)
    return x, x.stride(0)


@cache
def _tile(width: int) -> tuple[int, int, int]:
    """A program's rows, columns and warps."""
    columns = next_power_of_2(width)
    return max(1, TILE // columns), columns, 16 if columns > TILE else 8
