"""Copy tokens into rows that are sorted by group (a rank or an expert), and sum the rows back.

A token has k slots, each naming a group, or -1 for none. dispatch.py works out the order. Both directions read through
an index and write each row once, so there are no atomics and a GPU's result is the same every time.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moescope.instrumentation.torch_private import apply_function
from moescope.trainer.operators.custom import custom_op
from moescope.trainer.operators.libraries import use_triton


class Permutation(NamedTuple):
    slots: Tensor  # [tokens, k]: the row that each slot goes to, or -1.
    sources: Tensor  # [rows]: the slot, as token × k + j, that each row comes from, or -1 in padding.


def scatter(tokens: Tensor, weights: Tensor, order: Permutation) -> tuple[Tensor, Tensor]:
    """[tokens, width] and [tokens, k] to [rows, width] and [rows]: each slot's token and weight, or zeros."""
    return apply_function(_Scatter, tokens, weights, *order)


def gather(rows: Tensor, order: Permutation) -> Tensor:
    """[rows, width] to [tokens, width]: the sum of each token's rows. The experts have applied the weights."""
    return apply_function(_Gather, rows, *order)


def reference_scatter(tokens: Tensor, sources: Tensor, k: int) -> Tensor:
    if not len(tokens):
        return tokens.new_zeros(len(sources), tokens.shape[1])
    rows = tokens.index_select(0, sources.clamp(min=0) // k)
    return rows.index_fill_(0, (sources < 0).nonzero().squeeze(1), 0)


def reference_gather(rows: Tensor, slots: Tensor) -> Tensor:
    filled = slots >= 0
    indices, starts = slots[filled], F.pad(filled.sum(1).cumsum(0), (1, 0))[:-1]
    return F.embedding_bag(indices, rows.float(), starts, mode="sum").to(rows.dtype)


def _take_or_zero(values: Tensor, indices: Tensor) -> Tensor:
    """An index of -1 finds a zero that is added at the end."""
    return F.pad(values.flatten(), (0, 1))[indices]


@custom_op("scatter_tokens", lambda tokens, sources, k: tokens.new_empty(sources.shape[0], tokens.shape[1]))
def scatter_tokens(tokens: Tensor, sources: Tensor, k: int) -> Tensor:
    """The rows of `scatter`, with no autograd."""
    if use_triton(tokens):
        from moescope.trainer.operators import permute_kernel

        return permute_kernel.scatter(tokens, sources, k)
    return reference_scatter(tokens, sources, k)


@custom_op("gather_tokens", lambda rows, slots: rows.new_empty(slots.shape[0], rows.shape[1]))
def gather_tokens(rows: Tensor, slots: Tensor) -> Tensor:
    """`gather` with no autograd. It and `scatter_tokens` are each other's gradient."""
    if use_triton(rows):
        from moescope.trainer.operators import permute_kernel

        return permute_kernel.gather(rows, slots)
    return reference_gather(rows, slots)


@custom_op(
    "scatter_weighted_tokens",
    lambda tokens, weights, sources: (
        tokens.new_empty(sources.shape[0], tokens.shape[1]),
        weights.new_empty(sources.shape),
    ),
)
def scatter_forward(tokens: Tensor, weights: Tensor, sources: Tensor) -> tuple[Tensor, Tensor]:
    if use_triton(tokens):
        from moescope.trainer.operators import permute_kernel

        return permute_kernel.scatter_weighted(tokens, weights, sources)
    return reference_scatter(tokens, sources, weights.shape[1]), _take_or_zero(weights, sources)


@custom_op("scatter_tokens_backward", lambda *_: None, mutates=("d_tokens", "d_weights"))
def scatter_backward(d_rows: Tensor, d_row_weights: Tensor, slots: Tensor, d_tokens: Tensor, d_weights: Tensor) -> None:
    """Fills `d_tokens` and `d_weights`, which may be columns of one message."""
    if use_triton(d_rows):
        from moescope.trainer.operators import permute_kernel

        permute_kernel.scatter_backward(d_rows, d_row_weights, slots, d_tokens, d_weights)
    else:
        d_tokens.copy_(reference_gather(d_rows, slots))
        d_weights.copy_(_take_or_zero(d_row_weights, slots))


class _Scatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weights: Tensor, slots: Tensor, sources: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(slots)
        return scatter_forward(tokens, weights, sources)

    @staticmethod
    def backward(ctx: Any, d_rows: Tensor, d_row_weights: Tensor) -> tuple[Tensor | None, ...]:
        (slots,) = ctx.saved_tensors
        d_tokens, d_weights = d_rows.new_empty(slots.shape[0], d_rows.shape[1]), d_row_weights.new_empty(slots.shape)
        scatter_backward(d_rows, d_row_weights, slots, d_tokens, d_weights)
        return d_tokens, d_weights, None, None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, slots: Tensor, sources: Tensor) -> Tensor:
        ctx.save_for_backward(sources)
        ctx.k = slots.shape[1]
        return gather_tokens(rows, slots)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return scatter_tokens(grad, ctx.saved_tensors[0], ctx.k), None, None
