"""The split among copies in Triton: one program solves it, and then a program for each slot picks its assignments."""

import torch
import triton
import triton.language as tl
from torch import Tensor

SCANNED_IDS = 2048  # At once.


@triton.jit
def _search(shares: tl.tensor, holds: tl.tensor, reached: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The ranks with a path to free capacity, and the holdings that give and that take on the shortest paths."""
    role = tl.zeros_like(shares)  # 1 takes and -1 gives.
    seen = tl.sum(role, 1) > 0
    found = tl.max((holds & reached[None, :]).to(tl.int32), 1) > 0
    while tl.max(found.to(tl.int32)) > 0:
        role = tl.where(found[:, None] & holds, tl.where(reached[None, :], 1, tl.where(shares > 0, -1, 0)), role)
        seen |= found
        reached |= tl.min(role, 0) < 0
        found = (tl.max((holds & reached[None, :]).to(tl.int32), 1) > 0) & ~seen
    return reached, role < 0, role > 0


@triton.jit
def _push(offered: tl.tensor, takes: tl.tensor, excess: tl.tensor, free_capacity: tl.tensor) -> tl.tensor:
    """What each holding gains. An expert's takers fill up in turn, and share what is left evenly."""
    given = tl.minimum(tl.maximum(excess[None, :] - (tl.cumsum(offered, 0) - offered), 0), offered)
    moving, taker = tl.sum(given, 1), takes.to(tl.int32)
    wanted = free_capacity[None, :] * taker
    filled = tl.minimum(tl.maximum(moving[:, None] - (tl.cumsum(wanted, 1) - wanted), 0), wanted)
    left, takers = moving - tl.sum(filled, 1), tl.maximum(tl.sum(taker, 1), 1)
    spread = (left[:, None] + tl.cumsum(taker, 1) - taker) // takers[:, None]
    return filled + spread * taker - given


@triton.jit(do_not_specialize=["this_rank"])
def solve_split(
    counts: tl.tensor,
    experts: tl.tensor,
    shared: tl.tensor,
    slot_on_rank: tl.tensor,
    bounds: tl.tensor,
    seen: tl.tensor,
    this_rank: tl.tensor,
    RANKS: tl.constexpr,
    HOMES: tl.constexpr,
    SPARE: tl.constexpr,
    RANK_BLOCK: tl.constexpr,
    HOME_BLOCK: tl.constexpr,
    SHARED_BLOCK: tl.constexpr,
) -> None:
    """Matrices are [experts that have copies, ranks]. The steps are those of `planning/split.py`."""
    rank, home, row = tl.arange(0, RANK_BLOCK), tl.arange(0, HOME_BLOCK), tl.arange(0, SHARED_BLOCK)
    real = rank < RANKS
    at_home = real[:, None] & (home[None, :] < HOMES)
    home_expert = tl.load(experts + rank[:, None] * (HOMES + SPARE) + home[None, :], at_home, 0)
    shared_expert = tl.load(shared + row, row < RANKS * SPARE, -1)
    home_loads, demand, sent_earlier = tl.zeros_like(home_expert), tl.zeros_like(row), tl.zeros_like(row)
    for sender in range(RANKS):
        home_loads += tl.load(counts + sender * RANKS * HOMES + home_expert, at_home, 0)
        sent = tl.load(counts + sender * RANKS * HOMES + shared_expert, shared_expert >= 0, 0)
        demand += sent
        sent_earlier += tl.where(sender < this_rank, sent, 0)
    tl.store(seen + home_expert, home_loads, at_home)

    table, inside = slot_on_rank + row[:, None] * RANKS + rank[None, :], (shared_expert[:, None] >= 0) & real[None, :]
    slot = tl.load(table, inside, -1)
    holds = slot >= 0
    shares = tl.where(holds & (slot < HOMES), demand[:, None], 0)
    load = tl.sum(home_loads, 1)
    limit = tl.maximum(tl.max(load - tl.sum(shares, 0)), tl.cdiv(tl.sum(load), RANKS))
    while tl.max(load) > limit:
        reached, gives, takes = _search(shares, holds, load < limit)
        stuck = (real & ~reached).to(tl.int32)
        unavoidable = tl.cdiv(tl.sum(load * stuck), tl.maximum(tl.sum(stuck), 1))
        if unavoidable > limit:
            limit = unavoidable
        else:
            moves = _push(tl.where(gives, shares, 0), takes, load - limit, tl.maximum(limit - load, 0))
            shares += moves
            load += tl.sum(moves, 0)

    slot = tl.load(table, inside, -1)  # Again, so that it takes no registers during the loop.
    is_copy = slot >= HOMES
    taken = tl.where(is_copy, shares, 0)
    begin = tl.where(is_copy, tl.cumsum(taken, 1) - taken, tl.sum(taken, 1)[:, None]) - sent_earlier[:, None]
    bound = bounds + (rank[None, :] * (HOMES + SPARE) + slot) * 2
    tl.store(bound, begin, slot >= 0)
    tl.store(bound + 1, begin + shares, slot >= 0)
    tl.store(seen + RANKS * HOMES + slot - HOMES, shares, is_copy & (rank[None, :] == this_rank))


@triton.jit
def assign_slots(
    ids: tl.tensor, experts: tl.tensor, bounds: tl.tensor, chosen: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr
) -> None:
    slot = tl.program_id(0)
    expert, begin, end = tl.load(experts + slot), tl.load(bounds + 2 * slot), tl.load(bounds + 2 * slot + 1)
    passed = 0
    for first in range(0, size, BLOCK):
        index = first + tl.arange(0, BLOCK)
        chosen_expert = tl.load(ids + index, index < size, -1)
        hits = (chosen_expert == expert).to(tl.int32)
        ordinal = passed + tl.cumsum(hits, 0) - 1
        takes = (hits > 0) & (ordinal >= begin) & (ordinal < end)
        empty = (chosen_expert < 0) & (index < tl.where(slot == 0, size, 0))  # The first program also has these.
        tl.store(chosen + index, tl.where(takes, slot, -1), takes | empty)
        passed += tl.sum(hits)


def split_assignments(
    expert_ids: Tensor, counts: Tensor, experts: Tensor, shared: Tensor, slot_on_rank: Tensor, bounds: Tensor,
    spare: int, rank: int, seen: Tensor,
) -> Tensor:  # fmt: skip
    """The four tables are those of `split.Slots`."""
    ranks, per_rank = experts.shape
    homes = per_rank - spare
    blocks = [1 << (size - 1).bit_length() for size in (ranks, homes, ranks * spare)]
    warps = min(max(blocks[0] * blocks[2] // 256, 1), 16)
    tables = experts, shared, slot_on_rank, bounds
    solve_split[1,](counts, *tables, seen, rank, ranks, homes, spare, *blocks, num_warps=warps)
    ids = expert_ids.contiguous()
    chosen = torch.empty_like(ids)
    assign_slots[ranks * per_rank,](ids, experts, bounds, chosen, ids.numel(), SCANNED_IDS)
    return chosen
