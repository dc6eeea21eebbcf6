"""Read a `timing` table of any trainer into pieces, and tell which of them ran on the compute stream."""

import re

import numpy as np

from moescope.analysis.sources.columns import encoded
from moescope.analysis.sources.derived.intervals import reach_before
from moescope.analysis.sources.grouping import NEVER, GroupBy, changes
from moescope.analysis.sources.source import Source
from moescope.analysis.step.graph import on_one_axis
from moescope.analysis.step.pieces import (
    COUNTING,
    FORWARD,
    LOADER_NAMES,
    PHASE_SQL,
    SLIVER,
    Names,
    Pieces,
    Role,
    read_columns,
)
from moescope.analysis.step.replay import Timeline
from moescope.instrumentation.labels import GC_STAGE

COMPUTE_STREAM = 0  # A transfer beside it runs on a stream that is numbered by its role.
# What a stage's name suggests. Whether it is a transfer is decided by how it behaves.
_ROLES = {
    Role.DATA: LOADER_NAMES,
    Role.ROLLOUT: r"^rollout$",
    Role.APART: r"^(checkpoint|eval)$",
    Role.PIPELINE: r"pipeline|p2p|(^|_)(send|recv|receive)",
    Role.EXCHANGE: r"dispatch|combine|all.?to.?all|a2a",
    Role.COLLECTIVE: r"gather_params|reduce_grads|all.?(reduce|gather)|reduce.?scatter|barrier|(^|_)(comm|sync)(_|$)",
    Role.EXPERTS: r"^(mlp|moe|(routed_|moe_)?experts?(_\w+)?)$",
}
_ROWS = f"""
    SELECT step, rank, microbatch, layer, coalesce(stage, 'unlabelled') AS stage, {PHASE_SQL} AS phase,
           start_ns AS start, end_ns AS "end", greatest(blocked_ns, 0) AS blocked
    FROM timing WHERE {{steps}} AND end_ns >= start_ns AND start_ns > -(2 ** 62) AND rank BETWEEN 0 AND 2 ** 24"""


def step_condition(steps: list[int]) -> str:
    """In SQL. The plain range lets DuckDB skip the parts that lie outside it."""
    return f"step BETWEEN {steps[0]} AND {steps[-1]} AND step IN {(*steps, steps[0])}"


def read_timing(source: Source, steps: list[int]) -> tuple[Pieces, Pieces, list[str]]:
    """The stages' pieces by step, rank and start, the garbage collector's pauses, and the stages' names."""
    names = Names()
    sql = _ROWS.format(steps=step_condition(steps))
    read = read_columns([encoded(source.query("timing", sql))], {"stage": names})
    stage = read.pop("stage").astype(np.int16)
    role, stream = np.zeros((2, len(stage)), np.int8)
    pieces = Pieces(**read, stage=stage, name=stage, role=role, stream=stream)
    del read
    is_pause = stage == names.codes.get(GC_STAGE, -1)
    pauses, kept = pieces.take(np.flatnonzero(is_pause)), np.flatnonzero(~is_pause)
    if not len(kept):
        raise source.lacks("timed stage in the steps that were read", "wrap each in `Recorder.stage`")
    pieces.rearrange(kept[np.argsort(_sort_key(pieces)[kept], kind="stable")])

    start, end = _on_one_axis(pieces)
    pieces.role = _roles(pieces, list(names.codes), start, end)
    pieces.stream = np.where(_on_compute(pieces, start, end), np.int8(COMPUTE_STREAM), pieces.role)
    _number_microbatches(pieces)
    while _cut_outer_stages(pieces, start, end):
        start, end = _on_one_axis(pieces)
    return pieces, pauses, list(names.codes)


def _on_one_axis(pieces: Pieces) -> Timeline:
    return on_one_axis(GroupBy(pieces.step, pieces.rank), pieces.timeline)


def _sort_key(pieces: Pieces) -> np.ndarray:
    """Of rows that start together, an empty one comes first, and otherwise the longer, which may hold the other."""
    start, end = _on_one_axis(pieces)
    length_class = np.where(end > start, 63 - np.frexp(end - start)[1], 0)
    return start * 64 + length_class


def _roles(pieces: Pieces, stages: list[str], start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """A stage is a transfer if compute stands waiting for it, or if it is named as one and runs beside other stages."""
    sliver = (end - start) // SLIVER
    overlaps_earlier = start + sliver < reach_before(end)
    overlaps_next = np.append(start[1:], end[-1]) < end - sliver

    def by_stage(values: np.ndarray) -> np.ndarray:
        return np.bincount(pieces.stage, values, len(stages))

    blocks = by_stage(pieces.blocked) > 0
    mostly_overlaps = by_stage(np.where(overlaps_earlier | overlaps_next, 1, -1)) > 0
    may_transfer = blocks | mostly_overlaps | (by_stage(end - start) == 0)
    roles = np.array([_role_by_name(name) for name in stages], np.int8)
    if blocks.any():  # Otherwise the record states no waits, and only the names can tell.
        roles[(roles >= Role.EXCHANGE) & ~may_transfer] = Role.COMPUTE
    roles[(roles <= Role.EXPERTS) & blocks] = Role.WAIT
    return roles[pieces.stage]


def _role_by_name(stage: str) -> Role:
    for role, pattern in _ROLES.items():
        if re.search(pattern, stage.lower()):
            return role
    return Role.COMPUTE


def _on_compute(pieces: Pieces, start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """All but the transfers that ran beside compute, or beside another transfer that compute stood waiting for."""
    on_compute = ~pieces.communicates
    sliver = (end - start) // SLIVER
    blocks_throughout = pieces.blocked >= end - start - 5 * sliver
    rows = np.flatnonzero(pieces.communicates & blocks_throughout)
    work = np.flatnonzero(on_compute)
    under_way = np.append(start[work] + sliver[work], -NEVER)
    next_under_way = under_way[np.searchsorted(work, rows)]
    rows = rows[next_under_way >= end[rows]]
    is_alone = (start[rows] + sliver[rows] >= reach_before(end[rows])) | (start[rows] == end[rows])
    on_compute[rows[is_alone]] = True
    return on_compute


def _number_microbatches(pieces: Pieces) -> None:
    """Where a pass's rows name no microbatch, the n-th run of a stage is the n-th microbatch."""
    in_pass = (pieces.phase > 0) & (pieces.computes | (pieces.role == Role.EXCHANGE))
    rows = np.flatnonzero(in_pass & (pieces.microbatch < 0))
    if (pieces.microbatch[in_pass & pieces.computes] >= 0).any():
        rows = rows[pieces.phase[rows] == FORWARD]
        pieces.phase[rows] = COUNTING
    pieces.microbatch[rows] = pieces.group_by(rows, "step", "rank", "layer", "stage", "phase").row_number()


def _cut_outer_stages(pieces: Pieces, start: np.ndarray, end: np.ndarray) -> bool:
    """Cut each stage that holds others into the stretches between them. Returns whether there was one."""
    rows = np.flatnonzero(pieces.stream == COMPUTE_STREAM)
    start, end = start[rows], end[rows]
    reach = reach_before(end)
    is_nested = (end <= reach) & (start < reach - (end - start) // SLIVER)
    outer = rows[np.maximum.accumulate(np.where(is_nested, 0, np.arange(len(rows))))]
    is_nested &= ~pieces.communicates[outer] & (pieces.start[rows] < pieces.end[outer])
    if not is_nested.any():
        return False
    outer, inner, inner_end = outer[is_nested], rows[is_nested], end[is_nested]
    is_first = changes(outer)
    is_last = np.roll(is_first, -1)
    resumes = np.maximum.accumulate(inner_end) - inner_end + pieces.end[inner]
    until = np.where(is_last, pieces.end[outer], np.roll(pieces.start[inner], -1))
    has_rest = until > resumes
    rest = pieces.take(outer[has_rest], start=resumes[has_rest], end=until[has_rest])
    pieces.end[outer[is_first]] = pieces.start[inner[is_first]]
    places = np.append(2 * np.arange(len(pieces)), 2 * inner[has_rest] + 1)
    pieces.rearrange(np.argsort(places, kind="stable"), [rest])
    return True
