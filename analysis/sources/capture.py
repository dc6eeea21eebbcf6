"""The trace files of a source as one set of tables, on one time axis and with ranks."""

from __future__ import annotations

import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cached_property
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import duckdb

from moescope.analysis.sources import cache
from moescope.analysis.sources.database import CORES, cursor, literal, parquet
from moescope.analysis.sources.derived.ranks import Member, number
from moescope.analysis.sources.discovery import Kind
from moescope.analysis.sources.readers.kineto_workers import converting
from moescope.analysis.sources.readers.trace import Trace
from moescope.instrumentation.labels import AXES

TABLES = (
    "kernel_times", "kernels", "activity", "ranges", "operators", "calls", "steps", "ranks", "clocks", "collectives",
    "critical_path", "range_totals",
)  # fmt: skip
SIDE_BY_SIDE_BYTES = 10**9  # Of files being converted at once.
_POSITION = ("world_size", *AXES, *(f"{axis}_size" for axis in AXES))
_TIMES = {
    "activity": ("start_ns", "end_ns", "launch_start_ns", "launch_end_ns", "sync_end_ns", "operator_start_ns"),
    "ranges": ("start_ns", "end_ns"),
    "calls": ("start_ns", "end_ns"),
}


class Capture:
    def __init__(
        self, files: list[tuple[Path, Kind]], db: duckdb.DuckDBPyConnection, progress: Callable[[str], object]
    ) -> None:
        self.db, self.progress = db, progress
        self._files = files
        self._notes: list[str] = []
        self._folders: dict[str, list[Path]] = {}

    @cached_property
    def traces(self) -> list[Trace]:
        """The files that count: no capture twice, and no Nsight file without kernels beside the profiler's."""
        distinct: dict[str, Trace] = {}
        with converting([file for file, kind in self._files if kind == "kineto"], CORES) as own:
            for file in own:
                Trace(file, "kineto", self.db, self.progress).converted()
        every = [Trace(file, kind, self.db, self.progress) for file, kind in self._files]
        self._each(lambda trace: trace.about, every)
        for trace in every:
            first = distinct.setdefault(trace.about["identity"] or trace.digest, trace)
            if first is not trace:
                self._notes.append(f"Left out {trace.file.name}, which holds the same capture as {first.file.name}.")
        traces = list(distinct.values())
        if any(trace.kind == "kineto" for trace in traces):
            return [trace for trace in traces if trace.kind == "kineto" or trace.rows("kernels")]
        return traces

    @property
    def notes(self) -> list[str]:
        return [*(note for trace in self.traces for note in trace.notes), *self._notes]

    @property
    def partial(self) -> bool:
        return any(trace.about["partial"] for trace in self.traces)

    @property
    def devices(self) -> list[str]:
        """The names of the GPUs, where the files state them."""
        return sorted({name for trace in self.traces for name in trace.about["devices"]})

    def table(self, name: str) -> str | None:
        """The query that yields one of TABLES, converting what it needs. None if there are no traces."""
        if not self.traces:
            return None
        match name:
            case "kernel_times":  # Needs no ranges or launches, so a plain ranking converts one table.
                each = (f"SELECT name, end_ns - start_ns AS duration_ns {t.table('kernels')}" for t in self.traces)
                return " UNION ALL ".join(each)
            case "kernels":
                return f"FROM ({self.table('activity')}) WHERE kind = 'kernel'"
            case "activity":
                return " UNION ALL ".join(self._parts("activity"))
            case "ranges":
                return f"FROM ({' UNION ALL '.join(self._parts('ranges'))}) WHERE annotation"
            case "range_totals":
                return self._range_totals()
            case "calls":
                return " UNION ALL ".join(self._parts("calls"))
            case "steps":
                return f"""
                    SELECT rank, step, min(start_ns) AS start_ns, max(end_ns) AS end_ns, NOT bool_or(cut) AS whole
                    FROM ({self.table("ranges")}) WHERE marks = 'step' AND rank IS NOT NULL GROUP BY ALL"""
            case "ranks":
                return self._ranks()
            case "operators":
                folder = self._derived("operators", self._derive_operators)
                return f"FROM {parquet(sorted(folder.iterdir()))}"
            case "clocks" | "collectives":
                return f"FROM {parquet([self._derived('matched', self._derive_collectives) / f'{name}.parquet'])}"
            case "critical_path":
                return f"""
                    SELECT * EXCLUDE (caller) REPLACE (CASE kind WHEN 'launch' THEN caller ELSE name END AS name)
                    FROM {parquet([self._derived("path.parquet", self._derive_path)])}"""
        raise KeyError(name)

    def _each(self, convert: Callable[[Trace], Any], traces: list[Trace]) -> list[Any]:
        """Convert files side by side, as far as their size leaves memory for it."""
        largest = max((trace.file.stat().st_size for trace in traces), default=0)
        workers = min(CORES, 4, len(traces), SIDE_BY_SIDE_BYTES // max(largest, 1))
        if workers < 2:
            return [convert(trace) for trace in traces]
        # Progress is told from the caller's thread, since a dashboard can draw only there.
        said: SimpleQueue[str] = SimpleQueue()
        with ThreadPoolExecutor(workers) as pool:
            try:
                for trace in traces:
                    trace.progress = said.put
                pending = futures = [pool.submit(convert, trace) for trace in traces]
                while pending:
                    pending = list(wait(pending, timeout=0.2).not_done)
                    while not said.empty():
                        self.progress(said.get())
                return [future.result() for future in futures]
            finally:
                pool.shutdown(cancel_futures=True)
                for trace in traces:
                    trace.progress = self.progress

    def _attributed(self, table: str) -> list[Path]:
        """Each file's folder of `activity`, `ranges` or `totals`."""

        def attribute(trace: Trace) -> Path:
            def write(folder: Path) -> None:
                from moescope.analysis.sources.derived import attribution

                attribution.attribute(trace, table, folder)

            trace.check_all()
            return cache.entry(trace.folder / f"attributed-{table}", write)

        if table not in self._folders:
            self._folders[table] = self._each(attribute, self.traces)
        return self._folders[table]

    @cached_property
    def _processes(self) -> list[list[dict[str, Any]]]:
        return self._read_processes(self._attributed("activity"))

    def _range_totals(self) -> str:
        folders = self._attributed("totals")
        lost = [process for held in self._read_processes(folders) for process in held]
        kernels, ns = (literal(sum(process[key] for process in lost)) for key in ("unattributed", "unattributed_ns"))
        return f"""
            SELECT name, sum(instances) AS instances, sum(cpu_ns) AS cpu_ns, sum(kernels) AS kernels,
                   sum(gpu_ns) AS gpu_ns
            FROM {parquet(part for folder in folders for part in sorted(folder.glob("*.parquet")))} GROUP BY name
            UNION ALL SELECT NULL, 0, NULL, {kernels}, {ns} WHERE {kernels} > 0"""

    def _read_processes(self, folders: list[Path]) -> list[list[dict[str, Any]]]:
        processes = [json.loads((folder / "processes.json").read_text()) for folder in folders]
        kernels, unattributed, cut = (
            sum(process[key] for held in processes for process in held) for key in ("kernels", "unattributed", "cut")
        )
        if unattributed:
            self._notes.append(
                f"{unattributed:,} of {kernels:,} kernels have no launch record, as when they were launched before "
                "the capture began. They are unattributed: in no range, step or layer."
            )
        if cut:
            self._notes.append(f"{cut:,} range(s) were still open when the capture ended, and are cut off there.")
        return processes

    @cached_property
    def _members(self) -> list[Member]:
        members, notes = number(self.traces, self._processes)
        self._notes += notes
        return members

    def _parts(self, table: str) -> list[str]:
        """A query for each process's rows, with its rank, and with times counted from the earliest file's base."""
        origin = min(trace.about["base_ns"] for trace in self.traces)
        queries = []
        for file, (trace, processes) in enumerate(zip(self.traces, self._processes, strict=True)):
            shifted = ", ".join(f"{time} + {trace.about['base_ns'] - origin} AS {time}" for time in _TIMES[table])
            for index, process in enumerate(processes):
                own = [
                    member for member in self._members if (member.file, member.process) == (file, process["process"])
                ]
                rank = literal(own[0].rank if own else None)
                if own and not own[0].whole_process and own[0].device is not None and table != "calls":
                    cases = " ".join(f"WHEN {member.device} THEN {member.rank}" for member in own)
                    rank = f"CASE device {cases} ELSE {'NULL' if table == 'activity' else rank} END"
                if table == "calls":
                    rows = f"({trace.table('calls')}) WHERE process = {literal(process['process'])}"
                else:
                    rows = parquet([self._attributed(table)[file] / f"{index}.parquet"])
                queries.append(f"SELECT ({rank})::INTEGER AS rank, {file} AS file, * REPLACE ({shifted}) FROM {rows}")
        return queries

    def _ranks(self) -> str:
        types = {"rank": "INTEGER", "file": "INTEGER", "file_name": "VARCHAR", "host": "VARCHAR", "process": "BIGINT"}
        types |= {"device": "INTEGER"} | dict.fromkeys(_POSITION, "BIGINT")
        rows: list[list[Any]] = [[None] * len(types)]  # Gives the columns even when there is no rank.
        for member in self._members:
            trace = self.traces[member.file]
            position = member.position | {"world_size": member.position["world_size"] or trace.about["world_size"]}
            where = [member.rank, member.file, trace.file.name, trace.about["host"], member.process, member.device]
            rows.append(where + [position[key] for key in _POSITION])
        values = ", ".join(f"({', '.join(map(literal, row))})" for row in rows)
        columns = ", ".join(f"{name}::{kind} AS {name}" for name, kind in types.items())
        return f"SELECT {columns} FROM (VALUES {values}) AS stated({', '.join(types)}) WHERE rank IS NOT NULL"

    def _derived(self, name: str, derive: Callable[[duckdb.DuckDBPyConnection, Path], None]) -> Path:
        def write(draft: Path) -> None:
            with cursor(self.db) as db:
                derive(db, draft)

        key = cache.combine([*(trace.digest for trace in self.traces), len(self._members)])
        return cache.entry(cache.use(key) / name, write)

    def _view(self, db: duckdb.DuckDBPyConnection, *tables: str) -> None:
        for table in tables:
            db.execute(f"CREATE TEMP VIEW {table} AS {self.table(table)}")

    def _derive_operators(self, db: duckdb.DuckDBPyConnection, folder: Path) -> None:
        from moescope.analysis.sources.derived import operators

        operators.derive(db, self._parts("ranges"), folder)

    def _derive_collectives(self, db: duckdb.DuckDBPyConnection, folder: Path) -> None:
        from moescope.analysis.sources.derived import collectives

        self._view(db, "activity", "ranks")
        collectives.derive(db, folder)

    def _derive_path(self, db: duckdb.DuckDBPyConnection, file: Path) -> None:
        from moescope.analysis.sources.derived import chain

        self._view(db, "activity", "clocks", "collectives")
        self.progress("Tracing the critical path")
        chain.derive(db, file)
