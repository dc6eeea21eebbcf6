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
from moescope.analysis.sources.readers.parts import Part
from moescope.analysis.sources.readers.survey import Survey, TableWriter

if TYPE_CHECKING:  # Each worker process imports this module before it can start.
    from moescope.analysis.sources.discovery import FileKind

Progress = Callable[[str], object]
_SUMMARY = "summary.json"


@dataclass(slots=True)
class _Summary:
    about: events.About
    surveys: dict[str, Survey]


class Trace:
    def __init__(self, file: Path, kind: FileKind, progress: Progress = lambda message: None) -> None:
        self.file, self.kind, self.progress = file, kind, progress
        self.digest = cache.digest(file)
        self.folder = cache.use(self.digest)
        self._surveys: dict[str, Survey] = {}
        self.about = self._read_summary("kernels").about

    @property
    def damage(self) -> list[str]:
        """What was left out or changed in the tables read so far."""
        cut = "it is cut short or damaged, so this answer is partial: it covers the events that are whole"
        mended = [note for survey in self._surveys.values() for note in survey.notes]
        return [cut, *mended] if self.about["partial"] else mended

    def survey(self, table: str) -> Survey:
        if table not in self._surveys:
            self._read_summary(table)
        return self._surveys[table]

    def rows(self, table: str) -> int:
        return sum(part.rows for part in self.parts(table))

    def parts(self, table: str, process: int | None = None) -> list[Part]:
        """The parts of a table, or of one process's rows in it, in the order of the file."""
        return [part for part in self.survey(table).parts if process in (None, part.process)]

    def path(self, part: Part) -> Path:
        return self.folder.joinpath(_entry(self.kind, part.table), part.name)

    def _read_summary(self, table: str) -> _Summary:
        folder = cache.entry(self.folder / _entry(self.kind, table), partial(self._convert, table))
        summary = msgspec.convert(json.loads((folder / _SUMMARY).read_text()), _Summary, str_keys=True)
        self._surveys |= summary.surveys
        return summary

    def _convert(self, table: str, folder: Path) -> None:
        is_whole = self.kind != "sqlite"
        self.progress(f"Reading {self.file.name}" if is_whole else f"Reading the {table} of {self.file.name}")
        folder.mkdir()
        writers = {name: TableWriter(name, folder) for name in (events.COLUMNS if is_whole else [table])}
        if self.kind == "kineto":
            from moescope.analysis.sources.readers import kineto

            about = kineto.convert(self.file, writers)
        else:
            from moescope.analysis.sources.readers import nsight

            about = nsight.convert_report(self.file, writers) if is_whole else nsight.convert(self.file, writers)
        kernels = folder if "kernels" in writers else self.folder / "kernels"
        summary = _Summary(about, {name: writer.finish(kernels) for name, writer in writers.items()})
        stored = json.dumps(msgspec.to_builtins(summary))  # msgspec refuses half a surrogate pair.
        (folder / _SUMMARY).write_text(stored)


def _entry(kind: FileKind, table: str) -> str:
    return table if kind == "sqlite" else cache.TABLES


def convert(file: Path, kind: FileKind) -> None:
    """Put all of a file's tables in the cache. This is a task for `workers`."""
    trace = Trace(file, kind)
    for table in events.COLUMNS:
        trace.survey(table)


def is_converted(file: Path, kind: FileKind) -> bool:
    """Does not read the file, so that the workers share the hashing too."""
    return cache.has_digest(file) and (cache.folder(cache.digest(file)) / _entry(kind, "ranges")).exists()
