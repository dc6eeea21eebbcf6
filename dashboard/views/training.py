"""Curves of several runs, which grow while the runs train."""

import math

import streamlit as st

from moescope.analysis.live.status import status_of
from moescope.analysis.report import Report
from moescope.analysis.sources.cache import stamp
from moescope.analysis.sources.catalog import has_steps
from moescope.analysis.sources.source import Source
from moescope.dashboard import url
from moescope.dashboard.panels import training
from moescope.dashboard.view import View

FOLLOW_S = 2


def page(view: View) -> None:
    others = [name for name, path in view.sources.items() if name != view.name and has_steps(path)]
    controls = st.container(horizontal=True, vertical_alignment="bottom")
    with controls:
        chosen = url.several("Compare with", "with", others, placeholder="Add runs") if others else []
    runs = {name: view.open(name) for name in [view.name, *chosen]}
    where = view.narrowed(step=url.get("zoom") or view.where.step)
    report = view.answer(training.question(runs, where))
    live = any(status in ("running", "stalled") for status in map(_status, runs.values()))
    metrics: tuple[str, ...] = training.MAIN
    log = False
    with controls:
        if isinstance(report, Report):
            more = [name for name in training.metrics(report) if name not in (*training.MAIN, training.HELD_OUT)]
            metrics += tuple(url.several("More metrics", "metrics", more, placeholder="Add a chart", width=240))
            log = url.toggle("Log scale", "log")
        follow = live and url.toggle("Follow", "follow", True, help="Redraw as the run trains.")
        if url.get("zoom"):
            st.button("Zoom out", icon=":material/zoom_out_map:", on_click=url.put, kwargs={"zoom": None})
    view.show(training.training(runs, where, metrics, log), zoomed=_zoom)
    if follow:
        view.redraw_every(FOLLOW_S, lambda: any(stamp(path) != seen for path, seen in view.stamps.items()))


def _status(source: Source) -> str | None:
    status = source.log or status_of(source)
    return status.status if status else None


def _zoom(first: float, last: float) -> None:
    url.put(zoom=f"{max(math.floor(first), 1)}-{max(math.ceil(last), 1)}")
