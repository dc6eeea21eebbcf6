"""Curves of several runs, which grow while the runs train."""

import math
import time

import streamlit as st

from moescope.analysis.report import Report
from moescope.analysis.sources.cache import stamp
from moescope.analysis.sources.catalog import is_run
from moescope.dashboard import url
from moescope.dashboard.panels import training
from moescope.dashboard.view import View

FOLLOW_S = 2


def page(view: View) -> None:
    others = [name for name, path in view.sources.items() if name != view.name and is_run(path)]
    controls = st.container(horizontal=True, vertical_alignment="bottom")
    with controls:
        chosen = url.several("Compare with", "with", others, placeholder="Add runs") if others else []
    runs = {name: view.open(name) for name in [view.name, *chosen]}
    report = view.answer(training.question(runs, view.where))
    live = any(run.run and run.run.status == "running" for run in runs.values())
    metrics: tuple[str, ...] = training.MAIN
    log = False
    with controls:
        if isinstance(report, Report):
            more = [name for name in training.metrics(report) if name not in training.MAIN]
            metrics += tuple(url.several("More metrics", "metrics", more, placeholder="Add a chart", width=240))
            log = url.toggle("Log scale", "log")
        follow = live and url.toggle("Follow", "follow", True, help="Redraw as the run trains.")
        if view.where.step is not None:
            st.button("All steps", icon=":material/zoom_out_map:", on_click=url.put, kwargs={"step": None})
    view.show(training.training(runs, view.where, metrics, log), zoomed=_zoom)
    if follow:
        _follow(view, time.monotonic())


def _zoom(first: float, last: float) -> None:
    url.put(step=f"{max(math.floor(first), 1)}-{max(math.ceil(last), 1)}")


@st.fragment(run_every=FOLLOW_S)
def _follow(view: View, drawn_at: float) -> None:
    """Looking is cheap, so the page is drawn again only when a run has changed."""
    # This is also called as the page is drawn, and a busy run has changed again by then.
    if time.monotonic() > drawn_at + FOLLOW_S / 2 and any(stamp(path) != seen for path, seen in view.stamps.items()):
        st.rerun()
