"""From a finding to the page that shows its evidence. Its steps, rank and layer narrow that page, and no other."""

from dataclasses import replace

import streamlit as st

from moescope.analysis.diagnosis.finding import Finding
from moescope.analysis.selection import Selection
from moescope.dashboard import markup, url

# The page and tab that draw the answer of each question that a finding may give as its evidence.
_VIEWS = {
    "routing-cost": ("experts", "cost"),
    "batches": ("experts", "batches"),
    "experts": ("experts", "load"),
    "collapse": ("experts", "health"),
    "stragglers": ("pipeline", "stragglers"),
    "breakdown": ("pipeline", "communication"),
    "stages": ("pipeline", "stages"),
    "schedule": ("pipeline", "schedule"),
    "kernels": ("kernels", "ranking"),
    "ranges": ("kernels", "ranges"),
    "memory": ("memory", None),
    "metrics": ("training", None),
    "sql": ("sql", None),
}
_BY_CAUSE = {
    "loss_spike": ("training", None),
    "pipeline_bubble": ("pipeline", "schedule"),
    "exposed_comm": ("pipeline", "communication"),
    "hang": ("runs", None),
    "crash": ("runs", None),
}
_CURVES = {"slow_steps": "step_time_s", "memory_pressure": "memory_gb"}  # Beside those that are always drawn.
_KEYS = {column: f"evidence_{column}" for column in url.SELECTION}


def link(finding: Finding) -> dict[str, object]:
    """The URL's keys for the view that shows what the finding's command prints."""
    ask = finding.ask
    page, tab = _BY_CAUSE.get(finding.cause) or _VIEWS.get(ask.question, ("timeline", None))
    place: dict[str, object] = {"page": page, "tab": tab, "top": ask.options.get("top"), "ep": ask.options.get("ep")}
    if page == "training":
        place["metrics"] = _CURVES.get(finding.cause)
    if page == "sql":
        place["evidence_query"] = ask.options.get("query")
    return place | {key: getattr(ask.where, column) for column, key in _KEYS.items()}


def narrow(where: Selection) -> Selection:
    """The sidebar's selection, or on a page that a finding led to, the finding's. That page says so."""
    chosen = {column: value for column, key in _KEYS.items() if (value := url.get(key))}
    if chosen:
        with st.container(horizontal=True, vertical_alignment="center"):
            words = ", ".join(f"{column} {value}" for column, value in chosen.items())
            st.html(markup.statement(f"This page shows a finding's evidence: {words}."))
            st.button("Show everything", on_click=url.put, kwargs=dict.fromkeys(_KEYS.values()))
    return replace(where, **chosen)
