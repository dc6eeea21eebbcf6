"""The cache's files of a trace's table. A part holds some rows of one process, so that a process is read by itself."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa

from moescope.analysis.sources.columns import extend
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
    """As Arrow, since Parquet takes twice as long to write and to read."""
    options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
    with pa.OSFile(bytes(file), "wb") as stream, pa.ipc.new_stream(stream, rows.schema, options=options) as writer:
        writer.write_table(rows)


def read_parts(files: list[Path], table: str, names: Iterable[str]) -> pa.Table:
    """These columns of all the files. One that a file lacks is null."""
    schema = pa.schema({name: COLUMNS[table][name] for name in names})
    parts = [_read_part(file, schema.names) for file in files] or [schema.empty_table()]
    rows = pa.concat_tables(parts, promote_options="default")
    absent = {field.name: pa.nulls(len(rows), field.type) for field in schema if field.name not in rows.column_names}
    return extend(rows, absent).select(schema.names).combine_chunks()


def _read_part(file: Path, names: list[str]) -> pa.Table:
    stored = pa.py_buffer(file.read_bytes())
    wanted = [index for index, name in enumerate(pa.ipc.read_schema(stored).names) if name in names]
    return pa.ipc.open_stream(
        stored, options=pa.ipc.IpcReadOptions(included_fields=wanted, use_threads=False)
    ).read_all()
