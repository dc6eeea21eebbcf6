"""Deliver the alerts of `watch` to stdout or a file, and to the --on-alert command. Neither waits for the other."""

import json
import os
import subprocess
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from moescope.cli.output import say

COMMAND_TIMEOUT_S = 60
ENVIRONMENT = dict(os.environ)  # The user's, from before start-up tuning limits this process's BLAS threads.
STDERR = 2  # The command's output goes here, so that stdout holds only alerts.


class AlertDelivery:
    """The watcher reports each event only once, so one that cannot be delivered is queued for the next poll."""

    def __init__(self, out: Path | None, as_json: bool, command: str | None) -> None:
        self._out, self._as_json, self._command = out, as_json, command
        self._unwritten: deque[str] = deque()
        self._unsent: deque[str] = deque()

    def deliver(self, events: Sequence[dict[str, Any]]) -> list[str]:
        """Deliver these events after any that are queued. Returns a sentence for each destination that failed."""
        lines = [json.dumps(event) if self._as_json else _as_text(event) for event in events]
        self._unwritten.extend(lines)
        if self._command:
            self._unsent.extend(map(json.dumps, events))
        try:
            problems = self._write_queued(lines)
        finally:
            command_problems = self._send_queued()
        return problems + command_problems

    def _write_queued(self, new_lines: Sequence[str]) -> list[str]:
        try:
            while self._unwritten:
                self._write(self._unwritten[0])
                self._unwritten.popleft()
        except BrokenPipeError:  # The reader has gone for good, as `head` does.
            raise
        except OSError as error:
            for line in new_lines[-len(self._unwritten) :]:
                log(line)
            return [f"{self._out or 'stdout'} cannot be written: {error.strerror}. Its alerts are shown here."]
        return []

    def _write(self, line: str) -> None:
        if self._out is None:
            print(line, flush=True)
            return
        self._out.parent.mkdir(parents=True, exist_ok=True)
        with self._out.open("a", encoding="utf-8") as file:
            print(line, file=file)

    def _send_queued(self) -> list[str]:
        try:
            while self._command and self._unsent:
                _run_command(self._command, self._unsent[0])
                self._unsent.popleft()
        except OSError as error:
            return [f"The --on-alert command cannot be started: {error.strerror}."]
        return []


def log(message: str) -> None:
    """Write to stderr, which may be a file on the very disk that has filled up."""
    with suppress(OSError):
        say(message)


def _as_text(event: dict[str, Any]) -> str:
    text = f"{event['time']} {event['event'].upper()} {event['cause']}: {event['evidence']} {event['action']}".strip()
    text += f" See: {event['command']}" if event["event"] == "alert" else ""
    return "".join(character if character.isprintable() else " " for character in text)


def _run_command(command: str, line: str) -> None:
    """The alert quotes the job's own error, so it never becomes part of the command."""
    try:
        done = subprocess.run(
            command, shell=True, input=f"{line}\n", text=True, stdout=STDERR, env=ENVIRONMENT, timeout=COMMAND_TIMEOUT_S
        )
        if done.returncode:
            log(f"warning: the --on-alert command exited with status {done.returncode}.")
    except subprocess.TimeoutExpired:
        log(f"warning: the --on-alert command was ended after {COMMAND_TIMEOUT_S} s.")
