"""The timeline. Each zoom asks for the visible window again, so it goes from a whole capture down to one kernel."""

import math
import tempfile
from functools import partial
from pathlib import Path
from typing import get_args

import streamlit as st

from moescope.analysis.explore.extent import timed_steps, typical_steps
from moescope.analysis.report import Report
from moescope.analysis.selection import Selection
from moescope.analysis.sources.source import Source
from moescope.analysis.step.step import choose_record
from moescope.analysis.timeline.perfetto import export_perfetto
from moescope.dashboard import markup, url
from moescope.dashboard.panel import ask, command
from moescope.dashboard.panels import timeline
from moescope.dashboard.view import View

NARROWEST_MS = 1e-4


def page(view: View) -> None:
    source = view.source
    controls = st.container(horizontal=True, vertical_alignment="bottom", gap="xsmall")
    with controls:
        where = one_step(view)
        record = choose_record(source, where, finest=True)
        offered = [colour for colour in get_args(timeline.ColourBy) if colour != "class" or record == "capture"]
        colour_by: timeline.ColourBy = url.select("Colour by", "colour", offered, "stage", width=120)
    start, end = max(url.get_number("from") or 0, 0), url.get_number("to")
    if end is None or end <= start:
        start, end = 0, None
    if not isinstance(whole := view.answer(timeline.timeline(source, where).question), Report):
        raise whole
    whole_ms = max(whole.table["end_ms"].to_pylist(), default=0)
    with st.container(horizontal=True, gap="xsmall"):
        _buttons(start, end, whole_ms)
    with controls:
        _export(source, where)
    if view.show(timeline.timeline(source, where, start, end, colour_by), zoomed=partial(_zoom, whole_ms)) and record:
        view.show(timeline.critical_path(source, where))


def one_step(view: View, only: bool = False) -> Selection:
    """The sidebar's steps, with a list to change them. Where it has none, a run's last steady step, or a whole capture.

    With `only`, a selection of several steps is narrowed to the last.
    """
    where = view.recent(1)
    if timed := view.cached_call(timed_steps):
        if only and where.step is not None and (chosen := [step for step in timed if where.holds("step", step)]):
            where = view.narrowed(step=chosen[-1])
        unset = "last steady" if view.cached_call(typical_steps) else "all"
        shown = unset if view.where.step is None else str(where.step)
        steps = list(dict.fromkeys([unset, *map(str, timed), shown]))
        url.mirror("Step", "one_step", steps, shown, lambda step: url.select_step(None if step == unset else step))
    return where


def _zoom(whole_ms: float, start: float, end: float) -> None:
    """A window that is pushed past an end keeps its width. One that would hold everything is the whole."""
    width = max(end - start, NARROWEST_MS)
    if width >= whole_ms:
        url.put(**{"from": None, "to": None})
    else:
        low = min(max(start, 0), whole_ms - width)
        url.put(**{"from": round(low, 6) or None, "to": round(low + width, 6)})


def _buttons(start: float, end: float | None, whole_ms: float) -> None:
    is_zoomed, end = end is not None, whole_ms if end is None else end
    width = end - start
    for title, icon, window, possible in (
        ("Zoom in", "zoom_in", (start + width * 3 / 8, end - width * 3 / 8), width > 2 * NARROWEST_MS),
        ("Zoom out", "zoom_out", (start - width * 1.5, end + width * 1.5), is_zoomed),
        ("Earlier", "chevron_left", (start - width / 2, end - width / 2), start > 0),
        ("Later", "chevron_right", (start + width / 2, end + width / 2), end < whole_ms - 1e-5),
        ("Whole", "fit_screen", (0, math.inf), is_zoomed),
    ):
        st.button(title, icon=f":material/{icon}:", on_click=_zoom, args=(whole_ms, *window), disabled=not possible)


def _export(source: Source, where: Selection) -> None:
    asked = ask("perfetto", export_perfetto, source, where)
    file = asked.file_name(".json.gz")

    def trace() -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            # This runs after the page has ended, so it shows no progress.
            export_perfetto(Source(source.path), Path(folder, file), where)
            return Path(folder, file).read_bytes()

    st.space("stretch")
    with st.popover("Perfetto", icon=":material/download:"):
        held = [asked.scope, *(["all ranks"] if where.rank is None else [])]
        st.html(markup.notes([f"Every piece of {', '.join(held)}, to open at `ui.perfetto.dev`."]))
        st.download_button("Download the trace", trace, file, "application/gzip", on_click="ignore")
        st.code(command("perfetto", source, where, to=file), language=None, wrap_lines=True)
