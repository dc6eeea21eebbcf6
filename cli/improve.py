"""The loop: predict a change, prove it, and do both unattended."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from moescope.analysis.report import Report
from moescope.analysis.selection import Selection
from moescope.cli.options import Format, FormatOption, TopOption, VerboseOption
from moescope.cli.output import emit, printable, say
from moescope.cli.question import OpenSource, SourceA, SourceB, question
from moescope.cli.train import SetOption

ToleranceOption = Annotated[float, typer.Option(metavar="X", help="The relative difference that a loss may have.")]


@question(select=["step"], captures=True)
def whatif(
    source: OpenSource,
    where: Selection,
    changes: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="KEY=VALUE",
            help="fix=CAUSE, for one of diagnose's causes; a setting of the mesh, schedule, placement, spare experts, "
            "batch or recompute; balance=perfect; or how many times as fast faster.link, "
            "faster.host, faster.stage.NAME, faster.kernel.TEXT or faster.rank.N becomes.",
        ),
    ] = None,
) -> Report:
    """Predict the step under a change, by replaying what was measured."""
    from moescope.analysis.diagnosis.whatif import whatif

    return whatif(source, where, changes or ())


@question(select=["step"])
def validate(
    a: SourceA,
    b: SourceB,
    where: Selection,
    tolerance: ToleranceOption = 5e-3,
    grad_tolerance: Annotated[
        float | None, typer.Option(metavar="X", help="The same for the gradient norm. By default ten times as much.")
    ] = None,
    top: TopOption = 100,
) -> Report:
    """Whether two runs train alike: PASS or FAIL."""
    from moescope.analysis.training.validate import validate

    return validate(a, b, where, tolerance, grad_tolerance, top)


def optimize(
    config: Annotated[str, typer.Argument(metavar="CONFIG", help="A preset's name or a TOML file.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder for the trials, the report and best.toml.")],
    overrides: SetOption = None,
    trials: Annotated[int, typer.Option(min=1, metavar="N", help="How many changes to run at most.")] = 6,
    steps: Annotated[int, typer.Option(metavar="N", help="How many steps each trial trains.")] = 12,
    allow: Annotated[
        list[str] | None, typer.Option(metavar="WHAT", help="Let it alter the batch, precision or balance.")
    ] = None,
    tries: Annotated[
        list[str] | None, typer.Option("--try", metavar="'KEY=VALUE ...'", help="A change of your own, to run first.")
    ] = None,
    tolerance: ToleranceOption = 5e-3,
    format: FormatOption = Format.table,
    verbose: VerboseOption = False,
) -> None:
    """Search for a faster config, keeping only what is faster and trains alike."""
    from moescope.workflows.optimize import optimize

    allowed = [word.strip().lower() for words in allow or () for word in words.split(",")]
    report = optimize(config, overrides or (), out, trials, steps, allowed, tries or (), tolerance, say)
    emit(report, format, verbose=verbose)


def demo(
    out: Annotated[
        Path | None, typer.Option(metavar="RUN", help="The run folder. By default a new one in runs/.")
    ] = None,
    no_dashboard: Annotated[bool, typer.Option("--no-dashboard", help="End after the verdict.")] = False,
) -> None:
    """Train a tiny MoE, capture it, find a fault, prove its fix, and open the dashboard."""
    from moescope.workflows.demo import demo, new_folder

    out = out or new_folder()
    for text, report in demo(out, say):
        print(f"\n{printable(text)}", flush=True)
        if report:
            emit(report)
    say(f"To see it all: moescope dashboard {shlex.quote(str(out))}")
    if not no_dashboard:
        from moescope.dashboard.server import serve

        serve([out])
