"""FP8 products with block scales: E4M3 values, 1×128 blocks for activations and 128×128 for weights.

Tensor cores want both operands dense along the axis that is summed, and scales can only change between its blocks.
So each product is a @ b.mT, and an operand that is needed transposed is quantised again that way.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moescope.trainer.operators.libraries import fp8_library, power_of_two_scales, use_triton

BLOCK = 128
E4M3_MAX = 448.0
# A block of zeros needs some scale. Gradients of a mean over millions of tokens stay far above this one.
LEAST_AMAX = 1e-30


class Quantised(NamedTuple):
    values: Tensor  # [..., rows, columns], contiguous unless column-major was asked for.
    scales: Tensor  # fp32 [..., rows / block_rows, columns / 128], rounded up. A value times its scale is the number.
    block_rows: int


def quantise(x: Tensor, block_rows: int = 1, power_of_two: bool = False, column_major: bool = False) -> Quantised:
    """Scale each block of block_rows × 128 to fill E4M3's range. `x` may have any strides."""
    power_of_two = power_of_two or power_of_two_scales(x.device)
    if use_triton(x):
        from moescope.trainer.operators import fp8_kernel

        return fp8_kernel.quantise(x, block_rows, power_of_two, column_major)
    values, scales, _ = reference_quantise(x, block_rows, power_of_two)
    return Quantised(values.mT.contiguous().mT if column_major else values, scales, block_rows)


def matmul(x: Tensor, weight: Quantised, group_ends: Tensor | None = None) -> Tensor:
    """Like gemm.matmul. On a GPU each group must be a multiple of 128 rows, so that no tile spans two."""
    from moescope.trainer.operators import fp8_deep_gemm

    rows = quantise(x)
    match fp8_library(x.device):
        case "reference":
            return reference_matmul(rows, weight, group_ends).to(x.dtype)
        case "deep-gemm" if fp8_deep_gemm.takes_matmul(x, weight):
            return fp8_deep_gemm.matmul(rows, weight, group_ends)
        case _:
            from moescope.trainer.operators import fp8_kernel

            return fp8_kernel.matmul(rows, weight, group_ends, x.dtype)


def add_weight_grad(total: Tensor, grad: Tensor, x: Tensor, group_ends: Tensor | None = None) -> None:
    """Like gemm.add_weight_grad. The sum is over tokens, so here a block is 128 tokens of one feature."""
    from moescope.trainer.operators import fp8_deep_gemm

    match fp8_library(x.device):
        case "reference":
            reference_add_weight_grad(total, quantise(grad.T), quantise(x.T), group_ends)
        case "deep-gemm" if fp8_deep_gemm.takes_weight_grad(total, len(x)):
            grouped = group_ends is not None
            grad_t, x_t = quantise(grad.T, column_major=grouped), quantise(x.T, column_major=grouped)
            fp8_deep_gemm.add_weight_grad(total, grad_t, x_t, group_ends)
        case _:
            from moescope.trainer.operators import fp8_kernel

            fp8_kernel.add_weight_grad(total, quantise(grad.T), quantise(x.T), group_ends)


def reference_quantise(x: Tensor, block_rows: int, power_of_two: bool) -> Quantised:
    blocks = _blocks(x.float(), block_rows)
    scales = blocks.abs().amax((-3, -1), keepdim=True).clamp_(min=LEAST_AMAX) * (1 / E4M3_MAX)
    if power_of_two:
        # Round up, by carrying any bit of the mantissa into the exponent.
        scales = ((scales.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
    values = _unblocked((blocks * scales.reciprocal()).to(torch.float8_e4m3fn), x.shape)
    return Quantised(values.contiguous(), scales[..., 0, :, 0].contiguous(), block_rows)


def dequantise(x: Quantised) -> Tensor:
    return _unblocked(_blocks(x.values.float(), x.block_rows) * x.scales[..., None, :, None], x.values.shape)


def reference_matmul(x: Quantised, weight: Quantised, group_ends: Tensor | None) -> Tensor:
    rows, matrices = dequantise(x), dequantise(weight)
    if group_ends is None:
        return rows @ matrices.T
    groups = rows.tensor_split(group_ends[:-1].tolist())
    return torch.cat([group @ matrix.T for group, matrix in zip(groups, matrices, strict=True)])


def reference_add_weight_grad(total: Tensor, grad_t: Quantised, x_t: Quantised, group_ends: Tensor | None) -> None:
    grad, x = dequantise(grad_t).T, dequantise(x_t).T
    if group_ends is None:
        total += grad.T @ x
        return
    cuts = group_ends[:-1].tolist()
    for matrix, grad_rows, rows in zip(total, grad.tensor_split(cuts), x.tensor_split(cuts), strict=True):
        matrix += grad_rows.T @ rows


def _blocks(x: Tensor, block_rows: int) -> Tensor:
    """[..., row blocks, block_rows, column blocks, 128], with zeros past the edges."""
    padded = F.pad(x, (0, -x.shape[-1] % BLOCK, 0, -x.shape[-2] % block_rows))
    *batch, rows, columns = padded.shape
    return padded.reshape(*batch, rows // block_rows, block_rows, columns // BLOCK, BLOCK)


def _unblocked(blocks: Tensor, shape: torch.Size) -> Tensor:
    return blocks.flatten(-2).flatten(-3, -2)[..., : shape[-2], : shape[-1]]
