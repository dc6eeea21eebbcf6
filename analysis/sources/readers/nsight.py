"""Nsight Systems: its SQLite export, a table at a time, and `.nsys-rep` by way of `nsys export`.

A capture holds the job's environment, tokens included. Only the strings that events refer to leave this module.
"""

import re
import shutil
import sqlite3
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from moescope.analysis.sources.database import spill_prefix
from moescope.analysis.sources.readers import events, nsight_events, sqlite
from moescope.analysis.sources.readers.nsight_events import CUPTI, ORIGINS
from moescope.analysis.sources.readers.survey import TableWriter
from moescope.planning.errors import InputError

_KNOWN = ["StringIds", *(origin.table for origins in ORIGINS.values() for origin in origins)]


def is_export(db: sqlite3.Connection) -> bool:
    return any(sqlite.columns(db, table) for table in _KNOWN)


def convert(file: Path, writers: dict[str, TableWriter]) -> events.About:
    """Write those tables of an export that have a writer."""
    about = _about(file)
    for table, writer in writers.items():
        for origin in ORIGINS[table]:
            nsight_events.convert(file, origin, writer.add)
    return about


def _about(file: Path) -> events.About:
    with sqlite.connect(file) as db:
        if not is_export(db):
            raise InputError(
                f"{file}: this SQLite database is not an export of Nsight Systems. "
                "Make one with `nsys export --type sqlite FILE.nsys-rep`, or give the .nsys-rep itself."
            )
        started = _values(db, "TARGET_INFO_SESSION_START_TIME", "utcEpochNs")
        hosts = _values(db, "TARGET_INFO_SYSTEM_ENV", "value", name="Hostname")
        ends = [
            db.execute(f"SELECT rowid, start FROM {table} ORDER BY rowid DESC LIMIT 1").fetchall()
            for table in _KNOWN
            if "start" in sqlite.columns(db, table)
        ]
        notes = []
        if _values(db, CUPTI + "GRAPH_TRACE", "graphId"):
            notes.append(
                "CUDA graph replays hide their kernels, so they count as compute in `breakdown` and are left out of "
                "rankings; capture with `--cuda-graph-trace=node` to see them"
            )
        if _lacks_payloads(db):
            notes.append("it holds no sizes or communicators of NCCL's calls; export it with `--include-json=true`")
        base_ns = started[0] if started and isinstance(started[0], int) else 0
        # `--ts-normalize` and `--ts-shift` move every time, and leave the session's start as it was.
        shifts = _values(db, "META_DATA_EXPORT", "value", name="EXPORT_CONFIG_TIME_SHIFT")
        if shifts and re.fullmatch(r"-?\d{1,19}", str(shifts[0])):
            base_ns -= int(shifts[0])
        return {
            "rank": None,
            "world_size": None,
            "devices": [str(name) for name in _values(db, "TARGET_INFO_GPU", "name")],
            "host": str(hosts[0]) if hosts else None,
            "groups": {},
            "base_ns": base_ns,
            "identity": str([started, hosts, ends, _values(db, "PROCESSES", "globalPid")]) if started else "",
            "partial": False,
            "notes": notes,
        }


def convert_report(report: Path, writers: dict[str, TableWriter]) -> events.About:
    """The report's export holds the job's environment, so it lives briefly, in a private folder."""
    nsys = shutil.which("nsys")
    if nsys is None:
        raise InputError(
            f"{report}: reading a .nsys-rep needs nsys, which is not on PATH. `moescope doctor` says how to get it. "
            "Or run `nsys export --type sqlite` where the capture was made, and give the .sqlite."
        )
    with tempfile.TemporaryDirectory(prefix=spill_prefix()) as folder:
        link, target = Path(folder, "report.nsys-rep"), Path(folder, "report.sqlite")
        link.symlink_to(report.absolute())  # nsys tells a report by its suffix.
        for payloads in (["--include-json=true"], []):  # Older versions lack the option.
            command = [nsys, "export", "--type=sqlite", *payloads, "--force-overwrite=true", "-o", target.name]
            done = subprocess.run([*command, link.name], cwd=folder, capture_output=True, text=True, errors="replace")
            if done.returncode == 0 and target.is_file():
                return convert(target, writers)
        complaint = " ".join((done.stderr or done.stdout).replace(link.name, report.name).split())[-400:]
        raise InputError(
            f"{report}: {nsys} cannot export it: {complaint} If a newer Nsight Systems made it, install that version "
            "or run `nsys export --type sqlite` there. If it was cut short, copy it again."
        )


def _lacks_payloads(db: sqlite3.Connection) -> bool:
    """Whether NCCL attached payloads to its ranges, and the export did not decode them. Only the first are read."""
    if not {"jsonText", "binaryData"} <= sqlite.columns(db, "NVTX_EVENTS"):
        return False
    first = "SELECT count(binaryData), count(jsonText) FROM (SELECT binaryData, jsonText FROM NVTX_EVENTS LIMIT 20000)"
    attached, decoded = db.execute(first).fetchone()
    return attached > 0 and not decoded


def _values(db: sqlite3.Connection, table: str, column: str, **equal: str) -> list[Any]:
    if not {column, *equal} <= sqlite.columns(db, table):
        return []
    tests = " AND ".join([f"{column} IS NOT NULL", *(f"{key} = :{key}" for key in equal)])
    return [row[0] for row in db.execute(f"SELECT DISTINCT {column} FROM {table} WHERE {tests} LIMIT 64", equal)]
