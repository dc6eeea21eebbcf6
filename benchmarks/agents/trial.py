"""A task, and one attempt at it."""

import csv
import hashlib
import json
import math
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import IO, Any, Literal

from moescope.planning.errors import InputError

FORMAT = 1
ROOT = Path(__file__).resolve().parents[2]

# Its name, whether it passed, and what was found. Where no program can judge: None, and a criterion for a rubric.
Check = tuple[str, bool | None, str]


@dataclass(slots=True)
class Trial:
    """Kept in the record, which the agent is never told of. All that it is told of lies under `workspace`."""

    task: str
    workspace: str
    framework: str
    skills: bool
    seed: int
    key: str | None = None  # A file with the answers to the questions, for this framework.
    files: dict[str, str] = field(default_factory=dict)  # The digest of each file of the copy, as it was handed over.
    truth: dict[str, Any] = field(default_factory=dict)

    @property
    def repo(self) -> Path:
        return Path(self.workspace, "repo")

    @property
    def inputs(self) -> Path:
        return Path(self.workspace, "inputs")

    @property
    def out(self) -> Path:
        return Path(self.workspace, "out")

    @property
    def env(self) -> Path:
        return Path(self.workspace, "env")

    @property
    def shell_log(self) -> Path:
        """Gets a line whenever the environment is activated, which the prompt asks of each shell."""
        return self.env / "shells.log"

    def changed(self) -> set[str]:
        """The files that were handed over and now differ, and the Python files that are new."""
        new = {str(file.relative_to(self.repo)) for file in _python_files(self.repo)} - self.files.keys()
        return new | {name for name, was in self.files.items() if digest(self.repo / name) != was}

    def run(self, command: str, log: IO[str], timeout_s: float, stdin: str = "", errors: IO[str] | None = None) -> int:
        """Run a shell command in the copy, with its environment active. Nothing that it starts outlives it."""
        our_scripts = Path(sys.executable).parent if sys.prefix != sys.base_prefix else None
        path = [str(self.env / "bin"), *(part for part in os.get_exec_path() if Path(part) != our_scripts)]
        variables = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "OLDPWD", "_")}
        variables |= {"PATH": os.pathsep.join(path), "VIRTUAL_ENV": str(self.env), "PWD": str(self.repo)}
        with subprocess.Popen(
            ["bash", "-c", command], cwd=self.repo, env=variables, text=True, start_new_session=True,
            stdin=subprocess.PIPE, stdout=log, stderr=errors or log,
        ) as process:  # fmt: skip
            try:
                with suppress(subprocess.TimeoutExpired):
                    process.communicate(stdin, timeout_s)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        return process.returncode

    def save(self, record: Path) -> None:
        (record / "trial.json").write_text(json.dumps({"format": FORMAT} | asdict(self), indent=1))

    @staticmethod
    def load(record: Path) -> "Trial":
        return Trial(**read_stored(record / "trial.json"))


@dataclass(frozen=True, slots=True)
class Task:
    name: str
    kind: Literal["question", "operation", "feature", "fault"]
    prompt: str  # INPUTS and OUT stand for the two folders.
    check: Callable[[Trial], Iterator[Check]]
    prepare: Callable[[Trial], None] | None = None
    installed: bool = True  # Whether the framework is installed before the agent starts.


# The model of every task that trains, in words that any framework can follow.
MODEL = (
    "a Qwen3-MoE with 4 layers, a hidden size of 64, and 16 experts a layer of which a token takes 2. Choose its other "
    "sizes, and keep them small. A step is 8 sequences of 64 tokens"
)
LOSSES = "a CSV file with the header `step,loss` and a row a step: the step from 1, and its cross-entropy"


def read_losses(file: Path, steps: int) -> list[float]:
    rows = list(csv.DictReader(file.read_text(encoding="utf-8-sig").splitlines()))
    losses = [float(row["loss"]) for row in rows]
    if [int(row["step"]) for row in rows] != list(range(1, steps + 1)) or not all(map(math.isfinite, losses)):
        raise ValueError(f"{file.name} does not hold a finite loss for each of steps 1 to {steps}")
    return losses


def read_stored(file: Path) -> dict[str, Any]:
    try:
        stored = json.loads(file.read_bytes())
        if (found := stored.pop("format")) == FORMAT:
            return stored
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{file} cannot be read: {error}. Name a folder that `prepare` or `run` wrote.") from None
    raise InputError(f"{file} has format {found}, and this suite reads {FORMAT}. Use the version that wrote it.")


def digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest() if file.is_file() else ""


def _python_files(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        yield from (Path(parent, name) for name in names if name.endswith(".py"))
