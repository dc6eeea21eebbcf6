"""The cost model. Once the host's pauses are taken out, a piece of compute takes

    (fixed[operation] + slope[operation] × tokens) × pace[rank, step] × size[microbatch] × weight[stage]

Each factor is fitted to what the ones before it leave, and given as the share of the durations that would go if it had
its usual value. So no nanosecond belongs to two.
"""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from moescope.analysis.costs.devices import find_slow_devices
from moescope.analysis.costs.experts import ExpertFit, counted_batches, fit_experts
from moescope.analysis.costs.host import host_time
from moescope.analysis.sources.columns import take
from moescope.analysis.sources.grouping import GroupBy, asof_join
from moescope.analysis.step.graph import NOTHING, Share
from moescope.analysis.step.pieces import WEIGHTS, Role, arrays, query
from moescope.analysis.step.step import Step
from moescope.planning.errors import CannotAnswer

# Noise strikes two parts of a microbatch apart, and long sequences slow both. What they share must be so much more.
SHARED_TIMES = 2
_HALVES = """
    SELECT any_value(pipeline) AS pipeline, (avg(ratio) FILTER (half) + avg(ratio) FILTER (NOT half)) / 2 - 1 AS shared,
           (avg(ratio) FILTER (half) - avg(ratio) FILTER (NOT half)) / 2 AS apart
    FROM passes GROUP BY step, pipeline, microbatch HAVING shared IS NOT NULL"""


@dataclass(frozen=True, slots=True)
class Sizes:
    excess: Share  # Above the mean microbatch of the pipeline stage. Empty if what varies is only noise.
    spread: float = 0.0  # The standard deviation of a microbatch's time, over the mean.
    longest: float = 1.0


@dataclass(frozen=True, slots=True)
class Weights:
    excess: Share  # Above the mean stage.
    rank_ms: np.ndarray  # Each rank's work per step, at a sound pace.
    stage_ms: np.ndarray  # The mean of that in each stage.


class CostModel:
    """A factor is None if the record cannot show it. Get one with `step.derived(CostModel)`."""

    def __init__(self, step: Step) -> None:
        self.step, self.graph = step, step.graph
        self.host = host_time(step)
        self.left = self.graph.durations.without(*filter(None, self.host))  # What no factor explains.
        pieces = self.graph.pieces
        is_expert = self._experts()
        is_spread = is_expert & (self.graph.layout.ep_group >= 0)[pieces.rank]
        # A stage in which a rank waits for another need not take equally long.
        is_own_work = pieces.computes & (self.graph.wiring.group < 0)
        if self.left.work[is_own_work & ~is_spread].sum() < self.left.work[pieces.computes].sum() / 10:
            is_own_work = pieces.computes

        self.devices = find_slow_devices(step, self.left.work, is_own_work & ~is_spread)
        self.experts = self._fit_experts(np.flatnonzero(is_expert & (pieces.layer >= 0)))
        self.imbalance: Share | None = None
        is_uncounted = is_spread.copy()
        if self.experts and is_spread.any():  # With their tokens taken out, the experts are equal work too.
            self.imbalance = self._take(self.experts.surplus)
            is_uncounted[self.experts.pieces] = False
            self.devices = find_slow_devices(step, self.left.work, is_own_work & ~is_uncounted)
        self._take(self.devices.excess)
        if is_uncounted.any():
            counted, by_time = self.imbalance or NOTHING, self._take(self._above_expert_group(is_uncounted))
            self.imbalance = Share(np.append(counted.pieces, by_time.pieces), np.append(counted.work, by_time.work))

        self.sizes = self._sizes(np.flatnonzero(pieces.computes & ~is_spread & (pieces.phase > 0)))
        self.weights = self._weights()

    def all_of(self, chosen: np.ndarray) -> Share:
        """What is left of these pieces' work."""
        rows = np.flatnonzero(chosen)
        return Share(rows, self.left.work[rows])

    def _take(self, share: Share) -> Share:
        self.left.work[share.pieces] = np.maximum(self.left.work[share.pieces] - share.work, 0)
        return share

    def _experts(self) -> np.ndarray:
        """Where no stage is named for them, any of a layer's compute may follow the tokens that were routed."""
        pieces = self.graph.pieces
        is_named = pieces.role == Role.EXPERTS
        if is_named.any() or self.step.record == "capture" or not self.step.source.has("dispatch"):
            return is_named
        return pieces.computes & (pieces.layer >= 0)

    def _fit_experts(self, rows: np.ndarray) -> ExpertFit | None:
        step, work = self.step, self.left.work
        if len(rows) and step.steps and step.source.run and step.source.definition("dispatch"):
            at_sound_pace = self.left.without(self.devices.excess, self.devices.doubtful).work[rows]
            with suppress(CannotAnswer):
                slowness = np.maximum(work[rows], 1) / np.maximum(at_sound_pace, 1)
                return fit_experts(step, rows, work, slowness, counted_batches(step, rows))
        return None

    def _above_expert_group(self, is_uncounted: np.ndarray) -> Share:
        """For experts whose tokens were not counted: each rank's time above its group's mean, batch by batch."""
        graph, pieces, group = self.graph, self.graph.pieces, self.graph.wiring.group
        rows = np.flatnonzero(is_uncounted)
        # Without labels, a batch is what lies before one collective.
        has_labels = (pieces.layer[rows] >= 0) & (pieces.microbatch[rows] >= 0)
        role = Role.EXCHANGE if (pieces.role == Role.EXCHANGE).any() else Role.COLLECTIVE
        members, asking = np.flatnonzero((group >= 0) & (pieces.role == role)), rows[~has_labels]
        following = np.zeros(len(rows), np.int64)
        found = asof_join(pieces.rank[members], pieces.start[members], pieces.rank[asking], pieces.start[asking], True)
        following[~has_labels] = take(group[members], found)
        is_known = following >= 0
        rows, has_labels, following = rows[is_known], has_labels[is_known], following[is_known]

        labels = pieces.columns(rows, "step", "microbatch", "layer", "phase").values()
        batches = GroupBy(
            graph.layout.ep_group[pieces.rank[rows]], following, *(label * has_labels for label in labels)
        )
        entries = GroupBy(batches.ids, pieces.rank[rows])
        time, of_batch = entries.sum(self.left.work[rows]), GroupBy(batches.ids[entries.first])
        above = 1 - of_batch.mean(time)[of_batch.ids] / np.maximum(time, 1)
        return Share(rows, self.left.work[rows] * above[entries.ids])

    def _sizes(self, rows: np.ndarray) -> Sizes | None:
        config, pieces, layout = self.step.source.config, self.graph.pieces, self.graph.layout
        if config and not config.data.mask_documents:  # Our trainer's sequences are then all equal work.
            return Sizes(NOTHING)
        is_backward = pieces.is_backward[rows]
        half = is_backward if is_backward.any() and not is_backward.all() else pieces.layer[rows] % 2 == 1
        labels = pieces.columns(rows, "step", "rank", "microbatch") | {"half": half}
        passes = GroupBy(*labels.values())
        step, rank, microbatch, half = (label[passes.first] for label in labels.values())
        time, runs = passes.sum(self.left.work[rows]), passes.sum(pieces.phase[rows] != WEIGHTS)
        # Kernels change with a batch's shape, but a pass that the capture cut off has far fewer.
        alike = GroupBy(step, layout.pp_stage[rank], half)
        alike = GroupBy(alike.ids, 5 * runs < 4 * alike.mean(runs)[alike.ids])
        ratio = time / np.maximum(alike.mean(time)[alike.ids], 1)

        # A long microbatch is long on every stage, where a device that falters is slow on one.
        in_pipeline = layout.pp_stage.max() > 0 and GroupBy(layout.pipeline[rank]).size < GroupBy(rank).size
        columns = {"step": step, "pipeline": layout.pipeline[rank], "microbatch": microbatch, "ratio": ratio}
        columns["half"] = layout.pp_stage[rank] % 2 == 1 if in_pipeline else half
        sizes = arrays(query(_HALVES, passes={name: of[alike.count[alike.ids] > 1] for name, of in columns.items()}))
        if len(sizes.shared) < 8:
            return None
        shared, ranks = sizes.shared, GroupBy(sizes.pipeline)
        if not in_pipeline and ranks.count.max() >= 4 and not self.devices.had_more_tokens:
            shared = shared - ranks.mean(shared)[ranks.ids]  # A rank's steady pace is no matter of batches.
        if _trimmed_rms(shared) <= SHARED_TIMES * _trimmed_rms(sizes.apart):
            return Sizes(NOTHING)
        excess = self._take(Share(rows, self.left.work[rows] * (1 - 1 / np.maximum(ratio, 1e-9))[passes.ids]))
        return Sizes(excess, float(sizes.shared.std()), float(1 + sizes.shared.max()))

    def _weights(self) -> Weights | None:
        pieces, pp_stage = self.graph.pieces, self.graph.layout.pp_stage
        stage_ranks = np.bincount(pp_stage[self.graph.ranks])
        if np.count_nonzero(stage_ranks) < 2:
            return None
        rows = np.flatnonzero(pieces.computes)
        rows = rows[pieces.phase[rows] > 0] if pieces.phase[rows].any() else rows
        work, stage = self.left.work[rows], pp_stage[pieces.rank[rows]]
        halves = GroupBy(pieces.is_backward[rows], stage)
        per_rank = halves.sum(work) / stage_ranks[stage[halves.first]]
        phases = GroupBy(pieces.is_backward[rows[halves.first]])
        above = 1 - phases.mean(per_rank)[phases.ids] / np.maximum(per_rank, 1)
        rank_ms = self.step.per_step_ms(np.bincount(pieces.rank[rows], self.graph.durations.work[rows], len(pp_stage)))
        stage_ms = self.step.per_step_ms(np.bincount(stage, work, len(stage_ranks)) / np.maximum(stage_ranks, 1))
        return Weights(self._take(Share(rows, work * above[halves.ids])), rank_ms, stage_ms)


def _trimmed_rms(values: np.ndarray) -> float:
    """Without the largest 2%, so that one stall decides nothing."""
    return float(np.sqrt(np.mean(np.sort(values**2)[: len(values) - len(values) // 50 - 1])))
