"""The schedule and its bubbles, communication, stragglers and traffic."""

import streamlit as st

from moescope.analysis.timeline.stages import has_stages
from moescope.dashboard import url
from moescope.dashboard.panels import experts, step, timeline
from moescope.dashboard.view import View
from moescope.dashboard.views.experts import group_size
from moescope.dashboard.views.timeline import one_step

TABS = {
    "schedule": "Schedule", "stages": "Stages", "communication": "Communication", "stragglers": "Stragglers",
    "traffic": "Traffic",
}  # fmt: skip


def page(view: View) -> None:
    source = view.source
    # Open on what the source can show.
    first = "schedule" if source.has("timing") else "communication" if source.contents.traces else "traffic"
    tab = url.tabs(TABS, first)
    where = view.recent()
    match tab:
        case "schedule":
            where = one_step(view, only=True)
            ranks = view.shown_ranks(where)
            view.show(timeline.schedule(source, where, ranks))
            if view.cached_call(has_stages):
                view.show(step.stages_by(source, where, "rank", ranks))
        case "stages":
            key = url.select("A bar is a", "by", ["rank", "layer", "step"], "rank")
            view.show(step.stages_by(source, where, key, view.shown_ranks(where) if key == "rank" else None))
        case "communication":
            if source.on_gpu:
                view.show(step.breakdown(source, view.where, view.shown_ranks(view.where)))
                view.show(step.collectives(source, view.where))
            if view.cached_call(has_stages) or not source.on_gpu:
                view.show(step.overlap(source, where))
        case "stragglers":
            if view.show(step.stragglers(source, where)):
                view.show(step.late_collectives(source, where))
            if source.has("machine"):
                view.show(step.machine(source, where))
        case "traffic":
            with st.container(horizontal=True):
                ep = group_size(view)
            view.show(experts.traffic(source, view.where, ep))
