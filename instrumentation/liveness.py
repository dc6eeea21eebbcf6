"""The format of a run's `live/` folder, from which a job's status is worked out. Free of torch.

rank00003.json           the rank's heartbeat, overwritten in place
rank00003.position       its exact position, where the run is on a local disk
rank00003.signal.txt     its Python stacks at a fatal signal; empty until then
rank00003.stacks.txt     its Python stacks when it stalled, or the traceback of its error
flight/nccl-rank00003.json, gloo-rank00003.json
                         its flight recorder at that moment
first-exit.json          from a launcher: the rank that it saw die first
"""

import hashlib
import json
import os
import re
import socket
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Literal

import psutil

from moescope.instrumentation.flight_recorder import Collectives
from moescope.instrumentation.labels import Label

FORMAT = 1  # The version of the heartbeat and hosts files.
FOLDER = "live"
PREVIOUS_FOLDER = "live-previous"  # The job before a resume leaves its evidence here.
FLIGHT_FOLDER = "flight"
FIRST_EXIT_FILE = "first-exit.json"
HOSTS_FILE = "hosts.json"

TICK_S = 1.0  # How often the heartbeat's thread looks at its rank. A small job beats that often.
LONG_ACTIVITY_S = 1800  # For a checkpoint, an evaluation, a compilation, a capture and a job's first step.

# A position is text of a fixed size: the step in STEP_BYTES, then `state|microbatch|layer|phase|stage`.
POSITION_BYTES, STEP_BYTES = 128, 16

# Where a rank is in relation to its `stage`: before the step's first one, in it, waiting for it, or after it.
StageState = Literal["before", "in", "waiting", "after"]
STAGE_STATES: dict[str, StageState] = {"b": "before", "i": "in", "w": "waiting", "a": "after"}
ProcessState = Literal["alive", "stopped", "dead"]
# An `echo` is the failure of a collective because a peer is gone, and a `timeout` because a peer did not come.
ErrorKind = Literal["out_of_memory", "non_finite", "timeout", "echo", "error"]

_LONG_STAGE = re.compile(r"checkpoint|ckpt|save|eval|validat|compil|warm|rollout|generat|capture")
_LOCAL_FILE_SYSTEMS = ("ext2", "ext3", "ext4", "xfs", "tmpfs", "overlay")


@dataclass(frozen=True, slots=True, kw_only=True)
class Position:
    step: int = 0  # The one in progress, or else the last that ended.
    in_step: bool = False
    state: StageState = "before"
    stage: str | None = None
    microbatch: int | None = None
    layer: int | None = None
    phase: str | None = None

    @property
    def label(self) -> str:
        place = Label(step=self.step, microbatch=self.microbatch, layer=self.layer, stage=self.stage, phase=self.phase)
        return str(place)


@dataclass(frozen=True, slots=True)
class Process:
    machine: str | None  # A digest that is equal where process ids mean the same. It is no host name.
    pid: int
    started: int  # In clock ticks since boot, which tells a process from a later one with its id.


@dataclass(frozen=True, slots=True, kw_only=True)
class Failure:
    kind: ErrorKind
    message: str
    time: float
    position: Position


@dataclass(frozen=True, slots=True, kw_only=True)
class Sighting:
    """What a rank sees of another on its node, which may be dead or frozen."""

    rank: int
    process: ProcessState | None
    position: Position | None


@dataclass(slots=True, kw_only=True)
class Beat:
    """Times are epoch seconds on rank 0's clock."""

    format: int = FORMAT
    count: int = 0
    rank: int
    time: float
    interval_s: float  # Between beats.
    process: Process
    on_gpu: bool = False
    position: Position
    position_file: str | None = None  # By which the node's other ranks can map its position.
    call: str | None = None  # The function of torch.distributed that the training thread is in.
    frame: str | None = None  # The program's line that the training thread is on.
    moved: float  # When its position last changed, or it issued a collective.
    still_s: float = 0  # Since then, less the time for which the system kept it from running.
    stall_after_s: float  # How long without progress in a step counts as a stall.
    excuse: str | None = None  # Why longer is no stall: checkpoint, compilation, ...
    excused_s: float = 0  # For how long.
    step_s: float | None = None  # The median of its last steps.
    device_memory: float | None = None  # The allocator's peak, as a share of the device's memory.
    host_memory: float | None = None  # What is in use, as a share of the node's or the cgroup's limit.
    metrics: dict[str, float | str] = field(default_factory=dict)  # Rank 0's last row. NaN is stored as text.
    # These three are set only while it makes no progress, or when it fails.
    collectives: Collectives | None = None
    trail: list[str] = field(default_factory=list)  # Labels of the last stages that it entered.
    sightings: list[Sighting] = field(default_factory=list)
    failure: Failure | None = None
    ended: str | None = None  # The status that its recorder was closed with.
    count_again: int = 0  # Differs from `count` if the file was read half way through a write.


def rank_file(run: Path, rank: int, suffix: str) -> Path:
    return run / FOLDER / f"rank{rank:05d}{suffix}"


def is_long_stage(stage: str) -> bool:
    """Whether a rank may stay in it for minutes without being stalled."""
    return _LONG_STAGE.search(stage.lower()) is not None


def decode_position(data: bytes) -> Position | None:
    """None if it is damaged."""
    try:
        step, in_step = data[:STEP_BYTES].split()
        state, microbatch, layer, phase, stage = data[STEP_BYTES:].decode(errors="replace").rstrip().split("|", 4)
        return Position(
            step=int(step),
            in_step=in_step == b"1",
            state=STAGE_STATES[state],
            stage=stage or None,
            microbatch=int(microbatch) if microbatch else None,
            layer=int(layer) if layer else None,
            phase=phase or None,
        )
    except (ValueError, KeyError):
        return None


def note_first_exit(run: Path, rank: int, how: str) -> None:
    """For a launcher, before it ends the other ranks. `how` continues "rank 3 ...", as in "was killed by SIGKILL"."""
    with suppress(OSError), open(run / FOLDER / FIRST_EXIT_FILE, "x") as file:
        json.dump({"format": FORMAT, "rank": rank, "how": how}, file)


@cache
def this_machine() -> str | None:
    try:
        parts = (Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/pid"))
    except OSError:
        return None
    return hashlib.sha256(f"{parts} {socket.gethostname()}".encode()).hexdigest()[:16]


def this_process() -> Process:
    return Process(this_machine(), os.getpid(), _started(psutil.Process()))


def process_state(process: Process) -> ProcessState | None:
    """None if this machine cannot tell."""
    if process.machine is None or process.machine != this_machine() or not 0 < process.pid < 2**31:
        return None
    try:
        found = psutil.Process(process.pid)
        status = found.status()
        # A process that is exiting gives up its memory first, and may take seconds to close its GPU.
        if _started(found) != process.started or status == psutil.STATUS_ZOMBIE or not found.memory_info().vms:
            return "dead"
        return "stopped" if status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP) else "alive"
    except psutil.ZombieProcess:
        return "dead"
    except psutil.Error:
        return "dead" if _is_gone(process.pid) else None


def _started(process: psutil.Process) -> int:
    return round((process.create_time() - psutil.boot_time()) * os.sysconf("SC_CLK_TCK"))


def _is_gone(pid: int) -> bool:
    try:
        os.kill(pid, 0)  # Sends nothing. /proc may hide the processes of other users.
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


def on_local_disk(path: Path) -> bool:
    """Whether the path is on a local file system, where locks and memory maps are safe."""
    resolved = path.resolve()
    holding = [mount for mount in psutil.disk_partitions(all=True) if resolved.is_relative_to(mount.mountpoint)]
    return (
        bool(holding) and max(reversed(holding), key=lambda mount: len(mount.mountpoint)).fstype in _LOCAL_FILE_SYSTEMS
    )
