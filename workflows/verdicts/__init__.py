"""The verdicts that end the skills. Each is a list of checks, and passes only if all of them do."""

from collections.abc import Iterable

import pyarrow as pa

from moescope.analysis.report import Report
from moescope.planning.errors import CannotAnswer

Check = tuple[str, bool, str]  # Its name, whether it passed, and what was found.


def verdict(checks: Iterable[Check]) -> Report:
    """One row per check. Input that lacks what a check needs fails it."""
    done: list[Check] = []
    try:
        for check in checks:
            done.append(check)
    except CannotAnswer as reason:
        done.append(("evidence", False, str(reason)))
    rows = [{"check": name, "passed": bool(passed), "detail": detail} for name, passed, detail in done]
    failures = tuple(f"{name}: {detail}" for name, passed, detail in done if not passed)
    return Report(pa.Table.from_pylist(rows), failures, passed=bool(done) and not failures)


def listed(values: Iterable[object], most: int = 6) -> str:
    words = [str(value) for value in values]
    return ", ".join(words[:most]) + (f" and {len(words) - most} more" if len(words) > most else "") or "none"
