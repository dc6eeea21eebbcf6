"""What can only be worked out from all of a rank's stages in a step."""

from bisect import bisect_left

import numpy as np

from moescope.instrumentation.labels import GC_STAGE, StageLabels
from moescope.instrumentation.timing import StageRow, is_waiting


def with_replayed(stages: list[StageRow], replayed: list[tuple[StageLabels, int, int]]) -> list[StageRow]:
    """A graph of part of a layer runs inside a stage, which lends it its microbatch and keeps the rest of the time.

    A graph of a whole pass names the same microbatches in each replay, so there they are counted on.
    """
    replayed.sort(key=lambda stage: stage[1])
    starts, is_placed, rows = [start for _, start, _ in replayed], [False] * len(replayed), []
    for outer in stages:
        since = outer.start_ns
        inside = (
            range(bisect_left(starts, since), bisect_left(starts, outer.end_ns)) if outer.labels[1] is not None else ()
        )
        for index in inside:
            labels, start, end = replayed[index]
            is_placed[index] = True
            rows += [StageRow(outer.labels, since, start, 0)] if start > since else []
            rows.append(StageRow((outer.labels[0], *labels[1:]), start, end, 0))
            since = max(since, end)
        rows += [outer._replace(start_ns=since)] if since <= outer.end_ns else []
    whole = [stage for stage, placed in zip(replayed, is_placed, strict=True) if not placed]
    per_replay = 1 + max((labels[0] or 0 for labels, _, _ in whole), default=0)
    replays = 0
    for index, (labels, start, end) in enumerate(whole):
        replays += index > 0 and labels == whole[0][0] and labels != whole[index - 1][0] and labels[3] == "f"
        microbatch = None if labels[0] is None else labels[0] + replays * per_replay
        rows.append(StageRow((microbatch, *labels[1:]), start, end, 0))
    return rows


def blocked_where_idle(stages: list[StageRow]) -> list[StageRow]:
    """On whichever stream a transfer runs, compute waits for as much of it as no computing stage covers."""
    times, covered = [0], [0]  # How much compute there has been by each time, which is linear in between.
    origin = min(stage.start_ns for stage in stages) if stages else 0
    for stage in sorted((stage for stage in stages if not is_waiting(stage.labels)), key=lambda stage: stage.start_ns):
        start, end = max(stage.start_ns - origin, times[-1]), stage.end_ns - origin
        if end > start and stage.labels[2] != GC_STAGE:
            times += [start, end]
            covered += [covered[-1], covered[-1] + end - start]
    by_start = np.interp([stage.start_ns - origin for stage in stages], times, covered)
    by_end = np.interp([stage.end_ns - origin for stage in stages], times, covered)
    return [
        stage._replace(blocked_ns=stage.end_ns - stage.start_ns - round(hidden))
        if is_waiting(stage.labels) and not stage.blocked_ns
        else stage
        for stage, hidden in zip(stages, by_end - by_start, strict=True)
    ]
