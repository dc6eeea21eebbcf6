"""A rank failed or was killed, and that ended the job."""

import re
from contextlib import suppress
from dataclasses import replace

from moescope.analysis.diagnosis.cause import Case, Cause
from moescope.analysis.diagnosis.finding import Ask, Finding
from moescope.analysis.diagnosis.incidents import AFTER_NON_FINITE, AFTER_OUT_OF_MEMORY, incident, incidents, resume
from moescope.analysis.live.status import status_of
from moescope.analysis.report import counted
from moescope.analysis.selection import ranks_text
from moescope.analysis.sources.readers.log import Log
from moescope.analysis.sources.readers.log_jobs import Failure
from moescope.analysis.sources.source import Source
from moescope.planning.errors import CannotAnswer

_OUT_OF_MEMORY = "FROM memory WHERE stage = 'out_of_memory' AND step >= $first ORDER BY end_ns LIMIT 1"
_LAST_STEP = "SELECT step, isfinite(loss + coalesce(grad_norm, 0)) FROM metrics ORDER BY step DESC LIMIT 1"
_UNITS = {"KiB": 2**10, "MiB": 2**20, "GiB": 2**30}


def find(case: Case) -> list[Finding]:
    source = case.source
    if source.log:
        return _from_log(source.log, case.notes)
    if (status := status_of(source)) is None:
        return []
    found = [finding for finding in incidents(status, source.name_hosts) if finding.cause == "crash"]
    if status.status == "failed" and not status.ranks:
        with suppress(CannotAnswer):  # A crash may leave a table incomplete.
            return [_from_tables(source, found[0], resume(status.run))]
    return found


def _from_tables(source: Source, crash: Finding, go_on: str) -> Finding:
    """A run without heartbeats keeps no error, but its tables show the two commonest."""
    if source.has("memory"):
        for row in source.query("memory", _OUT_OF_MEMORY, first=source.segments[-1].first_step).to_pylist():
            rank, step = row["rank"], row["step"]
            evidence, action = f"Rank {rank} ran out of memory in step {step}.", f"{AFTER_OUT_OF_MEMORY} {go_on}"
            return replace(crash, rank=rank, step=step, evidence=evidence, action=action, ask=Ask("memory"))
    source.require("metrics", "record the job")
    step, is_finite = source.row("metrics", _LAST_STEP)
    if is_finite is False:
        evidence = f"The loss or a gradient became non-finite in step {step}."
        crash = replace(crash, evidence=evidence, action=f"{AFTER_NON_FINITE} {go_on}", ask=Ask("metrics"))
    return replace(crash, step=step)


def _from_log(log: Log, notes: list[str]) -> list[Finding]:
    """Only the last job's. The run got over an earlier one, which is a note."""
    *before, (job, failure) = zip(log.jobs, log.failures, strict=True)
    if earlier := [_what(error, failed.last_step) for failed, error in before if error]:
        notes.append(f"{counted(len(earlier), 'earlier job')} crashed. In the last: {earlier[-1]}")
    if failure is None:
        if log.status is None and log.grows:
            notes.append("The log breaks off without an error. Its job may hang, or have been killed.")
        return []
    evidence = _what(failure, job.last_step)
    reported = {failure.rank, *failure.other_ranks}
    silent = [rank for rank in range(job.ranks or 0) if rank not in reported]
    if failure.other_ranks:
        evidence += f" {counted(len(failure.other_ranks), 'more rank')} followed."
    if failure.kind == "timeout" and 0 < len(silent) <= len(reported) / 2:
        evidence += f" No timeout comes from {ranks_text(silent)}."
    step = job.last_step + 1 if job.last_step else job.first_step
    return [replace(incident("crash", failure.rank, None, evidence, _action(failure)), step=step)]


def _what(failure: Failure, last_step: int | None) -> str:
    who = "A rank" if failure.rank is None else f"Rank {failure.rank}"
    what = {
        "out_of_memory": f"{who} ran out of memory",
        "timeout": f"{who} was the first to time out in a collective",
        "killed": f"{'The job' if failure.rank is None else who} was killed",
        "error": f"{who} failed first",
    }
    when = f"after step {last_step}" if last_step else "before any step was logged"
    return f"{what[failure.kind]}, {when}: {failure.line.rstrip('.')}."


def _action(failure: Failure) -> str:
    match failure.kind:
        case "out_of_memory" if "oom" in failure.line:
            return "The node's own memory was full. Use fewer loader workers, or ask the scheduler for more."
        case "out_of_memory" if _unallocated(failure.line) > max(_bytes(r"Tried to allocate {}", failure.line), 2**30):
            return (
                "More was reserved and unused than it asked for, so memory is fragmented. "
                "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
            )
        case "out_of_memory":
            return "Recompute activations or use a smaller microbatch. A memory snapshot would show what held it."
        case "timeout":
            return (
                "A rank that times out was waiting for another, so suspect those that did not. To name it, set "
                "TORCH_NCCL_DUMP_ON_TIMEOUT=1, and give `diagnose` the dumps."
            )
        case "killed":
            return "Ask the scheduler why: a time limit, a preemption, a cancellation, or a node out of memory."
        case _ if re.search(r"\b(nan|inf)\b", failure.line, re.IGNORECASE):
            return AFTER_NON_FINITE
        case _ if failure.line.startswith("failed (exitcode"):
            return "It left no error in this log. Read that rank's own stderr, and its node's `dmesg`."
        case _:
            return "Fix the error. Its traceback is in the log."


def _unallocated(line: str) -> float:
    """Before PyTorch 2.1 the message gave what was reserved and what was allocated."""
    older = _bytes("{} reserved in total", line) - _bytes("{} already allocated", line)
    return _bytes("{} is reserved by PyTorch but unallocated", line) or older


def _bytes(pattern: str, line: str) -> float:
    found = re.search(pattern.format(r"(\d+(?:\.\d+)?) ([KMG]iB)"), line)
    return float(found[1]) * _UNITS[found[2]] if found else 0


CAUSE = Cause(
    name="crash",
    meaning="A rank failed or was killed, which ended the job.",
    needs="a run or a log",
    find=find,
    is_urgent=True,
)
