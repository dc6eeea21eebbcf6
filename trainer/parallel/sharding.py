"""Data parallelism: FSDP2 gathers each layer's parameters for a step, and reduces their gradients.

Each element lives on exactly one rank of a replica. A dense parameter is cut on its first axis over all the ranks of
its pipeline stage. A layer's experts are a unit of their own, over fewer ranks: see expert_sharding.py. Gradients are
only ever summed, and the loss is divided by the step's tokens, so no factor depends on the mesh.

The executor calls a layer stage by stage, out of step with FSDP's forward hooks. So the units are wrappers that are
never called, and are driven by hand as torch.distributed.pipelining does: one gather and one reduce in each step.
In between, microbatches accumulate their gradients in each parameter's fp32 `main_grad`, as in Megatron.
"""

from itertools import pairwise
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from moescope.instrumentation import Recorder, torch_private
from moescope.planning.placement import Placement
from moescope.planning.schedules import Part
from moescope.trainer.models.layer import Model
from moescope.trainer.parallel.expert_sharding import ExpertSharding
from moescope.trainer.parallel.groups import Groups, rank_in
from moescope.trainer.parallel.shard import Cut, Shard
from moescope.trainer.parallel.spares import Spares


class Sharding:
    def __init__(
        self, model: Model, parts: list[Part], placement: Placement, groups: Groups, dtype: torch.dtype,
        spares: Spares | None = None,
    ) -> None:  # fmt: skip
        """Take the `parts` of a model on the meta device, and give this rank's share of them memory, not yet filled."""
        self.model, self.groups, self.dtype, self.spares = model, groups, dtype, spares
        self.parameters: dict[str, Shard] = {}
        self.buffers: dict[str, Shard] = {}
        self._modules = {part: _modules_of(model, part, parts) for part in parts}
        self._masters: dict[str, nn.Parameter] = {}  # The dense ones.
        self._units: dict[Part, list[Any]] = {}
        self._experts: dict[Part, ExpertSharding] = {}
        self._mesh = groups.fsdp_mesh()
        for part in parts:
            self._shard(part, placement)
        self._root = self._make_root()

        # The step in progress.
        self._next_part = dict(pairwise(parts))
        self._fetching: dict[Part, list[Any]] = {}
        self._gathered: set[Part] = set()
        self._hooks: dict[Part, list[Any]] = {}
        self._reducing: ExpertSharding | None = None

    def gather(self, part: Part, recorder: Recorder, for_training: bool = True) -> None:
        """Before a part's first use in a step, make its parameters whole and start to fetch the next part's."""
        if part in self._gathered:
            return
        self._gathered.add(part)
        if self._root is None:
            self._start_gather(part)
        else:
            with recorder.stage("gather_params", layer=part if isinstance(part, int) else None):
                for handle in self._fetching.pop(part, None) or self._start_gather(part):
                    handle.wait()
                if self.spares and part in self._experts:
                    self.spares.fetch_copies(int(part))
                if (next_part := self._next_part.get(part)) is not None and next_part not in self._gathered:
                    self._fetching[next_part] = self._start_gather(next_part)
        if for_training:
            self._add_main_grads(part)

    def reduce(self, part: Part, recorder: Recorder) -> None:
        """After a part's last backward in a step, sum its gradients into shards and free its whole parameters."""
        for parameter in self._dense_parameters(part):
            parameter.grad_dtype = torch.float32
            parameter.grad = parameter.main_grad
        if self._root is None:
            self._start_reduce(part)
        else:
            with recorder.stage("reduce_grads", layer=part if isinstance(part, int) else None):
                self._start_reduce(part)

    def finish_reduce(self, recorder: Recorder) -> None:
        """End the step's backward. The values of each of `parameters` then have their `.grad`."""
        if self._root is not None:
            with recorder.stage("reduce_grads"):
                torch_private.fsdp_finish_backward(self._root)
                self._finish_experts_reduce()
                for experts in self._experts.values():
                    experts.wait()
        self._gathered.clear()
        for name, master in self._masters.items():
            self.parameters[name].values.grad, master.grad = _local(master.grad), None

    def reshard(self) -> None:
        """End a pass whose gradients are not wanted, and free the whole parameters."""
        for part in self._gathered:
            self._drop_main_grads(part)
            for unit in self._units[part]:
                unit.reshard()
            if part in self._experts:
                self._experts[part].free()
        self._gathered.clear()

    def _start_gather(self, part: Part) -> list[Any]:
        """Returns what to `wait` for."""
        handles = [unit.unshard(async_op=True) for unit in self._units[part]]
        if part in self._experts:
            self._experts[part].start_gather()
            handles.append(self._experts[part])
        return handles

    def _start_reduce(self, part: Part) -> None:
        if self.spares and part in self._experts:
            self.spares.return_gradients(int(part))
        self._drop_main_grads(part)
        if part in self._experts:
            self._finish_experts_reduce()  # One at a time, since each keeps a layer's whole gradients alive.
            self._reducing = self._experts[part]
            self._reducing.start_reduce()
        for unit in self._units[part]:
            torch_private.fsdp_reduce_gradients(unit)

    def _finish_experts_reduce(self) -> None:
        experts, self._reducing = self._reducing, None
        if experts is not None:
            experts.wait()
            experts.start_replica_sum()

    def _add_main_grads(self, part: Part) -> None:
        """Zeros also stand for an expert that no token reaches, so all ranks reduce alike."""
        for parameter in self._dense_parameters(part):
            parameter.grad_dtype = parameter.dtype
            parameter.main_grad = torch.zeros_like(parameter, dtype=torch.float32)
        if part in self._experts:
            self._experts[part].add_main_grads()
        parameters = [parameter for module in self._modules[part].values() for parameter in module.parameters()]
        self._hooks[part] = [
            parameter.register_post_accumulate_grad_hook(_move_to_main_grad) for parameter in parameters
        ]

    def _drop_main_grads(self, part: Part) -> None:
        if (hooks := self._hooks.pop(part, None)) is not None:
            for hook in hooks:
                hook.remove()
            for parameter in self._dense_parameters(part):
                del parameter.main_grad

    def _dense_parameters(self, part: Part) -> list[Any]:
        named = (named for prefix, module in self._modules[part].items() for named in module.named_parameters(prefix))
        return [parameter for name, parameter in named if ".experts." not in name]

    def _shard(self, part: Part, placement: Placement) -> None:
        groups, modules = self.groups, dict(self._modules[part])
        if isinstance(part, int) and (experts := self.model.layer(part).experts) is not None:
            ids = placement.experts(part, self.model.arch.num_experts)[groups.at.ep]
            spare = self.spares.spare if self.spares else 0
            self._experts[part] = ExpertSharding(experts, f"layers.{part}.experts", ids, spare, groups, self.dtype)
            self.parameters |= self._experts[part].shards
            del modules[f"layers.{part}.experts"]
        for module in modules.values():
            _allocate(module, groups.device)
        # Routers compute in fp32, so in lower precisions they are a unit of their own.
        apart = [name for name in modules if name.endswith(".router") and self.dtype != torch.float32]
        self._units[part] = self._fully_shard([modules[name] for name in modules if name not in apart], self.dtype)
        for name in apart:
            self._units[part] += self._fully_shard([modules[name]], torch.float32)

        for prefix, module in modules.items():
            replica = rank_in(groups.replicas) > 0 or (part, prefix) == ("head", "embedding")
            for name, parameter in module.named_parameters(prefix):
                self._masters[name] = parameter
                self.parameters[name] = self._dense_shard(parameter, replica)
            for name, buffer in module.named_buffers(prefix):
                self.buffers[name] = Shard(buffer, range(len(buffer)), tuple(buffer.shape), rank_in(groups.stage) > 0)

    def _fully_shard(self, modules: list[nn.Module], dtype: torch.dtype) -> list[Any]:
        """An FSDP unit for these modules, or none if there is nothing to gather and nothing to cast."""
        if self._mesh.size() == 1 and dtype == torch.float32:
            return []
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
        unit = fully_shard(nn.Sequential(*modules), mesh=self._mesh, mp_policy=policy)
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)
        return [unit]

    def _dense_shard(self, parameter: nn.Parameter, replica: bool) -> Shard:
        group, shape = self.groups.dense, tuple(parameter.shape)
        per_rank = -(-shape[0] // group.size())
        rows = range(shape[0])[group.rank() * per_rank :][:per_rank]
        cut = Cut(shape, group, per_rank * prod(shape[1:])) if group.size() > 1 else None
        return Shard(_local(parameter), rows, shape, replica, cut=cut)

    def _make_root(self) -> Any:
        """Put all units under one root, so that they share FSDP's streams."""
        if not (units := [unit for units in self._units.values() for unit in units]):
            return None
        from torch.distributed.fsdp import fully_shard

        root = nn.Sequential(*units)
        fully_shard(root, mesh=self._mesh, ignored_params=set(root.parameters()))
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
            return {f"layers.{part}.{name}": module for name, module in model.layer(int(part)).named_children()}


def _move_to_main_grad(parameter: Any) -> None:
    """For a gradient that autograd has made, such as a norm's. Projections add to `main_grad` themselves."""
    if parameter.grad is not None:
        parameter.main_grad += parameter.grad
        parameter.grad = None


def _allocate(module: nn.Module, device: torch.device) -> None:
    """Like `to_empty`, which on the meta device takes a second to import the compiler."""
    tensors = {name: torch.empty(t.shape, dtype=t.dtype, device=device) for name, t in module.state_dict().items()}
    module.load_state_dict(tensors, assign=True)


def _local(tensor: Any) -> Tensor:
    """The memory that this rank has of a tensor, whether or not FSDP has made it a DTensor."""
    with torch.no_grad():
        return (tensor.to_local() if hasattr(tensor, "to_local") else tensor).detach()
