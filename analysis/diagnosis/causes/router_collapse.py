"""A router sends nearly all tokens to the same few experts."""

from dataclasses import replace

import numpy as np

from moescope.analysis.costs.model import CostModel
from moescope.analysis.costs.pricing import Cost, Removal
from moescope.analysis.diagnosis.cause import Case, Cause
from moescope.analysis.diagnosis.causes.expert_imbalance import busiest_rank
from moescope.analysis.diagnosis.finding import Ask, Figure, Finding, valid_changes


def removes(case: Case, model: CostModel) -> Removal | None:
    """The imbalance of the collapsed layers, whose root cause this is."""
    if (imbalance := model.imbalance) is None:
        return None
    return Removal(imbalance.only(np.isin(model.graph.pieces.layer[imbalance.pieces], case.collapsed_layers)), 0)


def describe(case: Case, cost: Cost) -> list[Finding]:
    finding = _finding(case)
    if not cost.cost_ms:
        return [finding]
    return [replace(finding, cost_ms=cost.cost_ms, share_pct=cost.share_pct, rank=busiest_rank(cost, finding.layer))]


def find(case: Case) -> list[Finding]:
    if case.collapsed is None:
        raise case.source.lacks("experts' loads", "record its routing")
    is_priced = any(finding.cause == "router_collapse" for finding in case.findings)
    return [_finding(case)] if case.collapsed and not is_priced else []


def _finding(case: Case) -> Finding:
    assert case.collapsed
    config, (worst, *others) = case.source.config, case.collapsed
    also = f" Also collapsed: {', '.join(f'layer {layer}' for layer in case.collapsed_layers[1:])}." if others else ""
    before = "" if worst["spread_before"] is None else f"from {worst['spread_before']:.2f} "
    stronger = [{"balance.weight": max(10 * config.balance.weight, 0.01)}] if config else []
    stronger += [{"balance.bias_rate": max(2 * config.balance.bias_rate, 0.001)}] if config else []
    return Finding(
        cause="router_collapse",
        cost_ms=None,
        layer=worst["layer"],
        step=worst["began_step"],
        evidence=f"Since step {worst['began_step']}, layer {worst['layer']}'s spread has fallen {before}to "
        f"{worst['spread_now']:.2f} (1 is even). Experts {worst['busiest_experts']} take most tokens, and "
        f"{worst['dead_experts']} get none.{also}",
        action=f"Go back to a checkpoint some steps before step {worst['began_step']}, where it first shows, and "
        "strengthen the balance term.",
        ask=Ask("collapse", case.where, figure=Figure("spread_now", worst["spread_now"], {"layer": worst["layer"]})),
        changes=valid_changes(config, *stronger),
    )


CAUSE = Cause(
    name="router_collapse", meaning=__doc__, needs="experts' loads", removes=removes, describe=describe, find=find
)
