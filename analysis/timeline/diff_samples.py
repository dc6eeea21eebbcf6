"""Measure two sources in units of equal work, for `diff`: steps, or else whole captures, repeats or single calls."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Literal, NamedTuple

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
# A name that a unit of work lacks took no time in it.
_OF_MEAN_RANK = """
    WITH chosen AS ({rows}),
    size AS (
        SELECT greatest(count(DISTINCT rank), 1) AS ranks, greatest(count(DISTINCT {unit}), 1) AS units FROM chosen),
    by_unit AS (
        SELECT name, units, sum(ns) / 1e6 / ranks AS ms, count(*) / ranks AS instances
        FROM chosen, size GROUP BY name, {unit}, ranks, units)
    SELECT '{kind}' AS kind, '{per}' AS per, name, units AS count, sum(ms) AS ms, sum(ms * ms) AS squares,
           sum(instances) AS instances
    FROM by_unit GROUP BY name, units"""
# The kernels of a capture's last ranges may have run after its end.
_OF_CALLS = """
    SELECT '{kind}' AS kind, 'call' AS per, name, count(*) AS count, sum(ns) / 1e6 AS ms,
           sum((ns / 1e6) ** 2) AS squares, count(*)::DOUBLE AS instances
    FROM ({rows}) WHERE ns > 0 GROUP BY name"""


class Samples(NamedTuple):
    """For each `kind` and `name`, over `count` units of work: the sum of its `ms`, their `squares`, and `instances`.

    The unit is `per`: a step, capture, repeat or call. Each source's tables are led by that of the whole unit.
    """

    sides: list[list[pa.Table]]
    equal_work: bool
    notes: list[str]
    steps: list[list[int]] | None = None  # Of each source, where they mark any.


def marks_steps(source: Source) -> bool:
    return source.has("metrics") or source.has("steps")


def by_step(a: Source, b: Source, where: Selection, kinds: list[By]) -> Samples:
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
        sides.append([_whole("step", times.ms), *filter(None, parts)])
        notes += [_of_source(source, note) for note in (*times.warnings, *times.notes)]
    about = (
        f"Times are per step on {a.device}: the mean of {counted(len(steps[0]), 'step')} in A and {len(steps[1])} in B."
    )
    return Samples(sides, True, [about, *notes], steps)


def _of_source(source: Source, note: str) -> str:
    if isinstance(note, Note):
        return Note(f"{source.path}: {note.fact}", note.option, note.advice)
    return f"{source.path}: {note}"


def without_steps(a: Source, b: Source, where: Selection, kinds: list[By]) -> Samples:
    kernels = [_kernels(source, where) for source in (a, b)]
    calls = [repeats.sums_by_name(table, np.ones(len(table))) for table in kernels]
    sides = [[_whole("capture", capture_times(source).ms.sum(keepdims=True))] for source in (a, b)]
    if calls[0] == calls[1]:
        for side, source in zip(sides, (a, b), strict=True):
            side += filter(None, (_per_unit(source, where, kind, "capture") for kind in kinds))
        about = f"Times are of the whole captures on {a.device}, which mark no steps and run each kernel equally often."
        return Samples(sides, True, [about])

    if (found := repeats.find(*kernels)) is None:
        for side, source in zip(sides, (a, b), strict=True):
            side += [_per_call(source, where, kind) for kind in kinds if kind in ("range", "kernel")]
        about = (
            f"The captures mark no steps and repeat nothing alike, so their lengths say nothing of speed and get no "
            f"verdict. Kernels and ranges are timed per call on {a.device}."
        )
        return Samples(sides, False, [about])

    for side, source, table, repeated in zip(sides, (a, b), kernels, found, strict=True):
        side[0] = _whole("repeat", repeated.durations_ns.mean(axis=0) / 1e6)
        side += [_per_repeat(table, repeated, kind) for kind in kinds if kind != "range"]
        side += [_per_call(source, where, "range")] if "range" in kinds else []
    in_a, in_b = (f"{side.durations_ns.shape[1]} ({side.covered:.0%} of its time)" for side in found)
    marker = found[0].marker.removeprefix("void ").partition("<")[0][:60]
    about = (
        f"The captures mark no steps, so times on {a.device} are per repeat, from one {marker} to the next: the "
        f"mean of {in_a} in A and {in_b} in B. Ranges are timed per call."
    )
    return Samples(sides, True, [about])


def _whole(per: str, times_ms: np.ndarray) -> pa.Table:
    sql = _OF_MEAN_RANK.format(rows=f"SELECT *, 0 AS rank, '{per}' AS name FROM units", unit="unit", kind=per, per=per)
    return query(sql, units={"unit": np.arange(len(times_ms)), "ns": 1e6 * times_ms})


def _pieces(source: Source, kind: By) -> tuple[str, str]:
    """A table of a capture, and a query for its pieces' `rank`, `step`, `name` and `ns`."""
    if kind == "range":
        ns = "gpu_ns" if source.on_gpu else "end_ns - start_ns"
        return "ranges", f"SELECT *, {ns} AS ns FROM ranges WHERE marks IS NULL AND NOT name LIKE 'rank=%'"
    ns, table = ("end_ns - start_ns", "kernels") if source.on_gpu else ("self_ns", "operators")
    return table, f"SELECT *, {ns} AS ns FROM {table}"


def _per_step(source: Source, where: Selection, kind: By) -> pa.Table | None:
    is_timed = kind in ("stage", "idle") and choose_record(source, where) == "timing"
    if not is_timed and where.step is None:
        if not (source.contents.traces and source.has("steps")):
            return None
        where = replace(where, step=spans_text(capture_times(source).judged().step.tolist()))
    with suppress(CannotAnswer):  # The selection is of steps that this record does not hold.
        return _per_unit(source, where, kind, "step", is_timed)
    return None


def _per_unit(source: Source, where: Selection, kind: By, per: str, is_timed: bool = False) -> pa.Table | None:
    sums = partial(_OF_MEAN_RANK.format, kind=kind, per=per, unit="step" if per == "step" else "0 * rank")
    if is_timed or (kind == "stage" and has_stages(source)) or (kind == "idle" and source.on_gpu):
        rows = f"""SELECT rank, step, concat_ws(' ', stage, phase) AS name, adds_ns AS ns FROM work
                   WHERE adds_ns IS NOT NULL AND kind <> 'apart' AND (kind = 'untimed') = {kind == "idle"}"""
        return query(sums(rows=rows), work=stage_work(source, where)[0])
    if kind in ("range", "kernel") and source.contents.traces:
        table, rows = _pieces(source, kind)
        return source.query(table, sums(rows=rows), where)
    return None


def _per_repeat(kernels: pa.Table, found: repeats.Repeats, kind: By) -> pa.Table:
    columns = {"kernel": "name, ns", "idle": "'idle' AS name, idle_ns AS ns"}
    rows = f"""SELECT rank, repeat, {columns.get(kind, "concat_ws(' ', stage, phase) AS name, ns")} FROM kernels
               WHERE repeat >= 0 AND (stage IS NOT NULL OR {kind != "stage"})"""
    sql = _OF_MEAN_RANK.format(rows=rows, unit="repeat", kind=kind, per="repeat")
    return query(sql, kernels=kernels.append_column("repeat", [found.numbers]))


def _per_call(source: Source, where: Selection, kind: By) -> pa.Table:
    table, rows = _pieces(source, kind)
    return source.query(table, _OF_CALLS.format(rows=rows, kind=kind), where)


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
