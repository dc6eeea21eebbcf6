"""Align the ranks' clocks. Members of a collective end together, so any steady difference of their ends is skew."""

from collections import defaultdict

import numpy as np

from moescope.analysis.sources.derived.intervals import nearest
from moescope.analysis.sources.derived.matching import SLACK_NS, CallSeries, CommKernels, MatchBasis

MAX_SHIFT = 32  # Without sequence numbers, skewed ranks may start their captures this many collectives apart.
_SAMPLE = 512
_ENOUGH_CALLS = 8  # A series with fewer is used only where no longer one joins two clocks.


def align(
    kernels: CommKernels, all_series: list[CallSeries], clock_of_row: np.ndarray, clocks: list[int]
) -> tuple[dict[int, int], set[int]]:
    """What to add to each clock's times, and the clocks that collectives tie to the first of them."""
    links: dict[int, list[tuple[int, int, float]]] = defaultdict(list)
    union_parent = {clock: clock for clock in clocks}

    def find_root(clock: int) -> int:
        while union_parent[clock] != clock:
            union_parent[clock] = union_parent[union_parent[clock]]
            clock = union_parent[clock]
        return clock

    def reliability(series: CallSeries) -> tuple[int, int, int]:
        calls = min(map(len, series.ranks))
        return -min(calls, _ENOUGH_CALLS), series.basis, -calls

    # Each series joins the clocks that no more reliable one has joined, so that the links form a tree.
    for series in sorted(all_series, key=reliability):
        reference = max(series.ranks, key=len)
        ours = int(clock_of_row[reference[0]])
        for rows in series.ranks:
            theirs = int(clock_of_row[rows[0]])
            if find_root(ours) == find_root(theirs):
                continue
            # A rank that was captured more than once has a clock in each file.
            pair = reference[clock_of_row[reference] == ours], rows[clock_of_row[rows] == theirs]
            if len(differences := _differences(kernels, series.basis, *pair)):
                middle = int(np.sort(differences)[len(differences) // 2])
                error = 3 * float(np.median(np.abs(differences - middle))) if len(differences) > 2 else SLACK_NS
                links[ours].append((theirs, middle, error))
                links[theirs].append((ours, -middle, error))
                union_parent[find_root(theirs)] = find_root(ours)

    skews: dict[int, tuple[int, float]] = {}
    for root in clocks:
        reached = [] if root in skews else [root]
        skews.setdefault(root, (0, 0))
        for clock in reached:
            for other, difference, error in links[clock]:
                if other not in skews:
                    skews[other] = skews[clock][0] + difference, max(skews[clock][1], error)
                    reached.append(other)
    # Differences within the scatter of the ends are no evidence against the clocks. But once one clock is shown to be
    # off, all are moved: one that was left alone would disagree with the peers that were moved to fit it.
    skewed = any(abs(skew) > error for skew, error in skews.values())
    offsets = {clock: skew if skewed else 0 for clock, (skew, _) in skews.items()}
    return offsets, {clock for clock in clocks if find_root(clock) == find_root(clocks[0])}


def _differences(kernels: CommKernels, basis: MatchBasis, reference: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The differences of two ranks' ends of the same collectives."""
    if basis == MatchBasis.SEQUENCE:
        _, ours, theirs = np.intersect1d(kernels.sequences[reference], kernels.sequences[rows], return_indices=True)
        return kernels.ends[reference[ours]] - kernels.ends[rows[theirs]]
    return _paired_in_order(np.sort(kernels.ends[reference]), np.sort(kernels.ends[rows]))


def _paired_in_order(reference: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """The differences of end times, pairing two ranks' collectives in order from where they agree best."""

    def paired(shift: int) -> np.ndarray:
        ours, theirs = reference[max(shift, 0) :][:_SAMPLE], ends[max(-shift, 0) :][:_SAMPLE]
        return ours[: len(theirs)] - theirs[: len(ours)]

    shorter, surplus = min(len(reference), len(ends)), len(reference) - len(ends)
    reach = min(MAX_SHIFT, shorter // 4 + abs(surplus))
    shifts = [*sorted(range(-reach, reach + 1), key=abs), surplus]
    # If the clocks are right and the profilers started apart, the later one's first collective shows by how much.
    by_clocks = int(nearest(reference, ends[:1])[0] - nearest(ends, reference[:1])[0])
    if abs(np.median(paired(by_clocks))) <= SLACK_NS:
        shifts.insert(0, by_clocks)
    best: tuple[float, np.ndarray] | None = None
    for shift in shifts:
        differences = paired(shift)
        if shift and len(differences) < max(3, min(shorter, _SAMPLE) // (8 if shift == by_clocks else 2)):
            continue
        scatter = float(np.abs(differences - np.sort(differences)[len(differences) // 2]).mean())
        if best is None or scatter < best[0] / 2:  # In a periodic job a wrong shift fits nearly as well.
            best = scatter, differences
        if best[0] < 1_000:  # Nothing ends closer together than a microsecond.
            break
    assert best is not None  # A shift of 0 is always tried.
    return best[1]
