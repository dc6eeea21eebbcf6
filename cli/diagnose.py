"""`diagnose` and `routing-cost`: what a step loses, and why."""

import shutil
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from moescope.analysis.report import Report
from moescope.analysis.selection import Selection
from moescope.cli.options import Format
from moescope.cli.output import emit, printable, say_notes
from moescope.cli.question import OpenSource, question
from moescope.planning.errors import InputError

if TYPE_CHECKING:
    from moescope.analysis.diagnosis.finding import Finding

SHOWN_IN_FULL = 3  # Findings per cause that get a paragraph. The table lists them all.


def _show_diagnosis(report: Report, format: Format, out: Path | None, verbose: bool) -> None:
    """The answer in a sentence comes first. Sentences do not fit a table's cells, so the evidence follows the table."""
    from moescope.analysis.diagnosis.diagnose import Diagnosis

    if format != Format.table or not isinstance(diagnosed := report, Diagnosis):
        emit(report, format, out, verbose)
        return
    answer = printable(report.headline)
    figures = Report(report.table.select(["cause", "cost_ms", "share_pct", "rank", "layer"]))
    causes = [finding.cause for finding in diagnosed.findings]
    paragraphs = "".join(
        _paragraph(finding, row["command"])
        for index, (finding, row) in enumerate(zip(diagnosed.findings, report.rows, strict=True))
        if causes[:index].count(finding.cause) < SHOWN_IN_FULL
    )
    if out:
        emit(figures, format, out)
        table = out.read_text(encoding="utf-8") if causes else ""
        out.write_text(f"{answer}\n{table}{paragraphs}", encoding="utf-8")
    else:
        print(answer, flush=True)
        if causes:
            emit(figures, format, out)
            print(paragraphs, flush=True)
    notes = report.notes if causes else report.notes[1:]
    if (goodput := diagnosed.goodput) and not out:
        print("" if goodput.headline in answer else goodput.headline, flush=True)
        emit(Report(goodput.table), format, out)
        notes = tuple(note for note in notes if note != goodput.headline)
    say_notes(notes, verbose)


def _paragraph(finding: "Finding", command: str) -> str:
    """Commands and settings stay on one line each, so that they can be copied."""
    wrap = textwrap.TextWrapper(min(shutil.get_terminal_size().columns, 110), subsequent_indent=" " * 12).wrap
    lines = [
        finding.cause,
        *wrap(f"  evidence  {finding.evidence}"),
        f"            {command}",
        *wrap(f"  action    {finding.action}"),
        *(f"            {option}" for option in finding.options),
    ]
    return "\n" + "".join(f"{printable(line)}\n" for line in lines)


@question(captures=True, show=_show_diagnosis)
def diagnose(
    source: OpenSource,
    where: Selection,
    ep: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Judge routing as if this many ranks shared the experts.")
    ] = None,
    by: Annotated[
        Literal["cause", "time"], typer.Option(help="What a row is; `time` splits the whole run's wall clock.")
    ] = "cause",
) -> Report:
    """What a step loses, by root cause, costliest first, with the evidence and what to try."""
    from moescope.analysis.diagnosis.diagnose import diagnose
    from moescope.analysis.training.goodput import goodput

    if by == "time":
        if where:
            raise InputError(f"--by time is of the whole run. Leave out {where}.")
        return goodput(source)
    return diagnose(source, where, ep)


@question(captures=True)
def routing_cost(
    source: OpenSource,
    where: Selection,
    by: Annotated[
        Literal["layer", "batch"], typer.Option(help="What a row is; `batch` gives the fit's points.")
    ] = "layer",
    ep: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Predict the cost if this many ranks shared the experts.")
    ] = None,
) -> Report:
    """The milliseconds per step that uneven routing costs in each layer, and the experts that cause it."""
    from moescope.analysis.diagnosis.routing_cost import routing_cost

    return routing_cost(source, where, by, ep)
