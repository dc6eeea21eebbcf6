"""Load, health, specialisation, and what imbalance costs."""

import streamlit as st

from moescope.analysis.explore.extent import held
from moescope.analysis.selection import Selection, spans_text
from moescope.analysis.sources import layout
from moescope.dashboard import url
from moescope.dashboard.panels import experts, routing_cost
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
            where = _scrub_steps(view)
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
            if report := view.show(routing_cost.by_layer(source, recent)):
                layers = [row["layer"] for row in sorted(report.rows, key=lambda row: -(row["cost_ms"] or 0))]
                layer = _layer_among(view, sorted(layers), layers[0])
                view.show(routing_cost.fit(source, Selection(recent.step, None, layer)))


def _scrub_steps(view: View) -> Selection:
    """A slider for one step, or for a window that ends there. Until it is moved, the sidebar's steps hold."""
    steps = view.cached_call(held, "metrics", "step") or view.cached_call(held, "load", "step")
    if len(steps) < 2:
        return view.where
    position = url.get_number("at")
    last = steps[-1] if position is None else min(max(int(position), steps[0]), steps[-1])
    with st.container(horizontal=True, vertical_alignment="bottom"):
        url.slider("Scrub through the steps", "at", steps[0], steps[-1], last, lambda step: url.put(at=step))
        windows = [size for size in (1, 10, 100, 1000) if size < len(steps)]
        size = url.select("Steps at once", "window", windows, 1, lambda size: url.put(window=size, at=last), width=130)
        st.button("All steps", on_click=url.put, kwargs={"at": None}, disabled=position is None)
    if position is None:
        return view.where
    reached = [step for step in steps if step <= last][-size:]
    return view.narrowed(step=spans_text(range(reached[0], reached[-1] + 1)))


def _one_layer(view: View, table: str) -> Selection:
    layers = view.cached_call(held, table, "layer")
    return view.narrowed(layer=_layer_among(view, layers, layers[0])) if layers else view.narrowed(layer=0)


def _layer_among(view: View, layers: list[int], default: int) -> int:
    """The first of the selected layers, or the default."""
    selected = [layer for layer in layers if view.where.layer is not None and view.where.holds("layer", layer)]
    first = selected[0] if selected else default
    return url.select("Up close: layer", "in_layer", layers, first, width=130)


def group_size(view: View, optional: bool = False) -> int | None:
    """How many ranks share the experts: as the job ran, or any other number that divides them.

    With `optional`, none is assumed until one is chosen, as on the command line.
    """
    count = layout.sizes(view.source).experts
    sizes = [size for size in range(2, min(count, 256) + 1) if count % size == 0]
    if not sizes:
        return None
    view.controls["ep"] = "Ranks in a group"
    if optional:
        return url.select("Ranks in a group (ep)", "ep", sizes, None, index=None, placeholder="as recorded")
    recorded = [placement.ep for _, _, placement in view.cached_call(layout.placements, None) if placement.ep in sizes]
    usual = max((size for size in sizes if size <= min(8, count // 2)), default=sizes[0])
    return url.select("Ranks in a group (ep)", "ep", sizes, recorded[-1] if recorded else usual)
