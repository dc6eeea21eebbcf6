"""A trial in three steps, which can be taken apart: prepare it, let an agent work, and grade what it left."""

import json
import re
import shlex
import shutil
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.agents import workspace
from benchmarks.agents.features import FEATURES
from benchmarks.agents.operations import OPERATIONS
from benchmarks.agents.planted import FAULTS
from benchmarks.agents.questions import MOESCOPE_KEY, QUESTIONS
from benchmarks.agents.transcripts import read_transcript
from benchmarks.agents.trial import FORMAT, ROOT, Check, Task, Trial
from moescope.planning.errors import InputError

TASKS = {task.name: task for task in (*QUESTIONS, *OPERATIONS, *FEATURES, *FAULTS)}
PATIENCE_S = 3600  # For the command that installs a framework, and for the judge.

_PREAMBLE = """\
{repo} is a repository that holds a framework for training Mixture-of-Experts language models. Work in it, and use
nothing outside {workspace} but the machine's programs. Begin each shell with `. {env}/bin/activate`: that Python
environment has PyTorch and other libraries{installed}. Nobody can answer questions.

"""
_JUDGING = """\
An agent was given the task below, and has finished. Read what it left, changing nothing, and grade each criterion.
End with one line of JSON that has true or false for each name, such as {{"name": true}}.

{criteria}

The task was:

{prompt}"""


@dataclass(frozen=True, slots=True)
class Framework:
    repo: Path = ROOT
    skills: bool = True
    setup: str | None = None  # A shell command that installs the copy.
    key: Path | None = None


def choose(names: list[str]) -> list[Task]:
    """Tasks by their names or their kinds, or all of them."""
    if unknown := set(names) - {*TASKS, *(task.kind for task in TASKS.values())}:
        raise InputError(f"{min(unknown)} is neither a task nor a kind of task. `list` shows them.")
    return [task for task in TASKS.values() if not names or task.name in names or task.kind in names]


def prepare(task: Task, record: Path, framework: Framework, seed: int, parent: Path | None = None) -> Trial:
    """Make a workspace, in `parent` or the temporary folder, and a new record that holds the prompt and the answers."""
    if not framework.repo.is_dir():
        raise InputError(f"--repo {framework.repo} is not a folder. Name a checkout of the framework.")
    if record.exists():
        raise InputError(f"{record} exists, and is not overwritten. Name a new folder for the record.")
    name = workspace.framework_name(framework.repo.resolve())
    key = framework.key or (MOESCOPE_KEY if name == "moescope" else None)
    folder = Path(tempfile.mkdtemp(prefix="task-", dir=parent)).resolve()  # Its name must not give the task away.
    trial = Trial(task.name, str(folder), name, framework.skills, seed, key and str(key.resolve()))
    try:
        _furnish(task, trial, framework)
    except BaseException:
        shutil.rmtree(folder)
        raise
    record.mkdir(parents=True)
    trial.save(record)
    (record / "prompt.md").write_text(prompt(trial))
    return trial


def _furnish(task: Task, trial: Trial, framework: Framework) -> None:
    for folder in (trial.repo, trial.inputs, trial.out):
        folder.mkdir()
    workspace.copy_tree(framework.repo, trial)
    if not framework.skills:
        workspace.remove_skills(trial.repo)
    workspace.make_environment(trial)
    if task.prepare:
        task.prepare(trial)
    if task.installed and framework.setup:
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            if trial.run(framework.setup, log, PATIENCE_S):
                log.seek(0)
                raise InputError(f"--setup failed. Mend it, or leave it out. It ended:\n{log.read()[-2000:]}")
    elif task.installed and trial.framework == "moescope":
        workspace.install_moescope(trial)
    workspace.hand_over(trial)


def prompt(trial: Trial) -> str:
    task = TASKS[trial.task]
    installed = ", and the framework" if task.installed and trial.framework == "moescope" else ""
    preamble = _PREAMBLE.format(repo=trial.repo, workspace=trial.workspace, env=trial.env, installed=installed)
    return preamble + _placed(task.prompt, trial) + "\n"


def attempt(record: Path, agent: str, timeout_s: float) -> dict[str, Any]:
    """Run an agent's command line. It gets the prompt on stdin and for `{prompt}`, and its stdout is its transcript."""
    trial, began = Trial.load(record), time.monotonic()
    asked = prompt(trial)
    command = agent.replace("{prompt}", shlex.quote(asked)).replace("{workspace}", shlex.quote(trial.workspace))
    # Nameless files, since a process can ask where its stdout leads, and the record holds the answers.
    with (
        tempfile.TemporaryFile("w+", errors="replace") as out,
        tempfile.TemporaryFile("w+", errors="replace") as errors,
    ):
        with _gpu_seconds() as gpu_s:
            status = trial.run(command, out, timeout_s, asked, errors)
        duration_s = time.monotonic() - began
        for name, stream in (("transcript.jsonl", out), ("stderr.log", errors)):
            stream.seek(0)
            (record / name).write_text(stream.read())
    if status in (126, 127):
        raise InputError(
            f"the agent did not start: {(record / 'stderr.log').read_text().strip()[-300:]}. Mend --agent."
        )
    return {"duration_s": duration_s, "gpu_s": sum(gpu_s) if gpu_s else None, "timed_out": duration_s >= timeout_s}


def grade(record: Path, agent: str, judge: str | None = None, measured: dict[str, Any] | None = None) -> dict[str, Any]:
    """Check what the agent left, and write result.json. `success` is None while a rubric waits for a judge."""
    trial, measured = Trial.load(record), {"duration_s": None, "gpu_s": None, "timed_out": False} | (measured or {})
    if not trial.repo.is_dir():
        raise InputError(f"the workspace {trial.workspace} is gone. Prepare the task again.")
    file = record / "transcript.jsonl"
    transcript = file.read_text(errors="replace") if file.is_file() else ""
    shell_calls = len(trial.shell_log.read_text().splitlines()) if trial.shell_log.exists() else None
    spent, checks = read_transcript(transcript), list(_checked(trial))
    if measured["timed_out"]:
        checks.append(("in time", False, f"it was stopped after {measured['duration_s']:.0f} s"))
    if any(str(place) in transcript for place in (record.resolve(), *(ROOT / name for name in workspace.SUITE))):
        checks.append(("unaided", False, "the transcript names the record or the suite, which hold the answers"))
    failed = any(passed is False for _, passed, _ in checks)
    rubric = {name: _placed(detail, trial) for name, passed, detail in checks if passed is None}
    grades = _judged(trial, judge, rubric) if judge and rubric and not failed else {}
    rows = [
        {"check": name, "passed": grades.get(name), "by": "model-labelled" if grades else "ungraded", "detail": detail}
        if passed is None
        else {"check": name, "passed": passed, "by": "program", "detail": detail}
        for name, passed, detail in checks
    ]
    success = False if failed else None if rubric and not grades else all(grades.values())
    result = {"format": FORMAT, "task": trial.task, "framework": trial.framework, "skills": trial.skills}
    result |= {"agent": agent, "success": success, **measured, **spent._asdict()}
    result |= {"shell_calls": shell_calls, "checks": rows}
    (record / "result.json").write_text(json.dumps(result, indent=1))
    return result


def _checked(trial: Trial) -> Iterator[Check]:
    try:
        for name, passed, detail in TASKS[trial.task].check(trial):
            yield name, None if passed is None else bool(passed), detail
    except ImportError:
        raise  # This machine lacks something, which says nothing of the agent.
    except Exception as error:  # An agent can leave anything, and however that breaks a reader is the answer.
        yield "deliverables", False, f"{type(error).__name__}: {error}"


def _judged(trial: Trial, judge: str, rubric: dict[str, str]) -> dict[str, bool]:
    asked = _JUDGING.format(
        criteria="\n".join(f"- {name}: {text}" for name, text in rubric.items()), prompt=prompt(trial)
    )
    with tempfile.TemporaryFile("w+", errors="replace") as out:
        trial.run(judge.replace("{prompt}", shlex.quote(asked)), out, PATIENCE_S, asked)
        out.seek(0)
        output = out.read()
    for found in reversed(re.findall(r"\{[^{}]*\}", output)):
        with suppress(ValueError):
            grades = json.loads(found)
            if all(type(grades.get(name)) is bool for name in rubric):
                return {name: grades[name] for name in rubric}
    return {}


def _placed(text: str, trial: Trial) -> str:
    return re.sub(r"\b(INPUTS|OUT)\b", lambda name: str(trial.out if name[0] == "OUT" else trial.inputs), text)


@contextmanager
def _gpu_seconds() -> Iterator[list[float]]:
    """Fills a list with each second's busy time, summed over the machine's GPUs. It stays empty if there are none."""
    samples: list[float] = []
    done = threading.Event()

    def sample() -> None:
        query = ["nvidia-smi", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]
        last, ended = time.monotonic(), False
        while not ended:
            ended = done.wait(1)
            with suppress(OSError, subprocess.SubprocessError):
                output = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True).stdout
                if percents := [int(word) for word in output.split() if word.isdigit()]:
                    samples.append((time.monotonic() - last) * sum(percents) / 100)
            last = time.monotonic()

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()
