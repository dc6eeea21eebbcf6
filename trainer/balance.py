"""What keeps the experts' loads even: the balance loss, the z-loss, the loss-free bias, and forced balance."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from moescope.planning.architecture import Architecture
from moescope.planning.config import Config
from moescope.trainer.models.layer import Router, Routing
from moescope.trainer.operators.dispatch import count
from moescope.trainer.parallel.groups import Groups, rank_in, size_of, total
from moescope.trainer.parallel.shard import Shard, all_gather


class Balanced(NamedTuple):
    """What balancing takes from one layer's routing of one microbatch on this rank."""

    loss: Tensor | None = None  # Its part of the auxiliary losses, weighted.
    counts: Tensor | None = None  # [pieces, choices]: the assignments.
    probabilities: Tensor | None = None  # The same shape. The scope `global` leaves its loss to `running_loss`.


@dataclass(frozen=True, slots=True)
class AuxiliaryLoss:
    """A pure function of a layer's routing, so it is compiled and recomputed with the router.

    Every term is a sum over tokens, divided by the tokens of the step, so the ranks' parts simply add up.
    """

    step_tokens: int
    z_weight: float
    balance_scale: float  # The weight times all of the balance loss's constant factors.
    pieces: int  # How many runs of a microbatch's tokens are balanced each by itself.
    scope: str
    needs_counts: bool
    cp: ProcessGroup | None
    previous_counts: Tensor  # [1, choices], of the whole step before.

    def __call__(self, routing: Routing) -> Balanced:
        tokens, choices = routing.logits.shape
        counts = _counts(routing, self.pieces) if self.needs_counts else None
        terms, unfinished = [] if routing.loss is None else [routing.loss * (tokens / self.step_tokens)], None
        if self.z_weight:
            terms.append(routing.logits.logsumexp(dim=-1).square().sum() * (self.z_weight / self.step_tokens))
        if self.balance_scale and counts is not None:
            probabilities = routing.logits.softmax(dim=-1).view(self.pieces, -1, choices).sum(dim=1)
            if self.scope == "global":
                unfinished = probabilities
            else:
                loads = self.previous_counts if self.scope == "previous" else total(counts.clone(), self.cp)
                terms.append((probabilities * (loads * self.balance_scale)).sum())
        return Balanced(sum(terms[1:], terms[0]) if terms else None, counts, unfinished)


class Balancer:
    def __init__(self, config: Config, routers: dict[int, Router], groups: Groups) -> None:
        self.config, self.routers, self.groups = config, routers, groups
        self._row = {layer: row for row, layer in enumerate(routers)}
        # All three are [this rank's MoE layers, experts].
        self._rank_counts = torch.zeros(len(routers), config.model.choices, dtype=torch.float64, device=groups.device)
        self._running_counts = torch.zeros_like(self._rank_counts)  # On all ranks, in the microbatches so far.
        self.global_counts = torch.zeros_like(self._rank_counts, dtype=torch.float32)  # On all ranks, in the last step.
        balance = config.balance
        self._sums_counts = bool(balance.bias_rate or (balance.weight and balance.scope == "previous"))
        self.losses = {layer: self._auxiliary_loss(row) for layer, row in self._row.items()}
        # For the checkpoint: the scope "previous" needs the last step's counts.
        self.state = {
            f"layers.{layer}:counts": Shard(row, range(len(row)), tuple(row.shape), rank_in(groups.stage) > 0)
            for layer, row in zip(routers, self.global_counts, strict=True)
        }

    def count(self, layer: int, counts: Tensor | None) -> None:
        if self._sums_counts and counts is not None:
            self._rank_counts[self._row[layer]].add_(counts.sum(dim=0))

    def running_loss(
        self, layer: int, microbatch: int, counts: Tensor, probabilities: Tensor
    ) -> Callable[[], tuple[Tensor, Tensor]]:
        """The scope `global` balances each sequence against the step's counts up to and including its own.

        That is the running count of arXiv:2501.11873, in the batch's order and so the same in every mesh. The ranks'
        counts travel until the backward calls the function that is returned, for the loss and its gradient.
        """
        mesh, at, group, sequences = self.config.mesh, self.groups.at, self.groups.stage, len(probabilities)
        own = counts.float()
        gathered = own if group is None else own.new_empty(size_of(group) * sequences, own.shape[1])
        work = None if group is None else all_gather(gathered, own, group, async_op=True)

        def finish() -> tuple[Tensor, Tensor]:
            if work is not None:
                work.wait()
            by_sequence = gathered.view(mesh.dp, mesh.cp, mesh.ep * sequences, -1).sum(dim=1).flatten(0, 1)
            earlier = self._running_counts[self._row[layer]]
            running = by_sequence.cumsum(dim=0) + (earlier if microbatch else 0)
            earlier.copy_(running[-1])
            first = (at.dp * mesh.ep + at.ep) * sequences
            counted = torch.arange(1, sequences + 1, device=own.device) + (microbatch * len(running) + first)
            gradient = (running[first : first + sequences] / counted[:, None]).float() * self.losses[
                layer
            ].balance_scale
            return (probabilities * gradient).sum(), gradient

        return finish

    def end_step(self) -> None:
        if self._sums_counts:
            self.global_counts.copy_(total(self._rank_counts, self.groups.stage))
            self._rank_counts.zero_()

    def move_biases(self) -> None:
        """Loss-free balancing (arXiv:2408.15664): after a step, favour the experts that had less than the mean."""
        if self.config.balance.bias_rate:
            for counts, router in zip(self.global_counts, self.routers.values(), strict=True):
                counts = counts[: len(router.balance_bias)].double()
                router.balance_bias += self.config.balance.bias_rate * (counts.mean() - counts).sign()

    def _auxiliary_loss(self, row: int) -> AuxiliaryLoss:
        train, arch, balance = self.config.train, self.config.model, self.config.balance
        step_tokens = train.global_batch * train.seq_len
        pieces = train.micro_batch if balance.scope in ("sequence", "global") else 1
        counted_tokens = step_tokens if balance.scope == "previous" else train.micro_batch * train.seq_len // pieces
        # Switch Transformer's E · Σ f·P, with f the share of assignments and P the mean probability. Even is 1.
        scale = balance.weight * arch.choices / (counted_tokens * arch.top_k * step_tokens)
        needs_counts, previous_counts = bool(balance.weight or balance.bias_rate), self.global_counts[row, None]
        return AuxiliaryLoss(
            step_tokens, balance.z_loss, scale, pieces, balance.scope, needs_counts, self.groups.cp, previous_counts
        )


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
