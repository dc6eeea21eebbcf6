"""Spare experts: each rank of an ep group also serves copies of other ranks' experts, and takes load off them.

A copy is no parameter of the model. While a layer is gathered, the last rows of its experts' parameters are the copies,
sent by their homes. Before the layer's gradients are reduced, those rows' gradients are sent back and added to their
experts'. So shards, optimizers and checkpoints never see a copy, and choosing others for the next step moves nothing.
"""

import os
from collections import Counter, deque
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from moescope.instrumentation import Recorder
from moescope.planning.config import Config
from moescope.planning.copies import choose_copies, forecast, ring
from moescope.planning.placement import Placement
from moescope.planning.schedules import Part
from moescope.trainer.models.layer import Model
from moescope.trainer.operators.dispatch import ExpertLayout, count_by_rank
from moescope.trainer.operators.permute import Permutation
from moescope.trainer.operators.split import make_slots, split_assignments
from moescope.trainer.parallel.exchange import Exchange
from moescope.trainer.parallel.groups import Groups
from moescope.trainer.parallel.shard import all_gather

RECENT_BATCHES = 128  # Copies are chosen from the loads of this many recent batches.


@dataclass(frozen=True, slots=True)
class _Transfer:
    """Between this rank's row of an experts' parameter and a peer's."""

    row: int
    peer: int  # Its rank in the ep group.
    turn: int  # The round in which the gradient is sent.


class Spares:
    """The copies in the MoE layers among this rank's `parts`. Each ep group chooses its own."""

    def __init__(self, config: Config, model: Model, parts: list[Part], placement: Placement, groups: Groups) -> None:
        self.spare, self.every = config.parallel.spare_experts, config.parallel.spare_every
        self.num_experts, self.ranks, self.rank = config.model.num_experts, config.mesh.ep, groups.at.ep
        self.homes_per_rank = self.num_experts // self.ranks
        self.layers = layers = [layer for layer in config.model.moe_layers if layer in parts]
        self.model, self.device = model, groups.device
        self.layout = ExpertLayout(self.ranks, self.homes_per_rank + self.spare)
        # The ep group is busy with tokens on another stream, and a communicator must not be used from two at once.
        self.group, _ = dist.new_subgroups(self.ranks, timeout=timedelta(seconds=config.parallel.timeout_s))
        ranks_per_node = int(os.environ.get("LOCAL_WORLD_SIZE", config.mesh.size))
        self.nodes = (groups.rank - self.rank + np.arange(self.ranks)) // ranks_per_node
        self.slots = {
            layer: make_slots(self._first_choice(placement, layer), self.spare, self.device) for layer in layers
        }
        # For each layer and microbatch of the step: its loads, and then what this rank's copies took.
        shape = (len(layers), config.microbatches, self.num_experts + self.spare)
        self._seen = torch.zeros(shape, dtype=torch.int32, device=self.device)
        self._seen_rows = {layer: rows.unbind() for layer, rows in zip(layers, self._seen, strict=True)}
        self._recent: deque[Tensor] = deque(maxlen=-(-RECENT_BATCHES // config.microbatches))
        self._splits = Counter[int]()
        self._steps = 0

    def dispatch(
        self, layer: int, exchange: Exchange, tokens: Tensor, weights: Tensor, expert_ids: Tensor
    ) -> tuple[Tensor, Permutation, Tensor]:
        """`exchange.dispatch`, to homes and copies. That takes four more launches, and no more host syncs."""
        counts = expert_ids.new_empty(1, self.num_experts + 1, dtype=torch.int32)
        count_by_rank(expert_ids, ExpertLayout(1, self.num_experts), counts)
        all_counts = counts.new_empty(self.ranks * self.num_experts)
        all_gather(all_counts, counts[0, :-1], exchange.group)
        # Microbatches pass a layer in order.
        seen = self._seen_rows[layer][self._splits[layer] % self._seen.shape[1]]
        self._splits[layer] += 1
        places = split_assignments(expert_ids, all_counts.view(self.ranks, -1), self.slots[layer], self.rank, seen)
        return exchange.dispatch(tokens, weights, places)

    def fetch_copies(self, layer: int) -> None:
        """Fill the last rows of the experts' gathered parameters."""
        self._splits[layer] = 0
        weights = [parameter.detach() for parameter in self._parameters(layer)]
        outgoing, incoming = self._transfers(layer)
        self._exchange(
            [(weight[transfer.row], transfer.peer) for transfer in outgoing for weight in weights],
            [(weight[transfer.row], transfer.peer) for transfer in incoming for weight in weights],
        )

    def return_gradients(self, layer: int) -> None:
        """Add each copy's gradient to its expert's."""
        gradients = [parameter.main_grad for parameter in self._parameters(layer)]
        outgoing, incoming = self._transfers(layer)
        for turn in sorted({transfer.turn for transfer in outgoing + incoming}):
            sends = [(grad[copy.row], copy.peer) for copy in incoming if copy.turn == turn for grad in gradients]
            sums = [(grad[home.row], home.peer) for home in outgoing if home.turn == turn for grad in gradients]
            receives = [(torch.empty_like(total), peer) for total, peer in sums]
            self._exchange(sends, receives)
            for (total, _), (received, _) in zip(sums, receives, strict=True):
                total += received

    def end_step(self, recorder: Recorder) -> None:
        """Record what the copies served, and choose again if that is due: often at first, when routers move most."""
        if not self.layers:
            return
        seen = self._seen.clone()
        copies = {layer: self.slots[layer].held[self.rank, -self.spare :].tolist() for layer in self.layers}
        recorder.copies(copies, seen[:, :, self.num_experts :])
        self._recent.append(seen[:, :, : self.num_experts])
        self._steps += 1
        early = self._steps < self.every and self._steps.bit_count() == 1
        if self.every and (early or self._steps % self.every == 0):
            self._choose_again()

    def _choose_again(self) -> None:
        """The ranks share the layers out. That is quicker, and they cannot come to differ by a rounding."""
        recent = torch.stack(list(self._recent), 1).cpu().numpy()  # [layers, steps, microbatches, experts]
        recency = np.arange(1.0, recent.shape[1] + 1).repeat(recent.shape[2]) ** 2
        has_groups = self.model.arch.top_groups < self.model.arch.expert_groups  # They keep tokens to a few nodes.
        chosen = np.zeros((len(self.layers), self.ranks, self.spare), np.int64)
        for index in range(self.rank, len(self.layers), self.ranks):
            homes, current = np.hsplit(self.slots[self.layers[index]].held, [self.homes_per_rank])
            scenarios = forecast(recent[index].reshape(-1, self.num_experts), recency)
            chosen[index] = choose_copies(scenarios, homes, self.spare, self.nodes, current, within_nodes=has_groups)
        shared = torch.tensor(chosen, device=self.device)
        dist.all_reduce(shared, group=self.group)
        for layer, copies in zip(self.layers, shared.cpu().numpy(), strict=True):
            homes, current = np.hsplit(self.slots[layer].held, [self.homes_per_rank])
            if not np.array_equal(copies, current):
                self.slots[layer] = make_slots(np.hstack([homes, copies]), self.spare, self.device)

    def _parameters(self, layer: int) -> list[Any]:
        experts = self.model.layer(layer).experts
        assert experts is not None
        return list(experts.parameters())

    def _first_choice(self, placement: Placement, layer: int) -> np.ndarray:
        """The placement's copies, if it has enough, and otherwise a ring."""
        homes = np.array(placement.experts(layer, self.num_experts))
        copies = np.array(placement.copies(layer, self.num_experts), int)[:, : self.spare]
        if copies.shape[1] < self.spare:
            copies = ring(homes, self.spare, self.nodes, np.zeros(self.num_experts))
        return np.hstack([homes, copies])

    def _transfers(self, layer: int) -> tuple[list[_Transfer], list[_Transfer]]:
        """This rank's experts that others copy, and its copies, in an order that all ranks share.

        A home takes only `spare` gradients in a turn, so an expert with many copies needs no more memory for them.
        """
        held, size = self.slots[layer].held.tolist(), self.homes_per_rank
        home = {expert: (rank, row) for rank, experts in enumerate(held) for row, expert in enumerate(experts[:size])}
        outgoing, incoming, copies_of = [], [], Counter[int]()
        for rank, experts in enumerate(held):
            for row, expert in enumerate(experts[size:], size):
                home_rank, home_row = home[expert]
                turn = copies_of[home_rank] // self.spare
                copies_of[home_rank] += 1
                if home_rank == self.rank:
                    outgoing.append(_Transfer(home_row, rank, turn))
                if rank == self.rank:
                    incoming.append(_Transfer(row, home_rank, turn))
        return outgoing, incoming

    def _exchange(self, sends: list[tuple[Tensor, int]], receives: list[tuple[Tensor, int]]) -> None:
        """On a GPU the stream waits for these, and the host does not."""
        operations = [dist.P2POp(dist.isend, tensor, group=self.group, group_peer=peer) for tensor, peer in sends]
        operations += [dist.P2POp(dist.irecv, tensor, group=self.group, group_peer=peer) for tensor, peer in receives]
        for work in dist.batch_isend_irecv(operations):
            work.wait()
