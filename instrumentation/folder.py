"""Claiming a run folder for one job, anew or from a checkpoint, and keeping its run.json."""

import platform
import shutil
import subprocess
import sys
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from moescope.instrumentation import liveness, schema
from moescope.instrumentation.job import RankGroup
from moescope.instrumentation.schema import RecordingError
from moescope.instrumentation.writer import write_part

ROUTING_ASKED, PROFILE_ASKED = 1, 2  # Bits of the number that rank 0 sends before each step.


class RunFolder:
    """Every rank holds the lock, so that not even the survivors of a killed job can share a run with the next."""

    def __init__(
        self, run: Path, job: RankGroup, info: dict[str, Any], placement: Any, resume_after: int | None
    ) -> None:
        self.run, self._rank = run, job.rank
        self._held = ExitStack()
        self._info: dict[str, Any] = {}
        problem = None
        try:
            if job.rank == 0:
                self._claim(job, info, placement, resume_after)
        except RecordingError as error:
            problem = str(error)
        except OSError as error:
            problem = f"{run} cannot be written: {error.strerror}. Name a folder that is writable and has free space."
        if problem := job.gather(problem)[0]:
            raise RecordingError(problem)
        run.mkdir(parents=True, exist_ok=True)  # Nodes need not share a disk.
        self._held.enter_context(schema.locked(run, shared=True))

    def update(self, **info: Any) -> None:
        if self._rank:
            return
        self._info |= info
        try:
            schema.write_run(self.run, self._info)
        except OSError as error:
            schema.warn(f"{self.run / schema.RUN_FILE} was not updated: {error.strerror}.")

    def take_triggers(self) -> int:
        """What the trigger files ask for, as bits. The files are removed."""
        asked = 0
        for bit, name in ((ROUTING_ASKED, schema.TRIGGER_ROUTING), (PROFILE_ASKED, schema.TRIGGER_PROFILE)):
            with suppress(OSError):
                (self.run / name).unlink()
                asked |= bit
        return asked

    def release(self) -> None:
        self._held.close()

    def _claim(self, job: RankGroup, info: dict[str, Any], placement: Any, resume_after: int | None) -> None:
        if resume_after is None:
            schema.require_unused(self.run)
        self.run.mkdir(parents=True, exist_ok=True)
        with schema.locked(self.run):
            if resume_after is None:
                schema.require_unused(self.run)  # Again: another job may have begun since.
            before = schema.read_run(self.run) if schema.is_run(self.run) else {}
            kept = resume_after or 0
            _supersede(self.run, kept)
            _set_aside_heartbeats(self.run)
            segments = [
                segment | {"last_step": min(segment["last_step"] or kept, kept)}
                for segment in before.get("segments", [])
                if segment["first_step"] <= kept
            ]
            segments.append({"first_step": kept + 1, "last_step": None, "mesh": job.mesh, "placement": placement})
            self._info = before | info
            self._info |= {
                "status": "running",
                "started": before.get("started") or datetime.now(UTC).isoformat(timespec="seconds"),
                "device": job.devices[0]["name"],
                "devices": job.devices,
                "versions": _versions(),
                "git_commit": _git_commit(),
                "segments": segments,
            }
            schema.write_run(self.run, self._info)


def _set_aside_heartbeats(run: Path) -> None:
    """A job that is queued again starts before anyone has looked at why the last one ended."""
    live, previous = run / liveness.FOLDER, run / liveness.PREVIOUS_FOLDER
    if live.is_dir():
        shutil.rmtree(previous, ignore_errors=True)
        live.rename(previous)
    live.mkdir()


def _supersede(run: Path, last_kept: int) -> None:
    """Remove the rows of steps that are about to be trained again. A kill half way leaves that to the next resume."""
    for table in schema.TABLES:
        for draft in (run / table).glob(".*.tmp"):
            draft.unlink()
        settled = set()  # A rank's parts follow one another, so only one of them can straddle the checkpoint.
        for part in reversed(schema.parts(run, table)):
            first_step, rank = schema.part_origin(part) or (0, None)
            blocks = run / schema.BLOCKS / part.name
            if first_step > last_kept:
                if table == "load":
                    blocks.unlink(missing_ok=True)
                part.unlink()
            elif rank is not None and rank not in settled:
                settled.add(rank)
                try:
                    rows = pq.ParquetFile(part).read()
                except pa.ArrowException as error:
                    raise RecordingError(f"{part} is damaged ({error}). Remove it, and resume again.") from None
                if len(kept := rows.filter(pc.field("step") <= last_kept)) < len(rows):
                    if table == "load":
                        blocks.unlink(missing_ok=True)
                    write_part(kept, part)
    for capture in (run / schema.PROFILES).glob("step*-rank*.json.gz"):
        if (step := capture.name[4:].partition("-")[0]).isdigit() and int(step) > last_kept:
            capture.unlink()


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
