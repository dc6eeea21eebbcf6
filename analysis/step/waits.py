"""When compute stands still in a step, and for what."""

from typing import NamedTuple

import numpy as np

from moescope.analysis.sources.derived.intervals import Cover, exposure
from moescope.analysis.step.pieces import Pieces, Role, Rows


class Waits(NamedTuple):
    """An entry for each transfer."""

    pieces: np.ndarray
    in_pipeline: np.ndarray
    peer_ns: np.ndarray  # From its start until its last member had come.
    exposed_ns: np.ndarray  # Compute stood still this long for it,
    late_ns: np.ndarray  # and this much of that for the last member.


def find_waits(pieces: Pieces, host_ns: np.ndarray | int) -> Waits:
    """Some are stated, and the rest follow from the pieces' times. `host_ns` is the host's work before each piece."""
    is_transfer = pieces.communicates
    peer_ns = _until_last_member(pieces[is_transfer])
    pieces = pieces.on_one_axis()
    transfers = pieces[is_transfer]
    all_arrived = transfers.start + peer_ns

    # A stated wait lies at its transfer's end.
    exposed = transfers.blocked.astype(np.int64)
    is_stated = exposed > 0
    stood_from = transfers.end - exposed
    late = np.where(peer_ns > 0, np.maximum(all_arrived - stood_from, 0), 0)

    is_work = pieces.role < Role.COPY
    work_from = (pieces.start - host_ns)[is_work]
    stated_from = np.maximum(stood_from, transfers.start)[is_stated]
    busy = Cover(np.append(work_from, stated_from), np.append(pieces.end[is_work], transfers.end[is_stated]))
    others = transfers[~is_stated]
    found = exposure(busy, others.start, others.end, all_arrived[~is_stated], others.in_pipeline)
    exposed[~is_stated], late[~is_stated] = found
    return Waits(transfers.rows, transfers.in_pipeline, peer_ns, exposed, late)


def _until_last_member(transfers: Rows) -> np.ndarray:
    last_start = transfers.group_by("meeting").max_over(transfers.start)
    waited_until = np.clip(last_start, transfers.start, transfers.end)
    return np.where(transfers.meets, waited_until - transfers.start, 0)
