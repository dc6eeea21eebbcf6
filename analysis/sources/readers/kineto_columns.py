"""Turn decoded profiler events into Arrow columns. Repeated names and arguments are interpreted only once."""

import json
import math
import re
import struct
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from itertools import count, starmap
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from moescope.analysis.sources.columns import nullable
from moescope.analysis.sources.grouping import NEVER
from moescope.analysis.sources.readers import events, text
from moescope.analysis.sources.readers.kineto_json import ABSENT, Args, Event, Scalar

# Each category's table and kind of row. The oldest traces state the category as the process.
_CATEGORIES = {
    "kernel": ("kernels", "kernel"),
    **dict.fromkeys(("gpu_memcpy", "memcpy"), ("copies", "copy")),
    **dict.fromkeys(("gpu_memset", "memset"), ("copies", "memset")),
    **dict.fromkeys(("cuda_runtime", "cuda_driver", "runtime"), ("calls", "call")),
    **dict.fromkeys(("cpu_op", "operator", "cpu functions"), ("ranges", "operator")),
    "user_annotation": ("ranges", "user"),
    "cuda_sync": ("waits", "wait"),
}
# The columns that follow from an event's category and name; and those from its process, thread and arguments.
_OF_NAME = ("name", "kind", "annotation")
_OF_CONTEXT = (
    "process", "thread", "device", "stream", "event_stream", "bytes", "collective", "communicator", "group_size",
    "description", "peer", "shapes", "dtypes", "scalars",
)  # fmt: skip
_WIDTHS = {"Float8|Byte|Char|Bool": 1, "16|Half|Short": 2, "Double|Long|64": 8, "": 4}
_EXACT_US = 2**43  # Above this a double no longer tells nanoseconds apart.
_LIBRARY, _SUFFIX = re.compile(events.LIBRARY), re.compile(events.SUFFIX)
# Older versions file these under operators.
_OLD_ANNOTATION = re.compile(
    r"ProfilerStep#|Optimizer\.|## |enumerate\(DataLoader\)|(get|next|load|fetch)_?(batch|data)\b|data_?(load|wait)"
)
# In C:\temp\new the exporter's bare backslashes happen to be valid escapes, and were read as a tab and a newline.
_WINDOWS_PATH = re.compile(r"\b[A-Z]:[\t\n\r\f\x08]")
_BACKSLASHES = str.maketrans({"\t": r"\t", "\n": r"\n", "\r": r"\r", "\f": r"\f", "\b": r"\b"})
_encode, _encode_lines = msgspec.json.Encoder().encode, msgspec.json.Encoder().encode_lines
_decode = msgspec.json.Decoder(Args).decode
_decode_times = msgspec.json.Decoder(list[float]).decode
_NO_ARGS = Args()


class EventBatch:
    """Events bound for one table."""

    def __init__(self, table: str) -> None:
        self.table = table
        # These number their keys in the order in which they are first looked up.
        self._names: dict[tuple[Scalar, Scalar], int] = defaultdict(count().__next__)
        self._contexts: dict[tuple[Scalar, Scalar, bytes], int] = defaultdict(count().__next__)
        self._integers: dict[str, bytearray] = defaultdict(bytearray)
        self._starts: list[bytes] = []
        self._durations = bytearray()

    def __len__(self) -> int:
        return len(self._integers["name"]) // 8

    def add(self, new: list[Event]) -> None:
        if self.table == "waits":  # The category also holds the host's waits for a stream or a device.
            new = [event for event in new if event.name == "Stream Wait Event"]
        if not new:
            return
        names, contexts = self._names, self._contexts
        self._extend("name", [names[event.cat or event.pid, event.name] for event in new])
        self._starts.append(b",".join([event.ts for event in new]))
        self._durations += _packed([event.dur for event in new], "d", _duration)
        arguments = [event.args or _NO_ARGS for event in new]
        if self.table != "ranges":
            self._extend("correlation", [args.correlation for args in arguments])
        if self.table == "calls":
            self._extend("context", [contexts[event.pid, event.tid, b"{}"] for event in new])
            return
        if self.table == "waits":
            self._extend("event_correlation", [args.event_correlation for args in arguments])
        else:
            self._extend("sequence", [a.autograd_sequence if a.sequence is ABSENT else a.sequence for a in arguments])
        encoded = zip(new, _without_counters(arguments), strict=True)
        self._extend("context", [contexts[event.pid, event.tid, args] for event, args in encoded])

    def _extend(self, column: str, values: list[Any]) -> None:
        self._integers[column] += _packed(values, "q", _counter)

    def columns(self) -> pa.Table:
        """Those of the table's columns that have a value. On a device's events, `process` is still the device."""
        types = events.COLUMNS[self.table] | {"process": events.INT64}
        integers = {name: np.frombuffer(packed, np.int64) for name, packed in self._integers.items()}
        found = _expand(map(_name_and_kind, self._names), integers.pop("name"), _OF_NAME, types)
        found |= _expand(starmap(_context, self._contexts), integers.pop("context"), _OF_CONTEXT, types)
        found |= {name: nullable(counter, counter == ABSENT) for name, counter in integers.items()}
        starts, durations = _nanoseconds(self._starts), np.frombuffer(self._durations)
        durations = np.where(np.abs(durations) < events.LATEST_NS / 1000, durations, -1)
        ends = starts + np.rint(durations * 1000).astype(np.int64)
        return pa.table(found | {"start_ns": starts, "end_ns": ends})


def category(stated: Scalar) -> tuple[str, str]:
    """The table and kind of row. Both are empty for events that we do not use."""
    return _CATEGORIES.get(str(stated).lower(), ("", ""))


def _packed(values: list[Any], code: str, repair: Callable[[Any], float]) -> bytes:
    """Numbers are packed a block at a time: Arrow takes three times as long over a Python list."""
    try:
        return struct.pack(f"{len(values)}{code}", *values)
    except struct.error:  # Some are text, null or out of range.
        return struct.pack(f"{len(values)}{code}", *map(repair, values))


def _counter(stated: Any) -> int:
    return ABSENT if (number := _integer(stated)) is None else number


def _duration(stated: Any) -> float:
    return -1 if (ns := _integer(stated, scale=1000)) is None else ns / 1000


def _without_counters(arguments: list[Args]) -> list[bytes]:
    """Without its counters, an event's arguments repeat those of many others."""
    for args in arguments:
        if args.correlation is not ABSENT or args.autograd_sequence is not ABSENT or args.sequence is not ABSENT:
            args.correlation = args.event_correlation = args.sequence = args.autograd_sequence = ABSENT
    # Encoding all at once is quicker, but in an indented file a list of shapes may span lines itself.
    lines = _encode_lines(arguments).splitlines()
    return lines if len(lines) == len(arguments) else list(map(_encode, arguments))


def _expand(
    distinct: Iterable[tuple[Any, ...]], index: np.ndarray, names: Iterable[str], types: dict[str, pa.DataType]
) -> dict[str, pa.Array]:
    """The wanted fields of each event's row among the distinct ones. Text stays dictionary-encoded."""
    columns = {}
    for name, values in zip(names, zip(*distinct, strict=True), strict=True):
        if name in types and values.count(None) < len(values):
            columns[name] = pa.array(values, types[name])
    return dict(zip(columns, pa.record_batch(columns).take(index).columns, strict=True)) if columns else {}


@lru_cache(maxsize=1 << 16)  # The ranks of a job repeat each other's names.
def _name_and_kind(key: tuple[Scalar, Scalar]) -> tuple[str, str, bool]:
    """And whether it is an annotation."""
    cat, stated = key
    table, kind = category(cat)
    name = "(unnamed)" if stated is None else str(stated)
    if _WINDOWS_PATH.search(name):
        name = name.translate(_BACKSLASHES)
    if table == "ranges":
        if not name.startswith("aten::"):
            kind = "library" if _LIBRARY.match(name) else "user" if _OLD_ANNOTATION.match(name) else kind
        name = _SUFFIX.sub("", name)
    return name, kind, kind != "operator"


def _context(pid: Scalar, tid: Scalar, arguments: bytes) -> tuple[Any, ...]:
    """An event that states no device or stream has them for its process and thread."""
    process, thread = _process(pid), _identifier(tid)
    device, stream, *others = _detail(arguments)
    device = (_integer(process, 31) or 0) if device is None else device
    return process, thread, device, thread if stream is None else stream, *others


@lru_cache(maxsize=1 << 12)
def _detail(encoded: bytes) -> tuple[Any, ...]:
    args = _decode(encoded)
    if _text(args.collective) == "wait":  # The host's wait for an earlier call, with a made-up size and group.
        args = _NO_ARGS
    size, dtype = _integer(_text(args.size)), _text(args.dtype)
    counts = [n for raw in (args.elements_in, args.elements_out) if (n := _integer(_text(raw))) is not None]
    if size is None and dtype is not None and counts:
        size = _integer(max(counts) * next(width for pattern, width in _WIDTHS.items() if re.search(pattern, dtype)))
    communicator = " ".join(part for raw in (args.group_name, args.group_ranks) if (part := _text(raw)) is not None)
    return (
        _integer(_text(args.device), 31),
        _integer(_text(args.stream)),
        _integer(_text(args.event_stream)),
        size,
        _text(args.collective),
        communicator or None,
        _integer(_text(args.group_size), 31),
        _text(args.description),
        _integer(_text(args.destination_rank or args.source_rank), 31),
        *map(_text, (args.shapes, args.dtypes, args.scalars)),
    )


def _text(raw: msgspec.Raw) -> str | None:
    """A string's content, or any other value as compact JSON."""
    return _decode_text(bytes(raw)) if raw else None


@lru_cache(maxsize=1 << 12)
def _decode_text(stated: bytes) -> str | None:
    if stated == b"null":
        return None
    if stated.startswith(b'"'):
        return json.loads(text.decode(stated)).encode(errors="replace").decode()
    return text.decode(msgspec.json.format(stated, indent=-1))


def _integer(value: Any, bits: int = 63, scale: int = 1) -> int | None:
    """A number or its text, times `scale` and rounded. None if it is neither, or does not fit."""
    if type(value) is not int:
        try:
            if type(value) not in (str, float) or not math.fabs(float(value)) < 2**bits:
                return None
            value = Decimal(value)
        except (ValueError, ArithmeticError):
            return None
    return whole if abs(whole := round(value * scale)) < 2**bits else None


@lru_cache(maxsize=1 << 10)
def _process(stated: Scalar) -> int:
    """Tools that merge ranks put a prefix on each id, as in "[TP01] 4711", so no one number tells them apart."""
    found = [int(digits) for digits in re.findall(r"[0-9]{1,9}", str(stated))]
    if len(found) < 2 or _integer(stated) is not None:
        return _identifier(stated)
    prefix = 0
    for number in found[:-1][:4]:
        prefix = prefix << 9 | number % 2**9
    return prefix << 24 | found[-1] % 2**24  # As Nsight does, with the process in the low bits.


@lru_cache(maxsize=1 << 10)
def _identifier(stated: Scalar) -> int:
    """A process or thread may be given as "stream 7", or by a name alone."""
    digits = re.search(r"\d+", str(stated), re.ASCII)
    numbers = (_integer(stated), _integer(digits and digits[0]), zlib.crc32(str(stated).encode()) >> 8)
    return next(number for number in numbers if number is not None)


def _nanoseconds(pieces: list[bytes]) -> np.ndarray:
    """From JSON values that count microseconds, joined by commas. NEVER stands for one that is no time."""
    array = b"[" + b",".join(pieces) + b"]"
    with suppress(msgspec.DecodeError):  # Some are text or null.
        rough = np.fromiter(_decode_times(array), float)
        if np.abs(rough).max() < (_EXACT_US if b"." in array else events.LATEST_NS / 1000):
            fraction, whole = np.modf(rough)
            return whole.astype(np.int64) * 1000 + np.rint(fraction * 1000).astype(np.int64)
    stated = (bytes(raw).strip(b'"').decode("latin-1") for raw in msgspec.json.decode(array, type=list[msgspec.Raw]))
    exact = (_integer(text, scale=1000) for text in stated)
    return np.array([NEVER if ns is None or abs(ns) >= events.LATEST_NS else ns for ns in exact], np.int64)
