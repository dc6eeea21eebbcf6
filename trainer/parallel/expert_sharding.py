"""A layer's experts on one ep rank, sharded over the dp × cp ranks that serve the same experts.

This is FSDP's work, done here since FSDP2 cuts a tensor between experts and pads to one for each rank: with 8 ranks
and one expert it would gather eight times the tensor. Here the elements are cut as one flat run, and travel with no
copy in or out. With dp × cp = 1 nothing travels, and the step's gradient is the optimizer's.
"""

from dataclasses import dataclass
from math import prod

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moescope.trainer.parallel.groups import Groups, rank_in, size_of
from moescope.trainer.parallel.shard import Cut, Shard, all_gather, reduce_scatter


@dataclass(frozen=True, slots=True)
class _Master:
    """One parameter of the experts in fp32."""

    module: nn.Module
    name: str
    flat: Tensor  # Equally long on all ranks. The shard's values are its beginning.
    shard: Shard


class ExpertSharding:
    def __init__(
        self, experts: nn.Module, prefix: str, ids: list[int], spare: int, groups: Groups, dtype: torch.dtype
    ) -> None:
        """`experts` is on the meta device. Gathered, its parameters have the experts `ids`, then room for `spare`."""
        self.groups, self.dtype, self.homes, self.spare = groups, dtype, len(ids), spare
        self._masters = {
            f"{path}.{name}": self._master(module, name, tuple(whole.shape), ids)
            for path, module in experts.named_modules(prefix=prefix)
            for name, whole in module.named_parameters(recurse=False)
        }
        self.shards = {name: master.shard for name, master in self._masters.items()}
        self._pending: list[dist.Work] = []
        self._gradients: list[Tensor] = []  # The flat buffers of which the `main_grad` are views.

    def start_gather(self) -> None:
        """Give the experts whole parameters to compute with. They are filled after `wait`."""
        for master in self._masters.values():
            flat, group = master.flat, self.groups.experts
            if group is None and not self.spare:
                whole = flat.to(self.dtype)
            else:
                whole = flat.new_empty(self._length(master), dtype=self.dtype)
                if group is None:
                    whole[: len(flat)] = flat
                else:
                    filled = whole[: len(flat) * group.size()]
                    self._pending.append(all_gather(filled, flat.to(self.dtype), group, async_op=True))
            setattr(master.module, master.name, nn.Parameter(self._as_experts(whole, master)))

    def add_main_grads(self) -> None:
        for master in self._masters.values():
            self._gradients.append(gradient := master.flat.new_zeros(self._length(master)))
            getattr(master.module, master.name).main_grad = self._as_experts(gradient, master)

    def start_reduce(self) -> None:
        """Give each shard the sum of the ranks' gradients, which is there after `wait`."""
        for master, whole in zip(self._masters.values(), self._gradients, strict=True):
            values, group = master.shard.values, self.groups.experts
            gradient = whole if group is None else torch.empty_like(master.flat)
            if group is not None:
                self._pending.append(
                    reduce_scatter(gradient, whole[: len(gradient) * group.size()], group, async_op=True)
                )
            values.grad = gradient[: values.numel()].view_as(values)
        self.free()

    def start_replica_sum(self) -> None:
        """With HSDP, add up the replicas' reduced gradients."""
        if (group := self.groups.expert_replicas) is not None:
            for shard in self.shards.values():
                self._pending.append(dist.all_reduce(shard.values.grad, group=group, async_op=True))

    def wait(self) -> None:
        while self._pending:
            self._pending.pop().wait()

    def free(self) -> None:
        self._gradients.clear()
        for master in self._masters.values():
            setattr(master.module, master.name, nn.Parameter(torch.empty(master.shard.shape, device="meta")))

    def _master(self, module: nn.Module, name: str, shape: tuple[int, ...], ids: list[int]) -> _Master:
        group, width = self.groups.experts, prod(shape[1:])
        size = -(-len(ids) * width // size_of(group))
        flat = torch.zeros(size, device=self.groups.device)
        start, stop = (min((rank_in(group) + end) * size, len(ids) * width) for end in (0, 1))
        rows, replica = ids[start // width : -(-stop // width)], rank_in(self.groups.replicas) > 0
        if group is None or len(ids) % group.size() == 0:
            return _Master(module, name, flat, Shard(flat.view(-1, *shape[1:]), rows, shape, replica))
        cut = Cut((len(ids), *shape[1:]), group, size)
        return _Master(module, name, flat, Shard(flat[: stop - start], rows, shape, replica, start % width, cut))

    def _length(self, master: _Master) -> int:
        with_spares = (self.homes + self.spare) * prod(master.shard.shape[1:])
        return max(with_spares, len(master.flat) * size_of(self.groups.experts))

    def _as_experts(self, flat: Tensor, master: _Master) -> Tensor:
        shape = (self.homes + self.spare, *master.shard.shape[1:])
        return flat[: prod(shape)].view(shape)
