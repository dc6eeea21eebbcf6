"""How much GPU time lies under each NVTX range or annotation."""

import pyarrow as pa

from moescope.analysis.report import Report, counted
from moescope.analysis.selection import ALL, Selection
from moescope.analysis.sources.source import Source

UNATTRIBUTED = "(unattributed)"
HINT = "trace NVTX with `nsys profile --trace=cuda,nvtx`, or use torch.profiler.record_function"
_UNATTRIBUTED = """
    UNION ALL SELECT NULL, 0, NULL, count(*), sum(end_ns - start_ns) FROM kernels WHERE launch IS NULL
    HAVING count(*) > 0"""


def range_times(source: Source, where: Selection = ALL, top: int = 20, operators: bool = False) -> Report:
    """Rank ranges by the time of the kernels launched inside them. `operators` ranks PyTorch's operators instead."""
    gpu, table = source.on_gpu, "operators" if operators else "ranges"
    if gpu and not (where or operators):
        if not source.query("range_totals", "SELECT 1 FROM range_totals WHERE name IS NOT NULL LIMIT 1").num_rows:
            raise source.lacks(table, HINT)
        totals, tables = "FROM range_totals", ["range_totals"]
    else:
        source.require(table, HINT)
        sums = "sum(kernels) AS kernels, sum(gpu_ns) AS gpu_ns" if gpu else "NULL AS kernels, NULL::BIGINT AS gpu_ns"
        totals = f"SELECT name, count(*) AS instances, sum(end_ns - start_ns) AS cpu_ns, {sums} FROM {table} GROUP BY 1"
        tables = [table]
        if gpu:
            totals += _UNATTRIBUTED
            tables.append("kernels")
    if gpu:
        notes = [f"Measured on {source.device}. Ranges nest, and a kernel counts in each one open at its launch."]
    else:
        notes = ["This capture has no GPU kernels, so ranges are ranked by their time on the host."]
    found = source.query(
        tables, f"""
        SELECT coalesce(name, '{UNATTRIBUTED}') AS range_name, instances::BIGINT AS instances,
               cpu_ns / 1e6 AS cpu_time_ms, kernels::BIGINT AS kernels, gpu_ns / 1e6 AS gpu_time_ms
        FROM ({totals}) ORDER BY gpu_time_ms DESC, cpu_time_ms DESC, range_name {f"LIMIT {top}" if top else ""}""",
        where,
    )  # fmt: skip
    return source.answer(found, notes, headline=_headline(found, gpu))


def _headline(found: pa.Table, gpu: bool) -> str:
    ranges = [row for row in found.slice(0, 2).to_pylist() if row["range_name"] != UNATTRIBUTED]
    if not ranges:
        return "Kernels with no launch record take more time than those of any range."
    name, calls = ranges[0]["range_name"][:70], counted(ranges[0]["instances"], "instance")
    if gpu and not ranges[0]["gpu_time_ms"]:
        return "No kernel was launched inside any range."
    ms = ranges[0]["gpu_time_ms" if gpu else "cpu_time_ms"]
    return f"The heaviest range is {name}: {ms:,.3f} ms {'of kernels' if gpu else 'on the host'} in {calls}."
