"""Which of a run's rows can be trusted: the one place that finds missing, doubled, damaged and cut-off parts."""

import math
import threading
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from moescope.analysis.report import counted
from moescope.analysis.selection import named
from moescope.analysis.sources.run_file import Run
from moescope.analysis.sources.run_parts import BY_WRITER, ParquetPart, count_assignments, inspect_parts, share_a_row
from moescope.instrumentation import schema
from moescope.planning.errors import InputError

_SAMPLED = ("timing", "dispatch")  # Every rank writes these, on the same steps.
_COMPARED = ("load", "routing", *_SAMPLED)  # What one of these lacks shows in the others, and in `metrics`.
MANY_PARTS = 2000


@dataclass(slots=True)
class VerifiedTable:
    """The files and rows of one table that can be trusted, and what is wrong with the rest."""

    parts: dict[Path, ParquetPart] = field(default_factory=dict)
    condition: str = "true"  # In SQL, which of their rows to use.
    faults: list[str] = field(default_factory=list)
    ranks_by_step: dict[int, set[int]] = field(default_factory=lambda: defaultdict(set))


class RunTables:
    """A run's tables, each checked when it is first asked for."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._tables: dict[str, VerifiedTable] = {}
        self._checking = threading.RLock()

    def __getitem__(self, name: str) -> VerifiedTable:
        with self._checking:
            if name not in self._tables and name in _COMPARED:
                self._compare()
            elif name not in self._tables:
                self._tables[name] = _usable_parts(self.run, name)
            return self._tables[name]

    def faults(self, is_thorough: bool) -> list[str]:
        """Of a run with very many parts, only those of the tables that have been asked for, unless `is_thorough`."""
        with self._checking:
            names = schema.TABLES if is_thorough or self._has_few_parts else self._tables
            tables = [self[name] for name in names]  # Checking one can add to the faults of an earlier one.
        return [fault for table in tables for fault in table.faults]

    @cached_property
    def _has_few_parts(self) -> bool:
        return sum(len(schema.parts(self.run.folder, name)) for name in schema.TABLES) <= MANY_PARTS

    def _compare(self) -> None:
        tables = {"metrics": self["metrics"]} | {name: _usable_parts(self.run, name) for name in _COMPARED}
        if self.run.status != "running":  # Until a job ends, its tables lag behind it, each by another amount.
            _find_missing_steps(self.run, tables)
        for name in _SAMPLED:
            _keep_whole_steps(self.run, name, tables)
        self._tables |= tables


def _usable_parts(run: Run, name: str) -> VerifiedTable:
    table = VerifiedTable()
    holder: dict[int, dict[int, Path]] = defaultdict(dict)  # By rank and step.
    parts = inspect_parts(run.folder, name)
    # The recorder's own names go first, so that of a part and its copy it is the copy that is left out.
    for file in sorted(parts, key=lambda file: schema.part_origin(file) is None):
        part = parts[file]
        if part.damage:
            table.faults.append(f"Left out {name}/{file.name}, which is damaged ({part.damage}). Copy it again.")
        elif original := _repeated(file, part, holder):
            if schema.part_origin(file):
                raise InputError(
                    f"{file} repeats steps of {original.name}, as when a run is copied over its state from before a "
                    "resume. Copy it again, into an empty folder."
                )
            table.faults.append(f"Left out {name}/{file.name}, which repeats rows of {original.name}. Remove it.")
        else:
            table.parts[file] = part
            for rank, steps in part.steps.items():
                holder[rank].update(dict.fromkeys(steps, file))
                if name in BY_WRITER:
                    shared = {rank}  # These tables have every step, and a set for each would be slow.
                    table.ranks_by_step.update(dict.fromkeys(steps, shared))
                elif not part.only_pauses:
                    for step in steps:
                        table.ranks_by_step[step].add(rank)
    if len(table.faults) > 3:
        table.faults[3:] = [f"Left out {counted(len(table.faults) - 3, 'more part')} of {name} likewise."]
    return table


def _repeated(file: Path, part: ParquetPart, holder: dict[int, dict[int, Path]]) -> Path | None:
    """An earlier part that holds rows of this one."""
    shared = {holder[rank][step]: step for rank, steps in part.steps.items() for step in holder[rank].keys() & steps}
    return next((earlier for earlier, step in shared.items() if share_a_row(earlier, file, step)), None)


def _find_missing_steps(run: Run, tables: dict[str, VerifiedTable]) -> None:
    """A step that one table holds, or that run.json says was trained, belongs in the others too."""
    sampled = {step for name in _SAMPLED for step in tables[name].ranks_by_step}
    trained = {*tables["metrics"].ranks_by_step, *tables["load"].ranks_by_step, *sampled}
    if run.last_step and trained:
        trained.update(range(1 if run.config else max(trained), run.last_step + 1))
    every, newest = run.record.timing_every, run.segments[-1].first_step

    def is_due(step: int) -> bool:
        return step % every == 0 and step % schema.sample_interval(step, every, run.ranks) == 0

    due = sampled | {step for step in trained if every and step >= newest and is_due(step)}
    for name, expected in (("metrics", trained), ("load", trained), ("timing", due), ("dispatch", due)):
        held = tables[name].ranks_by_step
        # Our trainer writes every table. Another loop need not, and may time or route in only some of its steps.
        if not run.config:
            expected = {step for step in expected if held and step > max(held)} if name in _SAMPLED else expected
        absent_by_design = not run.config or (name in ("load", "dispatch") and not run.routing.num_experts)
        if (missing := expected - held.keys()) and (held or not absent_by_design):
            tables[name].faults.append(
                f"`{name}` lacks {named('step', missing)} of this run, as when a disk was full or files "
                "were lost. Figures are of the steps that it holds."
            )


def _keep_whole_steps(run: Run, name: str, tables: dict[str, VerifiedTable]) -> None:
    """Leave out the steps that some rank lacks. If that is all of them, keep what still stands on its own."""
    table = tables[name]
    writers: dict[int, set[int]] = defaultdict(set)  # By the first step of each segment.
    for step, ranks in table.ranks_by_step.items():
        writers[run.segment_at(step).first_step] |= ranks
    lacking = {}
    for step, ranks in table.ranks_by_step.items():
        if missing := _expected_ranks(run, name, step, tables, writers) - ranks:
            lacking[step] = missing
    if name == "dispatch" and lacking and len(lacking) == len(table.ranks_by_step):
        # A rank may have routed no token. Then the others' assignments add up to the step's.
        step = min(lacking)
        if count_assignments(table.parts, step) == count_assignments(tables["load"].parts, step):
            return
    whole = table.ranks_by_step.keys() - lacking.keys()
    if run.status == "running" and whole:
        table.condition = f"step <= {max(whole)}"
        lacking = {step: ranks for step, ranks in lacking.items() if step < max(whole)}
    if not lacking:
        return
    ranks = set().union(*lacking.values())
    fault = f"`{name}` lacks {named('rank', ranks)}"
    if whole:
        table.condition += f" AND step NOT IN {sql_list(lacking)}"
        fault += f" in {named('step', lacking)}, so figures are of the other steps."
    elif name == "timing":
        fault += ". Figures are of the other ranks alone, and what the missing ones cost the step cannot be seen."
    else:
        # An all-to-all that lacks a member has no true count, but the other groups' counts stand.
        groups = {run.segment_at(step).ep_group(rank) for step, missing in lacking.items() for rank in missing}
        kept = {run.segment_at(step).ep_group(rank) for step in lacking for rank in table.ranks_by_step[step]} - groups
        routed_by_token = set().union(*tables["routing"].ranks_by_step.values())
        for affected in [table] if ranks <= routed_by_token else [table, tables["routing"]]:
            affected.condition += f" AND ep_group NOT IN {sql_list(groups)}"
            affected.parts = affected.parts if kept else {}
        if kept:
            fault += f". Counts are of the {counted(len(kept), 'whole expert-parallel group')} alone."
        else:
            fault += ", so no expert-parallel group's counts are whole."
    if run.status == "finished":
        table.faults.append(f"{fault} Copy the run again, from every node's disk.")
    else:
        table.faults.append(f"{fault} The job may not have written them. If it did, copy every node's part of the run.")


def _expected_ranks(
    run: Run, name: str, step: int, tables: dict[str, VerifiedTable], writers: dict[int, set[int]]
) -> set[int]:
    segment = run.segment_at(step)
    everyone = {rank for rank in range(segment.ranks or 0) if step < segment.absent_from.get(rank, math.inf)}
    if name == "timing":
        return everyone
    # A pipeline stage with only dense layers routes in no step. One that left no timing either is missing.
    stages = {segment.pipeline_stage(rank) for rank in writers[segment.first_step]}
    timed = tables["timing"].ranks_by_step.get(step) or everyone
    return {rank for rank in everyone if segment.pipeline_stage(rank) in stages or rank not in timed}


def sql_list(numbers: Iterable[int]) -> str:
    return f"({', '.join(map(str, sorted(numbers)))})"
