"""When compute stands still in a step, and for what."""

from typing import NamedTuple

import numpy as np

from moescope.analysis.sources.derived.intervals import Cover, end_to_end, exposure
from moescope.analysis.sources.grouping import GroupBy
from moescope.analysis.step.graph import Durations, StepGraph, Timeline
from moescope.analysis.step.pieces import Role


class Waits(NamedTuple):
    """An entry for each transfer."""

    pieces: np.ndarray
    in_pipeline: np.ndarray
    peer_ns: np.ndarray  # From its start until its last member had come.
    exposed_ns: np.ndarray  # Compute stood still this long for it,
    late_ns: np.ndarray  # and this much of that for the last member.


def recorded_waits(graph: StepGraph) -> Waits:
    pieces = graph.pieces
    return find_waits(graph, Timeline(pieces.start, pieces.end), graph.durations, pieces.blocked)


def find_waits(graph: StepGraph, timeline: Timeline, durations: Durations, blocked: np.ndarray | None = None) -> Waits:
    """`blocked` is the waiting that the record states. The rest follows from the timeline."""
    pieces, wiring = graph.pieces, graph.wiring
    shift = end_to_end(graph.rank_steps, *timeline)[graph.rank_steps.ids]
    start, end = timeline.start + shift, timeline.end + shift
    rows = np.flatnonzero(pieces.communicates)
    opened, closed, in_pipeline = start[rows], end[rows], pieces.role[rows] == Role.PIPELINE
    members = np.flatnonzero(wiring.group[rows] >= 0)
    groups = GroupBy(wiring.group[rows[members]])
    last_start = groups.max(timeline.start[rows[members]])[groups.ids] + shift[rows[members]]
    all_arrived = opened.copy()
    all_arrived[members] = np.clip(last_start, opened[members], closed[members])

    work = np.flatnonzero(pieces.role < Role.COPY)
    # In a `timing` table, the gap before a stage is the host's work.
    host_ns = np.maximum(durations.gap[work], 0) * wiring.chained[work] if graph.pauses else np.zeros(len(work))
    exposed = np.zeros(len(rows), np.int64) if blocked is None else blocked[rows].astype(np.int64)
    late = np.where(all_arrived > opened, np.maximum(exposed - (closed - all_arrived), 0), 0)
    stated, others = np.flatnonzero(exposed > 0), np.flatnonzero(exposed == 0)
    busy_from = np.append(start[work] - host_ns.astype(np.int64), np.maximum(closed - exposed, opened)[stated])
    busy = Cover(busy_from, np.append(end[work], closed[stated]))
    times = opened[others], closed[others], all_arrived[others]
    exposed[others], late[others] = exposure(busy, *times, in_pipeline[others])
    return Waits(rows, in_pipeline, all_arrived - opened, exposed, late)
