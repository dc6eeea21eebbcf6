"""The experts' weight gradients in Triton, added straight to their fp32 sums.

PyTorch's grouped GEMM would round them to bf16, and need another pass over the weights to add them.
"""

import triton
import triton.language as tl
from torch import Tensor

from moescope.trainer.operators.grids import autotune, cdiv


@autotune(
    triton.Config({"DOWN": 128, "ACROSS": 128, "DEPTH": 64}, num_warps=8, num_stages=3),
    triton.Config({"DOWN": 128, "ACROSS": 128, "DEPTH": 128}, num_warps=8, num_stages=3),
    triton.Config({"DOWN": 64, "ACROSS": 128, "DEPTH": 64}, num_warps=4, num_stages=4),
    restore_value=["total"],  # Or each trial would add to the gradient.
)
@triton.jit
def grouped_gemm_weight_grad(
    total: tl.tensor,
    grad: tl.tensor,
    x: tl.tensor,
    group_ends: tl.tensor,
    OUT: tl.constexpr,
    IN: tl.constexpr,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    group = tl.program_id(2)
    start, end = tl.load(group_ends + group - 1, group > 0, 0), tl.load(group_ends + group)
    if start < end:
        feature = tl.program_id(1) * DOWN + tl.arange(0, DOWN)[:, None]
        column = tl.program_id(0) * ACROSS + tl.arange(0, ACROSS)[None, :]
        product = tl.zeros((DOWN, ACROSS), tl.float32)
        for first in range(start, end, DEPTH):
            row = first + tl.arange(0, DEPTH).to(tl.int64)
            grad_t = tl.load(grad + row[None, :] * OUT + feature, (row[None, :] < end) & (feature < OUT), 0.0)
            inputs = tl.load(x + row[:, None] * IN + column, (row[:, None] < end) & (column < IN), 0.0)
            product = tl.dot(grad_t, inputs, product)
        at, inside = total + group.to(tl.int64) * (OUT * IN) + feature * IN + column, (feature < OUT) & (column < IN)
        tl.store(at, tl.load(at, inside).to(tl.float32) + product, inside)


def add_weight_grad(total: Tensor, grad: Tensor, x: Tensor, group_ends: Tensor) -> None:
    assert total.is_contiguous()
    groups, out, width = total.shape
    grouped_gemm_weight_grad[lambda tile: (cdiv(width, tile["ACROSS"]), cdiv(out, tile["DOWN"]), groups)](
        total, grad.contiguous(), x.contiguous(), group_ends, out, width
    )
