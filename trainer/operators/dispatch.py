"""Prepare an all-to-all of tokens: count them, order them by rank and by expert, and pack them. No host sync.

A *place* is where an expert runs, numbered as rank × experts per rank + its index on that rank. A token has k slots,
each naming an expert, or -1 for none. Within a rank or an expert, rows keep the tokens' order.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moescope.instrumentation.torch_private import apply_function
from moescope.trainer.operators import permute
from moescope.trainer.operators.libraries import use_triton
from moescope.trainer.operators.permute import Permutation


class ExpertLayout(NamedTuple):
    ranks: int
    per_rank: int
    expert_to_place: Tensor | None = None  # None: an expert's id is its place.


def expert_layout(placed: list[list[int]], device: torch.device) -> ExpertLayout:
    """From the ids of each rank's experts."""
    experts = [expert for on_rank in placed for expert in on_rank]
    places = sorted(range(len(experts)), key=experts.__getitem__)
    table = None if places == list(range(len(places))) else torch.tensor(places, device=device)
    return ExpertLayout(len(placed), len(placed[0]), table)


def count(ids: Tensor, experts: int, pieces: int = 1) -> Tensor:
    """int32 [pieces, experts]: the assignments of each of `pieces` equal runs of tokens. bincount would sync."""
    shifted = ids.reshape(pieces, -1).long() + 1
    counts = shifted.new_zeros(pieces, experts + 1).scatter_add_(1, shifted, torch.ones_like(shifted))
    return counts[:, 1:].int()


def count_by_rank(ids: Tensor, layout: ExpertLayout, counts: Tensor) -> None:
    """Fill int32 [ranks, per_rank + 1]: the assignments of each of a rank's experts, then the tokens that go there."""
    if use_triton(ids):
        from moescope.trainer.operators import dispatch_kernel

        dispatch_kernel.count_by_rank(ids, *layout, counts)
    else:
        counts[:, :-1] = count(_places(ids, layout), layout.ranks * layout.per_rank).view(layout.ranks, -1)
        counts[:, -1] = count(_distinct_ranks(ids, layout), layout.ranks)[0]


def sort_by_rank(ids: Tensor, layout: ExpertLayout, counts: Tensor) -> Permutation:
    """One row for each token and rank that has any of its experts, from the first slot that names one.

    The host does not know the number of rows yet, so `sources` is sized for the most there can be. Cut it to size.
    """
    rows = ids.shape[0] * min(ids.shape[1], layout.ranks)
    if use_triton(ids):
        from moescope.trainer.operators import dispatch_kernel

        return dispatch_kernel.sort_by_rank(ids, *layout, counts, rows)
    return _reference_sort(_distinct_ranks(ids, layout), layout.ranks, rows, 1)[0]


def sort_by_expert(
    ids: Tensor, layout: ExpertLayout, rank: int, counts: Tensor, assignments: int, align: int
) -> tuple[Permutation, Tensor]:
    """One row for each slot that names an expert of this rank, and int32 [per_rank]: where each expert's rows end.

    `counts` has each sender's row of `count_by_rank`, and the tokens are in the senders' order. `assignments` is at
    least their sum. Each expert's rows are padded to a multiple of `align`. The rows are sized for the worst padding,
    and those left over pad the last expert's: no row is ever outside a group, where a GEMM would leave it unwritten.
    """
    rows, first = (assignments + layout.per_rank * (align - 1)) // align * align, rank * layout.per_rank
    if use_triton(ids):
        from moescope.trainer.operators import dispatch_kernel

        return dispatch_kernel.sort_by_expert(ids, layout.expert_to_place, first, counts, rows, align)
    local = _places(ids.long(), layout) - first
    return _reference_sort(
        local.masked_fill((local < 0) | (local >= layout.per_rank), -1), layout.per_rank, rows, align
    )


class Message(NamedTuple):
    """The columns of what travels: a token, then in fp32 its k weights and its k places, which fp32 holds exactly."""

    width: int
    k: int

    def empty(self, like: Tensor, rows: int) -> Tensor:
        return like.new_empty(rows, _padded(self.width) + _padded(8 * self.k // like.element_size()))

    def tokens(self, message: Tensor) -> Tensor:
        return message.narrow(1, 0, self.width)

    def weights(self, message: Tensor) -> Tensor:
        return message.view(torch.float32).narrow(1, self.offset(message), self.k)

    def places(self, message: Tensor) -> Tensor:
        return message.view(torch.float32).narrow(1, self.offset(message) + self.k, self.k)

    def offset(self, message: Tensor) -> int:
        """Where the weights begin, in columns of fp32."""
        return _padded(self.width) * message.element_size() // 4


def pack(tokens: Tensor, weights: Tensor, ids: Tensor, layout: ExpertLayout, sources: Tensor) -> Tensor:
    """The message for the rows of `sort_by_rank`."""
    columns = Message(tokens.shape[1], ids.shape[1])
    message = columns.empty(tokens, sources.shape[0])
    if use_triton(tokens):
        from moescope.trainer.operators import dispatch_kernel

        dispatch_kernel.pack(tokens, weights, ids, layout.expert_to_place, sources, message, columns.offset(message))
    else:
        token = sources // columns.k
        columns.tokens(message).copy_(tokens.index_select(0, token))
        columns.weights(message).copy_(weights.index_select(0, token))
        columns.places(message).copy_(_places(ids, layout).index_select(0, token))
    return message


def pack_backward(d_message: Tensor, slots: Tensor, columns: Message) -> tuple[Tensor, Tensor]:
    """The gradients of the tokens and of their weights: sums over the ranks that each went to."""
    if use_triton(d_message):
        from moescope.trainer.operators import dispatch_kernel

        return dispatch_kernel.pack_backward(d_message, slots, columns.width, columns.offset(d_message))
    d_tokens = permute.reference_gather(columns.tokens(d_message), slots)
    return d_tokens, permute.reference_gather(columns.weights(d_message), slots)


def unpack(message: Tensor, columns: Message, order: Permutation) -> tuple[Tensor, Tensor]:
    """`permute.scatter` of a message's tokens and weights. Its gradient is a message too, ready to travel back."""
    return apply_function(_Unpack, message, columns, *order)


class _Unpack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, message: Tensor, columns: Message, slots: Tensor, sources: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(slots)
        ctx.columns = columns
        return permute.scatter_forward(columns.tokens(message), columns.weights(message), sources)

    @staticmethod
    def backward(ctx: Any, d_rows: Tensor, d_row_weights: Tensor) -> tuple[Tensor | None, ...]:
        (slots,), columns = ctx.saved_tensors, ctx.columns
        d_message = columns.empty(d_rows, slots.shape[0])
        permute.scatter_backward(d_rows, d_row_weights, slots, columns.tokens(d_message), columns.weights(d_message))
        return d_message, None, None, None


def _padded(columns: int) -> int:
    """Rows then start on 16 bytes, so that a GPU can move them with its widest loads."""
    return -(-columns // 8) * 8


def _places(ids: Tensor, layout: ExpertLayout) -> Tensor:
    return ids if layout.expert_to_place is None else layout.expert_to_place[ids].masked_fill(ids < 0, -1)


def _distinct_ranks(ids: Tensor, layout: ExpertLayout) -> Tensor:
    """Each slot's rank, or -1 where an earlier slot has the same: a token travels once to a rank."""
    ranks = _places(ids, layout) // layout.per_rank
    return ranks.masked_fill((ranks.unsqueeze(2) == ranks.unsqueeze(1)).tril(-1).any(2), -1)


def _reference_sort(ids: Tensor, groups: int, rows: int, align: int) -> tuple[Permutation, Tensor]:
    counts = count(ids, groups)[0]
    sizes = (counts + (align - 1)) // align * align
    ends = sizes.cumsum(0, dtype=torch.int32)
    ends[-1] = rows
    group, order = (ids.flatten() % (groups + 1)).sort(stable=True)  # Empty slots sort last, as group `groups`.
    padding_before = F.pad((sizes - counts).cumsum(0), (1, 0))
    row = torch.where(group < groups, torch.arange(len(order), device=ids.device) + padding_before[group], -1)
    slots = torch.empty_like(order).scatter_(0, order, row)
    sources = order.new_full((rows + 1,), -1).scatter_(0, torch.where(row < 0, rows, row), order)
    return Permutation(slots.view(ids.shape), sources[:-1]), ends
