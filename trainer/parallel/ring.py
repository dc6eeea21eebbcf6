"""Context parallelism: each rank keeps its queries, and keys and values pass round a ring of the cp ranks.

A rank holds two blocks of the sequence (`zigzag` in data/loader.py), so every rank has the same causal work.
What travels is the payload: keys and values, or for latent attention the latent and the keys' shared rotary features,
from which each rank projects the keys and values again. For DeepSeek-V3 that is 576 numbers per token, not 40,960.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from moescope.instrumentation.torch_private import group_by_name


@dataclass(frozen=True, slots=True)
class Ring:
    group_name: str  # An operator's arguments cannot hold the process group itself.
    index: int
    size: int

    @property
    def group(self) -> ProcessGroup:
        return group_by_name(self.group_name)


def pass_on(tensor: Tensor, group: ProcessGroup) -> Callable[[], Tensor]:
    """Start to send a tensor to the next rank. The function that is returned waits for that of the rank before."""
    rank, size = group.rank(), group.size()
    send = dist.P2POp(dist.isend, tensor, group=group, group_peer=(rank + 1) % size)
    receive = dist.P2POp(dist.irecv, torch.empty_like(tensor), group=group, group_peer=(rank - 1) % size)
    works = dist.batch_isend_irecv([receive, send])

    def wait() -> Tensor:
        for work in works:
            work.wait()
        return receive.tensor

    return wait


def unpacked(message: Tensor, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """The payload's two tensors, or their gradients, travel end to end in one message."""
    return message[: first.numel()].view(first.shape), message[first.numel() :].view(second.shape)


def hops(first: Tensor, second: Tensor, group: ProcessGroup) -> Iterator[tuple[int, tuple[Tensor, Tensor]]]:
    """Each rank's index and payload, starting with this rank's. The next one travels while this one is used."""
    message = torch.cat([first.flatten(), second.flatten()])
    for hop in range(group.size()):
        receive = pass_on(message, group) if hop + 1 < group.size() else None
        yield (group.rank() - hop) % group.size(), unpacked(message, first, second)
        if receive is not None:
            message = receive()
