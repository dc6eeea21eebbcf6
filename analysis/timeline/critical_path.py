"""The chain of kernels, launches and waits that sets the capture's length."""

from typing import Literal

from moescope.analysis.report import Report
from moescope.analysis.selection import ALL, Selection
from moescope.analysis.sources.source import Source
from moescope.analysis.timeline.basis import device_note, require_gpu

By = Literal["name", "kind", "stage", "rank", "event"]


def critical_path(source: Source, where: Selection = ALL, by: By = "name", top: int = 20) -> Report:
    """Rank what lies on the path by its time there: removing it saves that at most, since another chain takes over."""
    require_gpu(source)
    source.require("critical_path", "capture work that takes some time")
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
    whole = source.query(
        "critical_path",
        "SELECT sum(end_ns - start_ns) / 1e6 AS ms, count(DISTINCT rank) AS ranks FROM critical_path",
        where,
    ).to_pylist()[0]
    notes = [
        device_note(source),
        f"The path is {whole['ms']:,.3f} ms long, on {whole['ranks']} rank(s). A `launch` is host time until the named "
        "caller had launched; a `wait` lies between the named kernel's being ready and its start.",
    ]
    return source.report("critical_path", f"{sql} {f'LIMIT {top}' if top else ''}", where, notes)
