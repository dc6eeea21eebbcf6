"""The step graph: the recorded pieces on the ranks' streams, joined by what each had to wait for."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from moescope.analysis.sources.columns import nullable
from moescope.analysis.sources.derived.intervals import end_to_end
from moescope.analysis.sources.grouping import GroupBy, changes
from moescope.analysis.step.pieces import PHASES, Pieces, Role, text_column
from moescope.analysis.step.replay import Durations, Edges, Link, Timeline, Wiring


def on_one_axis(rank_steps: GroupBy, timeline: Timeline) -> Timeline:
    """Each rank's step follows the one before it, so that all are worked out at once."""
    shift = end_to_end(rank_steps, *timeline)[rank_steps.ids]
    return Timeline(timeline.start + shift, timeline.end + shift)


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
        role = self.pieces.role
        durations = self.wiring.recorded_durations(self.begin[self.rank_steps.ids], may_be_early=role == Role.LAUNCH)
        durations.work[role == Role.APART] = 0
        return durations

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
        ends = self.wiring.ends(durations, self._lane_ends, cut)
        return GroupBy(self.rank_steps.ids[self._lane_ends]).max(ends)

    def longest_chain(self, durations: Durations) -> tuple[np.ndarray, ...]:
        window = self.window[self.rank_steps.ids[self._lane_ends]]
        return self.wiring.longest_chains(durations, self._lane_ends, window)

    def labels(self, rows: np.ndarray, names: bool = False) -> dict[str, pa.Array]:
        """These pieces' labels, as columns of a table."""
        pieces = self.pieces
        columns = {name: nullable(getattr(pieces, name)[rows]) for name in ("step", "rank", "microbatch", "layer")}
        columns["stage"] = text_column(self.stages, pieces.stage[rows])
        columns["phase"] = text_column(PHASES, pieces.phase[rows])
        return columns | ({"name": text_column(self.names, pieces.name[rows])} if names else {})

    @cached_property
    def _lane_ends(self) -> np.ndarray:
        is_last = np.append(~self.wiring.chained[1:], True)
        return np.flatnonzero(is_last & (self.pieces.role != Role.LAUNCH))
