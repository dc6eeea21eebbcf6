"""Questions about time."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from moescope.analysis.report import Report
from moescope.cli.options import (
    Format,
    FormatOption,
    LayerOption,
    OutOption,
    RankOption,
    SourceArgument,
    StepOption,
    TopOption,
)
from moescope.cli.output import emit, emit_kept, open_source, selection


def kernels(
    source: SourceArgument,
    top: TopOption = 20,
    by: Annotated[
        Literal["kernel", "class", "stage", "layer", "rank", "stream"] | None,
        typer.Option(help="Group them, and add share, median and p99."),
    ] = None,
    match: Annotated[str, typer.Option(metavar="TEXT", help="Only kernels whose name holds this.")] = "",
    step: StepOption = None,
    rank: RankOption = None,
    layer: LayerOption = None,
    format: FormatOption = Format.table,
    out: OutOption = None,
) -> None:
    """Rank kernels by their total time."""

    def ask() -> Report:
        from moescope.analysis.timeline.kernels import heavy_kernels

        return heavy_kernels(open_source(source), selection(step, rank, layer), top, by, match)

    emit_kept(source, (step, rank, layer, top, by, match), ask, format, out)


def ranges(
    source: SourceArgument,
    top: TopOption = 20,
    operators: Annotated[bool, typer.Option("--operators", help="Rank PyTorch's operators instead.")] = False,
    step: StepOption = None,
    rank: RankOption = None,
    layer: LayerOption = None,
    format: FormatOption = Format.table,
    out: OutOption = None,
) -> None:
    """GPU time under each NVTX range or annotation."""

    def ask() -> Report:
        from moescope.analysis.timeline.ranges import range_times

        return range_times(open_source(source), selection(step, rank, layer), top, operators)

    emit_kept(source, (step, rank, layer, top, operators), ask, format, out)


def breakdown(
    source: SourceArgument,
    by: Annotated[Literal["rank", "step", "collective"], typer.Option(help="What a row is.")] = "rank",
    step: StepOption = None,
    rank: RankOption = None,
    layer: LayerOption = None,
    format: FormatOption = Format.table,
    out: OutOption = None,
) -> None:
    """Compute, exposed communication and idle time, each split by cause."""

    def ask() -> Report:
        from moescope.analysis.timeline.breakdown import breakdown

        return breakdown(open_source(source), selection(step, rank, layer), by)

    emit_kept(source, (step, rank, layer, by), ask, format, out)


def stages(
    source: SourceArgument,
    by: Annotated[
        str, typer.Option(metavar="KEYS", help="Some of step, rank, microbatch, layer, stage and phase, with commas.")
    ] = "layer,stage,phase",
    step: StepOption = None,
    rank: RankOption = None,
    layer: LayerOption = None,
    format: FormatOption = Format.table,
    out: OutOption = None,
) -> None:
    """Time by layer, stage and phase, hidden communication, and the pipeline bubble."""
    from moescope.analysis.timeline.stages import stage_times

    keys = [key.strip().lower() for key in by.split(",")]
    emit(stage_times(open_source(source), selection(step, rank, layer), keys), format, out)


def stragglers(
    source: SourceArgument,
    by: Annotated[Literal["rank", "collective"], typer.Option(help="What a row is.")] = "rank",
    top: TopOption = 20,
    step: StepOption = None,
    rank: RankOption = None,
    layer: LayerOption = None,
    format: FormatOption = Format.table,
    out: OutOption = None,
) -> None:
    """Which rank reaches collectives last, and what that costs the others."""
    from moescope.analysis.timeline.stragglers import stragglers

    emit(stragglers(open_source(source), selection(step, rank, layer), by, top), format, out)


def critical_path(
    source: SourceArgument,
    by: Annotated[
        Literal["name", "kind", "stage", "rank", "event"], typer.Option(help="What a row is; `event` lists the chain.")
    ] = "name",
    top: TopOption = 20,
    step: StepOption = None,
    rank: RankOption = None,
    layer: LayerOption = None,
    format: FormatOption = Format.table,
    out: OutOption = None,
) -> None:
    """The kernels, launches and waits that set the step's length."""
    from moescope.analysis.timeline.critical_path import critical_path

    emit(critical_path(open_source(source), selection(step, rank, layer), by, top), format, out)


def roofline(
    source: SourceArgument,
    by: Annotated[Literal["operator", "stage"] | None, typer.Option(help="What a row is; for a run, a stage.")] = None,
    top: TopOption = 20,
    device: Annotated[str | None, typer.Option(metavar="NAME", help="Whose peaks to use, such as H100.")] = None,
    peak_tflops: Annotated[float | None, typer.Option(min=0, help="The peak TFLOP/s, for any device.")] = None,
    peak_gb_s: Annotated[float | None, typer.Option(min=0, help="The peak memory bandwidth.")] = None,
    step: StepOption = None,
    rank: RankOption = None,
    layer: LayerOption = None,
    format: FormatOption = Format.table,
    out: OutOption = None,
) -> None:
    """Achieved FLOP/s and bytes/s against the device's peaks, and a run's MFU."""
    from moescope.analysis.timeline.roofline import roofline

    where = selection(step, rank, layer)
    emit(roofline(open_source(source), where, by, top, device, peak_tflops, peak_gb_s), format, out)


def summary(
    source: SourceArgument, step: StepOption = None, format: FormatOption = Format.table, out: OutOption = None
) -> None:
    """Device, mesh, step time, tokens a second and MFU."""
    from moescope.analysis.timeline.steps import summary

    emit(summary(open_source(source), selection(step)), format, out)


def diff(
    a: Annotated[Path, typer.Argument(metavar="A", help="The source before a change.")],
    b: Annotated[Path, typer.Argument(metavar="B", help="The source after it.")],
    by: Annotated[
        Literal["step", "stage", "range", "kernel"] | None, typer.Option(help="Only this kind of row.")
    ] = None,
    top: Annotated[int, typer.Option(min=0, metavar="N", help="How many rows of each kind; 0 is all.")] = 10,
    fail_above: Annotated[
        float | None, typer.Option(metavar="PCT", help="FAIL if the step is slower by more than this and than noise.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Compare them even if they are unlike.")] = False,
    step: StepOption = None,
    rank: RankOption = None,
    layer: LayerOption = None,
    format: FormatOption = Format.table,
    out: OutOption = None,
) -> None:
    """What got faster or slower, appeared or vanished."""
    from moescope.analysis.timeline.diff import diff

    emit(diff(open_source(a), open_source(b), selection(step, rank, layer), by, top, fail_above, force), format, out)


def timeline(
    source: SourceArgument,
    from_ms: Annotated[float, typer.Option(help="Where the window starts, from the selection's start.")] = 0,
    to_ms: Annotated[float | None, typer.Option(help="Where it ends.")] = None,
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="Merge neighbours to stay near this many rows.")] = 200,
    step: StepOption = None,
    rank: RankOption = None,
    layer: LayerOption = None,
    format: FormatOption = Format.table,
    out: OutOption = None,
) -> None:
    """What ran when, on each rank and stream."""
    from moescope.analysis.timeline.window import window

    emit(window(open_source(source), selection(step, rank, layer), from_ms, to_ms, limit), format, out)


def perfetto(
    source: SourceArgument,
    to: Annotated[Path, typer.Option(metavar="FILE", help="The trace to write: .json or .json.gz.")],
    step: StepOption = None,
    rank: RankOption = None,
    layer: LayerOption = None,
    format: FormatOption = Format.table,
    out: OutOption = None,
) -> None:
    """Export a selection as a trace that Perfetto opens."""
    from moescope.analysis.timeline.perfetto import export_perfetto

    emit(export_perfetto(open_source(source), to, selection(step, rank, layer)), format, out)


def sql(
    source: SourceArgument,
    query: Annotated[
        str | None, typer.Argument(help="A read-only DuckDB query. Without one, list the columns.")
    ] = None,
    format: FormatOption = Format.table,
    out: OutOption = None,
) -> None:
    """Run any read-only query over the tables."""
    from moescope.analysis.explore.sql import run_sql, schema

    emit(schema(open_source(source)) if query is None else run_sql(open_source(source), query), format, out)
