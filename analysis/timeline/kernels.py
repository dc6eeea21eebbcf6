"""Which kernels take the time."""

from typing import Any, Literal

import pyarrow as pa

from moescope.analysis.report import Note, Report, counted
from moescope.analysis.selection import ALL, Selection
from moescope.analysis.sources.source import Source, Subquery
from moescope.analysis.step.times import CAPTURE_HINT
from moescope.planning.errors import CannotAnswer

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
    found = f"FROM ({rows}) WHERE contains(lower(name), lower($match))" if match else rows.sql
    whole = f"(SELECT sum(duration_ns) FROM ({rows}))" if match else "sum(sum(duration_ns)) OVER ()"
    keys = {None: ["name"], "kernel": ["name", "class"], "stream": ["rank", "stream"]}.get(by, [str(by)])
    spread = ", median(duration_ns) / 1e6 AS median_time_ms, quantile_cont(duration_ns, 0.99) / 1e6 AS p99_time_ms"
    table = source.query(
        rows.tables, f"""
        SELECT {", ".join("name AS kernel_name" if key == "name" else key for key in keys)},
               sum(duration_ns) / 1e6 AS total_time_ms, 100 * sum(duration_ns) / nullif({whole}, 0) AS share_pct,
               count(*) AS instances, avg(duration_ns) / 1e6 AS mean_time_ms {spread if by else ""}
        FROM ({found}) GROUP BY {", ".join(keys)}
        ORDER BY total_time_ms DESC, 1, 2 {f"LIMIT {top}" if top else ""}""",
        where, match=match,
    )  # fmt: skip
    if not table.num_rows:
        raise CannotAnswer(
            Note(f"{source.path} has no kernel whose name holds {match!r}.", "match", "Try a shorter {}.")
        )
    if by in ("stage", "layer") and (unlabelled := table[by].null_count):
        if unlabelled == table.num_rows and top != 1:
            raise source.lacks(f"{by} labels", "wrap the stages in the ranges of `moescope.instrumentation`")
        notes.insert(0, f"The row with no {by} holds what was launched outside any range that states one.")
    first = table.slice(0, 1).to_pylist()[0]
    if "name" in keys:
        what = _shortened(first["kernel_name"])
    else:
        what = ", ".join(f"no {key}" if first[key] is None else f"{key} {first[key]}" for key in keys)
    headline = (
        f"The heaviest is {what}: {first['total_time_ms']:,.3f} ms, or {first['share_pct'] or 0:.0f}% of the total."
    )
    return source.answer(table if by else table.drop_columns("share_pct"), notes, headline=headline)


def kernel_spread(source: Source, name: str, where: Selection = ALL, bins: int = 40) -> Report:
    """A histogram of one kernel's durations."""
    rows, notes = _timed(source, labelled=True)
    table = source.query(
        rows.tables, f"""
        WITH calls AS (SELECT duration_ns FROM ({rows}) WHERE name = $name),
             scale AS (SELECT min(duration_ns) AS low, (max(duration_ns) - low) // $bins + 1 AS width,
                              median(duration_ns) / 1e3 AS median_us, max(duration_ns) / 1e3 AS longest_us FROM calls)
        SELECT (duration_ns - (duration_ns - low) % width) / 1e6 AS from_ms, from_ms + width / 1e6 AS to_ms,
               count(*) AS instances, median_us, longest_us
        FROM calls, scale GROUP BY ALL ORDER BY 1""",
        where, name=name, bins=bins,
    )  # fmt: skip
    first = _first_row(source, table, name)
    headline = (
        f"In {counted(sum(table['instances'].to_pylist()), 'call')} the median is {first['median_us']:,.1f} µs, and "
        f"the longest {first['longest_us']:,.1f} µs."
    )
    return source.answer(table.drop_columns(["median_us", "longest_us"]), notes, headline=headline)


def kernel_callers(source: Source, name: str, where: Selection = ALL, top: int = 20) -> Report:
    """The stages, ranges and operators that launch one kernel."""
    rows, notes = _timed(source, labelled=True)
    table = source.query(
        rows.tables, f"""
        SELECT *, total_time_ms / nullif(sum(total_time_ms) OVER (), 0) AS share
        FROM (SELECT stage, phase, CASE WHEN stage IS NULL THEN range_name END AS range_name, operator,
                     sum(duration_ns) / 1e6 AS total_time_ms, count(*) AS instances
              FROM ({rows}) WHERE name = $name GROUP BY ALL)
        ORDER BY total_time_ms DESC {f"LIMIT {top}" if top else ""}""",
        where, name=name,
    )  # fmt: skip
    first = _first_row(source, table, name)
    stage = first["stage"] and first["stage"] + (f" ({first['phase']})" if first["phase"] else "")
    caller = " in ".join(filter(None, [first["operator"], stage, first["range_name"]])) or "code outside any range"
    headline = f"Its largest caller is {caller}, with {first['share'] or 0:.0%} of its time."
    return source.answer(table.drop_columns("share"), notes, headline=headline)


def _first_row(source: Source, table: pa.Table, name: str) -> dict[str, Any]:
    if not table.num_rows:
        raise CannotAnswer(f"{source.path} has no kernel named {_shortened(name)} here. `kernels` lists the names.")
    return table.slice(0, 1).to_pylist()[0]


def _shortened(name: str) -> str:
    return name if len(name) <= 70 else f"{name[:69]}…"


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
