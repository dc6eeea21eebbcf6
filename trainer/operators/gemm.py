"""The products of a projection, in the operands' own precision, with no autograd.

A weight is [out, in], or [groups, out, in] beside int32 `group_ends`, of which the last is the number of rows: the rows
before group_ends[0] meet the first group's weight, and so on.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from moescope.trainer.operators.libraries import use_triton


def matmul(x: Tensor, weight: Tensor, group_ends: Tensor | None = None) -> Tensor:
    """x @ weight.mT. Given the output's gradient and weight.mT, this is the input's gradient."""
    if group_ends is None:
        return F.linear(x, weight)
    (rows, width), out_features = x.shape, weight.shape[1]
    # PyTorch's grouped GEMM needs rows of a multiple of 16 bytes. On a CPU it is the same loop as the one below.
    if use_triton(x) and x.dtype == torch.bfloat16 and rows and width % 8 == out_features % 8 == 0:
        return F.grouped_mm(x.contiguous(), weight.mT, offs=group_ends)
    cuts, y = group_ends.tolist()[:-1], x.new_empty(rows, out_features)
    for group, matrix, out in zip(x.tensor_split(cuts), weight.mT, y.tensor_split(cuts), strict=True):
        torch.mm(group, matrix, out=out)
    return y


def add_product(total: Tensor, a: Tensor, b: Tensor, scale: float = 1.0) -> None:
    """total += scale × a @ b. A GPU adds its fp32 accumulators straight to an fp32 `total`."""
    if total.dtype == a.dtype:
        total.addmm_(a, b, alpha=scale)
    elif a.is_cuda:
        torch.addmm(total, a, b, total.dtype, alpha=scale, out=total)
    else:
        total.add_(a @ b, alpha=scale)


def add_weight_grad(total: Tensor, grad: Tensor, x: Tensor, group_ends: Tensor | None = None) -> None:
    """total += grad.T @ x, for each group. `total` may be wider in dtype than the operands."""
    if group_ends is None:
        add_product(total, grad.T, x)
    elif use_triton(x) and x.dtype != torch.float32:
        from moescope.trainer.operators import gemm_kernel

        gemm_kernel.add_weight_grad(total, grad, x, group_ends)
    else:
        cuts = group_ends.tolist()[:-1]
        for matrix, grad_rows, rows in zip(total, grad.tensor_split(cuts), x.tensor_split(cuts), strict=True):
            if len(rows):
                add_weight_grad(matrix, grad_rows, rows)
