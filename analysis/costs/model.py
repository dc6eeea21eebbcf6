"""The cost model. Once the host's pauses are taken out, a piece of compute takes

    (fixed[operation] + slope[operation] × tokens) × pace[rank, step] × size[microbatch] × weight[stage]

Each factor is fitted to what the ones before it leave, and given as the share of the durations that would go if it had
its usual value. So no nanosecond belongs to two.
"""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from moescope.analysis.costs.devices import Devices, find_slow_devices
from moescope.analysis.costs.experts import ExpertFit, counted_batches, fit_experts
from moescope.analysis.costs.host import host_time
from moescope.analysis.costs.sizes import Sizes, fit_sizes
from moescope.analysis.sources.columns import take
from moescope.analysis.sources.grouping import GroupBy, asof_join
from moescope.analysis.step.pieces import Role
from moescope.analysis.step.replay import NOTHING, Share
from moescope.analysis.step.step import Step
from moescope.planning.errors import CannotAnswer


@dataclass(frozen=True, slots=True)
class Weights:
    excess: Share  # Above the mean stage.
    stage_ms: np.ndarray  # The work per step of each stage's mean rank, at a sound pace.


class CostModel:
    """A factor is None if the record cannot show it. Get one with `step.derived(CostModel)`."""

    def __init__(self, step: Step) -> None:
        self.step, self.graph = step, step.graph
        self.host = host_time(step)
        self.left = self.graph.durations.without(*filter(None, self.host))  # What no factor explains.
        pieces = self.graph.pieces
        is_expert = self._experts()
        is_spread = is_expert & (self.graph.layout.ep_group >= 0)[pieces.rank]
        is_own_work = self._own_work(is_spread)

        self.devices = find_slow_devices(step, self.left.work, is_own_work & ~is_spread)
        self.experts = self._fit_experts(np.flatnonzero(is_expert & (pieces.layer >= 0)))
        by_tokens, is_uncounted = NOTHING, is_spread.copy()
        if self.experts and is_spread.any():  # With their tokens taken out, the experts are equal work too.
            by_tokens = self._take(self.experts.surplus)
            is_uncounted[by_tokens.pieces] = False
            self.devices = find_slow_devices(step, self.left.work, is_own_work & ~is_uncounted)
        if is_uncounted.any():
            self.devices = self._confirmed_by_experts(is_own_work)
        self._take(self.devices.excess)
        by_time = self._take(self._above_expert_group(np.flatnonzero(is_uncounted)))
        self.imbalance = by_tokens.joined(by_time) if is_spread.any() else None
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

    def _own_work(self, is_spread: np.ndarray) -> np.ndarray:
        """A stage in which a rank waits for another need not take equally long. It serves only if little else does."""
        computes, work = self.graph.pieces.computes, self.left.work
        waits_for_nobody = computes & (self.graph.wiring.group < 0)
        is_enough = work[waits_for_nobody & ~is_spread].sum() >= work[computes].sum() / 10
        return waits_for_nobody if is_enough else computes

    def _confirmed_by_experts(self, is_own_work: np.ndarray) -> Devices:
        """More tokens lengthen the experts, and a larger shard the optimizer. Only a slow device lengthens both."""
        found = self.devices
        if found.suspects <= found.slow_ranks:
            return found
        with_experts = find_slow_devices(self.step, self.left.work, is_own_work)
        return with_experts if found.slow_ranks < with_experts.slow_ranks <= found.suspects else found

    def _fit_experts(self, rows: np.ndarray) -> ExpertFit | None:
        step, work = self.step, self.left.work
        if len(rows) and step.steps and step.source.run and step.source.definition("dispatch"):
            at_sound_pace = self.left.without(self.devices.excess, self.devices.doubtful).work[rows]
            with suppress(CannotAnswer):
                slowness = np.maximum(work[rows], 1) / np.maximum(at_sound_pace, 1)
                return fit_experts(step, rows, work, slowness, counted_batches(step, rows))
        return None

    def _above_expert_group(self, rows: np.ndarray) -> Share:
        """For experts whose tokens were not counted: each rank's time above its group's mean, batch by batch."""
        pieces, work = self.graph.pieces, self.left.work
        # Without labels, a batch is what lies before one collective.
        has_labels = (pieces.layer[rows] >= 0) & (pieces.microbatch[rows] >= 0)
        collective = np.zeros(len(rows), np.int64)
        collective[~has_labels] = self._next_exchange(rows[~has_labels])
        is_known = collective >= 0
        rows, has_labels, collective = rows[is_known], has_labels[is_known], collective[is_known]

        labels = pieces.columns(rows, "step", "microbatch", "layer", "phase").values()
        ep_group = self.graph.layout.ep_group[pieces.rank[rows]]
        batches = GroupBy(ep_group, collective, *(label * has_labels for label in labels))
        of_rank = GroupBy(batches.ids, pieces.rank[rows])
        return Share(rows, work[rows] * _above_mean(work[rows], of_rank, batches.ids))

    def _next_exchange(self, rows: np.ndarray) -> np.ndarray:
        """The group of the all-to-all that follows each piece, or without any of the next collective, or -1."""
        pieces, group = self.graph.pieces, self.graph.wiring.group
        role = Role.EXCHANGE if (pieces.role == Role.EXCHANGE).any() else Role.COLLECTIVE
        members = np.flatnonzero((group >= 0) & (pieces.role == role))
        found = asof_join(pieces.rank[members], pieces.start[members], pieces.rank[rows], pieces.start[rows], True)
        return take(group[members], found)

    def _sizes(self, rows: np.ndarray) -> Sizes | None:
        config = self.step.source.config
        if config and not config.data.mask_documents:  # Our trainer's sequences are then all equal work.
            return Sizes(NOTHING)
        sizes = fit_sizes(self.graph, self.left.work, rows, self.devices.had_more_tokens)
        if sizes:
            self._take(sizes.excess)
        return sizes

    def _weights(self) -> Weights | None:
        pieces, pp_stage = self.graph.pieces, self.graph.layout.pp_stage
        stage_ranks = np.bincount(pp_stage[self.graph.ranks])
        if np.count_nonzero(stage_ranks) < 2:
            return None
        rows = np.flatnonzero(pieces.computes)
        if pieces.phase[rows].any():
            rows = rows[pieces.phase[rows] > 0]
        stage, is_backward = pp_stage[pieces.rank[rows]], pieces.is_backward[rows]
        work = self.left.work[rows]
        work_per_rank = work / stage_ranks[stage]
        stage_ms = self.step.per_step_ms(np.bincount(stage, work_per_rank, len(stage_ranks)))

        above = _above_mean(work_per_rank, GroupBy(is_backward, stage), is_backward)
        return Weights(self._take(Share(rows, work * above)), stage_ms)


def _above_mean(work: np.ndarray, groups: GroupBy, peers: np.ndarray) -> np.ndarray:
    """For each row, the share of its group's time above the mean of the groups with its `peers`. It may be negative."""
    totals, alike = groups.sum(work), GroupBy(peers[groups.first])
    usual = alike.mean(totals)[alike.ids]
    return (1 - usual / np.maximum(totals, 1))[groups.ids]
