"""Evidence and advice for when ranks wait for the one whose experts got the most tokens."""

from dataclasses import replace

import numpy as np

from moescope.analysis.diagnosis.finding import Ask, Change, Finding, halve_and_double, ms, valid_changes
from moescope.analysis.diagnosis.pricing import Cost
from moescope.analysis.diagnosis.routing_cost import layer_row
from moescope.analysis.prediction import loads
from moescope.analysis.prediction.fixes import NOTHING, Fixes
from moescope.analysis.prediction.rerouting import rerouted
from moescope.analysis.routing.batches import batch_imbalance
from moescope.analysis.selection import Selection
from moescope.analysis.sources import layout
from moescope.analysis.sources.source import Source
from moescope.analysis.step.arrays import group_ids
from moescope.planning.config import Config
from moescope.planning.errors import CannotAnswer

# No router is even in every batch. Sound ones cost a few percent, which no placement wins back.
SHARE_PCT = 6
# For a source with counts but no times. Experts take about a third of a step, so a busiest rank this far over the mean
# costs about SHARE_PCT.
RANK_IMBALANCE = 1.2
# Counts have no noise. So a layer whose busiest rank steadily serves this much is named at a far smaller cost.
HOT_LAYER, HOT_LAYER_SHARE_PCT = 1.3, 1
SPARES_GAIN = 0.25  # Copies take memory, so they must win back this much of the cost, their transfers included.


def least_pct(fixes: Fixes) -> float:
    if (fit := fixes.fit) is None:
        return SHARE_PCT
    cell = group_ids(fit.layer, fit.rank)
    steady = np.bincount(cell, fit.assignments) / np.maximum(np.bincount(cell, fit.mean_assignments), 1)
    collapsed = fixes.graph.pieces.layer[fixes.shares.get("router_collapse", NOTHING).pieces]
    is_hot = (steady[cell] >= HOT_LAYER) & ~np.isin(fit.layer, collapsed)
    return HOT_LAYER_SHARE_PCT if is_hot.any() else SHARE_PCT


def describe(cost: Cost, source: Source) -> Finding:
    fit, pieces = cost.fixes.fit, cost.graph.pieces
    above = replace(cost, share=cost.share.only(cost.share.work > 0))
    layers = above.by("layer")
    layer = next(iter(layers))
    rank = cost.busiest_rank(layer)
    if fit and layer is not None:
        row = layer_row(source, cost.graph, fit, layer)
        evidence = (
            f"Layer {layer} has the largest part: its busiest rank, mostly rank {rank}, serves "
            f"{row['rank_imbalance']:.2f}× the mean, at {row['us_per_assignment']:.3g} µs per assignment "
            f"(r² {row['r2'] or 0:.2f})."
        )
        evidence += f" Its busiest experts: {row['experts']}." if row["experts"] else ""
        ask = Ask("routing-cost", cost.where)
    else:
        rank_share = cost.share.only(pieces.rank[cost.share.pieces] == rank)
        rank_ms = replace(cost, share=rank_share.only(rank_share.work > 0)).by("layer").get(layer, 0)
        evidence = (
            f"Rank {rank}'s experts{'' if layer is None else f' in layer {layer}'} take {ms(rank_ms)} "
            f"{cost.graph.period} longer "
            "than their group's mean, while its other work does not. The source has no token counts to confirm the "
            "cause."
        )
        ask = Ask("stragglers", cost.where)
    if len({cost.busiest_rank(other) for other in list(layers)[:4] if layers[other] > layers[layer] / 2}) > 1:
        evidence += " In other layers, other ranks are the busiest."
    spares = _spares_that_pay(cost, source)
    return Finding(
        cause="expert_imbalance",
        cost_ms=cost.cost_ms,
        share_pct=cost.share_pct,
        rank=rank,
        layer=layer,
        evidence=evidence,
        action=_action(source.config, spares),
        ask=ask,
        changes=_changes(source.config, spares),
    )


def find_untimed(
    source: Source, where: Selection, ep: int | None, collapsed: set[int], config: Config | None
) -> Finding | None:
    """From routing alone, which gives no cost."""
    if not any(placement.ep > 1 for _, _, placement in layout.placements(source, ep)):
        raise CannotAnswer("It needs experts that are spread over several ranks. Name how many with --ep.")
    rows = [row for row in batch_imbalance(source, where, ep=ep).rows if row["layer"] not in collapsed]
    # A whole step's figure, since small batches are uneven by chance alone.
    figures = {row["layer"]: row["step_rank_imbalance"] for row in rows if row["step_rank_imbalance"]}
    if not figures or max(figures.values()) < RANK_IMBALANCE:
        return None
    layer = max(figures, key=lambda layer: figures[layer])
    busiest = batch_imbalance(source, Selection(step=where.step, layer=layer), "batch", ep, top=0).table
    ranks = busiest["busiest_ep_rank"].drop_null().value_counts().to_pylist()
    rank = max(ranks, key=lambda entry: entry["counts"])["values"]
    return Finding(
        cause="expert_imbalance",
        cost_ms=None,
        rank=rank,
        layer=layer,
        evidence=f"In layer {layer} the busiest rank of a group, mostly rank {rank}, serves "
        f"{figures[layer]:.2f}× the mean over a step. "
        f"{sum(figure >= RANK_IMBALANCE for figure in figures.values())} of {len(figures)} layers are at "
        f"{RANK_IMBALANCE}× or more. The source has no expert times to price it.",
        action=_action(config),
        ask=Ask("batches", where, {"ep": ep} if ep else {}),
        changes=_changes(config),
    )


def _spares_that_pay(cost: Cost, source: Source) -> int | None:
    """How many copies of busy experts each rank should hold, if the replay says that they win back enough."""
    if source.config is None or cost.fixes.fit is None:
        return None
    spares, _ = loads.fewest_spares(source, np.unique(cost.fixes.fit.step).tolist())
    if spares <= source.config.parallel.spare_experts:
        return None
    durations = cost.graph.durations.without(*rerouted(source, cost.graph, cost.fixes.fit, None, spares))
    return spares if cost.graph.replayed_ms - cost.graph.step_ms(durations) > SPARES_GAIN * cost.cost_ms else None


def _action(config: Config | None, spares: int | None = None) -> str:
    if config is None:
        return (
            "Strengthen the balance loss or the router's bias update, overlap the all-to-all with compute, or use a "
            "smaller expert-parallel group. `moescope placement --ep N` shows what moving or copying experts would "
            "gain."
        )
    copies = f"Give each rank {spares} spare slot(s) for copies of busy experts, or place" if spares else "Place"
    return (
        f"{copies} the experts anew with `moescope placement RUN --ep N --to FILE`, which leaves the mathematics "
        "alone. Overlap or a smaller ep hides more of it, and a stronger balance term removes it."
    )


def _changes(config: Config | None, spares: int | None = None) -> tuple[Change, ...]:
    if config is None:
        return ()
    changes: list[dict[str, object]] = [{"parallel.spare_experts": spares}] if spares else []
    changes += [
        {"parallel.placement": "FILE"},
        {"parallel.schedule": "dualpipev"},
        halve_and_double(config, "ep", "dp"),
    ]
    return valid_changes(config, *changes, {"balance.bias_rate": max(2 * config.balance.bias_rate, 0.001)})
