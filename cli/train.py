"""`moescope train` and `moescope profile`."""

import sys
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from moescope.cli.output import say
from moescope.planning.errors import InputError

if TYPE_CHECKING:
    from moescope.trainer.job import Job

DEFAULT_STEP = 7


class Tool(StrEnum):
    nsys = "nsys"
    torch = "torch"


SetOption = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a setting, as in train.steps=100.")
]
RunOption = Annotated[
    Path | None, typer.Option("--out", metavar="RUN", help="The run folder. By default a new one in runs/.")
]
InitOption = Annotated[
    Path | None,
    typer.Option(
        "--init", metavar="HF_DIR", help="Take the model and its weights from this folder, or OWNER/MODEL on the Hub."
    ),
]


def train(
    config: Annotated[str, typer.Argument(metavar="CONFIG", help="A preset's name or a TOML file.")],
    overrides: SetOption = None,
    out: RunOption = None,
    init: InitOption = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue from the run's newest sound checkpoint.")] = False,
    until: Annotated[
        int | None, typer.Option("--until", min=1, metavar="N", help="End after step N, with no checkpoint of its own.")
    ] = None,
) -> None:
    """Train a model. Starts the local processes that the mesh needs, or joins torchrun's."""
    from moescope.trainer.job import plan_job

    _launch(plan_job(config, overrides or (), out, init, resume, until))


def profile(
    words: Annotated[
        list[str], typer.Argument(metavar="CONFIG | -- COMMAND...", help="A preset, a TOML file, or any program.")
    ],
    step: Annotated[
        int | None,
        typer.Option("--step", min=1, metavar="N", help="The step to capture: by default 7, or all of a COMMAND."),
    ] = None,
    tool: Annotated[Tool | None, typer.Option("--with", help="The profiler. By default nsys, if it is here.")] = None,
    overrides: SetOption = None,
    out: RunOption = None,
    init: InitOption = None,
) -> None:
    """Train through one step and capture it on every rank, or capture any other program.

    The capture is written to RUN/profiles, and every question takes RUN.
    """
    from moescope.instrumentation.nsys import find_nsys, profile_command
    from moescope.trainer.job import plan_job, under_torchrun

    if "--" in sys.argv:
        if out is None or overrides or init:
            raise InputError(
                "a COMMAND needs --out and takes no --set or --init: moescope profile --out RUN -- COMMAND."
            )
        raise typer.Exit(profile_command(words, out, tool=tool and tool.value, step=step))
    if len(words) > 1:
        raise InputError("profile takes one CONFIG. For a program, write: moescope profile --out RUN -- COMMAND.")
    step = step or DEFAULT_STEP
    job = plan_job(words[0], overrides or (), out, init, until=step)
    if under_torchrun() and tool == Tool.nsys:
        raise InputError("nsys goes outside torchrun: moescope profile --out RUN --step N -- torchrun ... train ...")
    if tool == Tool.torch or (tool is None and (under_torchrun() or find_nsys() is None)):
        _launch(replace(job, capture_step=step))
    command = [sys.executable, "-m", "moescope.cli", "train", words[0], f"--out={job.run}", f"--until={step}"]
    command += [f"--set={override}" for override in overrides or ()]
    command += [f"--init={init}"] if init else []
    raise typer.Exit(profile_command(command, job.run, tool="nsys", step=step))


def _launch(job: "Job") -> None:
    from moescope.trainer.failures import TrainingFailed
    from moescope.trainer.launch import launch

    try:
        status = launch(job, _explain_failure)
    except TrainingFailed as error:
        for line in f"error: {error}".splitlines():
            say(line)
        status = 1
    raise typer.Exit(status)


def _explain_failure(run: Path) -> str | None:
    from moescope.analysis.diagnosis.incidents import explain_failure

    return explain_failure(run)
