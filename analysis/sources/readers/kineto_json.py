"""The events of profiler JSON, decoded a piece at a time and with only the fields that we use."""

import functools
import itertools
import json
import operator
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Raw

from moescope.analysis.sources.readers.text import TextFile
from moescope.planning.errors import InputError

MAX_EVENT_BYTES = 16 << 20
MAX_HEAD_BYTES = 16 << 20  # A large job lists its process groups before its events.
EVENTS_START = re.compile(rb'\A\s*\[|"traceEvents"\s*:\s*\[')

_NEXT_EVENT = re.compile(rb"\s*,\s*(?=\{)")
# What is not JSON, yet leaves no doubt: C's `inf` and `nan`, and a comma before a closing bracket.
_LOOSE = re.compile(rb'("(?:[^"\\]++|\\.)*+"?)|(-?\b(?i:infinity|inf|nan)\b)|,(?=\s*[\]}])', re.DOTALL)

Scalar = str | int | float | None  # Exporters disagree on types.
ABSENT = -(2**63)  # A counter that an event lacks. With None, a list of counters could not be packed at once.


class Args(msgspec.Struct, gc=False, omit_defaults=True):
    """The `Raw` ones repeat, so they stay JSON until the distinct ones are known."""

    correlation: Any = ABSENT
    event_correlation: Any = msgspec.field(default=ABSENT, name="wait_on_cuda_event_record_corr_id")
    autograd_sequence: Any = msgspec.field(default=ABSENT, name="Sequence number")
    sequence: Any = msgspec.field(default=ABSENT, name="Seq")
    event_stream: Raw = msgspec.field(default=Raw(), name="wait_on_stream")
    device: Raw = Raw()
    stream: Raw = Raw()
    size: Raw = msgspec.field(default=Raw(), name="bytes")
    collective: Raw = msgspec.field(default=Raw(), name="Collective name")
    elements_in: Raw = msgspec.field(default=Raw(), name="In msg nelems")
    elements_out: Raw = msgspec.field(default=Raw(), name="Out msg nelems")
    dtype: Raw = Raw()
    group_size: Raw = msgspec.field(default=Raw(), name="Group size")
    group_name: Raw = msgspec.field(default=Raw(), name="Process Group Name")
    group_ranks: Raw = msgspec.field(default=Raw(), name="Process Group Ranks")
    description: Raw = msgspec.field(default=Raw(), name="Process Group Description")
    source_rank: Raw = msgspec.field(default=Raw(), name="Src Rank")
    destination_rank: Raw = msgspec.field(default=Raw(), name="Dst Rank")
    shapes: Raw = msgspec.field(default=Raw(), name="Input Dims")
    dtypes: Raw = msgspec.field(default=Raw(), name="Input type")
    scalars: Raw = msgspec.field(default=Raw(), name="Concrete Inputs")


class Event(msgspec.Struct, gc=False):
    """An event with a duration."""

    cat: Scalar = None
    name: Scalar = None
    pid: Scalar = None
    tid: Scalar = None
    ts: Raw = Raw(b"null")  # As digits, since a double may not hold the nanoseconds.
    dur: Any = None
    args: Args | None = None


@dataclass(slots=True)
class Header:
    """The trace's fields other than its events, and what reading it found."""

    fields: dict[str, Any]
    notes: list[str] = field(default_factory=list)
    partial: bool = False


Consumer = Callable[[list[Event]], None]
Repair = Callable[[Path, bytes, Iterator[bytes], Consumer], Header]
INVALID = (ValueError, RecursionError)  # What decoding raises.


class _Complete(Event, tag_field="ph", tag="X"):
    """The phase that has a duration."""


class _AnyPhase(Event):
    ph: Any = None


# The format's other phases, such as flows and counters, are a third of a trace. Known ones are skipped unread.
_OTHERS = [msgspec.defstruct("Other", [], gc=False, tag_field="ph", tag=ph) for ph in "BEiICbnestfPNODMVvRc()STpF"]
_KNOWN = msgspec.json.Decoder(list[functools.reduce(operator.or_, _OTHERS, _Complete)])  # type: ignore[misc]
_ANY = msgspec.json.Decoder(list[_AnyPhase])


def decode(array: bytes | Raw) -> list[Event]:
    try:
        return [event for event in _KNOWN.decode(array) if type(event) is _Complete]
    except msgspec.ValidationError:
        return [event for event in _ANY.decode(array) if event.ph == "X"]


def read(text: TextFile, consume: Consumer, repair: Repair) -> Header:
    """Hand over the events in their order. From the first piece that is not valid, `repair` reads the rest."""
    head, blocks = _split_head(text)
    pending, enough = bytearray(b"["), 0
    for block in blocks:
        pending += block
        if len(pending) < enough:
            continue
        # A cut inside an event, or past the last, leaves a bracket or a quote unmatched, and so cannot be decoded.
        end, following = _last_gap(pending)
        if end and (events := _parse_leniently(decode, b"".join((memoryview(pending)[:end], b"]")))) is not None:
            consume(events)
            del pending[1:following]
            enough = 0
        elif len(pending) > MAX_EVENT_BYTES:
            return repair(text.file, head, itertools.chain([bytes(pending[1:])], blocks), consume)
        else:
            enough = min(2 * len(pending), MAX_EVENT_BYTES)
    last = _parse_leniently(_decode_last, head + pending)
    if last is None:
        return repair(text.file, head, iter([bytes(pending[1:])]), consume)
    consume(last[0])
    return Header(last[1])


def _split_head(text: TextFile) -> tuple[bytes, Iterator[bytes]]:
    """What stands before the array of events, and the blocks that follow its opening bracket."""
    blocks, seen = iter(text), b""
    for block in blocks:
        seen += block
        if start := EVENTS_START.search(seen):
            return seen[: start.end() - 1], itertools.chain([seen[start.end() :]], blocks)
        if len(seen) > MAX_HEAD_BYTES:
            break
    raise InputError(
        f"{text.file}: no list of events starts in its first {MAX_HEAD_BYTES >> 20} MiB. Capture it again."
    )


def _last_gap(pending: bytearray) -> tuple[int, int]:
    """Where the last object that another follows ends, and where that other starts. Zeros if there is none."""
    end = len(pending)
    for _ in range(1000):
        if (end := pending.rfind(b"}", 0, end)) < 0:
            break
        if gap := _NEXT_EVENT.match(pending, end + 1):
            return gap.span()
    return 0, 0


def _decode_last(document: bytes) -> tuple[list[Event], dict[str, Any]]:
    """The last events, and the fields around their array."""
    if document.lstrip().startswith(b"["):
        return decode(document), {}
    fields = msgspec.json.decode(document, type=dict[str, Raw])
    return decode(fields.pop("traceEvents", b"")), {key: json.loads(bytes(value)) for key, value in fields.items()}


def _parse_leniently(parse: Callable[[bytes], Any], text: bytes) -> Any:
    """The parsed text, or None if it is not valid even with `inf`, `nan` and trailing commas removed."""
    try:
        try:
            return parse(text)
        except msgspec.DecodeError as error:
            if not re.search("invalid character|invalid number|trailing comma", str(error)):
                raise
            return parse(_LOOSE.sub(lambda found: found[1] or (b"null" if found[2] else b""), text))
    except INVALID:
        return None
