"""One check of an operator against its definition, and what makes its inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True, slots=True)
class Case:
    """Both functions take `inputs`. Their results are compared, and the gradients of the inputs that want one."""

    label: str
    operator: Callable[..., Any]
    definition: Callable[..., Any]
    inputs: tuple[Any, ...]
    tolerance: float = 0.0  # Where the operator is less exact than its inputs' dtype.
    exact: bool = False  # For indices, of which one wrong is too many.


@dataclass(frozen=True, slots=True)
class Draw:
    """Makes inputs. With `tokens` the cases have that many, at a released model's widths; else they are awkward."""

    device: torch.device
    dtype: torch.dtype
    tokens: int = 0

    def normal(self, *shape: int, std: float = 1.0, grad: bool = True) -> Tensor:
        return (torch.randn(shape, device=self.device) * std).to(self.dtype).requires_grad_(grad)

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, device=self.device)

    def lossless(self, *shape: int) -> Tensor:
        """±448 × 2^e, which FP8 holds exactly. Rows, columns and blocks all differ in e, so a misread scale shows."""
        *stack, rows, columns = shape
        down = self.integers(0, 3, *stack, rows, 1) + torch.arange(rows, device=self.device)[:, None] // 128 % 3
        across = self.integers(0, 3, columns) + torch.arange(columns, device=self.device) // 128 % 3
        exponent = down + across + self.integers(0, 3, *shape) - 18.0
        return ((self.integers(0, 2, *shape) * 2 - 1) * 448 * exponent.exp2()).to(self.dtype)
