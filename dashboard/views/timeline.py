"""The timeline. Each zoom asks for the visible window again, so it goes from a whole capture down to one kernel."""

import tempfile
from dataclasses import replace
from pathlib import Path

import streamlit as st

from moescope.analysis.explore.extent import timed_steps
from moescope.analysis.report import Report
from moescope.analysis.selection import Selection
from moescope.analysis.sources.source import Source
from moescope.analysis.step.step import choose_record
from moescope.analysis.timeline.perfetto import export_perfetto
from moescope.dashboard import url
from moescope.dashboard.panel import command
from moescope.dashboard.panels import timeline
from moescope.dashboard.view import View

NARROWEST_MS = 1e-4


def page(view: View) -> None:
    source = view.source
    controls = st.container(horizontal=True, vertical_alignment="bottom", gap="xsmall")
    with controls:
        where = one_step(view)
        captured = choose_record(source, where, finest=True) == "capture"
        by_class = captured and url.select("Colour by", "colour", ["stage", "class"], "stage", width=120) == "class"
    around = url.get_number("around")
    where = view.readable(where, None if around is None else int(around))
    start, end = max(url.get_number("from") or 0, 0), url.get_number("to")
    if end is None or end <= start:
        start, end = 0, None
    panel = timeline.timeline(source, where, start, end, by_class)
    report = view.answer(panel.question)
    if isinstance(report, Report):
        with st.container(horizontal=True, gap="xsmall"):
            _buttons(start, end or max(report.table["end_ms"].to_pylist()), whole=end is None)
        with controls:
            _export(source, where)
    view.show(panel, zoomed=_zoom)
    if captured or source.has("timing"):
        is_latest = view.where.step is None and str(where.step) == str(view.recent(1).step)
        graph_steps = view.recent().step if is_latest else None
        view.show(timeline.critical_path(source, replace(where, rank=view.where.rank), graph_steps))


def one_step(view: View, only: bool = False) -> Selection:
    """A run's steps lie far apart, so one of them is shown. A capture is shown whole unless a step is chosen.

    With `only`, a selection of several steps is narrowed to the last.
    """
    where = view.recent(1)
    if timed := view.cached_call(timed_steps):
        if only and where.step is not None and (chosen := [step for step in timed if where.holds("step", step)]):
            where = view.narrowed(step=chosen[-1])
        default = str(where.step or "all")
        whole = ["all"] if view.source.on_gpu or not view.source.has("timing") else []
        steps = list(dict.fromkeys([*whole, *map(str, timed), default]))

        def choose(step: str) -> None:
            url.put(**{"at": step, "from": None, "to": None})

        shown = url.select("Up close: step", "at", steps, default, choose, width=130)
        where = view.narrowed(step=None if shown == "all" else shown)
    return where


def _zoom(start: float, end: float) -> None:
    """A window that is pushed past 0 keeps its width."""
    low = max(start, 0)
    url.put(**{"from": round(low, 6) or None, "to": round(low + max(end - start, NARROWEST_MS), 6)})


def _buttons(start: float, end: float, whole: bool) -> None:
    width = end - start
    for title, icon, window, possible in (
        ("Zoom in", "zoom_in", (start + width * 3 / 8, end - width * 3 / 8), width > 2 * NARROWEST_MS),
        ("Zoom out", "zoom_out", (start - width * 1.5, end + width * 1.5), not whole),
        ("Earlier", "chevron_left", (start - width / 2, end - width / 2), start > 0),
        ("Later", "chevron_right", (start + width / 2, end + width / 2), not whole),
    ):
        st.button(title, icon=f":material/{icon}:", on_click=_zoom, args=window, disabled=not possible)
    st.button(
        "Whole", icon=":material/fit_screen:", on_click=url.put, kwargs={"from": None, "to": None}, disabled=whole
    )


def _export(source: Source, where: Selection) -> None:
    def trace() -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "trace.json.gz")
            export_perfetto(Source(source.path), file, where)  # This runs after the page has ended: no progress.
            return file.read_bytes()

    st.space("stretch")
    with st.popover("Perfetto", icon=":material/download:"):
        st.caption("The selected steps, ranks and layers in full, to open at `ui.perfetto.dev`.")
        st.download_button("Download the trace", trace, "trace.json.gz", "application/gzip", on_click="ignore")
        st.code(command("perfetto", source, where, to="trace.json.gz"), language=None, wrap_lines=True)
