"""One pipeline stage has more work than the others, which wait for it."""

import numpy as np

from moescope.analysis.costs.devices import CPU_TIMES, SLOWER
from moescope.analysis.costs.model import CostModel
from moescope.analysis.costs.pricing import NOTABLE_PCT, Cost, Removal
from moescope.analysis.diagnosis.cause import Case, Cause
from moescope.analysis.diagnosis.evidence import in_stages, priced
from moescope.analysis.diagnosis.finding import Finding, halve_and_double, ms, valid_changes
from moescope.analysis.report import counted
from moescope.analysis.selection import ranks_text


def removes(case: Case, model: CostModel) -> Removal | None:
    # On a CPU, each stage also runs on a core with a pace of its own.
    least_pct = NOTABLE_PCT * (CPU_TIMES if model.step.on_cpu else 1)
    return Removal(model.weights.excess, least_pct) if model.weights else None


def describe(case: Case, cost: Cost) -> list[Finding]:
    step, config, weights = cost.step, case.source.config, cost.model.weights
    assert weights
    pp_stage, stage_ms = step.graph.layout.pp_stage, weights.stage_ms
    heaviest, slow = int(stage_ms.argmax()), cost.model.devices.slow_ranks
    ranks = np.flatnonzero(pp_stage == heaviest).tolist()
    rank = next((rank for rank in ranks if rank not in slow), ranks[0])
    ask = in_stages(step, rank, kind="compute")
    times = stage_ms[heaviest] / stage_ms[stage_ms > 0].mean()
    evidence = (
        f"Pipeline stage {heaviest} of {len(stage_ms)} ({ranks_text(ranks)}) has {times:.2f}× the mean stage's work. "
        f"Rank {rank} computes for {ms(ask.value)} {step.period}."
    )
    layer_stage, layer_ms = _layers(cost)
    changes = valid_changes(config, halve_and_double(config, "pp", "dp"))
    action = _suspect_devices(layer_stage, layer_ms, heaviest) + _layers_to_move(stage_ms, layer_stage, layer_ms)
    return [priced(cost, evidence, action, ask, rank=rank, layer=None, changes=changes)]


def _layers(cost: Cost) -> tuple[np.ndarray, np.ndarray]:
    """Each layer's stage, and its milliseconds per step on a rank."""
    graph = cost.step.graph
    share = cost.share.only(graph.pieces[cost.share.pieces].in_layer)
    work = graph.pieces[share.pieces]
    layers = work.group_by("pp_stage", "layer")
    stage, total_ns = work.pp_stage[layers.first], layers.sum(cost.model.left.work[share.pieces] + share.work)
    return stage, cost.step.per_step_ms(total_ns / graph.stage_ranks[stage])


def _suspect_devices(layer_stage: np.ndarray, layer_ms: np.ndarray, heaviest: int) -> str:
    """A stage whose devices are all slow, as when it lies on one node, has no sound peer to be held against."""
    own, others = layer_ms[layer_stage == heaviest], layer_ms[layer_stage != heaviest]
    if len(own) < 2 or not len(others):
        return "The record cannot tell more layers from slower devices. If the stage has no more, check its devices. "
    if (times := own.min() / np.median(others)) < 1 + 3 * SLOWER:
        return ""
    return (
        f"Even the quickest layer of stage {heaviest} takes {times:.2f}× as long as those of the other stages. If the "
        "layers are built alike, its devices are slow: check them before you move any layer. "
    )


def _layers_to_move(stage_ms: np.ndarray, layer_stage: np.ndarray, layer_ms: np.ndarray) -> str:
    held, work_ms = np.bincount(layer_stage, minlength=len(stage_ms)), np.where(stage_ms > 0, stage_ms, np.nan)
    if held.max() <= 1:  # The record does not show single layers.
        return (
            f"Otherwise move layers worth {1 - np.nanmean(work_ms) / stage_ms.max():.0%} of its time to the other "
            f"stages, first to stage {np.nanargmin(work_ms)}. The last also has the output layer and the loss, so it "
            "needs fewer."
        )
    layers, one_ms = held.copy(), float(np.median(layer_ms))
    while True:
        giver, taker = np.nanargmax(work_ms), np.nanargmin(work_ms)
        if not layers[giver] or work_ms[taker] + (1 + 2 * SLOWER) * one_ms >= work_ms[giver]:
            break
        layers[[giver, taker]] += -1, 1
        work_ms[[giver, taker]] += -one_ms, one_ms
    if (layers == held).all():
        return (
            f"Moving a whole layer ({ms(one_ms)}) would only make another stage the heaviest. Use a number of stages "
            "that divides the layers, or split the stages finer with virtual stages."
        )
    before, after = (", ".join(map(str, counts)) for counts in (held, layers))
    return (
        f"Move {counted(np.maximum(held - layers, 0).sum(), 'layer')}: give the stages {after} layers instead of "
        f"{before}. The heaviest then computes for about {ms(float(np.nanmax(work_ms)))}."
    )


CAUSE = Cause(name="uneven_stages", meaning=__doc__, needs="a pipeline's times", removes=removes, describe=describe)
