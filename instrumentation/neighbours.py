"""The other ranks of a node, which a rank can still see when they are dead or frozen, and a login node cannot."""

import json
import mmap
from contextlib import suppress
from pathlib import Path

from moescope.instrumentation import liveness
from moescope.instrumentation.job import Job
from moescope.instrumentation.liveness import Process, Sighting

REACH = 7  # Ranks on either side. Launchers number a node's ranks together.
EAGER_SEARCHES, SEARCHES = 10, 120  # One at each tick, until all have written a heartbeat.


class Neighbours:
    def __init__(self, run: Path, job: Job) -> None:
        self._run, self._searches = run, 0
        self._unseen = set(range(max(job.rank - REACH, 0), min(job.rank + REACH + 1, job.size))) - {job.rank}
        self._found: dict[int, tuple[Process, mmap.mmap]] = {}

    @property
    def is_searching_eagerly(self) -> bool:
        return bool(self._unseen) and self._searches < EAGER_SEARCHES

    def search(self, own: Process) -> None:
        """Map the position of each rank whose heartbeat shows it to be on this machine."""
        self._searches += 1
        for rank in sorted(self._unseen) if self._searches <= SEARCHES else ():
            with suppress(OSError, ValueError):
                beat = json.loads(liveness.rank_file(self._run, rank, ".json").read_bytes())
                self._unseen.remove(rank)
                if beat["position_file"] and (process := Process(**beat["process"])).machine == own.machine:
                    with open(beat["position_file"], "rb") as file:
                        mapped = mmap.mmap(file.fileno(), liveness.POSITION_BYTES, access=mmap.ACCESS_READ)
                    self._found[rank] = (process, mapped)

    def sightings(self) -> list[Sighting]:
        return [
            Sighting(rank=rank, process=liveness.process_state(process), position=liveness.decode_position(mapped[:]))
            for rank, (process, mapped) in self._found.items()
        ]
