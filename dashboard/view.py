"""What a page is given: the chosen source and selection, and the means to show a panel."""

import re
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import streamlit as st

from moescope.analysis.diagnosis.views import DiagnosisViews, Outline
from moescope.analysis.explore.extent import shown_ranks, typical_steps
from moescope.analysis.explore.standing import UNDER_WAY, Standing, standing
from moescope.analysis.report import Report
from moescope.analysis.selection import ALL, Selection
from moescope.analysis.sources.answers import SLOW_S, cached_report, cached_value
from moescope.analysis.sources.cache import stamp
from moescope.analysis.sources.catalog import require_inside
from moescope.analysis.sources.source import CannotAnswer, InputError, Source
from moescope.dashboard import charts, markup
from moescope.dashboard.panel import Panel, Question, Refusal, worded
from moescope.dashboard.panels.findings import typical
from moescope.dashboard.table import command_line, footer, grid
from moescope.dashboard.text import digest

T = TypeVar("T")
SIDEBAR = {"step": "Step", "rank": "Rank", "layer": "Layer"}
CACHED_ANSWERS = 128
RUNNING_TTL_S = 5  # For answers about a job under way, some of which change with the clock alone.
_PLOTLY = {"displaylogo": False, "modeBarButtonsToRemove": ["select2d", "lasso2d", "autoScale2d"]}


@st.cache_resource(ttl=3600, show_spinner=False)
def _answer_cache() -> tuple[threading.Lock, OrderedDict[object, Any]]:
    """An LRU cache shared by all sessions. st.cache_data would replay the first session's progress messages."""
    return threading.Lock(), OrderedDict()


@st.cache_resource(ttl=600, max_entries=1, show_spinner=False)
def _held(path: Path, stamp: str) -> dict[object, object]:
    """The step graphs of the latest source, which its next view needs again. A large job's take a gigabyte."""
    return {}


@dataclass(frozen=True, slots=True)
class Opened:
    """A source as it was when a view first read it."""

    source: Source
    stamp: str
    standing: Standing


@dataclass(slots=True)
class View:
    roots: Sequence[Path]
    uploads: Path
    sources: dict[str, Path]
    name: str
    progress: Callable[[str], object]
    where: Selection = ALL
    controls: dict[str, str] = field(default_factory=lambda: dict(SIDEBAR))  # By option, the titles of the page's own.
    follow_s: float | None = None  # How often the page takes in new steps. Without it, only a new status redraws it.
    opened: dict[Path, Opened] = field(default_factory=dict)
    _said: set[str] = field(default_factory=set)

    @property
    def source(self) -> Source:
        return self.open(self.name).source

    def open(self, name: str) -> Opened:
        path = self.sources[name]
        if path not in self.opened:
            require_inside(path, [*self.roots, self.uploads])
            seen, source = stamp(path), Source(path, self.progress)
            if name == self.name:
                source.held = _held(path, seen)
            self.opened[path] = Opened(source, seen, standing(source))
        return self.opened[path]

    def cached_call(self, function: Callable[..., T], *arguments: object) -> T:
        """`function(source, *arguments)`, computed once for as long as the source stays the same."""
        return self._cached((function, arguments), [self.source], lambda: function(self.source, *arguments))

    def answer(self, question: Question) -> Report | Refusal:
        asked = question
        if paths := [source.path for source in question.sources]:
            # What comes at once from a graph that is held takes seconds from one that must be built again.
            slow_s = 0 if any(source.held for source in question.sources) else SLOW_S
            asked = replace(question, call=partial(cached_report, paths, question.command, question.call, slow_s))
        with st.spinner("Working…", show_time=True):
            return self._cached(question.command, question.sources, asked.answer)

    def outline(self, diagnosed: DiagnosisViews) -> Outline | Refusal:
        try:
            return self._stored("Diagnosing…", ("outline", diagnosed.where, diagnosed.ep), diagnosed.outline, Outline)
        except (CannotAnswer, InputError) as refusal:
            return refusal

    def shown_ranks(self, where: Selection) -> list[int] | None:
        """The few ranks to draw, if the job has more than a figure can show."""
        find = partial(shown_ranks, self.source, where)
        return self._stored("Finding the critical path…", ("ranks", where), find, list[int] | None)

    def _stored(self, doing: str, what: object, compute: Callable[[], T], kind: Any) -> T:
        """For what is slow: it shows progress, and its value, of this `kind`, outlasts the server."""
        with st.spinner(doing, show_time=True):
            return self._cached(what, [self.source], partial(cached_value, [self.source.path], what, compute, kind))

    def _cached(self, what: object, sources: Sequence[Source], compute: Callable[[], T]) -> T:
        opened = [self.opened[source.path] for source in sources]
        key: tuple[object, ...] = what, *((seen.source.path, seen.stamp, seen.standing.status) for seen in opened)
        if any(seen.standing.status in UNDER_WAY for seen in opened):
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
                if above := markup.statement(" ".join(self._unsaid([panel.state(report)]))) + markup.legend(keys):
                    st.html(above)
                if figure is None:
                    grid(report)
                    command_line(panel.question, panel.title, lambda: report)
                else:
                    _chart(figure, f"chart-{digest(panel.title + panel.question.command)}", report, zoomed, clicked)
            self.note(panel.notes(report))
            if figure is not None:
                footer(panel.question, report, panel.title)
        return report

    def side_by_side(self, *panels: Panel) -> None:
        for panel, column in zip(panels, st.columns(len(panels)), strict=True):
            with column:
                self.show(panel, beside=True)

    def words(self, message: str | Exception) -> str:
        """It names the page's controls in place of options, and an upload by its file in place of its folder."""
        text = worded(message, {option: f"“{title}”" for option, title in self.controls.items()})
        folder = re.escape(str(self.uploads)) + r"(/\.configs)?/[0-9a-f]+"
        return re.sub(folder, "the upload", re.sub(f"{folder}/", "", text))

    def refuse(self, reason: Exception) -> None:
        st.html(markup.refusal(self.words(reason)))

    def note(self, notes: Iterable[str]) -> None:
        if unsaid := self._unsaid(notes):
            st.html(markup.notes(unsaid))

    def skip(self, *sentences: str) -> None:
        """For what the page says in another place."""
        self._said.update(sentences)

    def _unsaid(self, sentences: Iterable[str]) -> list[str]:
        """A page says each thing once."""
        new = [sentence for sentence in sentences if sentence and sentence not in self._said]
        self.skip(*new)
        return [self.words(sentence) for sentence in new]

    def recent(self, count: int | None = None) -> Selection:
        """The selection. If it names no step, it gets the steps that `diagnose` reads, or the last `count` of them."""
        if self.where.step is not None:
            return self.where
        steps = self.cached_call(typical_steps)
        return typical(self.where, steps[-count:] if count else steps)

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
