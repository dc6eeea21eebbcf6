"""What routing costs: expert time fitted against assignments, and what the replayed step gains with even routing."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from moescope.analysis.costs.experts import ExpertFit
from moescope.analysis.costs.model import CostModel
from moescope.analysis.prediction import loads
from moescope.analysis.report import Note, Report
from moescope.analysis.selection import ALL, Selection
from moescope.analysis.sources import layout
from moescope.analysis.sources.source import Source
from moescope.analysis.step.pieces import query
from moescope.analysis.step.step import MOST_ROWS, Step
from moescope.analysis.step.timing_rows import step_condition
from moescope.planning.errors import CannotAnswer

HINT = "record it with `attach`, or wrap each layer's stages in `Recorder.stage` (docs/recording.md)"
_COLUMNS = pa.schema(
    {
        "layer": pa.int64(), "cost_ms": pa.float64(), "wait_ms": pa.float64(), "rank": pa.int64(),
        "rank_imbalance": pa.float64(), "experts": pa.string(), "us_per_assignment": pa.float64(),
        "fixed_ms": pa.float64(), "r2": pa.float64(), "batches": pa.int64(), "slowest_rank": pa.int64(),
        "slowest_extra_ms": pa.float64(),
    }
)  # fmt: skip
_LAYERS = """
    WITH by_rank AS (
        SELECT layer, rank, sum(assignments - mean) FILTER (assignments = most) AS above,
               sum(time_ms - fitted_ms) / (SELECT count(DISTINCT step) FROM points) AS extra_ms
        FROM points GROUP BY layer, rank),
    ranks AS (
        SELECT layer, count(*) AS ranks, arg_max(rank, (coalesce(above, 0), -rank)) AS rank,
               CASE WHEN ranks > 1 THEN arg_max(rank, (extra_ms, -rank)) END AS slowest_rank,
               max(extra_ms) * ranks / nullif(ranks - 1, 0) AS slowest_extra_ms
        FROM by_rank GROUP BY layer),
    fits AS (
        SELECT layer, coalesce(sum(slope_ms * (most - mean)), 0) / count(DISTINCT step) AS waited_ms,
               sum(most) / greatest(sum(mean), 1) AS rank_imbalance, 1e3 * any_value(slope_ms) AS us_per_assignment,
               avg(fitted_ms - slope_ms * assignments) AS fixed_ms, count(DISTINCT batch) AS batches,
               CASE WHEN us_per_assignment IS NOT NULL AND var_pop(time_ms) > 0
                    THEN greatest(1 - var_pop(time_ms - fitted_ms) / var_pop(time_ms), 0) END AS r2
        FROM points GROUP BY layer)
    SELECT *, waited_ms / ranks AS wait_ms FROM fits JOIN ranks USING (layer) WHERE layer IN {layers} ORDER BY layer"""
_LOADS = """
    SELECT layer, expert, sum(assignments + padding)::DOUBLE AS assignments FROM {table}
    WHERE {steps} AND layer IN {layers} GROUP BY ALL"""


@dataclass(frozen=True, slots=True)
class RoutingCosts(Report):
    total_ms: float = 0.0  # Per step, of all layers.


def routing_cost(
    source: Source, where: Selection = ALL, by: Literal["layer", "batch"] = "layer", ep: int | None = None
) -> RoutingCosts:
    """A row for each layer: the milliseconds per step that even routing would save, who causes them, and the fit.

    With `ep`, for a run in which each rank holds all experts: what it would cost if so many ranks shared them.
    """
    layout.sizes(source)
    if not source.run:
        raise source.lacks("times", f"{HINT}. `batches` shows imbalance without them")
    source.require("dispatch", HINT)
    step = Step.of(source, where).require(where)
    if step.derived(CostModel).experts is None and source.on_gpu:
        step = Step.of(source, where, "capture")
    if (fit := step.derived(CostModel).experts) is None:
        raise source.lacks("times of the layers that were routed", HINT)

    run_ep, notes = source.run.segment_at(step.steps[-1]).mesh.get("ep", 1), step.replay_notes
    if ep not in (None, run_ep):
        rows, total_ms = _predicted(step, fit, ep)
        headline = f"A prediction: on {ep} ranks, uneven routing would cost {total_ms:,.3f} ms per step in all layers."
        notes.insert(0, "Each rank is taken to route batches like these, at the same pace, with no overlap.")
    elif run_ep == 1:
        rows, total_ms = [row | {"cost_ms": 0.0, "rank": None, "experts": None} for row in layer_rows(step, fit)], 0.0
        headline = "Each rank holds all experts, so none waits for another's."
        notes.insert(0, Note("Its ep is 1.", "ep", "Predict a larger one with {}."))
    else:
        rows, total_ms = _measured(step, fit)
        headline = f"Even routing would save {total_ms:,.3f} ms per step in all layers."
    table, order = pa.Table.from_pylist(rows, _COLUMNS), "layer"
    if by == "batch":
        table, order = _points(fit).select(range(7)), "step, microbatch, layer, rank"
    table = query(f"FROM answer WHERE {where.condition(['rank', 'layer'])} ORDER BY {order}", answer=table)
    if not table.num_rows:
        raise CannotAnswer(f"{source.path}: the selected layers and ranks hold none of its MoE layers.")
    layers = table["layer"].unique().to_pylist()
    costliest = max((row for row in rows if row["layer"] in layers), key=lambda row: row["cost_ms"])
    headline = _of_fit(costliest) if by == "batch" else headline + _of_layer(costliest)
    return RoutingCosts(table, source.answer(table, notes).notes, None, headline, total_ms)


def _of_layer(row: dict[str, Any]) -> str:
    if not row["cost_ms"]:
        return ""
    experts = f", whose busiest experts are {row['experts']}" if row["experts"] else ""
    return f" Layer {row['layer']} has {row['cost_ms']:,.3f} ms of it, mostly on rank {row['rank']}{experts}."


def _of_fit(row: dict[str, Any]) -> str:
    if row["us_per_assignment"] is None:
        return f"In layer {row['layer']} the ranks' loads never vary, so no line can be fitted."
    slope = f"{row['us_per_assignment']:.3g} µs (r² {row['r2'] or 0:.2f})"
    return f"In layer {row['layer']}, each assignment adds {slope} to a rank's experts."


def layer_rows(step: Step, fit: ExpertFit, layers: list[int] | None = None) -> list[dict[str, Any]]:
    """These layers' rows, or all, without their costs."""
    chosen = (*(layers or np.unique(fit.layer).tolist()), -1)
    return _with_experts(step, query(_LAYERS.format(layers=chosen), points=_points(fit)).to_pylist(), None)


def _measured(step: Step, fit: ExpertFit) -> tuple[list[dict[str, Any]], float]:
    graph, rows, surplus = step.graph, layer_rows(step, fit), step.derived(CostModel).imbalance
    if surplus is None:
        raise step.source.lacks("all-to-all that two of its ranks are seen to share", "record or capture every rank")
    total_ms = max(step.measured_ms - step.replayed_ms(graph.durations.without(surplus)), 0)
    costs = waits = np.array([row["wait_ms"] for row in rows])
    if len(rows) * len(graph.pieces) <= 6 * MOST_ROWS:  # Otherwise the layers share the total by their waiting.
        # The layer with the most waiting is evened first, and each later one is priced without those before it.
        costs, durations, step_ms = np.zeros(len(rows)), graph.durations, step.measured_ms
        for index in np.argsort(-waits, kind="stable")[: (waits > 0).sum()]:
            durations = durations.without(surplus.only(graph.pieces.layer[surplus.pieces] == rows[index]["layer"]))
            shorter_ms = step.replayed_ms(durations)
            costs[index], step_ms = max(step_ms - shorter_ms, 0), shorter_ms
    shares = costs / costs.sum() if costs.sum() else costs
    return [row | {"cost_ms": total_ms * share} for row, share in zip(rows, shares, strict=True)], total_ms


def _predicted(step: Step, fit: ExpertFit, ep: int) -> tuple[list[dict[str, Any]], float]:
    """Each of the `ep` ranks routes a batch like a recorded one, so the mean rank serves what one recorded rank did."""
    source, rows, steps = step.source, layer_rows(step, fit), np.unique(fit.step).tolist()
    batches, served = loads.served(source, steps, layout.placements(source, ep)[-1][2])
    pp_stage, is_spread = step.graph.layout.pp_stage, (step.graph.layout.ep_group >= 0).any()
    stage_ms = np.zeros(pp_stage.max() + 1)
    for row in rows:
        here, by_rank = fit.layer == row["layer"], served[batches.keys["layer"] == row["layer"]]
        most, mean, assignments = by_rank.max(axis=1), by_rank.mean(axis=1), fit.assignments[here].sum()
        # With all experts on a rank its load hardly varies, so the fixed part of its time cannot be told apart.
        if not (is_spread and row["us_per_assignment"]):
            row["us_per_assignment"] = 1e3 * fit.time_ms[here].sum() / max(assignments, 1)
        work_ms = row["us_per_assignment"] / 1e3 * assignments / row["ranks"] / len(steps)
        row["cost_ms"] = row["wait_ms"] = work_ms * np.mean(most / np.maximum(mean, 1e-9) - 1)
        row["rank"] = int(np.bincount(by_rank.argmax(axis=1), most - mean).argmax())
        row["rank_imbalance"] = most.sum() / max(mean.sum(), 1)
        row["slowest_rank"] = row["slowest_extra_ms"] = None
        stage_ms[pp_stage[fit.rank[here][0]]] += row["wait_ms"]
    return _with_experts(step, rows, ep), float(stage_ms.max())


def _with_experts(step: Step, rows: list[dict[str, Any]], ep: int | None) -> list[dict[str, Any]]:
    """Fill in the busiest experts of each row's rank, with their loads against the mean."""
    source, layers = step.source, (*(row["layer"] for row in rows), -1)
    experts, table = layout.sizes(source).experts, "load" if source.has("load") else "dispatch"
    found = source.query(table, _LOADS.format(table=table, steps=step_condition(step.steps), layers=layers))
    layer, expert, assignments = (column.to_numpy() for column in found.columns)
    spans = layout.placements(source, ep)
    placement = next((placed for first, _, placed in reversed(spans) if first <= step.steps[-1]), spans[0][2])
    for row in rows:
        here = (layer == row["layer"]) & (expert < experts)
        load = np.bincount(expert[here], assignments[here], experts)
        ratio = load / max(load.mean(), 1e-9)
        ep_rank = row["rank"] if ep else row["rank"] // step.graph.layout.tp % placement.ep
        held = np.flatnonzero((np.array(placement.ranks(row["layer"], experts)) == ep_rank) & (ratio > 1))
        busiest = held[np.argsort(-ratio[held], kind="stable")[:4]]
        row["experts"] = ", ".join(f"{index} ({ratio[index]:.1f}×)" for index in busiest) or None
    return rows


def _points(fit: ExpertFit) -> pa.Table:
    labels = {"step": fit.step, "microbatch": np.maximum(fit.microbatch, 0), "layer": fit.layer, "rank": fit.rank}
    shown = {"assignments": fit.assignments.astype(np.int64), "time_ms": fit.time_ms, "fitted_ms": fit.fitted_ms}
    of_batch = {"mean": fit.mean_assignments, "most": fit.most_assignments, "batch": fit.batch}
    return pa.table(labels | shown | of_batch | {"slope_ms": pa.array(fit.slope_ms, mask=np.isnan(fit.slope_ms))})
