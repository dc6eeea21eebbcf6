"""What another placement of the experts, or spare copies of them, would do to the recorded durations."""

import numpy as np

from moescope.analysis.costs.experts import ExpertFit, served_by
from moescope.analysis.prediction import loads
from moescope.analysis.prediction.nominal import Machine, machine
from moescope.analysis.step.graph import StepGraph
from moescope.analysis.step.pieces import Role
from moescope.analysis.step.replay import Share
from moescope.analysis.step.step import Step
from moescope.planning.config import Config
from moescope.planning.copies import copy_bytes
from moescope.planning.placement import Placement

SPLIT_LAUNCHES = 4


def rerouted(step: Step, fit: ExpertFit, placement: Placement | None, spares: int | None) -> list[Share]:
    """The time that is saved. Tokens choose the experts that they did, and a rank's time follows its load."""
    source, graph, counted = step.source, step.graph, np.unique(fit.step).tolist()
    entries = {"step": fit.step, "microbatch": fit.microbatch, "layer": fit.layer, "rank": fit.rank}
    served = served_by(entries, *loads.served(source, counted, placement, spares), graph.layout.tp)
    shares = [fit.time_of(fit.assignments - served["assignments"].to_numpy())]
    if len(counted) < len(step.steps):
        shares = [_in_every_step(graph, shares[0], counted[-1])]
    if (config := source.config) is None or spares is None:
        return shares
    on, pieces = machine(source.device, config, {}), graph.pieces
    before, after = (_copy_costs_ms(on, config, count) for count in (config.parallel.spare_experts, spares))
    for stage in before.keys() & graph.stages:
        chosen = (pieces.stage == graph.stages.index(stage)) & np.isin(pieces.layer, config.model.moe_layers)
        rows = np.flatnonzero(chosen & ~pieces.is_backward)
        shares.append(Share(rows, np.full(len(rows), 1e6 * (before[stage] - after[stage]))))
    return shares


def _copy_costs_ms(on: Machine, config: Config, spares: int) -> dict[str, float]:
    """What copies add to each run of these stages in an MoE layer."""
    if not spares:
        return dict.fromkeys(("gather_params", "dispatch", "reduce_grads"), 0.0)
    ep = config.mesh.ep
    weights, gradient = copy_bytes(config.model, config.train.precision)
    homes = config.model.num_experts // ep
    return {
        # The rank's own experts are read and written, to lie in one tensor with the copies that it receives.
        "gather_params": on.send_ms(spares * weights, ep) + on.work_ms(1, size=2 * homes * weights),
        # The ranks gather each other's counts, and split their assignments.
        "dispatch": on.send_ms(0, ep) + on.work_ms(SPLIT_LAUNCHES),
        # A home reads a copy's gradient and its own, and writes the sum.
        "reduce_grads": on.send_ms(spares * gradient, ep) + on.work_ms(1, size=3 * spares * gradient),
    }


def _in_every_step(graph: StepGraph, saved: Share, last_step: int) -> Share:
    """In steps whose tokens were not read, each rank's experts in a layer save what they do on average in the last."""
    pieces = graph.pieces
    experts = pieces[np.union1d(np.flatnonzero(pieces.role == Role.EXPERTS), saved.pieces)]
    counted, work = np.searchsorted(experts.rows, saved.pieces), np.zeros(len(experts))
    work[counted] = saved.work
    on_average = experts.group_by("rank", "layer", "phase").mean_over(work, only=experts.step == last_step)
    on_average[counted] = saved.work
    return Share(experts.rows, on_average)
