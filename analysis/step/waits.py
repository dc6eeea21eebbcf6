"""When compute stands still in a step, and for what."""

from typing import NamedTuple

import numpy as np

from moescope.analysis.sources.derived.intervals import Cover, exposure
from moescope.analysis.sources.grouping import GroupBy
from moescope.analysis.step.graph import StepGraph, on_one_axis
from moescope.analysis.step.pieces import Role
from moescope.analysis.step.replay import Durations, Timeline


class Waits(NamedTuple):
    """An entry for each transfer."""

    pieces: np.ndarray
    in_pipeline: np.ndarray
    peer_ns: np.ndarray  # From its start until its last member had come.
    exposed_ns: np.ndarray  # Compute stood still this long for it,
    late_ns: np.ndarray  # and this much of that for the last member.


def find_waits(graph: StepGraph, timeline: Timeline, durations: Durations, blocked: np.ndarray | None = None) -> Waits:
    """`blocked` is the waiting that the record states. The rest follows from the timeline."""
    pieces = graph.pieces
    rows = np.flatnonzero(pieces.communicates)
    in_pipeline = pieces.role[rows] == Role.PIPELINE
    peer_ns = _until_last_member(graph.wiring.group[rows], timeline.start[rows], timeline.end[rows])
    start, end = on_one_axis(graph.rank_steps, timeline)
    opened, closed = start[rows], end[rows]
    all_arrived = opened + peer_ns

    # A stated wait lies at its transfer's end.
    exposed = np.zeros(len(rows), np.int64) if blocked is None else blocked[rows].astype(np.int64)
    is_stated = exposed > 0
    stood_from = closed - exposed
    late = np.where(peer_ns > 0, np.maximum(all_arrived - stood_from, 0), 0)

    work = np.flatnonzero(pieces.role < Role.COPY)
    work_from = start[work]
    if graph.pauses:  # In a `timing` table, the gap before a stage is the host's work.
        host_ns = np.maximum(durations.gap[work], 0) * graph.wiring.chained[work]
        work_from -= host_ns.astype(np.int64)
    busy_from = np.append(work_from, np.maximum(stood_from, opened)[is_stated])
    busy = Cover(busy_from, np.append(end[work], closed[is_stated]))
    others = np.flatnonzero(exposed == 0)
    times = opened[others], closed[others], all_arrived[others]
    exposed[others], late[others] = exposure(busy, *times, in_pipeline[others])
    return Waits(rows, in_pipeline, peer_ns, exposed, late)


def _until_last_member(group: np.ndarray, start: np.ndarray, end: np.ndarray) -> np.ndarray:
    groups = GroupBy(group)
    last_start = np.clip(groups.max(start)[groups.ids], start, end)
    return np.where(group >= 0, last_start - start, 0)
