"""Price by replay: the costliest is removed first, and each later one is priced without those above it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np

from moescope.analysis.costs.model import CostModel
from moescope.analysis.step.graph import NOTHING, Durations, Share
from moescope.analysis.step.step import Step

NOTABLE_PCT = 5  # Of a step. A cause that costs less gets no row, unless its evidence is certain.
ORDINARY_PCT = 10  # The same for what every job has some of, such as launches and exposed transfers.
MOST = 0.7  # A finding names a rank or a layer that holds this much of it: well over the half that two even ones hold.


class Removal(NamedTuple):
    """What removing a cause changes, and from what share of the step that is worth a row."""

    share: Share = NOTHING
    least_pct: float = NOTABLE_PCT
    fills_bubble: bool = False
    is_upper_bound: bool = False  # No change gains all of it, so what it would uncover is no finding.
    outside_ms: float = 0.0  # Of the time that lies outside the step's graph.

    @property
    def is_empty(self) -> bool:
        return not (len(self.share.pieces) or self.fills_bubble or self.outside_ms)


def durations_without(step: Step, removals: Collection[Removal]) -> Durations:
    return step.graph.durations.without(*(removal.share for removal in removals))


def ms_without(step: Step, removals: Collection[Removal], durations: Durations | None = None) -> float:
    """The replayed step. `durations` are those that the removals leave, if they have been changed further."""
    durations = durations or durations_without(step, removals)
    bubble_ms = step.bubble_ms(durations) if any(removal.fills_bubble for removal in removals) else 0.0
    return max(step.replayed_ms(durations) - bubble_ms - sum(removal.outside_ms for removal in removals), 0.0)


@dataclass(frozen=True, slots=True)
class Cost:
    """What the replayed step gains by a removal, after those in `after`."""

    cause: str
    cost_ms: float
    share: Share
    step: Step
    after: tuple[Removal, ...] = ()

    @property
    def model(self) -> CostModel:
        return self.step.derived(CostModel)

    @property
    def share_pct(self) -> float:
        return 100 * self.cost_ms / self.step.measured_ms if self.step.measured_ms else 0.0

    def by(self, key: Literal["rank", "layer", "stage", "name"]) -> dict[Any, float]:
        """Milliseconds per step for each rank, layer, stage or name, largest first. None stands for no label."""
        graph = self.step.graph
        sums = np.bincount(getattr(graph.pieces, key)[self.share.pieces] + 1, self.share.total)
        labels = [None, *{"stage": graph.stages, "name": graph.names}.get(key, range(len(sums)))]
        largest_first = np.argsort(-sums, kind="stable")[: (sums > 0).sum()]
        return {labels[code]: float(self.step.per_step_ms(sums[code])) for code in largest_first}

    def main(self, key: Literal["rank", "layer"]) -> int | None:
        """The one rank or layer that holds most of it, or None if it is spread out."""
        sums = self.by(key)
        if not sums:
            return None
        values = np.pad(list(sums.values()), (0, len(self.step.graph.ranks) - len(sums) if key == "rank" else 0))
        # Many ranks' small costs would outweigh one outlier, so only what lies above the median counts.
        usual = np.median(values[1:]) if key == "rank" and len(values) > 2 else 0
        is_far_above = values[0] >= MOST * (values[0] + usual)
        is_alone = values[0] - usual >= MOST * np.maximum(values - usual, 0).sum()
        return next(iter(sums)) if is_far_above and is_alone else None


def price(step: Step, removals: Mapping[str, Removal]) -> tuple[list[Cost], list[Cost]]:
    """The causes that are worth a row, in order, and then those that gain half as much."""
    found, near_misses = _select(step, removals)
    if any(earlier.cost_ms < later.cost_ms for earlier, later in pairwise(found)):
        # Thresholds decide only which causes get a row. Among those, the costliest is removed first.
        found, _ = _select(step, {cost.cause: removals[cost.cause]._replace(least_pct=0) for cost in found})
    return found, near_misses


def _select(step: Step, removals: Mapping[str, Removal]) -> tuple[list[Cost], list[Cost]]:
    left = {cause: removal for cause, removal in removals.items() if not removal.is_empty}
    found: list[Cost] = []
    near_misses: list[Cost] = []
    rows = 0
    while priced := _price_each(step, left, tuple(removals[cost.cause] for cost in found)):
        worth_a_row = [cost for cost in priced if cost.share_pct >= removals[cost.cause].least_pct]
        if not worth_a_row and rows == len(found):
            near_misses = priced
        # One that falls short is removed on trial, since it may hide a larger one. Only then does it get a row.
        found.append(max(worth_a_row or priced, key=lambda cost: cost.cost_ms))
        if left.pop(found[-1].cause).is_upper_bound:
            left = {cost.cause: left[cost.cause] for cost in worth_a_row if cost.cause in left}
        if worth_a_row:
            rows, near_misses = len(found), []
    return found[:rows], near_misses


def _price_each(step: Step, removals: Mapping[str, Removal], after: tuple[Removal, ...]) -> list[Cost]:
    """Those that gain half of what a row needs, or more."""
    if not removals:
        return []
    durations = durations_without(step, after)
    step_ms = ms_without(step, after, durations) if after else step.measured_ms
    is_critical = np.zeros(len(step.graph.pieces), bool)
    is_critical[step.graph.longest_chain(durations)[0]] = True
    costs = []
    for cause, removal in removals.items():
        least_ms = removal.least_pct / 200 * step.measured_ms
        # Nothing gains more than it takes off the longest chain.
        on_chain_ms = step.per_step_ms(removal.share.only(is_critical[removal.share.pieces]).total.sum())
        if removal.fills_bubble or not least_ms or on_chain_ms + removal.outside_ms >= least_ms:
            shorter_ms = ms_without(step, (*after, removal), durations.without(removal.share))
            gain_ms = max(step_ms - shorter_ms, 0.0)
            if gain_ms >= least_ms:
                costs.append(Cost(cause, gain_ms, removal.share, step, after))
    return costs
