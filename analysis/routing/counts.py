"""SQL for each expert's assignments over buckets of steps, from which every load-balance metric is computed."""

import math
from bisect import bisect
from dataclasses import dataclass, replace
from pathlib import Path

from moescope.analysis.report import Note
from moescope.analysis.selection import Selection
from moescope.analysis.sources import layout
from moescope.analysis.sources.database import literal, parquet
from moescope.analysis.sources.source import Source, Subquery
from moescope.instrumentation import schema

BLOCK = schema.BLOCK_STEPS
_STEPS = "SELECT step, step AS last_step, layer, expert, assignments, tokens"
_SUMS = "SELECT step, last_step, layer, expert, assignments, tokens"  # The recorder's have more columns.
_BLOCK = f"(step - 1) // {BLOCK}"
_BLOCKS = f"""
    SELECT min(step) AS step, max(step) AS last_step, layer, expert, sum(assignments)::BIGINT AS assignments,
           sum(tokens)::BIGINT AS tokens
    FROM part GROUP BY {_BLOCK}, layer, expert ORDER BY step, layer, expert"""


def balance(experts: int) -> str:
    """The load-balance metrics, as aggregates over rows of one expert each. An expert without a row is dead."""
    return f"""
        max(tokens)::BIGINT AS tokens, sum(n)::BIGINT AS assignments,
        max(n) * {experts} / nullif(sum(n), 0) - 1 AS max_vio,
        sqrt(greatest({experts} * sum(n::HUGEINT * n) - sum(n) * sum(n), 0)) / nullif(sum(n), 0) AS cv,
        (ln(nullif(sum(n), 0)) - fsum(n * ln(greatest(n, 1))) / sum(n)) / nullif(ln({experts}), 0) AS entropy,
        ({experts} - count(*) FILTER (n > 0))::BIGINT AS dead_experts"""


@dataclass(frozen=True, slots=True)
class ExpertCounts:
    """`query` yields step, last_step, layer, expert, n and tokens: a row for each expert in each bucket of steps."""

    query: Subquery
    origin: int  # A step's bucket is (step - origin) // width.
    width: int
    last: int  # The last step counted.
    notes: tuple[str, ...]


def counts(source: Source, where: Selection, buckets: int) -> ExpertCounts:
    """Load in about this many buckets of steps at most, or step by step for 0."""
    layout.sizes(source)
    table, notes = "load", []
    if where.rank is not None:  # `load` is summed over ranks, so a rank's own tokens come from the finer tables.
        table = "dispatch"
        sampled = ", on sampled steps" if source.run else ""
        notes.append(f"Counts are of the tokens that the selected ranks routed{sampled}.")
    elif counted := _of_long_run(source, where, buckets):
        return counted
    source.require(table, layout.RECORD if table == "load" else layout.SAMPLE)
    first, last = source.row(table, f"SELECT min(step), max(step) FROM {table}", where)
    rows = Subquery([table], f"{_STEPS} FROM {table}")
    if table == "dispatch" and not source.run and source.has("routing"):
        rows = Subquery(["routing"], f"{_STEPS} FROM (SELECT *, n AS assignments FROM ({by_key('step')}))")
    return _bucketed(rows, first, last, _width(first, last, buckets), buckets, *notes)


def _of_long_run(source: Source, where: Selection, buckets: int) -> ExpertCounts | None:
    """Blocks come from their sums. Those in which the selection starts or ends come from the parts that hold them."""
    sums = layout.summaries(source, "load", _BLOCKS, schema.BLOCKS)
    begins = [named[0] for part in sums if (named := schema.part_origin(part))]
    if not sums or len(begins) < len(sums):
        return None
    parts, blocks = list(sums), list(sums.values())
    ends = f"SELECT min(step), max(last_step) FROM {parquet([blocks[0], blocks[-1]])}"
    run_first, run_last = source.row([], f"{ends} WHERE {where.condition(['layer'])}")
    if run_last is None or not (spans := spans_within(where, run_first, run_last)):
        return None  # The plain way explains what the selection misses.

    def between(files: list[Path], low: int, high: int) -> str:
        holding = files[max(bisect(begins, low) - 1, 0) : max(bisect(begins, high), 1)]
        return f"FROM {parquet(holding)} WHERE step BETWEEN {low} AND {high} AND {where.condition()}"

    first, last = min(low for low, _ in spans), max(high for _, high in spans)
    width = _width(first, last, buckets)
    pieces = [f"{_STEPS} {between(parts, first, last)}"]
    if buckets == 1 or width >= BLOCK // 4:
        first, width = (first - 1) // BLOCK * BLOCK + 1, math.ceil(width / BLOCK) * BLOCK
        borders = {low - 1 for low, _ in spans} | {high for _, high in spans if high < run_last}
        edges = sorted({border // BLOCK for border in borders if border % BLOCK})
        pieces = [f"{_SUMS} {between(blocks, first, last)} AND {_BLOCK} NOT IN {literal(edges)}"]
        pieces += [f"{_STEPS} {between(parts, edge * BLOCK + 1, (edge + 1) * BLOCK)}" for edge in edges]
    return _bucketed(Subquery([], " UNION ALL ".join(pieces)), first, last, width, buckets)


def by_key(key: str) -> str:
    """Counts from per-token routing, for each value of one of its columns: key, layer, expert, n and tokens."""
    return f"""
        WITH totals AS (SELECT {key}, layer, count(*) AS tokens FROM routing GROUP BY ALL),
             chosen AS (SELECT {key}, layer, expert, count(*) AS n
                        FROM (SELECT {key}, layer, unnest(expert_ids) AS expert FROM routing) GROUP BY ALL),
             seen AS (SELECT DISTINCT layer, expert FROM chosen)
        SELECT {key}, layer, expert, coalesce(n, 0) AS n, tokens
        FROM totals JOIN seen USING (layer) LEFT JOIN chosen USING ({key}, layer, expert) WHERE {key} IS NOT NULL"""


def _bucketed(rows: Subquery, origin: int, last: int, width: int, buckets: int, *notes: str) -> ExpertCounts:
    bucket = "" if buckets == 1 else f"(step - {origin}) // {width},"
    query = f"""
        SELECT min(step) AS step, max(last_step) AS last_step, layer, expert, sum(assignments)::BIGINT AS n,
               sum(tokens)::BIGINT AS tokens
        FROM ({rows}) GROUP BY {bucket} layer, expert"""
    if width > 1 and buckets != 1:
        notes += (Note(f"Each row pools up to {width} steps.", "step", "For single steps, narrow {}."),)
    return ExpertCounts(Subquery(rows.tables, query), origin, width, last, notes)


def _width(first: int, last: int, buckets: int) -> int:
    return math.ceil((last - first + 1) / buckets) if buckets else 1


def spans_within(where: Selection, first: int, last: int) -> list[tuple[int, int]]:
    """The selected steps from `first` to `last`."""
    spans = ((max(low, first), min(high, last)) for low, high in where.spans().get("step", [(first, last)]))
    return [(low, high) for low, high in spans if low <= high]


def within(where: Selection, first: int, last: int) -> Selection:
    return replace(where, step=",".join(f"{low}-{high}" for low, high in spans_within(where, first, last)))
