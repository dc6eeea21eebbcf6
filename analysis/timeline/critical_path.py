"""The chain of work, transfers and waits that sets a step's length."""

from typing import Literal

from moescope.analysis.report import Report
from moescope.analysis.selection import ALL, Selection
from moescope.analysis.sources.source import Source
from moescope.analysis.step.build import require_selected, step_graph
from moescope.analysis.step.path import path_table
from moescope.analysis.timeline.record_choice import device_note, require_gpu, uses_timing

By = Literal["name", "kind", "stage", "rank", "event"]
_WHOLE = "SELECT sum(end_ns - start_ns) / 1e6, count(DISTINCT rank) FROM critical_path"


def critical_path(source: Source, where: Selection = ALL, by: By = "name", top: int = 20) -> Report:
    """Rank what lies on the path by its time there: removing it saves that at most, since another chain takes over."""
    if by == "event":
        sql = """
            SELECT (start_ns - min(start_ns) OVER ()) / 1e6 AS start_ms, (end_ns - start_ns) / 1e6 AS max_saving_ms,
                   kind, name, rank, stream, step, layer, stage, phase
            FROM critical_path ORDER BY start_ns"""
    else:
        keys = {"name": "kind, name", "stage": "kind, stage", "rank": "rank, kind"}.get(by, by)
        sql = f"""
            SELECT {keys}, sum(end_ns - start_ns) / 1e6 AS max_saving_ms,
                   100 * max_saving_ms / sum(max_saving_ms) OVER () AS share_pct, count(*) AS instances
            FROM critical_path GROUP BY {keys} ORDER BY max_saving_ms DESC, {keys}"""
    sql += f" LIMIT {top}" if top else ""

    if uses_timing(source, where):
        graph = step_graph(source, where, "timing")
        require_selected(source, where, graph)
        tables = []
        notes = [" ".join(graph.notes), f"This is the path of step {graph.steps[-1]}.", graph.fidelity.note()]
    else:
        require_gpu(source)
        source.require("critical_path", "capture work that takes some time")
        graph, tables, notes = None, ["critical_path"], [device_note(source)]
    with source.open(tables, where) as db:
        if graph:
            db.register("whole_path", path_table(graph))
            db.execute(f"CREATE TEMP VIEW critical_path AS FROM whole_path WHERE {where.condition(['rank', 'layer'])}")
        (length_ms, ranks), table = db.sql(_WHOLE).fetchall()[0], db.sql(sql).to_arrow_table()
    notes.append(
        f"The path is {length_ms or 0:,.3f} ms long, on {ranks} rank(s). A `launch` is host time until the named "
        "caller had launched; a `wait` is time that nothing recorded explains, before the named piece began."
    )
    return source.answer(table, notes)
