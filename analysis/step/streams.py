"""Which kernel of a capture waited for which on another stream: as the trace states, as a gap shows, or by a guess."""

import numpy as np

from moescope.analysis.sources.grouping import NEVER, asof_join, changes, join, order_by
from moescope.analysis.sources.source import Source
from moescope.analysis.step.launches import Kernels
from moescope.analysis.step.pieces import Rows, arrays
from moescope.analysis.step.replay import Edges, Link

BACK_TO_BACK_NS = 5_000  # A kernel that starts this soon after it could have waited for nothing else.


def recorded_stream_waits(source: Source, kernels: Kernels, ids: np.ndarray) -> tuple[Edges, np.ndarray]:
    """Also returns the ranks that have any. `ids` are the pieces' in the table `activity`."""
    sql = "SELECT rank, after_id, id FROM waits WHERE after_id IS NOT NULL"
    waits = arrays(source.query("waits", sql))
    if not len(waits.id):
        return Edges.of(np.arange(0), np.arange(0)), np.arange(0)
    awaited, waiting = join([ids], [waits.after_id]), join([ids], [waits.id])
    in_one_window = kernels.stretch[awaited] == kernels.stretch[waiting]
    return Edges.of(awaited[in_one_window], waiting[in_one_window]), np.unique(waits.rank)


def inferred_stream_waits(kernels: Kernels, recorded: Edges, recording_ranks: np.ndarray) -> Edges:
    """Those that a gap shows, and for ranks whose trace records none, those that may be."""
    lane = np.cumsum(~kernels.chained)
    awaited, waiting = _ended_last_on_another_stream(kernels, lane)

    previous_end = np.where(kernels.chained, np.roll(kernels.end, 1), NEVER)
    ready = np.maximum(previous_end, kernels.launched)
    np.maximum.at(ready, recorded.waiting, kernels.end[recorded.awaited])
    ready = ready[waiting.rows]
    started_late = waiting.start > ready + BACK_TO_BACK_NS
    is_shown = started_late & (awaited.end > ready)

    # A transfer that is labelled with a pass is needed by that pass, and not by whatever happens to come next.
    records_none = ~np.isin(kernels.rank, recording_ranks)
    of_a_pass = kernels.communicates & kernels.in_pass & records_none
    work = kernels[kernels.computes]
    transfers = kernels[of_a_pass & ~np.isin(lane, lane[work.rows])]
    users = transfers.next_user(work, "step", "rank", "microbatch", "phase")

    is_first_to_wait = changes(awaited.rows) | (np.diff(waiting.rows, prepend=-1) != 1)
    has_own_user = of_a_pass[awaited.rows] & waiting.computes
    may_wait = records_none[waiting.rows] & is_first_to_wait & ~has_own_user
    is_guessed = may_wait & ~is_shown
    return Edges.joined(
        Edges.of(awaited.rows[is_shown], waiting.rows[is_shown]),
        Edges.of(awaited.rows[is_guessed], waiting.rows[is_guessed], Link.GUESSED),
        Edges.of(transfers.rows, users, Link.GUESSED),
    )


def _ended_last_on_another_stream(kernels: Kernels, lane: np.ndarray) -> tuple[Rows, Rows]:
    """Pairs of kernels of one rank, of which the second could have waited for the first."""
    by_end = kernels[order_by(kernels.rank_step, kernels.end)]
    place = asof_join(by_end.rank_step, by_end.end, kernels.rank_step, kernels.start)
    # Where that is of the same stream, go back to before that stream's latest unbroken run of ends.
    lane_by_end = lane[by_end.rows]
    run_starts = np.where(changes(lane_by_end), np.arange(len(by_end)), 0)
    before_run = np.maximum.accumulate(run_starts) - 1
    is_own_stream = (place >= 0) & (lane_by_end[place] == lane)
    place = np.where(is_own_stream, before_run[place], place)

    is_own_rank = (place >= 0) & (by_end.rank_step[place] == kernels.rank_step)
    awaited, waiting = by_end[place[is_own_rank]], kernels[is_own_rank]
    # An event is recorded before it is waited on.
    launched_first = (awaited.launched <= waiting.launched) | (waiting.launched == NEVER)
    is_possible = launched_first & (awaited.start < waiting.start)
    return awaited[is_possible], waiting[is_possible]
