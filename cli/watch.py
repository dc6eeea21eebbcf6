"""`moescope watch`, and the files that go with its metrics."""

import sys
import tempfile
import time
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from moescope.cli.alerts import AlertDelivery, log
from moescope.cli.output import printable
from moescope.planning.errors import InputError


class LineFormat(StrEnum):
    text = "text"
    json = "json"


def watch(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder or a log. It need not exist yet.")],
    once: Annotated[bool, typer.Option("--once", help="Judge the job as it stands, and exit 1 on an alert.")] = False,
    prometheus: Annotated[
        Path | None, typer.Option(metavar="FILE", dir_okay=False, help="Keep Prometheus metrics in this file.")
    ] = None,
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, metavar="N", help="Serve them on localhost; 0 is any free port.")
    ] = None,
    on_alert: Annotated[
        str | None,
        typer.Option(metavar="COMMAND", help="A shell command, given each alert and recovery as JSON on its stdin."),
    ] = None,
    capture: Annotated[bool, typer.Option("--capture", help="Capture one step when the steps become slow.")] = False,
    interval: Annotated[float, typer.Option(min=0.1, max=3600, metavar="SECONDS", help="Between polls.")] = 2,
    format: Annotated[
        LineFormat | None, typer.Option(help="How to print alerts: by default text on a terminal, else JSON lines.")
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Append the alerts here, not to stdout.")] = None,
) -> None:
    """Follow a job, and alert on a hang, a crash, slow steps or ranks, a rising loss, bad routing or full memory."""
    from moescope.analysis.watch.prometheus import Exporter
    from moescope.analysis.watch.watcher import Watcher

    if once and port is not None:
        raise InputError("--once would end before anything could scrape --port. Use --prometheus FILE with it.")
    if once and not run.exists():
        raise InputError(f"{run} does not exist. Name a trainer's log, or the folder that a run is recorded in.")
    as_json = format == LineFormat.json or (format is None and (out is not None or not sys.stdout.isatty()))
    if out:
        _require_writable(out, "--out", appended=True)
    if prometheus:
        _require_writable(prometheus, "--prometheus", appended=False)
    watcher, exporter, delivery = Watcher(run, capture), Exporter(run), AlertDelivery(out, as_json, on_alert)
    if port is not None:
        log(f"metrics at http://127.0.0.1:{exporter.serve(port)}/metrics")
    previous_notes: list[str] = []
    status = None
    while True:
        poll, problems = None, []
        try:
            if not run.exists():
                raise InputError(f"{run} holds no run yet.")
            poll = exporter.poll = watcher.poll()
        except (InputError, OSError) as error:  # A passing file-system error must not end the watch.
            if once:
                raise
            problems.append(str(error))
        if poll and poll.status != status:
            status = poll.status
            log(f"{run}: {status}. {poll.reason}")
        problems += delivery.deliver(poll.events if poll else [])
        if poll and prometheus:
            try:
                exporter.write(prometheus)
            except InputError as error:
                problems.append(str(error))

        is_last = poll is not None and (once or (status == "finished" and port is None))
        notes = list(poll.notes) if poll else []
        if not is_last:
            notes += [f"{problem} Trying again." for problem in problems]
        for note in notes:
            if note not in previous_notes:
                log(f"note: {note}")
        previous_notes = notes
        if poll and is_last:
            if problems:
                raise InputError(" ".join(problems))
            raise typer.Exit(1 if once and poll.alerts else 0)
        time.sleep(interval)


def _require_writable(file: Path, flag: str, appended: bool) -> None:
    """Create nothing yet: the file may lie in a run folder that the trainer has still to make."""
    try:
        if appended and file.exists():
            if not file.is_fifo():  # Opening a pipe would block, and closing it would end its reader.
                file.open("a").close()
        else:
            nearest = next(folder for folder in file.absolute().parents if folder.exists())
            tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise InputError(f"{file} cannot be written: {error.strerror}. Name another with {flag}.") from None


def monitoring(folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where to put them.")]) -> None:
    """Write the Prometheus alert rules and the Grafana dashboard for the metrics of `watch`."""
    from moescope.analysis.watch.prometheus import copy_shipped

    for file in copy_shipped(folder):
        print(printable(str(file)))
