from hypothesis import given
from hypothesis import strategies as st

from moescope.planning.mesh import Mesh, zigzag

SIZES = st.integers(1, 4)


def test_ep_counts_fastest_and_pp_slowest():
    assert Mesh(pp=2, dp=3, cp=2, ep=4).position(24 + 2 * 8 + 0 * 4 + 3) == (1, 2, 0, 3)


@given(SIZES, SIZES, SIZES, SIZES, SIZES)
def test_each_sequence_goes_to_one_data_rank_with_the_same_neighbours(pp, dp, cp, ep, micro_batch):
    mesh, holders = Mesh(pp, dp, cp, ep), {}
    for rank in range(mesh.size):
        for microbatch in range(3):
            at = mesh.position(rank)
            holders.setdefault(mesh.rows(rank, microbatch, micro_batch), set()).add((at.dp, at.ep))
    assert holders.keys() == {range(n * micro_batch, (n + 1) * micro_batch) for n in range(3 * dp * ep)}
    assert all(len(ranks) == 1 for ranks in holders.values())


@given(st.integers(1, 8), SIZES)
def test_zigzag_gives_every_rank_the_same_causal_work(cp, block):
    held = [[position for part in zigzag(index, cp, 2 * cp * block) for position in part] for index in range(cp)]
    assert sorted(position for positions in held for position in positions) == list(range(2 * cp * block))
    assert len({sum(positions) for positions in held}) == 1
