"""`dashboard`, `report`, and the questions that give the same data as some of their figures."""

from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer

from moescope.analysis.report import Report
from moescope.analysis.selection import Selection
from moescope.cli.options import (
    LayerOption,
    RankOption,
    SourceArgument,
    StepOption,
)
from moescope.cli.output import open_source, say
from moescope.cli.progress import progress
from moescope.cli.question import NamesOption, OpenSource, question
from moescope.planning.errors import InputError


def dashboard(
    sources: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[SOURCE]...", help="Sources, or folders to pick them from; by default, this folder."),
    ] = None,
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, metavar="N", help="By default, the first free one from 8501.")
    ] = None,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Where to listen. Beyond this machine, nothing is encrypted.")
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
    names: NamesOption = None,
) -> None:
    """Write the findings and figures as one file to send. It opens offline."""
    from moescope.analysis.sources.source import Source
    from moescope.dashboard.report import write_report

    # A report is made to be passed on, so it names no machine.
    opened = partial(Source, progress=progress, names=names, name_hosts=False)
    write_report(out, opened(source), opened(after) if after else None, Selection(step, rank, layer))
    say(f"Wrote {out}.")


@question(select=["step"])
def metrics(
    sources: Annotated[list[Path], typer.Argument(metavar="RUN...", help="One run, or several.")],
    where: Selection,
    buckets: Annotated[
        int, typer.Option(min=0, metavar="N", help="Pool steps into at most this many rows per run; 0 is none.")
    ] = 20,
    by: Annotated[
        Literal["step", "time"], typer.Option(help="By time: where one run's wall clock went, from start to end.")
    ] = "step",
) -> Report:
    """Loss, gradient norm, learning rate and throughput over the steps."""
    from moescope.analysis.training.curves import curves
    from moescope.analysis.training.goodput import goodput_over_time

    if by == "time":
        if len(sources) > 1 or where or not buckets:
            raise InputError("--by time is of one whole run. Name one, with no --step and at least one bucket.")
        return goodput_over_time(open_source(sources[0]), buckets)
    return curves([open_source(source) for source in sources], where, buckets)


@question(captures=True)
def kernel(
    source: OpenSource,
    where: Selection,
    name: Annotated[str, typer.Argument(help="The kernel's full name, as `kernels --format json` gives it.")],
    by: Annotated[Literal["caller", "duration"], typer.Option(help="What a row is.")] = "caller",
) -> Report:
    """What launches one kernel, or how its durations are spread."""
    from moescope.analysis.timeline.kernels import kernel_callers, kernel_spread

    answer = (kernel_callers if by == "caller" else kernel_spread)(source, name, where)
    if not answer.table.num_rows:
        raise source.lacks(f"kernels named {name!r}", "copy a whole name from `moescope kernels --format json`")
    return answer


@question(select=["step", "rank"], captures=True)
def schedule(source: OpenSource, where: Selection) -> Report:
    """The pipeline's schedule as it ran: each microbatch's passes on each rank, and the bubbles."""
    from moescope.analysis.timeline.schedule import schedule

    return schedule(source, where)


@question(select=["step", "rank"], captures=True)
def replay(
    source: OpenSource,
    where: Selection,
    by: Annotated[
        Literal["part", "rank", "piece"],
        typer.Option(help="A row is a part of the step, a rank with its cost, or a piece as measured and as replayed."),
    ] = "part",
    without: Annotated[
        list[str] | None, typer.Option(metavar="CAUSE", help="With --by piece: replay without this cause.")
    ] = None,
) -> Report:
    """The step that `diagnose` replays: its parts, each rank's cost, or its timeline without a cause."""
    from moescope.analysis.diagnosis.views import replay_report

    return replay_report(source, where, by, without or ())


@question()
def runs(
    folders: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[FOLDER]...", help="Runs, or folders that hold them; by default, this folder."),
    ] = None,
) -> Report:
    """List runs and hung jobs' dumps, with their status now, their last progress and their top finding."""
    from moescope.analysis.diagnosis.run_list import list_runs
    from moescope.analysis.sources.catalog import catalog, is_job

    folders = folders or [Path()]
    if not (found := [path for path in catalog(folders).values() if is_job(path)]):
        raise InputError(
            f"{', '.join(map(str, folders))}: no run was found there. Name a run, or a folder that holds some."
        )
    return list_runs(found, progress)


@question()
def waiting(source: OpenSource) -> Report:
    """Who waits for whom in a job that hangs, from its heartbeats or its flight-recorder dumps."""
    from moescope.analysis.live.who_waits import who_waits

    return who_waits(source)
