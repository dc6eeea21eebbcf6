"""A rank failed or was killed, and that ended the job."""

from dataclasses import replace

from moescope.analysis.diagnosis.finding import Ask, Finding
from moescope.analysis.live.incidents import Incident, incidents, recorded_failure
from moescope.analysis.live.status import status_of
from moescope.analysis.sources.source import Source
from moescope.planning.errors import CannotAnswer

_OUT_OF_MEMORY = (
    "SELECT rank, step FROM memory WHERE stage = 'out_of_memory' AND step >= $first ORDER BY end_ns LIMIT 1"
)
_LAST_STEP = "SELECT step, isfinite(loss + coalesce(grad_norm, 0)) AS finite FROM metrics ORDER BY step DESC LIMIT 1"


def find(source: Source) -> list[Finding]:
    status = status_of(source)
    if status is None:
        return []
    found = [incident for incident in incidents(status, source.name_hosts) if incident.cause == "crash"]
    if found and status.status == "failed" and not status.ranks:
        found = [_from_tables(source, found[0])]
    return [as_finding(incident, source) for incident in found]


def _from_tables(source: Source, unexplained: Incident) -> Incident:
    """A run without heartbeats keeps no error, but its tables show the two commonest."""
    assert source.run is not None
    try:
        if source.has("memory"):
            for row in source.query("memory", _OUT_OF_MEMORY, first=source.segments[-1].first_step).to_pylist():
                return recorded_failure(source.run, "out_of_memory", row["rank"], row["step"])
        if source.has("metrics"):
            (last,) = source.query("metrics", _LAST_STEP).to_pylist()
            if last["finite"] is False:
                return recorded_failure(source.run, "non_finite", None, last["step"])
            return replace(unexplained, step=last["step"])
    except CannotAnswer:  # A crash may leave a table incomplete.
        pass
    return unexplained


def as_finding(incident: Incident, source: Source) -> Finding:
    question = (
        "memory" if incident.kind == "out_of_memory" else "metrics" if incident.kind == "non_finite" else "summary"
    )
    return Finding(
        cause=incident.cause,
        cost_ms=None,
        rank=incident.rank,
        layer=incident.layer,
        step=incident.step,
        stage=incident.stage,
        host=incident.host,
        evidence=incident.evidence,
        action=incident.action,
        ask=Ask(question if source.run else "diagnose"),
    )
