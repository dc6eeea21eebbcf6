"""Price causes by replay: the costliest is removed first, and each later one is priced without those above it."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from moescope.analysis.diagnosis.finding import ms
from moescope.analysis.prediction.fixes import BUBBLE, Fixes
from moescope.analysis.selection import ALL, Selection, spans_text
from moescope.analysis.step.graph import Share, StepGraph

Key = Literal["rank", "layer", "stage", "name"]
MOST = 0.7  # A finding names a rank or a layer that holds this much of it: well over the half that two even ones hold.


@dataclass(frozen=True, slots=True)
class Cost:
    """What the replayed step gains when `share` is taken out of it, after the causes in `after`."""

    cause: str
    cost_ms: float
    share: Share
    fixes: Fixes
    after: tuple[str, ...] = ()

    @property
    def graph(self) -> StepGraph:
        return self.fixes.graph

    @property
    def share_pct(self) -> float:
        return 100 * self.cost_ms / self.graph.measured_ms if self.graph.measured_ms else 0.0

    def hidden_note(self) -> str:
        """A sentence if the causes above hide this one, so that removing it alone would disappoint."""
        if not self.after:
            return ""
        alone_ms = max(self.graph.replayed_ms - self.fixes.step_ms([self.cause]), 0)
        if alone_ms >= self.cost_ms / 2:
            return ""
        return f"Removing only this cause gains {ms(alone_ms)}: the rest comes once those above it are fixed too."

    @property
    def where(self) -> Selection:
        """The steps that were replayed."""
        graph = self.graph
        return Selection(step=spans_text(graph.steps)) if graph.record == "timing" or len(graph.steps) == 1 else ALL

    @property
    def mean_ms(self) -> float:
        """What it takes per step on the mean rank, without the others' waiting."""
        return self.graph.per_step_ms(self.share.total.sum()) / len(self.graph.ranks)

    def by(self, key: Key) -> dict[Any, float]:
        """Milliseconds per step for each rank, layer, stage or name, largest first. None stands for no label."""
        graph = self.graph
        sums = np.bincount(getattr(graph.pieces, key)[self.share.pieces] + 1, self.share.total)
        texts = {"stage": graph.stages, "name": graph.names}.get(key)
        found = {}
        for code in np.argsort(-sums, kind="stable")[: (sums > 0).sum()].tolist():
            found[None if code == 0 else texts[code - 1] if texts else code - 1] = graph.per_step_ms(sums[code])
        return found

    def main(self, key: Literal["rank", "layer"]) -> int | None:
        """The one rank or layer that holds most of it, or None if it is spread out."""
        sums = self.by(key)
        values = np.array([*sums.values(), *[0.0] * (len(self.graph.ranks) - len(sums) if key == "rank" else 0)])
        if not sums:
            return None
        # Subtract the median, or many ranks' small costs would outweigh one outlier.
        usual = np.median(values[1:]) if key == "rank" and len(values) > 2 else 0
        stands_out = (
            values[0] >= MOST * (values[0] + usual) and values[0] - usual >= MOST * np.maximum(values - usual, 0).sum()
        )
        return next(iter(sums)) if stands_out else None

    def busiest_rank(self, layer: int | None) -> int:
        """The rank that has most of it in this layer, or in all."""
        pieces = self.graph.pieces
        share = self.share if layer is None else self.share.only(pieces.layer[self.share.pieces] == layer)
        return int(np.bincount(pieces.rank[share.pieces], np.maximum(share.work, 0), 1).argmax())

    def fields(self) -> dict[str, Any]:
        """What a finding says of its cost and place."""
        place = {"rank": self.main("rank"), "layer": self.main("layer")}
        return {"cost_ms": self.cost_ms, "share_pct": self.share_pct} | place

    def typical_rank(self) -> tuple[str, float]:
        """The rank that holds most of it, or else the mean rank, in words, and its milliseconds per step."""
        rank = self.main("rank")
        return ("the mean rank", self.mean_ms) if rank is None else (f"rank {rank}", self.by("rank")[rank])


def price(fixes: Fixes, least_pct: Mapping[str, float]) -> tuple[list[Cost], list[Cost]]:
    """The causes that gain at least their share of the step, in order, and then those that gain half as much."""
    graph = fixes.graph
    least_ms = {cause: pct / 100 * graph.measured_ms for cause, pct in least_pct.items()}
    left = [
        cause for cause in least_pct if cause in fixes.shares and (cause == BUBBLE or len(fixes.shares[cause].pieces))
    ]
    found: list[Cost] = []
    removed: tuple[str, ...] = ()
    while True:
        priced = _price_each(fixes, left, removed, least_ms)
        worth_a_row = [cost for cost in priced if cost.cost_ms >= least_ms[cost.cause]]
        if not worth_a_row:
            near = [cost for cost in priced if cost.cost_ms >= least_ms[cost.cause] / 2]
            if not _small_causes_mask_a_cost(fixes, [cost.cause for cost in near], left, removed, least_ms):
                return found, near
            worth_a_row = near
        costliest = max(worth_a_row, key=lambda cost: cost.cost_ms)
        # A cause with a low threshold must not go before a costlier one that would get its row right after it.
        rival = max(priced, key=lambda cost: cost.cost_ms)
        if rival.cost_ms > costliest.cost_ms:
            both_ms = fixes.step_ms(removed) - fixes.step_ms((*removed, costliest.cause, rival.cause))
            if both_ms - costliest.cost_ms >= least_ms[rival.cause]:
                costliest = rival
        found.append(costliest)
        left.remove(costliest.cause)
        removed = (*removed, costliest.cause)


def _price_each(fixes: Fixes, causes: list[str], removed: tuple[str, ...], least_ms: dict[str, float]) -> list[Cost]:
    """What each cause gains after `removed`. Those that cannot gain half their threshold are left out."""
    if not causes:
        return []
    graph = fixes.graph
    on_path = np.zeros(len(graph.pieces), bool)
    on_path[fixes.longest_chain(removed)] = True
    promising = []
    for cause in causes:
        # Nothing gains more than it takes off the longest chain.
        share = fixes.shares[cause]
        at_most = graph.per_step_ms(share.only(on_path[share.pieces]).total.sum())
        if cause == BUBBLE or at_most >= least_ms[cause] / 2 or not least_ms[cause]:
            promising.append(cause)
    step_ms = fixes.step_ms(removed)
    with ThreadPoolExecutor(2) as pool:  # numpy lets go of the interpreter's lock. More would double the memory.
        shorter = list(pool.map(fixes.step_ms, [(*removed, cause) for cause in promising]))
    return [
        Cost(cause, max(step_ms - without_ms, 0.0), fixes.shares[cause], fixes, removed)
        for cause, without_ms in zip(promising, shorter, strict=True)
    ]


def _small_causes_mask_a_cost(
    fixes: Fixes, near: list[str], left: list[str], removed: tuple[str, ...], least_ms: dict[str, float]
) -> bool:
    """Whether causes that gain little alone gain much together, or stand in the way of one that gains much."""
    if not near:
        return False
    together = (*removed, *near)
    if len(near) > 1 and fixes.step_ms(removed) - fixes.step_ms(together) >= sum(least_ms[cause] for cause in near):
        return True
    behind = _price_each(fixes, [cause for cause in left if cause not in near], together, least_ms)
    return any(cost.cost_ms >= least_ms[cost.cause] for cost in behind)
