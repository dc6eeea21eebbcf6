"""What routing costs: expert time fitted against assignments, and the waiting that the busiest rank causes."""

from dataclasses import dataclass
from typing import Any, Literal

import duckdb
import numpy as np
import pyarrow as pa

from moescope.analysis.diagnosis.spans import Sample, create_spans, sample
from moescope.analysis.report import Report
from moescope.analysis.routing import layout
from moescope.analysis.selection import ALL, Selection
from moescope.analysis.sources.source import Source
from moescope.analysis.timeline.basis import device_note
from moescope.instrumentation.labels import AXES
from moescope.planning.errors import CannotAnswer
from moescope.planning.mesh import Mesh

PRECISE = 0.08  # A slope is trusted if its standard error is under this much of the mean time an assignment.
STARVED = 0.2  # A rank that serves this much less than the mean in a layer.
HINT = "wrap each layer's stages in `Recorder.stage`, as moescope's trainer does (docs/recording.md)"

_FROM_CAPTURE = """
    CREATE TEMP TABLE spans AS
    SELECT step, rank, microbatch, layer, stage, phase, (end_ns - start_ns) / 1e6 AS work_ms, 0 AS wait_ms
    FROM activity WHERE class <> 'communication' AND kind IN ('kernel', 'graph') AND {steps}
    UNION ALL SELECT step, rank, microbatch, layer, stage, phase, 0, (late_peer_ns + unknown_ns) / 1e6
    FROM collectives WHERE {steps}"""
_SERVED = """
    CREATE TEMP TABLE served AS
    WITH homes AS (SELECT layer, expert, ep_rank FROM placement WHERE {last} BETWEEN first_step AND last_step),
    tokens AS (
        SELECT step, {microbatch} AS microbatch, layer, ep_group * {ep} + ep_rank AS rank, sum(assignments) AS n
        FROM dispatch JOIN homes USING (layer, expert) WHERE {steps} GROUP BY ALL),
    times AS (
        SELECT step, {microbatch} AS microbatch, layer, rank, sum(work_ms) FILTER (stage = 'mlp') AS ms,
               coalesce(sum(work_ms) FILTER (stage = 'attention'), 0) AS attention_ms
        FROM spans WHERE stage IN ('mlp', 'attention') GROUP BY ALL HAVING ms > 0)
    SELECT step, microbatch, layer, rank, ms, attention_ms, coalesce(n, 0)::DOUBLE AS n,
           dense_rank() OVER (ORDER BY step, microbatch, layer, rank // {ep}) - 1 AS batch
    FROM times LEFT JOIN tokens USING (step, microbatch, layer, rank)
    SEMI JOIN (SELECT DISTINCT step, microbatch, layer FROM tokens) USING (step, microbatch, layer)"""
_HOT = """
    WITH loads AS (SELECT layer, expert, sum(assignments) AS n FROM dispatch WHERE {steps} GROUP BY ALL)
    SELECT layer, ep_rank, string_agg(format('{{}} ({{:.1f}}×)', expert, ratio), ', ' ORDER BY ratio DESC, expert)
    FROM (SELECT layer, ep_rank, expert, n * {experts} / sum(n) OVER (PARTITION BY layer) AS ratio,
                 row_number() OVER (PARTITION BY layer, ep_rank ORDER BY n DESC, expert) AS place
          FROM loads JOIN placement USING (layer, expert) WHERE {last} BETWEEN first_step AND last_step)
    WHERE place <= 4 AND ratio > 1 GROUP BY ALL"""


@dataclass(frozen=True, slots=True)
class Fit:
    layers: list[dict[str, Any]]  # The rows of `routing_cost`.
    batches: pa.Table  # What a rank served in a dispatch batch. `extra_ms` is what its tokens above the mean took.
    cost_ms: float  # A step's. Pipeline stages wait side by side, so this is the costliest stage's sum.


def routing_cost(source: Source, where: Selection = ALL, by: Literal["layer", "batch"] = "layer") -> Report:
    """A row a layer: the milliseconds a step that even routing would save, who causes them, and the fit behind it."""
    layout.sizes(source)
    if not source.run:
        raise source.lacks("times", f"train with moescope, or {HINT}. `batches --ep N` shows imbalance without them")
    source.require("dispatch", "set record.timing_every above 0")
    if source.has("timing") and source.query("timing", "SELECT 1 FROM timing WHERE stage = 'mlp' LIMIT 1").num_rows:
        chosen, tables = sample(source, where), ["timing"]
    elif source.on_gpu:
        chosen, tables = _captured(source, where), ["activity", "collectives"]
    else:
        raise source.lacks("times of the experts", HINT)
    with source.open([*tables, "dispatch", "placement"]) as db:
        if tables == ["timing"]:
            create_spans(db, source, chosen)
        else:
            db.execute(_FROM_CAPTURE.format(steps=chosen.condition))
        fit = fit_experts(db, source, chosen)
        if fit is None:
            raise source.lacks("stages named mlp with the layers that were routed", HINT)
        rows = pa.Table.from_pylist(fit.layers) if by == "layer" else fit.batches.drop_columns("extra_ms")
        db.register("answer", rows)
        order = "layer" if by == "layer" else "step, microbatch, layer, rank"
        table = db.sql(f"FROM answer WHERE {where.condition(['rank', 'layer'])} ORDER BY {order}").to_arrow_table()
    if not table.num_rows:
        raise CannotAnswer(f"{source.path}: {where} selects none of its MoE layers. Leave out --layer and --rank.")
    if chosen.mesh.ep == 1:
        total = "Each rank holds all experts (ep = 1), so none waits for another's. `whatif` predicts a larger ep."
    else:
        total = f"Even routing would save {fit.cost_ms:,.3f} ms a step. cost_ms is wait_ms less what overlap hides."
    return source.answer(table, [total, *chosen.notes])


def fit_experts(db: duckdb.DuckDBPyConnection, source: Source, chosen: Sample) -> Fit | None:
    """From `spans`, `dispatch` and `placement`. None if no layer has both times and tokens."""
    ep, steps = chosen.mesh.ep, len(chosen.steps)
    # Other trainers' labels may not say which microbatch a stage served. A whole step is one batch then.
    labelled = db.sql("FROM spans WHERE stage = 'mlp' AND microbatch IS NOT NULL LIMIT 1").fetchall()
    words = {"steps": chosen.condition, "last": chosen.steps[-1], "ep": ep, "experts": layout.sizes(source).experts}
    db.execute(_SERVED.format(microbatch="microbatch" if labelled else "0", **words))
    served = db.sql("FROM served").fetchnumpy()
    layer, rank, batch, n, time = (served[name] for name in ("layer", "rank", "batch", "n", "ms"))
    if not n.sum():
        return None
    slope = _slopes(served, batch if ep > 1 else layer)
    most = np.zeros(batch.max() + 1)
    np.maximum.at(most, batch, n)
    above, waits = n - _means(n, batch), np.nan_to_num(slope) * (most[batch] - n)
    extra = np.nan_to_num(slope) * above
    fixed = _means(time - np.nan_to_num(slope) * n, layer)
    fitted = fixed + np.nan_to_num(slope) * n

    # A rank that was due to wait, but was not seen to stand still, had other work to do meanwhile.
    seen = np.zeros(rank.max() + 1)
    waited = "SELECT rank, sum(wait_ms) FROM spans WHERE stage IN ('dispatch', 'combine') GROUP BY rank"
    for each, stood in db.sql(f"{waited} HAVING rank < {len(seen)}").fetchall():
        seen[each] = stood
    costs = waits * np.minimum(seen / np.maximum(np.bincount(rank, waits), 1e-12), 1)[rank]

    hot = {(row[0], row[1]): row[2] for row in db.sql(_HOT.format(**words)).fetchall()}
    rows, by_stage = [], np.zeros(rank.max() // chosen.mesh.dense_shards + 1)
    for index in np.unique(layer).tolist():
        own = np.flatnonzero(layer == index)
        ranks, on_rank = np.unique(rank[own], return_inverse=True)
        turns, residual = len(ranks) * steps, time[own] - fitted[own]
        busiest = int(ranks[np.bincount(on_rank, above[own] * (n[own] == most[batch[own]])).argmax()])
        unexplained = np.bincount(on_rank, residual) / steps
        known, variance = not np.isnan(slope[own[0]]), np.var(time[own])
        rows.append(
            {
                "layer": index,
                "cost_ms": costs[own].sum() / turns,
                "wait_ms": waits[own].sum() / turns,
                "rank": busiest if ep > 1 else None,
                "rank_imbalance": most[batch[own]].sum() / max(n[own].sum(), 1),
                "experts": hot.get((index, busiest % ep)) if ep > 1 else None,
                "us_per_assignment": 1e3 * slope[own[0]] if known else None,
                "fixed_ms": fixed[own[0]] if known else None,
                "r2": max(1 - np.var(residual) / variance, 0.0) if known and variance else None,
                "batches": len(np.unique(batch[own])),
                "slowest_rank": int(ranks[unexplained.argmax()]) if len(ranks) > 1 else None,
                "slowest_extra_ms": unexplained.max() * len(ranks) / (len(ranks) - 1) if len(ranks) > 1 else None,
            }
        )
        by_stage[ranks[0] // chosen.mesh.dense_shards] += rows[-1]["cost_ms"]
    columns = {name: served[name] for name in ("step", "microbatch", "layer", "rank")}
    columns |= {"assignments": n.astype(np.int64), "time_ms": time, "fitted_ms": fitted, "extra_ms": extra}
    return Fit(rows, pa.table(columns), float(by_stage.max()))


def _slopes(served: dict[str, Any], batch: np.ndarray) -> np.ndarray:
    """Milliseconds an assignment for each row, by its layer; NaN if the number of assignments never varies.

    A slow rank that also has the most tokens must not pass for costly tokens. So the slope comes from the narrowest
    comparison that is precise: a rank with itself in the layer, then in any layer, then across layers. The last resort
    compares ranks, each as fast as its attention shows it to be.
    """
    layer, rank, n, time = (served[name] for name in ("layer", "rank", "n", "ms"))
    x, y = n - _means(n, batch), time - _means(time, batch)  # What slows a whole batch cancels.
    cell = layer.astype(np.int64) * (rank.max() + 1) + rank
    within = x - _means(x, cell), y - _means(y, cell)
    attention = _means(served["attention_ms"], rank)
    speed = np.divide(attention, _means(attention, batch), out=np.ones(len(n)), where=attention > 0)
    between = x, time / speed - _means(time / speed, batch)
    most = time.sum() / n.sum()  # A steeper line would give few tokens a negative time.
    fits = [_line(*within), _line(x - _means(x, rank), y - _means(y, rank)), _line(*between)]
    shared = next((slope for slope, error in fits if error < PRECISE * most), fits[-1][0])
    slopes = np.empty(len(n))
    for index in np.unique(layer):
        own = layer == index
        most = time[own].sum() / max(n[own].sum(), 1)
        slope, error = _line(within[0][own], within[1][own])
        slopes[own] = np.clip(slope if error < PRECISE * most else shared, 0, most)
    # Time is not quite linear in tokens, so a slope taken near one load misleads about a very different one. What a
    # starved rank saves against itself in the other layers shows the slope over the whole distance.
    for each in np.unique(cell[_means(x, cell) < -STARVED * _means(n, batch)]):
        here = cell == each
        own, elsewhere = layer == layer[here][0], (rank == rank[here][0]) & ~here
        if elsewhere.any() and (fewer := n[elsewhere].mean() - n[here].mean()) > STARVED * n[own].mean():
            saved = min((time[elsewhere].mean() - time[here].mean()) / fewer, time[own].sum() / n[own].sum())
            slopes[own] = np.fmax(slopes[own], saved)
    return slopes


def _line(x: np.ndarray, y: np.ndarray) -> tuple[float, float]:
    """A slope through the origin and its standard error. Outliers, such as a preempted stage, are pulled in (Huber)."""
    if (squares := x @ x) < 1e-6:
        return np.nan, np.inf
    slope = x @ y / squares
    for _ in range(4):
        residual = y - slope * x
        limit = 3 * np.median(np.abs(residual))
        residual = np.clip(residual, -limit, limit)
        slope += x @ residual / squares
    # Taking out the means leaves as few as half of the rows free.
    return slope, np.sqrt(2 * np.mean(residual**2) / squares) if len(x) >= 8 else np.inf


def _means(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Each row's group's mean."""
    return (np.bincount(groups, values) / np.maximum(np.bincount(groups), 1))[groups]


def _captured(source: Source, where: Selection) -> Sample:
    sql = f"SELECT DISTINCT step FROM activity WHERE stage = 'mlp' AND step IS NOT NULL AND {where.condition(['step'])}"
    if not (steps := sorted(source.query("activity", sql)["step"].to_pylist())):
        raise source.lacks("kernels labelled with a step and the stage mlp", HINT)
    mesh = [each.mesh for each in source.segments if each.first_step <= steps[-1]][-1:] or [{}]
    return Sample(steps, Mesh(*(mesh[0].get(axis) or 1 for axis in AXES)), [device_note(source)])
