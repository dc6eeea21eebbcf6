"""Running a command under a profiler, and leaving a capture that can be shared. Free of torch."""

import ctypes
import hashlib
import itertools
import os
import re
import shlex
import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import IO

from moescope.instrumentation import schema
from moescope.instrumentation.labels import CAPTURE
from moescope.instrumentation.schema import RecordingError

# How `profile_command` tells the recorders in its command which step to capture.
STEP_VARIABLE = "MOESCOPE_CAPTURE_STEP"

# Where NVIDIA's installers put it without adding it to PATH.
_INSTALLED = ("usr/local/cuda*/bin/nsys", "opt/nvidia/nsight-systems*/*/bin/nsys")
# Everything else is emptied. The environment, the command line and the job's output are in several other tables.
_KEPT_TABLES = re.compile(
    r"StringIds|ThreadNames|ANALYSIS_DETAILS|PROFILER_OVERHEAD|META_DATA_EXPORT|(CUPTI|CUDA|NVTX|NCCL|ENUM)_\w+"
    r"|TARGET_INFO_(SESSION_START_TIME|GPU|CUDA_\w+)"
)
# Progress bars, and the names of scratch files that are gone by the time that anyone reads them.
_NSYS_PROGRESS = re.compile(
    rb"\r?\[\d/\d\] \[[^\]]*\] profile\.nsys-rep\n?|\t\S*moescope-capture-\S*\n|(Generated:|Generating '[^']*'"
    rb"|Collecting data\.\.\.|Processing events\.\.\.|Capture range \w+ in the application\.)\n"
)
_STRING_COLUMN = re.compile(r"\w*[nN]ame(Id)?|\w*[tT]extId")


def find_nsys() -> Path | None:
    if found := shutil.which("nsys"):
        return Path(found)
    return next((path for pattern in _INSTALLED for path in sorted(Path("/").glob(pattern), reverse=True)), None)


def profile_command(command: Sequence[str], run: Path, tool: str | None = None, step: int | None = None) -> int:
    """Run a command, capture it into the run's profiles, and return its exit status.

    With a step, the recorders in the command capture that step. Without, all of the program is captured.
    `tool` is "nsys" or "torch"; by default nsys, if it is installed.
    """
    if not command or not shutil.which(command[0]):
        raise RecordingError(f"{command[0] if command else 'COMMAND'}: no such program. Give one after `--`.")
    nsys = None if tool == "torch" else find_nsys()
    if tool == "nsys" and not nsys:
        raise RecordingError("nsys is not on PATH. Install Nsight Systems, or use --with torch.")
    run = run.absolute()
    node = os.environ.get("SLURM_NODEID") or os.environ.get("NODE_RANK") or ""
    stem = run / schema.PROFILES / (f"profile-node{int(node)}" if node.isdigit() and int(node) else "profile")
    if earlier := sorted(stem.parent.glob(f"{stem.name}.*")):
        raise RecordingError(f"{earlier[0]} exists, and a capture is never overwritten. Name another run.")
    environment = dict(os.environ) | ({STEP_VARIABLE: str(step)} if step else {})
    if nsys:
        status = _under_nsys(nsys, command, environment, stem, step)
    else:
        status = _wait_for(command if step else _under_torch(command, run), environment)
    exported = nsys is not None and stem.with_suffix(".sqlite").exists()
    if not exported and not any((run / schema.PROFILES).glob(f"step{step}-*" if step else "profile*")):
        if status:
            return status
        raise RecordingError(
            f"{command[0]} ended and nothing was captured. A step is captured only if the program reaches it, with a "
            f"moescope Recorder that writes to {run}. Leave out --step to capture the whole program."
        )
    print(f"The capture is in {stem.parent}. Next: moescope kernels {shlex.quote(str(run))}", file=sys.stderr)
    if not schema.is_run(run):
        # The arguments are left out: they may hold a credential.
        schema.write_run(run, {"status": "failed" if status else "finished", "program": Path(command[0]).name})
    return status


def _under_torch(command: Sequence[str], run: Path) -> list[str]:
    arguments = list(command[1:])
    options = []
    while arguments and re.fullmatch(r"-[uOBEsq]+", arguments[0]):
        options.append(arguments.pop(0))
    if not re.fullmatch(r"python[\d.]*", Path(command[0]).name) or not arguments:
        raise RecordingError(
            f"PyTorch's profiler can wrap only `python PROGRAM`, not {command[0]}. Install Nsight Systems, or give "
            "the program a moescope Recorder and name a --step."
        )
    return [command[0], *options, "-m", "moescope.instrumentation.capture", str(run), *arguments]


def _under_nsys(nsys: Path, command: Sequence[str], environment: dict[str, str], stem: Path, step: int | None) -> int:
    cuda = _has_gpu()
    # `--cuda-event-trace` would record which stream waits for which, but its own help warns of false dependencies.
    options = ["--trace=cuda,nvtx", "--cuda-graph-trace=node"] if cuda else ["--trace=nvtx"]
    options += ["--sample=none", "--cpuctxsw=none", "--wait=primary"]
    if b"--discard-environment" in subprocess.run([nsys, "profile", "--help"], capture_output=True).stdout:
        options += ["--discard-environment=true"]
    if step:
        by_range = ["--capture-range=nvtx", f"--nvtx-capture={CAPTURE}", "-e", "NSYS_NVTX_PROFILER_REGISTER_ONLY=0"]
        options += ["--capture-range=cudaProfilerApi"] if cuda else by_range
        options += ["--capture-range-end=stop", "--kill=none"]
    # nsys clears its child's umask, which would leave a run writable by every user of the machine.
    os.umask(umask := os.umask(0o077))
    command = ["sh", "-c", f'umask {umask:03o}; exec "$@"', "sh", *command]
    with tempfile.TemporaryDirectory(prefix="moescope-capture-") as scratch:
        report, export = Path(scratch, "profile.nsys-rep"), Path(scratch, "profile.sqlite")
        status = _wait_for([str(nsys), "profile", *options, "-o", str(report), *command], environment, quiet=True)
        if not report.exists():
            return status
        kept = _keep_private(report, stem.parents[1], stem.name)
        print(f"Nsight's own report, for its viewer, is {kept}", file=sys.stderr)
        exporting = [str(nsys), "export", "--type=sqlite", "--include-json=true", "-o", str(export), str(report)]
        done = subprocess.run(exporting, capture_output=True, text=True, errors="replace")
        if done.returncode or not export.exists():
            cause = done.stderr.strip().rpartition("\n")[2]
            raise RecordingError(f"nsys could not export {kept}: {cause}. Check the free space in {scratch}.")
        try:
            with schema.whole_file(stem.with_suffix(".sqlite")) as draft:
                scrub(export, draft)
        except sqlite3.Error as error:
            raise RecordingError(f"{stem}.sqlite cannot be written: {error}. Check the disk's free space.") from None
    return status


def _keep_private(report: Path, run: Path, name: str) -> Path:
    """Copy Nsight's report to where only its owner reads it, and outside the run, which people pass on whole.

    It holds the job's arguments and output and, unless nsys can discard them, the environments of the user's processes.
    """
    run = run.resolve()
    folder = run.parent / f"{run.name}.private"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.chmod(0o700)  # Fails if another user made it.
    except OSError:  # Such as beside a run that is a mount point.
        folder = Path(tempfile.mkdtemp(prefix="moescope-", suffix=".private"))
    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    kept = next(path for unused in names if not (path := folder / f"{unused}.nsys-rep").exists())
    with schema.whole_file(kept) as draft:
        draft.touch(0o600)
        shutil.copyfile(report, draft)
    return kept


def scrub(export: Path, clean: Path) -> None:
    """Copy an Nsight export without the job's environment, arguments and output. `export` is altered on the way."""
    with closing(sqlite3.connect(export, isolation_level=None)) as db:
        db.execute("PRAGMA journal_mode = OFF")
        db.execute("CREATE TEMP TABLE used (id INTEGER PRIMARY KEY)")
        tables = [name for (name,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
        if "ThreadNames" in tables:  # It lists every process of the machine.
            traced = [name for name in ("NVTX_EVENTS", "CUPTI_ACTIVITY_KIND_RUNTIME") if name in tables]
            processes = " UNION ".join(f"SELECT globalTid >> 24 FROM {name} WHERE globalTid" for name in traced)
            db.execute(f"DELETE FROM ThreadNames WHERE globalTid >> 24 NOT IN ({processes})")
        for table in tables:
            if table == "TARGET_INFO_SYSTEM_ENV":
                _keep_only_host(db)
                continue
            if not _KEPT_TABLES.fullmatch(table):
                db.execute(f'DELETE FROM "{table}"')
                continue
            for _, column, kind, *_ in db.execute(f'PRAGMA table_info("{table}")').fetchall():
                if kind.startswith("INT") and _STRING_COLUMN.fullmatch(column):
                    db.execute(f"INSERT OR IGNORE INTO used SELECT {column} FROM {table} WHERE {column} IS NOT NULL")
        if "StringIds" in tables:
            db.execute("DELETE FROM StringIds WHERE id NOT IN used")
        if "META_DATA_EXPORT" in tables:
            db.execute(
                "DELETE FROM META_DATA_EXPORT WHERE name IN ('EXPORT_HOST', 'EXPORT_USER') OR name GLOB '*_PATH*'"
            )
        db.execute("VACUUM INTO ?", [str(clean)])  # A fresh file: deleted rows linger in the old one's free pages.


def _keep_only_host(db: sqlite3.Connection) -> None:
    """A digest stands for the host's name. It still tells which files share a node, and so its devices and clock."""
    db.execute("DELETE FROM TARGET_INFO_SYSTEM_ENV WHERE name IS NOT 'Hostname'")
    db.create_function("digest", 1, lambda name: f"node-{hashlib.sha256(str(name).encode()).hexdigest()[:8]}")
    db.execute("UPDATE TARGET_INFO_SYSTEM_ENV SET value = digest(value)")


def _has_gpu() -> bool:
    """Ask the driver, as importing torch to ask it would take seconds."""
    try:
        driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    except OSError:
        return False
    return driver.cuInit(0) == 0 and driver.cuDeviceGetCount(ctypes.byref(count)) == 0 and count.value > 0


def _wait_for(command: Sequence[str], environment: dict[str, str], quiet: bool = False) -> int:
    """Run to the end, passing on a request to stop. `quiet` filters nsys's progress lines out of the output."""
    process = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE if quiet else None)
    relay = threading.Thread(target=_relay, args=[process.stdout], daemon=True)
    relay.start()
    handler = signal.signal(signal.SIGTERM, lambda number, frame: process.terminate())
    try:
        status = process.wait()
    except KeyboardInterrupt:
        try:
            process.wait(2)  # A terminal has already told it. A plain `kill -INT` has not.
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)
            process.wait()
        status = -signal.SIGINT  # Ctrl-C is how a capture of a long program is ended, so what it has is kept.
    finally:
        signal.signal(signal.SIGTERM, handler)
    relay.join(2)  # A process that the program left running may hold the pipe open.
    return status if status >= 0 else 128 - status


def _relay(output: IO[bytes] | None) -> None:
    while output and (chunk := os.read(output.fileno(), 1 << 16)):
        with suppress(OSError), open(1, "wb", closefd=False) as stdout:
            stdout.write(_NSYS_PROGRESS.sub(b"", chunk))
