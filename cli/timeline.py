"""Questions about time."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from moescope.analysis.report import Report
from moescope.analysis.selection import Selection
from moescope.cli.options import (
    TopOption,
)
from moescope.cli.question import OpenSource, SourceA, SourceB, question


@question(captures=True, keep=True)
def kernels(
    source: OpenSource,
    where: Selection,
    top: TopOption = 20,
    by: Annotated[
        Literal["kernel", "class", "stage", "layer", "rank", "stream"] | None,
        typer.Option(help="Group them, and add share, median and p99."),
    ] = None,
    match: Annotated[str, typer.Option(metavar="TEXT", help="Only kernels whose name holds this.")] = "",
) -> Report:
    """Rank kernels by their total time."""
    from moescope.analysis.timeline.kernels import heavy_kernels

    return heavy_kernels(source, where, top, by, match)


@question(captures=True, keep=True)
def ranges(
    source: OpenSource,
    where: Selection,
    top: TopOption = 20,
    operators: Annotated[bool, typer.Option("--operators", help="Rank PyTorch's operators instead.")] = False,
) -> Report:
    """GPU time under each NVTX range or annotation."""
    from moescope.analysis.timeline.ranges import range_times

    return range_times(source, where, top, operators)


@question(captures=True, keep=True)
def breakdown(
    source: OpenSource,
    where: Selection,
    by: Annotated[Literal["rank", "step", "collective", "host"], typer.Option(help="What a row is.")] = "rank",
) -> Report:
    """Compute, exposed communication and idle time, each split by cause."""
    from moescope.analysis.timeline.breakdown import breakdown

    return breakdown(source, where, by)


@question(captures=True)
def stages(
    source: OpenSource,
    where: Selection,
    by: Annotated[
        str, typer.Option(metavar="KEYS", help="Some of step, rank, microbatch, layer, stage and phase, with commas.")
    ] = "layer,stage,phase",
) -> Report:
    """Time by layer, stage and phase, hidden communication, and the pipeline bubble."""
    from moescope.analysis.timeline.stages import stage_times

    keys = [key.strip().lower() for key in by.split(",")]
    return stage_times(source, where, keys)


@question(captures=True)
def stragglers(
    source: OpenSource,
    where: Selection,
    by: Annotated[
        Literal["rank", "collective", "machine"],
        typer.Option(help="What a row is; `machine` gives each rank's readings."),
    ] = "rank",
    top: TopOption = 20,
) -> Report:
    """Which rank reaches collectives last, and what that costs the others."""
    from moescope.analysis.timeline.readings import machine_readings
    from moescope.analysis.timeline.stragglers import stragglers

    return machine_readings(source, where) if by == "machine" else stragglers(source, where, by, top)


@question(captures=True)
def critical_path(
    source: OpenSource,
    where: Selection,
    by: Annotated[
        Literal["name", "kind", "stage", "rank", "event"], typer.Option(help="What a row is; `event` lists the chain.")
    ] = "name",
    top: TopOption = 20,
) -> Report:
    """The kernels, launches and waits that set the step's length."""
    from moescope.analysis.timeline.critical_path import critical_path

    return critical_path(source, where, by, top)


@question(captures=True)
def roofline(
    source: OpenSource,
    where: Selection,
    by: Annotated[Literal["operator", "stage"] | None, typer.Option(help="What a row is; for a run, a stage.")] = None,
    top: TopOption = 20,
    device: Annotated[str | None, typer.Option(metavar="NAME", help="Whose peaks to use, such as H100.")] = None,
    peak_tflops: Annotated[float | None, typer.Option(min=0, help="The peak TFLOP/s, for any device.")] = None,
    peak_gb_s: Annotated[float | None, typer.Option(min=0, help="The peak memory bandwidth.")] = None,
) -> Report:
    """Achieved FLOP/s and bytes/s against the device's peaks, and a run's MFU."""
    from moescope.analysis.timeline.roofline import roofline

    return roofline(source, where, by, top, device, peak_tflops, peak_gb_s)


@question(select=["step"])
def summary(source: OpenSource, where: Selection) -> Report:
    """Device, mesh, step time, tokens/s and MFU."""
    from moescope.analysis.timeline.steps import summary

    return summary(source, where)


@question(captures=True)
def diff(
    a: SourceA,
    b: SourceB,
    where: Selection,
    by: Annotated[
        Literal["step", "stage", "range", "kernel"] | None, typer.Option(help="Only this kind of row.")
    ] = None,
    top: Annotated[int, typer.Option(min=0, metavar="N", help="How many rows of each kind; 0 is all.")] = 10,
    fail_above: Annotated[
        float | None, typer.Option(metavar="PCT", help="FAIL if the step is slower by more than this and than noise.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Compare them even if they are unlike.")] = False,
) -> Report:
    """What got faster or slower, appeared or vanished."""
    from moescope.analysis.timeline.diff import diff

    return diff(a, b, where, by, top, fail_above, force)


@question(captures=True)
def timeline(
    source: OpenSource,
    where: Selection,
    from_ms: Annotated[float, typer.Option(help="Where the window starts, from the start of the chosen steps.")] = 0,
    to_ms: Annotated[float | None, typer.Option(help="Where it ends.")] = None,
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="Merge neighbours to stay near this many rows.")] = 200,
    most_ranks: Annotated[
        int, typer.Option(min=0, metavar="N", help="Show so many ranks, those that delayed the step; 0 is all.")
    ] = 0,
) -> Report:
    """What ran when, on each rank and stream."""
    from moescope.analysis.timeline.window import window

    return window(source, where, from_ms, to_ms, limit, most_ranks)


@question(captures=True)
def perfetto(
    source: OpenSource,
    where: Selection,
    to: Annotated[Path, typer.Option(metavar="FILE", help="The trace to write: .json or .json.gz.")],
) -> Report:
    """Export a selection as a trace that Perfetto opens."""
    from moescope.analysis.timeline.perfetto import export_perfetto

    return export_perfetto(source, to, where)


@question(captures=True)
def sql(
    source: OpenSource,
    query: Annotated[
        str | None, typer.Argument(help="A read-only DuckDB query. Without one, list the columns.")
    ] = None,
) -> Report:
    """Run any read-only query over the tables."""
    from moescope.analysis.explore.sql import run_sql, schema

    return schema(source) if query is None else run_sql(source, query)
