"""The process groups that this rank has on each parallel axis, and the meshes that FSDP shards over."""

from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from moescope.planning.mesh import Mesh, MeshCoordinates


@dataclass(frozen=True, slots=True)
class Groups:
    """A group is None where this rank would be alone in it."""

    rank: int
    at: MeshCoordinates
    device: torch.device
    dense_mesh: DeviceMesh  # The ranks that share out one copy of a dense parameter: dp × cp × ep of one replica.
    expert_mesh: DeviceMesh  # Those of them that hold the same experts: dp × cp.
    world: ProcessGroup | None
    stage: ProcessGroup | None  # All ranks of this pipeline stage.
    replicas: ProcessGroup | None  # The ranks that hold the same shards as this one (HSDP).
    pp: ProcessGroup | None
    cp: ProcessGroup | None
    ep: ProcessGroup | None
    embedding: ProcessGroup | None  # The first and the last stage, if each holds a copy of tied embeddings.

    def fsdp_mesh(self, shards: DeviceMesh) -> DeviceMesh:
        """`dense_mesh` or `expert_mesh`, after an axis for the replicas if there are any."""
        if self.replicas is None:
            return shards
        offsets = torch.tensor(dist.get_process_group_ranks(self.replicas)) - self.rank
        ranks = offsets[:, None] + torch.tensor(dist.get_process_group_ranks(shards.get_group()))
        axes = [self.replicas, shards.get_group()]
        return DeviceMesh.from_group(axes, self.device.type, ranks, mesh_dim_names=("replicate", "shard"))


def join_groups(mesh: Mesh, device: torch.device, timeout: timedelta, tied_ends: bool = False) -> Groups:
    """Each group gets a communicator of its own, even if another has the same ranks: they run on different streams."""
    axes = ("pp", "replica", "dp", "cp", "ep")
    sizes = (mesh.pp, mesh.replicas, mesh.dp // mesh.replicas, mesh.cp, mesh.ep)
    ranks = torch.arange(mesh.size).view(sizes)

    def members(along: tuple[str, ...]) -> list[list[int]]:
        moved = ranks.movedim([axes.index(axis) for axis in along], list(range(-len(along), 0)))
        return moved.flatten(-len(along)).flatten(0, -2).tolist()

    def new_group(name: str, *along: str) -> ProcessGroup:
        return dist.new_subgroups_by_enumeration(members(along), timeout, group_desc=f"mesh_{name}")[0]

    def shared_group(name: str, *along: str) -> ProcessGroup | None:
        return new_group(name, *along) if len(members(along)[0]) > 1 else None

    dense, expert = new_group("dense", "dp", "cp", "ep"), new_group("expert", "dp", "cp")
    stage = shared_group("stage", "replica", "dp", "cp", "ep")
    embedding = None
    if tied_ends:
        ends = [[pipeline[0], pipeline[-1]] for pipeline in members(("pp",))]
        embedding = dist.new_subgroups_by_enumeration(ends, timeout, group_desc="mesh_embedding")[0]
    return Groups(
        rank=dist.get_rank(),
        at=mesh.position(dist.get_rank()),
        device=device,
        dense_mesh=DeviceMesh.from_group(dense, device.type, mesh_dim_names=("dense",)),
        expert_mesh=DeviceMesh.from_group(expert, device.type, mesh_dim_names=("expert",)),
        world=dist.group.WORLD if mesh.size > 1 else None,
        stage=stage,
        replicas=shared_group("replicas", "replica"),
        pp=shared_group("pp", "pp"),
        cp=shared_group("cp", "cp"),
        ep=shared_group("ep", "ep"),
        embedding=embedding,
    )


def rank_in(group: ProcessGroup | None) -> int:
    return 0 if group is None else group.rank()


def total(tensor: Tensor, group: ProcessGroup | None) -> Tensor:
    """Sum over a group, in place."""
    if group is not None:
        dist.all_reduce(tensor, group=group)
    return tensor
