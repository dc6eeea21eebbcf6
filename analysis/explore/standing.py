"""What a source is and how its job stands, from what is quick to read. No table is queried."""

from typing import NamedTuple

from moescope.analysis.live.status import status_of
from moescope.analysis.report import counted
from moescope.analysis.sources.source import Source

UNDER_WAY = ("running", "stalled")


class Standing(NamedTuple):
    status: str | None = None  # None for a source that is no job.
    reason: str = ""


def standing(source: Source) -> Standing:
    if status := status_of(source):
        return Standing(status.status, status.reason)
    if source.log and source.log.status:
        reasons = {"running": "Its log has grown lately.", "stalled": "Its log has stopped growing."}
        return Standing(source.log.status, reasons.get(source.log.status, ""))
    return Standing()


def description(source: Source) -> str:
    contents = source.contents
    if source.run or source.log:
        ranks = f" of {counted(source.ranks, 'rank')}" if source.ranks else ""
        return f"{'A run' if source.run else 'The log of a run'}{ranks} on {source.device}."
    if contents.traces:
        kernels = sum(trace.rows("kernels") for trace in source.capture.traces)
        return f"A capture of {counted(kernels, 'kernel')} on {source.device}." if kernels else "A capture."
    if contents.flight_dumps:
        return f"{counted(len(contents.flight_dumps), 'flight-recorder dump')}."
    if contents.snapshots:
        return f"{counted(len(contents.snapshots), 'memory snapshot')}."
    files = len(contents.routing) + sum(map(len, contents.dumps.values()))
    return f"Routing, in {counted(files, 'file')}."
