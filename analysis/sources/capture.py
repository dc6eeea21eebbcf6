"""Join a source's trace files into one set of tables, with ranks and on one time axis, converting them on demand."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path

import duckdb

from moescope.analysis.report import Note, counted
from moescope.analysis.sources import cache, workers
from moescope.analysis.sources.database import CORES, cursor, literal, parquet
from moescope.analysis.sources.derived import classes, shards, vocabulary
from moescope.analysis.sources.derived.ranks import RankSource, assign_ranks, separate_captures, write_ranks
from moescope.analysis.sources.discovery import FileKind
from moescope.analysis.sources.readers.parts import read_parts
from moescope.analysis.sources.readers.trace import Progress, Trace
from moescope.planning.errors import InputError

TABLES = (
    "kernel_times", "kernels", "activity", "waits", "ranges", "operators", "calls", "steps", "ranks", "clocks",
    "collectives", "range_totals",
)  # fmt: skip
NOTABLE_PCT = 5  # Of the kernel time that is unclassified, or of the kernels that have no launch record.
PARALLEL_KERNELS = 400_000  # Shards with fewer kernels are attributed in parallel threads.
# A loop may load its batch before it opens the step's range. Between two files, the profiler wrote one of them.
_STEPS = """
    SELECT rank, step, start_ns, end_ns, whole, file,
           CASE WHEN lag(step) OVER in_order = step - 1 AND lag(file) OVER in_order = file
                THEN least(lag(end_ns) OVER in_order, start_ns) END AS previous_end_ns, marker
    FROM (SELECT rank, step, min(start_ns) AS start_ns, max(end_ns) AS end_ns, NOT bool_or(cut) AS whole,
                 min(file) AS file, min(name) AS marker
          FROM {marks} WHERE rank IS NOT NULL GROUP BY ALL)
    WINDOW in_order AS (PARTITION BY rank ORDER BY step)"""


class Capture:
    """`names` is the user's TOML file of names. Without it, one that lies beside the traces is used.

    `chosen` counts from 1 among the separate captures that the files may hold.
    """

    def __init__(
        self,
        files: list[tuple[Path, FileKind]],
        db: duckdb.DuckDBPyConnection,
        progress: Progress,
        names: Path | None = None,
        chosen: int | None = None,
    ) -> None:
        self.db, self.progress, self._chosen = db, progress, chosen
        beside = (file.parent / cache.NAMES_FILE for file, _ in files[:1])
        self._files, self._names = files, names or next((file for file in beside if file.is_file()), None)
        self._left_out: list[str] = []
        self._notes: list[str] = []
        self._shards: dict[tuple[str, ...], tuple[list[Path], Counter[str]]] = {}

    @cached_property
    def traces(self) -> list[Trace]:
        """The files that count: no capture twice, and no Nsight file without kernels beside the profiler's."""
        workers.convert_new(self._files, self.progress)
        distinct: dict[str, Trace] = {}
        for file, kind in self._files:
            trace = Trace(file, kind, self.progress)
            first = distinct.setdefault(trace.about["identity"] or trace.digest, trace)
            if first is not trace:
                self._left_out.append(f"Left out {trace.file.name}, which holds the same capture as {first.file.name}.")
        traces = list(distinct.values())
        if any(trace.kind == "kineto" for trace in traces):
            traces = [trace for trace in traces if trace.kind == "kineto" or trace.rows("kernels")]
        return self._one_capture(traces) if traces[1:] or self._chosen else traces

    def _one_capture(self, traces: list[Trace]) -> list[Trace]:
        """Of several, the last or the chosen one. Those of different steps stay together: `--step` tells them apart."""
        captures = separate_captures(traces)
        chosen = self._chosen or len(captures)
        if chosen > len(captures):
            raise InputError(f"--capture {chosen} selects nothing: the files hold {counted(len(captures), 'capture')}.")
        if len(captures) == 1:
            return traces
        steps = [self._steps_of(files[0]) for files in captures]
        if not self._chosen and all(steps) and len(set().union(*steps)) == sum(map(len, steps)):
            return traces
        first = captures[chosen - 1][0].file
        fact = (
            f"The files hold {len(captures)} captures, of separate runs or profiler cycles. This is number {chosen} in "
            f"order of time, which has {first.parent.name}/{first.name}."
        )
        self._left_out.insert(0, Note(fact, "capture", "Choose another with {} N."))
        return captures[chosen - 1]

    def _steps_of(self, trace: Trace) -> set[int]:
        batches = (read_parts([trace.path(part)], "ranges", ["name"]) for part in trace.parts("ranges"))
        names = list({name for batch in batches for name in batch["name"].unique().to_pylist()})
        return {meaning.step for meaning in self._user_vocabulary.meanings(names) if meaning.step is not None}

    @property
    def damage(self) -> list[str]:
        """The files and events that were left out or changed. These notes come before a question's own."""
        of_files = _by_file([(trace.file, trace.damage) for trace in self.traces])
        return [*self._left_out, *of_files]

    @property
    def notes(self) -> list[str]:
        unclassified = self._unclassified_note  # First, since finding it may read more tables.
        return [*_by_file([(trace.file, trace.about["notes"]) for trace in self.traces]), *self._notes, *unclassified]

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
                if parts := [trace.path(part) for trace in self.traces for part in trace.parts("kernels")]:
                    return f"SELECT name, end_ns - start_ns AS duration_ns FROM {parquet(parts)}"
                return "SELECT NULL::VARCHAR AS name, NULL::BIGINT AS duration_ns WHERE false"
            case "kernels":
                return f"FROM ({self.table('activity')}) WHERE kind = 'kernel'"
            case "activity" | "waits" | "calls":
                return f"FROM {parquet(self._parts(name))}"
            case "ranges":
                return f"{self.host_ranges()} WHERE annotation"
            case "range_totals":
                return self._range_totals()
            case "steps":
                return _STEPS.format(marks=parquet(self._parts("steps")))
            case "ranks":
                return self._derived(name, partial(write_ranks, self.traces, self._members))
            case "operators":
                from moescope.analysis.sources.derived import operators

                with cursor(self.db) as db:
                    return self._derived(name, partial(operators.write, db, self._parts("ranges")))
            case "clocks" | "collectives":
                return f"FROM {parquet([self._matched / f'{name}.parquet'])}"
        raise KeyError(name)

    def host_ranges(self) -> str:
        """The query that yields all ranges, with the operators that are no annotations."""
        return f"FROM {parquet(self._parts('ranges'))}"

    @cached_property
    def folder(self) -> Path:
        """The cache entry of what is derived from all the files together."""
        names = [cache.digest(self._names)] if self._user_vocabulary and self._names else []
        files = (f"{trace.digest} {trace.file.name}" for trace in self.traces)
        return cache.use(cache.combine([*files, *names]))

    @cached_property
    def _members(self) -> list[RankSource]:
        members, notes = assign_ranks(self.traces)
        self._notes += notes
        return members

    @cached_property
    def _user_vocabulary(self) -> vocabulary.NameRules:
        return vocabulary.load(self._names) if self._names else vocabulary.NameRules()

    @cached_property
    def _vocabulary(self) -> vocabulary.NameRules:
        def classify() -> dict[str, bool]:
            from moescope.analysis.sources.derived import comm_by_timing

            return comm_by_timing.classify(self.traces, self._members)

        known = self._user_vocabulary
        by_timing = cache.value(self.folder / "communicating.json", classify)
        known.by_timing = {name: found for name, found in by_timing.items() if not known.stated_class(name)}
        reasons = {
            True: "communication, since they end together on several ranks or have a process group",
            False: "local work despite their names, since they wait for no other rank",
        }
        for communicates, reason in reasons.items():
            if names := [name for name, found in known.by_timing.items() if found == communicates]:
                self._notes.append(f"These kernels count as {reason}: {_shortlist(names)}.")
        return known

    @cached_property
    def _unclassified_note(self) -> list[str]:
        surveys = [trace.survey("kernels") for trace in self.traces]
        times: Counter[str] = Counter()
        for survey in surveys:
            times.update(survey.ambiguous_ns)
        total_ns = sum(survey.kernel_ns for survey in surveys)

        def unclassified(known: vocabulary.NameRules) -> list[str]:
            names = [name for name, _ in times.most_common() if known.kernel_class(name) == classes.UNCLASSIFIED]
            return names if 100 * sum(times[name] for name in names) > NOTABLE_PCT * total_ns else []

        # Timing is consulted only if the names leave too much open, since it needs every table.
        if not (unclassified(self._user_vocabulary) and (names := unclassified(self._vocabulary))):
            return []
        share = sum(times[name] for name in names) / total_ns
        fact = f"{share:.0%} of kernel time is unclassified, and counts as compute: {_shortlist(names)}."
        return [Note(fact, "names", "If some of it is communication, say so with {}.")]

    def _parts(self, table: str) -> list[Path]:
        return [folder / f"{table}.parquet" for folder in self._write_shards(table)[0]]

    @cached_property
    def _plan(self) -> list[list[shards.Process]]:
        return shards.plan(self.traces, self._members)

    def _write_shards(self, table: str) -> tuple[list[Path], Counter[str]]:
        """The folders that hold a table's shards, and what was counted in making them."""
        together = ["activity", "waits", "steps"]
        if len(self._plan) < len(self._members) // 2:  # Opening small parts again would cost more than these tables.
            together += ["ranges", "calls"]
        tables = tuple(together) if table in together else (table,)
        if tables in self._shards:
            return self._shards[tables]
        known = self._vocabulary if "activity" in tables else self._user_vocabulary
        folders = [self.folder / f"{tables[0]}-{number}" for number in range(len(self._plan))]
        if not all(folder.exists() for folder in folders):
            from moescope.analysis.sources.derived import attribution

            def write(number: int) -> None:
                processes = self._plan[number]
                try:
                    cache.entry(folders[number], partial(attribution.write, number, processes, tables, known))
                except InputError as error:
                    others = " or a file beside it" if processes[1:] else ""
                    raise InputError(f"{processes[0].trace.file}{others}: {error}") from None

            self.progress(f"Matching kernels, launches and ranges on {counted(len(self._members), 'rank')}")
            small = sum(trace.rows("kernels") for trace in self.traces) < PARALLEL_KERNELS * len(folders)
            with ThreadPoolExecutor(min(CORES, 4) if small else 1) as pool:
                list(pool.map(write, range(len(folders))))
        counts = sum((Counter(json.loads((folder / "counts.json").read_text())) for folder in folders), Counter[str]())
        if lost := counts["unattributed"]:
            self._notes.insert(
                0 if 100 * lost > NOTABLE_PCT * counts["kernels"] else len(self._notes),
                f"{lost:,} of {counts['kernels']:,} kernels have no launch record, as when they were launched before "
                "the capture began. They are unattributed: in no range or step.",
            )
        self._notes += _notes_on(counts)
        self._shards[tables] = folders, counts
        return folders, counts

    def _range_totals(self) -> str:
        counts = self._write_shards("totals")[1]
        kernels, ns = literal(counts["unattributed"]), literal(counts["unattributed_ns"])
        return f"""
            SELECT name, sum(instances) AS instances, sum(cpu_ns) AS cpu_ns, sum(kernels) AS kernels,
                   sum(gpu_ns) AS gpu_ns
            FROM {parquet(self._parts("totals"))} GROUP BY name
            UNION ALL SELECT NULL, 0, NULL, {kernels}, {ns} WHERE {kernels} > 0"""

    def _derived(self, table: str, write: Callable[[Path], None]) -> str:
        return f"FROM {parquet([cache.entry(self.folder / f'{table}.parquet', write)])}"

    @cached_property
    def _matched(self) -> Path:
        """The folder of the tables `clocks` and `collectives`."""
        from moescope.analysis.sources.derived import collectives

        with cursor(self.db) as db:
            write = partial(collectives.write, db, parquet(self._parts("activity")), self.traces, self._members)
            folder = cache.entry(self.folder / "matched", write)
        self._notes += json.loads((folder / "notes.json").read_text())
        return folder


def _by_file(notes_by_file: list[tuple[Path, list[str]]]) -> list[str]:
    """Each note once, after the name of the first file that has it."""
    files_by_note: dict[str, list[str]] = defaultdict(list)
    for file, notes in notes_by_file:
        for note in notes:
            files_by_note[note].append(file.name)
    found = [
        f"{names[0]}{f' and {len(names) - 1:,} more' if names[1:] else ''}: {note}."
        for note, names in files_by_note.items()
    ]
    return found if len(found) <= 10 else [*found[:8], f"Other files have {len(found) - 8:,} more such notes."]


def _notes_on(counts: Counter[str]) -> list[str]:
    notes = []
    if counts["cut"]:
        notes.append(f"The capture's end cuts off {counted(counts['cut'], 'open range')}.")
    if counts["inferred"]:
        notes.append(
            f"The stage or layer of {counts['inferred']:,} kernels and copies is inferred from the classes of kernels "
            "and their order, since no label states it. Inferred layers count from 0 on each rank."
        )
    return notes


def _shortlist(names: list[str]) -> str:
    functions = list(dict.fromkeys(name.removeprefix("void ").partition("<")[0][:60] for name in names))
    return ", ".join(functions[:3]) + (f" and {len(functions) - 3} more" if functions[3:] else "")
