"""One trace file, converted into the cache: whole, or for an Nsight export a table at a time, as it is needed."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from moescope.analysis.sources import cache
from moescope.analysis.sources.readers import events
from moescope.analysis.sources.readers.survey import Survey, TableWriter

if TYPE_CHECKING:  # Each worker process imports this module before it can start.
    from moescope.analysis.sources.discovery import FileKind

Progress = Callable[[str], object]
_SUMMARY = "summary.json"


@dataclass(slots=True)
class _Summary:
    about: events.About
    surveys: dict[str, Survey]

    def save(self, folder: Path) -> None:
        (folder / _SUMMARY).write_text(json.dumps(msgspec.to_builtins(self)))  # msgspec refuses half a surrogate pair.


class Trace:
    def __init__(self, file: Path, kind: FileKind, progress: Progress = lambda message: None) -> None:
        self.file, self.kind, self.progress = file, kind, progress
        self.digest = cache.digest(file)
        self.folder = cache.use(self.digest)
        self._about: events.About | None = None
        self._surveys: dict[str, Survey] = {}

    @property
    def about(self) -> events.About:
        # No cached_property: in Python 3.11 all its instances share a lock, so files would convert one at a time.
        if self._about is None and self.kind == "sqlite":
            from moescope.analysis.sources.readers import nsight

            self._about = cache.value(self.folder / "about.json", lambda: nsight.about(self.file))
        elif self._about is None:
            self._about = self._read_summary(cache.entry(self.folder / cache.TABLES, self._convert_all)).about
        assert self._about is not None
        return self._about

    @property
    def damage(self) -> list[str]:
        """What was left out or changed in the tables read so far."""
        cut = "it is cut short or damaged, so this answer is partial: it covers the events that are whole"
        mended = [note for survey in self._surveys.values() for note in survey.notes]
        return [cut, *mended] if self.about["partial"] else mended

    def survey(self, table: str) -> Survey:
        if self.about and table not in self._surveys:
            self._read_summary(cache.entry(self.folder / table, partial(self._convert_table, table)))
        return self._surveys[table]

    def rows(self, table: str) -> int:
        return sum(process.rows for process in self.survey(table).processes.values())

    def parts(self, table: str, process: int | None = None) -> list[Path]:
        """The Parquet files of a table, or of one process's rows in it, in the order of the file."""
        processes = self.survey(table).processes
        chosen = processes.values() if process is None else [processes[process]] if process in processes else []
        folder = self.folder / (table if self.kind == "sqlite" else cache.TABLES)
        return [folder / name for name in sorted(name for survey in chosen for name in survey.parts)]

    def _read_summary(self, folder: Path) -> _Summary:
        summary = msgspec.convert(json.loads((folder / _SUMMARY).read_text()), _Summary, str_keys=True)
        self._surveys |= summary.surveys
        return summary

    def _convert_table(self, table: str, folder: Path) -> None:
        from moescope.analysis.sources.readers import nsight_events

        self.progress(f"Reading the {table} of {self.file.name}")
        folder.mkdir()
        writer = TableWriter(table, folder)
        nsight_events.convert(self.file, table, writer.add)
        _Summary(self.about, {table: writer.finish(lambda: self.parts("kernels"))}).save(folder)

    def _convert_all(self, folder: Path) -> None:
        self.progress(f"Reading {self.file.name}")
        if self.kind == "kineto":
            from moescope.analysis.sources.readers import kineto

            about, writers = kineto.convert(self.file, folder)
        else:
            from moescope.analysis.sources.readers import nsight, nsight_events

            folder.mkdir()
            writers = {table: TableWriter(table, folder) for table in events.COLUMNS}
            with nsight.exported(self.file) as export:
                about = nsight.about(export)
                for table, writer in writers.items():
                    nsight_events.convert(export, table, writer.add)
        surveys = {table: writer.finish(lambda: list(folder.glob("kernels-*"))) for table, writer in writers.items()}
        _Summary(about, surveys).save(folder)


def convert(file: Path, kind: FileKind) -> None:
    """Put all of a file's tables in the cache. This is a task for `workers`."""
    trace = Trace(file, kind)
    for table in events.COLUMNS:
        trace.survey(table)


def is_converted(file: Path, kind: FileKind) -> bool:
    """Does not read the file, so that the workers share the hashing too."""
    entries = events.COLUMNS if kind == "sqlite" else [cache.TABLES]
    return cache.has_digest(file) and all((cache.folder(cache.digest(file)) / entry).exists() for entry in entries)
