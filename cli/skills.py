"""`moescope skills`: the procedures that coding agents follow."""

from pathlib import Path
from typing import Annotated

import typer

from moescope.cli.options import Format, FormatOption, OutOption
from moescope.cli.output import emit

app = typer.Typer(help="List the skills for coding agents, or install them.", no_args_is_help=True)


@app.command()
def install(
    folder: Annotated[
        Path, typer.Argument(metavar="[DIR]", help="A project's folder, or ~ for all of your projects.")
    ] = Path(),
    format: FormatOption = Format.table,
    out: OutOption = None,
) -> None:
    """Copy the skills that work in DIR into its .claude/skills and .agents/skills, overwriting nothing."""
    from moescope.workflows.skills import install

    emit(install(folder.expanduser()), format, out)


@app.command("list")
def list_skills(format: FormatOption = Format.table, out: OutOption = None) -> None:
    """Each skill, and when to use it."""
    from moescope.workflows.skills import list_skills

    emit(list_skills(), format, out)
