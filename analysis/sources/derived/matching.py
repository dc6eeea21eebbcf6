"""Find which communication kernels on different ranks are one collective, or one send and its receive."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from moescope.analysis.sources.columns import split_by
from moescope.analysis.sources.derived.clocks import MOST_DRIFT, SLACK_NS, Ties, ending_together
from moescope.analysis.sources.derived.intervals import nearest
from moescope.analysis.sources.grouping import GroupBy, changes, join, order_by

_SAMPLE, _MAX_SHIFT, _FEWEST_CALLS = 32, 2, 8  # For telling groups apart by their timing.


class MatchBasis(IntEnum):
    """What says that some ranks' kernels belong together, the surest first."""

    SEQUENCE = 0  # A communicator, and NCCL's sequence numbers.
    GROUP = 1  # A communicator, or the mesh.
    PEERS = 2  # The two ends of a transfer.
    TIMING = 3


@dataclass(slots=True)
class CommKernels:
    """Communication kernels in order of rank and start. What is not known is −1."""

    ranks: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    operations: np.ndarray
    groups: np.ndarray  # Equal for the members of a process group.
    sequences: np.ndarray
    is_transfer: np.ndarray  # Between two ranks.
    peers: np.ndarray
    directions: np.ndarray  # 0 for a send, and 1 for a receive.


@dataclass(slots=True)
class CallSeries:
    """The calls of one operation in one group: for each rank, its rows in order."""

    basis: MatchBasis
    ranks: list[np.ndarray]


def find_series(kernels: CommKernels) -> list[CallSeries]:
    found = []
    ranks, peers, groups = kernels.ranks, kernels.peers, kernels.groups
    for rows in split_by(np.flatnonzero(~kernels.is_transfer), GroupBy(kernels.operations, groups).ids):
        by_rank = split_by(rows, ranks)
        if groups[rows[0]] < 0:
            found += [CallSeries(MatchBasis.TIMING, group) for group in _groups_by_timing(by_rank, kernels)]
        else:
            found.append(
                CallSeries(MatchBasis.SEQUENCE if (kernels.sequences[rows] >= 0).all() else MatchBasis.GROUP, by_rank)
            )

    lower, upper = np.minimum(ranks, peers), np.maximum(ranks, peers)
    upwards = np.where(kernels.directions < 0, -1, (ranks == lower) == (kernels.directions == 0))
    routes = GroupBy(groups, lower, upper, upwards).ids
    for rows in split_by(np.flatnonzero(kernels.is_transfer & (peers >= 0)), routes):
        found.append(CallSeries(MatchBasis.PEERS, split_by(rows, ranks)))
    for rows in split_by(np.flatnonzero(kernels.is_transfer & (peers < 0) & (groups >= 0)), groups):
        if len(by_rank := split_by(rows, ranks)) == 2:
            found.append(CallSeries(MatchBasis.TIMING, by_rank))
    return [series for series in found if len(series.ranks) > 1]


def _groups_by_timing(by_rank: list[np.ndarray], kernels: CommKernels) -> list[list[np.ndarray]]:
    """Split the ranks that call an operation into groups. On any clocks, peers' end times keep a fixed offset."""
    counts = np.array([len(rows) for rows in by_rank])
    ragged = counts.max() - counts.min() > _MAX_SHIFT
    if len(by_rank) < 4 or counts.max() < _FEWEST_CALLS or (ragged and len(by_rank) <= 8):
        return [by_rank]
    ends, firsts = kernels.ends[np.concatenate(by_rank)], np.cumsum(counts) - counts
    groups, alone, ungrouped = [], [], np.arange(len(by_rank))
    while len(ungrouped):
        reference, ungrouped = ungrouped[0], ungrouped[1:]
        alike = ungrouped[np.abs(counts[ungrouped] - counts[reference]) <= _MAX_SHIFT]
        if not len(alike) or counts[reference] < _FEWEST_CALLS:
            alone.append(by_rank[reference])
            continue
        reach = _MAX_SHIFT if (counts[alike] != counts[reference]).any() else 0
        places = np.unique(np.linspace(reach, counts[reference] - 2 * reach - 1, _SAMPLE).astype(int))
        scatter = np.full(len(alike), np.inf)
        for shift in range(-reach, reach + 1):
            differences = ends[firsts[alike, None] + places + shift] - ends[firsts[reference] + places]
            differences -= np.sort(differences)[:, [len(places) // 2]]
            scatter = np.minimum(scatter, np.abs(differences).mean(axis=1))
        duration = np.median(kernels.ends[by_rank[reference]] - kernels.starts[by_rank[reference]])
        peers = alike[scatter <= max(4 * scatter.min(), duration / 20, SLACK_NS / 5)]
        groups.append([by_rank[rank] for rank in (reference, *peers)])
        ungrouped = np.setdiff1d(ungrouped, peers)
    return [groups[0] + alone] if len(groups) == 1 else [*groups, alone]


def clock_ties(kernels: CommKernels, all_series: list[CallSeries], clock: np.ndarray, origin_ns: int) -> list[Ties]:
    """What the ends of the same collectives say of each kernel's `clock`.

    Long series count first, then short ones, and last those whose ends lie so far apart that they may be other calls.
    """
    ends = kernels.ends
    long, short, doubtful = ([np.empty((2, 0), int)] for _ in range(3))
    for series in all_series:
        # A rank that was captured more than once has a clock in each file.
        on_one_clock = [rows[clock[rows] == clock[rows[0]]] for rows in series.ranks]
        reference = max(on_one_clock, key=len)
        for rows in {clock[rows[0]]: rows for rows in on_one_clock if clock[rows[0]] != clock[reference[0]]}.values():
            paired = _same_calls(kernels, series.basis, reference, rows)
            if paired.shape[1] < _FEWEST_CALLS:
                short.append(paired)
            elif series.basis == MatchBasis.TIMING and _end_apart(*ends[paired]):
                doubtful.append(paired)
            else:
                long.append(paired)
    return [
        ending_together(clock[ours], clock[theirs], ends[theirs] - ends[ours], ends[ours] - origin_ns)
        for ours, theirs in map(np.hstack, (long, short, doubtful))
    ]


def _end_apart(ours: np.ndarray, theirs: np.ndarray) -> bool:
    """Whether the difference of these ends varies by more than two clocks can."""
    ahead = np.sort(theirs - ours)
    spread = ahead[3 * len(ahead) // 4] - ahead[len(ahead) // 4]
    return bool(spread > 20 * SLACK_NS + MOST_DRIFT * (ours[-1] - ours[0]))


def _same_calls(kernels: CommKernels, basis: MatchBasis, ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """Two ranks' rows side by side, by their sequence numbers, or else in order from where they agree best."""
    if basis == MatchBasis.SEQUENCE:
        found = join([kernels.sequences[theirs]], [kernels.sequences[ours]])
        return np.array([ours[found >= 0], theirs[found[found >= 0]]])
    ours, theirs = (rows[np.argsort(kernels.ends[rows])] for rows in (ours, theirs))

    def paired(shift: int) -> np.ndarray:
        first, second = ours[max(shift, 0) :], theirs[max(-shift, 0) :]
        return np.array([first[: len(second)], second[: len(first)]])

    def differences(shift: int) -> np.ndarray:
        return np.diff(kernels.ends[paired(shift)[:, : 16 * _SAMPLE]], axis=0)[0]

    # Ranks on skewed clocks may have started their captures some collectives apart.
    shorter, surplus = min(len(ours), len(theirs)), len(ours) - len(theirs)
    reach = min(_SAMPLE, shorter // 4 + abs(surplus))
    shifts = [shift for shift in (*sorted(range(-reach, reach + 1), key=abs), surplus) if 2 * abs(shift) <= shorter]
    shifts += [surplus] if shorter >= 3 else []
    # If the clocks are right and the profilers started apart, the later one's first collective shows by how much.
    our_ends, their_ends = kernels.ends[ours], kernels.ends[theirs]
    by_clocks = int(nearest(our_ends, their_ends[:1])[0] - nearest(their_ends, our_ends[:1])[0])
    if abs(np.median(differences(by_clocks))) <= SLACK_NS and len(differences(by_clocks)) >= 3:
        shifts.insert(0, by_clocks)
    best, least_scatter = 0, np.inf
    for shift in (shift for shift in shifts if not shift or len(differences(shift)) >= 3):
        scatter = np.abs(np.diff(differences(shift))).sum() / len(differences(shift))
        if scatter < least_scatter / 2:  # In a periodic job a wrong shift fits nearly as well.
            best, least_scatter = shift, scatter
        if least_scatter < 1_000:  # Nothing ends closer together than a microsecond.
            break
    return paired(best)


def _is_split(series: CallSeries, matches: np.ndarray, ends: np.ndarray) -> bool:
    """Whether the calls keep in step on all ranks, and yet mostly end apart, as sends split from their receives do."""
    if len({len(rows) for rows in series.ranks}) > 1 or len(series.ranks[0]) < _FEWEST_CALLS:
        return False
    calls = np.array(series.ranks)
    ends_together = np.bincount(matches[calls].ravel())[matches[calls]] == len(calls)
    keeps_in_step = ends[calls].max(axis=0)[:-2] < ends[calls].min(axis=0)[2:]
    return bool(ends_together.mean() < 0.75 and keeps_in_step.mean() > 0.9)


def match(kernels: CommKernels, all_series: list[CallSeries], offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each kernel, the row of one member of its collective, the same for all members; and whether time chose it."""
    starts, ends = kernels.starts + offsets, kernels.ends + offsets
    matches, by_time = np.arange(len(starts)), np.ones(len(starts), bool)

    def overlap(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
        together = np.maximum(starts[ours], starts[theirs]) < np.minimum(ends[ours], ends[theirs])
        return together | (np.abs(ends[ours] - ends[theirs]) <= SLACK_NS)

    for series in all_series:
        if series.basis == MatchBasis.SEQUENCE:
            rows = np.concatenate(series.ranks)
            # One call may launch several kernels.
            turn = GroupBy(kernels.ranks[rows], kernels.sequences[rows]).row_number()
            calls = GroupBy(kernels.sequences[rows], turn)
            matches[rows], by_time[rows] = rows[calls.first][calls.ids], False
        elif series.basis == MatchBasis.PEERS and _pair_in_order(series.ranks[0], series.ranks[1], ends):
            matches[series.ranks[1]] = series.ranks[0]
            by_time[np.concatenate(series.ranks)] = False
        else:
            by_end = [rows[np.argsort(ends[rows], kind="stable")] for rows in series.ranks]
            reference = max(by_end, key=len)
            for rows in by_end:
                partners = reference[nearest(ends[reference], ends[rows])]
                agreed = (rows[nearest(ends[rows], ends[partners])] == rows) & overlap(rows, partners)
                matches[rows[agreed]] = partners[agreed]
            if _is_split(series, matches, ends):
                matches[np.array(series.ranks)] = series.ranks[0]
    matches = _joined_across_groups(kernels, matches, starts, ends)

    # Where the peer is not known, a send and its receive end together too, but have no third member to agree with.
    transfers = np.flatnonzero(kernels.is_transfer & (np.bincount(matches, minlength=len(matches))[matches] == 1))
    transfers = transfers[np.lexsort((ends[transfers], kernels.groups[transfers]))]
    first, second = transfers[:-1], transfers[1:]
    possible = (kernels.ranks[first] != kernels.ranks[second]) & (kernels.groups[first] == kernels.groups[second])
    for ours, theirs in ((first, second), (second, first)):
        possible &= (kernels.peers[ours] < 0) | (kernels.peers[ours] == kernels.ranks[theirs])
    end_gaps = np.where(possible & overlap(first, second), ends[second] - ends[first], np.inf)
    around = np.concatenate(([np.inf], end_gaps, [np.inf]))
    paired = (end_gaps < around[:-2]) & (end_gaps <= around[2:])
    matches[second[paired]] = first[paired]
    return matches, by_time


def _joined_across_groups(
    kernels: CommKernels, matches: np.ndarray, starts: np.ndarray, ends: np.ndarray
) -> np.ndarray:
    """Groups that were found by timing may make some calls together, as tensor-parallel ones reduce their gradients.

    It shows where their calls of the same turn end together, though one group had all its members long before another.
    """
    leaders = np.flatnonzero((matches == np.arange(len(matches))) & (kernels.groups < 0) & ~kernels.is_transfer)
    if not len(leaders):
        return matches
    turn, arrived = GroupBy(kernels.ranks, kernels.operations).row_number(), GroupBy(matches).max_over(starts)
    call = GroupBy(kernels.operations[leaders], turn[leaders]).ids
    order = order_by(call, ends[leaders])
    leaders, call = leaders[order], call[order]
    together = GroupBy(np.cumsum(changes(call) | (np.diff(ends[leaders], prepend=0) > SLACK_NS)))

    def spread(times: np.ndarray) -> np.ndarray:
        return together.max_over(times[leaders]) - together.min_over(times[leaders])

    is_one_call = spread(arrived) > SLACK_NS + 4 * spread(ends)
    joined = np.arange(len(matches))
    joined[leaders[is_one_call]] = together.min_over(leaders)[is_one_call]
    return joined[matches]


def _pair_in_order(ours: np.ndarray, theirs: np.ndarray, ends: np.ndarray) -> bool:
    """Whether both ends hold the same transfers, so that they pair in order. A short send ends before its receive."""
    if len(ours) != len(theirs):
        return False
    candidates = np.sort(ends[theirs])
    in_order, closest = ends[ours] - ends[theirs], ends[ours] - candidates[nearest(candidates, ends[ours])]
    return bool(np.median(np.abs(in_order)) <= SLACK_NS or np.median(np.abs(closest)) > SLACK_NS)
