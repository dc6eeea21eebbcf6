"""Align clocks. The members of a collective end together, so a steady difference of their ends is their clocks'."""

from typing import NamedTuple

import numpy as np

from moescope.analysis.sources.grouping import GroupBy

SLACK_NS = 50_000  # What aligned clocks still differ by.
MOST_DRIFT = 1e-3  # NTP slews a clock by half of this at most, and a quartz is off by far less.


class Ties(NamedTuple):
    """At time t, clock `second` reads `ahead_ns + drift × t` more than clock `first`, give or take `error_ns`."""

    first: np.ndarray
    second: np.ndarray
    ahead_ns: np.ndarray
    drift: np.ndarray
    error_ns: np.ndarray


class Alignment(NamedTuple):
    """By clock. A time t becomes `t + offset_ns + drift × t`."""

    offset_ns: np.ndarray
    drift: np.ndarray
    reference: np.ndarray  # The lowest clock that it is tied to.
    error_ns: float  # Of the loosest tie that was needed.


def ending_together(first: np.ndarray, second: np.ndarray, ahead_ns: np.ndarray, time: np.ndarray | None) -> Ties:
    """Ties from single readings of the same moment on two clocks. With each reading's `time`, drift is fitted too."""
    pairs = GroupBy(first, second)

    def fitted(drift: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        level = ahead_ns if time is None else ahead_ns - np.rint(drift[pairs.ids] * time).astype(np.int64)
        middle = pairs.quantile(level)
        return middle, 3.0 * pairs.quantile(np.abs(level - middle[pairs.ids]), 0.6)

    drift = np.zeros(pairs.size)
    if time is not None:
        slope = _slope(pairs, time, ahead_ns)
        # A line through a handful of readings fits them by chance.
        drifts = (pairs.count >= 8) & (fitted(slope)[1] < fitted(drift)[1] / 2)
        drift = np.where(drifts & (np.abs(slope) <= MOST_DRIFT), slope, 0)
    middle, error = fitted(drift)
    return Ties(first[pairs.first], second[pairs.first], middle, drift, np.where(pairs.count > 2, error, SLACK_NS))


def _slope(pairs: GroupBy, time: np.ndarray, ahead_ns: np.ndarray) -> np.ndarray:
    """The line through the medians of each pair's earlier and later readings, which single odd ones cannot bend."""
    halves = GroupBy(pairs.ids, time > pairs.quantile(time)[pairs.ids])
    of_pair = GroupBy(pairs.ids[halves.first])
    earlier, later = of_pair.first, of_pair.first + of_pair.count - 1
    when, ahead = halves.quantile(time), halves.quantile(ahead_ns)
    return (ahead[later] - ahead[earlier]) / np.maximum(when[later] - when[earlier], 1)


def align(clocks: int, evidence: list[Ties]) -> Alignment:
    """Two clocks are tied by the first of the evidence that connects them, and there by the tightest tie."""
    ties = Ties(*map(np.concatenate, zip(*evidence, strict=True)))
    leaders, members = list(range(clocks)), {clock: [clock] for clock in range(clocks)}
    joins: dict[int, list[int]] = {}  # By tie: the clocks that it attaches to a larger set.
    priority = np.repeat(np.arange(len(evidence)), [len(some.first) for some in evidence])
    for tie in np.lexsort((ties.error_ns, priority)).tolist():
        small, large = sorted((leaders[ties.first[tie]], leaders[ties.second[tie]]), key=lambda c: len(members[c]))
        if small != large:
            joins[tie] = members.pop(small)
            members[large] += joins[tie]
            for clock in joins[tie]:
                leaders[clock] = large

    # A difference within a tie's error is no evidence against the clocks. But once one clock is shown to be off by
    # more, such ties count too: a clock that was left alone would disagree with the peers that were moved to fit it.
    used = list(joins)
    ahead, error = np.abs(ties.ahead_ns[used]), ties.error_ns[used]
    counts = (ties.error_ns < ahead[ahead > error].max(initial=0)) | (ties.drift != 0)
    offset_ns, drift = np.zeros(clocks, np.int64), np.zeros(clocks)
    for tie, moved in joins.items():
        first, second = ties.first[tie], ties.second[tie]
        sign = 1 if second in moved else -1
        offset_ns[moved] += sign * (offset_ns[first] - offset_ns[second] - ties.ahead_ns[tie] * counts[tie])
        drift[moved] += sign * (drift[first] - drift[second] - ties.drift[tie])
    tied = GroupBy(np.array(leaders))
    reference = tied.first[tied.ids]
    return Alignment(offset_ns - offset_ns[reference], drift - drift[reference], reference, error.max(initial=0))


def on_aligned_clock(column: str) -> str:
    """SQL for a time of a row that is joined with the `clocks` table."""
    return f"({column} + offset_ns + (drift * ({column} - drift_from_ns))::BIGINT)"
