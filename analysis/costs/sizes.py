"""The factor `size[microbatch]`: how much more work one microbatch is than another."""

from dataclasses import dataclass

import numpy as np

from moescope.analysis.sources.grouping import GroupBy
from moescope.analysis.step.graph import RankLayout
from moescope.analysis.step.pieces import WEIGHTS, Rows, arrays, query
from moescope.analysis.step.replay import NOTHING, Share

# Noise strikes two halves of a microbatch apart, and long sequences slow both. What they share must be so much more.
SHARED_TIMES = 2
_RATIOS = """
    WITH marked AS (
        -- Kernels change with a batch's shape, but a pass that the capture cut off has far fewer.
        SELECT *, 5 * runs < 4 * avg(runs) OVER (PARTITION BY step, pp_stage, half) AS is_cut FROM passes)
    SELECT *, ns / greatest(avg(ns) OVER alike, 1) AS ratio, count(*) OVER alike AS peers
    FROM marked WINDOW alike AS (PARTITION BY step, pp_stage, half, is_cut) ORDER BY pass"""
_HALVES = """
    WITH halves AS (
        SELECT pipeline, avg(ratio) FILTER ({half}) AS one, avg(ratio) FILTER (NOT {half}) AS other
        FROM ratios WHERE peers > 1 GROUP BY step, pipeline, microbatch)
    SELECT (one + other) / 2 - 1 AS shared, (one - other) / 2 AS apart,
           avg(shared) OVER (PARTITION BY pipeline) AS steady, count(*) OVER (PARTITION BY pipeline) AS microbatches
    FROM halves WHERE shared IS NOT NULL"""


@dataclass(frozen=True, slots=True)
class Sizes:
    excess: Share  # Above the mean microbatch of the pipeline stage. Empty if what varies is only noise.
    spread: float = 0.0  # The standard deviation of a microbatch's time, over the mean.
    longest: float = 1.0


def fit_sizes(layout: RankLayout, batched: Rows, work: np.ndarray, ranks_had_more_tokens: bool) -> Sizes | None:
    """Of the pieces whose time follows their microbatch. None if there are too few microbatches to tell."""
    has_both_ways = batched.is_backward.any() and not batched.is_backward.all()
    half = batched.is_backward if has_both_ways else batched.layer % 2 == 1
    passes = batched.group_by("step", "rank", "microbatch", half)
    first = batched[passes.first]
    pipeline = layout.pipeline[first.rank]
    columns = first.columns("step", "microbatch", "pp_stage") | {
        "pass": np.arange(passes.size),
        "half": half[passes.first],
        "pipeline": pipeline,
        "ns": passes.sum(work),
        "runs": passes.sum(batched.phase != WEIGHTS),
    }
    ratios = query(_RATIOS, passes=columns)

    # A long microbatch is long on every stage, where a device that falters is slow on one.
    ranks_share_batches = GroupBy(pipeline).size < GroupBy(first.rank).size
    in_pipeline = layout.pp_stage.max() > 0 and ranks_share_batches
    halves = arrays(query(_HALVES.format(half="pp_stage % 2 = 1" if in_pipeline else "half"), ratios=ratios))
    if len(halves.shared) < 8:
        return None
    # A rank's steady pace is no matter of batches.
    may_be_pace = not in_pipeline and not ranks_had_more_tokens and halves.microbatches.max() >= 4
    shared = halves.shared - halves.steady if may_be_pace else halves.shared
    if _trimmed_rms(shared) <= SHARED_TIMES * _trimmed_rms(halves.apart):
        return Sizes(NOTHING)
    above = 1 - 1 / np.maximum(ratios["ratio"].to_numpy(), 1e-9)
    excess = Share(batched.rows, work * above[passes.ids])
    return Sizes(excess, float(halves.shared.std()), float(1 + halves.shared.max()))


def _trimmed_rms(values: np.ndarray) -> float:
    """Without the largest 2%, so that one stall decides nothing."""
    kept = len(values) - len(values) // 50 - 1
    return float(np.sqrt(np.sort(values**2)[:kept].mean()))
