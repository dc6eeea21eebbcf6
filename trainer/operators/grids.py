"""What launching a kernel needs. Triton's own arithmetic also serves inside kernels, and takes microseconds per call.

For the same reason the launchers write `x.new_empty(*x.shape)`: PyTorch parses plain sizes twice as fast as a Size.
"""

from typing import Any

import triton

from moescope.trainer.operators.libraries import INTERPRETED


def cdiv(size: int, block: int) -> int:
    return -(-size // block)


def next_power_of_2(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def autotune(*tiles: triton.Config, **options: Any) -> Any:
    """Time the tiles once for each shape of weight, and keep the fastest. The interpreter has no clock."""
    return triton.autotune(list(tiles[:1] if INTERPRETED else tiles), key=["OUT", "IN"], **options)
