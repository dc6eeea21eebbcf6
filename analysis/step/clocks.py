"""Put the ranks of a `timing` table on one clock. Hosts' clocks drift, so each step is aligned by itself."""

from typing import NamedTuple

import numpy as np

from moescope.analysis.step.arrays import first_row, group_ids, group_max, group_min, group_quantile
from moescope.analysis.step.pieces import Pieces

FEWEST_SAMPLES = 3
APART_SHARE = 0.25  # Ranks that share no transfer are moved only if their steps lie this far apart.


class Ties(NamedTuple):
    """Slot `later`'s clock is `ahead_ns` ahead of slot `earlier`'s. The best evidence comes first."""

    earlier: np.ndarray
    later: np.ndarray
    ahead_ns: np.ndarray


def ending_together(slot: np.ndarray, end: np.ndarray, group: np.ndarray, least_ns: float, fewest: int) -> Ties:
    """The members of a collective end together, so a steady difference between two ranks is their clocks'."""
    leader = first_row(group)[group]
    others = np.flatnonzero(slot[leader] != slot)
    pair = group_ids(slot[leader[others]], slot[others])
    apart = end[others] - end[leader[others]]
    middle = group_quantile(pair, apart)
    scatter = group_quantile(pair, np.abs(apart - middle[pair]), 0.75)
    enough = np.flatnonzero(np.bincount(pair) >= fewest)
    enough = enough[np.argsort(scatter[enough], kind="stable")]
    rows = others[first_row(pair)[enough]]
    steady = np.abs(middle) > 2 * scatter + least_ns
    return Ties(slot[leader[rows]], slot[rows], np.where(steady, middle, 0)[enough])


def arriving_after(sender: np.ndarray, receiver: np.ndarray, delay: np.ndarray) -> Ties:
    """No message arrives before it is sent. Where one seems to, the quickest each way are taken to be equally quick."""
    low, high = np.minimum(sender, receiver), np.maximum(sender, receiver)
    pair, upward = group_ids(low, high), sender == low
    rows = first_row(pair)
    up, down = (group_min(pair[way], delay[way], len(rows)) for way in (upward, ~upward))
    both = np.maximum(up, down) < 2**61
    ahead = np.where(both, up // 2 - down // 2, np.where(up < 0, up, -down))
    return Ties(low[rows], high[rows], np.where(np.minimum(up, down) < 0, ahead, 0))


def clock_offsets(pieces: Pieces, slot: np.ndarray, window_of_slot: np.ndarray, evidence: list[Ties]) -> np.ndarray:
    """What to add to each slot's times. Two slots are tied by the first evidence that connects them."""
    parent, ahead = list(range(len(window_of_slot))), [0] * len(window_of_slot)

    def root(index: int) -> int:
        trail = []
        while parent[index] != index:
            trail.append(index)
            index = parent[index]
        for visited in reversed(trail):
            ahead[visited] += ahead[parent[visited]]
            parent[visited] = index
        return index

    for ties in evidence:
        for earlier, later, ahead_ns in zip(*(column.tolist() for column in ties), strict=True):
            earlier_root, later_root = root(earlier), root(later)
            between = ahead_ns + ahead[earlier] - ahead[later]
            if earlier_root != later_root:
                low, high = min(earlier_root, later_root), max(earlier_root, later_root)
                parent[high], ahead[high] = low, between if low == earlier_root else -between
    roots = np.array([root(index) for index in range(len(parent))])
    offsets = -np.array(ahead, np.int64)

    # Ranks that no transfer ties together still train the same step.
    first = group_min(roots, group_min(slot, pieces.start) + offsets, len(roots))
    last = group_max(roots, group_max(slot, pieces.end) + offsets, len(roots))
    reference = first_row(window_of_slot)[window_of_slot]
    early, late = first[roots] - first[reference], last[roots] - last[reference]
    apart = np.minimum(np.abs(early), np.abs(late)) > APART_SHARE * (last - first)[reference]
    return offsets - np.where(apart & (np.sign(early) == np.sign(late)), early, 0)
