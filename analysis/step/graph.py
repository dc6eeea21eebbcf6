"""The step graph: pieces on the ranks' streams, joined by what each had to wait for, and its replay.

Of the recorded times a replay keeps two for each piece: its work, and the untraced gap between when all that it waits
for had ended and when it began. No wait is kept. A collective ends one transfer time after its last member arrives.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from moescope.analysis.sources.derived.intervals import Cover
from moescope.analysis.step.arrays import LOWEST, group_count, group_ids, group_max, group_mean, group_quantile
from moescope.analysis.step.dag import Dag
from moescope.analysis.step.pieces import Pieces, Role

# A gap or a transfer that takes this share of a step, and so many times what it takes in other steps, holds a wait
# that the graph does not explain. It is replayed at its usual length, so that the replay's error shows it.
ODD_SHARE, ODD_TIMES = 0.02, 5
POOR_ERROR_PCT = 5
POOR_UNTRACED_PCT = {"timing": 12, "capture": 25}  # In a capture, each kernel takes some microseconds to start.


class Share(NamedTuple):
    """Nanoseconds of some pieces' gaps and work. No piece stands twice."""

    pieces: np.ndarray
    work: np.ndarray
    gap: np.ndarray | None = None

    @property
    def total(self) -> np.ndarray:
        return self.work if self.gap is None else self.work + self.gap

    def only(self, kept: np.ndarray) -> "Share":
        return Share(self.pieces[kept], self.work[kept], None if self.gap is None else self.gap[kept])


class Durations(NamedTuple):
    gap: np.ndarray
    work: np.ndarray

    def without(self, *shares: Share) -> "Durations":
        work = self.work.copy()
        gap = self.gap.copy() if any(share.gap is not None for share in shares) else self.gap
        for share in shares:
            work[share.pieces] -= share.work
            if share.gap is not None:
                gap[share.pieces] = np.maximum(gap[share.pieces] - share.gap, np.minimum(gap[share.pieces], 0))
        return Durations(gap, np.maximum(work, 0, out=work))


class Timeline(NamedTuple):
    """Nanoseconds from the beginning of each piece's window."""

    start: np.ndarray
    end: np.ndarray


@dataclass(slots=True)
class Wiring:
    """The pieces stand lane by lane, in order of time."""

    chained: np.ndarray  # It follows the piece before it.
    group: np.ndarray  # The collective, or the pair of send and receive, that it is part of. -1 for none.
    leaves_early: np.ndarray  # A member that does not wait for the others, as a buffered send.
    awaited: np.ndarray  # With `waiting`, the edges between lanes: the one cannot start before the other has ended.
    waiting: np.ndarray
    guessed: np.ndarray  # For each edge: the record neither states it nor shows a wait for it.


@dataclass(slots=True)
class Windows:
    """What is replayed at a time: each step of a `timing` table, or a whole capture. A slot is a rank in a window."""

    slot: np.ndarray  # Of each piece.
    window_of_slot: np.ndarray
    begin: np.ndarray  # Of each slot, in recorded time. In a replay all ranks begin together.
    measured_ns: np.ndarray  # Of each window.
    outside_ns: np.ndarray  # The part of that which lies outside all recorded pieces.
    steps: float  # How many steps they hold together.


@dataclass(slots=True)
class RankLayout:
    """Each array is indexed by rank, and holds -1 where it is not known."""

    pp_stage: np.ndarray
    pipeline: np.ndarray  # Equal for the ranks that one microbatch passes through.
    ep_group: np.ndarray
    node: np.ndarray
    tp: int = 1


@dataclass(frozen=True, slots=True)
class Fidelity:
    """How closely the unchanged replay matches what was measured."""

    measured_ms: float
    replayed_ms: float
    record: Literal["timing", "capture"]
    untraced_ms: float  # What the replayed step spends outside any recorded work or transfer.

    @property
    def error_pct(self) -> float:
        return 100 * (self.replayed_ms / self.measured_ms - 1) if self.measured_ms else 0.0

    @property
    def untraced_pct(self) -> float:
        return 100 * self.untraced_ms / self.replayed_ms if self.replayed_ms else 0.0

    @property
    def poor(self) -> bool:
        return abs(self.error_pct) > POOR_ERROR_PCT or self.untraced_pct > POOR_UNTRACED_PCT[self.record]

    def note(self) -> str:
        text = (
            f"The unchanged replay, with every wait derived, takes {self.replayed_ms:,.3f} ms against "
            f"{self.measured_ms:,.3f} ms measured ({round(self.error_pct, 2) + 0:+.2f}%)."
        )
        if self.untraced_pct >= 1:
            text += f" {self.untraced_pct:.0f}% of it is untraced time between recorded pieces, kept as measured."
        if self.poor:
            return (
                f"Warning: the record explains this step poorly, so costs and predictions may be far off. {text} "
                "Record every rank, and put a stage around each place where a rank waits."
            )
        return text


@dataclass(eq=False)
class StepGraph:
    record: Literal["timing", "capture"]
    pieces: Pieces
    wiring: Wiring
    windows: Windows
    layout: RankLayout
    stages: list[str]
    names: list[str]
    steps: list[int]  # Empty for a capture with no step markers.
    on_cpu: bool
    notes: list[str] = field(default_factory=list)
    # The time that the record itself puts down to something: gc, data, allocator or sync. It is part of `durations`.
    stalls: dict[str, Share] = field(default_factory=dict)
    marks: dict[str, np.ndarray] = field(default_factory=dict)  # Further columns, which only one record has.
    began_in_start_up: bool = False
    lacks_ranks: bool = False
    durations: Durations = field(init=False)

    def __post_init__(self) -> None:
        self.durations = self._recorded_durations()

    @cached_property
    def ranks(self) -> np.ndarray:
        return np.flatnonzero(np.bincount(self.pieces.rank))

    @cached_property
    def measured_ms(self) -> float:
        return float(self.windows.measured_ns.sum()) / self.windows.steps / 1e6

    @cached_property
    def replayed_ms(self) -> float:
        return self.step_ms(self.durations)

    @cached_property
    def fidelity(self) -> Fidelity:
        path, begins_here = self.critical_path
        gap = np.maximum(self.durations.gap, 0)
        untraced = gap[path[begins_here]].sum()
        if self.record == "timing":  # Off the path too, a long gap may be a wait, and limits what any change can gain.
            by_slot = np.bincount(self.windows.slot, gap * (self.pieces.computes | self.wiring.chained))
            untraced = max(untraced, group_max(self.windows.window_of_slot, by_slot).sum())
        untraced += self.windows.outside_ns.sum()
        return Fidelity(self.measured_ms, self.replayed_ms, self.record, self.per_step_ms(untraced))

    @cached_property
    def critical_path(self) -> tuple[np.ndarray, np.ndarray]:
        return self.longest_chains(self.durations)

    def longest_chains(self, durations: Durations) -> tuple[np.ndarray, np.ndarray]:
        """The pieces on each window's longest chain, and whether the chain enters each by its start.

        A collective stands twice: for the member that arrived last, and then for the member that goes on.
        """
        last_nodes = self._end_node[self._lane_ends]
        nodes = self._dag.longest_paths(self._node_durations(durations), last_nodes, self._window_of_lane)
        nodes = nodes[nodes <= self._end_node[-1]]
        pieces = np.searchsorted(self._end_node, nodes)
        return pieces, nodes == self._end_node[pieces] - (self.wiring.group[pieces] >= 0)

    @property
    def period(self) -> str:
        """What `per_step_ms` is of, in words."""
        return "per step" if self.steps else "in the capture"

    def per_step_ms(self, total_ns: float) -> float:
        return float(total_ns) / self.windows.steps / 1e6

    def step_ms(self, durations: Durations, cut: Literal["pipeline", "guesses"] | None = None) -> float:
        """The mean replayed step. `cut` leaves out the waits for the pipeline, or the edges that are only guessed."""
        ends = self._dag.ends(self._node_durations(durations), self._cut(cut), self._end_node[self._lane_ends])
        lengths = np.maximum(group_max(self._window_of_lane, ends, len(self.windows.measured_ns)), 0)
        return self.per_step_ms(lengths.sum() + self.windows.outside_ns.sum())

    def replay(self, durations: Durations, cut: Literal["pipeline", "guesses"] | None = None) -> Timeline:
        ends = self._dag.ends(self._node_durations(durations), self._cut(cut))
        end = ends[self._end_node]
        start = end - np.rint(durations.work).astype(np.int64)
        start[self._members] = ends[self._end_node[self._members] - 1]
        return Timeline(start, end)

    def recorded(self) -> Timeline:
        origin = np.full(len(self.windows.measured_ns), -LOWEST)
        np.minimum.at(origin, self.windows.window_of_slot, self.windows.begin)
        origins = origin[self.windows.window_of_slot][self.windows.slot]
        return Timeline(self.pieces.start - origins, self.pieces.end - origins)

    def overlap(self, rank: np.ndarray, start: np.ndarray, end: np.ndarray, candidates: np.ndarray) -> Share:
        """How much of the candidates' gaps and work lay within these recorded intervals of their rank."""
        struck = np.zeros(len(self.layout.node) + int(rank.max(initial=0)) + 1, bool)
        struck[rank] = True
        candidates = candidates[struck[self.pieces.rank[candidates]]]
        if not len(candidates):
            return Share(candidates, np.zeros(0), np.zeros(0))
        # One time axis holds all ranks, one after another.
        low, high = int(start.min()), int(end.max())
        order = np.cumsum(struck) * (high - low + 1) - low
        cover, shift = Cover(start + order[rank], end + order[rank]), order[self.pieces.rank[candidates]]
        ended = self.pieces.end[candidates]
        began = ended - np.rint(self.durations.work[candidates]).astype(np.int64)
        started = np.minimum(self.pieces.start[candidates], began)
        ready = started - np.rint(np.maximum(self.durations.gap[candidates], 0)).astype(np.int64)
        ready, started, began, ended = (np.clip(time, low, high) + shift for time in (ready, started, began, ended))
        share = Share(candidates, cover.within(began, ended).astype(float), cover.within(ready, started).astype(float))
        return share.only(share.total > 0)

    def derive_waits(self) -> None:
        """Take out of the recorded durations what can only be waiting. Stalls that the record names stay."""
        gap, work = self.durations.without(*self.stalls.values())
        members = self._members[self.pieces.communicates[self._members] & ~self.wiring.leaves_early[self._members]]
        together = members[self.pieces.role[members] != Role.PIPELINE]
        work[together] = group_mean(self.wiring.group[together], work[together])[self.wiring.group[together]]
        self._shorten_odd(work, members)
        self._shorten_odd(gap, np.flatnonzero(self.pieces.role != Role.LAUNCH))
        for stall in self.stalls.values():
            work[stall.pieces] += stall.work
            gap[stall.pieces] += 0 if stall.gap is None else stall.gap
        self.durations = Durations(gap, work)

    def _shorten_odd(self, times: np.ndarray, candidates: np.ndarray) -> None:
        pieces = self.pieces
        long = candidates[times[candidates] > ODD_SHARE * self.measured_ms * 1e6]
        if not len(long):
            return
        alike = candidates[np.isin(pieces.name[candidates], np.unique(pieces.name[long]))]
        labels = (pieces.rank, pieces.name, pieces.layer, pieces.phase, pieces.microbatch)
        kind = group_ids(*(label[alike] for label in labels))
        has_long = np.bincount(kind, times[alike] > ODD_SHARE * self.measured_ms * 1e6) > 0
        alike, kind = alike[has_long[kind]], kind[has_long[kind]]
        usual = -group_quantile(kind, -times[alike])[kind]
        odd = times[alike] > np.maximum(ODD_TIMES * usual, ODD_SHARE * self.measured_ms * 1e6)
        times[alike[odd]] = usual[odd]

    def _recorded_durations(self) -> Durations:
        pieces, wiring = self.pieces, self.wiring
        ready = np.where(wiring.chained, np.roll(pieces.end, 1), self.windows.begin[self.windows.slot])
        np.maximum.at(ready, wiring.waiting, pieces.end[wiring.awaited])
        began = np.maximum(pieces.start, ready)
        # A launch may come before its window begins, and just before the end of the work that the host waited for.
        launches = np.flatnonzero(pieces.role == Role.LAUNCH)
        began[launches] = np.where(
            wiring.chained[launches], np.minimum(began, pieces.end)[launches], pieces.start[launches]
        )
        gap = (began - ready).astype(float)
        group = wiring.group[self._members]
        waiting = ~wiring.leaves_early[self._members]
        began[self._members[waiting]] = group_max(group, began[self._members])[group[waiting]]
        return Durations(gap, np.maximum(pieces.end - began, 0).astype(float))

    @cached_property
    def _members(self) -> np.ndarray:
        return np.flatnonzero(self.wiring.group >= 0)

    @cached_property
    def _end_node(self) -> np.ndarray:
        """A member of a group has two nodes, its arrival and its end. After all pieces' comes one for each group."""
        return np.cumsum(1 + (self.wiring.group >= 0), dtype=np.int32) - 1

    @cached_property
    def _lane_ends(self) -> np.ndarray:
        return np.flatnonzero(np.append(~self.wiring.chained[1:], True) & (self.pieces.role != Role.LAUNCH))

    @cached_property
    def _window_of_lane(self) -> np.ndarray:
        return self.windows.window_of_slot[self.windows.slot[self._lane_ends]]

    @cached_property
    def _dag(self) -> Dag:
        wiring, end_node, members = self.wiring, self._end_node, self._members
        start_node, first_join = end_node - (wiring.group >= 0), int(end_node[-1]) + 1
        chained = np.zeros(first_join + group_count(wiring.group[members]), bool)
        chained[end_node[members]] = True
        chained[start_node] = wiring.chained
        waiting = members[~wiring.leaves_early[members]]
        sources = [first_join + wiring.group[waiting], end_node[wiring.awaited], start_node[members]]
        targets = [end_node[waiting], start_node[wiring.waiting], first_join + wiring.group[members]]

        def recorded_time(nodes: np.ndarray) -> np.ndarray:
            pieces = np.minimum(np.searchsorted(end_node, nodes), len(end_node) - 1)
            times = np.where(nodes == start_node[pieces], self.pieces.start[pieces], self.pieces.end[pieces])
            return np.where(nodes < first_join, times, -LOWEST)

        return Dag(
            chained, np.concatenate(sources, dtype=np.int32), np.concatenate(targets, dtype=np.int32), recorded_time
        )

    def _cut(self, cut: Literal["pipeline", "guesses"] | None) -> np.ndarray | None:
        if cut is None:
            return None
        waiting = self._members[~self.wiring.leaves_early[self._members]]
        marked = np.zeros(len(waiting) + len(self.wiring.waiting) + len(self._members), bool)
        if cut == "pipeline":
            marked[: len(waiting)] = self.pieces.role[waiting] == Role.PIPELINE
        else:
            marked[len(waiting) : len(waiting) + len(self.wiring.waiting)] = self.wiring.guessed
        return marked

    def _node_durations(self, durations: Durations) -> np.ndarray:
        nodes = np.zeros(self._dag.size, np.int64)
        members, arrivals = self._members, durations.gap[self._members]
        total = durations.work + durations.gap
        total[members] -= arrivals
        nodes[self._end_node] = np.rint(total, out=total)
        nodes[self._end_node[members] - 1] = np.rint(arrivals)
        return nodes


def slot_begins(slot: np.ndarray, window_of_slot: np.ndarray, pieces: Pieces, length: np.ndarray) -> np.ndarray:
    """When each rank's window begins: with the first rank's, unless the rank is a whole `length` behind by its end.

    So a rank that begins late because it ended the step before late is not also given a gap for it.
    """
    first = -group_max(window_of_slot[slot], -pieces.start)
    return np.maximum(first[window_of_slot], group_max(slot, pieces.end) - length[window_of_slot])
