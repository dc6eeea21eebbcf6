"""What all ranks together make of a batch, when each splits its own assignments."""

import numpy as np
import torch
from hypothesis import given, settings

from moescope.trainer.operators.split import make_slots, reference_split_assignments, split_assignments
from tests.linear_programme import LAYERS, least_peak, random_layer
from tests.trainer.operators.test_kernels import run_python


def routed(held, loads, tokens):
    """[ranks, tokens, 2] ids in proportion to the loads, some of them empty, and each rank's counts."""
    odds = np.r_[loads.mean() + 1, loads]
    ids = torch.tensor(np.random.default_rng(0).choice(len(odds), (len(held), tokens, 2), p=odds / odds.sum()) - 1)
    counts = torch.stack([(rank_ids.flatten() + 1).bincount(minlength=len(odds))[1:] for rank_ids in ids])
    return ids, counts.int(), held.shape[1] - len(loads) // len(held)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(LAYERS.filter(lambda layer: len(layer[0]) <= 16))
def test_every_assignment_reaches_its_own_expert_and_the_busiest_rank_is_within_2_percent_of_the_optimum(layer):
    held, (loads, *_) = layer
    ids, counts, spare = routed(held, loads, tokens=200)
    slots, seen = make_slots(held, spare, ids.device), counts.new_zeros(len(held), len(loads) + spare)
    chosen = torch.stack([split_assignments(ids[rank], counts, slots, rank, seen[rank]) for rank in range(len(held))])
    assert np.array_equal(np.r_[held.ravel(), -1][chosen], ids)
    served = np.bincount(chosen[chosen >= 0], minlength=held.size).reshape(held.shape)
    assert served.sum(1).max() <= 1.02 * least_peak(counts.sum(0).numpy(), held)
    assert np.array_equal(seen, np.c_[np.tile(counts.sum(0), (len(held), 1)), served[:, -spare:]])


def kernel_equals_reference():
    sizes = [(2, 4, 1, 1100), (3, 2, 2, 50), (8, 2, 1, 40), (5, 1, 3, 9), (12, 3, 2, 60), (2, 2, 2, 0)]
    for seed, (ranks, homes, spare, tokens) in enumerate(sizes):
        held, loads = random_layer(seed, ranks, homes, spare, ["hot", "random", "ring"][seed % 3], 0.7, 100)
        ids, counts, spare = routed(held, loads[0], tokens)
        slots, (seen, expected) = make_slots(held, spare, ids.device), counts.new_zeros(2, ranks * homes + spare)
        for rank in {seed % ranks, ranks - 1}:
            chosen = split_assignments(ids[rank], counts, slots, rank, seen)
            assert torch.equal(chosen, reference_split_assignments(ids[rank], counts, slots, rank, expected))
            assert torch.equal(seen, expected)
        assert slots.bounds[:, -1, 1].lt(2**31 - 1).all(), "the kernel did not run"


def test_the_kernel_gives_the_references_very_numbers():
    run_python("from tests.trainer.operators.test_split import *; kernel_equals_reference()", interpret=True)
