"""One trace file, converted into the cache a table at a time, as questions need them."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import duckdb

from moescope.analysis.sources import cache
from moescope.analysis.sources.database import cursor, parquet
from moescope.analysis.sources.discovery import Kind
from moescope.analysis.sources.readers.events import COLUMNS, About

_LATEST_NS = 4 * 10**18  # Sums of two times must fit 64 bits.


class Trace:
    def __init__(
        self, file: Path, kind: Kind, db: duckdb.DuckDBPyConnection, progress: Callable[[str], object]
    ) -> None:
        self.file, self.kind, self.db, self.progress = file, kind, db, progress
        self.digest = cache.digest(file)
        self.folder = cache.use(self.digest)
        self._about: About | None = None
        self._checked: dict[str, dict[str, Any]] = {}

    @property
    def about(self) -> About:
        # No cached_property: in Python 3.11 all its instances share a lock, so files would convert one at a time.
        if self._about is None:
            if self.kind == "sqlite":
                self._about = cache.value(self.folder / "about.json", self._read_about)
            else:
                self._about = json.loads((self.converted() / "about.json").read_text())
        return self._about

    @property
    def notes(self) -> list[str]:
        """What was repaired or left out in the tables read so far."""
        found = [*self.about["notes"], *(note for checked in self._checked.values() for note in checked["notes"])]
        if self.about["partial"]:
            found.append("it is cut short or damaged, so this answer is partial: it covers the events that are whole")
        return [f"{self.file.name}: {note}." for note in found]

    def rows(self, table: str) -> int:
        return self._check(table)["rows"]

    def extents(self) -> list[tuple[int, int, int]]:
        """Each process that has activity or ranges, with their first start and last end."""
        found: dict[int, tuple[int, int]] = {}
        for table in ("kernels", "copies", "ranges"):
            for process, start, end in self._check(table)["extents"]:
                first, last = found.get(process, (start, end))
                found[process] = min(first, start), max(last, end)
        return [(process, *found[process]) for process in sorted(found, key=lambda each: (each is None, each))]

    def check_all(self) -> None:
        """Have `notes` speak of all four tables."""
        for table in COLUMNS:
            self._check(table)

    def table(self, table: str) -> str:
        """The query that yields the sound rows of one of the four tables."""
        return f"FROM {self._stored(table)} WHERE {self._check(table)['sound']}"

    def is_all_of(self, table: str, process: int) -> bool:
        """Whether the table has rows, and all are sound and this process's."""
        checked = self._check(table)
        return not checked["notes"] and [extent[0] for extent in checked["extents"]] == [process]

    def parts(self, table: str) -> list[Path]:
        if self.kind == "sqlite":
            folder = cache.entry(self.folder / table, lambda draft: self._convert_table(table, draft))
        else:
            folder = self.converted() / table
        return sorted(folder.glob("*.parquet"))

    def _stored(self, table: str) -> str:
        return parquet(self.parts(table))

    def _check(self, table: str) -> dict[str, Any]:
        if table not in self._checked:
            self._checked[table] = cache.value(self.folder / f"{table}.json", lambda: self._find_unsound(table))
        return self._checked[table]

    def _find_unsound(self, table: str) -> dict[str, Any]:
        stored = self._stored(table)
        unfinished = "end_ns IS NULL OR " if table == "ranges" else ""
        sound = f"abs(start_ns::DOUBLE) < {_LATEST_NS} AND ({unfinished}end_ns BETWEEN start_ns AND {_LATEST_NS})"
        with cursor(self.db) as db:
            total, valid, zeros, extents = _survey(db, stored, sound)
            notes = [f"left out {total - valid:,} of its {table} with a negative duration or no time"] * (total > valid)
            if zeros and self._far_from_zero(db, stored):
                notes.append(f"left out {zeros:,} of its {table} with a zero timestamp")
                sound = f"{sound} AND start_ns <> 0"
                _, valid, _, extents = _survey(db, stored, sound)
        return {"rows": valid, "sound": sound if notes else "true", "notes": notes, "extents": extents}

    def _far_from_zero(self, db: duckdb.DuckDBPyConnection, stored: str) -> bool:
        """Zero is a real time in a trace that starts there, and a lost timestamp where all others lie far from it."""
        count, first, last = db.execute(
            f"""
            SELECT count(*), min(start_ns), max(start_ns)
            FROM (SELECT start_ns FROM {stored} UNION SELECT start_ns FROM {self._stored("kernels")})
            WHERE start_ns > 0"""
        ).fetchall()[0]
        return count > 0 and (first >= 10**9 or (count >= 10 and first > 100 * (last - first) / count))

    def _read_about(self) -> About:
        from moescope.analysis.sources.readers import nsight

        return nsight.about(self.file)

    def _convert_table(self, table: str, folder: Path) -> None:
        from moescope.analysis.sources.readers import nsight

        self.progress(f"Reading the {table} of {self.file.name}")
        with cursor(self.db) as db:
            nsight.convert(db, self.file, table, folder)

    def converted(self) -> Path:
        return cache.entry(self.folder / cache.TABLES, self._convert_all)

    def _convert_all(self, folder: Path) -> None:
        self.progress(f"Reading {self.file.name}")
        if self.kind == "kineto":
            from moescope.analysis.sources.readers import kineto

            kineto.convert(self.file, folder)
            return
        from moescope.analysis.sources.readers import nsight

        folder.mkdir()
        with nsight.exported(self.file) as export:
            (folder / "about.json").write_text(json.dumps(nsight.about(export)))
            for table in COLUMNS:
                with cursor(self.db) as db:
                    nsight.convert(db, export, table, folder / table)


def _survey(db: duckdb.DuckDBPyConnection, stored: str, sound: str) -> tuple[int, int, int, list[Any]]:
    """How many rows there are, are sound, and start at zero; and each process with the extent of its sound rows."""
    found = db.execute(
        f"""
        SELECT count(*), count(*) FILTER (sound), count(*) FILTER (sound AND start_ns = 0),
               process, min(start_ns) FILTER (sound), max(coalesce(end_ns, start_ns)) FILTER (sound)
        FROM (SELECT process, start_ns, end_ns, {sound} AS sound FROM {stored}) GROUP BY process"""
    ).fetchall()
    total, valid, zeros = (sum(row[place] for row in found) for place in range(3))
    return total, valid, zeros, [row[3:] for row in found if row[1]]
