"""Many runs at a glance: whether each is alive, how far it is, and what costs it most."""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import pyarrow as pa

from moescope.analysis.diagnosis.diagnose import diagnose
from moescope.analysis.live.status import RunStatus, run_status
from moescope.analysis.report import Report
from moescope.analysis.sources.answers import cached_report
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
_URGENCY = ("stalled", "killed", "failed", "unreadable", "running", "stopped", "finished")


def list_runs(runs: Sequence[Path], progress: Callable[[str], object] = lambda message: None) -> Report:
    """A row for each run, those that need attention first, and then the most recent."""
    rows = [_row(run, progress) for run in runs]
    rows.sort(key=lambda row: row.get("last_progress") or "", reverse=True)
    rows.sort(key=lambda row: _URGENCY.index(row["status"]))
    return Report(pa.Table.from_pylist(rows, COLUMNS), ("last_progress is in UTC.",))


def _row(run: Path, progress: Callable[[str], object]) -> dict[str, Any]:
    try:
        status = run_status(run)
    except (InputError, OSError) as error:
        return {"run": str(run), "status": "unreadable", "detail": str(error)}
    moved = datetime.fromtimestamp(_last_progress(status), UTC)
    row = {
        "run": str(run),
        "status": status.status,
        "step": max((state.position.step for state in status.ranks), default=status.run.last_step),
        "last_progress": moved.strftime("%Y-%m-%d %H:%M:%S"),
        "ranks": status.run.segments[-1].ranks,
        "detail": status.reason,
    }
    progress(f"Diagnosing {run.name}")
    try:
        findings = cached_report([run], "diagnose", lambda: diagnose(Source(run, progress))).rows
    except (CannotAnswer, InputError) as refusal:
        return row | {"detail": f"{status.reason} Not diagnosed: {refusal}"}
    if findings:
        row |= {"top_finding": findings[0]["cause"], "rank": findings[0]["rank"], "cost_ms": findings[0]["cost_ms"]}
    return row


def _last_progress(status: RunStatus) -> float:
    """In seconds since the epoch. Without heartbeats, it is when a part was last put in place."""
    if status.ranks:
        return max(state.beat.moved for state in status.ranks)
    written = [status.run.folder / name for name in (schema.RUN_FILE, *schema.TABLES)]
    return max(path.stat().st_mtime for path in written if path.exists())
