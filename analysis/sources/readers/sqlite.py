"""Read a SQLite database without writing to it or beside it: small tables by row, and large ones into Arrow."""

import math
import sqlite3
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import pyarrow as pa

from moescope.analysis.sources.database import CORES
from moescope.analysis.sources.readers.text import decode
from moescope.planning.errors import InputError

CHUNK_ROWS = 250_000
THREADS = min(4, CORES)


@contextmanager
def connect(file: Path) -> Iterator[sqlite3.Connection]:
    try:
        with closing(sqlite3.connect(_uri(file), uri=True)) as db:
            db.text_factory = decode
            # SQLite would fill up a last page that is cut short with zeros.
            if file.stat().st_size % db.execute("PRAGMA page_size").fetchone()[0]:
                raise _damaged(file, "it ends inside a page")
            yield db
    except (sqlite3.Error, UnicodeError) as error:
        raise _damaged(file, error) from None


def columns(db: sqlite3.Connection, table: str) -> set[str]:
    """The table's columns; none if it is absent. A view could run without end, so it counts as absent."""
    stored = db.execute("SELECT 1 FROM sqlite_master WHERE type = 'table' AND name = ?", [table]).fetchall()
    return {row[1] for row in db.execute(f"PRAGMA table_info({table})")} if stored else set()


def select(file: Path, numbers: dict[str, str], texts: dict[str, str], rows: str) -> pa.Table:
    """SQL expressions by name, as integers and as bytes. `rows` is the FROM clause, of at most CHUNK_ROWS rows.

    The driver infers a column's type from the values in its first batch. So all rows are one batch, SQLite casts each
    value, and Arrow casts the columns that held only nulls.
    """
    import adbc_driver_manager as adbc  # Not its DB-API, which imports pandas.
    import adbc_driver_sqlite

    selected = [f"CAST({sql} AS INTEGER) AS {name}" for name, sql in numbers.items()]
    selected += [f"CAST({sql} AS TEXT) AS {name}" for name, sql in texts.items()]
    try:
        with (
            adbc_driver_sqlite.connect(_uri(file)) as database,
            adbc.AdbcConnection(database) as connection,
            adbc.AdbcStatement(connection) as statement,
        ):
            statement.set_options(**{adbc_driver_sqlite.StatementOptions.BATCH_ROWS.value: str(CHUNK_ROWS)})
            statement.set_sql_query(f"SELECT {', '.join(selected)} FROM {rows}")
            with pa.RecordBatchReader.from_stream(statement.execute_query()[0]) as reader:
                found = reader.read_all()
    except (adbc.Error, OSError, UnicodeError) as error:
        raise _damaged(file, error) from None
    as_bytes = {name: found[name].cast(pa.string()).cast(pa.binary()) for name in texts}
    return pa.table({name: found[name] for name in numbers} | as_bytes)


def for_each_chunk(
    file: Path, table: str, numbers: dict[str, str], texts: dict[str, str], consume: Callable[[int, pa.Table], None]
) -> None:
    """Hand over a table's rows in numbered chunks, on several threads at once."""

    def read(index: int, span: tuple[int, int]) -> int:
        chunk = select(file, numbers, texts, f"{table} WHERE rowid BETWEEN {span[0]} AND {span[1]}")
        consume(index, chunk)
        return len(chunk)

    with connect(file) as db, ThreadPoolExecutor(THREADS) as pool:
        spans = list(_rowid_spans(db, table))
        count = sum(pool.map(read, range(len(spans)), spans))
        # A damaged row id ends its chunk early. Counting reads every page, so it is done only where ids are missing.
        is_dense = spans and count == spans[-1][1] - spans[0][0] + 1
        if not is_dense and count != db.execute(f"SELECT count(*) FROM {table}").fetchone()[0]:
            raise _damaged(file, f"the rows of {table} are out of order")


def _rowid_spans(db: sqlite3.Connection, table: str) -> Iterator[tuple[int, int]]:
    """The first and last row id of each chunk. Gaps, which deleted rows leave, are skipped."""
    (first,), (final,) = (db.execute(f"SELECT {end}(rowid) FROM {table}").fetchone() for end in ("min", "max"))
    if first is None or final is None:
        return
    ids = max(final - first + 1, 1)
    rounds = math.ceil(ids / (THREADS * CHUNK_ROWS))  # Every thread gets as many chunks.
    size = min(max(math.ceil(ids / (THREADS * rounds)), CHUNK_ROWS // 10), CHUNK_ROWS)
    while first is not None:
        last = min(first + size - 1, final)
        yield first, last
        (following,) = db.execute(f"SELECT min(rowid) FROM {table} WHERE rowid > ?", [last]).fetchone()
        first = following if following is not None and last < following <= final else None


def _uri(file: Path) -> str:
    return f"{file.absolute().as_uri()}?immutable=1"


def _damaged(file: Path, cause: object) -> InputError:
    return InputError(
        f"{file}: the database is damaged or cut short ({cause}). Copy it again, or make it anew with "
        "`nsys export --type sqlite`."
    )
