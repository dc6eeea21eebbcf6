"""Is it healthy, what costs most, and what to try."""

import streamlit as st

from moescope.analysis.diagnosis.views import DiagnosisViews, Outline
from moescope.analysis.report import Report
from moescope.analysis.timeline.stages import has_stages
from moescope.dashboard import evidence, markup, url
from moescope.dashboard.panel import Panel
from moescope.dashboard.panels import experts, findings, kernels, memory, replay, step, training
from moescope.dashboard.table import footer
from moescope.dashboard.view import View
from moescope.dashboard.views.experts import group_size
from moescope.dashboard.wording import without_flags


def page(view: View) -> None:
    source = view.source
    banner = st.empty()
    # Routing files may not say how their experts were spread over ranks, and imbalance depends on that.
    ep = group_size(view, optional=True) if not source.run and source.has("load") else None
    diagnosed = view.diagnosed(view.where, ep)
    outline = view.outline(diagnosed)
    tone, head, rest = findings.verdict(outline)
    banner.html(markup.verdict(tone, head, without_flags(rest, view.controls)))
    if not isinstance(outline, Outline):
        return
    st.html(markup.tiles(findings.tiles(outline)))
    _cards(view, outline)
    figures = st.container()
    # A note is shown once per page, so this box is filled before the figures above it.
    if isinstance(report := view.answer(question := findings.question(diagnosed)), Report):
        with st.container(border=True, gap="xsmall"):
            st.html(markup.heading("What was checked", "The causes that were looked for, and those that need more."))
            view.skip_notes(f"{head} {rest}")
            view.note(report.notes)
            footer(question.command, report, "What was checked")
    with figures:
        if outline.measured_ms is not None:
            _replayed_figures(view, diagnosed, outline)
        elif panels := _untimed_figures(view):
            view.side_by_side(*panels)
        if outline.headline and (outline.headline["goodput_pct"] or 100) < 99.5:
            view.show(training.wall_clock(source))


def _replayed_figures(view: View, diagnosed: DiagnosisViews, outline: Outline) -> None:
    if replay.gains(outline):
        view.side_by_side(replay.waterfall(diagnosed, outline), replay.parts(diagnosed, outline))
    else:
        view.show(replay.parts(diagnosed, outline))
    if outline.headline and outline.headline["ranks"] > 1:
        view.show(replay.rank_map(diagnosed, outline), clicked=lambda row: url.go(page="timeline", around=row["rank"]))


def _cards(view: View, outline: Outline) -> None:
    replayable = replay.gains(outline)
    for index, (finding, card) in enumerate(findings.cards(outline)):
        with st.container(border=True, gap="xsmall"):
            st.html(markup.finding(*(without_flags(text, view.controls) for text in card)))
            with st.container(horizontal=True):
                st.button(
                    "See the evidence", key=f"evidence-{index}", icon=":material/arrow_forward:",
                    on_click=url.go, kwargs=evidence.link(finding),
                )  # fmt: skip
                if finding.cause in replayable:
                    st.button(
                        "Replay without it", key=f"replay-{index}", icon=":material/replay:",
                        on_click=url.go, kwargs={"page": "replay", "cause": finding.cause},
                    )  # fmt: skip


def _untimed_figures(view: View) -> list[Panel]:
    """For a source with no step to replay: whichever of these it can fill, the most telling first."""
    source, where = view.source, view.where
    panels = []
    if view.cached_call(has_stages):
        panels.append(step.stages(source, where))
    if source.has("metrics"):
        panels.append(training.training({view.name: source}, where, ("loss",)))
    if source.log and source.has("metrics") and source.log.jobs[-1].ended:
        panels.append(training.training({view.name: source}, where, ("step_time_s",)))
    if source.snapshots:
        panels.append(memory.peaks(source, where))
    if source.has("load"):
        panels += [experts.load(source, where), experts.balance(source, where)]
    elif source.contents.traces:
        panels.append(kernels.ranking(source, where, top=10, width=26))
    return panels[:2]
