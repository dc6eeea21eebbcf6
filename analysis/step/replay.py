"""What each piece waits for, and when it would run with given durations. Recorded and planned steps share this.

A replay is given two durations for each piece: its work, and the untraced gap between when all that it waits for has
ended and when it begins. No wait is given. A collective ends one transfer time after its last member arrives.
"""

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np

from moescope.analysis.sources.grouping import NEVER, GroupBy
from moescope.analysis.step.dag import Dag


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

    def joined(self, other: "Share") -> "Share":
        """For shares of work alone."""
        return Share(np.append(self.pieces, other.pieces), np.append(self.work, other.work))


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
        awaited, waiting = awaited[both].astype(np.int32), waiting[both].astype(np.int32)
        return Edges(awaited, waiting, np.full(len(awaited), link, np.int8))

    @staticmethod
    def joined(*parts: "Edges") -> "Edges":
        return Edges(*map(np.concatenate, zip(*parts, strict=True)))


@dataclass(eq=False)
class Wiring:
    """The arrays are columns of `Pieces`, which stand lane by lane. `cut` leaves out the waits of one kind.

    A piece is a node of the `Dag`. A member of a meeting is two: its arrival, and its end. Between them lies the
    meeting's own node, which waits for all arrivals.
    """

    chained: np.ndarray
    edges: Edges
    meeting: np.ndarray
    leaves_early: np.ndarray
    in_pipeline: np.ndarray
    recorded: Timeline | None = None  # Only a record can hold a cycle, and its times decide where that is broken.

    def recorded_durations(self, begin: np.ndarray, may_be_early: np.ndarray) -> Durations:
        """Those whose replay is the record. `begin` is when each piece's lane may begin."""
        assert self.recorded
        start, end = self.recorded
        ready = np.where(self.chained, np.roll(end, 1), begin)
        np.maximum.at(ready, self.edges.waiting, end[self.edges.awaited])
        # A piece may come before its lane begins, where steps overlap or the host runs ahead.
        waits_for_nothing = ~self.chained
        waits_for_nothing[self.edges.waiting] = False
        began = np.where(waits_for_nothing, start, np.maximum(start, ready))
        early = np.flatnonzero(may_be_early | (ready == begin))
        began[early] = np.minimum(began[early], end[early])
        gap = began - ready

        last_arrival = self._meetings.max_over(began[self._members])
        began[self._members[self._stays]] = last_arrival[self._stays]
        return Durations(gap.astype(float), np.maximum(end - began, 0).astype(float))

    def ends(self, durations: Durations, pieces: np.ndarray, cut: Link | None = None) -> np.ndarray:
        """When these pieces end."""
        return self._dag.ends(self._node_durations(durations), self._cut(cut), self._end_node[pieces])

    def replay(self, durations: Durations, cut: Link | None = None) -> Timeline:
        node_ends = self._dag.ends(self._node_durations(durations), self._cut(cut))
        end = node_ends[self._end_node]
        start = end - np.rint(durations.work).astype(np.int64)
        start[self._members] = node_ends[self._start_node[self._members]]
        return Timeline(start, end)

    def longest_chains(self, durations: Durations, lasts: np.ndarray, window: np.ndarray) -> tuple[np.ndarray, ...]:
        """The pieces that lead to each window's latest of `lasts`, and whether the chain enters each by its start.

        A collective stands twice: for the member that arrived last, and then for the member that goes on.
        """
        nodes = self._dag.longest_paths(self._node_durations(durations), self._end_node[lasts], window)
        nodes = nodes[nodes <= self._end_node[-1]]
        pieces = np.searchsorted(self._end_node, nodes)
        return pieces, nodes == self._start_node[pieces]

    @cached_property
    def _members(self) -> np.ndarray:
        return np.flatnonzero(self.meeting >= 0)

    @cached_property
    def _stays(self) -> np.ndarray:
        return ~self.leaves_early[self._members]

    @cached_property
    def _meetings(self) -> GroupBy:
        return GroupBy(self.meeting[self._members])

    @cached_property
    def _end_node(self) -> np.ndarray:
        return np.cumsum(1 + (self.meeting >= 0), dtype=np.int32) - 1

    @cached_property
    def _start_node(self) -> np.ndarray:
        return self._end_node - (self.meeting >= 0)

    @cached_property
    def _dag(self) -> Dag:
        members, start_node, end_node = self._members, self._start_node, self._end_node
        piece_nodes = int(end_node[-1]) + 1
        meeting_node = piece_nodes + self._meetings.ids
        chained = np.zeros(piece_nodes + self._meetings.size, bool)
        chained[end_node[members]] = True
        chained[start_node] = self.chained
        sources = [meeting_node[self._stays], end_node[self.edges.awaited], start_node[members]]
        targets = [end_node[members[self._stays]], start_node[self.edges.waiting], meeting_node]
        awaited, waiting = np.concatenate(sources, dtype=np.int32), np.concatenate(targets, dtype=np.int32)
        return Dag(chained, awaited, waiting, self._recorded_time)

    def _recorded_time(self, nodes: np.ndarray) -> np.ndarray:
        assert self.recorded
        start, end = self.recorded
        pieces = np.minimum(np.searchsorted(self._end_node, nodes), len(end) - 1)
        times = np.where(nodes == self._start_node[pieces], start[pieces], end[pieces])
        return np.where(nodes <= self._end_node[-1], times, -NEVER)

    def _cut(self, cut: Link | None) -> np.ndarray | None:
        """Marks the edges of `_dag`, in its order."""
        if cut is None:
            return None
        of_meetings = self.in_pipeline[self._members[self._stays]] & (cut == Link.PIPELINE)
        return np.concatenate([of_meetings, self.edges.link == cut, np.zeros(len(self._members), bool)])

    def _node_durations(self, durations: Durations) -> np.ndarray:
        """A member's gap lies before its arrival. Any other piece's is part of its one node."""
        nodes = np.zeros(self._dag.size, np.int64)
        nodes[self._start_node] = np.rint(durations.gap)
        nodes[self._end_node] += np.rint(durations.work).astype(np.int64)
        return nodes
