"""Measure two sources in units of equal work, for `diff`: steps, or else whole captures, repeats or single calls."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa

from moescope.analysis.selection import Selection
from moescope.analysis.sources.columns import fetch
from moescope.analysis.sources.database import connect, literal
from moescope.analysis.sources.source import Source, Subquery
from moescope.analysis.timeline import repeats
from moescope.analysis.timeline.stages import has_stages, stage_work
from moescope.analysis.timeline.steps import step_times
from moescope.planning.errors import CannotAnswer

By = Literal["step", "stage", "range", "kernel"]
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


def marks_steps(source: Source) -> bool:
    return source.has("metrics") or source.has("steps")


def by_step(a: Source, b: Source, where: Selection, kinds: list[By]) -> PairedSamples:
    sides = []
    notes: list[str] = []
    for source in (a, b):
        timed = step_times(source, where)
        # Steps that were asked for by number count, steady or not.
        steps = timed.table if where.step is not None else timed.table.filter(timed.table["steady"])
        if not steps.num_rows:
            raise CannotAnswer(f"{' '.join(timed.notes)} That leaves no step. Record more, or give --step.")
        numbers = steps["step"].to_pylist()
        parts = (_per_step(source, where, kind, numbers) for kind in kinds)
        sides.append([_whole("step", steps["time_ms"].to_numpy()), *filter(None, parts)])
        notes += timed.notes if where.step is None else ()
    in_a, in_b = (side[0].table["count"][0].as_py() for side in sides)
    about = f"Times are per step on {a.device}: the mean of {in_a} step(s) in A and {in_b} in B."
    return PairedSamples(sides[0], sides[1], True, [about, *notes])


def without_steps(a: Source, b: Source, where: Selection, kinds: list[By]) -> PairedSamples:
    kernels = [_kernels(source, where) for source in (a, b)]
    spans = [_whole("capture", np.array([_span_ms(source, where)])) for source in (a, b)]
    calls = [repeats.sums_by_name(table, np.ones(len(table))) for table in kernels]
    if calls[0] == calls[1]:
        sides = [
            [span, *filter(None, (_per_capture(source, where, kind) for kind in kinds))]
            for source, span in zip((a, b), spans, strict=True)
        ]
        about = f"Times are of the whole captures on {a.device}, which mark no steps and run each kernel equally often."
        return PairedSamples(sides[0], sides[1], True, [about])

    found = repeats.find(*kernels)
    sides = []
    for index, source in enumerate((a, b)):
        if found:
            side = [_whole("repeat", found[index].durations_ns.mean(axis=0) / 1e6)]
            side += [_per_repeat(kernels[index], found[index], kind) for kind in kinds if kind != "range"]
            side += [_per_call(source, where, kind) for kind in kinds if kind == "range"]
        else:
            side = [spans[index], *(_per_call(source, where, kind) for kind in kinds if kind != "stage")]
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


def _work(source: Source, where: Selection, kind: By) -> Subquery | None:
    """A query with `rank`, `step`, `name` and `ns` for each piece of work."""
    if kind == "stage":
        if not has_stages(source):
            return None
        work, _ = stage_work(source, where)
        named = f"SELECT rank, step, concat_ws(' ', stage, phase) AS name, adds_ns AS ns FROM ({work})"
        return Subquery(work.tables, f"{named} WHERE stage IS NOT NULL AND adds_ns IS NOT NULL")
    if not source.contents.traces:
        return None
    if kind == "range":
        ns = "gpu_ns" if source.on_gpu else "end_ns - start_ns"
        unmarked = "marks IS NULL AND NOT name LIKE 'rank=%'"
        return Subquery(["ranges"], f"SELECT rank, step, name, {ns} AS ns FROM ranges WHERE {unmarked}")
    ns, table = ("end_ns - start_ns", "kernels") if source.on_gpu else ("self_ns", "operators")
    return Subquery([table], f"SELECT rank, step, name, {ns} AS ns FROM {table}")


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


def _per_step(source: Source, where: Selection, kind: By, steps: list[int]) -> Samples | None:
    if (work := _work(source, where, kind)) is None:
        return None
    # A run's capture is of a step that is not steady.
    from_capture = source.has("timing") and source.on_gpu if kind == "stage" else source.has("metrics")
    tables, chosen = [*work.tables], f"step IN (SELECT unnest({literal(steps)}))"
    if from_capture and source.has("steps"):
        tables, chosen = [*tables, "steps"], "step IN (SELECT step FROM steps WHERE whole)"
    elif from_capture:
        return None
    try:
        table = source.query(tables, _sums(f"FROM ({work}) WHERE {chosen}", "step"), where)
    except CannotAnswer:  # The selection is of steps that this record does not hold.
        return None
    return Samples(kind, "step", table) if table.num_rows else None


def _per_capture(source: Source, where: Selection, kind: By) -> Samples | None:
    if (work := _work(source, where, kind)) is None:
        return None
    table = source.query(work.tables, _sums(f"SELECT *, 0 AS whole FROM ({work})", "whole"), where)
    return Samples(kind, "capture", table) if table.num_rows else None


def _per_repeat(kernels: pa.Table, found: repeats.Repeats, kind: By) -> Samples:
    name = "name" if kind == "kernel" else "concat_ws(' ', stage, phase)"
    rows = f"SELECT rank, repeat, {name} AS name, ns FROM kernels WHERE repeat >= 0"
    with connect() as db:
        db.register("kernels", kernels.append_column("repeat", pa.array(found.numbers)))
        table = db.sql(_sums(rows if kind == "kernel" else f"{rows} AND stage IS NOT NULL", "repeat")).to_arrow_table()
    return Samples(kind, "repeat", table)


def _per_call(source: Source, where: Selection, kind: By) -> Samples:
    work = _work(source, where, kind)
    assert work is not None  # A capture has ranges and kernels.
    # The kernels of a capture's last ranges may have run after its end.
    sql = f"""
        SELECT name, count(*) AS count, sum(ns) / 1e6 AS ms, sum((ns / 1e6) ** 2) AS squares,
               count(*)::DOUBLE AS instances
        FROM ({work}) WHERE ns > 0 GROUP BY name"""
    return Samples(kind, "call", source.query(work.tables, sql, where))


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
        columns = f"rank, name, stage, phase, start_ns, {ns} AS ns"
        kernels = fetch(db, f"SELECT {columns} FROM {table} WHERE {chosen} ORDER BY rank, {launch}, start_ns")
    if not kernels.num_rows:
        raise source.lacks("GPU kernels, only copies", "capture a stretch in which the job computes")
    return kernels


def _span_ms(source: Source, where: Selection) -> float:
    table = "activity" if source.on_gpu else "operators"
    spans = f"SELECT max(end_ns) - min(start_ns) AS span FROM {table} GROUP BY rank"
    return source.query(table, f"SELECT max(span) / 1e6 AS ms FROM ({spans})", where)["ms"][0].as_py()
