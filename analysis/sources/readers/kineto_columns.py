"""Turn decoded profiler events into Arrow columns. Repeated names and arguments are interpreted only once."""

import json
import math
import re
import struct
import zlib
from collections.abc import Iterable
from decimal import Decimal
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from moescope.analysis.sources.columns import nullable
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
# The fields that follow from an event's category, name, process and thread; and those that follow from its arguments.
_SITE = ("name", "kind", "annotation", "process", "thread", "process_as_device")
_DETAIL = (
    "device", "stream", "event_stream", "bytes", "collective", "communicator", "group_size", "description", "peer",
    "shapes", "dtypes", "scalars",
)  # fmt: skip
_COUNTERS = ("correlation", "event_correlation", "sequence")  # These differ in every event.
_WIDTHS = {"Float8|Byte|Char|Bool": 1, "16|Half|Short": 2, "Double|Long|64": 8, "": 4}
_LATEST_US = 4e15
_EXACT_US = 2**43  # Above this a double no longer tells nanoseconds apart.
_SEPARATOR = b"\0"  # No JSON value holds it.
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
_NO_ARGS = Args()


class _Codes(dict[Any, int]):
    """Numbers its keys in the order in which they are first looked up."""

    def __missing__(self, key: Any) -> int:
        self[key] = len(self)
        return self[key]


class _Integers:
    """A column of 64-bit integers, packed a block at a time: Arrow takes three times as long over a Python list."""

    def __init__(self) -> None:
        self._packed = bytearray()

    def __len__(self) -> int:
        return len(self._packed) // 8

    def extend(self, values: list[Any]) -> None:
        layout = f"{len(values)}q"
        try:
            self._packed += struct.pack(layout, *values)
        except struct.error:  # Some are text, null or out of range.
            self._packed += struct.pack(layout, *(ABSENT if n is None else n for n in map(_integer, values)))

    def array(self) -> pa.Array:
        values = np.frombuffer(self._packed, np.int64)
        return nullable(values, values == ABSENT)


class EventBatch:
    """Events bound for one table."""

    def __init__(self, table: str) -> None:
        self.table = table
        self._sites, self._details = _Codes(), _Codes()
        self._integers = {name: _Integers() for name in ("site", "detail", *_COUNTERS)}
        self._starts: list[bytes] = []
        self._durations: list[bytes] = []

    def __len__(self) -> int:
        return len(self._integers["site"])

    def add(self, new: list[Event]) -> None:
        if self.table == "waits":  # The category also holds the host's waits for a stream or a device.
            new = [event for event in new if event.name == "Stream Wait Event"]
        if not new:
            return
        sites = self._sites
        self._integers["site"].extend([sites[event.cat, event.name, event.pid, event.tid] for event in new])
        self._starts.append(_SEPARATOR.join([event.ts for event in new]))
        self._durations.append(_SEPARATOR.join([event.dur for event in new]))
        arguments = [event.args or _NO_ARGS for event in new]
        if self.table != "ranges":
            self._integers["correlation"].extend([args.correlation for args in arguments])
        if self.table != "calls":
            self._add_details(arguments)

    def _add_details(self, arguments: list[Args]) -> None:
        if self.table == "waits":
            self._integers["event_correlation"].extend([args.event_correlation for args in arguments])
        else:
            self._integers["sequence"].extend(
                [args.autograd_sequence if args.sequence is ABSENT else args.sequence for args in arguments]
            )
        # Without its counters, an event's arguments repeat those of many others.
        for args in arguments:
            if args.correlation is not ABSENT or args.autograd_sequence is not ABSENT or args.sequence is not ABSENT:
                args.correlation = args.event_correlation = args.sequence = args.autograd_sequence = ABSENT
        # Encoding all at once is quicker, but in an indented file a list of shapes may span lines itself.
        lines = _encode_lines(arguments).splitlines()
        keys = lines if len(lines) == len(arguments) else map(_encode, arguments)
        self._integers["detail"].extend(list(map(self._details.__getitem__, keys)))

    def columns(self) -> pa.Table:
        """The table's columns. On a device's events, `process` is still the device."""
        kinds = events.COLUMNS[self.table] | {"process": events.INT64, "thread": events.INT64}
        kinds |= {"process_as_device": events.INT32} if "device" in kinds else {}
        integers = {name: column.array() for name, column in self._integers.items()}
        site = _expand([_site(*key) for key in self._sites], integers["site"], _SITE, kinds)
        found = site | _expand([_detail(key) for key in self._details], integers["detail"], _DETAIL, kinds)
        found["start_ns"] = _nanoseconds(self._starts)
        found["end_ns"] = pc.add(found["start_ns"], _nanoseconds(self._durations).fill_null(-1))
        found |= {name: integers[name] for name in _COUNTERS}
        if "device" in kinds:
            found["device"] = pc.coalesce(found["device"], site["process_as_device"])
            found["stream"] = pc.coalesce(found["stream"], site["thread"])
        return pa.table({name: found[name] for name in ["process", *events.COLUMNS[self.table]]})


def category(stated: Scalar) -> tuple[str, str]:
    """The table and kind of row. Both are empty for events that we do not use."""
    return _CATEGORIES.get(str(stated).lower(), ("", ""))


def _expand(
    distinct: list[tuple[Any, ...]], index: pa.Array, names: Iterable[str], kinds: dict[str, pa.DataType]
) -> dict[str, pa.Array]:
    """The wanted fields of each event's row among the distinct ones. Text stays dictionary-encoded."""
    found = {}
    for name, column in zip(names, zip(*distinct, strict=True), strict=False):
        if name in kinds:
            values = pa.array(column, kinds[name])
            found[name] = values.take(index) if values.null_count < len(values) else pa.nulls(len(index), values.type)
    return found


def _site(cat: Scalar, stated: Scalar, pid: Scalar, tid: Scalar) -> tuple[Any, ...]:
    return _name_and_kind(cat or pid, stated) + _place(pid, tid)


@lru_cache(maxsize=1 << 10)
def _place(pid: Scalar, tid: Scalar) -> tuple[int, int, int]:
    process = _process(pid)
    return process, _identifier(tid), _integer(process, 31) or 0


@lru_cache(maxsize=1 << 14, typed=True)  # The ranks of a job repeat each other's names.
def _name_and_kind(cat: Scalar, stated: Scalar) -> tuple[str, str, bool]:
    """And whether it is an annotation."""
    table, kind = category(cat)
    name = "(unnamed)" if stated is None else str(stated)
    if _WINDOWS_PATH.search(name):
        name = name.translate(_BACKSLASHES)
    if table == "ranges":
        if not name.startswith("aten::"):
            kind = "library" if _LIBRARY.match(name) else "user" if _OLD_ANNOTATION.match(name) else kind
        name = _SUFFIX.sub("", name)
    return name, kind, kind != "operator"


@lru_cache(maxsize=1 << 12)
def _detail(encoded: bytes) -> tuple[Any, ...]:
    args = _decode(encoded)
    if _text(args.collective) == "wait":  # The host's wait for an earlier call, with a made-up size and group.
        return (None,) * len(_DETAIL)
    size, dtype = _integer(_text(args.size)), _text(args.dtype)
    counts = [count for raw in (args.elements_in, args.elements_out) if (count := _integer(_text(raw))) is not None]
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


def _process(stated: Scalar) -> int:
    """Tools that merge ranks put a prefix on each id, as in "[TP01] 4711", so no one number tells them apart."""
    found = [int(digits) for digits in re.findall(r"[0-9]{1,9}", str(stated))]
    if len(found) < 2 or _integer(stated) is not None:
        return _identifier(stated)
    prefix = 0
    for number in found[:-1][:4]:
        prefix = prefix << 9 | number % 2**9
    return prefix << 24 | found[-1] % 2**24  # As Nsight does, with the process in the low bits.


def _identifier(stated: Scalar) -> int:
    """A process or thread may be given as "stream 7", or by a name alone."""
    digits = re.search(r"\d+", str(stated), re.ASCII)
    numbers = (_integer(stated), _integer(digits and digits[0]), zlib.crc32(str(stated).encode()) >> 8)
    return next(number for number in numbers if number is not None)


def _nanoseconds(pieces: list[bytes]) -> pa.Array:
    """From joined JSON values that count microseconds."""
    joined = _SEPARATOR.join([*pieces, b""])
    ends = np.flatnonzero(np.frombuffer(joined, np.uint8) == 0)
    offsets, digits = np.append(0, ends - np.arange(len(ends))), joined.translate(None, _SEPARATOR)
    stated = pa.Array.from_buffers(pa.large_binary(), len(ends), [None, pa.py_buffer(offsets), pa.py_buffer(digits)])
    try:
        rough = stated.cast(pa.float64()).to_numpy()
    except pa.ArrowInvalid:
        rough = None
    if rough is None or (np.abs(rough).max(initial=0) >= _EXACT_US and b"." in digits):
        exact = (_integer(value.strip(b'"').decode("latin-1"), scale=1000) for value in stated.to_pylist())
        return pa.array([ns if ns is None or abs(ns) < _LATEST_US * 1000 else None for ns in exact], pa.int64())
    known = np.abs(rough) < _LATEST_US
    fraction, whole = np.modf(np.where(known, rough, 0))
    return pa.array(whole.astype(np.int64) * 1000 + np.rint(fraction * 1000).astype(np.int64), mask=~known)
