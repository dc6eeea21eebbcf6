"""Read a `timing` table of any trainer into pieces, and tell which of them ran on the compute stream."""

import re

import numpy as np

from moescope.analysis.sources.columns import encoded, take
from moescope.analysis.sources.derived.intervals import reach_before
from moescope.analysis.sources.grouping import NEVER, GroupBy, changes
from moescope.analysis.sources.source import Source
from moescope.analysis.step.pieces import (
    APART_STAGES,
    COUNTING,
    FORWARD,
    LOADER_NAMES,
    PHASE_SQL,
    Names,
    Pieces,
    Role,
    read_columns,
)
from moescope.instrumentation.labels import GC_STAGE

COMPUTE_STREAM = 0  # A transfer beside it runs on a stream that is numbered by its role.
# What a stage's name suggests. Whether it is a transfer is decided by how it behaves.
_ROLES = {
    Role.DATA: LOADER_NAMES,
    Role.ROLLOUT: r"^rollout$",
    Role.APART: f"^({'|'.join(APART_STAGES)})$",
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
    pieces = Pieces(**read_columns([encoded(source.query("timing", sql))], {"stage": names}))
    pieces.stage = pieces.name = pieces.stage.astype(np.int16)
    is_pause = pieces.stage == names.codes.get(GC_STAGE, -1)
    if is_pause.all():
        raise source.lacks("timed stage in the steps that were read", "wrap each in `Recorder.stage`")
    pauses = pieces.take(np.flatnonzero(is_pause))
    pieces.rank_step = pieces.group_by("step", "rank").ids
    order = _in_order(pieces.on_one_axis())
    pieces.rearrange(order[~is_pause[order]])
    pieces.rank_step = GroupBy(pieces.rank_step).ids  # A rank's step may have held only pauses.

    laid_out = pieces.on_one_axis()
    pieces.role = laid_out.role = _roles(laid_out, list(names.codes))
    pieces.stream = laid_out.stream = np.where(_on_compute(laid_out), np.int8(COMPUTE_STREAM), pieces.role)
    _number_microbatches(pieces)
    while _cut_outer_stages(pieces, laid_out):
        laid_out = pieces.on_one_axis()
    return pieces, pauses, list(names.codes)


def _in_order(pieces: Pieces) -> np.ndarray:
    """Of rows that start together, an empty one comes first, and otherwise the longer, which may hold the other."""
    _, bits = np.frexp(pieces.ns)
    length_class = np.where(bits > 0, 63 - bits, 0)
    return np.argsort(pieces.start * 64 + length_class, kind="stable")


def _roles(pieces: Pieces, stages: list[str]) -> np.ndarray:
    """A stage is a transfer if compute stands waiting for it, or if it is named as one and runs beside other stages."""
    sliver, next_start = pieces.sliver, np.append(pieces.start[1:], pieces.end[-1])
    overlaps_earlier = pieces.start + sliver < reach_before(pieces.end)
    overlaps_next = next_start < pieces.end - sliver

    def by_stage(values: np.ndarray) -> np.ndarray:
        return np.bincount(pieces.stage, values, len(stages))

    blocks = by_stage(pieces.blocked) > 0
    mostly_overlaps = by_stage(np.where(overlaps_earlier | overlaps_next, 1, -1)) > 0
    may_transfer = blocks | mostly_overlaps | (by_stage(pieces.ns) == 0)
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


def _on_compute(pieces: Pieces) -> np.ndarray:
    """All but the transfers that ran beside compute, or beside another transfer that compute stood waiting for."""
    on_compute = ~pieces.communicates
    work, transfers = pieces[on_compute], pieces[~on_compute]
    blocking = transfers[transfers.blocked >= transfers.ns - 5 * transfers.sliver]
    next_work = np.searchsorted(work.rows, blocking.rows)
    work_resumes = take(work.under_way, next_work, -NEVER)
    blocking = blocking[work_resumes >= blocking.end]
    is_alone = blocking.under_way >= reach_before(blocking.end)
    on_compute[blocking.rows] = is_alone | (blocking.ns == 0)
    return on_compute


def _number_microbatches(pieces: Pieces) -> None:
    """Where a pass's rows name no microbatch, the n-th run of a stage is the n-th microbatch."""
    computes = pieces.in_pass & pieces.computes
    exchanges = pieces.in_pass & (pieces.role == Role.EXCHANGE)
    unnumbered = pieces[(computes | exchanges) & ~pieces.in_microbatch]
    if (computes & pieces.in_microbatch).any():
        unnumbered = unnumbered[unnumbered.phase == FORWARD]
        pieces.phase[unnumbered.rows] = COUNTING
    runs = unnumbered.group_by("rank_step", "layer", "stage", "phase")
    pieces.microbatch[unnumbered.rows] = runs.row_number()


def _cut_outer_stages(pieces: Pieces, laid_out: Pieces) -> bool:
    """Cut each stage that holds others into the stretches between them. Returns whether there was one."""
    main = laid_out[laid_out.stream == COMPUTE_STREAM]
    reach = reach_before(main.end)
    is_nested = (main.end <= reach) & (main.under_way < reach)
    latest_outer = np.maximum.accumulate(np.where(is_nested, 0, main.rows))
    outer, inner = pieces[latest_outer[is_nested]], pieces[main.rows[is_nested]]
    is_held = ~outer.communicates & (inner.start < outer.end)
    if not is_held.any():
        return False
    outer, inner = outer[is_held], inner[is_held]
    is_first = changes(outer.rows)
    is_last = np.roll(is_first, -1)
    inner_end = laid_out.end[inner.rows]
    resumes = inner.end + np.maximum.accumulate(inner_end) - inner_end
    until = np.where(is_last, outer.end, np.roll(inner.start, -1))
    has_rest = until > resumes
    rest = pieces.take(outer.rows[has_rest], start=resumes[has_rest], end=until[has_rest])
    pieces.end[outer.rows[is_first]] = inner.start[is_first]
    pieces.insert(rest, before=inner.rows[has_rest] + 1)
    return True
