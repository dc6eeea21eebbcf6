"""Read columns of a SQLite table into Arrow, in bounded memory and with no Python object for a row."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa

from moescope.analysis.sources.database import CORES
from moescope.analysis.sources.readers import btree
from moescope.analysis.sources.readers.text import decode
from moescope.planning.errors import InputError

BATCH_BYTES, CHUNK_BATCHES = 4 << 20, 16  # A batch fits a core's cache, and a chunk keeps all cores busy in DuckDB.
SELECTED_ROWS = 100_000
THREADS = min(4, CORES)


@contextmanager
def connect(file: Path) -> Iterator[sqlite3.Connection]:
    """Open a database so that nothing is written to it or beside it."""
    try:
        with closing(sqlite3.connect(f"{file.absolute().as_uri()}?immutable=1", uri=True)) as db:
            db.text_factory = decode
            yield db
    except (sqlite3.Error, btree.Damaged, UnicodeError) as error:
        raise InputError(
            f"{file}: the database is damaged or cut short ({error}). Copy it again, or make it anew with "
            "`nsys export --type sqlite`."
        ) from None


def columns(db: sqlite3.Connection, table: str) -> set[str]:
    """The table's columns; none if it is absent. A view could run without end, so it counts as absent."""
    stored = db.execute("SELECT 1 FROM sqlite_master WHERE type = 'table' AND name = ?", [table]).fetchall()
    return {row[1] for row in db.execute(f"PRAGMA table_info({table})")} if stored else set()


def chunks(file: Path, table: str, numbers: dict[str, str], texts: dict[str, str]) -> Iterator[pa.Table]:
    """`numbers` and `texts` map the names wanted to the table's columns. One that it lacks is null."""
    with connect(file) as db:
        done = 0
        try:
            for chunk in _decode_pages(db, file, table, numbers, texts):
                done += len(chunk)
                yield chunk
        except btree.Damaged:
            # The decoder takes only what nsys writes. SQLite itself reads any valid table, more slowly.
            if db.execute(f"PRAGMA quick_check({table})").fetchall() != [("ok",)]:
                raise
            yield from _select(db, table, numbers, texts, done)


def _select(
    db: sqlite3.Connection, table: str, numbers: dict[str, str], texts: dict[str, str], skipped: int
) -> Iterator[pa.Table]:
    present = columns(db, table)
    number, text = 'CASE WHEN "{0}" = CAST("{0}" AS NUMERIC) THEN CAST("{0}" AS INTEGER) END', 'CAST("{0}" AS TEXT)'
    wanted = [(name, number) for name in numbers.values()] + [(name, text) for name in texts.values()]
    selected = ", ".join(cast.format(name) if name in present else "NULL" for name, cast in wanted)
    schema = pa.schema(dict.fromkeys(numbers, pa.int64()) | dict.fromkeys(texts, pa.string()))
    cursor = db.execute(f"SELECT {selected} FROM {table} NOT INDEXED LIMIT -1 OFFSET {skipped}")
    while rows := cursor.fetchmany(SELECTED_ROWS):
        yield pa.table([list(column) for column in zip(*rows, strict=True)], schema=schema)


def _decode_pages(
    db: sqlite3.Connection, file: Path, table: str, numbers: dict[str, str], texts: dict[str, str]
) -> Iterator[pa.Table]:
    with ThreadPoolExecutor(THREADS) as pool:
        (root,) = db.execute("SELECT rootpage FROM sqlite_master WHERE type = 'table' AND name = ?", [table]).fetchone()
        defined = db.execute(f"PRAGMA table_info({table})").fetchall()
        places = {name: index for index, name, *_ in defined}
        match [(name, kind.upper()) for _, name, kind, _, _, key in defined if key]:
            case [(name, "INTEGER")]:
                places[name] = btree.ROWID
        wanted = [[places[name] for name in group.values() if name in places] for group in (numbers, texts)]
        pages = btree.Pages(file)

        def read(leaves: np.ndarray) -> pa.Table:
            found = pages.rows(leaves, *wanted)
            nothing = pa.nulls(len(found[btree.ROWID]))
            arrays = [found[places[name]] if name in places else nothing.cast("int64") for name in numbers.values()]
            arrays += [_text(found[places[name]] if name in places else nothing) for name in texts.values()]
            return pa.Table.from_arrays(arrays, names=[*numbers, *texts])

        leaves, step = pages.leaves(root), BATCH_BYTES // pages.size
        batches = [leaves[first : first + step] for first in range(0, len(leaves), step)]
        ahead = pool.map(read, batches[:CHUNK_BATCHES])
        for first in range(CHUNK_BATCHES, len(batches) + CHUNK_BATCHES, CHUNK_BATCHES):
            chunk, ahead = pa.concat_tables(ahead), pool.map(read, batches[first : first + CHUNK_BATCHES])
            yield chunk


def _text(stored: pa.Array) -> pa.Array:
    try:
        return stored.cast(pa.string())
    except pa.ArrowInvalid:
        distinct = stored.dictionary_encode()
        return pa.array([decode(raw) for raw in distinct.dictionary.to_pylist()]).take(distinct.indices)
