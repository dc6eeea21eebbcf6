"""Controls whose value lives in the URL. The URL is the only state, so a link and the Back button both restore a view.

A URL is untrusted text: a value that a control does not offer gives way to its default.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar
from urllib.parse import urlencode

import streamlit as st

T = TypeVar("T")
TYPED_QUERY = "typed query"  # The session's key for the last query that was submitted.
SELECTION = ("step", "rank", "layer")  # The sidebar shows these. A page's control for one of them writes it too.
PLAN = ("model", "plan_device", "gpus", "precision", "length", "plan_batch")


def get(key: str) -> str | None:
    return st.query_params.get(key) or None


def get_number(key: str) -> float | None:
    try:
        value = float(get(key) or "")
    except ValueError:
        return None
    return value if math.isfinite(value) and abs(value) < 1e12 else None


def query() -> str:
    return urlencode({key: st.query_params.get_all(key) for key in st.query_params}, doseq=True)


def put(**changes: object) -> None:
    """Update the URL, as one entry in the browser's history. None removes a key."""
    merged: dict[str, Any] = {key: st.query_params.get_all(key) for key in st.query_params} | changes
    st.query_params.from_dict({key: value for key, value in merged.items() if value not in (None, "", [])})


def go(**place: object) -> None:
    """Go to another page or source, and drop the old page's own URL keys."""
    kept = ("source", "page", "query", *PLAN, *SELECTION)  # A typed query and a plan are work that must not be lost.
    changes: dict[str, object] = {key: None for key in st.query_params if key not in kept}
    # A click that leaves the text area can arrive with the old URL, before the browser has heard of the new query.
    typed = st.session_state.pop(TYPED_QUERY, None)
    if typed and typed == st.session_state.get("w-query"):
        changes["query"] = typed
    put(**changes | place)


def select_step(step: object) -> None:
    """A timeline's window counts from the start of its steps, so it means nothing in others."""
    put(**{"step": step, "from": None, "to": None})


def _bound(key: str, value: object, changed: Callable[[Any], object] | None = None) -> dict[str, Any]:
    """The arguments that make a widget show this value, and write another to the URL."""
    widget = f"w-{key}"
    # Streamlit forgets the widgets of other pages, and one that it remembers may have text half typed in it.
    if widget not in st.session_state or st.session_state[widget] != value:
        st.session_state[widget] = value
    write = changed or (lambda new: put(**{key: new}))
    return {"key": widget, "on_change": lambda: write(st.session_state[widget])}


def _among(key: str, options: Sequence[T], default: T) -> T:
    return next((option for option in options if str(option) == get(key)), default)


def select(
    title: str, key: str, options: Sequence[T], default: T, changed: Callable[[T], object] | None = None, **style: Any
) -> T:
    value = _among(key, options, default)
    st.selectbox(title, options, width=style.pop("width", 170), **_bound(key, value, changed), **style)
    return value


def mirror(title: str, key: str, options: Sequence[T], value: T, changed: Callable[[T], object], **style: Any) -> None:
    """A list that shows a value which is kept elsewhere, such as the step in the sidebar."""
    st.selectbox(title, options, width=style.pop("width", 130), **_bound(key, value, changed), **style)


def several(title: str, key: str, options: Sequence[str], default: Sequence[str] = (), **style: Any) -> list[str]:
    values = [value for value in dict.fromkeys(st.query_params.get_all(key)) if value in options] or list(default)
    st.multiselect(title, options, **_bound(key, values), **style)
    return values


def tabs(titles: Mapping[str, str], default: str | None = None) -> str:
    """Only the one that is chosen is computed, unlike with Streamlit's own."""
    value = _among("tab", list(titles), default or next(iter(titles)))
    st.segmented_control(
        "View",
        list(titles),
        format_func=titles.__getitem__,
        required=True,
        label_visibility="collapsed",
        **_bound("tab", value),
    )
    return value


def text(title: str, key: str, changed: Callable[[str], object] | None = None, **style: Any) -> str:
    st.text_input(title, **_bound(key, get(key) or "", changed), **style)
    return (get(key) or "").strip()


def lines(title: str, key: str, value: str, changed: Callable[[str], object], **style: Any) -> None:
    st.text_area(title, **_bound(key, value, changed), **style)


def toggle(title: str, key: str, default: bool = False, **style: Any) -> bool:
    value = _among(key, [0, 1], int(default)) == 1
    st.toggle(title, **_bound(key, value, lambda on: put(**{key: None if on == default else int(on)})), **style)
    return value


def slider(
    title: str, key: str, first: int, last: int, value: int, changed: Callable[[int], object], **style: Any
) -> None:
    st.slider(title, first, last, **_bound(key, value, changed), **style)
