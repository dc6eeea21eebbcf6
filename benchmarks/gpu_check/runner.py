"""Runs each piece of the check in a process of its own, so that one that crashes or hangs costs only its rows."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

ROOT = Path(__file__).resolve().parents[2]

Row = dict[str, Any]  # `passed` is True, False, or None where the piece could not be judged here.


class Failed(Exception):
    pass


@dataclass(frozen=True, slots=True)
class Runner:
    scratch: Path  # Holds the runs, and a link through which the checkout is imported as `moescope`.
    out: Path
    gpus: int  # 0 in a dry run.
    piece: str = ""
    deadline: float = 0  # Of the piece.
    threads: int = 1

    @property
    def log(self) -> Path:
        return self.out / "logs" / f"{self.piece}.txt"

    def python(self, *arguments: Any, **variables: str) -> str:
        """The output of `python -m ARGUMENTS`. All that it prints is kept in the piece's log, however it ends."""
        output, problem = self._run(arguments, variables)
        if problem:
            raise Failed(problem)
        return output

    def lines(self, *arguments: Any, **variables: str) -> Iterator[Any]:
        """Its lines of JSON, also those that came before a failure."""
        output, problem = self._run(arguments, variables)
        yield from (json.loads(line) for line in output.splitlines() if line.startswith(('{"', '["')))
        if problem:
            raise Failed(problem)

    def _run(self, arguments: tuple[Any, ...], variables: dict[str, str]) -> tuple[str, str | None]:
        path = os.pathsep.join(filter(None, [str(self.scratch), os.environ.get("PYTHONPATH")]))
        variables = variables | {"PYTHONPATH": path, "MOESCOPE_CACHE": str(self.scratch / "cache")}
        variables |= dict.fromkeys(("OMP_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS"), str(self.threads))
        command, problem = [sys.executable, "-u", "-m", *map(str, arguments)], None
        self.log.parent.mkdir(exist_ok=True)
        with self.log.open("a") as log, tempfile.TemporaryFile("w+") as printed:
            print(f"$ python -m {' '.join(command[3:])}", file=log, flush=True)
            process = subprocess.Popen(
                command, cwd=ROOT, env=os.environ | variables, stdout=printed, stderr=log, process_group=0
            )
            try:
                if status := process.wait(max(0, self.deadline - time.monotonic())):
                    problem = f"exit status {status}: {' '.join(self.log.read_text().splitlines()[-2:])}"
            except subprocess.TimeoutExpired:
                problem = "out of time"
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            printed.seek(0)
            log.write(output := printed.read())
        return output, problem and f"{problem}. See logs/{self.log.name}."

    def ask(self, *arguments: Any) -> list[Row]:
        return json.loads(self.python("moescope.cli", *arguments, "--format=json"))["rows"]

    def probe(self, *arguments: Any) -> Any:
        """The result of one of probes.py. A dry run gives it the tests' stand-in for a GPU."""
        options = [] if self.gpus else ["--stand-in"]
        return json.loads(self.python("benchmarks.gpu_check.probes", *options, *arguments).splitlines()[-1])

    def new_run(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch), "run")


def rows_of(piece: Callable[[], Iterator[Row]], /, **stated: str) -> list[Row]:
    """A piece's rows, each beginning with the `stated` columns. If it breaks off, a failed row says why."""
    rows = []
    try:
        rows.extend(stated | row for row in piece())
    except (Failed, OSError, ValueError, LookupError, RuntimeError) as fault:
        rows.append(stated | {"passed": False, "detail": f"{type(fault).__name__}: {fault}"})
    return rows


def set_options(settings: str) -> list[str]:
    return [f"--set={setting}" for setting in settings.split()]


def read_table(run: Path, table: str) -> list[Row]:
    """Without DuckDB, which the GPU's machine may lack."""
    return [row for part in (run / table).glob("*.parquet") for row in pq.read_table(part).to_pylist()]


def metric(run: Path, name: str) -> dict[int, float]:
    return {row["step"]: row[name] for row in read_table(run, "metrics") if row.get(name) is not None}
