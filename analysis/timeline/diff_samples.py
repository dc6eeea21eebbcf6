"""Measure two sources in units of equal work, for `diff`: steps, or else whole captures, repeats or single calls."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
import pyarrow as pa

from moescope.analysis.report import Note, counted
from moescope.analysis.selection import Selection, spans_text
from moescope.analysis.sources.columns import fetch
from moescope.analysis.sources.source import Source
from moescope.analysis.step.pieces import query
from moescope.analysis.step.step import choose_record
from moescope.analysis.step.times import capture_times
from moescope.analysis.timeline import repeats
from moescope.analysis.timeline.stages import has_stages, stage_work
from moescope.analysis.timeline.steps import selected_times
from moescope.planning.errors import CannotAnswer

By = Literal["step", "idle", "stage", "range", "kernel"]
SCHEMA = pa.schema(
    {"name": pa.string(), "count": pa.int64(), "ms": pa.float64(), "squares": pa.float64(), "instances": pa.float64()}
)


@dataclass(frozen=True, slots=True)
class Samples:
    """For each name: over `count` units of work, the sum of its times in `ms`, of their `squares`, and `instances`."""

    kind: str
    per: str  # The unit of work: step, capture, repeat or call.
    table: pa.Table


@dataclass(frozen=True, slots=True)
class PairedSamples:
    """Both sources' samples, each list led by those of the whole unit."""

    a: list[Samples]
    b: list[Samples]
    equal_work: bool
    notes: list[str]
    steps: list[list[int]] = field(default_factory=list)  # Of each source, where they mark any.


def marks_steps(source: Source) -> bool:
    return source.has("metrics") or source.has("steps")


def by_step(a: Source, b: Source, where: Selection, kinds: list[By]) -> PairedSamples:
    sides, steps, notes = [], [], []
    for source in (a, b):
        times = selected_times(source, where)
        if where.step is None:  # Steps that were asked for by number count, steady or not.
            if not times.is_steady.any():
                fact = f"{source.path} has no step that is past start-up. Record more."
                raise CannotAnswer(Note(fact, "step", "Or choose some with {}."))
            times = times.judged()
        steps.append(times.step.tolist())
        parts = (_per_step(source, where, kind) for kind in kinds)
        sides.append([_whole("step", times.own_ms), *filter(None, parts)])
        notes += [_of_source(source, note) for note in times.notes]
    about = (
        f"Times are per step on {a.device}: the mean of {counted(len(steps[0]), 'step')} in A and {len(steps[1])} in B."
    )
    return PairedSamples(sides[0], sides[1], True, [about, *notes], steps)


def _of_source(source: Source, note: str) -> str:
    if isinstance(note, Note):
        return Note(f"{source.path}: {note.fact}", note.option, note.advice)
    return f"{source.path}: {note}"


def without_steps(a: Source, b: Source, where: Selection, kinds: list[By]) -> PairedSamples:
    kernels = [_kernels(source, where) for source in (a, b)]
    spans = [_whole("capture", np.array([capture_times(source).ms.sum()])) for source in (a, b)]
    calls = [repeats.sums_by_name(table, np.ones(len(table))) for table in kernels]
    if calls[0] == calls[1]:
        sides = [
            [span, *filter(None, (_per_unit(source, where, kind, "capture") for kind in kinds))]
            for source, span in zip((a, b), spans, strict=True)
        ]
        about = f"Times are of the whole captures on {a.device}, which mark no steps and run each kernel equally often."
        return PairedSamples(sides[0], sides[1], True, [about])

    found = repeats.find(*kernels)
    sides = []
    for index, source in enumerate((a, b)):
        if found:
            side = [_whole("repeat", found[index].durations_ns.mean(axis=0) / 1e6)]
            side += [
                _per_repeat(kernels[index], found[index], kind)
                for kind in kinds
                if kind != "range" and (source.on_gpu or kind != "idle")
            ]
            side += [_per_call(source, where, kind) for kind in kinds if kind == "range"]
        else:
            side = [spans[index], *(_per_call(source, where, kind) for kind in kinds if kind in ("range", "kernel"))]
        sides.append([samples for samples in side if samples.table.num_rows])
    if found:
        in_a, in_b = (f"{side.durations_ns.shape[1]} ({side.covered:.0%} of its time)" for side in found)
        marker = found[0].marker.removeprefix("void ").partition("<")[0][:60]
        about = (
            f"The captures mark no steps, so times on {a.device} are per repeat, from one {marker} to the next: the "
            f"mean of {in_a} in A and {in_b} in B. Ranges are timed per call."
        )
    else:
        about = (
            f"The captures mark no steps and repeat nothing alike, so their lengths say nothing of speed and get no "
            f"verdict. Kernels and ranges are timed per call on {a.device}."
        )
    return PairedSamples(sides[0], sides[1], found is not None, [about])


def _whole(unit: str, times_ms: np.ndarray) -> Samples:
    row = [unit, len(times_ms), times_ms.sum(), np.square(times_ms).sum(), len(times_ms)]
    return Samples(unit, unit, pa.table([[value] for value in row], schema=SCHEMA))


def _pieces(source: Source, kind: By) -> tuple[str, str] | None:
    """A table of a capture, and a query for its pieces' `rank`, `step`, `name` and `ns`."""
    if not source.contents.traces:
        return None
    if kind == "range":
        ns = "gpu_ns" if source.on_gpu else "end_ns - start_ns"
        return (
            "ranges",
            f"SELECT rank, step, name, {ns} AS ns FROM ranges WHERE marks IS NULL AND NOT name LIKE 'rank=%'",
        )
    ns, table = ("end_ns - start_ns", "kernels") if source.on_gpu else ("self_ns", "operators")
    return table, f"SELECT rank, step, name, {ns} AS ns FROM {table}"


def _sums(rows: str, unit: str) -> str:
    """SQL for the samples of the mean rank. A name that a unit lacks took no time in it."""
    return f"""
        WITH chosen AS ({rows}),
             size AS (SELECT greatest(count(DISTINCT rank), 1) AS ranks, greatest(count(DISTINCT {unit}), 1) AS units
                      FROM chosen)
        SELECT name, units AS count, sum(ms) AS ms, sum(ms * ms) AS squares, sum(instances) AS instances
        FROM (SELECT name, units, sum(ns) / 1e6 / ranks AS ms, count(*) / ranks AS instances
              FROM chosen, size GROUP BY name, {unit}, ranks, units)
        GROUP BY name, units"""


def _per_step(source: Source, where: Selection, kind: By) -> Samples | None:
    is_timed = kind in ("stage", "idle") and choose_record(source, where) == "timing"
    if not is_timed and where.step is None:
        if not (source.contents.traces and source.has("steps")):
            return None
        where = replace(where, step=spans_text(capture_times(source).judged().step.tolist()))
    with suppress(CannotAnswer):  # The selection is of steps that this record does not hold.
        return _per_unit(source, where, kind, "step", is_timed)
    return None


def _per_unit(source: Source, where: Selection, kind: By, per: str, is_timed: bool = False) -> Samples | None:
    unit = "step" if per == "step" else "0 * rank"
    if is_timed or (kind == "stage" and has_stages(source)) or (kind == "idle" and source.on_gpu):
        rows = f"""SELECT rank, step, concat_ws(' ', stage, phase) AS name, adds_ns AS ns FROM work
                   WHERE adds_ns IS NOT NULL AND kind <> 'apart' AND (kind = 'untimed') = {kind == "idle"}"""
        table = query(_sums(rows, unit), work=stage_work(source, where)[0])
    elif kind in ("range", "kernel") and (pieces := _pieces(source, kind)):
        table = source.query(pieces[0], _sums(pieces[1], unit), where)
    else:
        return None
    return Samples(kind, per, table) if table.num_rows else None


def _per_repeat(kernels: pa.Table, found: repeats.Repeats, kind: By) -> Samples:
    columns = {"kernel": "name, ns", "idle": "'idle' AS name, idle_ns AS ns"}
    rows = f"""SELECT rank, repeat, {columns.get(kind, "concat_ws(' ', stage, phase) AS name, ns")} FROM kernels
               WHERE repeat >= 0 AND (stage IS NOT NULL OR {kind != "stage"})"""
    return Samples(
        kind, "repeat", query(_sums(rows, "repeat"), kernels=kernels.append_column("repeat", [found.numbers]))
    )


def _per_call(source: Source, where: Selection, kind: By) -> Samples:
    pieces = _pieces(source, kind)
    assert pieces is not None  # A capture has ranges and kernels.
    # The kernels of a capture's last ranges may have run after its end.
    sql = f"""
        SELECT name, count(*) AS count, sum(ns) / 1e6 AS ms, sum((ns / 1e6) ** 2) AS squares,
               count(*)::DOUBLE AS instances
        FROM ({pieces[1]}) WHERE ns > 0 GROUP BY name"""
    return Samples(kind, "call", source.query(pieces[0], sql, where))


def _kernels(source: Source, where: Selection) -> pa.Table:
    """In order of rank and launch. On a CPU, operators stand for them."""
    if not (source.on_gpu or source.has("operators")):
        raise source.lacks("step times or captured kernels", "train with moescope, or capture the job")
    if source.on_gpu:
        table, ns, launch = "activity", "end_ns - start_ns", "coalesce(launch_start_ns, start_ns)"
        chosen = "rank IS NOT NULL AND kind IN ('kernel', 'graph')"
    else:
        table, ns, launch, chosen = "operators", "self_ns", "start_ns", "rank IS NOT NULL"
    with source.open([table], where) as db:
        columns = f"rank, name, stage, phase, start_ns, {ns} AS ns, {'idle_ns' if source.on_gpu else '0 AS idle_ns'}"
        kernels = fetch(db, f"SELECT {columns} FROM {table} WHERE {chosen} ORDER BY rank, {launch}, start_ns")
    if not kernels.num_rows:
        raise source.lacks("GPU kernels, only copies", "capture a stretch in which the job computes")
    return kernels
