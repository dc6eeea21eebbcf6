"""DuckDB, set up the same way for conversions and for questions."""

import functools
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import duckdb

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
MEMORY = "700MB"  # Past this DuckDB spills to disk. It leaves room under 2 GB for the readers' own arrays.
SPILL_PREFIX = "moescope-spill-"
ABANDONED_S = 3600


def connect() -> duckdb.DuckDBPyConnection:
    _remove_abandoned_spills()
    spill = Path(tempfile.gettempdir(), f"{SPILL_PREFIX}{uuid.uuid4().hex}")  # DuckDB makes and removes it.
    db = duckdb.connect(
        config={
            "memory_limit": MEMORY,
            # Each thread holds its own sort and Parquet buffers, which on a large node would not fit the limit.
            "threads": min(8, CORES),
            "temp_directory": str(spill),
            "enable_external_file_cache": False,  # The system caches the files too.
            "autoinstall_known_extensions": False,  # Clusters are often offline.
            "autoload_known_extensions": False,
        }
    )
    db.execute("SET enable_progress_bar = false")
    return db


@functools.cache
def _remove_abandoned_spills() -> None:
    """A killed question cannot remove what it spilled, so the next one does, once it has long stood still."""
    for folder in Path(tempfile.gettempdir()).glob(f"{SPILL_PREFIX}*"):
        with suppress(OSError):  # It is another user's, or has just gone.
            if all(time.time() - path.stat().st_mtime > ABANDONED_S for path in [folder, *folder.iterdir()]):
                shutil.rmtree(folder)


def cursor(db: duckdb.DuckDBPyConnection) -> duckdb.DuckDBPyConnection:
    """A connection for one thread, with TEMP objects of its own. It shares the memory limit, and opens at once."""
    return db.cursor().execute("SET enable_progress_bar = false")


def scalar(db: duckdb.DuckDBPyConnection, sql: str) -> int:
    return db.execute(sql).fetchall()[0][0]


def literal(value: object) -> str:
    """A Python value as SQL. Views cannot take parameters, and binding one makes DuckDB import pandas."""
    match value:
        case None:
            return "NULL"
        case bool() | int():
            return f"({value})"
        case float():
            return f"'{value!r}'::DOUBLE"
        case list() | tuple():
            return "[" + ", ".join(map(literal, value)) + "]"
        case _:
            return "'" + str(value).replace("'", "''").replace("\0", "") + "'"


def unglob(file: Path) -> str:
    """DuckDB takes a file's name as a glob, so its wildcards are escaped."""
    return str(file).translate({ord(wild): f"[{wild}]" for wild in "[*?"})


def parquet(files: Iterable[Path], options: str = "") -> str:
    """A table expression for exactly these files."""
    names = [unglob(file) for file in files]
    return f"read_parquet({literal(names)}, hive_partitioning = false{options and ', ' + options})"
