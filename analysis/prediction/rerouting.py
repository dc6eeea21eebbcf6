"""What another placement of the experts, or spare copies of them, would do to the recorded durations."""

import numpy as np

from moescope.analysis.prediction import loads
from moescope.analysis.prediction.expert_fit import ExpertFit, served_by
from moescope.analysis.prediction.nominal import machine
from moescope.analysis.sources.source import Source
from moescope.analysis.step.arrays import group_ids, group_mean
from moescope.analysis.step.graph import Share, StepGraph
from moescope.analysis.step.pieces import Role
from moescope.planning.config import override
from moescope.planning.placement import Placement


def rerouted(
    source: Source, graph: StepGraph, fit: ExpertFit, placement: Placement | None, spares: int | None
) -> list[Share]:
    """The time that is saved. Tokens choose the experts that they did, and a rank's time follows its load."""
    counted = np.unique(fit.step).tolist()
    served = loads.served(source, counted, placement, spares)
    assignments = served_by(graph, served, fit.step, fit.microbatch, fit.layer, fit.rank)[0]
    shares = [fit.spread(np.nan_to_num(fit.slope_ms) * (fit.assignments - assignments))]
    if len(counted) < len(graph.steps):
        shares = [_in_every_step(graph, shares[0], counted[-1])]
    if (config := source.config) is None or spares is None:
        return shares
    # The copies' weights travel when a layer's parameters are gathered, and their gradients when those are reduced.
    on, pieces = machine(source.device, config, {}), graph.pieces
    traffic = [
        loads.copy_traffic(changed) for changed in (config, override(config, [f"parallel.spare_experts={spares}"]))
    ]
    for stage, before, after in zip(("gather_params", "reduce_grads"), *traffic, strict=True):
        if stage in graph.stages:
            rows = np.flatnonzero(pieces.stage == graph.stages.index(stage))
            rows = rows[np.isin(pieces.layer[rows], config.model.moe_layers)]
            before_ms, after_ms = (on.send_ms(size, config.mesh.ep) if size else 0 for size in (before, after))
            shares.append(Share(rows, np.full(len(rows), 1e6 * (before_ms - after_ms))))
    return shares


def _in_every_step(graph: StepGraph, saved: Share, last_step: int) -> Share:
    """In steps whose tokens were not read, each rank's experts in a layer save what they do on average in the last."""
    pieces = graph.pieces
    rows = np.flatnonzero(pieces.role == Role.EXPERTS)
    kind, at = group_ids(pieces.rank[rows], pieces.layer[rows], pieces.phase[rows]), np.searchsorted(rows, saved.pieces)
    in_last = pieces.step[saved.pieces] == last_step
    work = group_mean(kind[at[in_last]], saved.work[in_last], len(rows))[kind]
    work[at] = saved.work
    return Share(rows, work)
