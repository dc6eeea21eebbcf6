"""A run, a log, a capture or routing files, seen as tables that are converted when a question first names them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import duckdb
import pyarrow as pa

from moescope.analysis.report import Note, Report
from moescope.analysis.selection import ALL, Selection
from moescope.analysis.sources import capture
from moescope.analysis.sources.completeness import RunTables
from moescope.analysis.sources.database import connect, cursor, literal, scalar
from moescope.analysis.sources.discovery import discover
from moescope.analysis.sources.readers import routing, run, snapshot
from moescope.analysis.sources.readers.log import Log, read_log
from moescope.analysis.sources.run_file import UNKNOWN_SEGMENT, Job, Segment
from moescope.analysis.sources.run_parts import read_error
from moescope.instrumentation import schema
from moescope.planning.errors import CannotAnswer, InputError

if TYPE_CHECKING:
    from moescope.planning.config import Config

TABLES = (*run.TABLES, *capture.TABLES)

_NOT_FROM_A_FILE = (duckdb.BinderException, duckdb.CatalogException, duckdb.ParserException, duckdb.InterruptException)


@dataclass(frozen=True, slots=True)
class Subquery:
    """SQL to build a query from, with the tables that it reads. In an f-string it stands for its SQL."""

    tables: Sequence[str]
    sql: str

    def __str__(self) -> str:
        return self.sql


class Source:
    """The input of every question. `progress` is called with a message as each conversion starts.

    `names` is a TOML file that maps a capture's range names to stages. By default it is the one beside the traces.
    Without `name_hosts`, no answer names a machine, so that it can be shared. `capture` counts from 1 among several in
    one folder, of which by default the last is read.
    """

    def __init__(
        self,
        path: str | Path,
        progress: Callable[[str], object] = lambda message: None,
        names: str | Path | None = None,
        name_hosts: bool = True,
        capture: int | None = None,
    ) -> None:
        self.path = Path(path)
        self.progress = progress
        self.name_hosts = name_hosts
        self.chosen_capture = capture
        self.names = Path(names) if names else None
        self.contents = discover(self.path)
        self.run = self.contents.run  # What run.json says, if this is a run.
        self.run_tables = RunTables(self.run) if self.run else None
        self.held: dict[object, object] = {}  # What a higher layer has built from it, and keeps for the next question.
        self._definitions: dict[str, str | None] = {}

    @property
    def config(self) -> Config | None:
        """The config, if this is a run of our trainer."""
        return self.run.config if self.run else None

    @property
    def segments(self) -> tuple[Segment, ...]:
        """The stretches of steps that one job trained, each with its mesh. A capture has one."""
        record = self.run or self.log
        return record.segments if record else (UNKNOWN_SEGMENT,)

    @property
    def jobs(self) -> tuple[Job, ...]:
        """Each start of a run, also if all its steps were trained again. A run of format 1 lists none."""
        record = self.run or self.log
        return record.jobs if record else ()

    @property
    def ranks(self) -> int | None:
        """How many a run's or a log's newest job had."""
        return self.run.ranks if self.run else self.jobs[-1].ranks if self.jobs else None

    @cached_property
    def log(self) -> Log | None:
        """What a trainer's log says beside its steps, if this is one."""
        return read_log(self.contents.logs) if self.contents.logs else None

    @cached_property
    def routing_files(self) -> list[routing.RoutingFile]:
        return [] if self.run else routing.read_files(self.contents)

    @cached_property
    def snapshots(self) -> list[snapshot.Snapshot]:
        return snapshot.read_snapshots(self.contents.snapshots)

    @cached_property
    def capture(self) -> capture.Capture:
        return capture.Capture(self.contents.traces, self._database, self.progress, self.names, self.chosen_capture)

    @cached_property
    def _database(self) -> duckdb.DuckDBPyConnection:
        return connect()

    @cached_property
    def on_gpu(self) -> bool:
        """Whether it holds a capture of work on a GPU."""
        traces = self.capture.traces
        return any(trace.rows("kernels") for trace in traces) or any(trace.rows("copies") for trace in traces)

    @property
    def device(self) -> str:
        """What its times were measured on."""
        if self.run and self.run.device:
            return "CPU" if self.run.device == "cpu" else self.run.device
        if self.log or (self.contents.snapshots and not self.contents.traces):
            return (self.log and self.log.device) or "an unnamed device"
        return " and ".join(self.capture.devices) or "an unnamed GPU" if self.on_gpu else "CPU"

    def definition(self, table: str) -> str | None:
        """The query that yields a table, or None if this source has no such table."""
        if table not in self._definitions:
            self._definitions[table] = self._define(table)
        return self._definitions[table]

    def _define(self, table: str) -> str | None:
        if table in capture.TABLES:
            return self.capture.table(table)
        if table in snapshot.TABLES and self.snapshots:
            return snapshot.table(self.contents.snapshots, table)
        if table == "jobs":
            return run.jobs_table(self.jobs)
        if self.run_tables:
            return run.table(self.run_tables, table)
        if table in routing.TABLES and self.routing_files:
            return routing.table(self.routing_files, table)
        return self.log.table(table) if self.log else None

    def has(self, table: str) -> bool:
        """Whether the table exists and holds a row."""
        return self.definition(table) is not None and self.query(table, f"SELECT 1 FROM {table} LIMIT 1").num_rows > 0

    @property
    def faults(self) -> list[str]:
        """What is missing, doubled or damaged in a run's tables. Answers are of the rest, and repeat these."""
        return self.run_tables.faults(is_thorough=True) if self.run_tables else []

    def require(self, table: str, hint: str) -> None:
        if not self.has(table):
            raise self.lacks(table.replace("_", " "), hint)

    def lacks(self, what: str, hint: str) -> CannotAnswer:
        cut = " It is cut short, which may be why." if self.contents.traces and self.capture.partial else ""
        if faults := self.faults:
            return CannotAnswer(f"{self.path} is incomplete, and what is whole has no {what}. {' '.join(faults)}")
        if self.run and self.run.recording_notes:
            cut += " " + " ".join(self.run.recording_notes)
        return CannotAnswer(f"{self.path} has no {what}.{cut} To get them, {hint}.")

    @contextmanager
    def open(
        self, tables: Iterable[str], where: Selection = ALL, private: bool = False
    ) -> Iterator[duckdb.DuckDBPyConnection]:
        """A connection with a view of each table, narrowed to the selection wherever it has the columns.

        The first table is the question's subject: the selection must apply to it and leave a row of it.
        A `private` connection has a database of its own, whose settings may be changed.
        """
        with connect() if private else cursor(self._database) as db:
            try:
                for index, table in enumerate(dict.fromkeys(tables)):
                    definition = self.definition(table)
                    if definition is None:
                        raise CannotAnswer(" ".join([f"{self.path} has no `{table}` table.", *self.faults]))
                    columns = db.sql(definition).columns if where else []
                    db.execute(f"CREATE TEMP VIEW {table} AS FROM ({definition}) WHERE {where.condition(columns)}")
                    if where and index == 0:
                        self._check_selection(db, table, definition, columns, where)
                yield db
            except (duckdb.Error, OSError) as error:
                if not isinstance(error, _NOT_FROM_A_FILE):
                    self.require_readable()
                if isinstance(error, duckdb.IOException | duckdb.InvalidInputException):
                    raise InputError(f"{self.path}: {str(error).splitlines()[0]}") from error
                raise

    def require_readable(self) -> None:
        """Read each of a run's parts from end to end, which is slow, and refuse the first that is damaged by name."""
        files = [file for name in schema.TABLES for file in self.run_tables[name].parts] if self.run_tables else []
        for file in files + schema.parts(self.path, schema.BLOCKS):
            if cause := read_error(file):
                raise InputError(f"{file} is damaged ({cause}). Copy it again, or remove it to use the rest.")

    def query(self, tables: str | Sequence[str], sql: str, where: Selection = ALL, **parameters: object) -> pa.Table:
        """Run SQL over the tables that are named, its subject first. `$name` stands for a parameter."""
        sql = re.sub(r"\$(\w+)", lambda name: literal(parameters[name[1]]) if name[1] in parameters else name[0], sql)
        with self.open([tables] if isinstance(tables, str) else tables, where) as db:
            return db.sql(sql).to_arrow_table()

    def row(self, tables: str | Sequence[str], sql: str, where: Selection = ALL) -> list[Any]:
        """The values of a query that gives one row."""
        return [column[0].as_py() for column in self.query(tables, sql, where).columns]

    def answer(
        self, table: pa.Table, notes: Iterable[str] = (), passed: bool | None = None, headline: str = ""
    ) -> Report:
        """A report that also says what was left out or repaired in reading the source."""
        read_traces = any(name in capture.TABLES for name in self._definitions)
        reading = self.capture.notes if read_traces else []
        damage = self.capture.damage if read_traces else []
        faults = self.run_tables.faults(is_thorough=False) if self.run_tables else []
        all_notes = dict.fromkeys([*damage, *faults, *notes, *self.contents.notes, *reading])
        return Report(table, tuple(all_notes), passed, headline)

    def _check_selection(
        self, db: duckdb.DuckDBPyConnection, table: str, definition: str, columns: list[str], where: Selection
    ) -> None:
        if absent := [column for column in where.spans() if column not in columns]:
            fact = f"{self.path}: its {table} table is not kept by {absent[0]}."
            raise CannotAnswer(Note(fact, absent[0], "Leave out {}."))
        if scalar(db, f"SELECT count(*) FROM (FROM {table} LIMIT 1)"):
            return
        held = []
        for column in where.spans():
            low, high = db.execute(f"SELECT min({column}), max({column}) FROM ({definition})").fetchall()[0]
            if low is None:
                held.append(f"no {column} labels")
            else:
                held.append(f"{column} {low}" if low == high else f"{column}s from {low} to {high}")
        raise CannotAnswer(f"{self.path}: {where.words} selects nothing. Its {table} table has {' and '.join(held)}.")
