"""FP8 quantisation and block-scaled products in Triton.

The tensor cores sum one block of 128 at a time. Each partial sum is scaled and added in fp32, since Hopper's FP8
accumulator keeps only about 14 bits.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from moescope.trainer.operators import fp8, libraries
from moescope.trainer.operators.fp8 import Quantised
from moescope.trainer.operators.grids import autotune, cdiv

BLOCK = tl.constexpr(fp8.BLOCK)
LEAST_AMAX = tl.constexpr(fp8.LEAST_AMAX)
E4M3_MAX = tl.constexpr(fp8.E4M3_MAX)


@triton.jit
def fp8_quantise(
    x: tl.tensor,
    x_strides: tl.tuple,
    values: tl.tensor,
    value_strides: tl.tuple,
    scales: tl.tensor,
    scale_strides: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    SQUARE: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    tile, block, group = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64), tl.program_id(2).to(tl.int64)
    row, column = tile * ROWS + tl.arange(0, ROWS)[:, None], block * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (row < rows) & (column < columns)
    wide = tl.load(x + group * x_strides[0] + row * x_strides[1] + column * x_strides[2], inside, 0.0).to(tl.float32)
    amax = tl.max(tl.abs(wide), 1, keep_dims=True)
    if SQUARE:
        amax = tl.max(amax)
    scale = tl.maximum(amax, LEAST_AMAX) * (1 / E4M3_MAX)
    if POWER_OF_TWO:
        scale = ((scale.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
    narrow = (wide * tl.div_rn(1.0, scale)).to(tl.float8e4nv)
    tl.store(values + group * value_strides[0] + row * value_strides[1] + column * value_strides[2], narrow, inside)
    scales += group * scale_strides[0] + block * scale_strides[2]
    if SQUARE:
        tl.store(scales + tile * scale_strides[1], scale)
    else:
        tl.store(scales + row * scale_strides[1], scale, row < rows)


@triton.jit
def _partial_sum(a_rows: tl.tensor, b_rows: tl.tensor, block: tl.tensor, depth: tl.tensor) -> tl.tensor:
    """One block's share of a @ b.T, unscaled, given each row's start."""
    k = block * BLOCK + tl.arange(0, BLOCK)
    a = tl.load(a_rows[:, None] + k[None, :], k[None, :] < depth, 0.0)
    b = tl.load(b_rows[None, :] + k[:, None], k[:, None] < depth, 0.0)
    return tl.dot(a, b)


@triton.jit
def _tile(tile: tl.tensor, height: tl.tensor, width: tl.tensor, ACROSS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A tile's place, and its rows and columns. Those past the edge wrap round, so that only the store is masked."""
    down, across = tile // tl.cdiv(width, ACROSS), tile % tl.cdiv(width, ACROSS)
    row, column = down * BLOCK + tl.arange(0, BLOCK), across * ACROSS + tl.arange(0, ACROSS)
    return down, across, (row % height).to(tl.int64), (column % width).to(tl.int64)


@autotune(*(triton.Config({}, num_warps=8, num_stages=stages) for stages in (4, 3)))  # A tile is a block of scales.
@triton.jit
def fp8_gemm(
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    weight_scales: tl.tensor,
    y: tl.tensor,
    group_ends: tl.tensor,
    rows: tl.tensor,
    OUT: tl.constexpr,
    IN: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUPS_ROUNDED: tl.constexpr,
) -> None:
    down, across, row, column = _tile(tl.program_id(0), rows, OUT, BLOCK)
    blocks: tl.constexpr = (IN + BLOCK - 1) // BLOCK
    if group_ends is not None:
        index = tl.arange(0, GROUPS_ROUNDED)
        ends = tl.load(group_ends + index, index < GROUPS, rows)
        group = tl.sum((ends <= down * BLOCK).to(tl.int64))
        weight += group * (OUT * IN)
        weight_scales += group * (tl.cdiv(OUT, BLOCK) * blocks)
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for block in range(blocks):
        scale = tl.load(x_scales + block * rows + row) * tl.load(weight_scales + across * blocks + block)
        total += _partial_sum(x + row * IN, weight + column * IN, block, IN) * scale[:, None]
    row, column = (
        down.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None],
        across * BLOCK + tl.arange(0, BLOCK)[None, :],
    )
    tl.store(y + row * OUT + column, total, (row < rows) & (column < OUT))


def _without_spills(tiles: list[triton.Config], arguments: dict[str, Any], **_: Any) -> list[triton.Config]:
    """On Blackwell a thread holds a whole row of the tile and each column's scale, which at 128 columns would spill."""
    is_blackwell = libraries.generation(arguments["d_weight"].device) >= 10
    return [tile for tile in tiles if not is_blackwell or tile.kwargs["ACROSS"] == 64]


@autotune(
    triton.Config({"ACROSS": 128}, num_warps=8, num_stages=4),
    triton.Config({"ACROSS": 64}, num_warps=8, num_stages=4),
    restore_value=["d_weight"],
    prune_configs_by={"early_config_prune": _without_spills},
)
@triton.jit
def fp8_weight_grad(
    grad_t: tl.tensor,
    grad_scales: tl.tensor,
    x_t: tl.tensor,
    x_scales: tl.tensor,
    d_weight: tl.tensor,
    group_ends: tl.tensor,
    tokens: tl.tensor,
    OUT: tl.constexpr,
    IN: tl.constexpr,
    ACROSS: tl.constexpr,
) -> None:
    down, across, row, column = _tile(tl.program_id(0), OUT, IN, ACROSS)
    group, start, end = tl.program_id(1), 0, tokens
    if group_ends is not None:
        start, end = tl.load(group_ends + group - 1, group > 0, 0), tl.load(group_ends + group)
    total = tl.zeros((BLOCK, ACROSS), tl.float32)
    for block in range(start // BLOCK, tl.cdiv(end, BLOCK)):
        partial = _partial_sum(grad_t + row * tokens, x_t + column * tokens, block, tokens)
        partial *= tl.load(x_scales + block * IN + column)[None, :]
        total += partial * tl.load(grad_scales + block * OUT + row)[:, None]
    row, column = down * BLOCK + tl.arange(0, BLOCK)[:, None], across * ACROSS + tl.arange(0, ACROSS)[None, :]
    at, inside = d_weight + (group.to(tl.int64) * OUT + row) * IN + column, (row < OUT) & (column < IN)
    tl.store(at, tl.load(at, inside).to(tl.float32) + total, inside)


def quantise(x: Tensor, block_rows: int, power_of_two: bool, column_major: bool = False) -> Quantised:
    """The scales of 1×128 blocks are stored column by column, the order in which a product reads them."""
    stack, square = x if x.dim() == 3 else x[None], block_rows > 1
    groups, rows, columns = stack.shape
    shape = groups, cdiv(rows, block_rows), cdiv(columns, fp8.BLOCK)
    layout = (0, 2, 1) if column_major else (0, 1, 2)
    values = torch.empty_permuted(stack.shape, layout, dtype=torch.float8_e4m3fn, device=x.device)
    scales = torch.empty_permuted(shape, (0, 1, 2) if square else (0, 2, 1), dtype=torch.float32, device=x.device)
    tile = fp8.BLOCK if square else 64
    fp8_quantise[cdiv(rows, tile), shape[2], groups](
        stack,
        stack.stride(),
        values,
        values.stride(),
        scales,
        scales.stride(),
        rows,
        columns,
        square,
        power_of_two,
        tile,
        num_warps=8,
    )
    if x.dim() == 2:
        values, scales = values[0], scales[0]
    return Quantised(values, scales, block_rows)


def matmul(x: Quantised, weight: Quantised, group_ends: Tensor | None, dtype: torch.dtype) -> Tensor:
    rows, (out, depth) = len(x.values), weight.values.shape[-2:]
    y, groups = x.values.new_empty(rows, out, dtype=dtype), 1 if group_ends is None else len(group_ends)
    operands = x.values, x.scales.T.contiguous(), weight.values, weight.scales
    fp8_gemm[cdiv(rows, fp8.BLOCK) * cdiv(out, fp8.BLOCK),](
        *operands, y, group_ends, rows, out, depth, groups, triton.next_power_of_2(groups)
    )
    return y


def add_weight_grad(total: Tensor, grad_t: Quantised, x_t: Quantised, group_ends: Tensor | None) -> None:
    (out, width), groups = total.shape[-2:], 1 if group_ends is None else len(group_ends)
    operands = grad_t.values, grad_t.scales.T.contiguous(), x_t.values, x_t.scales.T.contiguous()
    fp8_weight_grad[lambda tile: (cdiv(out, fp8.BLOCK) * cdiv(width, tile["ACROSS"]), groups)](
        *operands, total.view(-1), group_ends, x_t.values.shape[1], out, width
    )
