"""The job stands still, or did until it was ended: the ranks that the others wait for."""

from moescope.analysis.diagnosis.causes.crash import as_finding
from moescope.analysis.diagnosis.finding import Finding
from moescope.analysis.live.culprits import find_culprits
from moescope.analysis.live.flight_dumps import read_dumps
from moescope.analysis.live.incidents import dump_incidents, incidents
from moescope.analysis.live.status import status_of
from moescope.analysis.sources.source import Source


def find(source: Source) -> list[Finding]:
    """A finding for each such rank, from a run's heartbeats or from flight-recorder dumps."""
    if status := status_of(source):
        found = incidents(status, source.name_hosts)
        return [as_finding(incident, source) for incident in found if incident.cause == "hang"]
    if not source.contents.flight_dumps:
        return []
    graph, notes = read_dumps(source.contents.flight_dumps)
    source.contents.notes += [note for note in notes if note not in source.contents.notes]
    return [as_finding(incident, source) for incident in dump_incidents(graph, find_culprits(graph))]
