"""A stage's own piece of the autograd graph, cut from its neighbours so that its backward can run alone."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from moescope.instrumentation.torch_private import apply_function, run_backward

# Gives an entry's outputs a place in the graph. It never gets a gradient.
_ANCHOR = torch.empty(0, requires_grad=True)


class _SegmentInput(torch.autograd.Function):
    """Where gradients leave a segment. A leaf tensor would do too, but would keep its data alive until then."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, gradients: list[Tensor], *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.gradients = gradients
        return tuple(map(Tensor.detach, inputs))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, ...]:
        ctx.gradients.extend(gradients)
        return (None,) * (2 + len(gradients))


class AutogradSegment:
    """Holds neither its inputs nor its outputs: only what autograd saves in between."""

    def __init__(self) -> None:
        self._gradients: list[Tensor] = []
        self._outputs: list[GradientEdge | None] = []

    def enter(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return apply_function(_SegmentInput, _ANCHOR, self._gradients, *inputs)

    def leave(self, *outputs: Tensor) -> list[Tensor]:
        self._outputs += [get_gradient_edge(tensor) if tensor.requires_grad else None for tensor in outputs]
        return [tensor.detach() for tensor in outputs]

    def backward(self, *gradients: Tensor) -> list[Tensor]:
        """From the gradients of all that left, in order, to those of all that entered."""
        pairs = [(edge, gradient) for edge, gradient in zip(self._outputs, gradients, strict=True) if edge is not None]
        run_backward(*zip(*pairs, strict=True))
        self._outputs.clear()
        inputs = self._gradients.copy()
        self._gradients.clear()
        return inputs


class Sum:
    """Stands for the segment of residual + mixture. Its gradient needs no launch, and so no autograd either."""

    def backward(self, gradient: Tensor) -> list[Tensor]:
        return [gradient, gradient.flatten(0, 1)]
