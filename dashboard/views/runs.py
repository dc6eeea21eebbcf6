"""Every run that the dashboard can reach, with its status now."""

from dataclasses import replace

import streamlit as st

from moescope.analysis.live.status import status_of
from moescope.analysis.report import Report
from moescope.analysis.sources.catalog import is_job, require_inside
from moescope.analysis.sources.source import CannotAnswer, InputError
from moescope.dashboard import live, markup, url
from moescope.dashboard.charts import Row
from moescope.dashboard.panels import findings, runs
from moescope.dashboard.table import footer
from moescope.dashboard.text import number
from moescope.dashboard.view import View

LISTED = 50  # The table has all.
REFRESH_S = 15


def page(view: View) -> None:
    if view.name in view.sources and _is_hung(view):
        view.show(replace(panel := runs.waiting(view.source), title=f"{panel.title} in {view.name}"))
    names = {str(path): name for name, path in view.sources.items() if is_job(path) and _may_open(view, name)}
    if not names:
        raise CannotAnswer("None of the sources is a run. To get one, train with moescope or attach its recorder.")
    jobs = [view.sources[name] for name in names.values()]
    # Statuses come at once, where diagnoses take seconds. Meanwhile a job keeps the finding that it last had.
    if not isinstance(quick := runs.question(jobs, view.progress, with_findings=False).answer(), Report):
        raise quick
    known = st.session_state.setdefault("top findings", {})
    with st.container(border=True, gap="xsmall"):
        st.html(markup.heading("Jobs", f"Those that need attention come first. {live.read_at()}"))
        st.html(markup.statement(quick.headline))
        lines = {}
        for index, row in enumerate(quick.rows[:LISTED]):
            name = names[row["run"]]
            with st.container(horizontal=True, vertical_alignment="center", key=f"run-{index}"):
                lines[name] = st.empty()
                lines[name].html(_line(name, row, known.get((name, row["status"]), "Diagnosing…")))
                place = {"source": name, "page": "overview"} | dict.fromkeys(url.SELECTION)
                st.button("Open", key=f"open-{index}", on_click=url.go, kwargs=place)
        question = runs.question(jobs, view.progress)
        if not isinstance(report := question.answer(), Report):
            raise report
        for row in report.rows:
            if (name := names[row["run"]]) in lines:
                known[name, row["status"]] = view.words(_top_finding(row))
                lines[name].html(_line(name, row, known[name, row["status"]]))
        footer(question, report, "Jobs")
    live.redraw_every(REFRESH_S)


def _line(name: str, row: Row, finding: str) -> str:
    return markup.run_row(name, row["status"], _progress(row), finding)


def _is_hung(view: View) -> bool:
    try:
        status = status_of(view.source)
    except InputError:  # The list says why.
        return False
    return bool(status.culprits) if status else bool(view.source.contents.flight_dumps)


def _may_open(view: View, name: str) -> bool:
    try:
        require_inside(view.sources[name], view.roots)
    except InputError:
        return False
    return True


def _progress(row: Row) -> str:
    if row["last_progress"] is None:
        return ""
    step = "" if row["step"] is None else f"step {number(row['step'])}, "
    return f"{step}last moved {row['last_progress']} UTC"


def _top_finding(row: Row) -> str:
    if row["top_finding"] is None:
        return f"No finding. {row['detail']}" if row["status"] != "unreadable" else row["detail"]
    title = findings.title(row["top_finding"], row["rank"])
    return f"{title}: {number(row['cost_ms'])} ms per step." if row["cost_ms"] else f"{title}. {row['detail']}"
