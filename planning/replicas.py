"""Optimise the placement of experts together with their redundant copies, for our trainer."""

import numpy as np

from moescope.planning.copies import choose_copies, expected_imbalance, ring, worth_copying
from moescope.planning.split import home_ranks

ALTERNATIONS = 3
# Both are divided by the spare slots of a rank: the more there are, the more only the worst surges matter.
RESIDUAL_SWING = 0.8  # The part of a shared expert's swings that is taken to outlast the split.
SOFTNESS = 2.0  # Of the soft maximum over ranks, in standard deviations of a rank's load.


def for_best_split(scenarios: np.ndarray, spare: int, nodes: np.ndarray, rounds: int) -> np.ndarray:
    """[ranks, slots], for a trainer that splits each batch as well as it can: a rank's homes, and then its copies.

    The experts most worth copying are dealt out evenly and copied round a ring. The other experts' homes and the
    copies are then chosen in turn, each for the other as it stands.
    """
    priority = worth_copying(scenarios, spare)
    homes = _deal(priority, len(nodes))
    copies = ring(homes, spare, nodes, priority)
    tried = []
    for _ in range(ALTERNATIONS):
        homes = _move_homes(scenarios, homes, copies, rounds)
        previous, copies = copies, choose_copies(scenarios, homes, spare, nodes, copies)
        tried.append(np.hstack([homes, copies]))
        if np.array_equal(previous, copies):
            break
    return min(tried, key=lambda held: expected_imbalance(scenarios, held))


def _deal(priority: np.ndarray, ranks: int) -> np.ndarray:
    """The experts in order of priority, to the ranks forwards and then backwards."""
    rows = np.argsort(-priority, kind="stable").reshape(-1, ranks)
    rows[1::2] = rows[1::2, ::-1].copy()
    return rows.T


def _move_homes(scenarios: np.ndarray, homes: np.ndarray, copies: np.ndarray, rounds: int) -> np.ndarray:
    """Swap the homes of experts that have no copy, by tabu search, to lower Σ exp(load / temperature).

    The sum is over ranks and scenarios. A rank's term is a product with a factor for each expert, so one matrix
    product prices every swap.
    """
    held, home = np.hstack([homes, copies]), home_ranks(homes)
    holders = np.bincount(held.ravel())
    movable = np.flatnonzero(holders == 1)
    if len(np.unique(home[movable])) < 2:
        return homes
    mean = scenarios.mean(0)
    swings = (scenarios - mean) * np.where(holders > 1, RESIDUAL_SWING / copies.shape[1], 1)
    loads = ((mean + swings) / holders).T  # [experts, scenarios]
    least = np.abs(loads).max() * held.shape[1] / 300  # Keeps every product within a double's range.
    temperature = max(SOFTNESS / copies.shape[1] * loads[held].sum(1).std(1).mean(), least)
    factors = np.exp(loads / temperature)
    terms, factors, rank = factors[held].prod(1), factors[movable], home[movable]
    changes = np.empty((len(movable), len(movable)))  # In expert i's rank, if expert j takes its place.
    tabu_until, stale = np.zeros(len(movable)), np.ones(len(movable), bool)
    lowest, best = terms.sum(), rank.copy()
    random = np.random.default_rng(0)
    for round_index in range(rounds):
        changes[stale] = terms[rank[stale]] / factors[stale] @ factors.T - terms[rank[stale]].sum(1, keepdims=True)
        barred = (tabu_until > round_index)[:, None] | (tabu_until > round_index) | (rank[:, None] == rank)
        i, j = divmod(np.where(barred, np.inf, changes + changes.T).argmin(), len(movable))
        if barred[i, j]:
            continue
        terms[rank[i]] *= factors[j] / factors[i]
        terms[rank[j]] *= factors[i] / factors[j]
        rank[[i, j]] = rank[[j, i]]
        stale = (rank == rank[i]) | (rank == rank[j])
        tabu_until[[i, j]] = round_index + 2 + random.integers(0, len(movable) // 8 + 2, 2)
        if terms.sum() < lowest:
            lowest, best = terms.sum(), rank.copy()
    home[movable] = best
    return np.argsort(home, kind="stable").reshape(homes.shape)
