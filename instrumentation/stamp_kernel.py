"""The kernel that appends the GPU's clock to a log."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import globaltimer


@triton.jit(do_not_specialize=["code", "capacity"])
def stamp_kernel(log, code, capacity):  # type: ignore[no-untyped-def]
    row = tl.atomic_add(log, 1) + 1
    tl.store(log + 2 * row, code.to(tl.int64), mask=row <= capacity)
    tl.store(log + 2 * row + 1, globaltimer(), mask=row <= capacity)


def log_time(log: Tensor, code: int) -> None:
    """`log` is [1 + capacity, 2], and its first element counts the stamps."""
    stamp_kernel[(1,)](log, code, len(log) - 1, num_warps=1)
