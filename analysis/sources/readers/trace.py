"""One trace file, converted into the cache: whole, or for an Nsight export a table at a time, as it is needed."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from moescope.analysis.sources import cache
from moescope.analysis.sources.columns import concat, read_parquet
from moescope.analysis.sources.database import cursor
from moescope.analysis.sources.readers import events
from moescope.analysis.sources.readers.survey import Survey, survey
from moescope.analysis.sources.workers import Progress

if TYPE_CHECKING:  # Each worker process imports this module before it can start, and needs neither.
    import duckdb

    from moescope.analysis.sources.discovery import FileKind

_SUMMARY = "summary.json"


class Trace:
    def __init__(self, file: Path, kind: FileKind, db: duckdb.DuckDBPyConnection | None, progress: Progress) -> None:
        self.file, self.kind, self.db, self.progress = file, kind, db, progress
        self.digest = cache.digest(file)
        self.folder = cache.use(self.digest)
        self._about: events.About | None = None
        self._surveys: dict[str, Survey] = {}
        self._parts: dict[str, list[str]] = {}
        self._loaded: dict[str, pa.Table] = {}

    @property
    def about(self) -> events.About:
        # No cached_property: in Python 3.11 all its instances share a lock, so files would convert one at a time.
        if self._about is None and self.kind == "sqlite":
            from moescope.analysis.sources.readers import nsight

            self._about = cache.value(self.folder / "about.json", lambda: nsight.about(self.file))
        elif self._about is None:
            self._about = self._read_summary(cache.entry(self.folder / cache.TABLES, self._convert_all))["about"]
        assert self._about is not None
        return self._about

    @property
    def notes(self) -> list[str]:
        """What was repaired or left out in the tables read so far."""
        found = [*self.about["notes"], *(note for table in self._surveys.values() for note in table["notes"])]
        if self.about["partial"]:
            found.append("it is cut short or damaged, so this answer is partial: it covers the events that are whole")
        return found

    def survey(self, table: str) -> Survey:
        if self.about and table not in self._surveys:
            self._read_summary(cache.entry(self.folder / table, partial(self._convert_table, table)))
        return self._surveys[table]

    def rows(self, table: str) -> int:
        return self.survey(table)["rows"]

    def parts(self, table: str) -> list[Path]:
        """The table's Parquet files, whose rows are all valid. A table without rows may have none."""
        self.survey(table)
        folder = self.folder / (table if self.kind == "sqlite" else cache.TABLES)
        return [folder / name for name in self._parts[table]]

    def load(self, table: str) -> pa.Table:
        """All of a table. It stays in memory as long as this object does."""
        if table not in self._loaded:
            batches = [batch for part in self.parts(table) for batch in read_parquet(part)]
            self._loaded[table] = concat(batches) if batches else events.empty(table)
        return self._loaded[table]

    def _read_summary(self, folder: Path) -> dict[str, Any]:
        summary = json.loads((folder / _SUMMARY).read_text())
        self._surveys |= summary["surveys"]
        self._parts |= summary["parts"]
        return summary

    def _convert_table(self, table: str, folder: Path) -> None:
        from moescope.analysis.sources.readers import nsight

        self.progress(f"Reading the {table} of {self.file.name}")
        folder.mkdir()
        with cursor(self.db) as db:
            nsight.convert(db, self.file, table, folder)
        _write_summary(folder, self.about, [table], lambda: self.parts("kernels"))

    def _convert_all(self, folder: Path) -> None:
        self.progress(f"Reading {self.file.name}")
        if self.kind == "kineto":
            from moescope.analysis.sources.readers import kineto

            about = kineto.convert(self.file, folder)
        else:
            from moescope.analysis.sources.readers import nsight

            folder.mkdir()
            with nsight.exported(self.file) as export:
                about = nsight.about(export)
                for table in events.COLUMNS:
                    with cursor(self.db) as db:
                        nsight.convert(db, export, table, folder)
        _write_summary(folder, about, list(events.COLUMNS), lambda: sorted(folder.glob("kernels*")))


def convert(file: Path, kind: FileKind, db: duckdb.DuckDBPyConnection | None, progress: Progress) -> None:
    """Put all of a file's tables in the cache. This is a task for `workers`."""
    trace = Trace(file, kind, db, progress)
    for table in events.COLUMNS:
        trace.survey(table)


def _write_summary(
    folder: Path, about: events.About, tables: list[str], kernel_parts: Callable[[], list[Path]]
) -> None:
    names = sorted(os.listdir(folder))
    parts = {table: [name for name in names if name.startswith(table)] for table in tables}
    surveys = {table: survey(table, [folder / name for name in parts[table]], kernel_parts) for table in tables}
    (folder / _SUMMARY).write_text(json.dumps({"about": about, "parts": parts, "surveys": surveys}))
