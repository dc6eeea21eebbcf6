"""What keeps the experts' loads even: the balance loss, the z-loss, the loss-free bias, and forced balance."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from moescope.planning.architecture import Architecture
from moescope.planning.config import Config
from moescope.trainer.models.layer import Router, Routing
from moescope.trainer.operators.dispatch import count
from moescope.trainer.parallel.groups import Groups, rank_in, total
from moescope.trainer.parallel.sharding import Shard

_WHOLE_BATCH = ("global", "previous")


@dataclass(frozen=True, slots=True)
class AuxiliaryLoss:
    """A pure function of a layer's routing, so it is compiled and recomputed with the router.

    Every term is a sum over tokens, divided by the tokens of the step, so the ranks' parts simply add up.
    """

    step_tokens: int
    z_weight: float
    balance_scale: float  # The weight times all of the balance loss's constant factors.
    pieces: int  # How many runs of a microbatch's tokens are balanced each by itself.
    cp: ProcessGroup | None
    batch_counts: Tensor | None  # [1, choices], if the loads are those of a whole batch.

    def __call__(self, routing: Routing) -> Tensor | None:
        """This rank's and microbatch's part of the layer's auxiliary losses, weighted."""
        tokens, choices = routing.logits.shape
        terms = [] if routing.loss is None else [routing.loss * (tokens / self.step_tokens)]
        if self.z_weight:
            terms.append(routing.logits.logsumexp(dim=-1).square().sum() * (self.z_weight / self.step_tokens))
        if self.balance_scale:
            counts = self.batch_counts
            if counts is None:
                counts = total(_counts(routing, self.pieces), self.cp)
            probabilities = routing.logits.softmax(dim=-1).view(self.pieces, -1, choices)
            terms.append((probabilities * (counts * self.balance_scale).unsqueeze(1)).sum())
        return sum(terms[1:], terms[0]) if terms else None


class Balancer:
    def __init__(self, config: Config, routers: dict[int, Router], groups: Groups) -> None:
        self.settings, self.routers, self.groups = config.balance, routers, groups
        self._row = {layer: row for row, layer in enumerate(routers)}
        # Both are [this rank's MoE layers, experts]. The second is over a whole global batch, on all ranks.
        self._counting = torch.zeros(len(routers), config.model.choices, dtype=torch.float64, device=groups.device)
        self.global_counts = torch.zeros_like(self._counting, dtype=torch.float32)
        self._needs_counts = bool(
            self.settings.bias_rate or (self.settings.weight and self.settings.scope in _WHOLE_BATCH)
        )
        self.losses = {layer: self._auxiliary_loss(config, row) for layer, row in self._row.items()}
        # For the checkpoint: the scope "previous" needs the last step's counts.
        self.state = {
            f"layers.{layer}:counts": Shard(row, range(len(row)), tuple(row.shape), rank_in(groups.stage) > 0)
            for layer, row in zip(routers, self.global_counts, strict=True)
        }

    @property
    def needs_counting_pass(self) -> bool:
        """The first microbatch's gradient depends on how the last is routed, so all are routed beforehand."""
        return self.settings.scope == "global" and self.settings.weight > 0

    def count(self, layer: int, routing: Routing) -> None:
        if self._needs_counts:
            self._counting[self._row[layer], None].add_(_counts(routing, 1))

    def close_count(self) -> None:
        """All microbatches have been counted."""
        if self._needs_counts:
            self.global_counts.copy_(total(self._counting, self.groups.stage))
            self._counting.zero_()

    def move_biases(self) -> None:
        """Loss-free balancing (arXiv:2408.15664): after a step, favour the experts that had less than the mean."""
        if self.settings.bias_rate:
            for counts, router in zip(self.global_counts, self.routers.values(), strict=True):
                counts = counts[: len(router.balance_bias)].double()
                router.balance_bias += self.settings.bias_rate * (counts.mean() - counts).sign()

    def _auxiliary_loss(self, config: Config, row: int) -> AuxiliaryLoss:
        train, arch, scope = config.train, config.model, self.settings.scope
        step_tokens = train.global_batch * train.seq_len
        pieces = train.micro_batch if scope == "sequence" else 1
        counted_tokens = step_tokens if scope in _WHOLE_BATCH else train.micro_batch * train.seq_len // pieces
        # Switch Transformer's E · Σ f·P, with f the share of assignments and P the mean probability. Even is 1.
        scale = self.settings.weight * arch.choices / (counted_tokens * arch.top_k * step_tokens)
        batch_counts = self.global_counts[row, None] if scope in _WHOLE_BATCH else None
        return AuxiliaryLoss(step_tokens, self.settings.z_loss, scale, pieces, self.groups.cp, batch_counts)


def forced_expert_ids(arch: Architecture, positions: Tensor) -> Tensor:
    """[tokens, top_k] for `balance.forced`: the experts in turn, by position in the sequence, as PithTrain forces them.

    A token's experts are spread evenly over the ids, so it travels to as many ranks as it can.
    """
    slots = torch.arange(arch.top_k, device=positions.device)
    return (positions[:, None] + slots * (arch.num_experts // arch.top_k)) % arch.num_experts


def _counts(routing: Routing, pieces: int) -> Tensor:
    """The assignments of each of `pieces` equal runs of tokens: [pieces, choices]."""
    choices = routing.logits.shape[1]
    if routing.balanced is not None:
        return routing.balanced.detach().view(pieces, -1, choices).sum(dim=1)
    return count(routing.expert_ids, choices, pieces)
