"""Load, health, specialisation, and what imbalance costs."""

import streamlit as st

from moescope.analysis.explore.extent import held
from moescope.analysis.routing import layout
from moescope.analysis.selection import Selection
from moescope.dashboard import url
from moescope.dashboard.panels import experts, findings
from moescope.dashboard.view import View

TABS = {
    "load": "Load", "health": "Health", "batches": "Batches", "domains": "Domains", "pairs": "Co-activation",
    "tokens": "Typical tokens", "cost": "Cost",
}  # fmt: skip


def page(view: View) -> None:
    source, where = view.source, view.where
    count = layout.sizes(source).experts
    match url.tabs(TABS):
        case "load":
            _step_slider(view)
            if view.show(experts.load(source, where)):
                view.show(experts.balance(source, where))
        case "health":
            view.show(experts.health(source, where, url.select("Show", "sign", experts.SIGNS, "max_vio")))
            view.show(experts.collapse(source, where))
        case "batches":
            view.show(experts.batch_imbalance(source, view.recent(), group_size(view)))
        case "domains":
            if view.show(experts.domains(source, _one_layer(view, "routing"))):
                view.show(experts.specialization(source, view.narrowed(layer=None)))
        case "pairs":
            one = _one_layer(view, "routing")
            view.side_by_side(experts.coactivation(source, one), experts.paths(source, one))
        case "tokens":
            with st.container(horizontal=True):
                one, expert = _one_layer(view, "routing"), url.select("Expert", "expert", range(count), 0, width=130)
            view.show(experts.typical_tokens(source, one, expert))
        case "cost":
            recent = Selection(view.recent().step, where.rank)
            if report := view.show(findings.routing_cost(source, recent)):
                layers = [row["layer"] for row in sorted(report.rows, key=lambda row: -(row["cost_ms"] or 0))]
                layer = _layer_among(view, sorted(layers), layers[0])
                view.show(findings.routing_fit(source, Selection(recent.step, None, layer)))


def _step_slider(view: View) -> None:
    steps = view.recall(held, "metrics", "step") or view.recall(held, "load", "step")
    if len(steps) > 1:
        spans = view.where.spans().get("step", [(steps[0], steps[-1])])
        url.span("Steps", "step", steps[0], steps[-1], (min(spans)[0], max(end for _, end in spans)))


def _one_layer(view: View, table: str) -> Selection:
    layers = view.recall(held, table, "layer")
    return view.narrowed(layer=_layer_among(view, layers, layers[0])) if layers else view.narrowed(layer=0)


def _layer_among(view: View, layers: list[int], default: int) -> int:
    """The first of the selected layers, or the default."""
    spans = view.where.spans().get("layer", ())
    first = next((layer for layer in layers if any(low <= layer <= high for low, high in spans)), default)
    return url.select("Layer", "shown", layers, first, lambda layer: url.put(layer=layer), width=130)


def group_size(view: View) -> int | None:
    """How many ranks share the experts: as the job ran, or any other number that divides them."""
    count = layout.sizes(view.source).experts
    sizes = [size for size in range(2, min(count, 256) + 1) if count % size == 0]
    if not sizes:
        return None
    recorded = [placement.ep for _, _, placement in view.recall(layout.placements, None) if placement.ep in sizes]
    usual = max((size for size in sizes if size <= min(8, count // 2)), default=sizes[0])
    return url.select("Ranks in a group (ep)", "ep", sizes, recorded[-1] if recorded else usual)
