"""The dashboard, the report, and the questions behind those of their figures that no other command gives."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from moescope.cli.options import (
    Format,
    FormatOption,
    LayerOption,
    OutOption,
    RankOption,
    SourceArgument,
    StepOption,
)
from moescope.cli.output import emit, open_source, say, selection


def dashboard(
    sources: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[SOURCE]...", help="Sources, or folders to pick them from; by default, this folder."),
    ] = None,
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, metavar="N", help="By default, the first free one from 8501.")
    ] = None,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Where to listen. Whoever can reach it can read the sources.")
    ] = "127.0.0.1",
    no_browser: Annotated[bool, typer.Option("--no-browser", help="Only print the address.")] = False,
) -> None:
    """Review runs and captures in a browser."""
    from moescope.dashboard.server import serve

    serve(sources or [Path()], port, not no_browser, host)


def report(
    source: SourceArgument,
    out: Annotated[Path, typer.Option(metavar="FILE", help="A page (.html), or Markdown for a pull request (.md).")],
    after: Annotated[
        Path | None, typer.Argument(metavar="[AFTER]", help="The source after a change, to compare SOURCE with.")
    ] = None,
    step: StepOption = None,
    rank: RankOption = None,
    layer: LayerOption = None,
) -> None:
    """Write the findings and figures as one file to send. It opens offline."""
    from moescope.dashboard.report import write_report

    write_report(out, open_source(source), open_source(after) if after else None, selection(step, rank, layer))
    say(f"Wrote {out}.")


def metrics(
    sources: Annotated[list[Path], typer.Argument(metavar="RUN...", help="One run, or several.")],
    buckets: Annotated[
        int, typer.Option(min=0, metavar="N", help="Pool steps into at most this many rows a run; 0 is none.")
    ] = 20,
    step: StepOption = None,
    format: FormatOption = Format.table,
    out: OutOption = None,
) -> None:
    """Loss, gradient norm, learning rate and throughput over the steps."""
    from moescope.analysis.training.curves import curves

    emit(curves([open_source(source) for source in sources], selection(step), buckets), format, out)


def kernel(
    source: SourceArgument,
    name: Annotated[str, typer.Argument(help="The kernel's full name, as `kernels --format csv` gives it.")],
    by: Annotated[Literal["caller", "duration"], typer.Option(help="What a row is.")] = "caller",
    step: StepOption = None,
    rank: RankOption = None,
    layer: LayerOption = None,
    format: FormatOption = Format.table,
    out: OutOption = None,
) -> None:
    """What launches one kernel, or how its durations are spread."""
    from moescope.analysis.timeline.kernels import kernel_callers, kernel_spread

    opened, question = open_source(source), kernel_callers if by == "caller" else kernel_spread
    answer = question(opened, name, selection(step, rank, layer))
    if not answer.table.num_rows:
        raise opened.lacks(f"kernels named {name!r}", "copy a whole name from `moescope kernels --format csv`")
    emit(answer, format, out)


def schedule(
    source: SourceArgument,
    step: StepOption = None,
    rank: RankOption = None,
    format: FormatOption = Format.table,
    out: OutOption = None,
) -> None:
    """The pipeline's schedule as it ran: each microbatch's passes on each rank, and the bubbles."""
    from moescope.analysis.timeline.schedule import schedule

    emit(schedule(open_source(source), selection(step, rank)), format, out)
