"""Read a `timing` table of any trainer into pieces, and tell which of them ran on the compute stream."""

import re
from typing import NamedTuple

import numpy as np

from moescope.analysis.sources.columns import batches
from moescope.analysis.sources.derived.intervals import reach_before
from moescope.analysis.sources.source import Source
from moescope.analysis.step.arrays import group_ids, group_max, group_min, occurrence
from moescope.analysis.step.pieces import COUNTING, FORWARD, LOADER_NAMES, Names, Pieces, Role, integers
from moescope.analysis.step.sample import Sample, step_condition
from moescope.instrumentation.labels import GC_STAGE
from moescope.planning.errors import CannotAnswer

WHOLE_STEP = "whole step"  # The one stage of a loop that marks only its steps.
BLOCKING_SHARE = 0.9  # A transfer for which compute stood still this long is on the compute stream.
_ROLES = (
    (Role.DATA, LOADER_NAMES),
    (Role.PIPELINE, r"pipeline|p2p|(^|_)(send|recv|receive)"),
    (Role.EXCHANGE, r"dispatch|combine|all.?to.?all|a2a"),
    (Role.COLLECTIVE, r"gather_params|reduce_grads|all.?(reduce|gather)|reduce.?scatter|barrier|(^|_)(comm|sync)(_|$)"),
    (Role.EXPERTS, r"^(mlp|moe|(routed_|moe_)?experts?(_\w+)?)$"),
)
_ROWS = """
    SELECT step, rank, microbatch, layer, coalesce(stage, 'unlabelled') AS stage, start_ns, end_ns,
           (CASE phase WHEN 'f' THEN 1 WHEN 'b' THEN 2 WHEN 'w' THEN 3 ELSE 0 END)::TINYINT AS phase,
           (coalesce(blocked_ns, 0) / greatest(end_ns - start_ns, 1))::FLOAT AS blocked
    FROM timing WHERE {steps} AND end_ns >= start_ns AND start_ns > -(2 ** 62) AND rank BETWEEN 0 AND 2 ** 24"""


class TimingRows(NamedTuple):
    """The pieces stand by step and rank, in order of their starts."""

    pieces: Pieces
    blocked: np.ndarray  # The share of each piece for which compute stood waiting.
    on_compute: np.ndarray
    pauses: Pieces
    stages: list[str]


def read_timing(source: Source, sample: Sample) -> TimingRows:
    names, columns = Names(), dict[str, list[np.ndarray]]()
    types: dict[str, type] = {
        "step": np.int32,
        "rank": np.int32,
        "microbatch": np.int32,
        "layer": np.int16,
        "phase": np.int8,
    }
    types |= {"start_ns": np.int64, "end_ns": np.int64, "blocked": np.float16}
    with source.open(["timing"]) as db:
        for batch in batches(db, _ROWS.format(steps=step_condition(sample.steps))):
            columns.setdefault("stage", []).append(names.encode(batch["stage"]).astype(np.int16))
            for column, dtype in types.items():
                columns.setdefault(column.removesuffix("_ns"), []).append(integers(batch, column, dtype))
    joined = {column: np.concatenate(columns.pop(column)) for column in list(columns)}
    blocked, stage = joined.pop("blocked"), joined["stage"]
    pieces = Pieces(**joined, name=stage, role=_roles(list(names.codes), stage, blocked))
    del joined
    if sample.segment.mesh.get("ep", 1) == 1:  # A trainer may then still mark the all-to-alls, and send nothing.
        marked, length = pieces.role == Role.EXCHANGE, pieces.end - pieces.start
        if source.config or length[marked].sum() < 0.02 * length.sum():
            pieces.role[marked] = Role.COMPUTE

    is_pause = stage == names.codes.get(GC_STAGE, -1)
    pauses, kept = pieces.take(np.flatnonzero(is_pause)), np.flatnonzero(~is_pause)
    if not len(kept):
        pieces = _whole_steps(source, sample, pauses, names.code(WHOLE_STEP))
        blocked, kept = np.zeros(len(pieces), np.float16), np.arange(len(pieces))
    order = kept[np.argsort(_sort_key(pieces)[kept], kind="stable")]
    pieces.rearrange(order)
    _number_microbatches(pieces)
    blocked, on_compute = _flatten(pieces, blocked[order])
    return TimingRows(pieces, blocked, on_compute, pauses, list(names.codes))


def rank_times(pieces: Pieces) -> tuple[np.ndarray, np.ndarray]:
    """The starts and the ends on one axis, on which each rank's step follows the one before it."""
    slot = group_ids(pieces.step, pieces.rank)
    first = group_min(slot, pieces.start)
    lengths = group_max(slot, pieces.end) - first + 1
    shift = (np.cumsum(lengths) - lengths - first)[slot]
    return pieces.start + shift, pieces.end + shift


def _sort_key(pieces: Pieces) -> np.ndarray:
    """Of rows that start together, an empty one comes first, and otherwise the longer, which may hold the other."""
    start, end = rank_times(pieces)
    length_class = np.where(end > start, 63 - np.frexp(end - start)[1], 0)
    return start * 64 + length_class


def _roles(stages: list[str], stage: np.ndarray, blocked: np.ndarray) -> np.ndarray:
    blocks = np.bincount(stage, blocked > 0, len(stages)) > 0
    roles = []
    for name, ever_blocks in zip(stages, blocks, strict=True):
        otherwise = Role.COLLECTIVE if ever_blocks and name != "checkpoint" else Role.COMPUTE
        roles.append(next((role for role, pattern in _ROLES if re.search(pattern, name.lower())), otherwise))
    return np.array(roles, np.int8)[stage]


def _whole_steps(source: Source, sample: Sample, pauses: Pieces, stage: int) -> Pieces:
    """For a loop that marks only its steps: one piece for each step, on each rank that paused."""
    steps = np.array([step for step in sample.steps if step in sample.step_ms], np.int32)
    if not len(steps) or not len(pauses):
        raise CannotAnswer(
            f"{source.path} has no timed stage in the steps that were read. Wrap each in `Recorder.stage`."
        )
    ranks = np.unique(pauses.rank)
    first_pause = group_min(np.searchsorted(sample.steps, pauses.step), pauses.start, len(sample.steps))
    start = np.where(first_pause < 2**62, first_pause, 0)[np.searchsorted(sample.steps, steps)].repeat(len(ranks))
    length = np.array([round(sample.step_ms[step] * 1e6) for step in steps]).repeat(len(ranks))
    labels = {"step": steps.repeat(len(ranks)), "rank": np.tile(ranks, len(steps)), "stage": stage, "name": stage}
    return pauses.take(np.zeros(len(start), int), **labels, role=Role.COMPUTE, start=start, end=start + length)


def _number_microbatches(pieces: Pieces) -> None:
    """Where a pass's rows name no microbatch, the n-th run of a stage is the n-th microbatch."""
    in_pass = (pieces.phase > 0) & (pieces.role != Role.DATA)
    rows = np.flatnonzero(in_pass & (pieces.microbatch < 0) & (pieces.role != Role.COLLECTIVE))
    if (pieces.microbatch[in_pass & pieces.computes] >= 0).any():
        rows = rows[(pieces.phase[rows] == FORWARD) & (pieces.role[rows] != Role.PIPELINE)]
        pieces.phase[rows] = COUNTING
    else:
        rows = rows[pieces.role[rows] != Role.PIPELINE]
    labels = (pieces.step, pieces.rank, pieces.layer, pieces.stage, pieces.phase)
    pieces.microbatch[rows] = occurrence(group_ids(*(label[rows] for label in labels)))


def _flatten(pieces: Pieces, blocked: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Cut each stage that holds others into the stretches between them. Returns `blocked` and `on_compute`."""
    on_compute = _on_compute(pieces, blocked)
    for _ in range(8):
        rows = np.flatnonzero(on_compute)
        start, end = (times[rows] for times in rank_times(pieces))
        reach = reach_before(end)
        nested = (end <= reach) & (start < reach - (end - start) // 50)
        outer = rows[np.maximum.accumulate(np.where(nested, 0, np.arange(len(rows))))]
        inner = np.flatnonzero(nested & ~pieces.communicates[outer])
        if not len(inner):
            break
        outer, inner_rows = outer[inner], rows[inner]
        is_first, is_last = np.append(True, outer[1:] != outer[:-1]), np.append(outer[1:] != outer[:-1], True)
        resumes = np.maximum.accumulate(end[inner]) - end[inner] + pieces.end[inner_rows]
        until = np.where(is_last, pieces.end[outer], np.roll(pieces.start[inner_rows], -1))
        left = np.flatnonzero(until > resumes)
        rest = pieces.take(outer[left], start=resumes[left], end=until[left])
        pieces.end[outer[is_first]] = pieces.start[inner_rows[is_first]]
        order = np.argsort(np.append(2 * np.arange(len(pieces)), 2 * inner_rows[left] + 1), kind="stable")
        pieces.rearrange(order, [rest])
        blocked = np.append(blocked, np.zeros(len(rest), blocked.dtype))[order]
        on_compute = np.append(on_compute, np.ones(len(rest), bool))[order]
    return blocked, on_compute


def _on_compute(pieces: Pieces, blocked: np.ndarray) -> np.ndarray:
    """All but the transfers that ran beside compute, or beside another transfer that compute stood waiting for."""
    start, end = rank_times(pieces)
    on_compute = ~pieces.communicates
    rows = np.flatnonzero(~on_compute & ((blocked >= BLOCKING_SHARE) | (start == end)))
    work = np.flatnonzero(on_compute)
    # Clocks are read a little apart, so neighbours may seem to overlap by a sliver.
    under_way = np.append(start[work] + (end[work] - start[work]) // 50, 2**62)
    rows = rows[under_way[np.searchsorted(work, rows)] >= end[rows]]
    alone = start[rows] + (end[rows] - start[rows]) // 50 >= reach_before(end[rows]) - (start[rows] == end[rows])
    on_compute[rows[alone]] = True
    return on_compute
