"""Many runs at a glance: whether each is alive, how far it is, and what costs it most."""

from collections import Counter
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import pyarrow as pa

from moescope.analysis.diagnosis.diagnose import diagnose, findings_of
from moescope.analysis.live.status import last_written, run_status
from moescope.analysis.report import Report, counted
from moescope.analysis.sources.answers import cached_report
from moescope.analysis.sources.readers.flight import read_dumps
from moescope.analysis.sources.source import Source
from moescope.instrumentation import schema
from moescope.planning.errors import CannotAnswer, InputError

COLUMNS = pa.schema(
    {
        "run": pa.string(), "status": pa.string(), "step": pa.int64(), "last_progress": pa.string(),
        "ranks": pa.int64(), "top_finding": pa.string(), "rank": pa.int64(), "cost_ms": pa.float64(),
        "detail": pa.string(),
    }
)  # fmt: skip
_URGENCY = ("stalled", "killed", "failed", "unreadable", "unknown", "running", "stopped", "finished")


def list_runs(
    runs: Sequence[Path], progress: Callable[[str], object] = lambda message: None, with_findings: bool = True
) -> Report:
    """A row for each run, those that need attention first, and then the most recent. Only the findings are slow."""
    rows = [_row(run, progress, with_findings) for run in runs]
    rows.sort(key=lambda row: row.get("last_progress") or "", reverse=True)
    rows.sort(key=lambda row: _URGENCY.index(row["status"]))
    statuses = ", ".join(f"{count} {word}" for word, count in Counter(row["status"] for row in rows).items())
    headline = f"{counted(len(rows), 'job')}: {statuses}."
    return Report(pa.Table.from_pylist(rows, COLUMNS), ("last_progress is in UTC.",), headline=headline)


def _row(run: Path, progress: Callable[[str], object], with_findings: bool) -> dict[str, Any]:
    try:
        if not schema.is_run(run):
            return _row_of_dumps(Source(run))
        status = run_status(run)
    except (InputError, OSError) as error:
        return {"run": str(run), "status": "unreadable", "detail": str(error)}
    moved = max((state.beat.moved for state in status.ranks), default=None) or last_written(status.run)
    row = {
        "run": str(run),
        "status": status.status,
        "step": status.step,
        "last_progress": _in_utc(moved),
        "ranks": status.run.segments[-1].ranks,
        "detail": status.reason,
    }
    if not with_findings:
        return row
    progress(f"Diagnosing {run.name}")
    try:
        findings = cached_report([run], "diagnose", lambda: diagnose(Source(run, progress))).rows
    except (CannotAnswer, InputError) as refusal:
        return row | {"detail": f"{status.reason} Not diagnosed: {refusal}"}
    if findings:
        row |= {"top_finding": findings[0]["cause"], "rank": findings[0]["rank"], "cost_ms": findings[0]["cost_ms"]}
    return row


def _row_of_dumps(source: Source) -> dict[str, Any]:
    """Dumps show a job as it stood when they were taken, and not whether it has ended since."""
    hangs, dumps = findings_of("hang", source), source.contents.flight_dumps
    return {
        "run": str(source.path),
        "status": "stalled" if hangs else "unknown",
        "last_progress": _in_utc(max(dump.stat().st_mtime for dump in dumps)),
        "ranks": len(read_dumps(dumps, notes=[])),
        "top_finding": "hang" if hangs else None,
        "rank": hangs[0].rank if hangs else None,
        "detail": hangs[0].evidence if hangs else "Its dumps show no collective that is waiting.",
    }


def _in_utc(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S}"
