"""Apply the `faster.*` changes to a recorded graph's durations."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from moescope.analysis.prediction.changes import Changes, name_contains
from moescope.analysis.selection import Selection
from moescope.analysis.sources.source import Source
from moescope.analysis.step.pieces import Role
from moescope.analysis.step.replay import Durations
from moescope.analysis.step.step import Step
from moescope.analysis.step.times import CAPTURE_HINT, step_times
from moescope.planning.errors import CannotAnswer
from moescope.planning.placement import Placement


def sped_up(step: Step, durations: Durations, changes: Changes) -> Durations:
    """With faster stages, ranks, links and hosts."""
    source, graph, pieces = step.source, step.graph, step.graph.pieces
    require_known("stage", changes.stages, sorted(graph.stages), source)
    require_known("rank", changes.ranks, graph.ranks.tolist(), source)
    is_transfer = pieces.communicates & (pieces.role != Role.WAIT)
    on_host = pieces.role == Role.LAUNCH
    has_peers = len(graph.ranks) > 1 or pieces.lacks_peers.any()
    if changes.link != 1 and not (has_peers and durations.work[is_transfer].any()):
        what = "timed transfers" if step.record == "timing" else "communication kernels"
        raise source.lacks(what, "record a job of several ranks, with a stage around each transfer")
    if changes.host != 1 and not on_host.any():
        raise source.lacks("launch records", CAPTURE_HINT)
    by_stage = np.array([changes.stages.get(stage, 1.0) for stage in (*graph.stages, "")])
    by_rank = np.array([changes.ranks.get(rank, 1.0) for rank in range(len(graph.layout.node))])
    speed = by_stage[pieces.stage] * np.where(is_transfer, changes.link, by_rank[pieces.rank])
    speed[on_host] = changes.host
    return Durations(durations.gap, durations.work / speed)


def with_faster_kernels(step: Step, durations: Durations, changes: Changes) -> Durations:
    if not changes.kernels:
        return durations
    source, graph, pieces = step.source, step.graph, step.graph.pieces
    table, ns = kernel_table(source, changes)
    if step.record == "capture":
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
    kind = 2 * pieces.stage + pieces.is_backward
    took = np.bincount(kind, durations.work, 2 * len(graph.stages)) / len(graph.begin)
    left = np.ones(len(took))
    for stage, backward, saved_ns in zip(*saved.to_pydict().values(), strict=True):
        if stage in graph.stages and took[index := 2 * graph.stages.index(stage) + backward]:
            left[index] = max(1 - saved_ns / took[index], 1 / max(*changes.kernels.values(), 1))
    return Durations(durations.gap, durations.work * left[kind])


def from_operators(
    source: Source, where: Selection, changes: Changes, placement: Placement | None
) -> tuple[dict[str, Any], list[str]]:
    """For a capture on a CPU, which has no streams to replay: columns of `whatif`'s row, and notes."""
    if not source.contents.traces:
        raise source.lacks("stage times or kernels", f"train with moescope, attach its recorder, or {CAPTURE_HINT}")
    if changes.settings or changes.fixes or changes.perfect_balance or changes.assumed or placement:
        raise CannotAnswer(
            f"{source.path} has no stage times or GPU kernels, so only the faster.* changes can be predicted."
        )
    if changes.link != 1 or changes.host != 1:
        raise source.lacks("communication kernels" if changes.link != 1 else "launch records", CAPTURE_HINT)
    kernel_table(source, changes)
    sql = "SELECT list(DISTINCT rank ORDER BY rank), list(DISTINCT stage), count(DISTINCT step) FROM operators"
    ranks, stages, steps = source.row("operators", sql, where)
    require_known("stage", changes.stages, sorted(filter(None, stages)), source)
    require_known("rank", changes.ranks, ranks, source)
    measured_ms = float(step_times(source).within(where).judged().ms.mean())
    sql = f"""SELECT sum(self_ns * (1 - 1 / ({changes.operator_speed()}))) / 1e6 FROM operators
              GROUP BY rank, thread ORDER BY sum(self_ns) DESC LIMIT 1"""
    predicted_ms = measured_ms - source.row("operators", sql, where)[0] / max(steps, 1)
    row = {"measured_ms": measured_ms, "predicted_ms": predicted_ms, "ranks": len(ranks), "extrapolated": False}
    return row, ["From a capture on a CPU, with no replay: the step shrinks by what its busiest thread saves."]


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
