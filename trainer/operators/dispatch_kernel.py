"""The dispatch's preparation in Triton.

A program has one expert or one rank, and scans the tokens' ids, which fit in the L2 cache. So the order needs no
atomics and no radix sort, and is the same every time.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from moescope.trainer.operators.grids import cdiv, next_power_of_2
from moescope.trainer.operators.permute import Permutation
from moescope.trainer.operators.permute_kernel import _copy_rows, tile

SCANNED_SLOTS = 2048  # At once.


@triton.jit
def _load_places(ids: tl.tensor, expert_to_place: tl.tensor, inside: tl.tensor) -> tl.tensor:
    place = tl.load(ids, inside, -1).to(tl.int32)
    if expert_to_place is not None:
        place = tl.load(expert_to_place + place, place >= 0, -1).to(tl.int32)
    return place


@triton.jit
def count_experts_by_rank(
    ids: tl.tensor,
    expert_to_place: tl.tensor,
    counts: tl.tensor,
    tokens: tl.tensor,
    PER_RANK: tl.constexpr,
    K: tl.constexpr,
    TOKENS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    column, rank = tl.program_id(0), tl.program_id(1)
    slot, totals = tl.arange(0, SLOTS)[None, :], tl.zeros((TOKENS,), tl.int32)
    for first in range(0, tokens, TOKENS):
        token = first + tl.arange(0, TOKENS)[:, None]
        local = _load_places(ids + token * K + slot, expert_to_place, (token < tokens) & (slot < K)) - rank * PER_RANK
        if column < PER_RANK:
            totals += tl.sum((local == column).to(tl.int32), 1)
        else:
            totals += tl.max(((local >= 0) & (local < PER_RANK)).to(tl.int32), 1)
    tl.store(counts + rank * (PER_RANK + 1) + column, tl.sum(totals))


@triton.jit
def sort_tokens_by_rank(
    ids: tl.tensor,
    expert_to_place: tl.tensor,
    counts: tl.tensor,
    slots: tl.tensor,
    sources: tl.tensor,
    tokens: tl.tensor,
    RANKS: tl.constexpr,
    PER_RANK: tl.constexpr,
    K: tl.constexpr,
    TOKENS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    rank, ranks, slot = tl.program_id(0), tl.arange(0, RANKS), tl.arange(0, SLOTS)[None, :]
    next_row = tl.sum(tl.load(counts + ranks * (PER_RANK + 1) + PER_RANK, ranks < rank, 0))
    for first in range(0, tokens, TOKENS):
        token = first + tl.arange(0, TOKENS)
        at, inside = token[:, None] * K + slot, (token[:, None] < tokens) & (slot < K)
        place = _load_places(ids + at, expert_to_place, inside)
        here = (place >= rank * PER_RANK) & (place < (rank + 1) * PER_RANK)
        first_slot = tl.min(tl.where(here, slot, K), 1)
        travels = (first_slot < K).to(tl.int32)
        row = next_row + tl.cumsum(travels, 0) - 1
        tl.store(sources + row, token * K + first_slot, first_slot < K)
        writes = inside & (tl.maximum(place, 0) // PER_RANK == rank)  # The first program also has the empty slots.
        tl.store(slots + at, tl.where(slot == first_slot[:, None], row[:, None], -1), writes)
        next_row += tl.sum(travels)


@triton.jit
def sort_tokens_by_expert(
    ids: tl.tensor,
    expert_to_place: tl.tensor,
    counts: tl.tensor,
    slots: tl.tensor,
    sources: tl.tensor,
    group_ends: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    FIRST_PLACE: tl.constexpr,
    STRIDE: tl.constexpr,
    ALIGN: tl.constexpr,
    SENDERS: tl.constexpr,
    EXPERTS: tl.constexpr,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program orders one sender's assignments to one expert. The counts tell it where they come from and go to."""
    expert, sender = tl.program_id(0), tl.program_id(1)
    per_rank, last_sender = tl.num_programs(0), tl.num_programs(1) - 1
    senders, experts = tl.arange(0, SENDERS), tl.arange(0, EXPERTS)
    cell = senders[:, None] * (per_rank + 1) + experts[None, :]
    table = tl.load(counts + cell, (senders[:, None] <= last_sender) & (experts[None, :] < per_rank), 0)
    sizes = (tl.sum(table, 0) + (ALIGN - 1)) // ALIGN * ALIGN
    earlier = tl.where((senders[:, None] < sender) & (experts[None, :] == expert), table, 0)
    next_row = tl.sum(tl.where(experts < expert, sizes, 0)) + tl.sum(earlier)

    sent = tl.load(counts + senders * (per_rank + 1) + per_rank, senders <= sender, 0)
    stop = tl.where(sender == last_sender, tokens, tl.sum(sent)) * K
    for first in range(tl.sum(tl.where(senders < sender, sent, 0)) * K, stop, BLOCK):
        slot = first + tl.arange(0, BLOCK)
        address = ids + (slot // K).to(tl.int64) * STRIDE + slot % K
        local = _load_places(address, expert_to_place, slot < stop) - FIRST_PLACE
        here = local == expert
        row = next_row + tl.cumsum(here.to(tl.int32), 0) - 1
        tl.store(sources + row, slot, here)
        writer = tl.where((local >= 0) & (local < per_rank), local, 0)  # The first program also has all other slots.
        tl.store(slots + slot, tl.where(here, row, -1), (slot < stop) & (writer == expert))
        next_row += tl.sum(here.to(tl.int32))

    if sender == last_sender:
        end = tl.where(expert == per_rank - 1, rows, tl.sum(tl.where(experts <= expert, sizes, 0)))
        tl.store(group_ends + expert, end)
        for first in range(next_row, end, BLOCK):
            padding = first + tl.arange(0, BLOCK)
            tl.store(sources + padding, -1, padding < end)


@triton.jit
def scatter_messages(
    tokens: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    expert_to_place: tl.tensor,
    sources: tl.tensor,
    message: tl.tensor,
    rows: tl.tensor,
    STRIDE: tl.constexpr,
    OFFSET: tl.constexpr,
    K: tl.constexpr,
    SLOTS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, slot = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, SLOTS)[None, :]
    token = tl.load(sources + row, row < rows, 0) // K
    _copy_rows(tokens + token * WIDTH, message + row * STRIDE, row < rows, row < rows, WIDTH, COLUMNS)
    routes, inside = (message + row * STRIDE).to(tl.pointer_type(tl.float32)) + OFFSET + slot, (row < rows) & (slot < K)
    tl.store(routes, tl.load(weights + token * K + slot, inside).to(tl.float32), inside)
    tl.store(routes + K, _load_places(ids + token * K + slot, expert_to_place, inside).to(tl.float32), inside)


@triton.jit
def gather_messages(
    d_message: tl.tensor,
    slots: tl.tensor,
    d_tokens: tl.tensor,
    d_weights: tl.tensor,
    tokens: tl.tensor,
    STRIDE: tl.constexpr,
    OFFSET: tl.constexpr,
    K: tl.constexpr,
    SLOTS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, slot = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, SLOTS)[None, :]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    has_weights = slot < tl.where(tl.program_id(1) == 0, K, 0)
    total, weights_total = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, SLOTS), tl.float32)
    for j in range(K):
        row = tl.load(slots + token * K + j, token < tokens, -1)
        start = d_message + row * STRIDE
        total += tl.load(start + column, (row >= 0) & (column < WIDTH), 0.0).to(tl.float32)
        weights_total += tl.load(start.to(tl.pointer_type(tl.float32)) + OFFSET + slot, (row >= 0) & has_weights, 0.0)
    tl.store(d_tokens + token * WIDTH + column, total, (token < tokens) & (column < WIDTH))
    tl.store(d_weights + token * K + slot, weights_total, (token < tokens) & has_weights)


def count_by_rank(ids: Tensor, ranks: int, per_rank: int, expert_to_place: Tensor | None, counts: Tensor) -> None:
    (tokens, k), grid = ids.shape, (per_rank + 1, ranks)
    count_experts_by_rank[grid](ids.contiguous(), expert_to_place, counts, tokens, per_rank, k, *_scan(k))


def sort_by_rank(
    ids: Tensor, ranks: int, per_rank: int, expert_to_place: Tensor | None, counts: Tensor, rows: int
) -> Permutation:
    (tokens, k), order = ids.shape, _empty_order(ids, rows)
    sort_tokens_by_rank[ranks,](
        ids.contiguous(), expert_to_place, counts, *order, tokens, next_power_of_2(ranks), per_rank, k, *_scan(k)
    )
    return order


def sort_by_expert(
    ids: Tensor, expert_to_place: Tensor | None, first_place: int, counts: Tensor, rows: int, align: int
) -> tuple[Permutation, Tensor]:
    (tokens, k), senders, per_rank = ids.shape, counts.shape[0], counts.shape[1] - 1
    ids = ids if ids.stride(1) == 1 else ids.contiguous()
    order, group_ends = _empty_order(ids, rows), counts.new_empty(per_rank)
    sort_tokens_by_expert[per_rank, senders](
        ids, expert_to_place, counts, *order, group_ends, tokens, rows, first_place, ids.stride(0), align,
        next_power_of_2(senders), next_power_of_2(per_rank), k, SCANNED_SLOTS, num_warps=8,
    )  # fmt: skip
    return order, group_ends


def pack(
    tokens: Tensor, weights: Tensor, ids: Tensor, expert_to_place: Tensor | None, sources: Tensor, message: Tensor,
    offset: int,
) -> None:  # fmt: skip
    (rows, stride), width, k = message.shape, tokens.shape[1], ids.shape[1]
    block = tile(width)
    scatter_messages[cdiv(rows, block[0]),](
        tokens.contiguous(), weights.contiguous(), ids.contiguous(), expert_to_place, sources, message, rows, stride,
        offset, k, next_power_of_2(k), width, *block,
    )  # fmt: skip


def pack_backward(d_message: Tensor, slots: Tensor, width: int, offset: int) -> tuple[Tensor, Tensor]:
    (tokens, k), block = slots.shape, tile(width)
    d_tokens, d_weights = d_message.new_empty(tokens, width), d_message.new_empty(tokens, k, dtype=torch.float32)
    gather_messages[cdiv(tokens, block[0]), cdiv(width, block[1])](
        d_message, slots, d_tokens, d_weights, tokens, d_message.shape[1], offset, k, next_power_of_2(k), width, *block
    )
    return d_tokens, d_weights


def _empty_order(ids: Tensor, rows: int) -> Permutation:
    return Permutation(ids.new_empty(*ids.shape, dtype=torch.int64), ids.new_empty(rows, dtype=torch.int64))


@cache
def _scan(k: int) -> tuple[int, int]:
    """The tokens and slots that a program scans at once."""
    slots = next_power_of_2(k)
    return max(SCANNED_SLOTS // slots, 1), slots
