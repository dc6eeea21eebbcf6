"""Arguments and options that several commands share, so that they agree."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer


class Format(StrEnum):
    table = "table"
    csv = "csv"
    json = "json"


SOURCE = typer.Argument(metavar="SOURCE", help="A run folder, a capture, a routing file, or a folder of these.")
SourceArgument = Annotated[Path, SOURCE]
FormatOption = Annotated[Format, typer.Option("--format", help="How to print the answer.")]
OutOption = Annotated[Path | None, typer.Option("--out", metavar="FILE", help="Write the answer here, not to stdout.")]
VerboseOption = Annotated[bool, typer.Option("--verbose", "-v", help="Print every note, not only the first two.")]
StepOption = Annotated[str | None, typer.Option("--step", metavar="N", help="Only these steps: 7, 3-9 or 1,4.")]
RankOption = Annotated[str | None, typer.Option("--rank", metavar="N", help="Only these ranks: 7, 3-9 or 1,4.")]
LayerOption = Annotated[str | None, typer.Option("--layer", metavar="N", help="Only these layers: 7, 3-9 or 1,4.")]
TopOption = Annotated[int, typer.Option("--top", min=0, metavar="N", help="How many rows to give; 0 is all.")]
