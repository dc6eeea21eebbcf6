"""A finding's replayed timeline beside the measured one."""

from moescope.analysis.diagnosis.views import Outline, ranks_that_matter
from moescope.analysis.report import Report
from moescope.analysis.selection import Selection
from moescope.analysis.sources.source import CannotAnswer
from moescope.dashboard import url
from moescope.dashboard.panels import findings, replay
from moescope.dashboard.view import View

MOST_RANKS = 16


def page(view: View) -> None:
    diagnosed = view.diagnosed(Selection(step=view.where.step))
    if not isinstance(outline := view.outline(diagnosed), Outline):
        raise outline
    if outline.measured_ms is None:
        raise view.source.lacks(
            "stage times or GPU kernels to replay", "record the job's stages, or capture it on a GPU"
        )
    if not (causes := list(replay.gains(outline))):
        raise CannotAnswer(
            "No finding costs time, so there is nothing to remove. The timeline shows the step as it ran."
        )
    cause = url.select(
        "Remove this, and those above it", "cause", causes, causes[0], format_func=findings.title, width=280
    )
    if not isinstance(costs := view.answer(replay.rank_costs(diagnosed, outline)), Report):
        raise costs
    if view.where.rank is None:
        ranks = ranks_that_matter(costs)
    elif not (ranks := [rank for rank in costs.table["rank"].to_pylist() if view.where.holds("rank", rank)]):
        raise CannotAnswer(f"It has no rank {view.where.rank}.")
    view.show(replay.replayed(diagnosed, outline, causes[: causes.index(cause) + 1], ranks[:MOST_RANKS]))
    view.show(replay.waterfall(diagnosed, outline))
