"""A read-only console. `run_sql` keeps a query to the source's own tables."""

from itertools import groupby

import streamlit as st

from moescope.analysis.explore.examples import examples
from moescope.analysis.explore.sql import count_rows, run_sql, schema
from moescope.analysis.report import Report
from moescope.analysis.sources.source import InputError, Source
from moescope.dashboard import markup, url
from moescope.dashboard.panel import Question, ask, command
from moescope.dashboard.table import command_line, footer, grid
from moescope.dashboard.view import View

ROWS = 5000
DOWNLOAD_ROWS = 1_000_000  # A download passes through memory.
TIMEOUT_S = 30


def page(view: View) -> None:
    source, offered = view.source, view.cached_call(examples)
    console, tables = st.columns([5, 2])
    with console:
        query = url.get("query") or next(iter(offered.values()), "SHOW TABLES")
        url.lines("Query, in DuckDB's SQL", "query", query, _submit, height=170)
        with st.container(horizontal=True, gap="xsmall"):
            st.button("Run", type="primary", icon=":material/play_arrow:")  # Leaving the text area submits it.
            with st.popover("Examples"):
                for title, example in offered.items():
                    st.button(title, type="tertiary", on_click=_submit, args=(example,))
        asked = Question(command("sql", source, query), (source,), lambda: run_sql(source, query, ROWS, TIMEOUT_S))
        about = (
            "A query can read this source's tables and nothing else. The step, rank and layer on the left do not apply."
        )
        with st.container(border=True, gap="xsmall"):
            st.html(markup.heading("Result", about))
            _result(view, asked, query)
    with tables, st.container(border=True, gap="xsmall"):
        st.html(markup.heading("Tables", "Times that end in _ns are nanoseconds."))
        if isinstance(columns := view.answer(listing := ask("sql", schema, source)), Report):
            for table, rows in groupby(columns.rows, lambda row: row["table"]):
                st.html(markup.columns(table, [(row["column"], row["type"]) for row in rows]))
            footer(listing, columns, "Tables")


def _result(view: View, asked: Question, query: str) -> None:
    """The grid has the first rows. A download has all of them, or is not offered."""
    if not isinstance(report := view.answer(asked), Report):
        view.refuse(report)
        return
    grid(report)
    view.note(report.notes)
    path = view.source.path
    if report.table.num_rows < ROWS:
        command_line(asked, "Result", lambda: report)
    elif _fits_a_download(view, query):
        command_line(asked, "Result", lambda: run_sql(Source(path), query))  # This runs after the page has ended.
        view.note(["The CSV has all rows."])
    else:
        command_line(asked, "Result", None)
        view.note(["The whole answer is too much for a download. Add `--format csv --out FILE` to the command."])


def _fits_a_download(view: View, query: str) -> bool:
    try:
        return view.cached_call(count_rows, query, DOWNLOAD_ROWS + 1, TIMEOUT_S) <= DOWNLOAD_ROWS
    except InputError:  # Its first rows came in time, but not all.
        return False


def _submit(query: str) -> None:
    st.session_state[url.TYPED_QUERY] = query
    url.put(query=query)
