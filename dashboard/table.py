"""The rows under a figure, with their command and a CSV."""

from collections.abc import Callable

import pyarrow as pa
import pyarrow.compute as pc
import streamlit as st

from moescope.analysis.report import Report
from moescope.dashboard.panel import Question
from moescope.dashboard.terms import TERMS
from moescope.dashboard.text import digest, spreadsheet


@st.fragment
def footer(question: Question, report: Report, title: str) -> None:
    """The table under a figure. It is not sent until it is asked for."""
    key = f"footer-{digest(title + question.command)}"
    with st.expander("Table and command", key=key, on_change="rerun") as opened:
        if opened.open:
            grid(report)
            command_line(question, title, lambda: report)


def grid(report: Report) -> None:
    shown = pa.table([_readable(column) for column in report.table.columns], names=report.table.column_names)
    columns = {
        name: st.column_config.NumberColumn(help=TERMS.get(name), format="%.6g" if _has_small(column) else "%,.3f")
        if pa.types.is_floating(column.type)
        else st.column_config.Column(help=TERMS.get(name), width="large" if name.endswith("name") else None)
        for name, column in zip(shown.column_names, shown.columns, strict=True)
    }
    st.dataframe(shown, hide_index=True, column_config=columns, placeholder="–")


def command_line(question: Question, title: str, whole: Callable[[], Report] | None) -> None:
    """The command, and beside it a download of the `whole` answer."""
    with st.container(horizontal=True, vertical_alignment="center"):
        st.code(question.command, language=None, wrap_lines=True)
        if whole:
            st.download_button(
                "CSV",
                lambda: spreadsheet(whole().table),
                file_name=question.file_name(".csv"),
                mime="text/csv",
                key=f"csv-{digest(title + question.command)}",
                icon=":material/download:",
                on_click="ignore",
            )


def _readable(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """The browser's grid shows a decimal as text."""
    return column.cast(pa.float64()) if pa.types.is_decimal(column.type) and column.type.scale else column


def _has_small(column: pa.ChunkedArray) -> bool:
    """Whether three decimals would lose the digits of any value."""
    return bool(pc.any(pc.and_(pc.less(pc.abs(column), 0.1), pc.not_equal(column, 0))).as_py())
