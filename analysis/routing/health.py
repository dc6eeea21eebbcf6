"""The routers' health over time, and when a layer began to collapse."""

from dataclasses import replace
from itertools import groupby
from statistics import median
from typing import Any

import pyarrow as pa

from moescope.analysis.report import Report
from moescope.analysis.routing.counts import ExpertCounts, balance, counts, within
from moescope.analysis.routing.load import least_even
from moescope.analysis.selection import ALL, Selection, spans_text
from moescope.analysis.sources import layout
from moescope.analysis.sources.database import parquet
from moescope.analysis.sources.readers.filler import Filler, find_filler
from moescope.analysis.sources.source import Source
from moescope.planning.errors import CannotAnswer

HOT = 2  # A hot expert has this multiple of the mean load, which costs its rank as much as one more expert.
COLLAPSED = 0.5  # A spread below this is a collapse. Trained routers are above 0.9; young ones dip, but recover.
MIN_ONSET_DROP, MAX_ONSET_DROP = 0.005, 0.05  # Bounds on the fall in spread that marks the onset of a collapse.
BUCKETS = 100  # To look for a collapse, a run is cut into this many buckets of steps.
COLLAPSED_BUCKETS = 3  # How long a layer must stay collapsed, so that one odd last batch does not count.
MIN_ASSIGNMENTS_PER_EXPERT = 4  # With fewer, chance alone leaves many unused.

_FILLER = "Padding looks like that, so give the model or the recorder a mask."

_WEIGHTS = """
    SELECT step, layer, count(top) AS tokens, sum(top) AS top, sum(top / total) AS share
    FROM (SELECT step, layer, list_max(weights) AS top, list_sum(weights) AS total FROM {})
    WHERE total > 0 GROUP BY ALL"""


def health(source: Source, where: Selection = ALL, buckets: int = 100) -> Report:
    """Each layer's balance and its router's confidence, over buckets of steps."""
    counted = counts(source, where, buckets)
    weights = "SELECT 0 AS step, 0 AS layer, 0 AS tokens, 0.0 AS top, 0.0 AS share WHERE false"
    tables = [*counted.query.tables]
    if where.rank is None and (summaries := layout.summaries(source, "routing", _WEIGHTS.format("part"))):
        weights = f"FROM {parquet(summaries.values())} WHERE {where.condition()}"
    elif source.has("routing"):
        weights = _WEIGHTS.format("routing")
        tables.append("routing")
    table = source.query(
        tables,
        f"""
        SELECT * EXCLUDE (bucket, assignments) FROM ({_figures(source, counted)})
        LEFT JOIN (SELECT (step - {counted.origin}) // {counted.width} AS bucket, layer,
                          sum(share) / sum(tokens) AS confidence, sum(top) / sum(tokens) AS top_weight
                   FROM ({weights}) GROUP BY ALL) USING (bucket, layer)
        ORDER BY step, layer
        """,
        where,
    )
    gaps = table["confidence"].null_count > 0
    note = f"Confidence needs per-token weights, which some steps lack. To get them, {layout.PER_TOKEN}."
    return source.answer(table, [*counted.notes, *([note] if gaps else [])], headline=least_even(table))


def _figures(source: Source, counted: ExpertCounts) -> str:
    experts = layout.sizes(source).experts
    return f"""
        SELECT bucket, step, last_step, layer, tokens, assignments, assignments / tokens AS experts_per_token, max_vio,
               cv, entropy,
               -- Entropy cannot fall below that of k experts, so it is rescaled to make that 0.
               round(1 - (1 - entropy) * ln({experts}) / nullif(ln({experts} / greatest(experts_per_token, 1)), 0), 12)
               + 0 AS spread,
               dead_experts, len(list_filter(loads, lambda n: n * {experts} > {HOT} * assignments)) AS hot_experts
        FROM (SELECT (step - {counted.origin}) // {counted.width} AS bucket, min(step) AS step,
                     max(last_step) AS last_step, layer, {balance(experts)}, list(n) AS loads
              FROM ({counted.query}) GROUP BY bucket, layer)"""


def collapse(source: Source, where: Selection = ALL) -> Report:
    """Whether each layer ends collapsed onto a few experts, and the step at which it began to."""
    series = _series(source, where, BUCKETS)
    if not series:
        raise CannotAnswer(
            f"{source.path}: its steps hold too few tokens, or its routers too little choice, to show a collapse. "
            "Record more tokens per step."
        )
    last = max(points[-1]["step"] for points in series.values())
    last_step = max(points[-1]["last_step"] for points in series.values())
    busiest = _busiest(source, within(where, last, last_step))
    rows: list[tuple[Any, ...]] = []
    for layer, points in series.items():
        collapsed = all(point["spread"] < COLLAPSED for point in points[-COLLAPSED_BUCKETS:])
        healthy = [point["spread"] for point in points if point["spread"] >= COLLAPSED]
        before = median(healthy) if healthy else None
        began = None
        if collapsed:
            level = _level(healthy)
            index = _onset(points, level)
            began = points[index]["step"]
            if index and points[index - 1]["last_step"] > points[index - 1]["step"]:  # Look again, step by step.
                near = within(replace(where, layer=layer), points[index - 1]["step"], points[index]["last_step"])
                if fine := _series(source, near, 0).get(layer):
                    # Fewer tokens look less even, so single steps need a level of their own.
                    level = min(level, _level([point["spread"] for point in fine if point["step"] < began]))
                    began = fine[min(_onset(fine, level), len(fine) - 1)]["step"]
        now = points[-1]
        rows.append((layer, collapsed, began, before, now["spread"], now["dead_experts"], busiest.get(layer)))
    filler = _filler(source, where, last) if any(collapsed for _, collapsed, *_ in rows) else None
    if filler and filler.is_isolated:  # It hides whether those layers have collapsed.
        rows = [(layer, None if collapsed else False, None, *rest) for layer, collapsed, _, *rest in rows]
    names = ["layer", "collapsed", "began_step", "spread_before", "spread_now", "dead_experts", "busiest_experts"]
    kinds = [pa.int16(), pa.bool_(), pa.int64(), pa.float64(), pa.float64(), pa.int64(), pa.string()]
    table = pa.table([pa.array(cells, kind) for cells, kind in zip(zip(*rows, strict=True), kinds, strict=True)], names)
    note = (
        "Spread is 1 when experts share the load evenly, and 0 when all tokens take the same ones. "
        f"A layer has collapsed if it ends below {COLLAPSED}."
    )
    unsure = [f"{filler.description} {_FILLER}"] if filler else []
    return source.answer(table, [*unsure, note], headline=_collapse_headline(table.to_pylist()))


def _collapse_headline(rows: list[dict[str, Any]]) -> str:
    if collapsed := [row for row in rows if row["collapsed"]]:
        layers = spans_text((row["layer"] for row in collapsed), most=8)
        subject = f"Layer {layers} has" if len(collapsed) == 1 else f"Layers {layers} have"
        return f"{subject} collapsed, which first shows at step {min(row['began_step'] for row in collapsed)}."
    hidden = any(row["collapsed"] is None for row in rows)
    return "Filler hides whether some layers have collapsed." if hidden else "No layer has collapsed."


def _filler(source: Source, where: Selection, first_step: int) -> Filler | None:
    """Filler in the last steps. Whatever layers are selected, only all of them can show it."""
    if not source.run or not source.has("routing"):  # A dump's reader has left its filler out.
        return None
    with source.open(["routing"]) as db:
        return find_filler(db, f"FROM routing WHERE step >= {first_step} AND {where.condition(['step', 'rank'])}")


def collapsed_rows(source: Source, where: Selection) -> list[dict[str, Any]]:
    """The collapsed layers' rows of `collapse`. Only layers whose last bucket is low are followed through a run."""
    counted = counts(source, where, BUCKETS)
    if counted.width > 1:
        start = counted.last - (counted.last - counted.origin) % counted.width
        ends = _points(source, within(where, start, counted.last), 1)
        if ends and all(end["spread"] is not None for end in ends):
            if not (low := [end["layer"] for end in ends if end["spread"] < COLLAPSED]):
                return []
            where = replace(where, layer=spans_text(low))
    return [row for row in collapse(source, where).rows if row["collapsed"]]


def _points(source: Source, where: Selection, buckets: int) -> list[dict[str, Any]]:
    """Each layer's buckets in order. One with too few assignments has no spread."""
    counted = counts(source, where, buckets)
    least = MIN_ASSIGNMENTS_PER_EXPERT * layout.sizes(source).experts
    sql = f"""SELECT layer, step, last_step, dead_experts, CASE WHEN assignments >= {least} THEN spread END AS spread
              FROM ({_figures(source, counted)}) ORDER BY layer, step"""
    return source.query(counted.query.tables, sql, where).to_pylist()


def _series(source: Source, where: Selection, buckets: int) -> dict[int, list[dict[str, Any]]]:
    points = [point for point in _points(source, where, buckets) if point["spread"] is not None]
    return {layer: list(series) for layer, series in groupby(points, lambda point: point["layer"])}


def _level(healthy: list[float]) -> float:
    """Below this a layer is on its way down: six median deviations, or four standard ones, under its usual spread."""
    if not healthy:
        return COLLAPSED
    usual = median(healthy)
    noise = 6 * median(abs(spread - usual) for spread in healthy)
    return max(usual - min(max(noise, MIN_ONSET_DROP), MAX_ONSET_DROP), COLLAPSED)


def _onset(points: list[dict[str, Any]], level: float) -> int:
    """Where the last unbroken stretch below the level starts."""
    return max((index + 1 for index, point in enumerate(points) if point["spread"] >= level), default=0)


def _busiest(source: Source, where: Selection) -> dict[int, str]:
    top_k = min(layout.sizes(source).top_k or 8, 8)
    loads = counts(source, where, 1).query
    sql = f"""SELECT layer, array_to_string(list(expert ORDER BY n DESC, expert)[:{top_k}], ', ') AS experts
              FROM ({loads}) WHERE n > 0 GROUP BY layer"""
    return {row["layer"]: row["experts"] for row in source.query(loads.tables, sql, where).to_pylist()}
