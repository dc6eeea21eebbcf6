"""Print a report: rows to stdout or a file, and its sentence and notes to stderr."""

from __future__ import annotations

import csv
import io
import json
import math
import re
import sys
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from moescope.analysis.report import Report, counted
from moescope.cli.control import CONTROL
from moescope.cli.options import Format
from moescope.cli.progress import progress

if TYPE_CHECKING:
    from moescope.analysis.sources.source import Source

NOTES_SHOWN = 2
FORMULA = re.compile(r"(?!-inf\Z)[=+\-@\t\r]")


def open_source(path: Path, names: Path | None = None, capture: int | None = None) -> Source:
    from moescope.analysis.sources.source import Source

    return Source(path, progress=progress, names=names, capture=capture)


def printable(text: str) -> str:
    """The same lines, without anything that a terminal would take as a command."""
    return "\n".join(CONTROL.sub(" ", line) for line in text.split("\n"))


def say(message: str) -> None:
    progress.clear()
    print(CONTROL.sub(" ", message), file=sys.stderr, flush=True)


def say_notes(notes: Sequence[str], verbose: bool) -> None:
    shown = notes if verbose else notes[:NOTES_SHOWN]
    for note in shown:
        say(f"note: {note}")
    if len(notes) > len(shown):
        say(f"--verbose shows {counted(len(notes) - len(shown), 'more note')}.")


def emit(report: Report, format: Format = Format.table, out: Path | None = None, verbose: bool = False) -> None:
    """Print a report. If it has a verdict, end with PASS, or with FAIL and exit status 1."""
    progress.clear()
    columns, notes, passed = report.table.column_names, report.notes, report.passed
    rows = list(zip(*(map(_plain, column.to_pylist()) for column in report.table.columns), strict=True))
    verdict = None if passed is None else "PASS" if passed else "FAIL"
    match format:
        case Format.json:
            records = [dict(zip(columns, row, strict=True)) for row in rows]
            answer: dict[str, object] = {"rows": records, "notes": list(notes)}
            if report.headline:
                answer["headline"] = report.headline
            if verdict:
                answer["verdict"] = verdict
            text = json.dumps(answer, default=str) + "\n"
        case Format.csv:
            text = "".join(map(_csv_line, [columns, *rows]))
            if out is None and sys.stdout.isatty():
                text = printable(text)
        case Format.table:
            from moescope.cli.table import render

            text = render(columns, rows, terminal=out is None and sys.stdout.isatty())
    if report.headline:
        say(report.headline)
    if out is None:
        print(text, end="", flush=True)
    else:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(text, encoding="utf-8")
    say_notes([note for note in notes if note != report.headline], verbose)
    if verdict:
        # CSV or JSON on stdout has to stay parseable.
        print(verdict, file=sys.stdout if format == Format.table or out else sys.stderr)
    if passed is False:
        raise typer.Exit(1)


def _csv_line(row: Sequence[Any]) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe. JSON keeps it exact."""
    cells = [f"'{cell}" if isinstance(cell, str) and FORMULA.match(cell) else cell for cell in row]
    line = io.StringIO()
    csv.writer(line, lineterminator="\r\n").writerow(cells)  # It quotes only the line ends that it writes.
    return line.getvalue().removesuffix("\r\n") + "\n"


def _plain(value: Any) -> Any:
    """A value that JSON can hold. DuckDB sums integers into decimals, and JSON has no NaN."""
    if isinstance(value, Decimal):
        return int(value) if value == value.to_integral_value() else float(value)
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value
