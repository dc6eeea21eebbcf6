"""The step loses time for which no cause has evidence."""

import numpy as np

from moescope.analysis.costs.devices import CPU_TIMES
from moescope.analysis.costs.model import CostModel
from moescope.analysis.costs.pricing import ORDINARY_PCT, Cost, Removal
from moescope.analysis.diagnosis.cause import Case, Cause
from moescope.analysis.diagnosis.evidence import in_stages, priced, rank_words
from moescope.analysis.diagnosis.finding import Finding, ms
from moescope.analysis.step.launches import STALL_NS
from moescope.analysis.step.pieces import Role
from moescope.analysis.step.replay import Share


def removes(case: Case, model: CostModel) -> Removal | None:
    """Untraced gaps, waits for nobody, and a rank's longer times where its device need not be why."""
    step, pieces, (gap, work) = model.step, model.graph.pieces, model.left
    lost_work = work * (pieces.role == Role.WAIT)
    if not (model.sizes and len(model.sizes.excess.pieces)) and not model.weights:
        lost_work[model.devices.doubtful.pieces] = model.devices.doubtful.work
    # Each kernel takes some microseconds to start, and the work of an earlier step may hold up a step's first pieces.
    is_gap = (gap > (STALL_NS / 20 if step.record == "capture" else 0)) & (pieces.role != Role.LAUNCH)
    is_gap &= pieces.start > model.graph.begin[pieces.rank_step]
    rows = np.flatnonzero(is_gap | (lost_work > 0))
    # Python runs between any two stages, and on a CPU nothing hides it.
    least_pct = ORDINARY_PCT * (CPU_TIMES if step.on_cpu else 1)
    return Removal(Share(rows, lost_work[rows], (gap * is_gap)[rows]), least_pct, outside_ms=max(step.outside_ms, 0))


def describe(case: Case, cost: Cost) -> list[Finding]:
    step, share, devices = cost.step, cost.share, cost.model.devices
    gap_ms, work_ms = (
        step.per_step_ms(ns.sum()) / len(step.graph.ranks) for ns in (share.total - share.work, share.work)
    )
    is_outside = step.outside_ms > max(gap_ms + work_ms, cost.cost_ms / 2)
    rank = None if is_outside and len(step.graph.ranks) > 1 else cost.main("rank")
    stage = cost.largest("stage")
    if work_ms > gap_ms and not is_outside and devices.doubt:
        ask = in_stages(step, rank, kind="compute")
        evidence, action = f"{rank_words(rank).capitalize()} computes for {ms(ask.value)} {step.period}.", devices.doubt
    elif work_ms > gap_ms and not is_outside:
        ask = in_stages(step, rank, stage=stage)
        evidence = f"{rank_words(rank).capitalize()} waits {ms(ask.value)} {step.period} in {stage}, for no other rank."
        action = f"If {stage} loads the batch, name it `data`. If it is a collective, record every rank."
    else:
        ask = in_stages(step, rank, kind="untimed")
        place = "before the step's first piece or after its last" if is_outside else f"before {stage or 'kernels'}"
        evidence = f"Nothing is recorded on {rank_words(rank)} for {ms(ask.value)} {step.period}, above all {place}."
        action = "Put a stage around what the loop does there, such as loading or logging, or profile it with py-spy."
        if step.record == "capture":
            action = "Capture again with the host's CUDA calls and the waits between streams (docs/captures.md)."
    return [priced(cost, evidence, action, ask, rank=rank, layer=None)]


CAUSE = Cause(name="unexplained", meaning=__doc__, needs="stage times or kernels", removes=removes, describe=describe)
