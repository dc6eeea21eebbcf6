"""Send each assignment to its expert's home or to one of its copies, so that the busiest rank has least.

A slot is one instance of an expert on a rank, and has the number rank × slots per rank + its index there. Every rank
works the same split out of all ranks' counts, in whole numbers. `planning/split.py` has the method.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from moescope.planning.split import home_ranks, taken_by_copies
from moescope.trainer.operators.libraries import use_triton

NO_END = 2**31 - 1


@dataclass(frozen=True, slots=True)
class Slots:
    """Which expert each slot of a layer holds. The tensors are int32, for the kernels."""

    held: np.ndarray  # [ranks, slots per rank]: a rank's homes, then its `spare` copies.
    spare: int
    experts: Tensor  # `held` on the device.
    shared: Tensor  # [ranks × spare]: the experts that have copies in rising order, then -1.
    slot_on_rank: Tensor  # [ranks × spare, ranks]: each such expert's index on each rank, or -1.
    bounds: Tensor  # [ranks, slots per rank, 2]: which of this rank's assignments to its expert a slot takes.


def make_slots(held: np.ndarray, spare: int, device: torch.device) -> Slots:
    ranks, per_rank = held.shape
    copied = np.unique(held[:, -spare:])
    shared = np.r_[copied, np.full(ranks * spare - len(copied), -1)]
    matches = shared[:, None, None] == held
    slot_on_rank = np.where(matches.any(2), matches.argmax(2), -1)
    bounds = np.tile([0, NO_END], (ranks, per_rank, 1))
    tables = (torch.tensor(table, dtype=torch.int32, device=device) for table in (held, shared, slot_on_rank, bounds))
    return Slots(held, spare, *tables)


def split_assignments(expert_ids: Tensor, counts: Tensor, slots: Slots, rank: int, seen: Tensor) -> Tensor:
    """The slot for each of this rank's [tokens, k] `expert_ids`, given every rank's [ranks, experts] `counts`.

    An empty -1 stays. `seen` is filled with the batch's [experts] loads, then with what this rank's copies take.
    """
    if use_triton(expert_ids):
        from moescope.trainer.operators import split_kernel

        tables = slots.experts, slots.shared, slots.slot_on_rank, slots.bounds
        return split_kernel.split_assignments(expert_ids, counts, *tables, slots.spare, rank, seen)
    return reference_split_assignments(expert_ids, counts, slots, rank, seen)


def reference_split_assignments(expert_ids: Tensor, counts: Tensor, slots: Slots, rank: int, seen: Tensor) -> Tensor:
    held, by_sender = slots.held, counts.cpu().numpy()
    loads, sent_earlier = by_sender.sum(0), by_sender[:rank].sum(0)
    copied, copy_ranks, (taken,) = taken_by_copies(loads[None], held)
    slot_of = np.full((len(loads), len(held)), -1)
    slot_of[held, np.arange(len(held))[:, None]] = np.arange(held.size).reshape(held.shape)
    home_slots = slot_of[np.arange(len(loads)), home_ranks(held)]

    ids = expert_ids.flatten()
    chosen = ids.new_tensor([*home_slots.tolist(), -1])[ids]
    passed = -sent_earlier  # How many of this rank's assignments to each expert have gone to its copies.
    for expert, copy_rank, count in zip(copied.tolist(), copy_ranks.tolist(), taken.tolist(), strict=True):
        begin, end = max(passed[expert], 0), max(passed[expert] + count, 0)
        chosen[(ids == expert).nonzero()[begin:end]] = int(slot_of[expert, copy_rank])
        passed[expert] += count

    here = dict(zip(copied[copy_ranks == rank].tolist(), taken[copy_ranks == rank].tolist(), strict=True))
    seen.copy_(torch.tensor([*loads.tolist(), *(here[expert] for expert in held[rank, -slots.spare :].tolist())]))
    return chosen.view(expert_ids.shape)
