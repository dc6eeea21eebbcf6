"""The script that Streamlit runs for each view. Its arguments are the folder for uploads, and then the sources."""

import sys
import time
from html import escape
from pathlib import Path

import streamlit as st

from moescope.analysis.selection import Selection
from moescope.analysis.sources.catalog import catalog
from moescope.analysis.sources.source import CannotAnswer, InputError
from moescope.dashboard import charts, live, markup, url
from moescope.dashboard.text import digest
from moescope.dashboard.uploads import show_problems, upload_button, uploaded_sources
from moescope.dashboard.view import View
from moescope.dashboard.views import (
    compare,
    evidence,
    experts,
    kernels,
    memory,
    overview,
    pipeline,
    plan,
    replay,
    runs,
    sql,
    timeline,
    training,
)

PAGES = {
    "runs": ("All jobs", "list", runs.page),
    "overview": ("Overview", "dashboard", overview.page),
    "evidence": ("Evidence", None, evidence.page),  # A finding leads to it, and the sidebar does not.
    "replay": ("Replay", "replay", replay.page),
    "training": ("Training", "monitoring", training.page),
    "kernels": ("Kernels", "sort", kernels.page),
    "timeline": ("Timeline", "view_timeline", timeline.page),
    "pipeline": ("Pipeline and communication", "swap_horiz", pipeline.page),
    "experts": ("Experts", "grid_on", experts.page),
    "memory": ("Memory", "memory", memory.page),
    "compare": ("Compare and what-if", "compare", compare.page),
    "plan": ("Plan a job", "architecture", plan.page),
    "sql": ("SQL", "terminal", sql.page),
}
WITHOUT_SOURCE = ("runs", "plan")
_TO_THE_TOP = "document.querySelector('[data-testid=stMain]').scrollTo(0, 0)"
_LOGO_BARS = {"attention": 12, "dispatch": 8, "mlp": 15, "combine": 8, "aggregate": 5}  # Heights in px.
_ICON = "".join(
    f'<rect x="{0.5 + 3 * place}" y="{16 - height}" width="2.5" height="{height}" fill="{charts.STAGES[stage]}"/>'
    for place, (stage, height) in enumerate(_LOGO_BARS.items())
)


def main(uploads: Path, roots: list[Path]) -> None:
    page = chosen if (chosen := url.get("page")) in PAGES else "overview"
    title, _, draw = PAGES[page]
    icon = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 16 16">{_ICON}</svg>'
    st.set_page_config(f"{title} · moescope", icon, "wide", initial_sidebar_state=270)
    st.html(Path(__file__).with_name("style.css"))
    sources = _listed(roots) | uploaded_sources(uploads)
    if url.get("source") not in (None, *sources):  # It may have been made a moment ago.
        sources |= catalog(roots)
    name = url.get("source") or next(iter(sources), "")
    if name and not url.get("source"):  # A link must still mean this source when the folder has gained another.
        url.put(source=name)
    with st.sidebar:
        selected = _sidebar(sources, page, uploads)
    subject = name if name in sources and page not in WITHOUT_SOURCE else ""
    with st.container(gap=None):
        st.html(f'<div class="ms-title"><h1>{title}</h1><span>{escape(subject)}</span></div>')
        standing = st.empty()
    # A browser keeps the scroll of a page whose content is replaced. This runs whenever its text changes.
    opened = f'<span data-opened="{digest(page + name)}"></span>'
    st.html(f"{opened}<script>{_TO_THE_TOP}</script>", unsafe_allow_javascript=True)
    status = st.empty()
    show_problems()

    def progress(message: str) -> None:
        status.html(markup.verdict("plain", f"{view.words(message).rstrip('.')}…"))

    view, began = View(roots, uploads, sources, name, progress), time.monotonic()
    try:
        if name not in sources and page not in WITHOUT_SOURCE:
            cause = "This link names a source that the dashboard was not given." if name else "There is no source yet."
            raise InputError(f"{cause} Choose or upload one on the left, or start `moescope dashboard SOURCE`.")
        if subject:
            standing.html(live.standing_line(view))
            view.where = Selection(*selected)
        with st.container(key=f"page-{page}"):  # A new key clears the previous page at once.
            draw(view)
    except (InputError, CannotAnswer, OSError) as reason:
        view.refuse(reason)
    live.follow(view, time.monotonic() - began)
    # Tells the tests and the benchmark which URL has finished drawing.
    status.html(f'<span data-drawn="{escape(url.query())}"></span>')


@st.cache_data(ttl=5, show_spinner=False)
def _listed(roots: list[Path]) -> dict[str, Path]:
    return catalog(roots)


def _sidebar(sources: dict[str, Path], page: str, uploads: Path) -> list[str | None]:
    """Gives the steps, ranks and layers that are selected."""
    bars = "".join(
        f'<i style="height:{px}px;background:{charts.STAGES[stage]}"></i>' for stage, px in _LOGO_BARS.items()
    )
    st.html(f'<div class="ms-brand">{bars} moescope</div>')
    url.select("Source", "source", list(sources), None, _open, width="stretch", placeholder="Choose a source")
    with st.container(key="pages", gap=None):
        for key, (title, icon, _) in PAGES.items():
            if icon:
                st.button(
                    title, key=f"{'here' if key == page else 'to'}-{key}", icon=f":material/{icon}:", type="tertiary",
                    width="stretch", on_click=url.go, kwargs={"page": key},
                )  # fmt: skip
    with st.container(gap="xxsmall"):
        selected = []
        for key, column in zip(url.SELECTION, st.columns(3, gap="xsmall"), strict=True):
            with column:
                changed = url.select_step if key == "step" else None
                selected.append(url.text(key.capitalize(), key, changed, placeholder="all") or None)
        if any(selected):
            everything = dict.fromkeys([*url.SELECTION, "from", "to"])
            st.button(
                "Select everything", type="tertiary", icon=":material/close:", on_click=url.put, kwargs=everything
            )
        else:
            st.html(markup.notes(["Narrow any page: 7, 3-9 or 1,4."]))
    upload_button(uploads)
    return selected


def _open(name: str | None) -> None:
    url.go(source=name, step=None, rank=None, layer=None)


if __name__ == "__main__":
    main(Path(sys.argv[1]), [Path(root) for root in sys.argv[2:]])
