"""Splitting a batch's assignments among an expert's copies, so that the busiest rank has least.

This is the linear programme of DeepSeek's LPLB. It is also a flow problem, so push-relabel solves it exactly in whole
numbers. All assignments start at their expert's home, and a limit starts at a load that some rank cannot avoid. Then,
until no rank is over the limit:

1. Search outwards from the ranks that are under the limit. A rank is reached if it serves assignments of an expert
   that a rank reached earlier also holds.
2. The ranks that are never reached can pass nothing on. If their mean load is over the limit, it is the new limit.
3. Otherwise each rank passes its excess one step towards a rank that is under the limit.

The trainer's Triton kernel takes the same steps and gives the same numbers.

`held` is [ranks, slots] of expert ids, and names every expert. An expert's home is its lowest slot.
"""

import numpy as np

BATCHES_AT_ONCE = 1024


def best_split(loads: np.ndarray, held: np.ndarray) -> np.ndarray:
    """[batches, ranks]: the assignments that each rank serves, given [batches, experts] loads."""
    if held.size == loads.shape[1]:
        return loads[:, held].sum(2)
    network = _Network(held)
    served = [network.rank_loads(piece, network.split(piece)).T for piece in _pieces(loads)]
    return np.concatenate(served).astype(np.int64)


def even_split(loads: np.ndarray, held: np.ndarray) -> np.ndarray:
    """The same if each of an expert's slots takes an equal part, as EPLB assumes."""
    return (loads / np.bincount(held.ravel()))[:, held].sum(2)


def taken_by_copies(loads: np.ndarray, held: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each copy's expert and rank, sorted by both, and [batches, copies]: what the best split gives it.

    An expert's assignments in a batch are in order of sending rank and then of token. Its copies take theirs from
    the front, one after the other, and its home keeps the rest.
    """
    network = _Network(held)
    is_copy = ~network.is_home
    taken = np.concatenate([network.split(piece)[is_copy].T for piece in _pieces(loads)])
    return network.shared[network.expert[is_copy]], network.rank[is_copy], taken.astype(np.int64)


def home_ranks(held: np.ndarray) -> np.ndarray:
    """[experts]: the rank of each one's home."""
    return np.unique(held.T, return_index=True)[1] % len(held)


def _pieces(loads: np.ndarray) -> list[np.ndarray]:
    return np.split(loads, range(BATCHES_AT_ONCE, len(loads), BATCHES_AT_ONCE))


class _Network:
    """A holding is one rank's instance of an expert that has copies. They are sorted by expert, then by rank.

    Arrays are [holdings, batches] or [ranks, batches]. Sums over a rank's or an expert's holdings are matrix products,
    which doubles keep exact.
    """

    def __init__(self, held: np.ndarray) -> None:
        ranks = np.arange(len(held))
        is_shared = np.bincount(held.ravel()) > 1
        holds = np.zeros((len(is_shared), len(held)), bool)
        holds[held, ranks[:, None]] = True
        self.shared = np.flatnonzero(is_shared)
        self.expert, self.rank = np.nonzero(holds[self.shared])
        self.is_home = self.rank == home_ranks(held)[self.shared[self.expert]]
        self.unshared_by_rank = (holds.T & ~is_shared).astype(float)
        self.by_rank = (ranks[:, None] == self.rank).astype(float)
        self.by_expert = (np.arange(len(self.shared))[:, None] == self.expert).astype(float)
        self.earlier_on_rank = np.tril(self.rank[:, None] == self.rank, -1).astype(float)
        self.earlier_of_expert = np.tril(self.expert[:, None] == self.expert, -1).astype(float)

    def rank_loads(self, loads: np.ndarray, shares: np.ndarray) -> np.ndarray:
        return self.unshared_by_rank @ loads.T + self.by_rank @ shares

    def split(self, loads: np.ndarray) -> np.ndarray:
        """Each holding's assignments."""
        shares = loads.T[self.shared[self.expert]] * self.is_home[:, None].astype(float)
        load = self.rank_loads(loads, shares)
        limit = np.maximum((load - self.by_rank @ shares).max(0), np.ceil(load.sum(0) / len(load)))
        final, batches = np.empty_like(shares), np.arange(len(loads))
        while True:
            final[:, batches] = shares
            unfinished = load.max(0) > limit
            if not unfinished.any():
                return final
            batches, limit = batches[unfinished], limit[unfinished]
            shares, load = shares[:, unfinished], load[:, unfinished]
            reached, gives, takes = self._search(shares, load < limit)
            unavoidable = np.ceil((load * ~reached).sum(0) / np.maximum((~reached).sum(0), 1))
            excess = np.where(unavoidable > limit, 0, load - limit)
            moves = self._push(shares * gives, takes, excess, np.maximum(limit - load, 0))
            shares, load, limit = shares + moves, load + self.by_rank @ moves, np.maximum(limit, unavoidable)

    def _search(self, shares: np.ndarray, reached: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The ranks with a path to free capacity, and the holdings that give and that take on the shortest paths."""
        gives, takes, seen = np.zeros((3, *shares.shape), bool)
        while True:
            nearer = reached[self.rank]
            found = (self.by_expert @ nearer > 0)[self.expert] & ~seen
            if not found.any():
                return reached, gives, takes
            seen |= found
            takes |= found & nearer
            gives |= found & ~nearer & (shares > 0)
            reached = reached | (self.by_rank @ gives > 0)

    def _push(
        self, offered: np.ndarray, takes: np.ndarray, excess: np.ndarray, free_capacity: np.ndarray
    ) -> np.ndarray:
        """What each holding gains. An expert's takers fill up in turn, and share what is left evenly."""
        given = np.clip(excess[self.rank] - self.earlier_on_rank @ offered, 0, offered)
        moving = self.by_expert @ given
        wanted = free_capacity[self.rank] * takes
        filled = np.clip(moving[self.expert] - self.earlier_of_expert @ wanted, 0, wanted)
        left, takers = moving - self.by_expert @ filled, np.maximum(self.by_expert @ takes, 1)
        spread = np.floor((left[self.expert] + self.earlier_of_expert @ takes) / takers[self.expert])
        return filled + spread * takes - given
