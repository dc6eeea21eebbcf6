"""What a job does with the records of the jobs before it. It sets them aside, and deletes none."""

import json
import re
import shutil
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from moescope.instrumentation import liveness, schema
from moescope.instrumentation.writer import write_part

MAX_LOOSE_FILES = 100  # An older job's `live/` with more is kept only as its rows of `endings`.


def last_step(run: Path) -> int:
    """The last step that the run holds, or 0."""
    for part in reversed(schema.parts(run, "metrics")):
        with suppress(pa.ArrowException, OSError):
            return pc.max(pq.ParquetFile(part).read(["step"])["step"]).as_py() or 0
    return 0


def last_seen(run: Path, job: dict[str, Any]) -> dict[str, Any]:
    """For the entry of a job that did not close: how far rank 0's last heartbeat shows that it got."""
    try:
        beat = json.loads(liveness.rank_file(run, 0, ".json").read_bytes())
        finished = beat["position"]["step"] - beat["position"]["in_step"]
        seen = {"ended": beat["time"], "last_step": max(finished, _last_position(run), last_step(run))}
        return seen | {"status": "failed" if beat["failure"] else "killed"}
    except (OSError, ValueError, KeyError):
        return {"ended": (run / schema.RUN_FILE).stat().st_mtime, "last_step": last_step(run), "status": "killed"}


def _last_position(run: Path) -> int:
    """The last step that rank 0 ended. A heartbeat may be a second old, but on a local disk its position is exact."""
    with suppress(OSError):
        if exact := liveness.decode_position(liveness.rank_file(run, 0, ".position").read_bytes()):
            return exact.step - exact.in_step
    return 0


def supersede(run: Path, last_kept: int, segments: list[dict[str, Any]], last_job: int) -> None:
    """Set aside the rows of steps that are being trained again. A kill half way leaves the rest to the next job."""

    def aside(step: int) -> Path:
        jobs = [segment["job"] for segment in segments if segment["first_step"] <= step]
        return schema.superseded_folder(run, jobs[-1] if jobs else last_job)

    for table in schema.TABLES:
        for draft in (run / table).glob(".*.tmp"):
            draft.unlink()
        settled = set()  # A rank's parts follow one another, so only one of them can straddle the checkpoint.
        for part in reversed(schema.parts(run, table)):
            first_step, rank = schema.part_origin(part) or (0, None)
            if rank is None or rank in settled:
                continue
            if first_step > last_kept:
                _drop_blocks(part)
                _move(part, aside(first_step) / table)
            else:
                settled.add(rank)
                _split(part, last_kept, aside(first_step) / table / schema.part_name(last_kept + 1, rank))
    for folder in (schema.PROFILES, schema.SNAPSHOTS):
        for file in (run / folder).glob("step*-rank*"):
            if (named := re.match(r"step(\d+)-", file.name)) and int(named[1]) > last_kept:
                _move(file, aside(int(named[1])) / folder)


def _split(part: Path, last_kept: int, target: Path) -> None:
    try:
        rows = pq.ParquetFile(part).read()
    except (pa.ArrowException, OSError):  # Readers leave a damaged part out, and name it.
        return
    if len(later := rows.filter(pc.field("step") > last_kept)):
        _drop_blocks(part)
        write_part(later, target)
        write_part(rows.filter(pc.field("step") <= last_kept), part)


def _drop_blocks(part: Path) -> None:
    if part.parent.name == "load":
        (part.parent.with_name(schema.BLOCKS) / part.name).unlink(missing_ok=True)


def _move(path: Path, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    path.rename(folder / path.name)


def set_aside_heartbeats(run: Path, last_job: int) -> None:
    """A job that is queued again starts before anyone has looked at why the last one ended."""
    live, previous = run / liveness.FOLDER, run / liveness.PREVIOUS_FOLDER
    if live.is_dir() and any(live.iterdir()):
        if previous.is_dir():
            number = max(last_job - 1, 0)
            while (older := schema.superseded_folder(run, number) / liveness.FOLDER).exists():
                number += 1  # A job died before it could state its number.
            older.parent.mkdir(parents=True, exist_ok=True)
            previous.rename(older)
        live.rename(previous)
    live.mkdir(exist_ok=True)


def write_endings(run: Path, last_job: int) -> None:
    """Make a part of `endings` of each earlier job's `live/`, so that SQL reaches it and a wide run has few files."""
    older = sorted((run / schema.SUPERSEDED).glob(f"job*/{liveness.FOLDER}"))
    folders = {int(folder.parent.name[3:]): folder for folder in older} | {last_job: run / liveness.PREVIOUS_FOLDER}
    for job, folder in folders.items():
        part = run / schema.ENDINGS / f"job{job:05d}.parquet"
        if not part.exists() and (rows := _endings(folder, job)):
            write_part(pa.Table.from_pylist(rows, schema.arrow_schema(schema.ENDINGS)), part)
        if folder in older and part.exists() and len(list(folder.rglob("*"))) > MAX_LOOSE_FILES:
            shutil.rmtree(folder)


def _endings(folder: Path, job: int) -> list[dict[str, Any]]:
    files: dict[int, list[Path]] = defaultdict(list)
    for file in sorted(folder.rglob("*rank*.*")):
        if named := re.search(r"rank(\d+)\.", file.name):
            files[int(named[1])].append(file)
    return [{"job": job, "rank": rank} | _ending(files[rank]) for rank in sorted(files)]


def _ending(files: list[Path]) -> dict[str, Any]:
    def text(pattern: str) -> str | None:
        return "\n".join(file.read_text(errors="replace") for file in files if file.match(pattern)).strip() or None

    row: dict[str, Any] = {"heartbeat": text("rank*.json"), "stacks": text("*.txt"), "flight_recorder": text("*-rank*")}
    with suppress(ValueError, KeyError, TypeError):
        beat = json.loads(row["heartbeat"])
        failure = beat["failure"] or {}
        position = failure.get("position") or beat["position"]
        row |= {name: position[name] for name in ("step", "layer", "stage")}
        row |= {"time": beat["time"], "ended": beat["ended"], "error": failure.get("message")}
    for file in (file for file in files if file.suffix == ".position" and not row.get("error")):
        if exact := liveness.decode_position(file.read_bytes()):
            row |= {"step": exact.step, "layer": exact.layer, "stage": exact.stage}
    return row
