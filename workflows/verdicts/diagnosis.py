"""The verdict on a diagnosis."""

from collections.abc import Iterator

from moescope.analysis.diagnosis.diagnose import diagnose
from moescope.analysis.selection import ALL, Selection
from moescope.analysis.sources.source import Source
from moescope.workflows.verdicts import CannotAnswer, Check, NoVerdict


def check_diagnosis(source: Source, where: Selection = ALL, max_share_pct: float = 0) -> Iterator[Check]:
    """`diagnose` finds nothing that costs more than this share of a step. A finding with no cost always fails.

    A source with no finding that is not known to be healthy gets no verdict.
    """
    try:
        report = diagnose(source, where)
    except CannotAnswer as reason:
        raise NoVerdict(str(reason)) from None
    findings = report.rows
    if report.verdict and report.verdict.tone == "unchecked":
        raise NoVerdict(f"{source.path}: {report.headline}")
    if source.contents.traces and source.capture.partial:
        yield "whole", False, "the capture is cut short, so what it lacks could not be checked"
    for row in findings:
        share = row["share_pct"]
        cost = "" if share is None else f"{share:.1f}% of a step. "
        yield row["cause"], share is not None and share <= max_share_pct, cost + row["evidence"]
    if not findings:
        yield "diagnose", True, "no finding"
