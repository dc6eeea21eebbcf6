"""Each PyTorch operator's own time on the host, without the operators that it called."""

from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa

from moescope.analysis.sources.columns import extend, fetch, numbers, rename, write_parquet
from moescope.analysis.sources.database import parquet
from moescope.analysis.sources.derived.classes import kernel_class
from moescope.analysis.sources.derived.intervals import RangeStacks, end_to_end
from moescope.analysis.sources.grouping import GroupBy

_OPERATORS = """
    SELECT rank, thread, step, microbatch, layer, stage, phase, range_name, name, start_ns, end_ns,
           shapes, dtypes, scalars, kernels, gpu_ns, file, process
    FROM {ranges} WHERE kind = 'operator'"""


def write(db: duckdb.DuckDBPyConnection, shards: list[Path], file: Path) -> None:
    queries = [_OPERATORS.format(ranges=parquet([shard])) for shard in shards]
    write_parquet(file, (_with_self_time(fetch(db, query)) for query in queries))


def _with_self_time(operators: pa.Table) -> pa.Table:
    starts, ends = numbers(operators, "start_ns"), numbers(operators, "end_ns")
    threads = GroupBy(*(numbers(operators, column) for column in ("file", "process", "thread")))
    shift = end_to_end(threads, starts, ends)[threads.ids]
    parents = RangeStacks(starts + shift, ends + shift, np.ones(len(operators), bool)).parents()
    self_ns = ends - starts
    np.subtract.at(self_ns, parents[parents >= 0], (ends - starts)[parents >= 0])
    added = {"self_ns": np.maximum(self_ns, 0), "class": rename(operators, "name", kernel_class)}
    return extend(operators.drop_columns(["file", "process"]), added)
