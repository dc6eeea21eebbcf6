"""Answers that took long, kept in the cache beside the conversions, so that a large source opens again at once."""

import functools
import json
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from moescope.analysis.report import Report
from moescope.analysis.sources import cache
from moescope.planning.errors import InputError

SLOW_S = 0.3
MAX_JSON_BYTES = 1 << 20


def kept(key: object, compute: Callable[[], Report], slow_s: float = SLOW_S) -> Report:
    """The text of `key` must state the question, and change with the content of its sources."""
    import pyarrow as pa

    name = cache.combine([_code(), key])
    with suppress(OSError, pa.ArrowInvalid), pa.ipc.open_file(cache.folder(name) / "answer.arrow") as reader:
        table = reader.read_all()
        notes, passed = json.loads(table.schema.metadata[b"report"])
        cache.use(name)
        return Report(table.replace_schema_metadata(), tuple(notes), passed)
    began = time.monotonic()
    report = compute()

    def write(draft: Path) -> None:
        table = report.table.replace_schema_metadata({"report": json.dumps([report.notes, report.passed])})
        with pa.ipc.new_file(draft, table.schema) as writer:
            writer.write_table(table)

    if time.monotonic() - began >= slow_s:
        with suppress(OSError, InputError):  # The answer is good without it.
            cache.entry(cache.use(name) / "answer.arrow", write)
    return report


def kept_as_json(source: Path, question: object, compute: Callable[[], Any]) -> Any:
    """For the command line, where loading DuckDB and Arrow takes longer than all else in answering again."""

    def place() -> Path:
        files = [file for file in sorted(source.rglob("*")) if file.is_file()] if source.is_dir() else [source]
        return cache.folder("answers") / cache.combine([_code(), source, question, *map(cache.identity, files)])

    before = None
    with suppress(OSError, ValueError):
        return json.loads((before := place()).read_bytes())
    answer = compute()
    with suppress(OSError, InputError):
        if before == place() and len(text := json.dumps(answer, default=str)) < MAX_JSON_BYTES:
            cache.entry(before, lambda draft: draft.write_text(text))
    return answer


@functools.cache
def _code() -> str:
    """Any change to the code that answers may change an answer."""
    top = Path(__file__).parents[2]
    files = sorted(file for room in ("analysis", "planning") for file in (top / room).rglob("*.py"))
    return cache.combine(file.read_bytes() for file in files)
