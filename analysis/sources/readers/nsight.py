"""Nsight Systems: its SQLite export, a table at a time, and `.nsys-rep` by way of `nsys export`.

A capture holds the job's environment, tokens included. Only the strings that events refer to leave this module.
"""

import re
import shutil
import sqlite3
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import duckdb

from moescope.analysis.sources.database import literal, spill_prefix
from moescope.analysis.sources.readers import events, sqlite
from moescope.planning.errors import InputError

_CUPTI = "CUPTI_ACTIVITY_KIND_"
# Tables appear only when they have rows, and columns vary by version: the first of a column's names is read.
_ON_DEVICE = {"pid": ["globalPid"], "device": ["deviceId"], "stream": ["streamId"], "correlation": ["correlationId"]}
_ON_HOST = {"tid": ["globalTid"], "correlation": ["correlationId"], "name_id": ["nameId"]}
_DEVICE_COLUMNS = "coalesce(pid >> 24, 0) AS process, coalesce(device, 0) AS device, stream, correlation"
_HOST_COLUMNS = "coalesce(tid >> 24, 0) AS process, coalesce(tid & 16777215, 0) AS thread"
_DIRECTION = "CASE direction WHEN 1 THEN 'HtoD' WHEN 2 THEN 'DtoH' WHEN 8 THEN 'DtoD' WHEN 10 THEN 'PtoP' ELSE '' END"

_KERNELS = f"""
    SELECT {_DEVICE_COLUMNS}, start_ns, end_ns, 'kernel' AS kind, coalesce(value, '(unnamed)') AS name
    FROM chunk LEFT JOIN strings ON id = name_id"""
_COPIES = f"""
    SELECT {_DEVICE_COLUMNS}, start_ns, end_ns, bytes, 'copy' AS kind, trim('Memcpy ' || {_DIRECTION}) AS name
    FROM chunk"""
_MEMSETS = f"SELECT {_DEVICE_COLUMNS}, start_ns, end_ns, bytes, 'memset' AS kind, 'Memset' AS name FROM chunk"
_GRAPHS = (
    f"SELECT {_DEVICE_COLUMNS}, start_ns, end_ns, 'graph' AS kind, concat('CUDA graph ', graph) AS name FROM chunk"
)
_CALLS = rf"""
    SELECT {_HOST_COLUMNS}, start_ns, end_ns, correlation, coalesce(call, '(unnamed)') AS name
    FROM chunk LEFT JOIN (SELECT id, regexp_replace(value, '_v\d{{4,}}$', '') AS call FROM strings) ON id = name_id"""
_SIZES = r", sizes = ([\[\]\d, ]*\])"
_VALUE = r'"\s*:\s*(?:\{"\w+"\s*:\s*)?"?(\w+)'  # After a payload's key: a bare value, or one wrapped in its type.
# Types 59 and 70 are push/pop ranges, 60 and 71 start/end ones. NCCL attaches its communicator, size and peer.
_RANGES = rf"""
    SELECT {_HOST_COLUMNS}, start_ns, end_ns, true AS annotation, name,
           CASE WHEN starts_with(name, 'aten::') OR contains(whole, ', seq = ') THEN 'operator'
                WHEN regexp_matches(name, '{events.LIBRARY}') THEN 'library'
                WHEN regexp_matches(name, '{events.OPERATOR}') THEN 'operator' ELSE 'user' END AS kind,
           CASE WHEN contains(whole, ', sizes = ') THEN regexp_extract(whole, '{_SIZES}', 1) END AS shapes,
           CASE WHEN payload <> '' THEN regexp_extract(payload, '"Message size[^"]*{_VALUE}', 1) END AS bytes,
           CASE WHEN payload <> '' THEN nullif(regexp_extract(payload, 'ommunicator ID{_VALUE}', 1), '')
           END AS communicator,
           CASE WHEN payload <> '' THEN regexp_extract(payload, '"Peer rank{_VALUE}', 1) END AS peer,
           CASE WHEN contains(whole, ', seq = ') THEN split_part(split_part(whole, ', seq = ', 2), ',', 1)
           END AS sequence
    FROM (SELECT *, coalesce(value, nullif(text, ''), '(unnamed)') AS whole,
                 CASE WHEN starts_with(whole, 'aten::') THEN split_part(whole, ', ', 1)  -- Most, and ten times as fast.
                      ELSE regexp_replace(whole, '{events.SUFFIX}', '') END AS name
          FROM chunk LEFT JOIN strings ON id = name_id WHERE type IN (59, 60, 70, 71))"""
# A stream's wait is tied to the latest recording of its event. Older schemas number the events, and not each recording.
_EVENT = {"event": ["eventSyncId", "eventId"], "pid": ["globalPid"], "correlation": ["correlationId"]}
_WAITS = f"""
    SELECT {_DEVICE_COLUMNS}, start_ns, end_ns, event_stream, event_correlation
    FROM (FROM chunk WHERE type = 2) ASOF LEFT JOIN (
        SELECT pid AS event_pid, event AS recorded, stream AS event_stream, correlation AS event_correlation
        FROM recordings)
    ON pid = event_pid AND event = recorded AND correlation >= event_correlation"""

_SOURCES: dict[str, list[tuple[str, dict[str, list[str]], str]]] = {
    "kernels": [
        (_CUPTI + table, _ON_DEVICE | {"name_id": ["demangledName", "shortName", "nameId", "name"]}, _KERNELS)
        for table in ("KERNEL", "CONCURRENT_KERNEL")
    ],
    "copies": [
        (_CUPTI + "MEMCPY", _ON_DEVICE | {"bytes": ["bytes"], "direction": ["copyKind"]}, _COPIES),
        (_CUPTI + "MEMSET", _ON_DEVICE | {"bytes": ["bytes"]}, _MEMSETS),
        (_CUPTI + "GRAPH_TRACE", _ON_DEVICE | {"graph": ["graphId"]}, _GRAPHS),
    ],
    "calls": [
        (_CUPTI + "RUNTIME", _ON_HOST, _CALLS),
        (_CUPTI + "DRIVER", _ON_HOST, _CALLS),
        ("OSRT_API", _ON_HOST, f"{_CALLS} WHERE end_ns - start_ns >= 1e6"),  # System calls in which a host stalls.
    ],
    "ranges": [("NVTX_EVENTS", {"tid": ["globalTid"], "type": ["eventType"], "name_id": ["textId"]}, _RANGES)],
    "waits": [(_CUPTI + "SYNCHRONIZATION", _ON_DEVICE | _EVENT | {"type": ["syncType"]}, _WAITS)],
}
_KNOWN = ["StringIds", *(table for sources in _SOURCES.values() for table, _, _ in sources)]


def is_export(db: sqlite3.Connection) -> bool:
    return any(sqlite.columns(db, table) for table in _KNOWN)


def about(file: Path) -> events.About:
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
        if _values(db, _CUPTI + "GRAPH_TRACE", "graphId"):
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


def convert(db: duckdb.DuckDBPyConnection, file: Path, table: str, folder: Path) -> None:
    """Write one of the tables into a folder, as Parquet parts whose names start with the table's."""
    with sqlite.connect(file) as source:
        if table == "waits":
            _load_recordings(db, file, sqlite.columns(source, _CUPTI + "CUDA_EVENT"))
        db.execute("CREATE TEMP TABLE strings (id BIGINT, value VARCHAR)")
        if table not in ("copies", "waits") and sqlite.columns(source, "StringIds"):
            for chunk in sqlite.chunks(file, "StringIds", {"id": "id"}, {"value": "value"}):
                db.register("texts", chunk)
                db.execute("INSERT INTO strings FROM texts")
        for name, wanted, query in _SOURCES[table]:
            if not (present := sqlite.columns(source, name)):
                continue
            if missing := {"start", "end"} - present:
                raise InputError(
                    f"{file}: its table {name} has no column `{min(missing)}`, so this version of Nsight Systems is "
                    "not understood. Export it again with nsys 2021 or newer."
                )
            numbers = {"start_ns": "start", "end_ns": "end"} | _choose(wanted, present)
            texts = {"text": "text", "payload": "jsonText"} if table == "ranges" else {}
            for index, chunk in enumerate(sqlite.chunks(file, name, numbers, texts)):
                db.register("chunk", chunk)
                _write(db, table, query, folder / f"{table}-{name}-{index:06}.parquet")


@contextmanager
def exported(report: Path) -> Iterator[Path]:
    """A report's SQLite export. It holds the job's environment, so it lives briefly, in a private folder."""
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
                yield target
                return
        complaint = " ".join((done.stderr or done.stdout).replace(link.name, report.name).split())[-400:]
        raise InputError(
            f"{report}: {nsys} cannot export it: {complaint} If a newer Nsight Systems made it, install that version "
            "or run `nsys export --type sqlite` there. If it was cut short, copy it again."
        )


def _choose(wanted: dict[str, list[str]], present: set[str]) -> dict[str, str]:
    """For each key, the first of its column names that the table has."""
    return {key: next((name for name in names if name in present), "") for key, names in wanted.items()}


def _load_recordings(db: duckdb.DuckDBPyConnection, file: Path, present: set[str]) -> None:
    """The calls that recorded CUDA events. A capture has them only if it was made with `--cuda-event-trace=true`."""
    db.execute("CREATE TEMP TABLE recordings (event BIGINT, pid BIGINT, correlation BIGINT, stream BIGINT)")
    if present:
        for chunk in sqlite.chunks(
            file, _CUPTI + "CUDA_EVENT", _choose(_EVENT | {"stream": ["streamId"]}, present), {}
        ):
            db.register("recorded", chunk)
            db.execute("INSERT INTO recordings BY NAME FROM recorded")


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


def _write(db: duckdb.DuckDBPyConnection, table: str, query: str, part: Path) -> None:
    """Store a query's rows as a part of a table. Columns that the query lacks are null."""
    present, kinds = db.sql(query).columns, events.COLUMNS[table]
    columns = ", ".join(
        f"TRY_CAST({name if name in present else 'NULL'} AS {kind}) AS {name}" for name, kind in kinds.items()
    )
    # Times hardly repeat, so a dictionary is given up early on them.
    options = "FORMAT parquet, COMPRESSION lz4_raw, DICTIONARY_SIZE_LIMIT 4096, WRITE_BLOOM_FILTER false"
    db.execute(f"COPY (SELECT {columns} FROM ({query})) TO {literal(part)} ({options})")
