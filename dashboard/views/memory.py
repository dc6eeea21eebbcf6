"""Peak memory by rank, and the fullest of the selected ranks up close."""

from moescope.dashboard import url
from moescope.dashboard.panels import memory
from moescope.dashboard.view import View


def page(view: View) -> None:
    view.follow_s = 30
    if not (peaks := view.show(memory.peaks(view.source, view.where), clicked=lambda row: url.put(rank=row["rank"]))):
        return
    fullest = max(peaks.rows, key=lambda row: row["peak_gb"])
    where = view.narrowed(step=fullest["step"], rank=fullest["rank"])
    view.show(memory.over_time(view.source, where))
    holders = memory.holders(view.source, view.narrowed(step=where.step, rank=where.rank, layer=None))
    view.side_by_side(*([] if view.source.snapshots else [memory.by_stage(view.source, where)]), holders)
