"""DuckDB, set up the same way for conversions and for questions."""

from __future__ import annotations

import functools
import os
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import duckdb

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
MEMORY = "700MB"  # Past this DuckDB spills to disk. That leaves the rest of 2 GB for the readers' own arrays.
SPILL_PREFIX = "moescope-spill-"
ABANDONED_S = 600  # A process in another container looks dead, so its folder must also have stood still this long.


def connect() -> duckdb.DuckDBPyConnection:
    import duckdb  # Not at the top: a worker that only converts JSON never connects.

    _remove_abandoned_spills()
    spill = Path(tempfile.gettempdir(), spill_prefix() + uuid.uuid4().hex)  # DuckDB makes and removes it.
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


def spill_prefix() -> str:
    """The start of the name of a temporary folder that a later question removes, should this process be killed."""
    return f"{SPILL_PREFIX}{os.getpid()}-"


@functools.cache
def _remove_abandoned_spills() -> None:
    """A killed question cannot remove what it spilled, so the next one does."""
    for folder in Path(tempfile.gettempdir()).glob(f"{SPILL_PREFIX}*"):
        with suppress(OSError):  # It is another user's, or has just gone.
            last_written = max(path.lstat().st_mtime for path in [folder, *folder.iterdir()])
            if time.time() - last_written > ABANDONED_S and not _owner_is_alive(folder):
                shutil.rmtree(folder)


def _owner_is_alive(folder: Path) -> bool:
    """A dashboard keeps its folder for as long as it runs, however long it stands idle."""
    import psutil

    pid = re.match(rf"{SPILL_PREFIX}(\d{{1,9}})-", folder.name)
    return pid is not None and psutil.pid_exists(int(pid[1]))


def cursor(db: duckdb.DuckDBPyConnection | None) -> duckdb.DuckDBPyConnection:
    """A connection for one thread, with its own TEMP objects. It shares the memory limit of `db`, and opens at once.

    Queries over tables in memory need no source's database, and share one.
    """
    return (db or _common_database()).cursor().execute("SET enable_progress_bar = false")


@functools.cache
def _common_database() -> duckdb.DuckDBPyConnection:
    return connect()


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
