"""Fit the time of a rank's experts against the assignments that it served."""

from dataclasses import dataclass

import numpy as np

from moescope.analysis.prediction.loads import Served
from moescope.analysis.sources import layout
from moescope.analysis.sources.source import Source
from moescope.analysis.step.arrays import first_row, group_ids, group_mean, group_quantile, last_row, order_by
from moescope.analysis.step.graph import Share, StepGraph
from moescope.analysis.step.pieces import FORWARD, Role

PRECISE = 0.08  # A slope is trusted if its standard error is under this much of the mean time per assignment.
STARVED = 0.2  # A rank that serves this much less than the mean in a layer.


@dataclass(frozen=True, slots=True)
class ExpertFit:
    """Each array has an entry for each rank in each dispatch batch, forward and backward together."""

    step: np.ndarray
    microbatch: np.ndarray
    layer: np.ndarray
    rank: np.ndarray
    assignments: np.ndarray
    mean_assignments: np.ndarray  # Over the ranks of its batch.
    most_assignments: np.ndarray
    time_ms: np.ndarray
    slope_ms: np.ndarray  # Per assignment, by layer. NaN where their number never varies.
    batch: np.ndarray
    pieces: np.ndarray  # The experts' pieces, and for each its entry and its part of that entry's time.
    entry: np.ndarray
    part: np.ndarray

    def spread(self, entry_ms: np.ndarray) -> Share:
        """Milliseconds of each entry, as a share of its pieces."""
        return Share(self.pieces, 1e6 * entry_ms[self.entry] * self.part)

    @property
    def surplus(self) -> Share:
        """What the assignments above the mean took."""
        return self.spread(np.nan_to_num(self.slope_ms) * (self.assignments - self.mean_assignments))

    @property
    def fixed_ms(self) -> np.ndarray:
        return _means(self.time_ms - np.nan_to_num(self.slope_ms) * self.assignments, self.layer)


def counted_steps(source: Source, graph: StepGraph) -> list[int]:
    """The last steps whose `dispatch` rows are quick to read. In the others, imbalance is told from times alone."""
    passes = np.count_nonzero((graph.pieces.role == Role.EXPERTS) & (graph.pieces.phase <= FORWARD))
    rows = passes * layout.sizes(source).experts / len(graph.steps)
    return graph.steps[-max(int(layout.DISPATCH_ROWS / max(rows, 1)), 1) :]


def fit_experts(graph: StepGraph, work: np.ndarray, served: Served) -> ExpertFit | None:
    """None if no layer has both times and tokens."""
    pieces = graph.pieces
    rows = np.flatnonzero((pieces.role == Role.EXPERTS) & (pieces.layer >= 0))
    labels = [label[rows] for label in (pieces.step, pieces.microbatch, pieces.layer, pieces.rank)]
    entry = group_ids(*labels)
    step, microbatch, layer, rank = (label[first_row(entry)] for label in labels)
    counts = served_by(graph, served, step, microbatch, layer, rank)
    time_ms = np.bincount(entry, work[rows]) / 1e6
    known = (counts[0] >= 0) & (time_ms > 0)
    if not known.any() or not counts[0][known].sum():
        return None
    rows, entry = rows[known[entry]], (np.cumsum(known) - 1)[entry[known[entry]]]
    step, microbatch, layer, rank, time_ms = (column[known] for column in (step, microbatch, layer, rank, time_ms))
    assignments, mean, most, batch = (column[known] for column in counts)
    batch = group_ids(batch.astype(np.int64))

    is_attention = np.array([name == "attention" for name in (*graph.stages, None)])[pieces.stage] & pieces.computes
    attention = np.bincount(pieces.rank[is_attention], work[is_attention], int(rank.max()) + 1)[rank]
    compared = batch if served.assignments.shape[1] > 1 else layer
    slope_ms = _slopes(layer, rank, compared, assignments, time_ms, attention)
    part = work[rows] / 1e6 / time_ms[entry]
    return ExpertFit(
        step, microbatch, layer, rank, assignments, mean, most, time_ms, slope_ms, batch, rows, entry, part
    )


def served_by(
    graph: StepGraph, served: Served, step: np.ndarray, microbatch: np.ndarray, layer: np.ndarray, rank: np.ndarray
) -> np.ndarray:
    """Four rows: the assignments of each entry, its batch's mean and most, and its batch. -1 where none was counted."""
    keys, counts = served.keys, served.assignments.astype(float)
    ep, tp = counts.shape[1], graph.layout.tp
    batch_keys = [keys[name] for name in ("step", "layer", "ep_group", "microbatch")]
    entry_keys = [step, layer, rank // (ep * tp) * tp + rank % tp, microbatch]
    if (microbatch < 0).all():  # Another trainer's labels may not say. A whole step is one batch then.
        batch_keys, entry_keys = batch_keys[:3], entry_keys[:3]
    ids = group_ids(*(np.concatenate(pair) for pair in zip(batch_keys, entry_keys, strict=True)))
    of_batch, of_entry = ids[: len(counts)], ids[len(counts) :]
    summed = np.zeros((int(ids.max(initial=0)) + 1, ep))
    np.add.at(summed, of_batch, counts)
    found = [summed[of_entry, rank // tp % ep], summed.mean(axis=1)[of_entry], summed.max(axis=1)[of_entry], of_entry]
    return np.where(last_row(of_batch, len(summed))[of_entry] >= 0, found, -1)


def _slopes(
    layer: np.ndarray, rank: np.ndarray, batch: np.ndarray, count: np.ndarray, time: np.ndarray, attention: np.ndarray
) -> np.ndarray:
    """A slow rank that also has the most tokens must not pass for costly tokens.

    So the slope comes from the narrowest comparison that is precise: a rank with itself in the layer, then in any
    layer, then across layers. The last resort compares ranks, each as fast as its attention shows it to be.
    """
    cell = group_ids(layer, rank)
    many_ranks = len(np.unique(rank)) >= 8
    usual = group_quantile(layer, attention)[layer] if many_ranks else _means(attention, batch)
    slowness = np.divide(attention, usual, out=np.ones(len(count)), where=(attention > 0) & (usual > 0))
    if many_ranks:
        # Batches of unequal length move every rank's attention a little. What stands out is a slow rank, whose
        # assignments would make the line too steep for all the others.
        slowness[np.abs(slowness - 1) < 6 * np.median(np.abs(slowness - 1))] = 1
        time, slowness = time / slowness, np.ones(len(count))
    x, y = count - _means(count, batch), time - _means(time, batch)  # What slows a whole batch cancels.
    within = x - _means(x, cell), y - _means(y, cell)
    between = x, time / slowness - _means(time / slowness, batch)
    steepest = time.sum() / count.sum()  # A steeper line would give few tokens a negative time.
    fits = [_line(*points) for points in (within, (x - _means(x, rank), y - _means(y, rank)), between)]
    shared = _most_precise(fits, steepest)
    slopes, by_layer = np.full(int(layer.max()) + 1, np.nan), order_by(layer)
    steepest_by_layer = np.bincount(layer, time) / np.maximum(np.bincount(layer, count), 1)
    for rows in np.split(by_layer, np.flatnonzero(np.diff(layer[by_layer])) + 1):
        steepest = steepest_by_layer[layer[rows[0]]]
        slope, _ = _most_precise([_line(within[0][rows], within[1][rows]), shared], steepest)
        slopes[layer[rows[0]]] = np.clip(slope, 0, steepest)

    # Time is not quite linear in tokens, so a slope taken near one load misleads about a very different one. What a
    # starved rank saves against itself in the other layers shows the slope over the whole distance.
    first, rows_here = first_row(cell), np.bincount(cell)
    rows_elsewhere = np.bincount(rank)[rank[first]] - rows_here

    def less_than_elsewhere(values: np.ndarray) -> np.ndarray:
        here = np.bincount(cell, values)
        return (np.bincount(rank, values)[rank[first]] - here) / np.maximum(rows_elsewhere, 1) - here / rows_here

    fewer, mean_count = less_than_elsewhere(count), _means(count, layer)[first]
    starved = (group_mean(cell, x) < -STARVED * mean_count) & (rows_elsewhere > 0) & (fewer > STARVED * mean_count)
    layers = layer[first][starved]
    np.fmax.at(
        slopes, layers, np.minimum(less_than_elsewhere(time)[starved] / fewer[starved], steepest_by_layer[layers])
    )
    return slopes[layer]


def _most_precise(fits: list[tuple[float, float]], steepest: float) -> tuple[float, float]:
    """Slopes with their errors, narrowest comparison first. A wider one serves unless a precise one denies it."""
    best = fits[0]
    for wider in fits[1:]:
        agrees = abs(wider[0] - best[0]) < 3 * best[1] and wider[1] < best[1]
        if agrees or not best[1] < PRECISE * steepest:
            best = wider
    return best


def _line(x: np.ndarray, y: np.ndarray) -> tuple[float, float]:
    """A slope through the origin and its standard error. Outliers, such as a preempted stage, are pulled in (Huber)."""
    if (squares := (x * x).sum()) < 1e-6:
        return np.nan, np.inf
    slope = (x * y).sum() / squares
    for _ in range(4):
        residual = y - slope * x
        limit = 3 * np.median(np.abs(residual))
        residual = np.clip(residual, -limit, limit)
        slope += (x * residual).sum() / squares
    # Taking out the means leaves as few as half of the rows free.
    return slope, np.sqrt(2 * np.mean(residual**2) / squares) if len(x) >= 8 else np.inf


def _means(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Each row's group's mean."""
    return group_mean(groups, values)[groups]
