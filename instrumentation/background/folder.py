"""Claiming a run folder for one job, and keeping its run.json. Only the background thread uses this."""

import os
import platform
import subprocess
import sys
from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

from moescope.instrumentation import schema
from moescope.instrumentation.background import earlier_jobs
from moescope.instrumentation.job import Job

ROUTING_ASKED, PROFILE_ASKED = 1, 2  # Bits of what the trigger files ask for.
MAX_NOTES = 20
ANOTHER_MODEL = "The folder held a run of a model with other experts. Its rows are now the `superseded_` tables."


class FolderLock:
    """Every rank holds it, so that not even the survivors of a killed job can share a run with the next."""

    def __init__(self, run: Path) -> None:
        run.mkdir(parents=True, exist_ok=True)  # Nodes need not share a disk.
        self._path = run / schema.LOCK_FILE
        self._file = open(self._path, "a+b")  # noqa: SIM115 It is held until the job ends.

    def take(self, exclusive: bool) -> None:
        schema.take_lock(self._path.parent, self._file, exclusive)

    def is_intact(self) -> bool:
        """False once the folder was removed, also if another run now stands in its place."""
        try:
            return os.path.samestat(os.fstat(self._file.fileno()), self._path.stat())
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return False

    def release(self) -> None:
        self._file.close()


class RunFile:
    """Rank 0's run.json. A folder that holds a run is continued: after `resume_after`, or else after its last step."""

    def __init__(self, run: Path, job: Job, info: dict[str, Any], placement: Any, resume_after: int | None) -> None:
        self._run, self._job, self._placement = run, job, placement
        self._devices: list[dict[str, Any]] = [{"rank": rank} for rank in range(job.size)]
        self._hosts = [""] * job.size
        before = schema.read_run(run) if schema.is_run(run) else {}
        self._segments = [{"job": number} | part for number, part in enumerate(before.get("segments", []), 1)]
        self._jobs = before.get("jobs", [])
        self.number = max((entry["job"] for entry in self._jobs + self._segments), default=0) + 1
        if self._jobs and self._jobs[-1]["ended"] is None:
            self._jobs[-1] |= earlier_jobs.last_seen(run, self._jobs[-1])
        earlier_jobs.set_aside_heartbeats(run, self.number - 1)
        if len({_router_sizes(before), _router_sizes(info)} - {None}) > 1:  # Their rows could not be read together.
            before, resume_after = {"recording_notes": [ANOTHER_MODEL]}, 0
        self.origin = earlier_jobs.last_step(run) if resume_after is None else resume_after  # Steps count on from it.
        self._entry: dict[str, Any] = {
            "job": self.number, "first_step": None, "last_step": None, "ranks": job.size,
            "process_started": job.launched, "started": None, "ended": None, "status": "running",
        }  # fmt: skip
        self._segment: dict[str, Any] = {}
        self.info: dict[str, Any] = (
            before | info | {"format": schema.FORMAT, "status": "running", "git_commit": _git_commit()}
        )
        self.info |= {"started": before.get("started") or datetime.now(UTC).isoformat(timespec="seconds")}
        self.info |= {"versions": _versions(), "recording_notes": before.get("recording_notes", [])}
        self.is_saved = False
        if resume_after is not None:
            self._keep_through(resume_after)

    def begin(self, first_step: int, may_supersede: bool) -> None:
        """The job's first step has ended, so its number is known."""
        self._entry["first_step"] = first_step
        if may_supersede:
            self._keep_through(first_step - 1)
        self.is_saved = False

    def update(self, info: dict[str, Any]) -> None:
        self.info |= info
        self.is_saved = False

    def update_job(self, **entry: Any) -> None:
        self._entry |= entry
        self.is_saved = False

    def add_note(self, note: str) -> None:
        notes = self.info["recording_notes"]
        if note not in notes:
            self.update({"recording_notes": [*notes, note][-MAX_NOTES:]})

    def add_device(self, rank: int, host: str, device: dict[str, Any]) -> None:
        self._hosts[rank], self._devices[rank] = host, device
        self.is_saved = False

    def note_absent(self, rank: int, step: int) -> bool:
        """Keep the first step that a rank recorded nothing of. Returns whether that is news."""
        absent = self._segment.setdefault("absent_from", {})
        if is_news := str(rank) not in absent:
            absent[str(rank)], self.is_saved = step, False
        return is_news

    @property
    def hosts(self) -> list[str]:
        return self._hosts.copy()

    def save(self) -> None:
        nodes = {host: node for node, host in enumerate(dict.fromkeys(filter(None, self._hosts)))}
        devices = [
            {"rank": rank, "node": nodes.get(host)} | device
            for rank, (host, device) in enumerate(zip(self._hosts, self._devices, strict=True))
        ]
        first_step = self._segment.get("first_step", self.origin + 1)
        segment = {"first_step": first_step, "last_step": None, "mesh": self._job.mesh, "placement": self._placement}
        segments = [*_cut(self._segments, first_step - 1), segment | {"job": self.number} | self._segment]
        about = {"device": devices[0].get("name"), "devices": devices}
        schema.write_run(self._run, self.info | about | {"segments": segments, "jobs": [*self._jobs, self._entry]})
        self.is_saved = True

    def _keep_through(self, step: int) -> None:
        if self.number > 1:
            earlier_jobs.supersede(self._run, step, self._segments, self.number - 1)
        self._segment["first_step"] = step + 1


def take_triggers(run: Path) -> int:
    """What the trigger files ask for, as bits. The files are removed."""
    asked = 0
    for bit, name in ((ROUTING_ASKED, schema.TRIGGER_ROUTING), (PROFILE_ASKED, schema.TRIGGER_PROFILE)):
        with suppress(OSError):
            (run / name).unlink()
            asked |= bit
    return asked


def _router_sizes(info: dict[str, Any]) -> tuple[int, int | None] | None:
    """None if it states no experts, as a pipeline's dense stage may not."""
    sizes = info.get("routing") or {}
    return (sizes["num_experts"], sizes.get("top_k")) if sizes.get("num_experts") else None


def _cut(segments: list[dict[str, Any]], last_step: int) -> list[dict[str, Any]]:
    kept = (segment for segment in segments if segment["first_step"] <= last_step)
    return [segment | {"last_step": min(segment.get("last_step") or last_step, last_step)} for segment in kept]


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in ("moescope", "torch", "triton", "pyarrow"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def _git_commit() -> str | None:
    """The commit of the program's own checkout, or else of the one that it was started in."""
    for folder in (Path(sys.argv[0]).parent, Path()):
        with suppress(OSError, subprocess.SubprocessError):
            command = ["git", "-C", str(folder), "rev-parse", "HEAD"]
            return subprocess.run(command, capture_output=True, text=True, check=True, timeout=10).stdout.strip()
    return None
