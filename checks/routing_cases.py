"""The cases of the operators that move tokens to their experts. cases.py has the others."""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moescope.checks.case import Case, Draw
from moescope.planning.split import best_split
from moescope.trainer.operators import dispatch, permute
from moescope.trainer.operators.dispatch import ExpertLayout, Message
from moescope.trainer.operators.permute import Permutation
from moescope.trainer.operators.split import Slots, make_slots, split_assignments


def _stable_order(ids: Tensor, groups: int, align: int, rows: int) -> tuple[Permutation, Tensor]:
    """Each group's slots in order and then its padding, a group at a time. Also the groups' ends."""
    sources, ends = ids.new_full((rows,), -1), [0]
    for group in range(groups):
        (chosen,) = (ids.flatten() == group).nonzero(as_tuple=True)
        sources[ends[-1] : ends[-1] + len(chosen)] = chosen
        ends.append(ends[-1] + math.ceil(len(chosen) / align) * align)
    slots = ids.new_full((ids.numel(),), -1)
    slots[sources[sources >= 0]] = (sources >= 0).nonzero().flatten()
    return Permutation(slots.view(ids.shape), sources), ids.new_tensor([*ends[1:-1], rows])


def permute_cases(draw: Draw) -> Iterator[Case]:
    """There and back, with each group's rows marked by a factor of its own on the way."""

    def operator(x: Tensor, weights: Tensor, ids: Tensor, order: Permutation, factors: Tensor) -> Tensor:
        rows, row_weights = permute.scatter(x, weights, order)
        return permute.gather(rows * factors * row_weights[:, None], order)

    def definition(x: Tensor, weights: Tensor, ids: Tensor, order: Permutation, factors: Tensor) -> Tensor:
        return x * (weights * (ids + 1)).sum(1, keepdim=True)

    def unweighted(x: Tensor, ids: Tensor, order: Permutation, factors: Tensor) -> Tensor:
        rows = permute.scatter_tokens(x, order.sources, ids.shape[1])
        return permute.gather_tokens(rows * factors, order.slots)

    def unweighted_definition(x: Tensor, ids: Tensor, order: Permutation, factors: Tensor) -> Tensor:
        return x * (ids + 1).sum(1, keepdim=True)

    for tokens, width, k, groups, align in (
        [(draw.tokens, 2048, 8, 128, 1)] if draw.tokens else [(37, 50, 3, 6, 1), (5, 1030, 2, 4, 8), (0, 8, 2, 4, 8)]
    ):
        x, ids = draw.normal(tokens, width), draw.integers(-1, groups, tokens, k)
        ids = ids.masked_fill(ids == 1, -1)
        order, ends = _stable_order(ids, groups, align, ids.numel() + groups * (align - 1))
        factors = torch.searchsorted(ends, torch.arange(len(order.sources), device=x.device), right=True)[:, None] + 1
        yield Case(f"weighted, {tokens} tokens", operator, definition, (x, draw.normal(tokens, k), ids, order, factors))
        yield Case(f"unweighted, {tokens} tokens", unweighted, unweighted_definition, (x.detach(), ids, order, factors))


def dispatch_cases(draw: Draw) -> Iterator[Case]:
    """A rank's counts, its message to all ranks and that message's gradient, and how rank 1 orders what it receives."""

    def counts_of(places: Tensor, layout: ExpertLayout) -> Tensor:
        hits = F.one_hot(places + 1, layout.ranks * layout.per_rank + 1)[..., 1:].unflatten(-1, (layout.ranks, -1))
        return torch.cat([hits.sum((0, 1)), hits.amax((1, 3)).sum(0)[:, None]], 1)

    def send(x: Tensor, weights: Tensor, ids: Tensor, places: Tensor, layout: ExpertLayout, rows: int) -> Any:
        counts = ids.new_empty(layout.ranks, layout.per_rank + 1, dtype=torch.int32)
        columns = Message(x.shape[1], ids.shape[1])
        dispatch.count_by_rank(ids, layout, counts)
        slots, sources = dispatch.sort_by_rank(ids, layout, counts)
        message = dispatch.pack(x, weights.float(), ids, layout, sources[:rows])
        contents = columns.tokens(message), columns.weights(message), columns.places(message)
        by_expert = dispatch.count(ids, layout.ranks * layout.per_rank, pieces=2)
        return counts, by_expert, *contents, *dispatch.pack_backward(message, slots, columns)

    def sent(x: Tensor, weights: Tensor, ids: Tensor, places: Tensor, layout: ExpertLayout, rows: int) -> Any:
        visits = torch.stack([(places // layout.per_rank == rank).any(1) for rank in range(layout.ranks)])
        token, copies = visits.nonzero()[:, 1], visits.sum(0)[:, None]
        experts = layout.ranks * layout.per_rank
        by_expert = torch.stack([(half.flatten() + 1).bincount(minlength=experts + 1)[1:] for half in ids.chunk(2)])
        return (
            counts_of(places, layout),
            by_expert,
            x[token],
            weights[token],
            places[token],
            x * copies,
            weights * copies,
        )

    def receive(places: Tensor, layout: ExpertLayout, counts: Tensor, align: int) -> Any:
        order, ends = dispatch.sort_by_expert(places.float(), layout, 1, counts, places.numel(), align)
        return *order, ends

    def received(places: Tensor, layout: ExpertLayout, counts: Tensor, align: int) -> Any:
        rows = (places.numel() + layout.per_rank * (align - 1)) // align * align
        order, ends = _stable_order(places - layout.per_rank, layout.per_rank, align, rows)
        return *order, ends

    for tokens, width, k, ranks, per_rank, align in (
        [(draw.tokens, 2048, 6, 8, 8, 1)] if draw.tokens else [(38, 50, 3, 3, 3, 1), (1400, 3, 3, 2, 2, 128)]
    ):
        ids = draw.integers(-1, ranks * per_rank, tokens, k)
        table = torch.randperm(ranks * per_rank, device=draw.device)
        layout, places = ExpertLayout(ranks, per_rank, table), table[ids].masked_fill(ids < 0, -1)
        x, weights = draw.normal(tokens, width, grad=False), draw.normal(tokens, k, grad=False)
        rows = int(counts_of(places, layout)[:, -1].sum())
        yield Case(f"send {tokens} tokens", send, sent, (x, weights, ids, places, layout, rows))
        arrived = places[(places // per_rank == 1).any(1)]
        senders = arrived.tensor_split([0] * (ranks - 2) + [len(arrived) // 9])
        counts = torch.stack([counts_of(from_one, layout)[1] for from_one in senders]).int()
        inputs = arrived, ExpertLayout(ranks, per_rank), counts, align
        yield Case(f"receive {len(arrived)} tokens", receive, received, inputs, exact=True)


def split_cases(draw: Draw) -> Iterator[Case]:
    """All ranks' ids at once. Each must reach its own expert, and the busiest rank have what planning says is least."""

    def operator(ids: Tensor, counts: Tensor, slots: Slots) -> tuple[Tensor, Tensor]:
        ranks, seen = len(ids), counts.new_empty(counts.shape[1] + slots.spare)
        chosen = torch.stack([split_assignments(ids[rank], counts, slots, rank, seen) for rank in range(ranks)])
        chosen = chosen.clamp(-1, slots.held.size - 1)  # When kernels are only compiled, it is left unwritten.
        served = F.one_hot(chosen // slots.held.shape[1] + 1, ranks + 1).flatten(0, -2).sum(0)[1:]
        return F.pad(slots.experts.flatten(), (0, 1), value=-1)[chosen], served.max()

    def definition(ids: Tensor, counts: Tensor, slots: Slots) -> tuple[Tensor, Tensor]:
        return ids, ids.new_tensor(best_split(counts.sum(0, keepdim=True).cpu().numpy(), slots.held).max())

    for ranks, homes, spare, tokens in [(64, 4, 1, draw.tokens)] if draw.tokens else [(3, 2, 2, 37), (2, 3, 1, 0)]:
        experts = torch.arange(ranks * homes).view(ranks, homes)
        held = torch.cat([experts, experts.roll(1, 0)[:, :spare]], 1).numpy()
        ids = torch.minimum(*draw.integers(-1, ranks * homes, 2, ranks, tokens, 2))  # Low ids are likelier.
        counts = (ids.flatten(1)[:, :, None] == experts.flatten().to(draw.device)).sum(1).int()
        inputs = ids, counts, make_slots(held, spare, draw.device)
        yield Case(f"{ranks} ranks, {spare} spare, {tokens} tokens", operator, definition, inputs)
