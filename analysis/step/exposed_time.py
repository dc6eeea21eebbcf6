"""Exposed communication and bubble time: when compute stands still in a step, and for which transfer."""

from weakref import WeakKeyDictionary

import numpy as np

from moescope.analysis.sources.derived.intervals import Cover, reach_before
from moescope.analysis.step.arrays import group_max, group_min
from moescope.analysis.step.graph import StepGraph, Timeline
from moescope.analysis.step.pieces import Role


class Waiting:
    """Each array has an entry for each of `transfers`. Where transfers overlap, the one that started first counts.

    The pipeline's come last, since a receive is posted early and stays open through everything.
    """

    def __init__(self, graph: StepGraph, timeline: Timeline) -> None:
        pieces, slot = graph.pieces, graph.windows.slot
        first = group_min(slot, timeline.start)
        lengths = group_max(slot, timeline.end) - first + 1
        shift = (np.cumsum(lengths) - lengths - first)[slot]
        start, end = timeline.start + shift, timeline.end + shift
        busy = np.flatnonzero(pieces.role < Role.COPY)
        # In a `timing` table, the gap before a stage is the host's work.
        host_ns = np.rint(graph.durations.gap[busy]).astype(np.int64) if graph.record == "timing" else 0
        taken = Cover(np.maximum(start[busy] - host_ns, (first[slot] + shift)[busy]), end[busy])

        self.transfers = transfers = np.flatnonzero(pieces.communicates)
        self.in_pipeline = pieces.role[transfers] == Role.PIPELINE
        self.group = group = graph.wiring.group[transfers]
        begun = timeline.start[transfers]
        all_there = np.append(group_max(group[group >= 0], begun[group >= 0]), 0)[group]
        all_there = np.where(group >= 0, np.clip(all_there, begun, timeline.end[transfers]), begun)
        self.peer_ns = all_there - begun  # From its start until its last member had come.
        self.exposed_ns = np.zeros(len(transfers), np.int64)  # Compute stood still this long for it,
        self.exposed_peer_ns = np.zeros(len(transfers), np.int64)  # and this much of that for the last member.
        for chosen in (np.flatnonzero(~self.in_pipeline), np.flatnonzero(self.in_pipeline)):
            chosen = chosen[np.argsort(start[transfers[chosen]], kind="stable")]
            opened, closed = start[transfers[chosen]], end[transfers[chosen]]
            counted_from = np.clip(reach_before(closed), opened, closed)
            joined = np.maximum(opened + self.peer_ns[chosen], counted_from)
            self.exposed_ns[chosen] = closed - counted_from - taken.within(counted_from, closed)
            self.exposed_peer_ns[chosen] = joined - counted_from - taken.within(counted_from, joined)
            if not self.in_pipeline[chosen].any():
                taken = taken.with_more(opened, closed)
        self._per_mean_rank = graph.per_step_ms(1) / len(graph.ranks)

    @property
    def bubble_ms(self) -> float:
        """Per step, on the mean rank."""
        return float(self.exposed_ns[self.in_pipeline].sum()) * self._per_mean_rank

    @property
    def exposed_comm_ms(self) -> float:
        return float(self.exposed_ns[~self.in_pipeline].sum()) * self._per_mean_rank


_recorded: WeakKeyDictionary[StepGraph, Waiting] = WeakKeyDictionary()


def recorded_waiting(graph: StepGraph) -> Waiting:
    """The waiting of the step as it ran, worked out once for a graph."""
    if graph not in _recorded:
        _recorded[graph] = Waiting(graph, graph.recorded())
    return _recorded[graph]
