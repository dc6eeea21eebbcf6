"""The cost model. Once the host's pauses are taken out, a piece of compute takes

    (fixed[operation] + slope[operation] × tokens) × pace[rank, step] × size[microbatch] × weight[stage]

Each factor is fitted to what the ones before it leave, and given as the share of the durations that would go if it had
its usual value. So no nanosecond belongs to two.
"""

from dataclasses import dataclass

import numpy as np

from moescope.analysis.costs.devices import Devices, find_slow_devices
from moescope.analysis.costs.experts import ExpertFit, counted_batches, fit_experts
from moescope.analysis.costs.host import host_time
from moescope.analysis.costs.sizes import Sizes, fit_sizes
from moescope.analysis.sources.columns import take
from moescope.analysis.sources.grouping import GroupBy, asof_join
from moescope.analysis.step.pieces import Role, Rows
from moescope.analysis.step.replay import NOTHING, Share
from moescope.analysis.step.step import Step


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
        self.experts = self._fit_experts(pieces[is_expert & pieces.in_layer])
        by_tokens, is_uncounted = NOTHING, is_spread.copy()
        if self.experts and is_spread.any():  # With their tokens taken out, the experts are equal work too.
            by_tokens = self._take(self.experts.surplus)
            is_uncounted[by_tokens.pieces] = False
            self.devices = find_slow_devices(step, self.left.work, is_own_work & ~is_uncounted)
        if is_uncounted.any():
            self.devices = self._confirmed_by_experts(is_own_work)
        self._take(self.devices.excess)
        by_time = self._take(self._above_expert_group(pieces[is_uncounted]))
        self.imbalance = by_tokens.joined(by_time) if is_spread.any() else None
        self.sizes = self._sizes(pieces[pieces.computes & pieces.in_pass & ~is_spread])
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
        return pieces.computes & pieces.in_layer

    def _own_work(self, is_spread: np.ndarray) -> np.ndarray:
        """A stage in which a rank waits for another need not take equally long. It serves only if little else does."""
        pieces, work = self.graph.pieces, self.left.work
        waits_for_nobody = pieces.computes & ~pieces.meets
        comparable_ns = work[waits_for_nobody & ~is_spread].sum()
        all_ns = work[pieces.computes].sum()
        return waits_for_nobody if comparable_ns >= all_ns / 10 else pieces.computes

    def _confirmed_by_experts(self, is_own_work: np.ndarray) -> Devices:
        """More tokens lengthen the experts, and a larger shard the optimizer. Only a slow device lengthens both."""
        found = self.devices
        if found.suspects <= found.slow_ranks:
            return found
        with_experts = find_slow_devices(self.step, self.left.work, is_own_work)
        # If other ranks' experts run long too, loads differ, and a suspect may be one by chance.
        take_longer = with_experts.slow_ranks | set(np.unique(self.graph.pieces.rank[with_experts.doubtful.pieces]))
        return with_experts if found.slow_ranks < with_experts.slow_ranks and take_longer <= found.suspects else found

    def _fit_experts(self, experts: Rows) -> ExpertFit | None:
        if not len(experts) or (batches := self.step.derived(counted_batches)) is None:
            return None
        work = self.left.work[experts.rows]
        at_sound_pace = self.left.without(self.devices.excess, self.devices.doubtful).work[experts.rows]
        slowness = np.maximum(work, 1) / np.maximum(at_sound_pace, 1)
        return fit_experts(self.step, batches, experts, work, slowness)

    def _above_expert_group(self, experts: Rows) -> Share:
        """For experts whose tokens were not counted: each rank's time above its group's mean, batch by batch."""
        # Without labels, a batch is what lies before one collective.
        has_labels = experts.in_layer & experts.in_microbatch
        collective = np.zeros(len(experts), np.int64)
        collective[~has_labels] = self._next_exchange(experts[~has_labels])
        is_known = collective >= 0
        experts, has_labels, collective = experts[is_known], has_labels[is_known], collective[is_known]

        labels = experts.columns("step", "microbatch", "layer", "phase").values()
        ep_group = self.graph.layout.ep_group[experts.rank]
        batch = GroupBy(ep_group, collective, *(label * has_labels for label in labels)).ids
        work = self.left.work[experts.rows]
        return Share(experts.rows, work * _above_mean(work, GroupBy(batch, experts.rank), batch))

    def _next_exchange(self, experts: Rows) -> np.ndarray:
        """The meeting of the all-to-all that follows each piece, or without any of the next collective, or -1."""
        pieces = self.graph.pieces
        role = Role.EXCHANGE if Role.EXCHANGE in pieces.role else Role.COLLECTIVE
        members = pieces[pieces.meets & (pieces.role == role)]
        return take(members.meeting, asof_join(members.rank, members.start, experts.rank, experts.start, later=True))

    def _sizes(self, batched: Rows) -> Sizes | None:
        config = self.step.source.config
        if config and not config.data.mask_documents:  # Our trainer's sequences are then all equal work.
            return Sizes(NOTHING)
        sizes = fit_sizes(self.graph.layout, batched, self.left.work[batched.rows], self.devices.had_more_tokens)
        if sizes:
            self._take(sizes.excess)
        return sizes

    def _weights(self) -> Weights | None:
        pieces, stage_ranks = self.graph.pieces, self.graph.stage_ranks
        if np.count_nonzero(stage_ranks) < 2:
            return None
        compute = pieces[pieces.computes]
        if compute.in_pass.any():
            compute = compute[compute.in_pass]
        work = self.left.work[compute.rows]
        work_per_rank = work / stage_ranks[compute.pp_stage]
        stage_ns = np.bincount(compute.pp_stage, work_per_rank, len(stage_ranks))
        above = _above_mean(work_per_rank, compute.group_by("is_backward", "pp_stage"), compute.is_backward)
        return Weights(self._take(Share(compute.rows, work * above)), self.step.per_step_ms(stage_ns))


def _above_mean(work: np.ndarray, groups: GroupBy, peers: np.ndarray) -> np.ndarray:
    """For each row, the share of its group's time above the mean of the groups with its `peers`. It may be negative."""
    totals = groups.sum(work)
    usual = GroupBy(peers[groups.first]).mean_over(totals)
    above = 1 - usual / np.maximum(totals, 1)
    return above[groups.ids]
