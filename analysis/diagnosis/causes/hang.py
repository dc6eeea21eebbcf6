"""The job stands still, or did until it was ended: the ranks that the others wait for."""

import time
from dataclasses import replace

from moescope.analysis.diagnosis.cause import Case, Cause
from moescope.analysis.diagnosis.finding import Ask, Finding
from moescope.analysis.diagnosis.incidents import hang, incident, incidents
from moescope.analysis.live.culprits import find_culprits
from moescope.analysis.live.status import duration, status_of
from moescope.analysis.live.wait_graph import graph_of_dumps
from moescope.analysis.sources.readers.flight import read_dumps
from moescope.analysis.sources.readers.log import Log


def find(case: Case) -> list[Finding]:
    """A finding for each such rank, from a run's heartbeats or from flight-recorder dumps. A log names none."""
    source = case.source
    if source.log:
        return [_silence(source.log)] if source.log.status == "stalled" else []
    if status := status_of(source):
        return [finding for finding in incidents(status, source.name_hosts) if finding.cause == "hang"]
    if not source.contents.flight_dumps:
        return []
    graph = graph_of_dumps(read_dumps(source.contents.flight_dumps, case.notes))
    found = [hang(graph, culprit) for culprit in find_culprits(graph)]
    go_on = "To go on, restart from the last checkpoint."
    return [replace(finding, action=f"{finding.action} {go_on}", ask=Ask("diagnose")) for finding in found]


def _silence(log: Log) -> Finding:
    evidence = (
        f"The log has not grown for {duration(time.time() - log.modified)}, and ends on no error. The job hangs or was "
        "killed, unless this is a copy of its log."
    )
    action = "Ask the scheduler whether it lives. If so, give `diagnose` its flight-recorder dumps."
    last_step = log.jobs[-1].last_step
    return replace(incident("hang", None, None, evidence, action), step=last_step and last_step + 1)


CAUSE = Cause(
    name="hang",
    meaning="The job stands still, and the other ranks wait for this one.",
    needs="a run, a log or flight-recorder dumps",
    find=find,
    is_urgent=True,
)
