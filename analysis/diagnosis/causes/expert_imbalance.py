"""Ranks wait for the one whose experts got the most tokens."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from moescope.analysis.costs.model import CostModel
from moescope.analysis.costs.pricing import NOTABLE_PCT, Cost, Removal
from moescope.analysis.diagnosis.cause import Case, Cause
from moescope.analysis.diagnosis.evidence import in_stages, priced
from moescope.analysis.diagnosis.finding import Ask, Figure, Finding, halve_and_double, ms, valid_changes
from moescope.analysis.diagnosis.routing_cost import layer_rows, routing_cost
from moescope.analysis.prediction import loads
from moescope.analysis.prediction.rerouting import rerouted
from moescope.analysis.report import Note, counted
from moescope.analysis.routing.batches import batch_imbalance
from moescope.analysis.routing.collapse_filter import not_finite_since
from moescope.analysis.routing.placement import propose
from moescope.analysis.selection import Selection
from moescope.analysis.sources import dispatch, layout
from moescope.analysis.sources.grouping import GroupBy
from moescope.analysis.step.step import Step
from moescope.planning.errors import CannotAnswer, InputError

# No router is even in every batch. But counts have no noise, so a layer whose busiest rank steadily serves this much of
# the mean is named at a far smaller cost, and where there are no times.
HOT_LAYER = 1.25
_BALANCE = {
    "megatron": "raise --moe-aux-loss-coeff or use --moe-router-enable-expert-bias, or use a balancing dispatcher",
    "torchtitan": "raise the MoE's load_balance_coeff, or use a balancing dispatcher",
    "transformers": "set output_router_logits=True, which adds the balance loss, or raise router_aux_loss_coef",
}


def removes(case: Case, model: CostModel) -> Removal | None:
    if model.imbalance is None or case.ep not in (None, case.source.segments[-1].mesh.get("ep")):
        return None
    share = model.imbalance.only(~np.isin(model.graph.pieces.layer[model.imbalance.pieces], case.collapsed_layers))
    if broken := not_finite_since(case.source, case.where):
        share = share.only(model.graph.pieces.step[share.pieces] < broken)
    if fit := model.experts:
        rank_layers = GroupBy(fit.layer, fit.rank)
        is_hot = rank_layers.sum(fit.assignments) >= HOT_LAYER * np.maximum(rank_layers.sum(fit.mean_assignments), 1)
        if (is_hot & ~np.isin(fit.layer[rank_layers.first], case.collapsed_layers)).any():
            return Removal(share, NOTABLE_PCT / 5)
    return Removal(share, NOTABLE_PCT + 1)


def busiest_rank(cost: Cost, layer: int | None) -> int:
    """The rank that has most of the cost in this layer, or in all."""
    pieces = cost.step.graph.pieces
    share = cost.share if layer is None else cost.share.only(pieces.layer[cost.share.pieces] == layer)
    return int(np.bincount(pieces.rank[share.pieces], np.maximum(share.work, 0), 1).argmax())


def describe(case: Case, cost: Cost) -> list[Finding]:
    step, fit = cost.step, cost.model.experts
    above = replace(cost, share=cost.share.only(cost.share.work > 0))
    layers = above.by("layer")
    layer = next(iter(layers))
    rank = busiest_rank(cost, layer)
    if fit and layer in fit.layer:
        (row,) = layer_rows(step, fit, [layer])
        evidence = (
            f"Layer {layer} has the largest part: its busiest rank, mostly rank {rank}, serves "
            f"{row['rank_imbalance']:.2f}× the mean, at {row['us_per_assignment'] or 0:.3g} µs per assignment "
            f"(r² {row['r2'] or 0:.2f})."
        )
        evidence += f" Its busiest experts: {row['experts']}." if row["experts"] else ""
        ask = Ask("routing-cost", step.where, figure=Figure("rank_imbalance", row["rank_imbalance"], {"layer": layer}))
    else:
        ask = in_stages(step, rank, stage=above.largest("stage") or "unlabelled")
        evidence = (
            f"Rank {rank}'s experts take {ms(ask.value)} {step.period}, longer than their group's mean"
            f"{'' if layer is None else f', above all in layer {layer}'}, while its other work does not. The source "
            "has no token counts to confirm the cause."
        )
    if len({busiest_rank(cost, other) for other in list(layers)[:4] if layers[other] > layers[layer] / 2}) > 1:
        evidence += " In other layers, other ranks are the busiest."
    finding = priced(cost, evidence, "", ask, rank=rank, layer=layer)
    return [_advised(case, finding, step.where, _spares_that_pay(cost))]


def find(case: Case) -> list[Finding]:
    """From routing, where no replay has priced it: with `--ep`, or for a source without the experts' times."""
    source, where, ep = case.source, case.where, case.ep
    if "expert_imbalance" in case.replayed:
        return []
    if all(of.ep == 1 for _, _, of in layout.placements(source, ep)):
        fact = "The experts are not known to be spread over ranks, so imbalance was not judged."
        case.notes.append(Note(fact, "ep", "To judge it as if N ranks shared them, give {} N."))
        raise CannotAnswer(fact)
    if not_finite_since(source, where):
        raise CannotAnswer("Scores that are not finite send all tokens to the same experts.")
    # A whole step's figure, since small batches are uneven by chance alone.
    rows = [row for row in batch_imbalance(source, where, ep=ep).rows if row["layer"] not in case.collapsed_layers]
    figures = {row["layer"]: row["step_rank_imbalance"] for row in rows if row["step_rank_imbalance"]}
    cost_ms = share_pct = None
    priced_by = "The source has no expert times to price it."
    with suppress(CannotAnswer):
        costs = routing_cost(source, where, ep=ep)
        cost_ms, priced_by = costs.total_ms, costs.headline
        share_pct = 100 * cost_ms / Step.of(source, where).measured_ms
    if not figures or (max(figures.values()) < HOT_LAYER and (share_pct or 0) < NOTABLE_PCT + 1):
        return []
    layer = max(figures, key=figures.__getitem__)
    busiest = batch_imbalance(source, Selection(step=where.step, layer=layer), "batch", ep, top=0).table
    rank = int(np.bincount(busiest["busiest_ep_rank"].drop_null()).argmax())
    evidence = (
        f"In layer {layer} the busiest rank of a group, mostly rank {rank}, serves {figures[layer]:.2f}× the mean over "
        f"a step. {priced_by}"
    )
    ask = Ask(
        "batches", where, {"ep": ep} if ep else {}, Figure("step_rank_imbalance", figures[layer], {"layer": layer})
    )
    place = {"rank": rank, "layer": layer}
    finding = Finding(
        cause="expert_imbalance", cost_ms=cost_ms, share_pct=share_pct, evidence=evidence, action="", ask=ask, **place
    )
    return [_advised(case, finding, where, None)]


def _advised(case: Case, finding: Finding, where: Selection, spares: int | None) -> Finding:
    source, config = case.source, case.source.config
    if padding := _by_padding(case, where):
        action = "Pack several sequences into each row, with position_ids that restart, or batch them by length."
        return replace(finding, evidence=f"{finding.evidence} {padding}", action=action)
    if config is None:
        return replace(finding, action=_for_another_trainer(case, where))
    copies = (
        f"Give each rank {counted(spares, 'spare slot')} for copies of busy experts, or place" if spares else "Place"
    )
    action = (
        f"{copies} the experts anew with `moescope placement RUN --ep N --to FILE`, which leaves the mathematics "
        "alone. Overlap or a smaller ep hides more of it, and a stronger balance term removes it."
    )
    changes: list[dict[str, object]] = [{"parallel.spare_experts": spares}] if spares else []
    changes += [{"parallel.placement": "FILE"}, {"parallel.schedule": "dualpipev"}]
    changes += [halve_and_double(config, "ep", "dp"), {"balance.bias_rate": max(2 * config.balance.bias_rate, 0.001)}]
    return replace(finding, action=action, changes=valid_changes(source.config, *changes))


def _by_padding(case: Case, where: Selection) -> str:
    """A sentence, if most of the imbalance goes once padding is not counted."""
    source = case.source
    if not (source.run and source.has("dispatch")):
        return ""
    if not source.query("dispatch", "FROM dispatch WHERE padding > 0 LIMIT 1").num_rows:
        return ""
    spans, imbalance = layout.placements(source, case.ep), []
    for padding in (False, True):
        batches = dispatch.read_batches(source, where, padding=padding)
        served = dispatch.served(batches, spans, as_run=False)
        imbalance.append(served.max(axis=1).sum() / served.mean(axis=1).sum())
    real, with_padding = imbalance
    if real - 1 > (with_padding - 1) / 2:
        return ""
    return (
        f"Padding is the imbalance: it is {batches.padding:.0%} of the experts' work, and goes to the same few. "
        f"Without it the busiest rank would serve {real:.2f}× the mean, and not {with_padding:.2f}×."
    )


def _for_another_trainer(case: Case, where: Selection) -> str:
    source, run = case.source, case.source.run
    setting = _BALANCE.get(
        str(run.info.get("framework")) if run else "", "strengthen the balance loss or the bias update"
    )
    try:
        ep = layout.placements(source, case.ep)[-1][2].ep
        groups = run.routing.expert_groups if run else None
        proposal = propose(source, where, ep, effort=0.2, target="huggingface", groups=groups)
    except (CannotAnswer, InputError, IndexError):
        return f"Record the routing with `attach` to see what moving experts would gain. Otherwise {setting}."
    if not proposal.worthwhile:
        return f"No fixed placement pays, since the busy experts change or one outweighs a rank: {setting}."
    command = Ask("placement", options={"ep": ep, "for": "huggingface", "model": "HF_DIR", "to": "NEW_DIR"})
    return (
        f"Renumber the experts with `{command.command(source.path)}`, and train the new folder. That leaves the "
        f"model's function alone, and takes {proposal.gain:.0%} off the busiest rank's load."
    )


def _spares_that_pay(cost: Cost) -> int | None:
    """How many copies of busy experts each rank should hold. They take memory, so they must win back a quarter."""
    step, config, fit = cost.step, cost.step.source.config, cost.model.experts
    if not (config and fit and (spares := loads.fewest_spares(step.source, config, np.unique(fit.step).tolist()))):
        return None
    predicted_ms = step.replayed_ms(step.graph.durations.without(*rerouted(step, fit, None, spares)))
    return spares if step.measured_ms - predicted_ms > cost.cost_ms / 4 else None


NEEDS = "experts spread over ranks"
CAUSE = Cause(name="expert_imbalance", meaning=__doc__, needs=NEEDS, removes=removes, describe=describe, find=find)
