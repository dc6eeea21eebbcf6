"""The cache's files of a trace's table. A part holds some rows of one process, so that a process is read by itself."""

from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from moescope.analysis.sources.readers.events import COLUMNS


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


def read_part(file: Path, table: str, names: Iterable[str]) -> pa.Table:
    """These columns, of which one that the file lacks is null."""
    names = list(names)
    with pa.OSFile(bytes(file)) as stream:
        rows = pq.ParquetFile(stream, pre_buffer=False).read(names, use_threads=False)
    present, types = rows.column_names, COLUMNS[table]
    return pa.table({name: rows[name] if name in present else pa.nulls(len(rows), types[name]) for name in names})
