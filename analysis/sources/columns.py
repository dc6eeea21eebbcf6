"""Between DuckDB and numpy. Text stays dictionary-encoded, and −1 stands for a missing count or position."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

if TYPE_CHECKING:
    import duckdb

BATCH_ROWS = 200_000


def batches(db: duckdb.DuckDBPyConnection, sql: str) -> Iterator[pa.Table]:
    """A query's rows, a batch at a time; one empty batch if there are none."""
    reader = db.sql(sql).to_arrow_reader(BATCH_ROWS)
    empty = True
    for batch in reader:
        empty = False
        yield _encoded(pa.Table.from_batches([batch]))
    if empty:
        yield _encoded(reader.schema.empty_table())


def fetch(db: duckdb.DuckDBPyConnection, sql: str) -> pa.Table:
    return concat(list(batches(db, sql)))


def times_by_rank(db: duckdb.DuckDBPyConnection, condition: str, ranks: np.ndarray) -> dict[int, np.ndarray]:
    """For each of these ranks, the starts and the ends of its rows of `activity` that meet the condition."""
    pieces = {rank: [np.empty((2, 0), np.int64)] for rank in ranks.tolist()}
    chosen = f"list_contains({list(pieces)}::INTEGER[], rank) AND {condition}"
    for batch in batches(db, f"SELECT rank, start_ns, end_ns FROM activity WHERE {chosen}"):
        owners, times = numbers(batch, "rank"), np.array([numbers(batch, "start_ns"), numbers(batch, "end_ns")])
        for rank in np.unique(owners).tolist():
            pieces[rank].append(times[:, owners == rank])
    return {rank: np.concatenate(pieces.pop(rank), axis=1) for rank in list(pieces)}


def concat(tables: list[pa.Table]) -> pa.Table:
    return pa.concat_tables(tables).unify_dictionaries().combine_chunks()


def numbers(table: pa.Table, column: str, missing: int = -1) -> np.ndarray:
    return table[column].cast(pa.int64()).fill_null(missing).to_numpy()


def each(table: pa.Table, column: str, function: Callable[[str], int], missing: int = -1) -> np.ndarray:
    """A number for each row of a text column. The function runs once for each distinct text."""
    texts = table[column].combine_chunks()
    values = np.array([function(text) for text in texts.dictionary.to_pylist()], dtype=np.int64)
    return take(values, texts.indices.fill_null(-1).to_numpy(), missing)


def among(table: pa.Table, column: str, *texts: str) -> np.ndarray:
    return each(table, column, lambda text: text in texts, missing=0).astype(bool)


def rename(table: pa.Table, column: str, function: Callable[[str], str | None]) -> pa.Array:
    """A text for each row of a text column. The function runs once for each distinct text."""
    texts = table[column].combine_chunks()
    renamed = pa.array([function(text) for text in texts.dictionary.to_pylist()], pa.string())
    return pc.dictionary_encode(renamed).take(texts.indices)


def take(values: np.ndarray, index: np.ndarray, otherwise: int = -1) -> np.ndarray:
    """`values[index]`, where an index of −1 gives `otherwise`."""
    return np.append(values, otherwise)[index]


def pick(values: pa.Array | pa.ChunkedArray, index: np.ndarray) -> pa.Array | pa.ChunkedArray:
    return values.take(nullable(index))


def nullable(values: np.ndarray, missing: np.ndarray | None = None) -> pa.Array:
    return pa.array(values, mask=values < 0 if missing is None else missing)


def parquet_writer(file: Path, like: pa.Table) -> pq.ParquetWriter:
    """Times hardly repeat, and trying a dictionary on them takes longer than all else in writing."""
    repeating = [name for name in like.column_names if not name.endswith("_ns") and name != "correlation"]
    searched = ["step", "layer", "start_ns", "marks"]
    return pq.ParquetWriter(file, like.schema, compression="lz4", use_dictionary=repeating, write_statistics=searched)


def _encoded(table: pa.Table) -> pa.Table:
    columns = [pc.dictionary_encode(c) if pa.types.is_string(c.type) else c for c in table.columns]
    return pa.Table.from_arrays(columns, names=table.column_names)
