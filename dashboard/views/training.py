"""Curves of several runs, which grow while the runs train."""

import math

import streamlit as st

from moescope.analysis.explore.standing import UNDER_WAY
from moescope.analysis.live.status import UNHEALTHY
from moescope.analysis.report import Report
from moescope.analysis.sources.catalog import has_steps
from moescope.dashboard import markup, url
from moescope.dashboard.panels import training
from moescope.dashboard.view import View

FOLLOW_S = 1


def page(view: View) -> None:
    others = [name for name, path in view.sources.items() if name != view.name and has_steps(path)]
    banners = st.container(gap="xsmall")
    controls = st.container(horizontal=True, vertical_alignment="bottom")
    with controls:
        chosen = url.several("Compare with", "with", others, placeholder="Add runs") if others else []
    opened = {name: view.open(name) for name in [view.name, *chosen]}
    for name, seen in opened.items():
        if seen.standing.status in UNHEALTHY:
            ended = {"stalled": "has stalled", "killed": "was killed", "failed": "has failed"}[seen.standing.status]
            banners.html(markup.verdict("bad", f"{name} {ended}.", f"{seen.standing.reason} The overview says more."))
    runs = {name: seen.source for name, seen in opened.items()}
    report = view.answer(training.question(runs, view.where))
    metrics: tuple[str, ...] = training.MAIN
    log = False
    with controls:
        if isinstance(report, Report):
            more = [name for name in training.metrics(report) if name not in (*training.MAIN, training.HELD_OUT)]
            metrics += tuple(url.several("More metrics", "metrics", more, placeholder="Add a chart", width=240))
            log = url.toggle("Log scale", "log")
        is_live = any(seen.standing.status in UNDER_WAY for seen in opened.values())
        if is_live and url.toggle("Follow", "follow", True, help="Redraw as the run trains."):
            view.follow_s = FOLLOW_S
        if view.where.step is not None:
            st.button("All steps", icon=":material/zoom_out_map:", on_click=url.select_step, args=(None,))
    if view.show(training.training(runs, view.where, metrics, log), zoomed=_zoom) and not chosen:
        view.show(training.life(view.source))


def _zoom(first: float, last: float) -> None:
    url.select_step(f"{max(math.floor(first), 1)}-{max(math.ceil(last), 1)}")
