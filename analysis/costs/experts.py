"""The time of a rank's experts as a line in the assignments that it served."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from moescope.analysis.selection import Selection, spans_text
from moescope.analysis.sources import dispatch, layout
from moescope.analysis.sources.grouping import GroupBy, join
from moescope.analysis.step.pieces import Rows, arrays, query
from moescope.analysis.step.replay import Share
from moescope.analysis.step.step import Step, rows_by_step
from moescope.planning.errors import CannotAnswer

PRECISE = 0.08  # A slope is trusted if its standard error is under this much of the mean time per assignment.
_SERVED = """
    WITH by_rank AS (
        SELECT step, layer, ep_group, CASE WHEN {has_microbatches} THEN microbatch ELSE -1 END AS microbatch, ep_rank,
               sum(assignments)::DOUBLE AS assignments
        FROM served GROUP BY ALL),
    batches AS (
        SELECT step, layer, ep_group, microbatch, avg(assignments) AS mean, max(assignments) AS most,
               row_number() OVER () AS batch
        FROM by_rank GROUP BY step, layer, ep_group, microbatch)
    SELECT entry, assignments, mean, most, batch
    FROM entries JOIN by_rank USING (step, layer, ep_group, microbatch, ep_rank)
         JOIN batches USING (step, layer, ep_group, microbatch)
    ORDER BY entry"""

# Time is not quite linear in tokens, so a slope taken near one load misleads about a very different one. What a starved
# rank saves against itself in the other layers shows the slope over the whole distance.
_STARVED = """
    WITH means AS (
        SELECT layer, rank, avg(count) AS count, avg(more) AS more, avg(time) AS time FROM points GROUP BY layer, rank),
    against_other_layers AS (
        SELECT layer, more, avg(count) OVER elsewhere - count AS fewer, avg(time) OVER elsewhere - time AS quicker,
               avg(count) OVER (PARTITION BY layer) AS usual
        FROM means WINDOW elsewhere AS (
            PARTITION BY rank ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING EXCLUDE CURRENT ROW))
    SELECT max(quicker / fewer) FILTER (fewer > usual / 5 AND -more > usual / 5) AS slope
    FROM against_other_layers GROUP BY layer ORDER BY layer"""


@dataclass(slots=True)
class ExpertFit:
    """Each array has an entry for each rank in each dispatch batch, forward and backward together."""

    step: np.ndarray
    microbatch: np.ndarray
    layer: np.ndarray
    rank: np.ndarray
    time_ms: np.ndarray
    assignments: np.ndarray
    mean_assignments: np.ndarray  # Over the ranks of its batch.
    most_assignments: np.ndarray
    batch: np.ndarray
    slope_ms: np.ndarray  # Per assignment, by layer. NaN where their number never varies.
    pieces: np.ndarray  # The experts' pieces, and for each its entry and its part of that entry's time.
    entry: np.ndarray
    part: np.ndarray

    def time_of(self, assignments: np.ndarray) -> Share:
        """What so many assignments of each entry take, as a share of its pieces."""
        return Share(self.pieces, 1e6 * (np.nan_to_num(self.slope_ms) * assignments)[self.entry] * self.part)

    @property
    def surplus(self) -> Share:
        return self.time_of(self.assignments - self.mean_assignments)

    @property
    def fitted_ms(self) -> np.ndarray:
        by_tokens = np.nan_to_num(self.slope_ms) * self.assignments
        return self.time_ms - _less_mean(self.time_ms - by_tokens, GroupBy(self.layer))


def counted_batches(step: Step) -> dispatch.Batches | None:
    """Of the last steps whose `dispatch` rows are quick to read. In the others, imbalance is told from times alone."""
    source = step.source
    with suppress(CannotAnswer):
        if step.steps and source.run and source.definition("dispatch"):
            step_rows = rows_by_step(source, "dispatch", step.where).rows.max(initial=1)
            count = max(layout.DISPATCH_ROWS // step_rows, 1)
            return dispatch.read_batches(source, Selection(step=spans_text(step.steps[-count:])), every_step=True)
    return None


def served_by(entries: dict[str, np.ndarray], batches: dispatch.Batches, served: np.ndarray, tp: int) -> pa.Table:
    """For the entries that were counted: what each served, and its batch's mean and most. `served` is [batches, ep]."""
    ep, rank = served.shape[1], entries["rank"]
    places = {
        "entry": np.arange(len(rank)),
        "ep_group": rank // (ep * tp) * tp + rank % tp,
        "ep_rank": rank // tp % ep,
    }
    counts = {name: key.repeat(ep) for name, key in batches.keys.items()}
    counts |= {"ep_rank": np.tile(np.arange(ep), len(served)), "assignments": served.ravel()}
    # Another trainer's labels may name no microbatch. A whole step is one batch then.
    sql = _SERVED.format(has_microbatches=(entries["microbatch"] >= 0).any())
    return query(sql, entries=entries | places, served=counts)


def fit_experts(
    step: Step, batches: dispatch.Batches, experts: Rows, work: np.ndarray, slowness: np.ndarray
) -> ExpertFit | None:
    """`work` is each piece's, and `slowness` its rank's. None if no piece has both a time and tokens."""
    labels = "step", "microbatch", "layer", "rank"
    spans = [span for span in layout.placements(step.source, None) if span[0] <= step.steps[-1] <= span[1]]
    if not spans:
        return None
    served = dispatch.served(batches, spans, as_run=True)[:, : spans[0][2].ep]
    groups = experts.group_by(*labels)
    counts = arrays(served_by(experts[groups.first].columns(*labels), batches, served, step.graph.layout.tp))
    time_ms = groups.sum(work)[counts.entry] / 1e6
    if not counts.assignments.sum() or not time_ms.sum():
        return None
    first = groups.first[counts.entry]
    entries, at_sound_pace = experts[first], time_ms / slowness[first]
    compared = GroupBy(counts.batch if served.shape[1] > 1 else entries.layer)
    entry = join([counts.entry], [groups.ids])
    is_counted = entry >= 0
    entry, work_ms = entry[is_counted], work[is_counted] / 1e6
    return ExpertFit(
        **entries.columns(*labels),
        time_ms=time_ms,
        assignments=counts.assignments,
        mean_assignments=counts.mean,
        most_assignments=counts.most,
        batch=counts.batch,
        slope_ms=_slopes(entries.layer, entries.rank, compared, counts.assignments, at_sound_pace),
        pieces=experts.rows[is_counted],
        entry=entry,
        part=work_ms / np.maximum(time_ms[entry], 1e-12),
    )


def _slopes(layer: np.ndarray, rank: np.ndarray, batches: GroupBy, count: np.ndarray, time: np.ndarray) -> np.ndarray:
    """A rank that is slow in its experts, and also has the most tokens, must not pass for costly tokens.

    So the slope comes from the narrowest comparison that is precise: a rank with itself in the layer, then with itself
    in any layer, and last with other ranks.
    """
    layers, ranks, rank_layers = GroupBy(layer), GroupBy(rank), GroupBy(layer, rank)
    more, longer = _less_mean(count, batches), _less_mean(time, batches)  # What slows a whole batch cancels.
    whole = GroupBy(np.zeros_like(layer))
    steepest = layers.sum(time) / np.maximum(layers.sum(count), 1)  # Or few tokens would take a negative time.
    slope, error = np.full(layers.size, np.nan), np.full(layers.size, np.inf)
    for fitted, against in ((layers, rank_layers), (whole, rank_layers), (whole, ranks), (whole, whole)):
        wider, wider_error = _lines(fitted, _less_mean(more, against), _less_mean(longer, against))
        agrees = (np.abs(wider - slope) < 3 * error) & (wider_error < error)
        is_precise = error < PRECISE * steepest
        is_better = (agrees | ~is_precise) & ~np.isnan(wider)
        slope = np.where(is_better, wider, slope)
        error = np.where(is_better, wider_error, error)
    points = {"layer": layer, "rank": rank, "count": count, "more": more, "time": time}
    slope = np.fmax(slope, query(_STARVED, points=points)["slope"].to_numpy())
    return np.clip(slope, 0, steepest)[layers.ids]


def _lines(groups: GroupBy, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each group's slope through the origin and its standard error. Outliers are pulled in."""
    squares = groups.sum(x * x)
    squares[squares < 1e-6] = np.nan
    slope = groups.sum(x * y) / squares
    for _ in range(4):
        residual = y - np.nan_to_num(slope)[groups.ids] * x
        limit = 3 * np.median(np.abs(residual))
        residual = np.clip(residual, -limit, limit)
        slope += groups.sum(x * residual) / squares
    # Taking out the means leaves as few as half of the rows free.
    error = np.sqrt(2 * groups.mean(residual**2) / squares)
    return slope, np.where(np.isnan(error) | (groups.count < 8), np.inf, error)


def _less_mean(values: np.ndarray, groups: GroupBy) -> np.ndarray:
    return values - groups.mean_over(values)
