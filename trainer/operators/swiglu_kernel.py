"""SwiGLU in Triton. The backward recomputes the activation from the gate."""

import triton
import triton.language as tl
from torch import Tensor

from moescope.trainer.operators.grids import cdiv

ROWS, COLUMNS = 16, 128


@triton.jit
def swiglu(
    gate_up: tl.tensor,
    grad: tl.tensor,
    result: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The activation, or with `grad` the gradient of gate_up."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    narrow, wide, inside = row * WIDTH + column, row * (2 * WIDTH) + column, (row < rows) & (column < WIDTH)
    gate = tl.load(gate_up + wide, inside, 0.0).to(tl.float32)
    up = tl.load(gate_up + wide + WIDTH, inside, 0.0).to(tl.float32)
    if LIMIT is not None:
        gate_clamped, up_clamped = gate > LIMIT, tl.abs(up) > LIMIT
        # Unlike minimum and maximum, these let a NaN through.
        gate = tl.where(gate_clamped, LIMIT, gate)
        up = tl.where(up_clamped, tl.where(up > 0, LIMIT, -LIMIT), up) + 1
    opening = tl.sigmoid(ALPHA * gate)
    if grad is None:
        tl.store(result + narrow, gate * opening * up, inside)
    else:
        d_y = tl.load(grad + narrow, inside, 0.0).to(tl.float32)
        d_gate = d_y * up * opening * (1 + ALPHA * gate * (1 - opening))
        d_up = d_y * gate * opening
        if LIMIT is not None:
            d_gate, d_up = tl.where(gate_clamped, 0.0, d_gate), tl.where(up_clamped, 0.0, d_up)
        tl.store(result + wide, d_gate, inside)
        tl.store(result + wide + WIDTH, d_up, inside)


def forward(gate_up: Tensor, limit: float | None, alpha: float) -> Tensor:
    *leading, both = gate_up.shape
    return _launch(gate_up, None, gate_up.new_empty(*leading, both // 2), limit, alpha)


def backward(grad: Tensor, gate_up: Tensor, limit: float | None, alpha: float) -> Tensor:
    return _launch(gate_up, grad.contiguous(), gate_up.new_empty(*gate_up.shape), limit, alpha)


def _launch(gate_up: Tensor, grad: Tensor | None, result: Tensor, limit: float | None, alpha: float) -> Tensor:
    width = gate_up.shape[-1] // 2
    rows = gate_up.numel() // (2 * width)
    grid = cdiv(rows, ROWS), cdiv(width, COLUMNS)
    swiglu[grid](gate_up.contiguous(), grad, result, rows, width, limit, alpha, ROWS, COLUMNS)
    return result
