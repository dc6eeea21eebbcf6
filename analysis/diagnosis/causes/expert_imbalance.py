"""Ranks wait for the one whose experts got the most tokens."""

from moescope.analysis.diagnosis.finding import Ask, Change, Finding, ms, possible, traded
from moescope.analysis.diagnosis.ledger import Account
from moescope.analysis.diagnosis.routing_cost import Fit
from moescope.analysis.routing import layout
from moescope.analysis.routing.batches import batch_imbalance
from moescope.analysis.selection import Selection
from moescope.analysis.sources.source import Source
from moescope.planning.config import Config
from moescope.planning.errors import CannotAnswer

# No router is even in every batch. Sound ones cost a few percent, which no placement wins back.
SHARE_PCT = 6
# Without times. Experts take about a third of a step, so a busiest rank this far over the mean costs about that share.
RANK_IMBALANCE = 1.2

_ACTION = (
    "Place the experts anew with `moescope placement RUN --ep N --to FILE`, which leaves the mathematics alone. "
    "Overlap or a smaller ep hides more of it, and a stronger balance term removes it."
)


def find(lost: Account, fit: Fit | None, config: Config | None) -> Finding | None:
    if lost.share_pct < SHARE_PCT:
        return None
    worst = max(lost.places, key=lambda place: place.ms)
    rank, layer = worst.rank, worst.layer
    if fit:
        row = next(row for row in fit.layers if row["layer"] == layer)
        evidence = (
            f"Layer {layer} has the largest part, {ms(worst.ms)} a step: its busiest rank, mostly rank {rank}, serves "
            f"{row['rank_imbalance']:.2f}× the mean, at {row['us_per_assignment']:.3g} µs an assignment "
            f"(r² {row['r2'] or 0:.2f})." + f" Its busiest experts: {row['experts']}." * bool(row["experts"])
        )
        ask = Ask("routing-cost", lost.ledger.where)
    else:
        evidence = (
            f"Rank {rank}'s experts{'' if layer is None else f' in layer {layer}'} take {ms(worst.ms)} a step longer "
            "than the mean rank's, while its other work does not. The source has no token counts to confirm the cause."
        )
        ask = Ask("stragglers", lost.ledger.where)
    return Finding(
        cause="expert_imbalance",
        cost_ms=lost.cost_ms,
        share_pct=lost.share_pct,
        rank=rank,
        layer=layer,
        evidence=evidence,
        action=_ACTION,
        ask=ask,
        changes=_changes(config),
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
    rank = max(ranks, key=lambda each: each["counts"])["values"]
    return Finding(
        cause="expert_imbalance",
        cost_ms=None,
        rank=rank,
        layer=layer,
        evidence=f"In layer {layer} the busiest rank of a group, mostly rank {rank}, serves "
        f"{figures[layer]:.2f}× the mean over a step. {sum(each >= RANK_IMBALANCE for each in figures.values())} of "
        f"{len(figures)} layers are at {RANK_IMBALANCE}× or more. The source has no expert times to price it.",
        action=_ACTION,
        ask=Ask("batches", where, {"ep": ep} if ep else {}),
        changes=_changes(config),
    )


def _changes(config: Config | None) -> tuple[Change, ...]:
    if config is None:
        return ()
    balanced = {"balance.bias_rate": max(2 * config.balance.bias_rate, 0.001)}
    placed = {"parallel.placement": "FILE"}
    return possible(config, placed, {"parallel.schedule": "dualpipev"}, traded(config, "ep", "dp"), balanced)
