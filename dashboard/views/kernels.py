"""The ranking, one kernel up close, the ranges and the roofline."""

from typing import Literal, get_args

import streamlit as st

from moescope.analysis.explore.extent import DEVICE_NAMES
from moescope.analysis.report import Report
from moescope.analysis.timeline.kernels import By
from moescope.dashboard import markup, url
from moescope.dashboard.markup import Tile
from moescope.dashboard.panels import kernels, roofline
from moescope.dashboard.text import digest, distinct_names, number
from moescope.dashboard.view import View

TOPS = (20, 40, 60)
OFFERED = 500  # Kernels in the list to choose one from.


def page(view: View) -> None:
    match url.tabs({"ranking": "Ranking", "kernel": "One kernel", "ranges": "Ranges", "roofline": "Roofline"}):
        case "ranking":
            _ranking(view)
        case "kernel":
            _kernel(view)
        case "ranges":
            top = url.select(
                "Show the top", "top_ranges", (*TOPS, 0), 20, format_func=lambda top: str(top or "all, in the table")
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
            view.controls["device"] = "Against the peaks of"
            by_operator: Literal["operator"] | None = "operator" if by == "operator" else None
            where = view.where if by_operator else view.recent()
            if view.show(roofline.roofline(view.source, where, by_operator, device)):
                view.show(roofline.limits(view.source, where, by_operator, device))


def _ranking(view: View) -> None:
    with st.container(horizontal=True):
        match = url.text("Search", "match", placeholder="Part of a name", icon=":material/search:")
        by: By = url.select("Group by", "by", get_args(By), "kernel")
        top = url.select("Show the top", "top", TOPS, 20, width=120)
    view.controls |= {"match": "Search", "by": "Group by", "top": "Show the top"}
    clicked = (lambda row: url.put(tab="kernel", kernel=digest(row["kernel_name"]))) if by == "kernel" else None
    view.show(kernels.ranking(view.source, view.where, by, match, top), clicked=clicked)


def _kernel(view: View) -> None:
    """A name can be longer than a URL may, so the URL holds its digest."""
    ranked = view.answer(kernels.ranking(view.source, view.where, top=0).question)
    if not isinstance(ranked, Report):
        raise ranked
    rows = {digest(row["kernel_name"]): row for row in ranked.rows}
    offered = {key: place for place, key in enumerate(rows, 1) if place <= OFFERED or key == url.get("kernel")}
    names = distinct_names([rows[key]["kernel_name"] for key in offered], 110)
    shown = {key: f"{place}. {name}" for (key, place), name in zip(offered.items(), names, strict=True)}
    row = rows[url.select("Kernel", "kernel", list(shown), next(iter(rows)), format_func=shown.get, width="stretch")]
    st.code(row["kernel_name"], language=None, wrap_lines=True)
    times = [("Total", "total", f"{number(row['share_pct'])}% of all"), ("Median", "median", "half are faster")]
    times.append(("p99", "p99", "99 of 100 are faster"))
    tiles = [Tile("Class", row["class"], "", "told from the name"), Tile("Instances", f"{row['instances']:,}")]
    st.html(
        markup.tiles(tiles + [Tile(name, number(row[f"{key}_time_ms"]), "ms", meaning) for name, key, meaning in times])
    )
    view.side_by_side(
        kernels.spread(view.source, view.where, row["kernel_name"]),
        kernels.callers(view.source, view.where, row["kernel_name"]),
    )
