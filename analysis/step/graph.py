"""The step graph: the recorded pieces on the ranks' streams, joined by what each had to wait for."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from moescope.analysis.sources.columns import nullable
from moescope.analysis.sources.grouping import GroupBy, changes
from moescope.analysis.step.pieces import PHASES, Pieces, Role, Rows, text_column
from moescope.analysis.step.replay import Durations, Edges, Link, Timeline, Wiring


def started_ahead(transfers: Rows, meetings: GroupBy) -> Edges:
    """For transfers that ended before their last member got to them, since its transfer before had started them.

    So it is with a prefetched gather, and a receive that is split from its send. The rows stand rank by rank in order.
    """
    is_first = changes(transfers.rank) | changes(transfers.step)
    previous = np.where(is_first, -1, np.roll(transfers.rows, 1))
    last_member = meetings.argmax(transfers.start)[meetings.ids]
    awaited = transfers.whole[previous[last_member]]
    ended_early = transfers.end < transfers.start[last_member]
    was_started_ahead = ended_early & (awaited.end <= transfers.end)
    return Edges.of(awaited.rows[was_started_ahead], transfers.rows[was_started_ahead])


class RankLayout(NamedTuple):
    """Each array is indexed by rank, and holds -1 where it is not known."""

    pp_stage: np.ndarray
    pipeline: np.ndarray  # Equal for the ranks that one microbatch passes through.
    ep_group: np.ndarray
    node: np.ndarray
    clock_offset_ns: np.ndarray
    tp: int = 1


@dataclass(eq=False)
class StepGraph:
    """It is replayed a window at a time: each step of a `timing` table, or consecutive steps of a capture together."""

    pieces: Pieces
    edges: Edges
    window: np.ndarray  # Of each `rank_step`.
    begin: np.ndarray  # When each `rank_step` began. In a replay, all ranks begin together at 0.
    layout: RankLayout
    stages: list[str]
    names: list[str]
    warnings: list[str]
    notes: list[str]
    pauses: Pieces | None = None  # Of the garbage collector, where a `timing` table has them.
    earlier_work_end: np.ndarray | None = None  # Of each `rank_step` of a capture: until then, earlier steps ran.
    kernel_classes: list[str | None] = field(default_factory=list)  # Of each name, in a capture.
    collectives: list[str | None] = field(default_factory=list)  # The operation of each name that communicates.

    @cached_property
    def ranks(self) -> np.ndarray:
        return np.flatnonzero(np.bincount(self.pieces.rank))

    @property
    def stage_ranks(self) -> np.ndarray:
        """How many ranks each pipeline stage has."""
        return np.bincount(self.layout.pp_stage[self.ranks])

    @cached_property
    def durations(self) -> Durations:
        """As recorded."""
        pieces = self.pieces
        durations = self._wiring.recorded_durations(self.begin[pieces.rank_step], pieces.role == Role.LAUNCH)
        durations.work[pieces.role == Role.APART] = 0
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
        """When each `rank_step` ends in the replay."""
        lasts = self._last_of_each_lane
        return GroupBy(lasts.rank_step).max(self._wiring.ends(durations, lasts.rows, cut))

    def replay(self, durations: Durations, cut: Link | None = None) -> Pieces:
        """The pieces at their replayed times, with no wait stated."""
        start, end = self._wiring.replay(durations, cut)
        return self.pieces.replace(start=start, end=end, blocked=np.zeros(len(end), np.int8))

    def longest_chain(self, durations: Durations) -> tuple[np.ndarray, ...]:
        lasts = self._last_of_each_lane
        return self._wiring.longest_chains(durations, lasts.rows, self.window[lasts.rank_step])

    def labels(self, chosen: Pieces, names: bool = False) -> dict[str, pa.Array]:
        """These pieces' labels, as columns of a table."""
        numbers = chosen.columns("step", "rank", "microbatch", "layer")
        columns = {name: nullable(values) for name, values in numbers.items()}
        columns["stage"] = text_column(self.stages, chosen.stage)
        columns["phase"] = text_column(PHASES, chosen.phase)
        return columns | ({"name": text_column(self.names, chosen.name)} if names else {})

    @cached_property
    def _wiring(self) -> Wiring:
        pieces = self.pieces
        recorded = Timeline(pieces.start, pieces.end)
        return Wiring(pieces.chained, self.edges, pieces.meeting, pieces.leaves_early, pieces.in_pipeline, recorded)

    @cached_property
    def _last_of_each_lane(self) -> Rows:
        is_last = np.append(~self.pieces.chained[1:], True)
        return self.pieces[is_last & (self.pieces.role != Role.LAUNCH)]
