"""Answers, kept in the cache beside the conversions, so that a large source opens again at once."""

import json
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from moescope.analysis.report import Report
from moescope.analysis.sources import cache
from moescope.instrumentation import schema
from moescope.planning.errors import InputError

SLOW_S = 0.1  # A quicker answer is not worth its place on the disk.


def kept(sources: Sequence[Path], question: object, compute: Callable[[], Report], slow_s: float = SLOW_S) -> Report:
    """The answer to a question that follows from the sources' files alone. The text of `question` must state it."""
    import pyarrow as pa

    if any(map(_unfinished_run, sources)):
        return compute()

    def key() -> str:
        code = cache.code_digest("analysis", "planning")
        names_beside = [source.parent / cache.NAMES_FILE for source in sources]
        return cache.combine([code, question, *sources, *map(cache.stamp, [*sources, *names_beside])])

    before = key()
    with suppress(OSError, pa.ArrowInvalid), pa.ipc.open_file(cache.folder(before) / "answer.arrow") as reader:
        table = reader.read_all()
        notes, passed = json.loads(table.schema.metadata[b"report"])
        cache.use(before)
        return Report(table.replace_schema_metadata(), tuple(notes), passed)
    began = time.monotonic()
    report = compute()

    def write(draft: Path) -> None:
        table = report.table.replace_schema_metadata({"report": json.dumps([report.notes, report.passed])})
        with pa.ipc.new_file(draft, table.schema) as writer:
            writer.write_table(table)

    if time.monotonic() - began >= slow_s and key() == before:
        with suppress(OSError, InputError):  # The answer is good without it.
            cache.entry(cache.use(before) / "answer.arrow", write)
    return report


def _unfinished_run(source: Path) -> bool:
    """Whether such a run has stalled or died depends on the clock, not on its files alone."""
    try:
        return schema.is_run(source) and schema.read_run(source).get("status") == "running"
    except schema.RecordingError:
        return True
