"""Measure the time above the mean among microbatches, a pipeline's stages, or an expert group's ranks."""

from dataclasses import dataclass

import numpy as np

from moescope.analysis.step.arrays import find_row, first_row, group_ids, group_mean, group_quantile
from moescope.analysis.step.graph import Share, StepGraph
from moescope.analysis.step.pieces import BACKWARD, WEIGHTS, Role

# Noise affects a microbatch's forward and backward independently, and a long sequence slows both. The variation that
# they share must be this many times the rest.
SHARED_TIMES = 2


@dataclass(frozen=True, slots=True)
class UnevenBatches:
    excess: Share  # Above the mean microbatch of the pipeline stage. Empty if what varies is only noise.
    spread: float  # The standard deviation of a microbatch's time, over the mean.
    longest: float


@dataclass(frozen=True, slots=True)
class UnevenStages:
    excess: Share
    work_ms: np.ndarray  # Per step, on the mean rank of each stage.
    layers: np.ndarray  # How many each holds.
    layer_ms: float  # What the median layer takes of that.
    quickest_layer_ms: np.ndarray  # Of each stage, or 0 if it holds none.


def uneven_batches(graph: StepGraph, work: np.ndarray) -> UnevenBatches | None:
    """None if the record cannot tell a long microbatch from noise."""
    pieces = graph.pieces
    spread_out = (pieces.role == Role.EXPERTS) & (graph.layout.ep_group >= 0)[pieces.rank]
    rows = np.flatnonzero(pieces.computes & ~spread_out & (pieces.phase > 0))
    is_backward = np.isin(pieces.phase[rows], (BACKWARD, WEIGHTS))
    half = is_backward if is_backward.any() and not is_backward.all() else pieces.layer[rows] % 2 == 1
    cell = group_ids(pieces.step[rows], pieces.rank[rows], pieces.microbatch[rows], half)
    if not len(cell):
        return None
    first = first_row(cell)
    step, rank, microbatch = (label[rows[first]] for label in (pieces.step, pieces.rank, pieces.microbatch))
    time, runs = np.bincount(cell, work[rows]), np.bincount(cell, pieces.phase[rows] != WEIGHTS).astype(np.int64)
    # Kernels change with a batch's shape, but a pass that the capture cut off has far fewer.
    alike = group_ids(step, graph.layout.pp_stage[rank], half[first])
    alike = group_ids(alike, runs < 0.8 * group_mean(alike, runs)[alike])
    ratio = time / np.maximum(group_mean(alike, time)[alike], 1)

    batch = group_ids(step, rank, microbatch)
    paired = np.flatnonzero((np.bincount(batch)[batch] == 2) & (np.bincount(alike)[alike] > 1))
    if len(paired) < 8:
        return None
    above = ratio[paired].reshape(-1, 2) - 1
    of_rank = rank[paired[::2]]
    shared, apart = above.mean(axis=1), np.diff(above, axis=1)[:, 0] / 2
    # A rank's steady pace is no matter of batches, unless every stage of its pipeline shares it.
    if np.bincount(of_rank).max() >= 4 and graph.layout.pp_stage.max() == 0:
        shared = shared - group_mean(of_rank, shared)[of_rank]
    real = _trimmed_rms(shared) > SHARED_TIMES * _trimmed_rms(apart)
    excess = Share(rows, work[rows] * (1 - 1 / np.maximum(ratio, 1e-9))[cell])
    return UnevenBatches(excess if real else excess.only(np.arange(0)), float(shared.std()), float(1 + shared.max()))


def uneven_stages(graph: StepGraph, work: np.ndarray) -> UnevenStages | None:
    """None without a pipeline."""
    pieces, stages = graph.pieces, graph.layout.pp_stage
    if len(np.unique(stages[graph.ranks])) < 2:
        return None
    rows = np.flatnonzero(pieces.computes)
    rows = rows[pieces.phase[rows] > 0] if pieces.phase[rows].any() else rows
    stage, ranks = stages[pieces.rank[rows]], np.bincount(stages[graph.ranks])
    cell = 2 * stage + np.isin(pieces.phase[rows], (BACKWARD, WEIGHTS))
    totals = np.bincount(cell, work[rows], 2 * len(ranks)).reshape(-1, 2) / np.maximum(ranks, 1)[:, None]
    saved = 1 - totals[ranks > 0].mean(axis=0) / np.maximum(totals, 1)

    layered = np.flatnonzero(pieces.layer[rows] >= 0)
    layer = group_ids(stage[layered], pieces.layer[rows[layered]])
    stage_of_layer = stage[layered[first_row(layer)]]
    layer_ns = np.bincount(layer, work[rows[layered]]) / ranks[stage_of_layer]
    return UnevenStages(
        Share(rows, work[rows] * saved.ravel()[cell]),
        totals.sum(axis=1) * graph.per_step_ms(1),
        np.bincount(stage_of_layer, minlength=len(ranks)),
        graph.per_step_ms(np.median(layer_ns)) if len(layer_ns) else 0.0,
        group_quantile(stage_of_layer, layer_ns, 0, len(ranks)) * graph.per_step_ms(1),
    )


def uneven_experts(graph: StepGraph, work: np.ndarray, uncounted: np.ndarray) -> Share | None:
    """Each rank's expert time above its group's mean, for the pieces whose tokens were not counted, if any."""
    pieces, group = graph.pieces, graph.wiring.group
    rows = np.flatnonzero(uncounted)
    if not len(rows):
        return None
    # Without labels, a batch is what lies before one collective.
    following = np.zeros(len(rows), np.int64)
    if (unlabelled := np.flatnonzero((pieces.layer[rows] < 0) | (pieces.microbatch[rows] < 0))).size:
        role = Role.EXCHANGE if (pieces.role == Role.EXCHANGE).any() else Role.COLLECTIVE
        members, asking = np.flatnonzero((group >= 0) & (pieces.role == role)), rows[unlabelled]
        found = find_row(pieces.rank[members], pieces.start[members], pieces.rank[asking], pieces.start[asking], True)
        following[unlabelled] = np.append(group[members] + 1, -1)[found]
    rows, following = rows[following >= 0], following[following >= 0]
    labelled = following == 0
    labels = (
        np.where(labelled, label[rows], -1) for label in (pieces.step, pieces.microbatch, pieces.layer, pieces.phase)
    )
    batch = group_ids(graph.layout.ep_group[pieces.rank[rows]], *labels, following)
    cell = group_ids(batch, pieces.rank[rows])
    time, batch_of_cell = np.bincount(cell, work[rows]), batch[first_row(cell)]
    return Share(rows, work[rows] * (1 - group_mean(batch_of_cell, time)[batch_of_cell] / np.maximum(time, 1))[cell])


def _trimmed_rms(values: np.ndarray) -> float:
    """Without the largest 2%, so that one stall decides nothing."""
    return float(np.sqrt(np.mean(np.sort(values**2)[: len(values) - len(values) // 50 - 1])))
