"""Keep an open page true: say how its job stands and when that was read, and draw it again when that changes."""

import time
from collections.abc import Callable
from datetime import UTC, datetime

import streamlit as st

from moescope.analysis.explore.standing import UNDER_WAY, description, standing
from moescope.analysis.sources.cache import stamp
from moescope.analysis.sources.source import InputError, Source
from moescope.dashboard import markup
from moescope.dashboard.view import Opened, View

UNDER_WAY_S, ENDED_S = 2, 15  # How often a job's status is read. One that has ended may be resumed.
REST = 5  # A page that is slow to draw stays this many times as long as that took, before it takes in new steps.


def read_at() -> str:
    return f"Read at {datetime.now(UTC):%H:%M:%S} UTC."


def standing_line(view: View) -> str:
    source, (status, reason) = view.source, view.open(view.name).standing
    return markup.standing(status, " ".join([description(source), reason, read_at()]))


def follow(view: View, drawing_s: float) -> None:
    """Call it last, once the page has opened its sources."""
    jobs = [seen for seen in view.opened.values() if seen.source.run or seen.source.log]
    drawn_at = time.monotonic()

    def is_outdated(seen: Opened) -> bool:
        try:
            if standing(Source(seen.source.path)).status != seen.standing.status:
                return True
        except (InputError, OSError):  # It was removed or damaged, which the page will say.
            return True
        is_due = view.follow_s is not None and time.monotonic() - drawn_at >= max(view.follow_s, REST * drawing_s)
        return is_due and stamp(seen.source.path) != seen.stamp

    if jobs:
        under_way = any(seen.standing.status in UNDER_WAY for seen in jobs)
        redraw_every(UNDER_WAY_S if under_way else ENDED_S, lambda: any(map(is_outdated, jobs)))


def redraw_every(seconds: float, is_outdated: Callable[[], bool] = lambda: True) -> None:
    drawn_at = time.monotonic()

    @st.fragment(run_every=seconds)
    def check() -> None:
        # This is also called as the page is drawn, and a busy run has changed again by then.
        if time.monotonic() > drawn_at + seconds / 2 and is_outdated():
            st.rerun()

    check()
