"""The ranks that record one run together, and the recorder's collectives between them."""

import socket
import statistics
import time
from collections.abc import Callable, Mapping
from math import prod
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from moescope.instrumentation.labels import ALL_AXES, AXES, Label
from moescope.instrumentation.schema import RecordingError


class RankGroup:
    """Ranks are numbered by pp, dp, cp, ep and tp, the last fastest. They share a gloo group that no GPU waits for."""

    def __init__(self, device: torch.device, mesh: Mapping[str, int] | None, alone: bool) -> None:
        together = not alone and dist.is_available() and dist.is_initialized()
        self.device = device
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if together else (0, 1)
        stated = {"dp": self.size} if mesh is None else mesh
        self.mesh = {axis: stated.get(axis, 1) for axis in ALL_AXES if axis in AXES or stated.get(axis, 1) != 1}
        sizes = self.mesh.values()
        if set(stated) - set(ALL_AXES) or any(type(n) is not int or n < 1 for n in sizes) or prod(sizes) != self.size:
            raise RecordingError(
                f"mesh = {dict(stated)} does not describe this job's {self.size} rank(s). "
                "Give sizes for pp, dp, cp, ep and tp whose product is that number."
            )
        rest, place = self.rank, {}
        for axis, size in reversed(self.mesh.items()):
            rest, index = divmod(rest, size)
            place[axis] = (index, size)
        self.label = str(Label(self.rank, place["pp"], place["dp"], place["cp"], place["ep"], tp=place.get("tp")))
        tp = self.mesh.get("tp", 1)
        self.ep_group = self.rank // (self.mesh["ep"] * tp) * tp + self.rank % tp  # The ranks of one all-to-all.
        self._group: Any = dist.new_group(backend="gloo", group_desc="moescope") if self.size > 1 else None

        hosts, devices, epochs = zip(*self.gather((socket.gethostname(), _describe(device), _epoch())), strict=True)
        nodes = list(dict.fromkeys(hosts))
        self.devices = [{"rank": rank, "node": nodes.index(hosts[rank])} | about for rank, about in enumerate(devices)]
        self.nodes = len(nodes)
        # Added to `time.monotonic_ns()`, which one node's processes share, this gives epoch time on rank 0's clock.
        self.clock_offset: int = epochs[0]
        self._epoch: int = epochs[0]
        self.align_clocks()

    def gather(self, value: Any) -> list[Any]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self._group)
        return values

    def barrier(self) -> None:
        if self.size > 1:
            dist.barrier(self._group)

    def broadcast(self, number: int) -> int:
        """Rank 0's number, on every rank. Rank 0 does not block."""
        if self.size == 1:
            return number
        shared = torch.tensor([number], device="cpu")
        dist.broadcast(shared, 0, self._group)
        return int(shared)

    def sample_numbers(self, first_step: int, numbered: int, count: int) -> range:
        """The next `count` samples after `numbered`. They differ between ranks and resumes, not pipeline stages."""
        ranks = self.size // self.mesh["pp"]
        first = ((first_step - 1) << 32) + numbered * ranks + self.rank % ranks
        return range(first, first + count * ranks, ranks)

    def sum(self, values: Tensor) -> Tensor:
        """Sum a tensor over the ranks, in place. On a GPU it is queued on the stream, and the host goes on."""
        if self.size > 1:
            dist.all_reduce(values, group=None if values.is_cuda else self._group)
        return values

    def start_sum(self, counts: Tensor) -> Callable[[], Tensor]:
        """Start to sum a tensor over the ranks. The returned function waits for it, so only the writer calls it."""
        if self.size == 1 or counts.is_cuda:
            copy = self.sum(counts).to("cpu", non_blocking=True)
            return lambda: copy
        work = dist.all_reduce(counts, group=self._group, async_op=True)

        def result() -> Tensor:
            work.wait()
            return counts

        return result

    def align_clocks(self) -> None:
        """Ranks leave an all-reduce at nearly one instant, so readings taken then show how their clocks differ."""
        if self.nodes == 1:
            return
        differences = []
        for _ in range(9):
            now = time.monotonic_ns()
            first = torch.tensor([0 if self.rank else now], device="cpu")
            dist.all_reduce(first, group=self._group)
            differences.append(int(first) - now)
        if self.devices[self.rank]["node"]:
            self.clock_offset = self._epoch + statistics.median_low(differences)


def gather_once(value: Any) -> list[Any]:
    """Every rank's value, before there is a RankGroup."""
    values = [value] * dist.get_world_size()
    if len(values) > 1:
        group = dist.new_group(backend="gloo", group_desc="moescope")
        dist.all_gather_object(values, value, group)
        dist.barrier(group)  # A rank that closed its connections first could cut off another's last read.
        dist.destroy_process_group(group)
    return values


def _epoch() -> int:
    return time.time_ns() - time.monotonic_ns()


def _describe(device: torch.device) -> dict[str, Any]:
    if device.type != "cuda":
        return {"name": device.type, "memory_bytes": None}
    properties = torch.cuda.get_device_properties(device)
    return {"name": properties.name, "memory_bytes": properties.total_memory}
