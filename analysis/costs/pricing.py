"""Price by replay: the costliest is removed first, and each later one is priced without those above it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np

from moescope.analysis.costs.model import CostModel
from moescope.analysis.step.replay import NOTHING, Durations, Share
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
    shares = [removal.share for removal in removals if len(removal.share.pieces)]
    return step.graph.durations.without(*shares) if shares else step.graph.durations


class Replay:
    """The step with other durations. Those are large, so they are made anew for each figure, which is then kept."""

    def __init__(self, step: Step, durations: Callable[[], Durations]) -> None:
        self.step, self._durations = step, durations

    def ms_without(self, removals: Collection[Removal]) -> float:
        """Their shares are out of the durations already. The bubble and the time outside the graph are not."""
        bubble_ms = self._bubble_ms if any(removal.fills_bubble for removal in removals) else 0.0
        outside_ms = sum(removal.outside_ms for removal in removals)
        return max(self._step_ms - bubble_ms - outside_ms, 0.0)

    @cached_property
    def _step_ms(self) -> float:
        return self.step.replayed_ms(self._durations())

    @cached_property
    def _bubble_ms(self) -> float:
        return self.step.bubble_ms(self._durations())

    @cached_property
    def is_critical(self) -> np.ndarray:
        """For each piece, whether it lies on the longest chain."""
        chain, _ = self.step.graph.longest_chain(self._durations())
        is_critical = np.zeros(len(self.step.graph.pieces), bool)
        is_critical[chain] = True
        return is_critical


def ms_without(step: Step, removals: Collection[Removal], durations: Durations) -> float:
    return Replay(step, lambda: durations).ms_without(removals)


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

    def largest(self, key: Literal["layer", "stage", "name"]) -> Any:
        return next(iter(self.by(key)), None)

    def main(self, key: Literal["rank", "layer"]) -> int | None:
        """The one rank or layer that holds most of it, or None if it is spread out."""
        sums = self.by(key)
        if not sums:
            return None
        (largest, *others), usual = sums.values(), 0.0
        if key == "rank" and (ranks := len(self.step.graph.ranks)) > 2:
            # Many ranks' small costs would outweigh one outlier, so only what lies above the median counts.
            usual = float(np.median(others + [0.0] * (ranks - len(sums))))
        all_above = sum(max(ms - usual, 0) for ms in sums.values())
        is_far_above = largest >= MOST * (largest + usual)
        is_alone = largest - usual >= MOST * all_above
        return next(iter(sums)) if is_far_above and is_alone else None


class Pricing:
    """The causes of one step. Each set of them is replayed at most once, since a wide job's replay takes long."""

    def __init__(self, step: Step, removals: Mapping[str, Removal]) -> None:
        self.step = step
        self.removals = {cause: removal for cause, removal in removals.items() if not removal.is_empty}
        self._replays: dict[frozenset[str], Replay] = {}

    def costs(self) -> tuple[list[Cost], list[Cost]]:
        """The causes that are worth a row, in order, and then those that gain half as much."""
        found, near_misses = self._select()
        earning = [cost.cause for place, cost in enumerate(found) if self._earns_row(found, place)]
        if len(earning) < len(found) or any(earlier.cost_ms < later.cost_ms for earlier, later in pairwise(found)):
            # Thresholds decide only which causes get a row. Among those, the costliest is removed first.
            found = self._costliest_first(earning)
        return found, near_misses

    def gain_ms(self, cause: str, after: Sequence[str] = ()) -> float:
        return max(self._ms_without(after) - self._ms_without([*after, cause]), 0.0)

    def _select(self) -> tuple[list[Cost], list[Cost]]:
        found: list[Cost] = []
        near_misses: list[Cost] = []
        left, rows = list(self.removals), 0
        while True:
            after = [cost.cause for cost in found]
            priced = self._price_each(left, after)
            worth_a_row = [cost for cost in priced if self._is_notable(cost)]
            if not worth_a_row and rows == len(found):
                near_misses = priced
            # One that falls short is removed on trial, since it may hide a larger one. Only then does it get a row.
            candidates = worth_a_row or priced or self._long_but_hidden(left, after)
            if not candidates:
                return found[:rows], near_misses
            costliest = max(candidates, key=lambda cost: cost.cost_ms)
            found.append(costliest)
            if self.removals[costliest.cause].is_upper_bound:
                left = [cost.cause for cost in worth_a_row]
            left = [cause for cause in left if cause != costliest.cause]
            if worth_a_row:
                rows, near_misses = len(found), []

    def _costliest_first(self, causes: list[str]) -> list[Cost]:
        found: list[Cost] = []
        for _ in causes:
            after = [cost.cause for cost in found]
            costs = [self._cost(cause, after) for cause in causes if cause not in after]
            found.append(max(costs, key=lambda cost: cost.cost_ms))
        return found

    def _earns_row(self, found: list[Cost], place: int) -> bool:
        """By its own gain, or because a later cause would fall short without it."""
        if self._is_notable(found[place]):
            return True
        others = [cost.cause for cost in found[:place]]
        for later in found[place + 1 :]:
            if self._is_notable(later) and not self._is_notable(self._cost(later.cause, others)):
                return True
            others.append(later.cause)
        return False

    def _is_notable(self, cost: Cost) -> bool:
        return cost.share_pct >= self.removals[cost.cause].least_pct

    def _price_each(self, causes: list[str], after: list[str]) -> list[Cost]:
        """Those that gain half of what a row needs, or more."""
        costs = []
        for cause in causes:
            least_ms = self._row_ms(cause) / 2
            may_gain = not least_ms or self.removals[cause].fills_bubble or self._on_chain_ms(cause, after) >= least_ms
            if may_gain and self.gain_ms(cause, after) >= least_ms:
                costs.append(self._cost(cause, after))
        return costs

    def _long_but_hidden(self, causes: list[str], after: list[str]) -> list[Cost]:
        """Where none gains anything, those that would be worth a row if no other chain were as long as theirs.

        One whose removal lengthens the step makes up for another, as fewer layers on a slow stage do, and stays.
        """
        costs = []
        for cause in causes:
            row_ms = self._row_ms(cause)
            is_long = not self.removals[cause].is_upper_bound and self._on_chain_ms(cause, after) >= row_ms
            if is_long and self._ms_without([*after, cause]) < self._ms_without(after) + row_ms:
                costs.append(self._cost(cause, after))
        return costs

    def _row_ms(self, cause: str) -> float:
        return self.removals[cause].least_pct / 100 * self.step.measured_ms

    def _cost(self, cause: str, after: list[str]) -> Cost:
        removed = tuple(self.removals[earlier] for earlier in after)
        return Cost(cause, self.gain_ms(cause, after), self.removals[cause].share, self.step, removed)

    def _on_chain_ms(self, cause: str, after: list[str]) -> float:
        """Nothing gains more than it takes off the longest chain, which one replay shows for all causes."""
        removal = self.removals[cause]
        critical = removal.share.only(self._replay(after).is_critical[removal.share.pieces])
        return self.step.per_step_ms(critical.total.sum()) + removal.outside_ms

    def _ms_without(self, causes: Sequence[str]) -> float:
        return self._replay(causes).ms_without([self.removals[cause] for cause in causes])

    def _replay(self, causes: Sequence[str]) -> Replay:
        changing = frozenset(cause for cause in causes if len(self.removals[cause].share.pieces))
        durations = partial(durations_without, self.step, [self.removals[cause] for cause in sorted(changing)])
        return self._replays.setdefault(changing, Replay(self.step, durations))
