"""What routing costs: expert time fitted against assignments, and what the replayed step gains with even routing."""

from typing import Any, Literal

import numpy as np
import pyarrow as pa

from moescope.analysis.prediction import loads
from moescope.analysis.prediction.expert_fit import ExpertFit, counted_steps, fit_experts
from moescope.analysis.prediction.fixes import Fixes, shared_fixes
from moescope.analysis.report import Report
from moescope.analysis.selection import ALL, Selection
from moescope.analysis.sources import layout
from moescope.analysis.sources.source import Source
from moescope.analysis.step.arrays import group_ids, group_max
from moescope.analysis.step.build import require_selected, step_graph
from moescope.analysis.step.graph import StepGraph
from moescope.analysis.step.pieces import Role
from moescope.analysis.step.sample import step_condition, times_stages
from moescope.planning.errors import CannotAnswer

HINT = "wrap each layer's stages in `Recorder.stage`, as moescope's trainer does (docs/recording.md)"
REPLAYED_PIECES = 20_000_000  # For pricing layer after layer. Past it, layers share the total by their waiting.

_COLUMNS = pa.schema(
    {
        "layer": pa.int64(), "cost_ms": pa.float64(), "wait_ms": pa.float64(), "rank": pa.int64(),
        "rank_imbalance": pa.float64(), "experts": pa.string(), "us_per_assignment": pa.float64(),
        "fixed_ms": pa.float64(), "r2": pa.float64(), "batches": pa.int64(), "slowest_rank": pa.int64(),
        "slowest_extra_ms": pa.float64(),
    }
)  # fmt: skip
_LOADS = """
    SELECT layer, expert, sum(assignments)::DOUBLE AS assignments FROM {table} WHERE {steps} AND layer IN {layers}
    GROUP BY ALL"""


def routing_cost(
    source: Source, where: Selection = ALL, by: Literal["layer", "batch"] = "layer", ep: int | None = None
) -> Report:
    """A row for each layer: the milliseconds per step that even routing would save, who causes them, and the fit.

    With `ep`, for a run in which each rank holds all experts: what it would cost if so many ranks shared them.
    """
    layout.sizes(source)
    if not source.run:
        raise source.lacks("times", f"train with moescope, or {HINT}. `batches --ep N` shows imbalance without them")
    source.require("dispatch", "set record.timing_every above 0")
    graph = _graph(source, where)
    require_selected(source, where, graph)
    fixes = shared_fixes(source, graph)
    work = graph.durations.without(*graph.stalls.values()).work
    fit = fixes.fit or fit_experts(graph, work, loads.served(source, counted_steps(source, graph)))
    if fit is None:
        raise source.lacks("stages named mlp with the layers that were routed", HINT)

    notes, run_ep = (
        [" ".join(graph.notes), graph.fidelity.note()],
        source.run.segment_at(graph.steps[-1]).mesh.get("ep", 1),
    )
    if by == "batch":
        table = _points(fit)
    elif ep not in (None, run_ep):
        rows, total = _predicted(source, graph, fit, ep, run_ep)
        table, notes = pa.Table.from_pylist(rows, _COLUMNS), [total, *notes]
    else:
        rows, total = _measured(source, fixes, fit, run_ep)
        table, notes = pa.Table.from_pylist(rows, _COLUMNS), [total, *notes]
    with source.open([]) as db:
        db.register("answer", table)
        order = "layer" if by == "layer" else "step, microbatch, layer, rank"
        table = db.sql(f"FROM answer WHERE {where.condition(['rank', 'layer'])} ORDER BY {order}").to_arrow_table()
    if not table.num_rows:
        raise CannotAnswer(f"{source.path}: {where} selects none of its MoE layers. Leave out --layer and --rank.")
    return source.answer(table, notes)


def layer_row(source: Source, graph: StepGraph, fit: ExpertFit, layer: int) -> dict[str, Any]:
    """One layer's row, without its cost."""
    (row,) = _fitted_rows(graph, fit, [layer])
    _name_experts(source, graph, [row], None)
    return row


def _graph(source: Source, where: Selection) -> StepGraph:
    graph = step_graph(source, where, "timing") if times_stages(source) else None
    if (graph is None or not (graph.pieces.role == Role.EXPERTS).any()) and source.on_gpu:
        graph = step_graph(source, where, "capture")
    if graph is None or not graph.steps or not (graph.pieces.role == Role.EXPERTS).any():
        raise source.lacks("times of the experts", HINT)
    return graph


def _measured(source: Source, fixes: Fixes, fit: ExpertFit, ep: int) -> tuple[list[dict[str, Any]], str]:
    graph = fixes.graph
    rows = _fitted_rows(graph, fit, np.unique(fit.layer).tolist())
    if ep == 1:
        rows = [row | {"cost_ms": 0.0, "rank": None} for row in rows]
        return rows, "Each rank holds all experts (ep = 1), so none waits for another's. --ep N predicts a larger ep."
    _name_experts(source, graph, rows, None)
    if "expert_imbalance" not in fixes.shares:
        raise source.lacks("all-to-all that two of its ranks are seen to share", "record or capture every rank")
    surplus, waits = fixes.shares["expert_imbalance"], np.array([row["wait_ms"] for row in rows])
    total = max(graph.replayed_ms - graph.step_ms(graph.durations.without(surplus)), 0)
    note = f"Even routing would save {total:,.3f} ms per step."
    if len(rows) * len(graph.pieces) > REPLAYED_PIECES:
        costs, note = waits, f"{note} The layers share that in proportion to wait_ms."
    else:
        # The layer with the most waiting is evened first, and each later one is priced without those before it.
        costs, durations, step_ms = np.zeros(len(rows)), graph.durations, graph.replayed_ms
        for index in np.argsort(-waits, kind="stable")[: (waits > 0).sum()]:
            durations = durations.without(surplus.only(graph.pieces.layer[surplus.pieces] == rows[index]["layer"]))
            shorter = graph.step_ms(durations)
            costs[index], step_ms = max(step_ms - shorter, 0), shorter
        note += " cost_ms is each layer's part of that, and wait_ms the waiting before overlap hides any."
    shares = costs / costs.sum() if costs.sum() else costs
    return [row | {"cost_ms": total * share} for row, share in zip(rows, shares, strict=True)], note


def _predicted(
    source: Source, graph: StepGraph, fit: ExpertFit, ep: int, run_ep: int
) -> tuple[list[dict[str, Any]], str]:
    """Each of the `ep` ranks routes a batch like a recorded one, so the mean rank serves what one recorded rank did."""
    placement = layout.placements(source, ep)[-1][2]
    served = loads.served(source, counted_steps(source, graph), placement)
    counts, rows = served.assignments.astype(float), _fitted_rows(graph, fit, np.unique(fit.layer).tolist())
    for row in rows:
        here, batches = fit.layer == row["layer"], counts[served.keys["layer"] == row["layer"]]
        above = batches.max(axis=1) / np.maximum(batches.mean(axis=1), 1e-9)
        # With all experts on a rank its load never varies, so the fixed part of its time cannot be told apart.
        slope_us = row["us_per_assignment"] if run_ep > 1 else None
        slope_us = slope_us or 1e3 * fit.time_ms[here].sum() / fit.assignments[here].sum()
        per_step = fit.assignments[here].sum() / len(np.unique(fit.rank[here])) / len(np.unique(fit.step))
        imbalance = float(np.average(above, weights=batches.sum(axis=1) + 1e-9))
        wait_ms = (imbalance - 1) * per_step * slope_us / 1e3
        busiest = int(np.bincount(batches.argmax(axis=1)).argmax())
        row |= {"cost_ms": wait_ms, "wait_ms": wait_ms, "rank": busiest, "rank_imbalance": imbalance}
        row |= {"us_per_assignment": slope_us, "slowest_rank": None, "slowest_extra_ms": None}
    _name_experts(source, graph, rows, ep)
    stage = graph.layout.pp_stage[group_max(group_ids(fit.layer), fit.rank)]
    total = np.bincount(stage, [row["cost_ms"] for row in rows]).max()
    return rows, (
        f"A prediction: with the experts on {ep} ranks, uneven routing would cost {total:,.3f} ms per step. Each rank "
        "is taken to route batches like the recorded ones, at the measured time per assignment, with no overlap."
    )


def _fitted_rows(graph: StepGraph, fit: ExpertFit, layers: list[int]) -> list[dict[str, Any]]:
    slope, steps, rows = np.nan_to_num(fit.slope_ms), len(np.unique(fit.step)), []
    fixed = fit.fixed_ms
    for layer in layers:
        here = np.flatnonzero(fit.layer == layer)
        count, most, time = fit.assignments[here], fit.most_assignments[here], fit.time_ms[here]
        ranks, of_rank = np.unique(fit.rank[here], return_inverse=True)
        residual = time - fixed[here] - slope[here] * count
        above = (count - fit.mean_assignments[here]) * (count == most)
        unexplained = np.bincount(of_rank, residual) / steps
        known, variance = not np.isnan(fit.slope_ms[here[0]]), np.var(time)
        rows.append(
            {
                "layer": layer,
                "wait_ms": (slope[here] * (most - fit.mean_assignments[here])).sum() / len(ranks) / steps,
                "rank": int(ranks[np.bincount(of_rank, above).argmax()]),
                "rank_imbalance": most.sum() / max(fit.mean_assignments[here].sum(), 1),
                "experts": None,
                "us_per_assignment": 1e3 * slope[here[0]] if known else None,
                "fixed_ms": fixed[here[0]] if known else None,
                "r2": max(1 - np.var(residual) / variance, 0.0) if known and variance else None,
                "batches": len(np.unique(fit.batch[here])),
                "slowest_rank": int(ranks[unexplained.argmax()]) if len(ranks) > 1 else None,
                "slowest_extra_ms": unexplained.max() * len(ranks) / (len(ranks) - 1) if len(ranks) > 1 else None,
            }
        )
    return rows


def _name_experts(source: Source, graph: StepGraph, rows: list[dict[str, Any]], ep: int | None) -> None:
    """Fill in the busiest experts of each row's rank, with their loads against the mean."""
    experts, layers = layout.sizes(source).experts, (*(row["layer"] for row in rows), -1)
    table = "load" if source.has("load") else "dispatch"
    found = source.query(table, _LOADS.format(table=table, steps=step_condition(graph.steps), layers=layers))
    layer, expert, assignments = (column.to_numpy() for column in found.columns)
    spans = layout.placements(source, ep)
    placement = next((placed for first, _, placed in reversed(spans) if first <= graph.steps[-1]), spans[0][2])
    for row in rows:
        here = (layer == row["layer"]) & (expert < experts)
        load = np.bincount(expert[here], assignments[here], experts)
        ratio = load / max(load.mean(), 1e-9)
        ep_rank = row["rank"] if ep else row["rank"] // graph.layout.tp % placement.ep
        held = np.flatnonzero((np.array(placement.ranks(row["layer"], experts)) == ep_rank) & (ratio > 1))
        busiest = held[np.argsort(-ratio[held], kind="stable")[:4]]
        row["experts"] = ", ".join(f"{index} ({ratio[index]:.1f}×)" for index in busiest) or None


def _points(fit: ExpertFit) -> pa.Table:
    labels = {"step": fit.step, "microbatch": np.maximum(fit.microbatch, 0), "layer": fit.layer, "rank": fit.rank}
    fitted_ms = fit.fixed_ms + np.nan_to_num(fit.slope_ms) * fit.assignments
    return pa.table(
        labels | {"assignments": fit.assignments.astype(np.int64), "time_ms": fit.time_ms, "fitted_ms": fitted_ms}
    )
