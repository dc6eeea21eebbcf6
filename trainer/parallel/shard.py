"""What the optimizer and a checkpoint know of sharding: which elements of which tensor a rank holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

# The two were renamed after torch 2.11.
ALL_GATHER = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
REDUCE_SCATTER = "reduce_scatter_single" if hasattr(dist, "reduce_scatter_single") else "reduce_scatter_tensor"


def all_gather(whole: Tensor, part: Tensor, group: ProcessGroup, async_op: bool = False) -> dist.Work:
    return getattr(dist, ALL_GATHER)(whole, part, group, async_op=async_op)


def reduce_scatter(part: Tensor, whole: Tensor, group: ProcessGroup, async_op: bool = False) -> dist.Work:
    return getattr(dist, REDUCE_SCATTER)(part, whole, group=group, async_op=async_op)


@dataclass(frozen=True, slots=True)
class Cut:
    """A tensor whose elements a group shares out in order, `size` to each rank until none are left."""

    shape: tuple[int, ...]
    group: ProcessGroup
    size: int

    def gather(self, part: Tensor) -> Tensor:
        whole = part.new_empty(self.size * self.group.size())
        all_gather(whole, F.pad(part.flatten(), (0, self.size - part.numel())), self.group)
        return whole[: prod(self.shape)].view(self.shape)

    def take(self, whole: Tensor) -> Tensor:
        return whole.flatten()[self.group.rank() * self.size :][: self.size]


@dataclass(frozen=True, slots=True)
class Shard:
    """This rank's share of a tensor of the whole model: some rows, or with few experts a flat run of their elements."""

    values: Tensor
    rows: Sequence[int]  # On the whole tensor's first axis: for experts, the model's own ids.
    shape: tuple[int, ...]  # The whole tensor's shape.
    replica: bool = False  # Another rank holds the same, and saves it.
    skip: int = 0  # How many elements of the first row come before the values.
    cut: Cut | None = None  # How to make whole matrices, if the values are not such.

    def fill(self, rows: Tensor) -> None:
        """From the whole tensor's `self.rows`."""
        self.values.view(-1).copy_(rows.flatten()[self.skip :][: self.values.numel()])

    def row(self, row: int) -> Tensor:
        """What this rank holds of one of its rows, flat."""
        width = prod(self.shape[1:])
        start = self.rows.index(row) * width - self.skip
        return self.values.view(-1)[max(start, 0) : start + width]
