"""Tell from their content what the files of a source are."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from moescope.analysis.report import counted
from moescope.analysis.sources.cache import NAMES_FILE
from moescope.analysis.sources.readers.dumps import DumpKind, dump_kind
from moescope.analysis.sources.readers.flight import is_flight_dump
from moescope.analysis.sources.readers.kineto_json import EVENTS_START, MAX_HEAD_BYTES
from moescope.analysis.sources.readers.log_lines import is_log
from moescope.analysis.sources.readers.snapshot import is_snapshot
from moescope.analysis.sources.readers.text import TextFile, archive_kind
from moescope.analysis.sources.readers.trainer_state import is_trainer_state
from moescope.analysis.sources.run_file import Run, load_run
from moescope.planning.errors import InputError

FileKind = Literal["nsys-rep", "sqlite", "kineto", "parquet", "npz", "flight", "snapshot", "log", "state"] | DumpKind
ACCEPTED = (
    "Give a run folder, an Nsight Systems .nsys-rep or .sqlite, a PyTorch profiler .json (or .gz, .zst, .xz), "
    "a routing .parquet, a routing dump of Megatron, SGLang or vLLM, a flight-recorder dump, a memory snapshot, "
    "the printed log of Megatron or TorchTitan, a trainer_state.json, or a folder of these."
)
_UNKNOWN = "this is neither a trace nor a routing file, nor a trainer's log"
LISTED_LOG_MB = 4  # How far a text is searched for a trainer's lines, unless it was named by itself.


@dataclass
class Contents:
    run: Run | None = None
    traces: list[tuple[Path, FileKind]] = field(default_factory=list)
    routing: dict[Path, FileKind] = field(default_factory=dict)  # Parquet and .npz files that stand alone.
    dumps: dict[DumpKind, list[Path]] = field(default_factory=dict)  # Other frameworks' routing.
    flight_dumps: list[Path] = field(default_factory=list)  # Of PyTorch's flight recorder, a file for each rank.
    snapshots: list[Path] = field(default_factory=list)  # Of PyTorch's allocator.
    logs: list[Path] = field(default_factory=list)  # Of one run: what it printed, or else its trainer_state.json.
    notes: list[str] = field(default_factory=list)


def discover(path: Path) -> Contents:
    if not path.exists():
        raise InputError(f"{path}: no such file or folder. {ACCEPTED}")
    if not (path.is_dir() or path.is_file()):
        raise InputError(f"{path}: a pipe or a device cannot be read twice. Save it to a file, and give that.")
    if not path.is_dir():
        kind = kind_of(path) or ("log" if is_log(path) else None)
        if kind is None:
            raise InputError(f"{path}: {_describe(path)}. {ACCEPTED}")
        return _group_by_kind({path: kind})
    if (path / "run.json").is_file():
        contents = _group_by_kind({file: kind for file in _files(path / "profiles") if (kind := kind_of(file))})
        contents.run, contents.logs, contents.snapshots = load_run(path), [], []
        contents.notes += contents.run.recording_notes
        if contents.run.config and contents.run.config.balance.forced:
            contents.notes.append(
                "balance.forced was on: routing is made up and even, so this run shows speed, not a trained model or "
                "its routers."
            )
        return contents
    if runs := sorted(marker.parent for marker in path.glob("*/run.json")):
        raise InputError(
            f"{path}: this folder holds {counted(len(runs), 'run')}. Name one of them, such as {runs[-1]}."
        )
    kinds = {file: kind_of(file) for file in _files(path)}
    kinds = {file: None if kind == "sqlite" and _other_database(file) else kind for file, kind in kinds.items()}
    contents = _group_by_kind({file: kind for file, kind in kinds.items() if kind})
    # The folders beneath may hold the dumps of earlier hangs.
    contents.flight_dumps = [file for file in contents.flight_dumps if file.parent == path] or contents.flight_dumps
    stray = [file for file, kind in kinds.items() if kind is None and file.name != NAMES_FILE]
    shown = ", ".join(_with_cause(file, path) for file in stray[:5]) + (", …" if len(stray) > 5 else "")
    if not any(kinds.values()):
        only = f", only {shown}" if stray else ""
        raise InputError(f"{path}: this folder holds no trace or routing file{only}. {ACCEPTED}")
    if contents.logs and (contents.traces or contents.flight_dumps):  # Its steps would be taken for the capture's.
        contents.notes.append(f"The log is a source of its own, and is left out here: {contents.logs[0]}.")
        contents.logs = []
    if stray and not contents.logs:  # A trainer's folder is full of weights and configs.
        contents.notes.append(f"Left out {counted(len(stray), 'file')} of no known kind: {shown}.")
    return contents


def kind_of(file: Path) -> FileKind | None:
    with file.open("rb") as stream:
        head = stream.read(64)
    if head.startswith(b"SQLite format 3\0"):
        return "sqlite"
    if head.startswith(b"NVIDIA Tegra Profiler Report"):
        return "nsys-rep"
    if head.startswith(b"PAR1"):
        return "parquet"
    if is_flight_dump(file):
        return "flight"
    if is_snapshot(file):
        return "snapshot"
    if is_trainer_state(file):
        return "state"
    if dumped := dump_kind(file):
        return dumped
    if head.startswith(b"PK\x03\x04"):
        return "npz" if b".npy" in head else None
    if _is_kineto(file):
        return "kineto"
    return "log" if is_log(file, LISTED_LOG_MB) else None


def _is_kineto(file: Path) -> bool:
    text = b""
    for block in TextFile(file, block_bytes=1 << 18):
        text += block
        if re.match(rb"\s*\[", text):
            return bool(re.match(rb'\s*\[\s*\{.*?"ph"\s*:', text, re.DOTALL))
        if not re.match(rb"\s*(\{|\Z)", text) or len(text) > MAX_HEAD_BYTES:
            return False
        if EVENTS_START.search(text, max(0, len(text) - len(block) - 64)):
            return True
    return False


def _with_cause(file: Path, folder: Path) -> str:
    cause = _describe(file)
    return str(file.relative_to(folder)) + ("" if cause == _UNKNOWN else f" ({cause})")


def _other_database(file: Path) -> bool:
    """A damaged database is not stray: it may be a rank's capture, so reading it must fail aloud."""
    from moescope.analysis.sources.readers import nsight, sqlite

    with sqlite.connect(file) as db:
        return not nsight.is_export(db)


def _files(folder: Path) -> list[Path]:
    """Visible files at any depth, with rank2 before rank10."""
    visible = (
        file
        for file in folder.rglob("*")
        if file.is_file() and not any(part.startswith(".") for part in file.relative_to(folder).parts)
    )
    return sorted(visible, key=_in_order)


def _in_order(file: Path) -> str:
    """A job's errors come after its steps, so its stderr comes after its stdout."""
    return re.sub(r"\d+", lambda number: number[0].zfill(12), re.sub(r"(\.|std)err\b", r"\1~", str(file)))


def _group_by_kind(kinds: dict[Path, FileKind]) -> Contents:
    contents, has_state = Contents(), "state" in kinds.values()
    for file, kind in kinds.items():
        match kind:
            case "parquet" | "npz":
                contents.routing[file] = kind
            case "flight":
                contents.flight_dumps.append(file)
            case "snapshot":
                contents.snapshots.append(file)
            case "log" if has_state:
                pass  # What transformers prints has no step numbers.
            case "log" | "state":
                contents.logs.append(file)
            case "sglang" | "router-trace" | "tokens-per-expert" | "megatron-job" | "routed-experts":
                contents.dumps.setdefault(kind, []).append(file)
            case "nsys-rep" if kinds.get(file.with_suffix(".sqlite")) == "sqlite":
                pass  # Its export is the same capture, and needs no nsys.
            case _:
                contents.traces.append((file, kind))
    return contents


def _describe(file: Path) -> str:
    if archive := archive_kind(file):
        return f"this is {archive}, so unpack it first"
    head = next(iter(TextFile(file, block_bytes=4096)), b"").lstrip().lower()
    if not head:
        return "the file is empty, so the job may have died before writing it"
    if head.startswith((b"<!doctype", b"<html")):
        return "this is a web page, so the download may have failed"
    if head.startswith(b"version https://git-lfs"):
        return "this is a Git LFS pointer, not the file it stands for"
    return _UNKNOWN
