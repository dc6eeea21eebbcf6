"""Load, health, specialisation, and what imbalance costs."""

import streamlit as st

from moescope.analysis.explore.extent import held
from moescope.analysis.selection import Selection
from moescope.analysis.sources import layout
from moescope.dashboard import url
from moescope.dashboard.panels import experts, routing_cost
from moescope.dashboard.view import View

TABS = {
    "load": "Load", "health": "Health", "batches": "Batches", "domains": "Domains", "pairs": "Co-activation",
    "tokens": "One expert", "cost": "Cost", "rollout": "Rollout",
}  # fmt: skip


def page(view: View) -> None:
    source, where = view.source, view.where
    count, view.follow_s = layout.sizes(source).experts, 30
    match url.tabs(TABS):
        case "load":
            _scrub_steps(view)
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
            view.side_by_side(experts.expert_domains(source, one, expert), experts.typical_tokens(source, one, expert))
        case "cost":
            recent = Selection(view.recent().step, where.rank)
            if report := view.show(routing_cost.by_layer(source, recent)):
                layers = [row["layer"] for row in sorted(report.rows, key=lambda row: -(row["cost_ms"] or 0))]
                layer = _layer_among(view, sorted(layers), layers[0])
                view.show(routing_cost.fit(source, Selection(recent.step, None, layer)))
        case "rollout":
            if view.show(experts.rollout(source, where)):
                view.show(experts.rollout(source, where, "step"))


def _scrub_steps(view: View) -> None:
    """A slider that moves the sidebar's steps: one step, or as many as are selected."""
    steps = view.cached_call(held, "metrics", "step") or view.cached_call(held, "load", "step")
    if len(steps) < 2:
        return
    last = min(max(view.where.last("step") or steps[-1], steps[0]), steps[-1])
    spans = view.where.spans().get("step", ())
    size = min(spans[0][1] - spans[0][0] + 1, steps[-1] + 1) if len(spans) == 1 else 1

    def choose(last: int, size: int) -> None:
        last = max(step for step in steps if step <= last)
        first = max(last - size + 1, steps[0])
        url.select_step(last if first == last else f"{first}-{last}")

    with st.container(horizontal=True, vertical_alignment="bottom"):
        url.slider("Scrub through the steps", "scrub", steps[0], steps[-1], last, lambda step: choose(step, size))
        sizes = sorted({size, *(size for size in (1, 10, 100, 1000) if size < len(steps))})
        url.mirror("Steps at once", "window", sizes, size, lambda size: choose(last, size))
        st.button("All steps", on_click=url.select_step, args=(None,), disabled=not spans)


def _one_layer(view: View, table: str) -> Selection:
    layers = view.cached_call(held, table, "layer")
    return view.narrowed(layer=_layer_among(view, layers, layers[0])) if layers else view.narrowed(layer=0)


def _layer_among(view: View, layers: list[int], default: int) -> int:
    """The first of the sidebar's layers, or the default. A choice here goes to the sidebar."""
    shown = default
    if (last := view.where.last("layer")) is not None:  # If it holds none of them, the question says so.
        shown = next((layer for layer in layers if view.where.holds("layer", layer)), last)
    url.mirror("Layer", "one_layer", sorted({*layers, shown}), shown, lambda layer: url.put(layer=layer))
    return shown


def group_size(view: View, assumed: bool = False) -> int | None:
    """How many ranks share the experts. None is as the job ran, and only with `assumed` is another taken unasked."""
    count = layout.sizes(view.source).experts
    sizes = [size for size in range(2, min(count, 256) + 1) if count % size == 0]
    if not sizes:
        return None
    view.controls["ep"] = "Ranks in a group"
    if not assumed:
        return url.select("Ranks in a group (ep)", "ep", sizes, None, index=None, placeholder="as recorded")
    recorded = [placement.ep for _, _, placement in view.cached_call(layout.placements, None) if placement.ep in sizes]
    usual = max((size for size in sizes if size <= min(8, count // 2)), default=sizes[0])
    return url.select("Ranks in a group (ep)", "ep", sizes, recorded[-1] if recorded else usual)
