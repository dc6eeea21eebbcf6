"""The best split of a batch among copies, by SciPy's linear-programming solver: the peer that ours is held to."""

import numpy as np
from hypothesis import strategies as st
from scipy.optimize import linprog


def least_peak(loads, held):
    """A variable for each slot's assignments, and one for the limit that every rank stays under."""
    ranks, slots = np.shape(held)
    of_expert = np.c_[np.arange(len(loads))[:, None] == np.ravel(held), np.zeros(len(loads))]
    of_rank = np.c_[np.kron(np.eye(ranks), np.ones(slots)), -np.ones(ranks)]
    solved = linprog(np.r_[np.zeros(ranks * slots), 1], of_rank, np.zeros(ranks), of_expert, loads)
    assert solved.success
    return solved.fun


def random_layer(seed, ranks, homes, spare, shape, skew, scale):
    """[ranks, homes + spare] experts, and [4, experts] loads in which some experts are dead."""
    random, experts = np.random.default_rng(seed), ranks * homes
    at_home, spare = random.permutation(experts).reshape(ranks, homes), min(spare, experts - homes)
    popularity = random.lognormal(0, skew, experts)
    copies = []
    for rank in range(ranks):
        others = np.roll(at_home, -rank, 0)[1:].ravel()  # The next rank's come first.
        order = {"ring": others, "random": random.permutation(others), "hot": others[np.argsort(-popularity[others])]}
        copies.append(order[shape][:spare])
    loads = popularity * random.lognormal(0, 0.5, (4, experts)) * (random.random((4, experts)) > 0.1)
    return np.c_[at_home, copies], np.rint(loads * scale).astype(np.int64)


LAYERS = st.builds(
    random_layer,
    seed=st.integers(0, 2**32),
    ranks=st.sampled_from([2, 3, 4, 8, 16, 64]),
    homes=st.sampled_from([1, 2, 4, 8]),
    spare=st.integers(1, 3),
    shape=st.sampled_from(["ring", "random", "hot"]),
    skew=st.sampled_from([0, 0.3, 2]),
    scale=st.sampled_from([1, 100, 100_000]),
)
