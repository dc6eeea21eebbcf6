"""The rows under a figure, with their command and a CSV."""

from datetime import timedelta

import pyarrow as pa
import pyarrow.compute as pc
import streamlit as st

from moescope.analysis.report import Report
from moescope.dashboard.terms import TERMS
from moescope.dashboard.text import counted, digest, spreadsheet


@st.fragment
def footer(command: str, report: Report, title: str) -> None:
    """The table under a figure. It is not sent until it is asked for."""
    key = f"footer-{digest(title + command)}"
    with st.expander("Table and command", key=key, on_change="rerun") as opened:
        if opened.open:
            table(command, report, title)


def table(command: str, report: Report, title: str) -> None:
    shown = pa.table([_readable(column) for column in report.table.columns], names=report.table.column_names)
    columns = {
        name: st.column_config.NumberColumn(help=TERMS.get(name), format="%.6g" if _has_small(column) else "%,.3f")
        if pa.types.is_floating(column.type)
        else st.column_config.Column(help=TERMS.get(name), width="large" if name.endswith("name") else None)
        for name, column in zip(shown.column_names, shown.columns, strict=True)
    }
    st.dataframe(shown, hide_index=True, column_config=columns, placeholder="–")
    with st.container(horizontal=True, vertical_alignment="center"):
        st.code(command, language=None, wrap_lines=True)
        st.download_button(
            "CSV",
            lambda: spreadsheet(report.table),
            file_name=f"{command.split()[1]}.csv",
            mime="text/csv",
            key=f"csv-{digest(title + command)}",
            icon=":material/download:",
            on_click="ignore",
        )


def _readable(column: pa.ChunkedArray) -> pa.ChunkedArray | pa.Array:
    """The browser's grid shows an interval as its raw bytes, and a decimal as text."""
    if pa.types.is_interval(column.type):
        return pa.array([interval and _interval_text(interval) for interval in column.to_pylist()], pa.string())
    if pa.types.is_decimal(column.type) and column.type.scale:
        return column.cast(pa.float64())
    return column


def _interval_text(interval: pa.MonthDayNano) -> str:
    length = timedelta(days=interval.days, microseconds=interval.nanoseconds / 1e3)
    text = f"-{-length}" if length < timedelta() else str(length)
    return f"{counted(interval.months, 'month')}, {text}" if interval.months else text


def _has_small(column: pa.ChunkedArray) -> bool:
    """Whether three decimals would lose the digits of any value."""
    return bool(pc.any(pc.and_(pc.less(pc.abs(column), 0.1), pc.not_equal(column, 0))).as_py())
