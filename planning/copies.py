"""Choosing which experts a layer's spare slots copy, for the batches to come.

`homes` is [ranks, experts / ranks] and `copies` [ranks, spare], both of expert ids. `nodes` is [ranks].
"""

from math import prod

import numpy as np

from moescope.planning.architecture import Architecture
from moescope.planning.counts import layer_shapes
from moescope.planning.split import best_split, home_ranks

SEARCH_SCENARIOS = 128  # The search uses this many scenarios, the first ones.
HELD_OUT_SCENARIOS = 512  # Its result is scored on the next ones, so that overfitting is not taken for a gain.
DEVIATION_FACTOR = 2.0  # Future batches are assumed to deviate from the mean this many times as far as past ones.
DRIFT = 0.2  # Relative noise on each expert's load. With only one batch seen, it is all the variation there is.
PASSES = 3
HYSTERESIS = 1.25  # A copy is replaced only by one whose gain is this many times its own.
CROSS_NODE_PENALTY = 0.1  # What a copy from another node must gain over a local one, as a share of a rank's load.
MIN_GAIN = 0.003  # In rank imbalance. A smaller one is noise of the scenarios.


def copy_bytes(arch: Architecture, precision: str) -> tuple[int, int]:
    """One copy's weights and its gradient. Each is sent once per step, and is held while its layer is in use."""
    shapes = layer_shapes(arch, arch.moe_layers[0])
    parameters = sum(prod(shape[1:]) for name, shape in shapes.items() if name.startswith("experts."))
    return parameters * (4 if precision == "fp32" else 2), parameters * 4


def forecast(
    loads: np.ndarray,
    weights: np.ndarray | None = None,
    pieces: np.ndarray | None = None,
    count: int = 2 * SEARCH_SCENARIOS,
) -> np.ndarray:
    """[count, experts]: each expert's share of batches that might come, given the [batches, experts] loads seen.

    `pieces` are the loads of short runs of tokens. There are many more of them than batches, and the experts that
    surge in one are those that surge on a new kind of text, so half of the scenarios are made from them.
    """
    random = np.random.default_rng(0)
    importance = loads.sum(1) * (1.0 if weights is None else weights)
    if not importance.any():
        return forecast(np.ones((1, loads.shape[1])), count=count)
    shares = loads / np.maximum(loads.sum(1, keepdims=True), 1)
    mean = np.average(shares, 0, importance)
    deviations = shares[_draw(importance, count, random)] - mean
    if pieces is not None and len(pieces) > len(loads):
        drawn = pieces[_draw(pieces.sum(1), count // 2, random)]
        bursts = drawn / drawn.sum(1, keepdims=True)
        bursts -= bursts.mean(0)
        deviations[::2] = bursts * deviations.std() / max(bursts.std(), 1e-12)
    return (
        mean
        + DEVIATION_FACTOR * (deviations - deviations.mean(0))
        + DRIFT * mean * _mirrored_noise(count, len(mean), random)
    )


def _draw(importance: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """Rows in proportion to their importance, at even spacing so that few repeat, and then shuffled."""
    marks = (np.arange(count) + 0.5) / count * importance.sum()
    return random.permutation(np.searchsorted(importance.cumsum(), marks))


def _mirrored_noise(count: int, experts: int, random: np.random.Generator) -> np.ndarray:
    noise = random.standard_normal((count // 2, experts))
    return np.stack([noise, -noise], 1).reshape(count, experts)


def expected_imbalance(scenarios: np.ndarray, held: np.ndarray) -> float:
    served = best_split(np.rint(scenarios[SEARCH_SCENARIOS:][:HELD_OUT_SCENARIOS].clip(0) * 1000 * len(held)), held)
    return float(served.max(1).sum() / served.mean(1).sum())


def worth_copying(scenarios: np.ndarray, spare: int) -> np.ndarray:
    """[experts]: a priority. A rank's only copy has to carry load. With more, it pays to cover the widest swings."""
    swings = scenarios.std(0)
    return swings if spare > 1 else swings + DEVIATION_FACTOR * scenarios.mean(0)


def ring(homes: np.ndarray, spare: int, nodes: np.ndarray, priority: np.ndarray) -> np.ndarray:
    """Each rank copies its neighbours' first experts by `priority`, so that load can pass all the way round a node."""
    home, times_copied = home_ranks(homes), np.zeros(homes.size)
    copies = np.zeros((len(homes), spare), int)
    for slot in range(spare):
        for rank in range(len(homes)):
            peers = np.flatnonzero(nodes == nodes[rank])
            if len(peers) == 1:
                peers = np.arange(len(homes))
            hop = 1 + 2 * slot % (len(peers) - 1)
            donor = peers[np.searchsorted(peers, rank) - hop]
            already_here = home == rank
            already_here[copies[rank, :slot]] = True
            order = np.lexsort((-priority, times_copied, home != donor, nodes[home] != nodes[rank], already_here))
            copies[rank, slot] = order[0]
            times_copied[order[0]] += 1
    return copies


def choose_copies(
    scenarios: np.ndarray,
    homes: np.ndarray,
    spare: int,
    nodes: np.ndarray,
    current: np.ndarray | None = None,
    within_nodes: bool = False,
) -> np.ndarray:
    """Start from the `current` copies, or a ring if that is better. Offer each slot to the expert that helps most.

    `within_nodes` is for a router that limits a token to some groups of experts, and so to some nodes. A rank then
    copies from another node only if its own has nothing left to copy.
    """
    best = ring(homes, spare, nodes, worth_copying(scenarios, spare))
    lowest = expected_imbalance(scenarios, np.hstack([homes, best]))
    if current is not None:
        current_imbalance = expected_imbalance(scenarios, np.hstack([homes, current]))
        if current_imbalance <= lowest + MIN_GAIN:
            best, lowest = current, current_imbalance
    if lowest <= 1 + MIN_GAIN:
        return best
    search = _CopySearch(scenarios, homes, best, nodes, within_nodes)
    for _ in range(PASSES):
        if not search.refill_slots():
            break
    gain = lowest - expected_imbalance(scenarios, np.hstack([homes, search.copies]))
    return search.copies if gain > MIN_GAIN else best


class _CopySearch:
    """Keeps a split of every scenario that is nearly the best, and updates it around each slot that changes.

    It lowers the sum of the ranks' squared loads. The split that minimises that also minimises the largest.
    """

    def __init__(
        self, scenarios: np.ndarray, homes: np.ndarray, copies: np.ndarray, nodes: np.ndarray, within_nodes: bool
    ) -> None:
        # Loads are shares of a batch, so no gain reaches a half.
        self.cross_node_cost = 0.5 if within_nodes else (CROSS_NODE_PENALTY / len(nodes)) ** 2
        self.copies, self.nodes, self.home = copies.copy(), nodes, home_ranks(homes)
        self.demand = np.ascontiguousarray(scenarios[:SEARCH_SCENARIOS].clip(0).T, np.float32)  # [experts, scenarios]
        self.load = self.demand[homes].sum(1)  # [ranks, scenarios]
        self.holds = self.home[:, None] == np.arange(len(homes))  # [experts, ranks]
        self.holds[copies, np.arange(len(homes))[:, None]] = True
        self.shares = np.zeros((*self.holds.shape, self.demand.shape[1]), np.float32)
        self.shares[np.arange(homes.size), self.home] = self.demand
        self.level = np.zeros_like(self.demand)  # The load of the ranks that serve an expert with copies.

    def refill_slots(self) -> bool:
        """Returns whether any copy changed."""
        before = self.copies.copy()
        for _ in range(3):
            for expert in np.unique(self.copies):
                self._level_out(expert)
        for slot, rank in np.ndindex(self.copies.T.shape):
            previous = int(self.copies[rank, slot])
            self.load[rank] -= self.shares[previous, rank]
            self.holds[previous, rank], self.shares[previous, rank] = False, 0
            self._level_out_around(previous, rank)
            gains = self._gains(rank)
            gains[previous] = gains[previous] * HYSTERESIS + 1e-12
            chosen = self.copies[rank, slot] = int(gains.argmax())
            self.holds[chosen, rank] = True
            self._level_out_around(chosen, rank)
        return not np.array_equal(before, self.copies)

    def _gains(self, rank: int) -> np.ndarray:
        """[experts]: how far a copy on this rank would lower the sum of squares."""
        holders = self.holds.sum(1, keepdims=True, dtype=np.float32)
        gap = np.maximum(np.where(holders > 1, self.level, self.load[self.home]) - self.load[rank], 0)
        moved = np.minimum(gap * (holders / (holders + 1)), self.demand)
        gains = (moved * (2 * gap - moved * (1 + 1 / holders))).mean(1)
        gains[self.nodes[self.home] != self.nodes[rank]] -= self.cross_node_cost
        return np.where(self.holds[:, rank], -1, gains)

    def _level_out_around(self, expert: int, rank: int) -> None:
        self._level_out(expert)
        neighbours = self.holds[:, [rank, self.home[expert]]].any(1) & (self.holds.sum(1) > 1)
        for neighbour in np.flatnonzero(neighbours).tolist():
            self._level_out(neighbour)

    def _level_out(self, expert: int) -> None:
        """Water-filling: spread an expert's assignments over its ranks, so that the least loaded rise to one level."""
        ranks = np.flatnonzero(self.holds[expert])
        rest = self.load[ranks] - self.shares[expert, ranks]
        levels = (np.sort(rest, 0).cumsum(0) + self.demand[expert]) / np.arange(1, len(ranks) + 1)[:, None]
        self.level[expert] = levels.min(0)
        self.shares[expert, ranks] = shares = np.maximum(self.level[expert] - rest, 0)
        self.load[ranks] = rest + shares
