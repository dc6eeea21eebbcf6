"""The machine that each rank ran on, so that a finding can name the one to drain."""

from __future__ import annotations

from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from moescope.instrumentation import liveness

if TYPE_CHECKING:
    from moescope.analysis.sources.source import Source


class _HostsFile(msgspec.Struct):
    format: int
    hosts: tuple[str, ...]


def read_hosts(run: Path) -> tuple[str, ...]:
    """By rank, for the run's newest job. Empty if the file is gone, as from a run that was shared."""
    try:
        file = run / liveness.HOSTS_FILE
        return _parse(file, file.stat().st_mtime_ns)
    except (OSError, msgspec.DecodeError):
        return ()


@lru_cache(maxsize=8)
def _parse(file: Path, modified_ns: int) -> tuple[str, ...]:
    stored = msgspec.json.decode(file.read_bytes(), type=_HostsFile)
    return stored.hosts if stored.format == liveness.FORMAT else ()


def host_of(source: Source, rank: int | None, step: int | None = None) -> str | None:
    """None if it is not known or must not be named. A `step` before the last resume may have run anywhere."""
    if rank is None or source.run is None or not source.name_hosts:
        return None
    if step is not None and step < source.segments[-1].first_step:
        return None
    hosts = read_hosts(source.run.folder)
    return hosts[rank] if 0 <= rank < len(hosts) else None


def describe_rank(source: Source, rank: int, step: int | None = None) -> str:
    return rank_on_host(rank, host_of(source, rank, step))


def rank_on_host(rank: int, host: str | None) -> str:
    return f"rank {rank} (host {host})" if host else f"rank {rank}"
