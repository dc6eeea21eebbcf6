"""Arithmetic for launching kernels. Triton's own versions also serve inside kernels, and take microseconds per call.

For the same reason the launchers write `x.new_empty(*x.shape)`: PyTorch parses plain sizes twice as fast as a Size.
"""


def cdiv(size: int, block: int) -> int:
    return -(-size // block)


def next_power_of_2(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()
