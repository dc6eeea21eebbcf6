"""The ranking, one kernel up close, the ranges and the roofline."""

from typing import Literal, get_args

import streamlit as st

from moescope.analysis.explore.extent import DEVICE_NAMES
from moescope.analysis.report import Report
from moescope.analysis.timeline.kernels import By
from moescope.dashboard import markup, url
from moescope.dashboard.markup import Tile
from moescope.dashboard.panels import kernels
from moescope.dashboard.text import number, shorten
from moescope.dashboard.view import View, digest

TOPS = (20, 40, 60)


def page(view: View) -> None:
    match url.tabs({"ranking": "Ranking", "kernel": "One kernel", "ranges": "Ranges", "roofline": "Roofline"}):
        case "ranking":
            _ranking(view)
        case "kernel":
            _kernel(view)
        case "ranges":
            top = url.select(
                "Show the top", "top", (*TOPS, 0), 20, format_func=lambda top: str(top or "all, in the table")
            )
            view.show(kernels.ranges(view.source, view.where, top))
        case "roofline":
            with st.container(horizontal=True):
                by = url.select("A dot is", "dot", ["stage", "operator"], "stage") if view.source.run else None
                device = url.select(
                    "Against the peaks of",
                    "device",
                    DEVICE_NAMES,
                    None,
                    placeholder="its own device",
                    index=None,
                    width=220,
                )
            by_operator: Literal["operator"] | None = "operator" if by == "operator" else None
            view.show(kernels.roofline(view.source, view.where if by_operator else view.recent(), by_operator, device))


def _ranking(view: View) -> None:
    with st.container(horizontal=True):
        match = url.text("Search", "match", placeholder="Part of a name", icon=":material/search:")
        by: By = url.select("Group by", "by", get_args(By), "kernel")
        top = url.select("Show the top", "top", TOPS, 20, width=120)
    clicked = (lambda row: url.put(tab="kernel", kernel=digest(row["kernel_name"]))) if by == "kernel" else None
    view.show(kernels.ranking(view.source, view.where, by, match, top), clicked=clicked)


def _kernel(view: View) -> None:
    """A name can be longer than a URL may, so the URL holds its digest."""
    ranked = view.answer(kernels.ranking(view.source, view.where, match=url.get("match") or "", top=500).question)
    if not isinstance(ranked, Report):
        raise ranked
    rows = {digest(row["kernel_name"]): row for row in ranked.rows}
    shown = {key: f"{place}. {shorten(row['kernel_name'], 110)}" for place, (key, row) in enumerate(rows.items(), 1)}
    row = rows[url.select("Kernel", "kernel", list(rows), next(iter(rows)), format_func=shown.get, width="stretch")]
    st.code(row["kernel_name"], language=None, wrap_lines=True)
    times = [("Total", "total", f"{number(row['share_pct'])}% of all"), ("Median", "median", "half are faster")]
    times.append(("p99", "p99", "99 of 100 are faster"))
    tiles = [Tile("Class", row["class"], "", "told from the name"), Tile("Instances", f"{row['instances']:,}")]
    st.html(markup.tiles(tiles + [Tile(name, number(row[f"{key}_time_ms"]), "ms", said) for name, key, said in times]))
    view.side_by_side(
        kernels.spread(view.source, view.where, row["kernel_name"]),
        kernels.callers(view.source, view.where, row["kernel_name"]),
    )
