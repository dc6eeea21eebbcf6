"""Each PyTorch operator's own time on the host, without the operators that it called."""

from pathlib import Path

import duckdb
import numpy as np
import pyarrow.parquet as pq

from moescope.analysis.sources.columns import fetch, numbers, rename
from moescope.analysis.sources.derived.classes import kernel_class
from moescope.analysis.sources.derived.intervals import Stacks


def derive(db: duckdb.DuckDBPyConnection, ranges: list[str], folder: Path) -> None:
    """Write a Parquet part for each of these queries over one process's ranges into a new folder."""
    folder.mkdir()
    for index, query in enumerate(ranges):
        operators = fetch(
            db,
            f"""
            SELECT rank, thread, step, microbatch, layer, stage, phase, range_name, name, start_ns, end_ns,
                   shapes, dtypes, scalars, kernels, gpu_ns
            FROM ({query}) WHERE kind = 'operator'""",
        )
        threads, starts, ends = (numbers(operators, column) for column in ("thread", "start_ns", "end_ns"))
        parents, own_ns = Stacks(threads, starts, ends).parents(), ends - starts
        np.subtract.at(own_ns, parents[parents >= 0], (ends - starts)[parents >= 0])
        operators = operators.append_column("self_ns", [np.maximum(own_ns, 0)])
        operators = operators.append_column("class", rename(operators, "name", kernel_class))
        pq.write_table(operators, folder / f"{index}.parquet")
