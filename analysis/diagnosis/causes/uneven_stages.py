"""Evidence and advice for when one stage of a pipeline has more work than the others, which wait for it."""

import numpy as np

from moescope.analysis.diagnosis.finding import Ask, Finding, halve_and_double, ms, valid_changes
from moescope.analysis.diagnosis.pricing import Cost
from moescope.analysis.prediction.uneven import UnevenStages
from moescope.analysis.selection import spans_text
from moescope.analysis.step.graph import StepGraph
from moescope.planning.config import Config

# Whole layers never share out exactly. On a CPU, each stage also runs on a core with a pace of its own.
GPU_SHARE_PCT, CPU_SHARE_PCT = 5, 10
SLOW_LAYERS = 1.15  # Beyond what sound devices differ by.


def least_pct(graph: StepGraph) -> float:
    return CPU_SHARE_PCT if graph.on_cpu else GPU_SHARE_PCT


def describe(cost: Cost, config: Config | None) -> Finding:
    stages, graph = cost.fixes.stages, cost.graph
    assert stages
    heaviest, mean_ms = int(stages.work_ms.argmax()), stages.work_ms[stages.work_ms > 0].mean()
    ranks = np.flatnonzero(graph.layout.pp_stage == heaviest).tolist()
    slow = {slow.rank for slow in cost.fixes.slow_ranks}
    return Finding(
        cause="uneven_stages",
        cost_ms=cost.cost_ms,
        share_pct=cost.share_pct,
        rank=next((rank for rank in ranks if rank not in slow), ranks[0]),
        evidence=f"Pipeline stage {heaviest} of {len(stages.work_ms)} (rank(s) {spans_text(ranks, most=4)}) "
        f"computes for {ms(stages.work_ms[heaviest])} {graph.period}, where the mean stage takes {ms(mean_ms)}.",
        action=_suspect_devices(stages, heaviest) + _layers_to_move(stages, heaviest, mean_ms),
        ask=Ask("stages", cost.where, {"by": "rank"}),
        changes=valid_changes(config, halve_and_double(config, "pp", "dp")) if config else (),
    )


def _suspect_devices(stages: UnevenStages, heaviest: int) -> str:
    """A stage whose devices are all slow, as when it lies on one node, has no sound peer to be held against."""
    others = np.delete(stages.quickest_layer_ms, heaviest)
    if stages.layers[heaviest] < 2 or not others.any():
        return ""
    times = stages.quickest_layer_ms[heaviest] / np.median(others[others > 0])
    if times < SLOW_LAYERS:
        return ""
    return (
        f"Even the quickest layer of stage {heaviest} takes {times:.2f}× as long as those of the other stages. If the "
        "layers are built alike, its devices are slow: check them before you move any layer. "
    )


def _layers_to_move(stages: UnevenStages, heaviest: int, mean_ms: float) -> str:
    if stages.layers.max(initial=0) <= 1:  # The record does not show single layers.
        lightest = int(np.where(stages.work_ms > 0, stages.work_ms, np.inf).argmin())
        return (
            f"Move layers worth {1 - mean_ms / stages.work_ms[heaviest]:.0%} of stage {heaviest}'s time to the other "
            f"stages, first to stage {lightest}. The last stage also has the output layer and the loss, so it needs "
            "fewer."
        )
    layers, work_ms = stages.layers.copy(), np.where(stages.work_ms > 0, stages.work_ms, np.nan)
    while True:
        giver, taker = np.nanargmax(work_ms), np.nanargmin(work_ms)
        if not layers[giver] or work_ms[taker] + 1.1 * stages.layer_ms >= work_ms[giver]:
            break
        layers[[giver, taker]] += -1, 1
        work_ms[[giver, taker]] += -stages.layer_ms, stages.layer_ms
    if np.nanmax(work_ms) > 0.99 * stages.work_ms[heaviest]:
        return (
            f"Moving a whole layer ({ms(stages.layer_ms)}) would only make another stage the heaviest. Use a "
            "number of stages that divides the layers, or split the stages finer with virtual stages."
        )
    before, after = (", ".join(map(str, counts)) for counts in (stages.layers, layers))
    return (
        f"Move {np.maximum(stages.layers - layers, 0).sum()} layer(s): give the stages {after} layers instead of "
        f"{before}. The heaviest then computes for about {ms(float(np.nanmax(work_ms)))}."
    )
