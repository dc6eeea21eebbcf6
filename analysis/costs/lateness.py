"""What the cost model leaves over: work that takes longer on some ranks than on their peers, who wait for it."""

import numpy as np

from moescope.analysis.step.pieces import Pieces, Rows
from moescope.analysis.step.replay import Durations
from moescope.analysis.step.step import Step


def unequal_work(step: Step, left: Durations, least_pct: float) -> np.ndarray | float:
    """Nanoseconds of each piece. Times vary a little in every job, so none count unless they cost this much."""
    least_ms = least_pct / 100 * step.measured_ms
    above = _above_peers(step.graph.pieces, left.work)
    chain, _ = step.graph.longest_chain(left)
    if step.per_step_ms(above[chain].sum()) < least_ms:
        return 0.0
    gain_ms = step.replayed_ms(left) - step.replayed_ms(Durations(left.gap, left.work - above))
    return above if gain_ms >= least_ms else 0.0


def _above_peers(pieces: Pieces, work: np.ndarray) -> np.ndarray:
    """What each piece would lose if a stage's ranks kept in step. It is negative where work would be added."""
    above, own = np.zeros(len(pieces)), pieces[pieces.computes & ~pieces.meets]
    if not (len(own) and pieces.meets.any()):  # Nobody waits for it.
        return above
    work = work[own.rows]
    # Ranks may be late in turn, from one layer to the next. Taking the mean gains nothing unless they wait.
    turn = own.group_by("step", "rank", "name").row_number()
    runs = own.group_by("step", "pp_stage", "name", turn)
    even = runs.mean_over(work)
    excess = work - even + _beyond_the_median_rank(own, even)

    # One bad step is no cause, so the worst counts as much as the second worst.
    steps = own.group_by("step")
    step_ns = steps.sum(np.maximum(excess, 0))
    second_worst = np.sort(step_ns)[-2:][0]
    above[own.rows] = excess * np.minimum(second_worst / np.maximum(step_ns, 1), 1)[steps.ids]
    return above


def _beyond_the_median_rank(own: Rows, work: np.ndarray) -> np.ndarray:
    """Each piece's part of what its rank has more in a step, as with kernels that its peers do not run."""
    rank_steps = own.group_by("step", "rank")
    totals, peers = rank_steps.sum(work), own[rank_steps.first].group_by("step", "pp_stage")
    more = np.maximum(totals - peers.quantile(totals)[peers.ids], 0)
    return work * (more / np.maximum(totals, 1))[rank_steps.ids]
