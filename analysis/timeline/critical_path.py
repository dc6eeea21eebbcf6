"""The chain of work, transfers and waits that sets a step's length."""

from typing import Literal

from moescope.analysis.report import Report, counted
from moescope.analysis.selection import ALL, Selection
from moescope.analysis.sources.source import Source
from moescope.analysis.step.pieces import query
from moescope.analysis.step.step import Step

By = Literal["name", "kind", "stage", "rank", "event"]
_EVENTS = """
    SELECT (start_ns - min(start_ns) OVER ()) / 1e6 AS start_ms, (end_ns - start_ns) / 1e6 AS max_saving_ms,
           kind, name, rank, stream, step, layer, stage, phase
    FROM path WHERE {last_step} ORDER BY start_ns"""
_GROUPED = """
    SELECT {keys}, sum(end_ns - start_ns) / 1e6 / {steps} AS max_saving_ms,
           100 * max_saving_ms / sum(max_saving_ms) OVER () AS share_pct, count(*) AS instances
    FROM path GROUP BY {keys} ORDER BY max_saving_ms DESC, {keys}"""


def critical_path(source: Source, where: Selection = ALL, by: By = "name", top: int = 20) -> Report:
    """Rank what lies on the path by its time there: removing it saves that at most, since another chain takes over."""
    step = Step.of(source, where).require(where)
    path = query(f"FROM path WHERE {where.condition(['rank', 'layer'])}", path=step.critical_path)
    steps = len(step.times.step)
    if by == "event":
        sql = _EVENTS.format(last_step=f"step = {step.steps[-1]}" if step.record == "timing" else "true")
    else:
        keys = {"name": "kind, name", "stage": "kind, stage", "rank": "rank, kind"}.get(by, by)
        sql = _GROUPED.format(keys=keys, steps=steps)
    parts = query(_GROUPED.format(keys="kind, name", steps=steps), path=path).to_pylist()
    headline = "Nothing of the selection lies on the critical path."
    if parts:
        ranks, name = len(path["rank"].drop_null().unique()), (parts[0]["name"] or "nothing")[:70]
        what = {"launch": f"the host's time before {name}", "wait": "time that nothing recorded explains"}
        headline = (
            f"The path takes {sum(row['max_saving_ms'] for row in parts):,.1f} ms {step.period}, on "
            f"{counted(ranks, 'rank')}. Its largest part is {what.get(parts[0]['kind'], name)}: "
            f"{parts[0]['max_saving_ms']:,.1f} ms."
        )
    note = "A `launch` is host time until the named caller had launched; a `wait` is untraced time before the piece."
    table = query(sql + (f" LIMIT {top}" if top else ""), path=path)
    return source.answer(table, [*step.replay_notes, note], headline=headline)
