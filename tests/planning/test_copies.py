"""The split of a batch among copies, and the choice of the copies."""

import numpy as np
import pytest
from hypothesis import given, settings

from moescope.planning.config import load_config
from moescope.planning.copies import choose_copies, copy_bytes, forecast, ring
from moescope.planning.split import best_split, even_split, taken_by_copies
from tests.linear_programme import LAYERS, least_peak

HOMES, ONE_NODE = np.arange(32).reshape(8, 4), np.zeros(8, int)


@settings(max_examples=80, derandomize=True, deadline=None)
@given(LAYERS)
def test_the_split_is_the_solvers_optimum_rounded_up_to_a_whole_assignment(layer):
    held, loads = layer
    for batch, served in zip(loads, best_split(loads, held), strict=True):
        optimum = least_peak(batch, held)
        assert served.sum() == batch.sum()
        assert optimum * (1 - 1e-7) <= served.max() < optimum * (1 + 1e-7) + 1
        assert optimum < 50 or served.max() <= 1.02 * optimum


def test_load_passes_along_a_chain_of_ranks():
    held, loads = np.array([[0, 2], [1, 0], [2, 1]]), np.array([[60, 30, 0]])
    assert best_split(loads, held).tolist() == [[30, 30, 30]]
    assert even_split(loads, held).tolist() == [[30, 45, 15]]
    experts, ranks, taken = taken_by_copies(loads, held)
    assert (experts.tolist(), ranks.tolist(), taken.tolist()) == ([0, 1, 2], [1, 2, 0], [[30, 30, 0]])


def test_an_even_batch_stays_at_home():
    assert not taken_by_copies(np.full((1, 32), 7), np.c_[HOMES, np.roll(HOMES[:, :2], 1, 0)])[2].any()


@pytest.mark.parametrize(("ranks", "homes", "spare"), [(2, 4, 4), (3, 1, 2), (4, 2, 5), (16, 2, 2)])
@pytest.mark.parametrize("node", [1, 3, 8])
def test_a_rank_only_copies_what_it_lacks(ranks, homes, spare, node):
    at_home, nodes = np.arange(ranks * homes).reshape(ranks, homes), np.arange(ranks) // node
    for loads in (np.zeros((3, at_home.size)), np.random.default_rng(0).integers(0, 9, (5, at_home.size)) ** 3):
        copies = choose_copies(forecast(loads), at_home, spare, nodes)
        assert [len(set(held)) for held in np.c_[at_home, copies]] == [homes + spare] * ranks


def test_copies_follow_an_expert_that_outweighs_several_ranks_and_then_stay():
    loads, first = np.full((1, 32), 100), ring(HOMES, 1, ONE_NODE, np.zeros(32))
    loads[0, 14] = 3100
    copies = choose_copies(forecast(loads), HOMES, 1, ONE_NODE, first)
    assert least_peak(loads[0], np.c_[HOMES, first]) > 3100
    assert least_peak(loads[0], np.c_[HOMES, copies]) == pytest.approx(loads.sum() / 8)
    assert choose_copies(forecast(loads + 3), HOMES, 1, ONE_NODE, copies) is copies


def test_copies_stay_in_the_node_unless_the_nodes_themselves_are_uneven():
    nodes, loads = np.arange(8) // 4, np.full((1, 32), 100)
    loads[0, [1, 21]] = 200
    assert (choose_copies(forecast(loads), HOMES, 1, nodes)[:, 0] // 16 == nodes).all()
    assert (choose_copies(forecast(loads), HOMES, 1, ONE_NODE)[:, 0] // 16 != nodes).any()
    loads[0, [1, 21]] = 2500, 100
    copies = choose_copies(forecast(loads), HOMES, 1, nodes)
    assert copies[4:, 0].tolist() == [1] * 4


def test_a_copy_of_deepseek_v2_lites_expert_is_three_matrices():
    assert copy_bytes(load_config("deepseek-v2-lite").model, "bf16") == (3 * 2048 * 1408 * 2, 3 * 2048 * 1408 * 4)
