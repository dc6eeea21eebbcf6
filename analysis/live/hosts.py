"""The machine that each rank ran on, so that a finding can name the one to drain."""

from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from moescope.instrumentation import liveness

if TYPE_CHECKING:
    from moescope.analysis.sources.source import Source


class _HostsFile(msgspec.Struct):
    format: int
    hosts: list[str]


def read_hosts(run: Path) -> dict[int | None, str]:
    """By rank, for the run's newest job. Empty if the file is gone, as from a run that was shared."""
    try:
        stored = msgspec.json.decode((run / liveness.HOSTS_FILE).read_bytes(), type=_HostsFile)
    except (OSError, msgspec.DecodeError):
        return {}
    return dict(enumerate(stored.hosts)) if stored.format == liveness.FORMAT else {}


def host_of(source: "Source", rank: int | None, step: int | None = None) -> str | None:
    """None if it is not known or must not be named. A `step` before the last resume may have run anywhere."""
    is_earlier_job = step is not None and step < source.segments[-1].first_step
    if source.run is None or not source.name_hosts or is_earlier_job:
        return None
    return read_hosts(source.run.folder).get(rank)


def describe_rank(source: "Source", rank: int, step: int | None = None) -> str:
    host = host_of(source, rank, step)
    return f"rank {rank} (host {host})" if host else f"rank {rank}"
