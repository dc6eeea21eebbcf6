"""The step loses time for which no cause has evidence."""

from dataclasses import replace

import numpy as np

from moescope.analysis.costs.devices import CPU_TIMES
from moescope.analysis.costs.lateness import unequal_work
from moescope.analysis.costs.model import CostModel
from moescope.analysis.costs.pricing import ORDINARY_PCT, Cost, Removal, durations_without
from moescope.analysis.diagnosis.cause import Case, Cause
from moescope.analysis.diagnosis.evidence import in_stages, priced, rank_words
from moescope.analysis.diagnosis.finding import Finding, ms
from moescope.analysis.step.launches import STALL_NS
from moescope.analysis.step.pieces import Role
from moescope.analysis.step.replay import Durations, Share

_UNEQUAL_WORK = (
    "No slow device explains it. The batches may differ in length, or a rank may run code that the others do not. "
    "Compare `kernels` for a late rank and step with those of a quick one, and pack the batches to equal work."
)


def removes(case: Case, model: CostModel) -> Removal | None:
    """Untraced gaps, waits for nobody, and a rank's longer work where no factor of the model need be why."""
    step, pieces, (gap, work) = model.step, model.graph.pieces, model.left
    lost_work = work * (pieces.role == Role.WAIT)
    # Python runs between any two stages, and on a CPU nothing hides it.
    least_pct = ORDINARY_PCT * (CPU_TIMES if step.on_cpu else 1)
    batches_are_alike = not (model.sizes and len(model.sizes.excess.pieces))
    if batches_are_alike:
        if not model.weights:
            lost_work[model.devices.doubtful.pieces] = model.devices.doubtful.work
        lost_work += unequal_work(step, Durations(gap, work - lost_work), least_pct)
    # Each kernel takes some microseconds to start, and the work of an earlier step may hold up a step's first pieces.
    is_gap = (gap > (STALL_NS / 20 if step.record == "capture" else 0)) & (pieces.role != Role.LAUNCH)
    is_gap &= pieces.start > model.graph.begin[pieces.rank_step]
    rows = np.flatnonzero(is_gap | (lost_work != 0))
    return Removal(Share(rows, lost_work[rows], (gap * is_gap)[rows]), least_pct, outside_ms=max(step.outside_ms, 0))


def describe(case: Case, cost: Cost) -> list[Finding]:
    step, graph, stage = cost.step, cost.step.graph, cost.largest("stage")
    chain, _ = graph.longest_chain(durations_without(step, cost.after))
    critical = cost.share.only(np.isin(cost.share.pieces, chain))
    computes = graph.pieces.computes[critical.pieces]
    parts_ms = {
        "gaps": step.per_step_ms((critical.total - critical.work).sum()),
        "work": step.per_step_ms(critical.work[computes].sum()),
        "waits": step.per_step_ms(critical.work[~computes].sum()),
        "outside": step.outside_ms,
    }
    part = max(parts_ms, key=parts_ms.__getitem__)
    is_outside = part == "outside"
    rank = None if is_outside and len(graph.ranks) > 1 else cost.main("rank")
    if part == "work":
        rank = replace(cost, share=critical.only(computes & (critical.work > 0))).main("rank")
        ask = in_stages(step, rank, kind="compute")
        evidence = f"{rank_words(rank).capitalize()} computes for {ms(ask.value)} {step.period}."
        evidence += " Some ranks take longer than their peers, and the others wait for them."
        action = cost.model.devices.doubt or _UNEQUAL_WORK
    elif part == "waits":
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
