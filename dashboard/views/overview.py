"""Is it healthy, what costs most, and what to try."""

import streamlit as st

from moescope.analysis.diagnosis.views import DiagnosisViews, Outline, costly_ranks
from moescope.analysis.report import Report
from moescope.analysis.selection import Selection, spans_text
from moescope.analysis.timeline.stages import has_stages
from moescope.analysis.timeline.steps import summary
from moescope.dashboard import markup, url
from moescope.dashboard.charts import Row
from moescope.dashboard.panel import Panel, ask
from moescope.dashboard.panels import experts, findings, kernels, memory, replay, runs, step, training
from moescope.dashboard.table import footer
from moescope.dashboard.view import View
from moescope.dashboard.views import evidence
from moescope.dashboard.views.experts import group_size


def page(view: View) -> None:
    source, view.follow_s = view.source, 30
    banner, tiles = st.empty(), st.empty()
    # These come at once, where the diagnosis of a large job takes seconds.
    if source.run and isinstance(
        first := view.answer(ask("summary", summary, source, Selection(view.where.step))), Report
    ):
        tiles.html(markup.tiles(findings.tiles(source, first.rows[0])))
    # Routing files may not say how their experts were spread over ranks, and imbalance depends on that.
    ep = group_size(view) if not source.run and source.has("load") else None
    diagnosed = DiagnosisViews(source, view.where, ep)
    outline = view.outline(diagnosed)
    tone, head, rest = findings.verdict(outline if isinstance(outline, Outline) else view.words(outline))
    banner.html(markup.verdict(tone, head, view.words(rest)))
    if not isinstance(outline, Outline):
        return
    tiles.html(markup.tiles(findings.tiles(source, outline.summary, outline)))
    _cards(view, outline, ep)
    # A thing is said once per page, so these are filled in the order in which they have a claim to it.
    figures = st.container()
    if outline.summary and (outline.summary["goodput_pct"] or 100) < 99.5:
        view.show(training.wall_clock(source))
        view.show(training.life(source))
    if isinstance(report := view.answer(question := findings.question(diagnosed)), Report):
        with st.container(border=True, gap="xsmall"):
            st.html(markup.heading("What was checked", "The causes that were looked for, and those that need more."))
            view.skip(report.headline)
            view.note(report.notes)
            footer(question, report, "What was checked")
    with figures:
        if any(finding.cause == "hang" for finding in outline.findings):
            view.show(runs.waiting(source))
        if outline.measured_ms is not None:
            _replayed_figures(view, diagnosed, outline)
        elif panels := _untimed_figures(view):
            view.side_by_side(*panels)


def _replayed_figures(view: View, diagnosed: DiagnosisViews, outline: Outline) -> None:
    source, where = view.source, view.where

    def open_rank(row: Row) -> None:
        beside = costly_ranks(source, Selection(where.step), around=row["rank"])
        url.go(page="timeline", rank=spans_text(beside))

    parts = replay.parts(source, where, outline)
    view.side_by_side(*([replay.waterfall(diagnosed, outline)] if outline.gains else []), parts)
    if outline.summary and outline.summary["ranks"] > 1:
        view.show(replay.rank_map(source, where, outline), clicked=open_rank)


def _cards(view: View, outline: Outline, ep: int | None) -> None:
    for index, (finding, card) in enumerate(findings.cards(outline)):
        with st.container(border=True, gap="xsmall"):
            st.html(markup.finding(*map(view.words, card)))
            with st.container(horizontal=True):
                st.button(
                    "See the evidence", key=f"evidence-{index}", icon=":material/arrow_forward:",
                    on_click=url.go, kwargs=evidence.link(outline, finding, ep),
                )  # fmt: skip
                if finding.cause in outline.gains:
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
