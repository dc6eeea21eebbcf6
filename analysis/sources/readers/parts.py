"""The cache's files of a trace's table. A part holds some rows of one process, so that a process is read by itself."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from moescope.analysis.sources.readers.events import COLUMNS


@dataclass(slots=True)
class Part:
    """What a part holds. That is all that numbering the ranks needs, so it reads no table."""

    name: str
    table: str
    process: int
    rows: int
    start_ns: int
    end_ns: int
    threads: list[int] = field(default_factory=list)
    devices: dict[int, int] = field(default_factory=dict)  # How many rows each has.
    graph_devices: list[int] = field(default_factory=list)  # Those that replay CUDA graphs with untraced kernels.
    groups: list[tuple[str, str | None, int | None]] = field(default_factory=list)  # Description, communicator, size.
    positions: list[tuple[int, str]] = field(default_factory=list)  # Start and name of ranges that place it in the job.


def write_part(file: Path, rows: pa.Table) -> None:
    """Nulls take as long to write and read as values, so a column has them only if it must, and never only them."""
    filled = {name: rows[name] for name in rows.column_names if rows[name].null_count < len(rows)}
    schema = pa.schema(pa.field(name, column.type, column.null_count > 0) for name, column in filled.items())
    texts = [field.name for field in schema if pa.types.is_dictionary(field.type)]
    integers = [field.name for field in schema if pa.types.is_integer(field.type)]
    with pa.OSFile(bytes(file), "wb") as stream:
        pq.write_table(
            pa.table(filled, schema),
            stream,
            use_dictionary=texts,
            column_encoding=dict.fromkeys(integers, "DELTA_BINARY_PACKED"),
            compression=dict.fromkeys(texts, "lz4"),
            write_statistics=False,
        )


def read_parts(files: list[Path], table: str, names: Iterable[str]) -> pa.Table:
    """These columns of all the files. One that a file lacks is null."""
    schema = pa.schema({name: COLUMNS[table][name] for name in names})
    parts = [] if files else [schema.empty_table()]
    for file in files:
        with pa.OSFile(bytes(file)) as stream:
            parts.append(pq.ParquetFile(stream, pre_buffer=False).read(schema.names, use_threads=False))
    rows = pa.concat_tables(parts, promote_options="default").combine_chunks()
    present = rows.column_names
    columns = [rows[field.name] if field.name in present else pa.nulls(len(rows), field.type) for field in schema]
    return pa.table(columns, names=schema.names)
