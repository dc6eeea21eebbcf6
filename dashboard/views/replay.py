"""A finding's replayed timeline beside the measured one."""

from moescope.analysis.diagnosis.views import DiagnosisViews, Outline
from moescope.analysis.selection import Selection
from moescope.analysis.sources.source import CannotAnswer
from moescope.dashboard import url
from moescope.dashboard.panels import findings, replay
from moescope.dashboard.view import View


def page(view: View) -> None:
    diagnosed = DiagnosisViews(view.source, Selection(step=view.where.step))
    if not isinstance(outline := view.outline(diagnosed), Outline):
        raise outline
    if outline.measured_ms is None:
        raise view.source.lacks(
            "stage times or GPU kernels to replay", "record the job's stages, or capture it on a GPU"
        )
    if not (causes := list(outline.gains)):
        raise CannotAnswer(
            "No finding costs time, so there is nothing to remove. The timeline shows the step as it ran."
        )
    cause = url.select(
        "Remove this, and those above it", "cause", causes, causes[0], format_func=findings.title, width=280
    )
    view.show(replay.replayed(view.source, view.where, outline, causes[: causes.index(cause) + 1]))
    view.show(replay.waterfall(diagnosed, outline))
