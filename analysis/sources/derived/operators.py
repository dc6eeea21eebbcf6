"""Each PyTorch operator's own time on the host, without the operators that it called."""

from pathlib import Path

import duckdb
import numpy as np
import pyarrow.parquet as pq

from moescope.analysis.sources.columns import fetch, numbers, rename
from moescope.analysis.sources.database import parquet
from moescope.analysis.sources.derived.classes import kernel_class
from moescope.analysis.sources.derived.intervals import RangeStacks, end_to_end
from moescope.analysis.sources.grouping import GroupBy


def derive(db: duckdb.DuckDBPyConnection, ranges: list[Path], folder: Path) -> None:
    """Write a Parquet part for each shard of ranges into a new folder."""
    folder.mkdir()
    for index, shard in enumerate(ranges):
        operators = fetch(
            db,
            f"""
            SELECT rank, thread, step, microbatch, layer, stage, phase, range_name, name, start_ns, end_ns,
                   shapes, dtypes, scalars, kernels, gpu_ns, (hash(file, process, thread) >> 1)::BIGINT AS stack
            FROM {parquet([shard])} WHERE kind = 'operator'""",
        )
        starts, ends = numbers(operators, "start_ns"), numbers(operators, "end_ns")
        threads = GroupBy(numbers(operators, "stack"))
        shift = end_to_end(threads, starts, ends)[threads.ids]
        parents = RangeStacks(starts + shift, ends + shift, np.ones(len(operators), bool)).parents()
        self_ns = ends - starts
        np.subtract.at(self_ns, parents[parents >= 0], (ends - starts)[parents >= 0])
        operators = operators.drop_columns("stack").append_column("self_ns", [np.maximum(self_ns, 0)])
        operators = operators.append_column("class", rename(operators, "name", kernel_class))
        pq.write_table(operators, folder / f"{index:06}.parquet")
