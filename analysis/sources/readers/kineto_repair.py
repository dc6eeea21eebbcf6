"""The slow path for profiler JSON that is not valid: repair it an event at a time, and keep what is whole."""

import codecs
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from moescope.analysis.report import counted
from moescope.analysis.sources.readers import kineto_json
from moescope.analysis.sources.readers.kineto_json import MAX_EVENT_BYTES, MAX_HEAD_BYTES, Consumer, Header
from moescope.analysis.sources.readers.text import decode
from moescope.planning.errors import InputError

_EVENTS_AT_ONCE = 1000
_LOOK_AHEAD = 1 << 20  # The longest event that can be repaired.

_BETWEEN = re.compile(r"[\s,\0]*")
_EVENT_END = re.compile(r'\}(?=\s*,?\s*(?:\{\s*"\w+"\s*:|\]\s*(?:,\s*"|\}?\s*\Z)|\Z))')
_STRING_VALUE = re.compile(r'"\s*:\s*"')
# A quote closes a value only if another key, or the end of an object, follows it.
_VALUE_END = re.compile(r'"(?=\s*(?:,\s*"[^"\n]{1,80}"\s*:|\}\s*(?:\}|,\s*"|\Z)))')
# Floats stay text, so that no digit of a time is lost.
_STRICT = json.JSONDecoder(parse_float=str, parse_constant=str)


def read(file: Path, head: bytes, blocks: Iterator[bytes], consume: Consumer) -> Header:
    """Hand over the events that are whole or can be repaired, in their order. `head` stands before their array."""
    reader = _RepairingReader(file, blocks)
    repaired = (json.dumps(_typed(event), ensure_ascii=False) for event in reader.events() if event.get("ph") == "X")
    while some := ",".join(itertools.islice(repaired, _EVENTS_AT_ONCE)):
        try:
            events = kineto_json.decode(f"[{some}]".encode(errors="replace"))
        except kineto_json.INVALID:
            raise _no_trace(file) from None
        consume(events)
    tail, bare = reader.buffer[reader.at :], not head.strip()
    fields = None if bare else _object(decode(head) + "[" + tail)
    whole = fields is not None or (bare and not reader.cut)
    notes = [f"{what} {counted(count, 'event')} {why}" for (what, why), count in reader.found.items()]
    if reader.decoder.errors == "latin":
        notes.append("read bytes that are not UTF-8 as Latin-1")
    if bare and whole and not tail:
        notes.append("closed its array of events, which was left open")
    lost = any(what == "left out" for what, _ in reader.found)
    return Header(fields or _object(decode(head) + "[]}") or {}, notes, partial=lost or not whole)


class _RepairingReader:
    def __init__(self, file: Path, blocks: Iterator[bytes]) -> None:
        self.file, self.blocks = file, blocks
        self.buffer, self.at = "", 0
        self.found: Counter[tuple[str, str]] = Counter()
        self.cut = self.ended = False
        self.decoder = codecs.getincrementaldecoder("utf-8")()

    def events(self) -> Iterator[dict[str, Any]]:
        others_in_a_row = 0
        while True:
            self._fill(_LOOK_AHEAD)
            self.at = _BETWEEN.match(self.buffer, self.at).end()  # type: ignore[union-attr]
            if self.at == len(self.buffer) and not self.ended:
                continue
            if self.buffer[self.at : self.at + 1] in ("]", ""):
                self._fill(MAX_HEAD_BYTES)
                return
            others_in_a_row = 0 if self.buffer[self.at] == "{" else others_in_a_row + 1
            if others_in_a_row > _EVENTS_AT_ONCE:
                raise _no_trace(self.file)
            if isinstance(event := self._next(), dict):
                yield event

    def _next(self) -> Any:
        for ahead in (_LOOK_AHEAD, MAX_EVENT_BYTES):
            self._fill(ahead)
            try:
                event, self.at = _STRICT.raw_decode(self.buffer, self.at)
                return event
            except RecursionError:
                raise InputError(f"{self.file}: an event nests hundreds deep. Capture it again.") from None
            except ValueError:
                if end := _EVENT_END.search(self.buffer, self.at):
                    return self._repair(end.end())
            if self.ended:
                self.cut, self.at = True, len(self.buffer)
                return None
        raise InputError(f"{self.file}: an event is longer than {MAX_EVENT_BYTES >> 20} MiB. Capture it again.")

    def _repair(self, end: int) -> dict[str, Any] | None:
        event, self.at = _object(self.buffer[self.at : end]), end
        if event is not None:
            self.found["repaired", "with unescaped quotes, backslashes or control characters"] += 1
        elif self.ended and not self.buffer[end:].strip():
            self.cut = True
        else:
            self.found["left out", "that could not be repaired"] += 1
        return event

    def _fill(self, ahead: int) -> None:
        if self.at > len(self.buffer) // 256:  # Each error of the decoder counts the lines before it.
            self.buffer, self.at = self.buffer[self.at :], 0
        while not self.ended and len(self.buffer) - self.at < ahead:
            block = next(self.blocks, None)
            self.ended = block is None
            try:
                self.buffer += self.decoder.decode(block or b"")
            except UnicodeDecodeError:
                self.decoder.errors = "latin"
                self.buffer += self.decoder.decode(block or b"")


def _no_trace(file: Path) -> InputError:
    return InputError(f"{file}: its events are not those of a profiler trace. Capture it again.")


def _typed(event: dict[str, Any]) -> dict[str, Any]:
    """An event whose fields have types that the decoder takes."""
    for key in ("cat", "name", "pid", "tid"):
        if isinstance(event.get(key), bool | list | dict):
            event[key] = json.dumps(event[key], ensure_ascii=False)
    return event if isinstance(event.get("args"), dict) else event | {"args": None}


def _object(text: str) -> dict[str, Any] | None:
    """Parse an object, taking literally any string value that is not valid as it stands."""
    value = _parsed(text)
    if value is None:
        pieces, at = [], 0
        while (start := _STRING_VALUE.search(text, at)) and (end := _VALUE_END.search(text, start.end())):
            quoted = text[start.end() - 1 : end.end()]
            pieces += [text[at : start.end() - 1], json.dumps(quoted[1:-1]) if _parsed(quoted) is None else quoted]
            at = end.end()
        value = _parsed("".join(pieces) + text[at:])
    return value if isinstance(value, dict) else None


def _parsed(text: str) -> Any:
    try:
        return _STRICT.decode(text)
    except (ValueError, RecursionError):
        return None
