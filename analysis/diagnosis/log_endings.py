"""How a printed log ends: on an error, which is a `crash`, or in a silence, which may be a `hang`."""

import re
import time

from moescope.analysis.diagnosis.finding import Ask, Finding
from moescope.analysis.live.status import duration
from moescope.analysis.report import counted
from moescope.analysis.selection import spans_text
from moescope.analysis.sources.readers.log import Log
from moescope.analysis.sources.readers.log_jobs import Failure

_UNITS = {"KiB": 2**10, "MiB": 2**20, "GiB": 2**30}


def log_crash(log: Log, notes: list[str]) -> list[Finding]:
    """Only the last job's. The run got over an earlier one, which is a note."""
    earlier = [(job, failure) for job, failure in zip(log.jobs[:-1], log.failures, strict=False) if failure]
    if earlier:
        job, last = earlier[-1]
        notes.append(f"{counted(len(earlier), 'earlier job')} crashed. In the last: {_what(last, job.last_step)}")
    job, failure = log.jobs[-1], log.failures[-1]
    if failure is None:
        if log.status is None and log.grows:
            notes.append("The log breaks off without an error. Its job may hang, or have been killed.")
        return []
    evidence = _what(failure, job.last_step)
    reported = {failure.rank, *failure.other_ranks}
    silent = sorted(set(range(job.ranks or 0)) - reported)
    if failure.other_ranks:
        evidence += f" {counted(len(failure.other_ranks), 'more rank')} followed."
    if failure.kind == "timeout" and 0 < len(silent) <= len(reported) / 2:
        evidence += f" No timeout comes from {'rank' if len(silent) == 1 else 'ranks'} {spans_text(silent, most=8)}."
    return [
        Finding(
            cause="crash",
            cost_ms=None,
            rank=failure.rank,
            step=job.last_step + 1 if job.last_step else job.first_step,
            evidence=evidence,
            action=_action(failure),
            ask=Ask("summary"),
        )
    ]


def log_hang(log: Log) -> list[Finding]:
    if log.status != "stalled":
        return []
    last_step = log.jobs[-1].last_step
    return [
        Finding(
            cause="hang",
            cost_ms=None,
            step=last_step and last_step + 1,
            evidence=f"The log has not grown for {duration(time.time() - log.modified)}, and ends on no error. The job "
            "hangs or was killed, unless this is a copy of its log.",
            action="Ask the scheduler whether it lives. If so, give `diagnose` its flight-recorder dumps.",
            ask=Ask("summary"),
        )
    ]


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
            return (
                "Ask the scheduler why: a time limit, a preemption, a cancellation, or a node that was out of memory."
            )
        case _ if re.search(r"\b(nan|inf)\b", failure.line, re.IGNORECASE):
            return "Go back to a checkpoint from before the loss rose, with a lower learning rate or more precision."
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
