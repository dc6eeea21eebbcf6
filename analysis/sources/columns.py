"""Helpers for moving columns between DuckDB, Arrow and numpy. Text stays dictionary-encoded, and −1 stands for null."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from moescope.analysis.sources.grouping import order_by

if TYPE_CHECKING:
    import duckdb

BATCH_ROWS = 200_000
_COUNTERS = ("id", "after_id", "match", "correlation", "event_correlation", "sequence")


def batches(db: duckdb.DuckDBPyConnection, sql: str) -> Iterator[pa.Table]:
    """A query's rows, a batch at a time; one empty batch if there are none."""
    reader = db.sql(sql).to_arrow_reader(BATCH_ROWS)
    empty = True
    for batch in reader:
        empty = False
        yield encoded(pa.Table.from_batches([batch]))
    if empty:
        yield encoded(reader.schema.empty_table())


def fetch(db: duckdb.DuckDBPyConnection, sql: str) -> pa.Table:
    return concat(list(batches(db, sql)))


def concat(tables: list[pa.Table]) -> pa.Table:
    if len(tables) == 1 and all(column.num_chunks == 1 for column in tables[0].columns):
        return tables[0]
    return pa.concat_tables(tables).unify_dictionaries().combine_chunks()


def extend(table: pa.Table, columns: dict[str, Any]) -> pa.Table:
    """The table with these columns added, or in place of those that have their names."""
    return pa.table(dict(zip(table.column_names, table.columns, strict=True)) | columns)


def numbers(table: pa.Table, column: str, missing: int = -1) -> np.ndarray:
    values = table[column]
    if values.null_count == len(values):
        return np.full(len(values), missing)
    if values.type != pa.int64():
        values = values.cast(pa.int64())
    return (values.fill_null(missing) if values.null_count else values).to_numpy()


def distinct(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values in order of first appearance, and each value's index among them."""
    if len(values) and values.min() == values.max():
        return values[:1], np.zeros(len(values), np.int64)
    encoded = pa.array(values).dictionary_encode()
    return encoded.dictionary.to_numpy(), encoded.indices.to_numpy().astype(np.int64)


def split_by(rows: np.ndarray, keys: np.ndarray) -> list[np.ndarray]:
    """The rows grouped by their key, each group in its given order."""
    rows = rows[order_by(keys[rows])]
    return np.split(rows, np.flatnonzero(np.diff(keys[rows])) + 1) if len(rows) else []


def map_names(table: pa.Table, column: str, function: Callable[[str], int]) -> np.ndarray:
    """A number for each row of a text column. The function runs once for each distinct text."""
    texts = table[column].combine_chunks()
    values = np.fromiter(map(function, texts.dictionary.to_pylist()), np.int64)
    return take(values, codes(texts))


def codes(texts: pa.DictionaryArray | pa.ChunkedArray) -> np.ndarray:
    """Each row's index in the dictionary, or −1."""
    indices = (texts.combine_chunks() if isinstance(texts, pa.ChunkedArray) else texts).indices
    return (indices.fill_null(-1) if indices.null_count else indices).to_numpy()


def without_unused_names(table: pa.Table) -> pa.Table:
    """Filtering leaves all of a column's dictionary, and each of its texts would be interpreted."""
    texts = table["name"].combine_chunks()
    used = np.bincount(codes(texts), minlength=len(texts.dictionary)) > 0
    indices = (np.cumsum(used, dtype=np.int32) - 1)[codes(texts)]
    kept = pa.DictionaryArray.from_arrays(indices, texts.dictionary.filter(used))
    return extend(table, {"name": kept})


def decoded(indices: np.ndarray, names: Sequence[str]) -> pa.DictionaryArray:
    """`names[indices]` as a text column, null where an index is −1."""
    return pa.DictionaryArray.from_arrays(nullable(indices.astype(np.int32)), pa.array(names, pa.string()))


def named(table: pa.Table, column: str, test: Callable[[str], object]) -> np.ndarray:
    """Where a text column passes a test, which runs once for each distinct text. Null does not pass."""
    texts = table[column].combine_chunks()
    passes = np.fromiter(map(test, texts.dictionary.to_pylist()), bool)
    return np.append(passes, False)[codes(texts)]


def among(table: pa.Table, column: str, *texts: str) -> np.ndarray:
    return named(table, column, texts.__contains__)


def rename(table: pa.Table, column: str, function: Callable[[Any], str | None]) -> pa.Array:
    """A text for each row of a text column. The function runs once for each distinct text."""
    texts = table[column].combine_chunks()
    renamed = pa.array([function(text) for text in texts.dictionary.to_pylist()], pa.string())
    return pc.dictionary_encode(renamed).take(texts.indices)


def take(values: np.ndarray, index: np.ndarray, otherwise: int = -1) -> np.ndarray:
    """`values[index]`, where an index of −1 gives `otherwise`."""
    return np.concatenate((values, [otherwise]))[index]


def pick(values: pa.Array | pa.ChunkedArray, index: np.ndarray) -> pa.Array | pa.ChunkedArray:
    return values.take(nullable(index))


def nullable(values: np.ndarray, missing: np.ndarray | None = None) -> pa.Array:
    return pa.array(values, mask=values < 0 if missing is None else missing)


def write_parquet(file: Path, tables: Iterable[pa.Table]) -> None:
    """Write one or more tables. Times hardly repeat, and trying a dictionary on them takes longer than all else."""
    rest = iter(tables)
    first = next(rest)
    repeating = [name for name in first.column_names if not name.endswith("_ns") and name not in _COUNTERS]
    searched = ["rank", "step", "layer", "start_ns", "marks"]
    with pq.ParquetWriter(
        file, first.schema, compression="lz4", use_dictionary=repeating, write_statistics=searched, store_schema=False
    ) as writer:
        for table in itertools.chain([first], rest):
            writer.write_table(table, row_group_size=BATCH_ROWS)


def encoded(table: pa.Table) -> pa.Table:
    """The table with its text dictionary-encoded."""
    columns = [pc.dictionary_encode(c) if pa.types.is_string(c.type) else c for c in table.columns]
    return pa.table(columns, names=table.column_names)
