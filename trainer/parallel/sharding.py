"""Within a step: gathers each part's parameters before its first use, and reduces their gradients after its last.

The executor calls a layer stage by stage, out of step with FSDP's forward hooks. So the units are wrappers that are
never called, and are driven by hand as torch.distributed.pipelining does: one gather and one reduce in each step.
In between, microbatches accumulate their gradients in each parameter's fp32 `main_grad`, as in Megatron.
"""

from itertools import pairwise
from typing import Any

import torch

from moescope.instrumentation import Recorder, torch_private
from moescope.planning.placement import Placement
from moescope.planning.schedules import Part
from moescope.trainer.models.layer import Model
from moescope.trainer.parallel.expert_sharding import ExpertSharding
from moescope.trainer.parallel.fsdp import ShardedPart, fsdp_root, local_tensor
from moescope.trainer.parallel.groups import Groups
from moescope.trainer.parallel.spares import Spares


class Sharding:
    def __init__(
        self, model: Model, parts: list[Part], placement: Placement, groups: Groups, dtype: torch.dtype,
        spares: Spares | None = None,
    ) -> None:  # fmt: skip
        self.groups, self.dtype, self.spares = groups, dtype, spares
        mesh, spare = groups.fsdp_mesh(), spares.spare if spares else 0
        self._parts = {part: ShardedPart(model, part, parts, placement, groups, mesh, dtype, spare) for part in parts}
        sharded = self._parts.values()
        self.parameters = {name: shard for part in sharded for name, shard in part.parameters.items()}
        self.buffers = {name: shard for part in sharded for name, shard in part.buffers.items()}
        self._experts = {part: sharded.experts for part, sharded in self._parts.items() if sharded.experts}
        self._root = fsdp_root([unit for part in sharded for unit in part.units], mesh)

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
        for part in self._parts.values():
            for name, master in part.masters.items():
                self.parameters[name].values.grad, master.grad = local_tensor(master.grad), None

    def reshard(self) -> None:
        """End a pass whose gradients are not wanted, and free the whole parameters."""
        for part in self._gathered:
            self._drop_main_grads(part)
            for unit in self._parts[part].units:
                unit.reshard()
            if part in self._experts:
                self._experts[part].free()
        self._gathered.clear()

    def _start_gather(self, part: Part) -> list[Any]:
        """Returns what to `wait` for."""
        handles = [unit.unshard(async_op=True) for unit in self._parts[part].units]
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
        for unit in self._parts[part].units:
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
        parameters = [parameter for module in self._parts[part].modules.values() for parameter in module.parameters()]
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
        named = (
            named for prefix, module in self._parts[part].modules.items() for named in module.named_parameters(prefix)
        )
        return [parameter for name, parameter in named if ".experts." not in name]


def _move_to_main_grad(parameter: Any) -> None:
    """For a gradient that autograd has made, such as a norm's. Projections add to `main_grad` themselves."""
    if parameter.grad is not None:
        parameter.main_grad += parameter.grad
        parameter.grad = None
