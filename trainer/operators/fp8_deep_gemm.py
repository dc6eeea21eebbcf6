"""Calls into DeepGEMM 2. It repacks the scales itself. Arguments go by position where their names have changed."""

import torch
from torch import Tensor

from moescope.trainer.operators import libraries
from moescope.trainer.operators.fp8 import BLOCK, Quantised

# The block of one scale, as (rows of a, rows of b, summed axis). The default, (1, 128, 128), suits the other products.
WEIGHT_GRAD_RECIPE = (1, 1, BLOCK)
MAX_GROUPS = 128  # The limit of the kernel that packs a grouped weight gradient's scales.


def takes_matmul(x: Tensor, weight: Quantised) -> bool:
    return x.dtype == torch.bfloat16 and all(size % 64 == 0 for size in weight.values.shape[-2:])


def matmul(x: Quantised, weight: Quantised, group_ends: Tensor | None) -> Tensor:
    import deep_gemm

    y = x.values.new_empty(len(x.values), weight.values.shape[-2], dtype=torch.bfloat16)
    operands = (x.values, x.scales), (weight.values, weight.scales)
    if group_ends is None:
        deep_gemm.fp8_gemm_nt(*operands, y)
    else:
        row = torch.arange(len(y), dtype=torch.int32, device=y.device)
        group_of_row = torch.searchsorted(group_ends, row, right=True, out_int32=True)
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(*operands, y, group_of_row)
    return y


def takes_weight_grad(total: Tensor, tokens: int) -> bool:
    """On Hopper, and in older releases, the grouped form wants its group sizes on the host, which costs a sync."""
    import deep_gemm

    aligned = tokens % BLOCK == 0 and all(size % 64 == 0 for size in total.shape[-2:])
    if not (aligned and total.dtype == torch.float32 and total.is_contiguous()):
        return False
    if total.ndim == 2:
        return True
    # A pybind11 function states its signature only in its docstring.
    reads_ends_on_device = "use_psum_layout" in (deep_gemm.k_grouped_fp8_gemm_tn_contiguous.__doc__ or "")
    return libraries.generation(total.device) == 10 and reads_ends_on_device and len(total) <= MAX_GROUPS


def add_weight_grad(total: Tensor, grad_t: Quantised, x_t: Quantised, group_ends: Tensor | None) -> None:
    """total += grad_t @ x_t.T, in place. With groups, the operands' values must be column-major."""
    import deep_gemm

    if group_ends is None:
        operands = [(operand.values, operand.scales) for operand in (grad_t, x_t)]
        deep_gemm.fp8_gemm_nt(*operands, total, total, recipe=WEIGHT_GRAD_RECIPE)
        return
    # Here values are [tokens, features] and scales [tokens / 128, features], as the Triton kernel stores them.
    operands = [(operand.values.T, operand.scales.T.contiguous()) for operand in (grad_t, x_t)]
    deep_gemm.k_grouped_fp8_gemm_tn_contiguous(
        *operands, total, None, group_ends, total, recipe=WEIGHT_GRAD_RECIPE, use_psum_layout=True
    )
