"""The device mesh: the process groups that this rank has on each parallel axis."""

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
    world: ProcessGroup | None
    stage: ProcessGroup | None  # All ranks of this pipeline stage.
    dense: ProcessGroup  # The ranks that share out one copy of a dense parameter: dp × cp × ep of one replica.
    experts: ProcessGroup | None  # Those of them that hold the same experts: dp × cp.
    replicas: ProcessGroup | None  # The ranks that hold the same shards as this one (HSDP).
    expert_replicas: ProcessGroup | None  # The same ranks, for the experts' gradients.
    pp: ProcessGroup | None
    cp: ProcessGroup | None
    ep: ProcessGroup | None
    embedding: ProcessGroup | None  # The first and the last stage, if each holds a copy of tied embeddings.

    def fsdp_mesh(self) -> DeviceMesh:
        """The `dense` group, after an axis for the replicas if there are any."""
        if self.replicas is None:
            return DeviceMesh.from_group(self.dense, self.device.type, mesh_dim_names=("shard",))
        offsets = torch.tensor(dist.get_process_group_ranks(self.replicas)) - self.rank
        ranks = offsets[:, None] + torch.tensor(dist.get_process_group_ranks(self.dense))
        axes = [self.replicas, self.dense]
        return DeviceMesh.from_group(axes, self.device.type, ranks, mesh_dim_names=("replicate", "shard"))

    def connect(self) -> None:
        """NCCL sets up a communicator at its first use, which in a pipeline would be one stage after another."""
        one = torch.ones(1, device=self.device)
        shards = (self.dense if self.dense.size() > 1 else None, self.experts, self.replicas, self.expert_replicas)
        for group in (self.world, self.stage, *shards, self.cp, self.ep, self.embedding):
            total(one.clone(), group)
        if self.pp is not None:  # Each pair of neighbours has a communicator of its own. All pairs take two turns.
            stage = self.at.pp
            for peer in (stage + 1, stage - 1) if stage % 2 == 0 else (stage - 1, stage + 1):
                for sends in (stage < peer, stage > peer) if 0 <= peer < self.pp.size() else ():
                    if sends:
                        dist.send(one, group=self.pp, group_dst=peer)
                    else:
                        dist.recv(one, group=self.pp, group_src=peer)


def join_groups(
    mesh: Mesh, device: torch.device, timeout: timedelta, tied_ends: bool = False, nccl_max_sms: int = 0
) -> Groups:
    """Each group gets a communicator of its own, even if another has the same ranks: they run on different streams."""
    axes = ("pp", "replica", "dp", "cp", "ep")  # Ranks are numbered with the last axis fastest.
    sizes = (mesh.pp, mesh.replicas, mesh.dp // mesh.replicas, mesh.cp, mesh.ep)
    ranks = torch.arange(mesh.size).view(sizes)

    def along(*chosen: str) -> list[list[int]]:
        moved = ranks.movedim([axes.index(axis) for axis in chosen], list(range(-len(chosen), 0)))
        return moved.flatten(-len(chosen)).flatten(0, -2).tolist()

    def new_group(name: str, members: list[list[int]]) -> ProcessGroup:
        options = None
        if nccl_max_sms and device.type == "cuda":
            options = dist.ProcessGroupNCCL.Options()
            options.config.max_ctas = nccl_max_sms  # Each of NCCL's thread blocks takes an SM.
        return dist.new_subgroups_by_enumeration(members, timeout, pg_options=options, group_desc=f"mesh_{name}")[0]

    def shared_group(name: str, members: list[list[int]]) -> ProcessGroup | None:
        return new_group(name, members) if len(members[0]) > 1 else None

    return Groups(
        rank=dist.get_rank(),
        at=mesh.position(dist.get_rank()),
        device=device,
        world=dist.group.WORLD if mesh.size > 1 else None,
        dense=new_group("dense", along("dp", "cp", "ep")),
        experts=shared_group("expert", along("dp", "cp")),
        stage=shared_group("stage", along("replica", "dp", "cp", "ep")),
        replicas=shared_group("replicas", along("replica")),
        expert_replicas=shared_group("expert_replicas", along("replica")),
        pp=shared_group("pp", along("pp")),
        cp=shared_group("cp", along("cp")),
        ep=shared_group("ep", along("ep")),
        embedding=new_group("embedding", [[ends[0], ends[-1]] for ends in along("pp")]) if tied_ends else None,
    )


def rank_in(group: ProcessGroup | None) -> int:
    return 0 if group is None else group.rank()


def size_of(group: ProcessGroup | None) -> int:
    return 1 if group is None else group.size()


def total(tensor: Tensor, group: ProcessGroup | None) -> Tensor:
    """All-reduce: sum over a group, in place."""
    if group is not None:
        dist.all_reduce(tensor, group=group)
    return tensor
