"""Context parallelism for a token mixer that needs whole sequences: the cp ranks trade positions for heads."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from moescope.instrumentation import torch_private
from moescope.trainer.operators.custom import custom_op
from moescope.trainer.parallel.ring import Ring


def shard_heads(x: Tensor, ring: Ring) -> Tensor:
    """[batch, this rank's positions, heads, features] to [batch, length, this rank's heads, features]."""
    received = _AllToAll.apply(x.unflatten(2, (ring.size, -1)).movedim(2, 0), ring.group_name)
    early, late = received.chunk(2, dim=2)  # Each rank holds an early block of positions and its late mirror.
    return torch.cat([early, late.flip(0)]).movedim(0, 1).flatten(1, 2)


def shard_positions(x: Tensor, ring: Ring) -> Tensor:
    """The inverse of `shard_heads`."""
    early, late = x.unflatten(1, (2 * ring.size, -1)).movedim(1, 0).chunk(2)
    received = _AllToAll.apply(torch.cat([early, late.flip(0)], dim=2), ring.group_name)
    return received.movedim(0, 2).flatten(2, 3)


@custom_op("all_to_all", lambda x, _: x.new_empty(x.shape))
def _all_to_all(x: Tensor, group_name: str) -> Tensor:
    received = x.new_empty(x.shape)
    dist.all_to_all_single(received, x.contiguous(), group=torch_private.group_by_name(group_name))
    return received


class _AllToAll(torch.autograd.Function):
    """Send x[i] to rank i."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group_name: str) -> Tensor:
        ctx.group_name = group_name
        return _all_to_all(x, group_name)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _all_to_all(grad, ctx.group_name), None
