"""One finding, and the figures that show it."""

import streamlit as st

from moescope.analysis.diagnosis.finding import Finding
from moescope.analysis.diagnosis.views import DiagnosisViews, Outline
from moescope.analysis.sources.source import CannotAnswer
from moescope.dashboard import markup, url
from moescope.dashboard.panels import evidence, findings
from moescope.dashboard.view import View


def link(outline: Outline, finding: Finding, ep: int | None) -> dict[str, object]:
    """The URL names a finding by its cause, and by its place among those of that cause."""
    place = _of_cause(outline, finding.cause).index(finding)
    return {"page": "evidence", "cause": finding.cause, "nth": place or None, "ep": ep}


def page(view: View) -> None:
    st.button("All findings", icon=":material/arrow_back:", on_click=url.go, kwargs={"page": "overview"})
    ep = max(int(url.get_number("ep") or 0), 0) or None
    if not isinstance(outline := view.outline(DiagnosisViews(view.source, view.where, ep)), Outline):
        raise outline
    alike = dict(enumerate(_of_cause(outline, url.get("cause"))))
    if (finding := alike.get(int(url.get_number("nth") or 0))) is None:
        raise CannotAnswer("The selected steps have no such finding. The overview has those that they have.")
    with st.container(border=True):
        st.html(markup.finding(*map(view.words, findings.card(finding, outline))))
    view.show(evidence.shown(view.source, finding))
    with st.spinner("Working…", show_time=True):
        panels = list(evidence.beside(view.source, finding))
    for panel in panels:
        view.show(panel)


def _of_cause(outline: Outline, cause: str | None) -> list[Finding]:
    return [finding for finding in outline.findings if finding.cause == cause]
