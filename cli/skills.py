"""`moescope skills`: the procedures that coding agents follow."""

from pathlib import Path
from typing import Annotated

import typer

from moescope.analysis.report import Report
from moescope.cli.question import question

app = typer.Typer(help="List the skills for coding agents, or install them.", no_args_is_help=True)


@app.command()
@question()
def install(
    folder: Annotated[
        Path, typer.Argument(metavar="[DIR]", help="A project's folder, or ~ for all of your projects.")
    ] = Path(),
) -> Report:
    """Copy the skills that work in DIR into its .claude/skills and .agents/skills, overwriting nothing."""
    from moescope.workflows.skills import install

    return install(folder.expanduser())


@app.command("list")
@question()
def list_skills() -> Report:
    """Each skill, and when to use it."""
    from moescope.workflows.skills import list_skills

    return list_skills()
