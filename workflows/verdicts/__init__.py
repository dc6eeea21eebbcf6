"""The verdicts that end the skills. Each is a list of checks, and passes only if all of them do."""

from collections.abc import Iterable

import pyarrow as pa

from moescope.analysis.report import Report, counted
from moescope.planning.errors import CannotAnswer

Check = tuple[str, bool, str]  # Its name, whether it passed, and what was found.


class NoVerdict(CannotAnswer):
    """What was asked cannot be known from the input, which is no failure of it."""


def verdict(checks: Iterable[Check]) -> Report:
    """One row per check. Input that lacks what a check needs fails it."""
    done: list[Check] = []
    try:
        for check in checks:
            done.append(check)
    except CannotAnswer as reason:
        if isinstance(reason, NoVerdict) and all(passed for _, passed, _ in done):
            raise
        done.append(("evidence", False, str(reason)))
    rows = [{"check": name, "passed": bool(passed), "detail": detail} for name, passed, detail in done]
    failures = tuple(f"{name}: {detail}" for name, passed, detail in done if not passed)
    failed = listed(dict.fromkeys(name for name, passed, _ in done if not passed))
    headline = f"Passed: {len(done) - len(failures)} of {counted(len(done), 'check')}."
    headline += f" Failed: {failed}." if failures else ""
    return Report(pa.Table.from_pylist(rows), failures, bool(done) and not failures, headline)


def listed(values: Iterable[object], most: int = 6) -> str:
    words = [str(value) for value in values]
    return ", ".join(words[:most]) + (f" and {len(words) - most} more" if len(words) > most else "") or "none"
