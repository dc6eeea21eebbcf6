"""Pack a layer's experts onto ranks, equally many on each. A packing is [ranks, slots] of expert ids."""

import numpy as np


def eplb(loads: np.ndarray, ranks: int, spare: int) -> np.ndarray:
    """EPLB's global policy: each spare slot goes to the expert with most load per replica, and all are then packed."""
    mean, replicas = loads.mean(0), np.ones(loads.shape[1], int)
    for _ in range(ranks * spare):
        replicas[(mean / replicas).argmax()] += 1
    experts = np.repeat(np.arange(len(mean)), replicas)
    return experts[by_mean((mean / replicas)[None, experts], ranks)]


def by_mean(loads: np.ndarray, ranks: int, groups: np.ndarray | None = None) -> np.ndarray:
    """EPLB's packing, without replicas: the heaviest expert first, each to the lightest rank with a free slot.

    `groups` is each expert's group. An expert then takes only a slot that its group has by default.
    """
    mean = loads.mean(0)
    groups = np.zeros(len(mean), int) if groups is None else groups
    expert_in_slot, totals = np.full(len(mean), -1), np.zeros(ranks)
    rank_of = np.arange(len(mean)) // (len(mean) // ranks)
    for expert in np.argsort(-mean, kind="stable"):
        is_open = (expert_in_slot < 0) & (groups == groups[expert])
        slot = np.where(is_open, totals[rank_of], np.inf).argmin()
        expert_in_slot[slot] = expert
        totals[rank_of[slot]] += mean[expert]
    return expert_in_slot.reshape(ranks, -1)


def by_covariance(
    layers: list[np.ndarray], weights: list[np.ndarray], ranks: int, rounds: int, groups: np.ndarray | None = None
) -> np.ndarray:
    """[layers, ranks, slots], from each layer's [batches, experts] loads and the [batches] weights of those."""
    pairs = list(zip(layers, weights, strict=True))
    start = np.stack([by_mean(loads * weight[:, None], ranks, groups) for loads, weight in pairs])
    return swap(np.stack([moments(loads, weight) for loads, weight in pairs]), start, rounds, groups)


def moments(loads: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """M such that wᵀ M w is the mean square by which the experts marked by w miss their even share of a batch.

    That is the square of their mean excess plus their variance, so it separates experts that surge together.
    """
    totals = loads.sum(1)
    excess = loads / np.maximum(totals, 1)[:, None] - 1 / loads.shape[1]
    return (excess * (weights * totals)[:, None]).T @ excess


def swap(moments: np.ndarray, start: np.ndarray, rounds: int, groups: np.ndarray | None = None) -> np.ndarray:
    """Lower Σ over ranks of wᵀ M w, where w marks a rank's experts, in all layers at once.

    This is tabu search: each round makes every layer's best swap, even a bad one, and bars the two experts from
    moving again for a few rounds. `moments` is [layers, experts, experts], and `start` [layers, ranks, slots].
    With `groups`, a label for each slot, only slots of one group swap.
    """
    layers, ranks, slots = start.shape
    experts, all_layers = ranks * slots, np.arange(layers)
    if ranks == 1 or slots == 1:
        return start
    # Index by slot: slot s belongs to rank s // slots, and a swap exchanges two slots' rows and columns.
    expert_in_slot = start.reshape(layers, experts).copy()
    m = np.stack([matrix[np.ix_(order, order)] for matrix, order in zip(moments, expert_in_slot, strict=True)])
    m = (m / np.maximum(np.abs(m).max((1, 2), keepdims=True), 1e-30)).astype(np.float32)
    rank_of = np.arange(experts) // slots
    other_group = False if groups is None else groups[:, None] != groups
    barred = np.where((rank_of[:, None] == rank_of) | other_group, np.inf, 0).astype(np.float32)
    # [layers, slot, rank]: M summed over that rank's experts.
    affinity = m.reshape(layers, experts, ranks, slots).sum(3)
    tabu_until = np.zeros((layers, experts))
    cost, lowest, best = np.zeros(layers), np.zeros(layers), expert_in_slot.copy()
    random = np.random.default_rng(0)
    for round_index in range(rounds):
        # Half of what a swap changes is due to each of its two moves.
        leaving = np.einsum("lii->li", m) - affinity[:, np.arange(experts), rank_of]
        half = np.repeat(
            affinity + np.where(tabu_until > round_index, np.inf, leaving).astype(np.float32)[:, :, None], slots, axis=2
        )
        half -= m
        change = half + half.transpose(0, 2, 1)
        change += barred
        i, j = np.divmod(change.reshape(layers, -1).argmin(1), experts)
        gain = change[all_layers, i, j]
        j = np.where(np.isfinite(gain), j, i)  # Where all swaps are barred, this one changes nothing.
        cost += np.where(np.isfinite(gain), gain, 0)
        difference = m[all_layers, j] - m[all_layers, i]
        affinity[all_layers, :, rank_of[i]] += difference
        affinity[all_layers, :, rank_of[j]] -= difference
        for array in (expert_in_slot, affinity, m, m.transpose(0, 2, 1)):
            array[all_layers, i], array[all_layers, j] = array[all_layers, j], array[all_layers, i]
        tabu_until[all_layers, i], tabu_until[all_layers, j] = (
            round_index + 2 + random.integers(0, experts // 8 + 2, (2, layers))
        )
        better = cost < lowest - 1e-7
        lowest[better], best[better] = cost[better], expert_in_slot[better]
    return best.reshape(start.shape)
