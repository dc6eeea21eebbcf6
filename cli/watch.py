"""`moescope watch`, and the files that go with its metrics."""

import json
import subprocess
import sys
import time
from contextlib import nullcontext
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from moescope.cli.output import say
from moescope.instrumentation.schema import is_run
from moescope.planning.errors import InputError

if TYPE_CHECKING:
    from moescope.analysis.live.watch import Poll

COMMAND_TIMEOUT_S = 60


class LineFormat(StrEnum):
    text = "text"
    json = "json"


def watch(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder. It need not exist yet.")],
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
    """Follow a job, and alert on a hang, a crash, a slowdown, a loss spike, a collapsing router or full memory."""
    from moescope.analysis.live.prometheus import Exporter
    from moescope.analysis.live.watch import Watcher

    if once and port is not None:
        raise InputError("--once would end before anything could scrape --port. Use --prometheus FILE with it.")
    if run.is_file() or (once and not is_run(run)):
        raise InputError(f"{run} has no run.json. Name the folder that `train --out` or a Recorder was given.")
    as_json = format == LineFormat.json or (format is None and (out is not None or not sys.stdout.isatty()))
    watcher, exporter = Watcher(run, capture), Exporter(run)
    if port is not None:
        say(f"metrics at http://127.0.0.1:{exporter.serve(port)}/metrics")
    said: set[str] = set()
    status = None
    while True:
        try:
            if not is_run(run):
                raise InputError(f"{run} holds no run yet.")
            poll = exporter.poll = watcher.poll()
            if poll.status.status != status:
                status = poll.status.status
                say(f"{run}: {status}. {poll.status.reason}")
            _tell(poll, as_json, on_alert, out)
            if prometheus:
                exporter.write(prometheus)
            notes = poll.notes
            if once or (status == "finished" and port is None):
                break
        except (InputError, OSError) as error:  # A file system that falters must not end the night's watch.
            if once or isinstance(error, BrokenPipeError):
                raise
            notes = [f"{error} Trying again."]
        for note in set(notes) - said:
            say(f"note: {note}")
        said = set(notes)
        time.sleep(interval)
    for note in set(notes) - said:
        say(f"note: {note}")
    raise typer.Exit(1 if once and poll.alerts else 0)


def _tell(poll: "Poll", as_json: bool, command: str | None, out: Path | None) -> None:
    for event in poll.events:
        line = json.dumps(event)
        with open(out, "a", encoding="utf-8") if out else nullcontext(sys.stdout) as stream:
            print(line if as_json else _as_text(event), file=stream, flush=True)
        if command:
            _run_command(command, line)


def _as_text(event: dict[str, Any]) -> str:
    text = f"{event['time']} {event['event'].upper()} {event['cause']}: {event['evidence']} {event['action']}".strip()
    return "".join(character if character.isprintable() else " " for character in text)


def _run_command(command: str, line: str) -> None:
    """The alert quotes the job's own error, so it never becomes part of the command."""
    try:
        done = subprocess.run(
            command, shell=True, input=f"{line}\n", text=True, stdout=sys.stderr, timeout=COMMAND_TIMEOUT_S
        )
        if done.returncode:
            say(f"warning: the --on-alert command exited with status {done.returncode}.")
    except subprocess.TimeoutExpired:
        say(f"warning: the --on-alert command was ended after {COMMAND_TIMEOUT_S} s.")


def monitoring(folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where to put them.")]) -> None:
    """Write the Prometheus alert rules and the Grafana dashboard for the metrics of `watch`."""
    from moescope.analysis.live.prometheus import copy_shipped

    for file in copy_shipped(folder):
        print(file)
