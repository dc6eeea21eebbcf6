"""Filter the detected router collapses, dropping the dips that are normal early in training."""

from collections import defaultdict
from typing import Any

from moescope.analysis.report import counted
from moescope.analysis.routing.counts import spans_within, within
from moescope.analysis.routing.health import COLLAPSED, collapsed_rows, health
from moescope.analysis.selection import Selection
from moescope.analysis.sources.source import Source

# `collapse` draws its line at a spread of 0.5. Healthy routers dip under that when young, and come back. So until this
# step a layer counts only if it has all but stopped choosing.
YOUNG_STEPS, YOUNG_SPREAD = 200, 0.1
# While a new model learns how common each token is, all tokens look alike to it, and several routers fall at once to a
# spread near 0. In the tiny presets that is over by step 25, and none stays at 0 for more than three steps on end.
NEWBORN_STEPS, PINNED_STEPS, PINNED_SPREAD = 30, 6, 0.02


def collapsed_layers(source: Source, where: Selection, notes: list[str]) -> list[dict[str, Any]]:
    """Rows of `collapse`, the worst first."""
    rows = collapsed_rows(source, where)
    if rows and (broken := not_finite_since(source, where)):
        notes.append(f"From step {broken} values are not finite, so the routing that follows is not judged.")
        if not spans_within(where, 1, broken - 1):
            return []
        where = within(where, 1, broken - 1)
        rows = collapsed_rows(source, where)
    if rows and source.has("metrics"):
        [last] = source.row("metrics", f"SELECT coalesce(max(step), 0) FROM metrics WHERE {where.condition(['step'])}")
        low = len(rows)
        if last < YOUNG_STEPS:
            dipping = _dipping(source, last) if last < NEWBORN_STEPS else set()
            rows = [row for row in rows if row["spread_now"] < YOUNG_SPREAD and row["layer"] not in dipping]
        if low > len(rows):
            notes.append(
                f"Routing is uneven in {counted(low - len(rows), 'layer')}, as it is for a while in young routers. At "
                f"step {last} it is too early to call that a collapse. `health` shows whether it evens out."
            )
    return sorted(rows, key=lambda row: row["spread_now"])


def not_finite_since(source: Source, where: Selection) -> int | None:
    """Where the run broke for good. Top-k of scores that are all NaN takes the same experts for every token."""
    steps = f"step <= {where.last('step') or 'step'}"
    queries = {
        "metrics": f"""SELECT min(step) FROM metrics WHERE {steps} AND NOT isfinite(loss)
                       AND step > (SELECT coalesce(max(step), 0) FROM metrics WHERE {steps} AND isfinite(loss))""",
        "faults": f"""SELECT min(step) FROM faults WHERE {steps} AND kind = 'non_finite'
                      HAVING max(step) >= (SELECT max(step) FROM metrics WHERE {steps})""",
    }
    held = [table for table in queries if source.definition(table) and source.definition("metrics")]
    firsts = [step for table in held for step in source.query([table, "metrics"], queries[table])[0].to_pylist()]
    return min(filter(None, firsts), default=None)


def _dipping(source: Source, last: int) -> set[int]:
    """If several routers of a newborn run fell in its first steps, the layers that are not stuck at 0."""
    spreads: dict[int, list[float]] = defaultdict(list)
    for point in health(source, Selection(step=f"0-{last}"), buckets=0).rows:
        if point["spread"] is not None:
            spreads[point["layer"]].append(point["spread"])
    fell = {layer for layer, series in spreads.items() if min(series[:PINNED_STEPS], default=1) < COLLAPSED}
    if len(fell) < 2:
        return set()
    return {layer for layer, series in spreads.items() if max(series[-PINNED_STEPS:], default=0) > PINNED_SPREAD}
