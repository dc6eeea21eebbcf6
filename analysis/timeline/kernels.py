"""Which kernels take the time."""

from typing import Literal

from moescope.analysis.report import Report
from moescope.analysis.selection import ALL, Selection
from moescope.analysis.sources.source import Source, Subquery
from moescope.analysis.step.times import CAPTURE_HINT

By = Literal["kernel", "class", "stage", "layer", "rank", "stream"]

CPU_NOTE = (
    "This was captured on a CPU: these are PyTorch operators, not GPU kernels, and each one's time leaves out the "
    "operators that it called."
)


def heavy_kernels(
    source: Source, where: Selection = ALL, top: int = 20, by: By | None = None, match: str = ""
) -> Report:
    """Rank kernels by their total time on all selected ranks. With `by`, rank groups of them, with their spread."""
    rows, notes = _timed(source, labelled=bool(where or by))
    found = f"SELECT *, sum(duration_ns) OVER () AS all_ns FROM ({rows})" if by and match else rows.sql
    found = f"FROM ({found}) WHERE contains(lower(name), lower($match))" if match else found
    limit = f"LIMIT {top}" if top else ""
    if by is None:
        sql = f"""
            SELECT name AS kernel_name, sum(duration_ns) / 1e6 AS total_time_ms, count(*) AS instances,
                   avg(duration_ns) / 1e6 AS mean_time_ms
            FROM ({found}) GROUP BY name ORDER BY total_time_ms DESC, name {limit}"""
    else:
        keys = {"kernel": "name AS kernel_name, class", "stream": "rank, stream"}.get(by, by)
        whole = "any_value(all_ns)" if match else "sum(sum(duration_ns)) OVER ()"
        sql = f"""
            SELECT {keys}, sum(duration_ns) / 1e6 AS total_time_ms,
                   100 * sum(duration_ns) / nullif({whole}, 0) AS share_pct, count(*) AS instances,
                   avg(duration_ns) / 1e6 AS mean_time_ms, quantile_cont(duration_ns, 0.5) / 1e6 AS median_time_ms,
                   quantile_cont(duration_ns, 0.99) / 1e6 AS p99_time_ms
            FROM ({found}) GROUP BY {keys.replace(" AS kernel_name", "")} ORDER BY total_time_ms DESC, 1, 2 {limit}"""
    table = source.query(rows.tables, sql, where, match=match)
    if not table.num_rows:
        raise source.lacks(f"kernels whose name holds {match!r}", "try a shorter --match")
    if by in ("stage", "layer") and (unlabelled := table[by].null_count):
        if unlabelled == table.num_rows and top != 1:
            raise source.lacks(f"{by} labels", "wrap the stages in the ranges of `moescope.instrumentation`")
        notes.append(f"The row with no {by} holds what was launched outside any range that states one.")
    name, total_ms = table[0][0].as_py(), table["total_time_ms"][0].as_py()
    what = str(name)[:70] if by in (None, "kernel") else f"{by} {'none' if name is None else name}"
    return source.answer(table, notes, headline=f"The heaviest is {what}: {total_ms:,.3f} ms over all selected ranks.")


def kernel_spread(source: Source, name: str, where: Selection = ALL, bins: int = 40) -> Report:
    """A histogram of one kernel's durations."""
    rows, notes = _timed(source, labelled=True)
    return source.report(
        rows.tables, f"""
        WITH calls AS (SELECT duration_ns FROM ({rows}) WHERE name = $name),
             scale AS (SELECT min(duration_ns) AS low, (max(duration_ns) - low) // $bins + 1 AS width FROM calls)
        SELECT (duration_ns - (duration_ns - low) % width) / 1e6 AS from_ms, from_ms + width / 1e6 AS to_ms,
               count(*) AS instances
        FROM calls, scale GROUP BY ALL ORDER BY 1""",
        where, notes, name=name, bins=bins,
    )  # fmt: skip


def kernel_callers(source: Source, name: str, where: Selection = ALL, top: int = 20) -> Report:
    """The stages, ranges and operators that launch one kernel."""
    rows, notes = _timed(source, labelled=True)
    return source.report(
        rows.tables, f"""
        SELECT stage, phase, CASE WHEN stage IS NULL THEN range_name END AS range_name, operator,
               sum(duration_ns) / 1e6 AS total_time_ms, count(*) AS instances
        FROM ({rows}) WHERE name = $name GROUP BY ALL ORDER BY total_time_ms DESC {f"LIMIT {top}" if top else ""}""",
        where, notes, name=name,
    )  # fmt: skip


def _timed(source: Source, labelled: bool) -> tuple[Subquery, list[str]]:
    """A query with each kernel's `duration_ns`, or each operator's if the capture is of a CPU."""
    if any(trace.rows("kernels") for trace in source.capture.traces):
        if labelled:
            rows = Subquery(["kernels"], "SELECT *, end_ns - start_ns AS duration_ns FROM kernels")
        else:
            rows = Subquery(["kernel_times"], "FROM kernel_times")
        return rows, [f"Measured on {source.device}."]
    if not source.on_gpu and any(trace.kind == "kineto" for trace in source.capture.traces) and source.has("operators"):
        sql = "SELECT *, self_ns AS duration_ns, thread AS stream, NULL AS operator FROM operators"
        return Subquery(["operators"], sql), [CPU_NOTE]
    if source.run and not source.contents.traces:
        raise source.lacks("captured kernels", "use `moescope profile`, or touch trigger-profile in a running run")
    graphs = " (with `--cuda-graph-trace=node` if the job replays CUDA graphs)"
    raise source.lacks("GPU kernels", CAPTURE_HINT.replace("nvtx`", "nvtx`" + graphs))
