"""Cache the answers to questions beside the converted tables, so that asking again is immediate."""

import json
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from moescope.analysis.report import Note, Report
from moescope.analysis.sources import cache
from moescope.instrumentation import schema
from moescope.planning.errors import InputError

T = TypeVar("T")
SLOW_S = 0.1  # A quicker answer is not worth caching.


def cached_report(
    sources: Sequence[Path], question: object, compute: Callable[[], Report], slow_s: float = SLOW_S
) -> Report:
    """The answer to a question that follows from the sources' files alone. The text of `question` must state it."""
    return _cached(sources, question, compute, _encode_report, _decode_report, slow_s)


def cached_value(sources: Sequence[Path], question: object, compute: Callable[[], T], kind: type[T]) -> T:
    """The same for an answer that is a dataclass of plain values."""
    import msgspec

    return _cached(sources, question, compute, msgspec.msgpack.encode, msgspec.msgpack.Decoder(kind).decode, SLOW_S)


def _cached(
    sources: Sequence[Path],
    question: object,
    compute: Callable[[], T],
    encode: Callable[[T], bytes],
    decode: Callable[[bytes], T],
    slow_s: float,
) -> T:
    if any(map(_unfinished_run, sources)):
        return compute()

    def key() -> str:
        code = cache.code_digest("analysis", "planning")
        names_beside = [source.parent / cache.NAMES_FILE for source in sources]
        return cache.combine([code, question, *sources, *map(cache.stamp, [*sources, *names_beside])])

    before = key()
    with suppress(OSError, ValueError):
        answer = decode((cache.folder(before) / "answer").read_bytes())
        cache.use(before)
        return answer
    began = time.monotonic()
    answer = compute()
    if time.monotonic() - began >= slow_s and key() == before:
        with suppress(OSError, InputError):  # The answer is good without it.
            cache.entry(cache.use(before) / "answer", lambda draft: draft.write_bytes(encode(answer)))
    return answer


def _encode_report(report: Report) -> bytes:
    import pyarrow as pa

    notes = [[note.fact, note.option, note.advice] if isinstance(note, Note) else note for note in report.notes]
    table = report.table.replace_schema_metadata({"report": json.dumps([notes, report.passed, report.headline])})
    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


def _decode_report(stored: bytes) -> Report:
    import pyarrow as pa

    table = pa.ipc.open_stream(stored).read_all()
    stored_notes, passed, headline = json.loads(table.schema.metadata[b"report"])
    notes = tuple(Note(*note) if isinstance(note, list) else note for note in stored_notes)
    return Report(table.replace_schema_metadata(), notes, passed, headline)


def _unfinished_run(source: Path) -> bool:
    """Whether such a run or a fresh log has stalled depends on the clock, not on its files alone."""
    if source.is_file():
        from moescope.analysis.sources.discovery import kind_of

        return time.time() - source.stat().st_mtime < 24 * 3600 and kind_of(source) in ("log", "state")
    try:
        return schema.is_run(source) and schema.read_run(source).get("status") == "running"
    except schema.RecordingError:
        return True
