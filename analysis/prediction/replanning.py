"""Predict another mesh, schedule, batch or recompute: deal the recorded durations out to a planned graph."""

from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import numpy as np

from moescope.analysis.costs.model import CostModel
from moescope.analysis.costs.pricing import ORDINARY_PCT
from moescope.analysis.prediction import loads
from moescope.analysis.prediction.changes import Changes
from moescope.analysis.prediction.measured import measure
from moescope.analysis.prediction.nominal import machine
from moescope.analysis.prediction.task_durations import TaskDurations
from moescope.analysis.report import counted
from moescope.analysis.sources.grouping import GroupBy
from moescope.analysis.step.planned import PlannedGraph, PlannedStep
from moescope.analysis.step.replay import Durations
from moescope.analysis.step.step import MOST_ROWS, Step
from moescope.planning.config import Config
from moescope.planning.devices import find_device
from moescope.planning.errors import CannotAnswer, InputError
from moescope.planning.placement import Placement
from moescope.planning.tasks import step_layout

MAX_LAYER_PASSES = 100_000  # Microbatches × layers. The largest published jobs have a tenth of it.
TRANSFERS = {"dispatch", "combine", "pipeline", "gather_params", "reduce_grads"}


def replan(
    step: Step, durations: Durations, config: Config, changes: Changes, placement: Placement
) -> tuple[dict[str, Any], list[str]]:
    """Columns of `whatif`'s row, and notes. `durations` have any fixes and faster kernels in them already."""
    source, graph, before = step.source, step.graph, step.source.config
    assert before and source.run
    passes = [(job.microbatches * job.model.num_layers, job.mesh.stage_size) for job in (before, config)]
    if any(count > MAX_LAYER_PASSES or count * ranks > 6 * MOST_ROWS for count, ranks in passes):
        raise InputError(
            f"a step of {config.microbatches:,} microbatches on each of {config.mesh.size:,} ranks is too large to "
            "replay. Lower train.global_batch: past the pipeline's depth, the step grows in proportion."
        )
    cells = max(count * ranks for count, ranks in passes) * max(config.model.num_experts, 32)
    most_steps = min(max(10 * MOST_ROWS // cells, 1), 32)  # As many as memory and a few seconds allow.
    old_graph, new_graph = _planned_graph(before), _planned_graph(config)
    as_run = measure(step, graph.durations, old_graph.tasks, most_steps)
    measured = as_run if durations is graph.durations else measure(step, durations, old_graph.tasks, most_steps)

    surpluses = None
    if max(before.mesh.ep, config.mesh.ep) > 1 and "expert_imbalance" not in changes.fixes:
        counts = loads.read_counts(source, before, measured.steps)
        after = np.zeros_like(counts) if changes.perfect_balance else counts
        surpluses = (
            cache(partial(loads.surplus, counts, before, before, source.run.placements[-1][2])),
            cache(partial(loads.surplus, after, before, config, placement)),
        )
    costs = TaskDurations(
        measured,
        config,
        new_graph.tasks,
        machine(source.device, before, changes.assumed),
        changes,
        surpluses,
        _by_tokens(step),
    )
    unchanged = _replay(old_graph, [as_run.times[task.kind][task.microbatch] for task in old_graph.tasks])
    changed = _replay(new_graph, [costs.time(task) for task in new_graph.tasks])

    outside_ms = step.outside_ms
    ends = GroupBy(graph.window).max(graph.recorded_ends)
    planned_pct = 100 * unchanged.step_ms / (ends[-len(as_run.steps) :].mean() / 1e6)
    if abs(planned_pct - 100) > ORDINARY_PCT:
        raise CannotAnswer(
            f"{source.path}: a plan of the run's own config takes {planned_pct:.0f}% of its measured step, so a plan "
            "of another would mean nothing. Only fix=CAUSE, faster.* and another placement can be predicted."
        )
    # The little that the plan leaves out, and any step that was not held, is taken to scale with the rest.
    scale = (step.measured_ms - outside_ms) / unchanged.step_ms
    row = {
        "predicted_ms": changed.step_ms * scale + outside_ms,
        "bubble_ms": changed.bubble_ms * scale,
        "exposed_comm_ms": changed.exposed_comm_ms * scale,
        "extrapolated": config.mesh.size > before.mesh.size or bool(costs.unmeasured),
    }
    microbatches = counted(config.microbatches, "microbatch", "microbatches")
    notes = [f"It is replayed through the {config.schedule} schedule with {microbatches}."]
    return row, [*notes, *_assumptions(costs, source.device)]


def _by_tokens(step: Step) -> dict[int, float]:
    model = step.derived(CostModel)
    if (fit := model.experts) is None or model.imbalance is None:
        return {}
    layers = GroupBy(fit.layer)
    shares = layers.sum(fit.slope_ms * fit.assignments) / layers.sum(fit.time_ms)
    return {layer: share for layer, share in zip(fit.layer[layers.first].tolist(), shares, strict=True) if share >= 0}


def _planned_graph(config: Config) -> PlannedGraph:
    """Of a very wide job, fewer expert groups stand for all of a pipeline stage."""
    mesh = config.mesh
    groups = max(MOST_ROWS // (8 * config.microbatches * config.model.num_layers * mesh.ep), 1)
    return PlannedGraph(step_layout(config), min(mesh.stage_size, groups * mesh.ep), mesh.ep)


def _replay(graph: PlannedGraph, times: list[np.ndarray]) -> PlannedStep:
    """The mean over steps. Each task's times are [steps, ranks of its stage]."""
    by_step = np.stack([task_ms[:, : graph.stage_size] for task_ms in times], axis=2)
    return PlannedStep(*np.mean([graph.replay(step_ms) for step_ms in by_step], axis=0).tolist())


def _assumptions(costs: TaskDurations, device: str) -> Iterator[str]:
    before, config, on = costs.measured.config, costs.config, costs.machine
    if config.mesh.size > before.mesh.size:
        yield (
            f"Extrapolation from {counted(before.mesh.size, 'rank')} to {config.mesh.size:,}: each new rank is taken "
            "to have a device of its own, as fast and as uneven as the measured ones, and the network to have no "
            "congestion."
        )
    if config.mesh != before.mesh:
        links = f"{on.link_gb_s:g} GB/s"
        if config.mesh.size > on.node_gpus:
            links += f" within {on.node_gpus:g} ranks (assume.node_gpus) and {on.network_gb_s:g} GB/s beyond "
            links += "(assume.network_gb_s)"
        yield f"Communication is scaled by its bytes, as on {on.name}: {on.latency_us:g} µs per message, {links}."
    if device != "CPU" and find_device(device) is None:
        yield f"No data sheet is known for {device}, so sizes are scaled as on {on.name}."
    if nominal := sorted(costs.unmeasured & TRANSFERS):
        yield f"Extrapolation: the run had no {', '.join(nominal)}, so those are nominal."
    if len({(job.train.micro_batch, job.train.seq_len, job.mesh.cp) for job in (before, config)}) > 1:
        yield "A stage's time is scaled by its FLOPs and bytes, above a fixed cost that is typical and not measured."
    if config.mesh.cp != before.mesh.cp:
        yield "The ring's transfers are taken to hide under attention."
    if costs.surpluses:
        yield "Tokens choose the experts that they did. A rank's time follows its load; the all-to-all's does not."
    if config.schedule != before.schedule and config.mesh.ep > 1:
        yield "Communication and compute are taken not to slow each other more or less than they did."
    tokens = [job.train.global_batch * job.train.seq_len for job in (before, config)]
    if tokens[0] != tokens[1]:
        yield f"The predicted step trains on {tokens[1] / tokens[0]:g} times the tokens."
