"""This process's place in its job. Finding it out takes no other rank."""

import os
import sys
import time
from collections.abc import Mapping
from math import prod

import psutil
import torch
import torch.distributed as dist

from moescope.instrumentation.labels import ALL_AXES, AXES, Label
from moescope.instrumentation.schema import RecordingError

_recorded_in: set[int] = set()  # Ids of processes. A forked child has its own start.


class Job:
    """Ranks are numbered by pp, dp, cp, ep and tp, the last fastest."""

    def __init__(self, device: torch.device | str | None, mesh: Mapping[str, int] | None, alone: bool) -> None:
        self.device = torch.device(device or ("cuda" if torch.cuda.is_initialized() else "cpu"))
        self.on_gpu = self.device.type == "cuda"
        if self.on_gpu and self.device.index is None:
            self.device = torch.device("cuda", torch.cuda.current_device())
        self.rank, self.size = rank_and_size(alone)
        # Added to `time.monotonic_ns()`, this gives epoch time. Once the ranks are linked, that is rank 0's.
        self.clock_offset = time.time_ns() - time.monotonic_ns()
        self.launched = _launch_time()
        self.set_mesh({"dp": self.size} if mesh is None else mesh)

    def set_mesh(self, stated: Mapping[str, int]) -> None:
        mesh = {axis: stated.get(axis, 1) for axis in ALL_AXES if axis in AXES or stated.get(axis, 1) != 1}
        sizes = mesh.values()
        if set(stated) - set(ALL_AXES) or any(type(n) is not int or n < 1 for n in sizes) or prod(sizes) != self.size:
            raise RecordingError(
                f"mesh = {dict(stated)} does not describe this job, whose world size is {self.size}. "
                "Give sizes for pp, dp, cp, ep and tp whose product is that number."
            )
        rest, place = self.rank, {}
        for axis, size in reversed(mesh.items()):
            rest, index = divmod(rest, size)
            place[axis] = (index, size)
        tp = mesh.get("tp", 1)
        self.mesh = mesh
        self.label = str(Label(self.rank, place["pp"], place["dp"], place["cp"], place["ep"], tp=place.get("tp")))
        self.ep_group = self.rank // (mesh["ep"] * tp) * tp + self.rank % tp  # The ranks of one all-to-all.
        self.stage_ranks = self.size // mesh["pp"]

    def now(self) -> float:
        """Epoch seconds on the job's clock."""
        return (time.monotonic_ns() + self.clock_offset) / 1e9


def _launch_time() -> float:
    """When the job's start-up began. What a notebook did before, or a process for an earlier run, is no part of it."""
    is_reused = os.getpid() in _recorded_in or hasattr(sys, "ps1") or "ipykernel" in sys.modules
    _recorded_in.add(os.getpid())
    return time.time() if is_reused else psutil.Process().create_time()


def rank_and_size(alone: bool) -> tuple[int, int]:
    together = not alone and dist.is_available() and dist.is_initialized()
    return (dist.get_rank(), dist.get_world_size()) if together else (0, 1)
