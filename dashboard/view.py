"""What a page is given: the chosen source and selection, and the means to show a panel."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa
import streamlit as st

from moescope.analysis.explore.extent import typical_steps
from moescope.analysis.report import Report
from moescope.analysis.selection import ALL, Selection
from moescope.analysis.sources.answers import kept
from moescope.analysis.sources.cache import stamp
from moescope.analysis.sources.catalog import require_inside
from moescope.analysis.sources.source import Source
from moescope.dashboard import markup
from moescope.dashboard.panel import Panel, Question, Refusal
from moescope.dashboard.panels.findings import TYPICAL_STEPS, typical
from moescope.dashboard.terms import TERMS
from moescope.dashboard.text import spreadsheet

T = TypeVar("T")
REMEMBERED = 128
_PLOTLY = {"displaylogo": False, "modeBarButtonsToRemove": ["select2d", "lasso2d", "autoScale2d"]}


@st.cache_resource(ttl=3600, show_spinner=False)
def _memory() -> tuple[threading.Lock, OrderedDict[object, Any]]:
    """Answers, for all visitors. Streamlit's own caches would replay the progress messages of the first."""
    return threading.Lock(), OrderedDict()


@dataclass(slots=True)
class View:
    roots: Sequence[Path]
    sources: dict[str, Path]
    name: str
    progress: Callable[[str], object]
    where: Selection = ALL
    stamps: dict[Path, str] = field(default_factory=dict)
    _opened: dict[str, Source] = field(default_factory=dict)
    _said: set[str] = field(default_factory=set)

    @property
    def source(self) -> Source:
        return self.open(self.name)

    def open(self, name: str) -> Source:
        if name not in self._opened:
            path = self.sources[name]
            require_inside(path, self.roots)
            self.stamps[path] = stamp(path)
            self._opened[name] = Source(path, self.progress)
        return self._opened[name]

    def recall(self, function: Callable[..., T], *arguments: object) -> T:
        """`function(source, *arguments)`, computed once for as long as the source stays the same."""
        return self._remember((function, arguments), [self.source], lambda: function(self.source, *arguments))

    def answer(self, question: Question) -> Report | Refusal:
        asked = question
        if not any(source.run and source.run.status == "running" for source in question.sources):
            paths = [source.path for source in question.sources]
            asked = replace(question, call=lambda: kept(paths, question.command, question.call))
        with st.spinner("Working…", show_time=True):
            return self._remember(question.command, question.sources, asked.answer)

    def _remember(self, what: object, sources: Iterable[Source], compute: Callable[[], T]) -> T:
        key = what, *((source.path, self.stamps[source.path]) for source in sources)
        lock, held = _memory()
        with lock:
            if key in held:
                held.move_to_end(key)
                return held[key]
        value = compute()
        # A refusal is quick, and its cause may pass, as a full disk does.
        if not isinstance(value, Exception):
            with lock:
                held[key] = value
                if len(held) > REMEMBERED:
                    held.popitem(last=False)
        return value

    def show(
        self,
        panel: Panel,
        zoomed: Callable[[float, float], object] | None = None,
        clicked: Callable[[dict[str, Any]], object] | None = None,
        beside: bool = False,
    ) -> Report | None:
        """`zoomed` is told of a drag along x, and `clicked` of the row whose bar was clicked."""
        hint = " Drag across it to zoom in." if zoomed else " Click a bar to see it up close." if clicked else ""
        with st.container(border=True, gap="xsmall", height="stretch" if beside else "content"):
            st.html(markup.heading(panel.title, panel.about + hint))
            report = self.answer(panel.question)
            if not isinstance(report, Report):
                st.html(markup.refusal(report))
                return None
            figure = panel.figure(report)
            if isinstance(figure, Exception):
                st.html(markup.refusal(figure))
            elif figure is not None:
                _chart(figure, f"chart-{digest(panel.title + panel.question.command)}", report, zoomed, clicked)
            else:
                table(panel.question, report, panel.title)
            self.note(report.notes)
            if figure is not None:
                footer(panel.question, report, panel.title)
        return report

    def side_by_side(self, *panels: Panel) -> None:
        for panel, column in zip(panels, st.columns(len(panels)), strict=True):
            with column:
                self.show(panel, beside=True)

    def note(self, notes: Iterable[str]) -> None:
        """Each is said once on a page."""
        if new := [note for note in notes if note not in self._said]:
            self._said.update(new)
            st.html(markup.notes(new))

    def recent(self, count: int = TYPICAL_STEPS) -> Selection:
        """The selection, with a run's latest steady steps where it names none."""
        return typical(self.where, self.recall(typical_steps, count))

    def narrowed(self, **changes: Any) -> Selection:
        return replace(self.where, **changes)


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]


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
            clicked(report.rows[selection["points"][0]["y"]])

    listening: dict[str, Any] = {}
    if zoomed or clicked:
        listening = {"on_select": selected, "selection_mode": "box" if zoomed else "points"}
        figure.update_layout(dragmode="select" if zoomed else False, selectdirection="h")
    # Plotly's own zoom would only enlarge what is drawn already, where ours asks again.
    config = _PLOTLY | ({"displayModeBar": False} if listening else {})
    st.plotly_chart(figure, key=key, config=config, height=figure.layout.height, **listening)


@st.fragment
def footer(question: Question, report: Report, title: str) -> None:
    """The table under a figure. It is not sent until it is asked for."""
    key = f"footer-{digest(title + question.command)}"
    with st.expander("Table and command", key=key, on_change="rerun") as opened:
        if opened.open:
            table(question, report, title)


def table(question: Question, report: Report, title: str) -> None:
    columns = {
        name: st.column_config.NumberColumn(help=TERMS.get(name), format="%.5g" if _is_small(column) else "%,.3f")
        if pa.types.is_floating(column.type)
        else st.column_config.Column(help=TERMS.get(name), width="large" if name.endswith("name") else None)
        for name, column in zip(report.table.column_names, report.table.columns, strict=True)
    }
    st.dataframe(report.table, hide_index=True, column_config=columns, placeholder="–")
    with st.container(horizontal=True, vertical_alignment="center"):
        st.code(question.command, language=None, wrap_lines=True)
        st.download_button(
            "CSV",
            lambda: spreadsheet(report.table),
            file_name=f"{question.command.split()[1]}.csv",
            mime="text/csv",
            key=f"csv-{digest(title + question.command)}",
            icon=":material/download:",
            on_click="ignore",
        )


def _is_small(column: pa.ChunkedArray) -> bool:
    return all(abs(value) < 0.1 for value in column.slice(0, 200).to_pylist() if value)
