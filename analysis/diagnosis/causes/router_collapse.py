"""Evidence and advice for when a router sends nearly all tokens to the same few experts."""

from typing import Any

from moescope.analysis.diagnosis.finding import Ask, Finding, valid_changes
from moescope.analysis.diagnosis.pricing import Cost
from moescope.analysis.selection import Selection
from moescope.planning.config import Config


def describe(
    layers: list[dict[str, Any]], cost: Cost | None, where: Selection, config: Config | None
) -> Finding | None:
    """`cost` is the imbalance of those layers, whose root cause this is."""
    if not layers:
        return None
    worst = layers[0]
    others = ", ".join(str(row["layer"]) for row in layers[1:])
    also = f" Also collapsed: layer(s) {others}." if others else ""
    before = "" if worst["spread_before"] is None else f"from {worst['spread_before']:.2f} "
    stronger = [{"balance.weight": max(10 * config.balance.weight, 0.01)}] if config else []
    stronger += [{"balance.bias_rate": max(2 * config.balance.bias_rate, 0.001)}] if config else []
    priced = cost if cost and cost.cost_ms else None
    return Finding(
        cause="router_collapse",
        cost_ms=priced.cost_ms if priced else None,
        share_pct=priced.share_pct if priced else None,
        rank=priced.busiest_rank(worst["layer"]) if priced else None,
        layer=worst["layer"],
        step=worst["began_step"],
        evidence=f"Since step {worst['began_step']}, layer {worst['layer']}'s spread has fallen {before}to "
        f"{worst['spread_now']:.2f} (1 is even). Experts {worst['busiest_experts']} take most tokens, and "
        f"{worst['dead_experts']} get none.{also}",
        action=f"Go back to a checkpoint some steps before step {worst['began_step']}, where it first shows, and "
        "strengthen the balance term.",
        ask=Ask("collapse", where),
        changes=valid_changes(config, *stronger) if config else (),
    )
