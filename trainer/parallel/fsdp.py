"""Data parallelism: which modules are an FSDP2 unit, and over which ranks each is sharded.

Each element lives on exactly one rank of a replica. A dense parameter is cut on its first axis over the dp × cp × ep
ranks of its pipeline stage. A layer's experts are a unit of their own, over the dp × cp ranks that serve the same ones.
"""

from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from moescope.instrumentation import torch_private
from moescope.planning.placement import Placement
from moescope.planning.schedules import Part
from moescope.trainer.models.layer import Model
from moescope.trainer.parallel.expert_sharding import ExpertSharding
from moescope.trainer.parallel.groups import Groups, rank_in
from moescope.trainer.parallel.shard import Cut, Shard


class ShardedPart:
    """A layer, the embedding or the head. From the meta device, this rank's share of it gets memory, not yet filled."""

    def __init__(
        self, model: Model, part: Part, parts: list[Part], placement: Placement, groups: Groups, mesh: DeviceMesh,
        dtype: torch.dtype, spare: int,
    ) -> None:  # fmt: skip
        self.modules = _modules_of(model, part, parts)
        self.parameters: dict[str, Shard] = {}
        self.buffers: dict[str, Shard] = {}
        self.masters: dict[str, nn.Parameter] = {}  # The dense parameters as FSDP holds them, in fp32.
        self.experts: ExpertSharding | None = None
        dense = dict(self.modules)
        if isinstance(part, int) and (experts := dense.pop(f"layers.{part}.experts", None)) is not None:
            ids = placement.experts(part, model.arch.num_experts)[groups.at.ep]
            # Over `groups.experts`, and not by fully_shard, which would pad a rank's few experts to one for each rank.
            self.experts = ExpertSharding(experts, f"layers.{part}.experts", ids, spare, groups, dtype)
            self.parameters |= self.experts.shards
        for module in dense.values():
            _allocate(module, groups.device)
        # Routers compute in fp32, so in lower precisions they are a unit of their own.
        apart = [name for name in dense if name.endswith(".router") and dtype != torch.float32]
        self.units = _fully_shard([dense[name] for name in dense if name not in apart], mesh, dtype)
        for name in apart:
            self.units += _fully_shard([dense[name]], mesh, torch.float32)

        for prefix, module in dense.items():
            replica = rank_in(groups.replicas) > 0 or (part, prefix) == ("head", "embedding")
            for name, parameter in module.named_parameters(prefix):
                self.masters[name] = parameter
                self.parameters[name] = _dense_shard(parameter, groups, replica)
            for name, buffer in module.named_buffers(prefix):
                self.buffers[name] = Shard(buffer, range(len(buffer)), tuple(buffer.shape), rank_in(groups.stage) > 0)


def _fully_shard(modules: list[nn.Module], mesh: DeviceMesh, dtype: torch.dtype) -> list[Any]:
    """An FSDP unit for these modules, or none if there is nothing to gather and nothing to cast."""
    if mesh.size() == 1 and dtype == torch.float32:
        return []
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
    unit = fully_shard(nn.Sequential(*modules), mesh=mesh, mp_policy=policy)
    # Gradients are only ever summed, and the loss is divided by the step's tokens, so no factor depends on the mesh.
    unit.set_gradient_divide_factor(1.0)
    unit.set_force_sum_reduction_for_comms(True)
    return [unit]


def fsdp_root(units: list[Any], mesh: DeviceMesh) -> Any:
    """Put all units under one root, so that they share FSDP's streams."""
    if not units:
        return None
    from torch.distributed.fsdp import fully_shard

    root = nn.Sequential(*units)
    fully_shard(root, mesh=mesh, ignored_params=set(root.parameters()))
    torch_private.fsdp_initialize(root)
    return root


def _dense_shard(parameter: nn.Parameter, groups: Groups, replica: bool) -> Shard:
    group, shape = groups.dense, tuple(parameter.shape)
    per_rank = -(-shape[0] // group.size())
    rows = range(shape[0])[group.rank() * per_rank :][:per_rank]
    cut = Cut(shape, group, per_rank * prod(shape[1:])) if group.size() > 1 else None
    return Shard(local_tensor(parameter), rows, shape, replica, cut=cut)


def _modules_of(model: Model, part: Part, parts: list[Part]) -> dict[str, nn.Module]:
    match part:
        case "embed":
            return {"embedding": model.embedding}
        case "head" if model.head is not None:
            return {"norm": model.norm, "head": model.head}
        case "head":  # A tied head borrows the embedding of its own stage, or else holds a copy.
            return {"norm": model.norm} if "embed" in parts else {"norm": model.norm, "embedding": model.embedding}
        case _:
            return {f"layers.{part}.{name}": module for name, module in model.layer(int(part)).named_children()}


def _allocate(module: nn.Module, device: torch.device) -> None:
    """Like `to_empty`, which on the meta device takes a second to import the compiler."""
    tensors = {name: torch.empty(t.shape, dtype=t.dtype, device=device) for name, t in module.state_dict().items()}
    module.load_state_dict(tensors, assign=True)


def local_tensor(tensor: Any) -> Tensor:
    """The memory that this rank has of a tensor, whether or not FSDP has made it a DTensor."""
    with torch.no_grad():
        return (tensor.to_local() if hasattr(tensor, "to_local") else tensor).detach()
