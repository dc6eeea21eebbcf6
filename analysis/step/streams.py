"""Which kernel of a capture waited for which on another stream: as the trace states, as a gap shows, or by a guess."""

import numpy as np

from moescope.analysis.sources.grouping import NEVER, asof_join, changes, join, order_by
from moescope.analysis.sources.source import Source
from moescope.analysis.step.pieces import Pieces, arrays
from moescope.analysis.step.replay import Edges, Link

BACK_TO_BACK_NS = 5_000  # A kernel that starts this soon after it could have waited for nothing else.


def recorded_stream_waits(source: Source, ids: np.ndarray) -> tuple[Edges, np.ndarray]:
    """Also returns the ranks that have any. `ids` are the pieces' in the table `activity`."""
    sql = "SELECT rank, after_id, id FROM waits WHERE after_id IS NOT NULL"
    waits = arrays(source.query("waits", sql))
    if not len(waits.id):
        return Edges.of(np.arange(0), np.arange(0)), np.arange(0)
    awaited, waiting = join([ids], [waits.after_id]), join([ids], [waits.id])
    return Edges.of(awaited, waiting), np.unique(waits.rank)


def inferred_stream_waits(pieces: Pieces, launched: np.ndarray, recorded: Edges, recording_ranks: np.ndarray) -> Edges:
    """Those that a gap shows, and for ranks whose trace records none, those that may be."""
    opens_stream = changes(pieces.rank) | changes(pieces.stream)
    stream = np.cumsum(opens_stream)
    awaited, waiting = _ended_last_on_another_stream(pieces, stream, launched)

    previous_end = np.where(opens_stream, NEVER, np.roll(pieces.end, 1))
    ready = np.maximum(previous_end, launched)
    np.maximum.at(ready, recorded.waiting, pieces.end[recorded.awaited])
    started_late = pieces.start[waiting] > ready[waiting] + BACK_TO_BACK_NS
    is_shown = started_late & (pieces.end[awaited] > ready[waiting])

    # A transfer that is labelled with a pass is needed by that pass, and not by whatever happens to come next.
    records_none = ~np.isin(pieces.rank, recording_ranks)
    of_a_pass = pieces.communicates & (pieces.phase > 0) & records_none
    work = np.flatnonzero(pieces.computes)
    transfers = np.flatnonzero(of_a_pass & ~np.isin(stream, stream[work]))
    users = pieces.next_user(transfers, work, [pieces.step, pieces.rank, pieces.microbatch, pieces.phase])

    is_first_to_wait = changes(awaited) | (np.diff(waiting, prepend=-1) != 1)
    has_own_user = of_a_pass[awaited] & pieces.computes[waiting]
    is_guessed = ~is_shown & records_none[waiting] & is_first_to_wait & ~has_own_user
    return Edges.joined(
        Edges.of(awaited[is_shown], waiting[is_shown]),
        Edges.of(awaited[is_guessed], waiting[is_guessed], Link.GUESSED),
        Edges.of(transfers, users, Link.GUESSED),
    )


def _ended_last_on_another_stream(
    pieces: Pieces, stream: np.ndarray, launched: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of kernels of one rank, of which the second could have waited for the first."""
    by_end = order_by(pieces.rank, pieces.end)
    place = asof_join(pieces.rank[by_end], pieces.end[by_end], pieces.rank, pieces.start)
    # Where that is of the same stream, go back to before that stream's latest unbroken run of ends.
    run_starts = np.where(changes(stream[by_end]), np.arange(len(by_end)), 0)
    before_run = np.maximum.accumulate(run_starts) - 1
    is_own_stream = (place >= 0) & (stream[by_end[place]] == stream)
    place = np.where(is_own_stream, before_run[place], place)

    is_own_rank = (place >= 0) & (pieces.rank[by_end[place]] == pieces.rank)
    waiting = np.flatnonzero(is_own_rank)
    awaited = by_end[place[waiting]]
    # An event is recorded before it is waited on.
    launched_first = (launched[awaited] <= launched[waiting]) | (launched[waiting] == NEVER)
    is_possible = launched_first & (pieces.start[awaited] < pieces.start[waiting])
    return awaited[is_possible], waiting[is_possible]
