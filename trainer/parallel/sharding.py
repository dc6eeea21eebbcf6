"""Which rows of which tensors a rank holds, and FSDP2, which gathers them for a step and reduces their gradients.

Every parameter is cut on its first axis, so that each element lives on exactly one rank of a replica: a dense one over
the ranks of its pipeline stage, an expert's over the ranks that hold that expert. Gradients are only ever summed, first
into the shards and then over the replicas. The loss is divided by the step's tokens, so no factor depends on the mesh.

The executor calls a layer stage by stage, out of step with FSDP's forward hooks. So the units are wrappers that are
never called, and are driven by hand as torch.distributed.pipelining does: one gather and one reduce in each step.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from moescope.instrumentation import Recorder, torch_private
from moescope.planning.placement import Placement
from moescope.planning.schedules import Part
from moescope.trainer.models.layer import Model
from moescope.trainer.parallel.groups import Groups, rank_in
from moescope.trainer.parallel.spares import Spares


@dataclass(frozen=True, slots=True)
class Shard:
    """This rank's share of a tensor of the whole model."""

    values: Tensor
    rows: Sequence[int]  # On the whole tensor's first axis: for experts, the model's own ids.
    shape: tuple[int, ...]  # The whole tensor's shape.
    replica: bool = False  # Another rank holds the same, and saves it.


class Sharding:
    def __init__(
        self, model: Model, parts: list[Part], placement: Placement, groups: Groups, dtype: torch.dtype,
        spares: Spares | None = None,
    ) -> None:  # fmt: skip
        """Take the `parts` of a model on the meta device, and give this rank's share of them memory, not yet filled."""
        self.groups, self.dtype, self.spares = groups, dtype, spares
        self.parameters: dict[str, Shard] = {}
        self.buffers: dict[str, Shard] = {}
        self._masters: dict[str, nn.Parameter] = {}
        self._modules: dict[Part, list[nn.Module]] = {}
        self._units: dict[Part, list[Any]] = {}
        self._expert_units: dict[Part, list[Any]] = {}
        self._prefetched: dict[Part, list[Any]] = {}
        self._gathered: set[Part] = set()
        self._next_part = dict(pairwise(parts))
        self._dense_mesh = groups.fsdp_mesh(groups.dense_mesh)
        self._expert_mesh = groups.fsdp_mesh(groups.expert_mesh)
        shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
        experts = {part: self._shard_part(model, part, parts, placement) for part in parts}
        self._root = self._make_root()
        for part in parts:
            for prefix, module in _modules_of(model, part, parts).items():
                for name, parameter in module.named_parameters(prefix):
                    sharded = groups.expert_mesh if ".experts." in name else groups.dense_mesh
                    rows = experts[part] if ".experts." in name else range(shapes[name][0])
                    per_rank = -(-len(rows) // sharded.size())
                    rank_rows = rows[sharded.get_local_rank() * per_rank :][:per_rank]
                    self._masters[name] = parameter
                    replica = rank_in(groups.replicas) > 0 or (part == "head" and prefix == "embedding")
                    self.parameters[name] = Shard(_local(parameter), rank_rows, shapes[name], replica)
                for name, buffer in module.named_buffers(prefix):
                    replica = rank_in(groups.stage) > 0
                    self.buffers[name] = Shard(buffer, range(len(buffer)), shapes[name], replica)

    def gather(self, part: Part, recorder: Recorder, for_training: bool = True) -> None:
        """Before a part's first use in a step, make its parameters whole and start to fetch the next part's."""
        if part in self._gathered:
            return
        self._gathered.add(part)
        if self._units[part]:
            with recorder.stage("gather_params", layer=part if isinstance(part, int) else None):
                for handle in self._prefetched.pop(part, None) or self._fetch(part):
                    handle.wait()
                if self.spares and part in self.spares.layers:
                    self.spares.add_copies(int(part), self._expert_units[part])
                if (next_part := self._next_part.get(part)) is not None and next_part not in self._gathered:
                    self._prefetched[next_part] = self._fetch(next_part)
        if not for_training:
            return
        # Microbatches add up in fp32. Zeros also stand for an expert that no token reaches, so all ranks reduce alike.
        # `main_grad` tells an operator that it may add to the gradient itself, with no rounding to the weight's dtype.
        for parameter in self._parameters_of(part):
            parameter.grad_dtype = torch.float32
            parameter.grad = parameter.main_grad = torch.zeros_like(parameter, dtype=torch.float32)

    def reduce(self, part: Part, recorder: Recorder) -> None:
        """After a part's last backward in a step, sum its gradients into shards and free its whole parameters."""
        for parameter in self._parameters_of(part):
            del parameter.main_grad
        if self._units[part]:
            with recorder.stage("reduce_grads", layer=part if isinstance(part, int) else None):
                if self.spares and part in self.spares.layers:
                    self.spares.return_gradients(int(part))
                for unit in self._units[part]:
                    torch_private.fsdp_reduce_gradients(unit)

    def gradients(self, recorder: Recorder) -> dict[str, Tensor]:
        """End the step, and hand over the gradient of each of `parameters`."""
        if self._root is not None:
            with recorder.stage("reduce_grads"):
                torch_private.fsdp_finish_backward(self._root)
        self._gathered.clear()
        gradients = {}
        for name, master in self._masters.items():
            assert master.grad is not None
            gradients[name], master.grad = _local(master.grad), None
        return gradients

    def reshard(self) -> None:
        """End a pass that took no gradients, and free the whole parameters."""
        for part in self._gathered:
            if self.spares and part in self.spares.layers:
                self.spares.drop_copies(int(part))
            for unit in self._units[part]:
                unit.reshard()
        self._gathered.clear()

    def _parameters_of(self, part: Part) -> list[Any]:
        return [parameter for module in self._modules[part] for parameter in module.parameters()]

    def _fetch(self, part: Part) -> list[Any]:
        return [unit.unshard(async_op=True) for unit in self._units[part]]

    def _shard_part(self, model: Model, part: Part, parts: list[Part], placement: Placement) -> list[int]:
        """Shard one part, and return the experts that this rank serves in it."""
        modules = self._modules[part] = list(_modules_of(model, part, parts).values())
        router, experts, rank_experts = getattr(modules[0], "router", None), getattr(modules[0], "experts", None), []
        if experts is not None:
            rank_experts = placement.experts(int(part), model.arch.num_experts)[self.groups.at.ep]
            for module in experts.modules():
                for name, whole in list(module.named_parameters(recurse=False)):
                    setattr(module, name, nn.Parameter(torch.empty(len(rank_experts), *whole.shape[1:], device="meta")))
        for module in modules:
            _allocate(module, self.groups.device)
        separate = [(experts, self._expert_mesh, self.dtype)] if experts is not None else []
        if router is not None and self.dtype != torch.float32:
            separate.append((router, self._dense_mesh, torch.float32))
        units = [unit for module, mesh, dtype in separate for unit in _shard([module], mesh, dtype, set())]
        self._expert_units[part] = [unit for unit in units if unit[0] is experts]
        ignored = {parameter for module, _, _ in separate for parameter in module.parameters()}
        self._units[part] = [*_shard(modules, self._dense_mesh, self.dtype, ignored), *units]
        return rank_experts

    def _make_root(self) -> Any:
        """Put all units under one root, so that they share FSDP's streams."""
        if not (units := [unit for units in self._units.values() for unit in units]):
            return None
        from torch.distributed.fsdp import fully_shard

        root = nn.Sequential(*units)
        fully_shard(root, mesh=self._dense_mesh, ignored_params=set(root.parameters()))
        torch_private.fsdp_initialize(root)
        return root


def _modules_of(model: Model, part: Part, parts: list[Part]) -> dict[str, nn.Module]:
    match part:
        case "embed":
            return {"embedding": model.embedding}
        case "head" if model.head is not None:
            return {"norm": model.norm, "head": model.head}
        case "head":  # A tied head borrows the embedding of its own stage, or else holds a copy.
            return {"norm": model.norm} if "embed" in parts else {"norm": model.norm, "embedding": model.embedding}
        case _:
            return {f"layers.{part}": model.layer(int(part))}


def _allocate(module: nn.Module, device: torch.device) -> None:
    """Like `to_empty`, which on the meta device takes a second to import the compiler."""
    tensors = {name: torch.empty(t.shape, dtype=t.dtype, device=device) for name, t in module.state_dict().items()}
    module.load_state_dict(tensors, assign=True)


def _shard(modules: list[nn.Module], mesh: DeviceMesh, dtype: torch.dtype, ignored: set[nn.Parameter]) -> Iterator[Any]:
    """An FSDP unit for these modules, or none if there is nothing to gather and nothing to cast."""
    if mesh.size() == 1 and dtype == torch.float32:
        return
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
    unit = fully_shard(nn.Sequential(*modules), mesh=mesh, mp_policy=policy, ignored_params=ignored)
    unit.set_gradient_divide_factor(1.0)
    unit.set_force_sum_reduction_for_comms(True)
    yield unit


def _local(tensor: Any) -> Tensor:
    """The memory that this rank has of a tensor, whether or not FSDP has made it a DTensor."""
    with torch.no_grad():
        return (tensor.to_local() if hasattr(tensor, "to_local") else tensor).detach()
