"""The step graph: pieces on the ranks' streams, joined by what each had to wait for, and its replay.

Of the recorded times a replay keeps two for each piece: its work, and the untraced gap between when all that it waits
for had ended and when it began. No wait is kept. A collective ends one transfer time after its last member arrives.
"""

from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from moescope.analysis.sources.columns import nullable
from moescope.analysis.sources.grouping import NEVER, GroupBy, changes
from moescope.analysis.step.dag import Dag
from moescope.analysis.step.pieces import PHASES, Pieces, Role, text_column


class Share(NamedTuple):
    """Nanoseconds of some pieces' work and gaps. No piece stands twice."""

    pieces: np.ndarray
    work: np.ndarray
    gap: np.ndarray | None = None

    @property
    def total(self) -> np.ndarray:
        return self.work if self.gap is None else self.work + self.gap

    def only(self, kept: np.ndarray) -> "Share":
        return Share(self.pieces[kept], self.work[kept], None if self.gap is None else self.gap[kept])


NOTHING = Share(np.arange(0), np.zeros(0))


class Durations(NamedTuple):
    gap: np.ndarray
    work: np.ndarray

    def without(self, *shares: Share) -> "Durations":
        work = self.work.copy()
        gap = self.gap.copy() if any(share.gap is not None for share in shares) else self.gap
        for share in shares:
            work[share.pieces] -= share.work
            if share.gap is not None:
                gap[share.pieces] -= share.gap
        return Durations(gap, np.maximum(work, 0, out=work))


class Timeline(NamedTuple):
    start: np.ndarray
    end: np.ndarray


class Link(IntEnum):
    """What an edge stands for."""

    SEEN = 0
    GUESSED = 1  # The record neither states it nor shows a wait for it.
    PIPELINE = 2
    SYNC = 3  # The host stood in a call that waits for the GPU.


class Edges(NamedTuple):
    """Between lanes: `waiting` cannot start before `awaited` has ended."""

    awaited: np.ndarray
    waiting: np.ndarray
    link: np.ndarray

    @staticmethod
    def of(awaited: np.ndarray, waiting: np.ndarray, link: Link = Link.SEEN) -> "Edges":
        """Pairs in which either is -1 are left out."""
        both = (awaited >= 0) & (waiting >= 0)
        return Edges(awaited[both].astype(np.int32), waiting[both].astype(np.int32), np.full(both.sum(), link, np.int8))

    @staticmethod
    def joined(*parts: "Edges") -> "Edges":
        return Edges(*map(np.concatenate, zip(*parts, strict=True)))


def started_ahead(pieces: Pieces, rows: np.ndarray, groups: GroupBy) -> Edges:
    """For transfers that ended before their last member got to them, since its transfer before had started them.

    So it is with a prefetched gather, and a receive that is split from its send. The rows stand rank by rank in order.
    """
    start, end = pieces.start[rows], pieces.end[rows]
    previous = np.where(changes(pieces.rank[rows]) | changes(pieces.step[rows]), -1, np.roll(rows, 1))
    latest = groups.argmax(start)[groups.ids]
    awaited = previous[latest]
    was_started_ahead = (end < start[latest]) & (pieces.end[awaited] <= end)
    return Edges.of(awaited[was_started_ahead], rows[was_started_ahead])


@dataclass(slots=True)
class Wiring:
    """The pieces stand lane by lane, in order of time."""

    chained: np.ndarray  # It follows the piece before it.
    edges: Edges
    group: np.ndarray  # Equal for pieces that meet, as a collective's members or a send and its receive. -1 for none.
    leaves_early: np.ndarray  # A member that does not wait for the others, as a buffered send.


class RankLayout(NamedTuple):
    """Each array is indexed by rank, and holds -1 where it is not known."""

    pp_stage: np.ndarray
    pipeline: np.ndarray  # Equal for the ranks that one microbatch passes through.
    ep_group: np.ndarray
    node: np.ndarray
    clock_offset_ns: np.ndarray
    tp: int = 1


class Spans(NamedTuple):
    """Stretches of the ranks' time, on the graph's clock."""

    rank: np.ndarray
    start: np.ndarray
    end: np.ndarray
    step: np.ndarray | None = None


@dataclass(eq=False)
class StepGraph:
    """It is replayed a window at a time: each step of a `timing` table, or all steps of a capture together."""

    pieces: Pieces
    wiring: Wiring
    rank_steps: GroupBy  # The pieces of one rank in one window.
    window: np.ndarray  # Of each of those.
    begin: np.ndarray  # When each of those began. In a replay, all ranks begin together at 0.
    layout: RankLayout
    stages: list[str]
    names: list[str]
    lacks_peers: np.ndarray  # For each piece: a transfer of which some members are not in the record.
    warnings: list[str]
    notes: list[str]
    pauses: Spans | None = None  # Of the garbage collector, where a `timing` table has them.
    kernel_classes: list[str | None] = field(default_factory=list)  # Of each name, in a capture.
    collectives: list[str | None] = field(default_factory=list)  # The operation of each name that communicates.

    @cached_property
    def ranks(self) -> np.ndarray:
        return np.flatnonzero(np.bincount(self.pieces.rank))

    @cached_property
    def durations(self) -> Durations:
        """As recorded."""
        pieces, wiring, members = self.pieces, self.wiring, self._members
        ready = np.where(wiring.chained, np.roll(pieces.end, 1), self.begin[self.rank_steps.ids])
        np.maximum.at(ready, wiring.edges.waiting, pieces.end[wiring.edges.awaited])
        # A piece may come before its window begins, where steps overlap or the host runs ahead.
        opens_lane = ~wiring.chained
        opens_lane[wiring.edges.waiting] = False
        began = np.where(opens_lane, pieces.start, np.maximum(pieces.start, ready))
        early = np.flatnonzero((pieces.role == Role.LAUNCH) | (ready == self.begin[self.rank_steps.ids]))
        began[early] = np.minimum(began[early], pieces.end[early])

        gap = began - ready
        waits = ~wiring.leaves_early[members]
        began[members[waits]] = self._groups.max(began[members])[self._groups.ids[waits]]
        work = np.where(pieces.role == Role.APART, 0, np.maximum(pieces.end - began, 0))
        return Durations(gap.astype(float), work.astype(float))

    def length_ns(self, durations: Durations, cut: Link | None = None) -> float:
        """Of all replayed windows together. `cut` leaves out the waits of one kind."""
        is_recorded = durations is self.durations and cut is None
        ends = self.recorded_ends if is_recorded else self.rank_ends(durations, cut)
        return float(np.maximum(GroupBy(self.window).max(ends), 0).sum())

    @cached_property
    def recorded_ends(self) -> np.ndarray:
        return self.rank_ends(self.durations)

    def rank_ends(self, durations: Durations, cut: Link | None = None) -> np.ndarray:
        """When each of `rank_steps` ends in the replay."""
        ends = self._dag.ends(self._node_durations(durations), self._cut(cut), self._end_node[self._lane_ends])
        return GroupBy(self.rank_steps.ids[self._lane_ends]).max(ends)

    def replay(self, durations: Durations, cut: Link | None = None) -> Timeline:
        ends = self._dag.ends(self._node_durations(durations), self._cut(cut))
        end = ends[self._end_node]
        start = end - np.rint(durations.work).astype(np.int64)
        start[self._members] = ends[self._start_node[self._members]]
        return Timeline(start, end)

    def longest_chain(self, durations: Durations) -> tuple[np.ndarray, np.ndarray]:
        """The pieces on each window's longest chain, and whether the chain enters each by its start.

        A collective stands twice: for the member that arrived last, and then for the member that goes on.
        """
        windows = self.window[self.rank_steps.ids[self._lane_ends]]
        nodes = self._dag.longest_paths(self._node_durations(durations), self._end_node[self._lane_ends], windows)
        nodes = nodes[nodes <= self._end_node[-1]]
        pieces = np.searchsorted(self._end_node, nodes)
        return pieces, nodes == self._start_node[pieces]

    def labels(self, rows: np.ndarray, names: bool = False) -> dict[str, pa.Array]:
        """These pieces' labels, as columns of a table."""
        pieces = self.pieces
        columns = {name: nullable(getattr(pieces, name)[rows]) for name in ("step", "rank", "microbatch", "layer")}
        columns["stage"] = text_column(self.stages, pieces.stage[rows])
        columns["phase"] = text_column(PHASES, pieces.phase[rows])
        return columns | ({"name": text_column(self.names, pieces.name[rows])} if names else {})

    @cached_property
    def _members(self) -> np.ndarray:
        return np.flatnonzero(self.wiring.group >= 0)

    @cached_property
    def _groups(self) -> GroupBy:
        return GroupBy(self.wiring.group[self._members])

    @cached_property
    def _end_node(self) -> np.ndarray:
        """A member of a group has two nodes, its arrival and its end. After all pieces' comes one for each group."""
        return np.cumsum(1 + (self.wiring.group >= 0), dtype=np.int32) - 1

    @cached_property
    def _start_node(self) -> np.ndarray:
        return self._end_node - (self.wiring.group >= 0)

    @cached_property
    def _lane_ends(self) -> np.ndarray:
        is_last = np.append(~self.wiring.chained[1:], True)
        return np.flatnonzero(is_last & (self.pieces.role != Role.LAUNCH))

    @cached_property
    def _dag(self) -> Dag:
        wiring, members, start_node, end_node = self.wiring, self._members, self._start_node, self._end_node
        first_join = int(end_node[-1]) + 1
        join_node = first_join + self._groups.ids
        chained = np.zeros(first_join + self._groups.size, bool)
        chained[end_node[members]] = True
        chained[start_node] = wiring.chained
        waits = ~wiring.leaves_early[members]
        sources = [join_node[waits], end_node[wiring.edges.awaited], start_node[members]]
        targets = [end_node[members[waits]], start_node[wiring.edges.waiting], join_node]

        def recorded_time(nodes: np.ndarray) -> np.ndarray:
            pieces = np.minimum(np.searchsorted(end_node, nodes), len(end_node) - 1)
            times = np.where(nodes == start_node[pieces], self.pieces.start[pieces], self.pieces.end[pieces])
            return np.where(nodes < first_join, times, -NEVER)

        awaited, waiting = np.concatenate(sources, dtype=np.int32), np.concatenate(targets, dtype=np.int32)
        return Dag(chained, awaited, waiting, recorded_time)

    def _cut(self, cut: Link | None) -> np.ndarray | None:
        """Marks the edges of `_dag`, in its order."""
        if cut is None:
            return None
        waiting = self._members[~self.wiring.leaves_early[self._members]]
        of_groups = (self.pieces.role[waiting] == Role.PIPELINE) & (cut == Link.PIPELINE)
        return np.concatenate([of_groups, self.wiring.edges.link == cut, np.zeros(len(self._members), bool)])

    def _node_durations(self, durations: Durations) -> np.ndarray:
        members = self._members
        total = durations.work + durations.gap
        total[members] -= durations.gap[members]
        nodes = np.zeros(self._dag.size, np.int64)
        nodes[self._end_node] = np.rint(total, out=total)
        nodes[self._start_node[members]] = np.rint(durations.gap[members])
        return nodes
