"""Peak memory by rank, and one rank up close."""

from moescope.dashboard import url
from moescope.dashboard.panels import memory
from moescope.dashboard.view import View


def page(view: View) -> None:
    if not (peaks := view.show(memory.peaks(view.source, view.where))):
        return
    rows = peaks.rows
    fullest = max(rows, key=lambda row: row["peak_gb"])
    rank = url.select("Up close: rank", "close", sorted({row["rank"] for row in rows}), fullest["rank"], width=130)
    step = max((row for row in rows if row["rank"] == rank), key=lambda row: row["peak_gb"])["step"]
    where = view.narrowed(step=step, rank=rank)
    view.show(memory.over_time(view.source, where))
    holders = memory.holders(view.source, view.narrowed(step=step, rank=rank, layer=None))
    view.side_by_side(*([] if view.source.snapshots else [memory.by_stage(view.source, where)]), holders)
