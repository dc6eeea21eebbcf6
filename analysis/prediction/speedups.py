"""Apply the `faster.*` changes to a recorded graph's durations."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from moescope.analysis.prediction.changes import Changes, name_contains
from moescope.analysis.sources.source import Source
from moescope.analysis.step.graph import Durations, StepGraph
from moescope.analysis.step.pieces import BACKWARD, WEIGHTS, Role
from moescope.analysis.timeline.record_choice import CAPTURE_HINT
from moescope.planning.errors import CannotAnswer


def sped_up(source: Source, graph: StepGraph, durations: Durations, changes: Changes) -> Durations:
    """With faster stages, ranks, links and hosts."""
    pieces = graph.pieces
    require_known("stage", changes.stages, sorted(graph.stages), source)
    require_known("rank", changes.ranks, graph.ranks.tolist(), source)
    on_host = pieces.role == Role.LAUNCH
    if changes.link != 1 and graph.record == "capture" and not pieces.communicates.any():
        raise source.lacks("communication kernels", "capture a job of several GPUs")
    if changes.host != 1 and not on_host.any():
        raise source.lacks("launch records", CAPTURE_HINT)
    by_stage = np.array([changes.stages.get(stage, 1.0) for stage in (*graph.stages, "")])
    by_rank = np.array([changes.ranks.get(rank, 1.0) for rank in range(len(graph.layout.node))])
    speed = by_stage[pieces.stage] * np.where(pieces.communicates, changes.link, by_rank[pieces.rank])
    speed[on_host] = changes.host
    return Durations(durations.gap, durations.work / speed)


def with_faster_kernels(source: Source, graph: StepGraph, durations: Durations, changes: Changes) -> Durations:
    if not changes.kernels:
        return durations
    table, ns = kernel_table(source, changes)
    pieces = graph.pieces
    if graph.record == "capture":
        speeds = [
            next((speed for text, speed in changes.kernels.items() if text.lower() in name.lower()), 1.0)
            for name in (*graph.names, "")
        ]
        speed = np.where(pieces.role == Role.LAUNCH, 1, np.array(speeds)[pieces.name])
        return Durations(durations.gap, durations.work / speed)

    saved = source.query(
        [table, "steps"],
        f"""
        WITH whole AS (FROM {table} WHERE (rank, step) IN (SELECT (rank, step) FROM steps WHERE whole))
        SELECT stage, coalesce(phase IN ('b', 'w'), false) AS backward,
               sum(({ns}) * (1 - 1 / {changes.kernel_speed()})) / (SELECT count(DISTINCT (rank, step)) FROM whole)
        FROM whole WHERE stage IS NOT NULL GROUP BY stage, backward""",
    )
    if not saved.num_rows:
        raise source.lacks("whole captured step", "use `moescope profile`")
    # A profiler slows the host far more than a kernel, so kernels are held against the steps that ran without one.
    kind = 2 * pieces.stage + np.isin(pieces.phase, (BACKWARD, WEIGHTS))
    took = np.bincount(kind, durations.work, 2 * len(graph.stages)) / len(graph.windows.begin)
    left = np.ones(len(took))
    for stage, backward, saved_ns in zip(*saved.to_pydict().values(), strict=True):
        if stage in graph.stages and took[index := 2 * graph.stages.index(stage) + backward]:
            left[index] = max(1 - saved_ns / took[index], 1 / max(*changes.kernels.values(), 1))
    return Durations(durations.gap, durations.work * left[kind])


def kernel_table(source: Source, changes: Changes) -> tuple[str, str]:
    """The table that holds the source's kernels, and their time in it. On a CPU they are PyTorch's operators."""
    table, ns = ("activity", "end_ns - start_ns") if source.on_gpu else ("operators", "self_ns")
    if not (source.contents.traces and source.has(table)):
        raise source.lacks("captured kernels", "use `moescope profile`" if source.run else CAPTURE_HINT)
    for text in changes.kernels:
        if not source.query(table, f"SELECT 1 FROM {table} WHERE {name_contains(text)} LIMIT 1").num_rows:
            raise source.lacks(f"kernels whose name holds {text!r}", "take a name from `moescope kernels`")
    return table, ns


def require_known(what: str, asked: Collection[Any], known: Sequence[Any], source: Source) -> None:
    if unknown := [name for name in asked if name not in known]:
        listed = ", ".join(map(str, [*known[:16], "…"] if len(known) > 16 else known))
        advice = f"Use one of {listed}." if known else "It has no such labels: use faster.kernel.TEXT."
        raise CannotAnswer(f"{source.path} has no {what} {unknown[0]}. {advice}")
