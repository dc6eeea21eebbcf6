"""DynMoE (arXiv:2405.14297): a token takes each expert that it resembles enough, and experts come and go.

`model.num_experts` is the pool. Adding and removing only switch its members on and off, so no shape ever changes.
"""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from moescope.planning.architecture import Architecture
from moescope.trainer.models.layer import Router, Routing
from moescope.trainer.models.parts import CustomInit


class TopAnyRouter(Router, CustomInit):
    active: Tensor  # 1 for each expert that is switched on.
    record: Tensor  # Since the last adaptation: each expert's assignments, then the sum of the tokens that took none.

    def __init__(self, arch: Architecture) -> None:
        super().__init__(arch)
        self.threshold = nn.Parameter(torch.empty(arch.num_experts))
        self.register_buffer("active", torch.empty(arch.num_experts))
        self.register_buffer("record", torch.empty(arch.num_experts + arch.hidden_size))
        self.step_record: Tensor | float = 0.0  # This rank's part of this step's.

    def initial_value(self, name: str, noise: Tensor) -> Tensor:
        if name == "active":
            return (torch.arange(len(noise)) < self.arch.first_experts).float()
        return F.normalize(noise) if name == "weight" else noise.zero_()

    def forward(self, tokens: Tensor) -> Routing:
        cosines = F.linear(F.normalize(tokens.float()), F.normalize(self.weight))
        logits = cosines.masked_fill(self.active == 0, -torch.inf)
        margins = cosines.sigmoid() - self.threshold.sigmoid()
        chosen = (margins + self.balance_bias > 0) & (self.active > 0)
        if not self.training:  # In training a token that takes none calls for a new expert. Here it takes the closest.
            chosen = chosen | (~chosen.any(dim=-1, keepdim=True) & (logits == logits.amax(dim=-1, keepdim=True)))
        shares = chosen / chosen.sum(dim=-1, keepdim=True).clamp(min=1)
        gates = 1 + (margins - margins.detach())  # A step function that passes the gradient straight through.
        order = logits.masked_fill(~chosen, -torch.inf).argsort(dim=-1, descending=True, stable=True)
        return Routing(
            logits,
            expert_ids=order.where(chosen.gather(-1, order), -1),
            weights=(gates * shares * self.arch.routed_scaling_factor).gather(-1, order),
            balanced=shares * self.arch.top_k,  # To the balance loss, every token is worth top_k assignments.
            loss=self.arch.dynmoe_loss_weight * self.diverse_and_simple(),
        )

    def diverse_and_simple(self) -> Tensor:
        """‖W Wᵀ − I‖ keeps the experts' directions apart, so that a token takes few. The mean length keeps W small."""
        overlaps = (self.weight @ self.weight.T - self.active.diag()) * self.active.outer(self.active)
        return overlaps.norm() + self.weight.norm(dim=-1) @ self.active / self.active.sum()

    @torch.no_grad()
    def observe(self, tokens: Tensor, routing: Routing) -> None:
        assert routing.balanced is not None
        taken = routing.balanced > 0
        self.step_record = self.step_record + torch.cat(
            [taken.sum(dim=0), (~taken.any(dim=-1)).float() @ tokens.float()]
        )

    @torch.no_grad()
    def adapt(self, step: int, group: ProcessGroup | None) -> list[int]:
        """Remove the experts that no token took, and add one that faces the tokens that took no expert."""
        local, self.step_record = self.step_record + torch.zeros_like(self.record), 0.0
        if not self.arch.dynmoe_adapt_every:
            return []
        if group is not None:  # In every step, so that a checkpoint holds the whole record.
            dist.all_reduce(local, group=group)
        self.record += local
        if step % self.arch.dynmoe_adapt_every:
            return []
        assignments, unrouted = self.record.clone().split([self.arch.num_experts, self.arch.hidden_size])
        self.record.zero_()
        self.active.copy_(assignments > 0)
        added = (assignments == 0).nonzero().flatten()[:1].tolist() if unrouted.any() else []
        for expert in added:
            self.active[expert], self.balance_bias[expert] = 1, 0
            _set_row(self.weight, expert, unrouted / unrouted.norm())
            _set_row(self.threshold, expert, 0.0)
        return added


def _set_row(parameter: Any, row: int, value: Tensor | float) -> None:
    """Between steps, FSDP leaves each rank only its run of a parameter's rows."""
    if (mesh := getattr(parameter, "device_mesh", None)) is not None:
        shard_axis = mesh.ndim - 1  # With HSDP, the replicas' axis comes before it.
        row -= -(-len(parameter) // mesh.size(shard_axis)) * mesh.get_local_rank(shard_axis)
        parameter = parameter.to_local()
    if 0 <= row < len(parameter):
        parameter[row] = value
