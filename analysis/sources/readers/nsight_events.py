"""Turn the event tables of an Nsight Systems export into ours, a chunk at a time."""

import re
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from moescope.analysis.sources.columns import decoded, distinct, extend, map_names, numbers, pick, rename
from moescope.analysis.sources.grouping import asof_join, shared_keys
from moescope.analysis.sources.readers import events, sqlite
from moescope.analysis.sources.readers.text import decode
from moescope.planning.errors import InputError

CUPTI = "CUPTI_ACTIVITY_KIND_"
STALL_NS = 1_000_000  # Shorter system calls are left out.


class Origin(NamedTuple):
    """A table of the export. It appears only when it has rows."""

    table: str
    kind: str
    columns: dict[str, list[str]]  # Names vary by version: the first that the table has is read.


_TIMES = {"start_ns": ["start"], "end_ns": ["end"]}
_CORRELATION = {"correlation": ["correlationId"]}
_ON_DEVICE = _TIMES | _CORRELATION | {"pid": ["globalPid"], "device": ["deviceId"], "stream": ["streamId"]}
_KERNEL = _ON_DEVICE | {"name": ["demangledName", "shortName", "nameId", "name"]}
_CALL = _TIMES | _CORRELATION | {"tid": ["globalTid"], "name": ["nameId"]}
_EVENT = {"event": ["eventSyncId", "eventId"]}  # Older schemas number the events, and not each recording.
ORIGINS = {
    "kernels": [Origin(CUPTI + "KERNEL", "kernel", _KERNEL), Origin(CUPTI + "CONCURRENT_KERNEL", "kernel", _KERNEL)],
    "copies": [
        Origin(CUPTI + "MEMCPY", "copy", _ON_DEVICE | {"bytes": ["bytes"], "name": ["copyKind"]}),
        Origin(CUPTI + "MEMSET", "memset", _ON_DEVICE | {"bytes": ["bytes"], "name": []}),
        Origin(CUPTI + "GRAPH_TRACE", "graph", _ON_DEVICE | {"name": ["graphId"]}),
    ],
    "calls": [
        Origin(CUPTI + "RUNTIME", "call", _CALL),
        Origin(CUPTI + "DRIVER", "call", _CALL),
        Origin("OSRT_API", "system call", _CALL),
    ],
    "ranges": [Origin("NVTX_EVENTS", "range", _TIMES | {"tid": ["globalTid"]})],
    "waits": [Origin(CUPTI + "SYNCHRONIZATION", "wait", _ON_DEVICE | _EVENT | {"type": ["syncType"]})],
}
_COPIES = {1: "Memcpy HtoD", 2: "Memcpy DtoH", 8: "Memcpy DtoD", 10: "Memcpy PtoP"}
_STREAM_WAIT = 2
_LIBRARY, _OPERATOR = re.compile(events.LIBRARY), re.compile(events.OPERATOR)
# NCCL attaches a payload to its ranges. After a key stands a bare value, or one wrapped in its type.
_VALUE = r'"\s*:\s*(?:\{"\w+"\s*:\s*)?"?'
_NUMBER = r"(?P<found>\d{1,18})\b"


def convert(file: Path, origin: Origin, store: Callable[[str, pa.Table], None]) -> None:
    """Hand over a table's rows in chunks, each with a name that sorts in the file's order."""
    with sqlite.connect(file) as db:
        present, has_strings = sqlite.columns(db, origin.table), bool(sqlite.columns(db, "StringIds"))
    if not present:
        return
    if missing := {"start", "end"} - present:
        raise InputError(
            f"{file}: its table {origin.table} has no column `{min(missing)}`, so this version of Nsight Systems is "
            "not understood. Export it again with nsys 2021 or newer."
        )
    recordings = _recordings(file) if origin.kind == "wait" else None

    def consume(index: int, chunk: pa.Table) -> None:
        if origin.kind == "range":
            rows = _ranges(chunk)
        elif origin.kind == "wait":
            rows = _waits(chunk, recordings)
        else:
            rows = _named(chunk, origin.kind, file if has_strings else None)
        store(f"{origin.table}-{index:06}", _with_process(rows))

    texts = _range_texts(present, has_strings) if origin.kind == "range" else {}
    sqlite.for_each_chunk(file, origin.table, _chosen(origin.columns, present), texts, consume)


def _chosen(wanted: dict[str, list[str]], present: set[str]) -> dict[str, str]:
    return {key: next((name for name in names if name in present), "NULL") for key, names in wanted.items()}


def _with_process(rows: pa.Table) -> pa.Table:
    """A global id holds a process's id above its lowest 24 bits, and in those a thread's."""
    if "tid" in rows.column_names:
        ids = numbers(rows, "tid", missing=0)
        return extend(rows, {"process": ids >> 24, "thread": ids & 0xFFFFFF})
    devices = numbers(rows, "device", missing=0).astype(np.int32)
    return extend(rows, {"process": numbers(rows, "pid", missing=0) >> 24, "device": devices})


def _named(chunk: pa.Table, kind: str, with_strings: Path | None) -> pa.Table:
    """Activity or calls, with a text in place of the number in `name`."""
    if kind == "system call":
        chunk = chunk.filter(numbers(chunk, "end_ns") - numbers(chunk, "start_ns") >= STALL_NS)
    values, value_of_row = distinct(numbers(chunk, "name"))
    ids = values.tolist()
    match kind:
        case "copy":
            names = [_COPIES.get(direction, "Memcpy") for direction in ids]
        case "memset":
            names = ["Memset" for _ in ids]
        case "graph":
            names = [f"CUDA graph {graph}" if graph >= 0 else "CUDA graph" for graph in ids]
        case "kernel":
            names = _strings(with_strings, ids)
        case _:
            names = [re.sub(r"_v\d{4,}$", "", name) for name in _strings(with_strings, ids)]
    chunk = chunk.drop_columns("name").append_column("kind", decoded(np.zeros(len(chunk), np.int32), [kind]))
    return chunk.append_column("name", pa.array(names, pa.string()).dictionary_encode().take(value_of_row))


def _strings(file: Path | None, ids: list[int]) -> list[str]:
    found = {}
    if file:
        rows = f"StringIds WHERE value IS NOT NULL AND id IN ({', '.join(map(str, ids))})"
        stored = sqlite.select(file, {"id": "id"}, {"value": "value"}, rows)
        found = dict(zip(stored["id"].to_pylist(), map(decode, stored["value"].to_pylist()), strict=True))
    return [found.get(id, "(unnamed)") for id in ids]


def _range_texts(present: set[str], has_strings: bool) -> dict[str, str]:
    """SQL for a range's text, which is null on other events. Types 59 and 70 are push/pop, 60 and 71 start/end."""
    column = _chosen({name: [name] for name in ("eventType", "text", "textId", "jsonText")}, present)
    registered = f"(SELECT value FROM StringIds WHERE id = {column['textId']})" if has_strings else "NULL"
    text = f"iif({column['textId']} IS NULL, {column['text']}, coalesce({registered}, {column['text']}))"
    return {
        "text": f"CASE WHEN {column['eventType']} IN (59, 60, 70, 71) THEN coalesce({text}, '') END",
        "payload": column["jsonText"],
    }


def _ranges(chunk: pa.Table) -> pa.Table:
    if chunk["text"].null_count:
        chunk = chunk.filter(chunk["text"].is_valid())
    stated, payloads = chunk["text"].combine_chunks().view(pa.string()), chunk["payload"].combine_chunks()
    # PyTorch numbers each call of an operator. Without that number few texts are distinct, and each is read once.
    unnumbered = pc.ascii_rtrim(stated, "0123456789")
    texts = pc.if_else(pc.ends_with(unnumbered, ", op_id = "), unnumbered, stated).dictionary_encode()
    whole, text_of_row = texts.dictionary.view(pa.binary()), texts.indices
    names = pa.table({"name": _decoded(pc.replace_substring_regex(whole, events.SUFFIX, ""))})
    is_numbered = pc.match_substring(whole, ", seq = ").to_numpy(zero_copy_only=False)
    kinds = np.where(is_numbered, 0, map_names(names, "name", _range_kind))
    of_texts = {
        "name": rename(names, "name", lambda name: name or "(unnamed)"),
        "kind": decoded(kinds, ("operator", "library", "user")),
        "shapes": _decoded(_extract(whole, r", sizes = (?P<found>[\[\]\d, ]*\])")),
        "sequence": _extract(whole, f", seq = {_NUMBER}").cast(pa.int64()),
    }
    columns = {name: chunk[name] for name in ("start_ns", "end_ns", "tid")}
    columns |= {name: values.take(text_of_row) for name, values in of_texts.items() if values.null_count < len(values)}
    if payloads.null_count < len(payloads):
        columns["bytes"] = _extract(payloads, f'"Message size[^"]*{_VALUE}{_NUMBER}').cast(pa.int64())
        columns["communicator"] = _decoded(_extract(payloads, rf"ommunicator ID{_VALUE}(?P<found>\w+)"))
        columns["peer"] = _extract(payloads, rf'"Peer rank{_VALUE}(?P<found>\d{{1,9}})\b').cast(pa.int32())
    return pa.table(columns | {"annotation": np.ones(len(chunk), bool)})


@lru_cache(maxsize=1 << 14)
def _range_kind(name: str) -> int:
    """0 for an operator, 1 for a library's range, and 2 for the user's."""
    if _LIBRARY.search(name):
        return 1
    return 0 if name.startswith("aten::") or _OPERATOR.search(name) else 2


def _extract(texts: pa.Array, pattern: str) -> pa.Array:
    """The pattern's group `found` in each text, or null."""
    return pc.struct_field(pc.extract_regex(texts, pattern), "found")


def _decoded(raw: pa.Array) -> pa.Array:
    return rename(pa.table({"raw": raw.dictionary_encode()}), "raw", decode)


def _recordings(file: Path) -> pa.Table | None:
    """The calls that recorded CUDA events. A capture has them only if it was made with `--cuda-event-trace=true`."""
    with sqlite.connect(file) as db:
        present = sqlite.columns(db, CUPTI + "CUDA_EVENT")
    chunks: dict[int, pa.Table] = {}
    if present:
        wanted = _EVENT | _CORRELATION | {"pid": ["globalPid"], "stream": ["streamId"]}
        sqlite.for_each_chunk(file, CUPTI + "CUDA_EVENT", _chosen(wanted, present), {}, chunks.__setitem__)
    return pa.concat_tables(chunks[index] for index in sorted(chunks)) if chunks else None


def _waits(chunk: pa.Table, recordings: pa.Table | None) -> pa.Table:
    """A stream's wait is tied to the latest recording of its event."""
    waits = chunk.filter(numbers(chunk, "type") == _STREAM_WAIT)
    if recordings is None:
        return waits
    recorded, waited = shared_keys(*([numbers(rows, "pid"), numbers(rows, "event")] for rows in (recordings, waits)))
    latest = asof_join(recorded, numbers(recordings, "correlation"), waited, numbers(waits, "correlation"))
    latest[numbers(waits, "event") < 0] = -1
    waits = waits.append_column("event_stream", pick(recordings["stream"], latest))
    return waits.append_column("event_correlation", pick(recordings["correlation"], latest))
