"""What a page is given: the chosen source and selection, and the means to show a panel."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import streamlit as st

from moescope.analysis.diagnosis.views import READABLE_RANKS, DiagnosisViews, Outline, ranks_that_matter
from moescope.analysis.explore.extent import timed_ranks, typical_steps
from moescope.analysis.report import Report
from moescope.analysis.selection import ALL, Selection, spans_text
from moescope.analysis.sources.answers import SLOW_S, cached_report, cached_value
from moescope.analysis.sources.cache import stamp
from moescope.analysis.sources.catalog import require_inside
from moescope.analysis.sources.source import CannotAnswer, InputError, Source
from moescope.dashboard import charts, markup
from moescope.dashboard.panel import Panel, Question, Refusal
from moescope.dashboard.panels.findings import typical
from moescope.dashboard.panels.replay import rank_costs
from moescope.dashboard.table import footer, table
from moescope.dashboard.text import digest
from moescope.dashboard.wording import SIDEBAR, without_flags

T = TypeVar("T")
CACHED_ANSWERS = 128
RUNNING_TTL_S = 5  # For answers about an unfinished run, which can stall or die with no file changing.
_PLOTLY = {"displaylogo": False, "modeBarButtonsToRemove": ["select2d", "lasso2d", "autoScale2d"]}


@st.cache_resource(ttl=3600, show_spinner=False)
def _answer_cache() -> tuple[threading.Lock, OrderedDict[object, Any]]:
    """An LRU cache shared by all sessions. st.cache_data would replay the first session's progress messages."""
    return threading.Lock(), OrderedDict()


@st.cache_resource(ttl=600, max_entries=1, show_spinner=False)
def _latest_diagnosed(path: Path, stamp: str, where: Selection, ep: int | None) -> DiagnosisViews:
    """Keep only the latest diagnosis for further replays: a large job's takes a gigabyte."""
    return DiagnosisViews(Source(path), where, ep)


@dataclass(slots=True)
class View:
    roots: Sequence[Path]
    uploads: Path
    sources: dict[str, Path]
    name: str
    progress: Callable[[str], object]
    where: Selection = ALL
    stamps: dict[Path, str] = field(default_factory=dict)
    controls: dict[str, str] = field(default_factory=lambda: dict(SIDEBAR))  # By flag, the titles of those on the page.
    _opened: dict[str, Source] = field(default_factory=dict)
    _shown_notes: set[str] = field(default_factory=set)

    @property
    def source(self) -> Source:
        return self.open(self.name)

    def open(self, name: str) -> Source:
        if name not in self._opened:
            path = self.sources[name]
            require_inside(path, [*self.roots, self.uploads])
            self.stamps[path] = stamp(path)
            self._opened[name] = Source(path, self.progress)
        return self._opened[name]

    def cached_call(self, function: Callable[..., T], *arguments: object) -> T:
        """`function(source, *arguments)`, computed once for as long as the source stays the same."""
        return self._cached((function, arguments), [self.source], lambda: function(self.source, *arguments))

    def answer(self, question: Question) -> Report | Refusal:
        asked = question
        if paths := [source.path for source in question.sources]:
            slow_s = 0 if question.needs_diagnosis else SLOW_S
            asked = replace(question, call=partial(cached_report, paths, question.command, question.call, slow_s))
        with st.spinner("Working…", show_time=True):
            return self._cached(question.command, question.sources, asked.answer)

    def _cached(self, what: object, sources: Sequence[Source], compute: Callable[[], T]) -> T:
        key: tuple[object, ...] = what, *((source.path, self.stamps[source.path]) for source in sources)
        if any(source.run and source.run.status == "running" for source in sources):
            key += (time.monotonic() // RUNNING_TTL_S,)
        lock, answers = _answer_cache()
        with lock:
            if key in answers:
                answers.move_to_end(key)
                return answers[key]
        value = compute()
        # Errors are not cached: they are cheap, and their cause, such as a full disk, may pass.
        if not isinstance(value, Exception):
            with lock:
                answers[key] = value
                if len(answers) > CACHED_ANSWERS:
                    answers.popitem(last=False)
        return value

    def show(
        self,
        panel: Panel,
        zoomed: Callable[[float, float], object] | None = None,
        clicked: Callable[[dict[str, Any]], object] | None = None,
        beside: bool = False,
    ) -> Report | None:
        """`zoomed` is called with the x range of a drag, and `clicked` with the row whose bar was clicked."""
        hint = " Drag across it to zoom in." if zoomed else " Click to see one up close." if clicked else ""
        with st.container(border=True, gap="xsmall", height="stretch" if beside else "content"):
            st.html(markup.heading(panel.title, panel.about + hint, panel.question.scope))
            report = self.answer(panel.question)
            if not isinstance(report, Report):
                self.refuse(report)
                return None
            figure = panel.figure(report)
            if isinstance(figure, Exception):
                self.refuse(figure)
            else:
                keys = [] if figure is None else charts.take_legend(figure)
                if above := markup.statement(panel.statement(report)) + markup.legend(keys):
                    st.html(above)
                if figure is None:
                    table(panel.question.command, report, panel.title)
                else:
                    _chart(figure, f"chart-{digest(panel.title + panel.question.command)}", report, zoomed, clicked)
            self.note(report.notes)
            if figure is not None:
                footer(panel.question.command, report, panel.title)
        return report

    def refuse(self, reason: Exception) -> None:
        st.html(markup.refusal(without_flags(str(reason), self.controls)))

    def side_by_side(self, *panels: Panel) -> None:
        for panel, column in zip(panels, st.columns(len(panels)), strict=True):
            with column:
                self.show(panel, beside=True)

    def note(self, notes: Iterable[str]) -> None:
        """Show the notes that this page has not shown yet."""
        if new := [note for note in notes if note not in self._shown_notes]:
            self._shown_notes.update(new)
            st.html(markup.notes(without_flags(note, self.controls) for note in new))

    def redraw_every(self, seconds: float, changed: Callable[[], bool] = lambda: True) -> None:
        drawn_at = time.monotonic()

        @st.fragment(run_every=seconds)
        def check_for_changes() -> None:
            # This is also called as the page is drawn, and a busy run has changed again by then.
            if time.monotonic() > drawn_at + seconds / 2 and changed():
                st.rerun()

        check_for_changes()

    def skip_notes(self, *notes: str) -> None:
        self._shown_notes.update(notes)

    def recent(self, count: int | None = None) -> Selection:
        """The selection. If it names no step, it gets the steps that `diagnose` reads, or the last `count` of them."""
        steps = self.cached_call(typical_steps)
        return typical(self.where, steps[-count:] if count else steps)

    def diagnosed(self, where: Selection, ep: int | None = None) -> DiagnosisViews:
        source = self.source
        if source.run and source.run.status == "running":
            return DiagnosisViews(source, where, ep)
        return _latest_diagnosed(source.path, self.stamps[source.path], where, ep)

    def outline(self, diagnosed: DiagnosisViews) -> Outline | Refusal:
        asked = ("outline", diagnosed.where, diagnosed.ep)
        try:
            with st.spinner("Diagnosing…", show_time=True):
                compute = partial(cached_value, [self.source.path], asked, diagnosed.outline, Outline)
                return self._cached(asked, [self.source], compute)
        except (CannotAnswer, InputError) as refusal:
            return refusal

    def readable(self, where: Selection, around: int | None = None) -> Selection:
        """The selection. If it has more ranks than a figure can show, it is narrowed to the few that matter."""
        ranks = self.cached_call(timed_ranks)
        if around not in ranks and (where.rank is not None or len(ranks) <= READABLE_RANKS):
            return where
        diagnosed = self.diagnosed(Selection(step=self.where.step))
        outline = self.outline(diagnosed)
        costs = self.answer(rank_costs(diagnosed, outline)) if isinstance(outline, Outline) else None
        if not isinstance(costs, Report):
            return replace(where, rank=around if around in ranks else spans_text(ranks[:READABLE_RANKS]))
        first = f"rank {around}" if around in ranks else "the costliest"
        self.note([f"Of {len(ranks):,} ranks, this shows {first}, an ordinary peer, and neighbours in the pipeline."])
        return replace(where, rank=spans_text(ranks_that_matter(costs, around if around in ranks else None)))

    def narrowed(self, **changes: Any) -> Selection:
        return replace(self.where, **changes)


def _chart(
    figure: Any,
    key: str,
    report: Report,
    zoomed: Callable[[float, float], object] | None,
    clicked: Callable[[dict[str, Any]], object] | None,
) -> None:
    def selected() -> None:
        selection = st.session_state[key]["selection"]
        if zoomed and selection["box"]:
            zoomed(*sorted(selection["box"][0]["x"]))
        elif clicked and selection["points"]:
            point = selection["points"][0]  # A ranking's y is the row index. Other charts put it in customdata.
            clicked(report.rows[point["customdata"][0] if point.get("customdata") else point["y"]])

    listening: dict[str, Any] = {}
    if zoomed or clicked:
        listening = {"on_select": selected, "selection_mode": "box" if zoomed else "points"}
        figure.update_layout(dragmode="select" if zoomed else False, selectdirection="h")
    # Plotly's own zoom would only enlarge what is drawn already, where ours asks again.
    config = _PLOTLY | ({"displayModeBar": False} if listening else {})
    st.plotly_chart(figure, key=key, config=config, height=figure.layout.height, **listening)
