"""A read-only console. `run_sql` keeps a query to the source's own tables."""

from itertools import groupby

import streamlit as st

from moescope.analysis.explore.examples import examples
from moescope.analysis.explore.sql import run_sql, schema
from moescope.analysis.report import Report
from moescope.dashboard import markup, url
from moescope.dashboard.panel import Panel, Question, ask, command
from moescope.dashboard.table import footer
from moescope.dashboard.view import View

ROWS = 5000
TIMEOUT_S = 30


def page(view: View) -> None:
    source, offered = view.source, view.cached_call(examples)
    console, tables = st.columns([5, 2])
    with console:
        query = url.get("evidence_query") or url.get("query") or next(iter(offered.values()), "SHOW TABLES")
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
        view.show(Panel("Result", about, asked))
    with tables, st.container(border=True, gap="xsmall"):
        st.html(markup.heading("Tables", "Times that end in _ns are nanoseconds."))
        if isinstance(columns := view.answer(listing := ask("sql", schema, source)), Report):
            for table, rows in groupby(columns.rows, lambda row: row["table"]):
                st.html(markup.columns(table, [(row["column"], row["type"]) for row in rows]))
            footer(listing.command, columns, "Tables")


def _submit(query: str) -> None:
    st.session_state[url.TYPED_QUERY] = query
    url.put(query=query, evidence_query=None)
