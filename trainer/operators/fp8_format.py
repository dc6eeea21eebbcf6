"""A tensor in FP8 with block scales, as the references, the Triton kernels and DeepGEMM all hold it."""

from typing import NamedTuple

from torch import Tensor

BLOCK = 128
E4M3_MAX = 448.0
# A block of zeros needs some scale. Gradients of a mean over millions of tokens stay far above this one.
LEAST_AMAX = 1e-30


class Quantised(NamedTuple):
    values: Tensor  # [..., rows, columns], contiguous unless column-major was asked for.
    scales: Tensor  # fp32 [..., rows / block_rows, columns / 128], rounded up. A value times its scale is the number.
    block_rows: int
