"""Follow a log's launches, endings and errors, to tell its jobs apart and say how each one ended."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import msgspec

from moescope.instrumentation.schema import without_secrets

FailureKind = Literal["out_of_memory", "timeout", "killed", "error"]

_BEGINNINGS = ("launch", "mesh", "training", "restart")
_MEGATRON_AXES = {"pipeline-model": "pp", "data": "dp", "context": "cp", "tensor-model": "tp"}
# What the launcher and the other ranks say once one rank has gone, and what NCCL says before it gives the reason.
_ECHO = re.compile(
    r"ChildFailedError|Connection (reset|closed)|communicator was aborted|remote process exited|Broken"
    r"|unhandled cuda error|ncclUnhandledCudaError"
)
_NCCL_PREFIX = re.compile(r"\[E(\d+ [\d:.]+) .*?(?=Watchdog)")  # With the day and the time.
_LINE_CHARACTERS = 400


class Event(NamedTuple):
    kind: str
    order: float  # Its place among the lines: a time, or a position in a log without a clock.
    time: float | None
    rank: int | None
    detail: str | None
    lines_before: int  # How many lines of steps precede it.
    after_step: int  # The step of the last of those.


class Failure(msgspec.Struct, frozen=True):
    kind: FailureKind
    rank: int | None  # The first to report it.
    line: str  # The only text that is kept from a log.
    other_ranks: list[int]  # Those that reported the same kind later.


@dataclass(slots=True)
class PrintedJob:
    order: float = -math.inf  # The lines of its steps come after this.
    lines_before: int = 0
    launched: float | None = None
    started: float | None = None
    ended: float | None = None
    first_step: int | None = None
    status: str | None = None
    device: str | None = None
    sizes: dict[str, int] = field(default_factory=dict)  # `ranks`, the mesh's axes, and sizes under Megatron's names.
    errors: list[Event] = field(default_factory=list)
    initializing_s: float = 0
    has_root_cause: bool = False  # torchrun has printed that heading. The next rank that it lists exited first.
    exited_first: int | None = None

    @property
    def has_failed(self) -> bool:
        return any(error.kind in ("out_of_memory", "timeout", "killed") for error in self.errors)

    @property
    def mesh(self) -> dict[str, int]:
        """With experts' ranks taken out of the data-parallel ones, so that the product is the number of ranks."""
        mesh: dict[str, int] = {axis: self.sizes[axis] for axis in ("pp", "dp", "cp", "tp") if axis in self.sizes}
        ep = self.sizes.get("ep") or self.sizes.get("expert_model_parallel_size") or 1
        if "dp" in mesh and mesh["dp"] % ep == 0:
            mesh |= {"dp": mesh["dp"] // ep, "ep": ep}
        return mesh if math.prod(mesh.values()) == self.sizes.get("ranks") else {}

    def failure(self, last_step: int | None) -> Failure | None:
        """The first error that no step follows. A program may catch an error, print it and go on."""
        errors = [error for error in self.errors if last_step is None or error.after_step >= last_step]
        if self.status:  # Tearing down often prints errors, and the last save or evaluation can still fail.
            errors = [error for error in errors if error.kind in ("out_of_memory", "timeout")]
        if not any(error.kind == "traceback" for error in errors):
            errors = [error for error in errors if error.kind != "error"]
        errors = [error for error in errors if error.kind != "traceback"]
        if not errors:
            return None
        first = _first(errors)
        line = _NCCL_PREFIX.sub("", re.sub(r"\x1b\[[\d;]*m", "", first.detail or ""))[:_LINE_CHARACTERS].strip()
        rank = self.exited_first if first.rank is None else first.rank
        others = {error.rank for error in errors if error.kind == first.kind and error.rank is not None} - {rank}
        if _is_by_launcher(first):  # srun's label on that line is the node's number.
            rank, others = self.exited_first if "exitcode" in line else None, set()
        return Failure(first.kind, rank, without_secrets(line), sorted(others))  # type: ignore[arg-type]


def _is_by_launcher(error: Event) -> bool:
    return (error.detail or "").startswith(("failed (exitcode", "CANCELLED", "got signal"))


def _first(errors: list[Event]) -> Event:
    """The order of lines says little where each rank has a file. A rank that times out was waiting for another."""
    timeouts = [error for error in errors if error.kind == "timeout"]
    waiting = {error.rank for error in timeouts}

    def comes_later(error: Event) -> tuple[bool, bool]:
        never_waited = error.rank is not None and not waiting & {error.rank, None}
        is_own_fault = error.kind == "out_of_memory" or (never_waited and not _is_by_launcher(error))
        return bool(_ECHO.search(error.detail or "")), bool(timeouts) and not is_own_fault

    first = min(errors, key=comes_later)
    stamped = [(found[1], error) for error in timeouts if (found := _NCCL_PREFIX.match(error.detail or ""))]
    return min(stamped, key=lambda pair: pair[0])[1] if first.kind == "timeout" and stamped else first


def printed_jobs(events: Iterable[Event]) -> list[PrintedJob]:
    """Every rank may print a job's first lines, so a new job begins only after a step or a fatal error."""
    jobs = [PrintedJob()]
    for event in events:
        job = jobs[-1]
        if event.kind in _BEGINNINGS and (event.lines_before > job.lines_before or job.has_failed):
            job = PrintedJob(event.order, event.lines_before, device=job.device, sizes=job.sizes.copy())
            jobs.append(job)
        _take(job, event)
    return jobs


def _take(job: PrintedJob, event: Event) -> None:
    detail = event.detail or ""
    match event.kind:
        case "initialized":
            job.initializing_s = float(detail)
        case "launch" if event.time:
            # Megatron's first stamp comes late, just after it has said how long it took to get there.
            time = event.time - (job.initializing_s if detail.startswith("initialized") else 0)
            job.launched = min(job.launched or time, time)
        case "loaded":
            job.first_step = int(detail) + 1
        case "training":
            job.started = job.started or event.time
            job.first_step = int(detail) if detail else job.first_step
            job.errors, job.has_root_cause, job.exited_first = [], False, None
        case "finished" | "stopped":
            job.status, job.ended = event.kind, event.time
        case "root_cause":
            job.has_root_cause = True
        case "exited" if job.has_root_cause and job.exited_first is None:
            job.exited_first = int(detail)
        case "device":
            job.device = detail
        case "mesh":
            job.sizes |= _mesh(detail)
        case "size" | "sizes":
            job.sizes |= _sizes(detail)
        case "out_of_memory" | "timeout" | "killed" | "traceback" | "error":
            job.errors.append(event)


def _mesh(text: str) -> dict[str, int]:
    if ranks := re.match(r"\d+", text):  # Megatron.
        axes = re.findall(r"([a-z-]+)-parallel[ -]size: (\d+)", text)
        return {"ranks": int(ranks[0])} | {_MEGATRON_AXES[name]: int(n) for name, n in axes if name in _MEGATRON_AXES}
    if listed := re.match(r"\[(.*?)\], \[(.*?)\]", text):  # TorchTitan until 0.2: its names, and then their sizes.
        pairs = list(zip(re.findall(r"\w+", listed[1]), re.findall(r"\d+", listed[2]), strict=False))
    else:
        pairs = re.findall(r"(\w+)=(\d+)", text)
    mesh = {
        axis: math.prod(int(size) for name, size in pairs if name.startswith(axis)) for axis in ("pp", "dp", "cp", "tp")
    }
    ep = math.prod(int(size) for name, size in pairs if name in ("ep", "dp_shard_in_ep"))
    return mesh | {"ranks": math.prod(mesh.values()), "ep": ep}


def _sizes(text: str) -> dict[str, int]:
    patterns = {
        "seq_length": r"(?:seq_length \.+|sequence length) (\d+)",
        "train_iters": r"(?:train_iters \.+|total steps) (\d+)",
        "expert_model_parallel_size": r"expert_model_parallel_size \.+ (\d+)",
        "global_batch_size": r"global batch size (\d+)",
        "tokens": r"(\d+) tokens per train step",
    }
    sizes = {name: int(found[1]) for name, pattern in patterns.items() if (found := re.search(pattern, text))}
    if "global_batch_size" in sizes:
        sizes["tokens"] = sizes["global_batch_size"] * sizes.get("seq_length", 0)
    return sizes
