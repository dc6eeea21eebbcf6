"""SQL for each expert's assignments over buckets of steps, from which every load-balance metric is computed."""

from bisect import bisect
from dataclasses import dataclass
from pathlib import Path

from moescope.analysis.report import Note
from moescope.analysis.selection import Selection
from moescope.analysis.sources import layout
from moescope.analysis.sources.database import parquet
from moescope.analysis.sources.source import Source, Subquery
from moescope.instrumentation import schema

BLOCK = schema.BLOCK_STEPS
_STEPS = "SELECT step, step AS last_step, layer, expert, assignments, tokens"
_SUMS = "SELECT step, last_step, layer, expert, assignments, tokens"  # The recorder's have more columns.
_BLOCKS = f"""
    SELECT min(step) AS step, max(step) AS last_step, layer, expert, sum(assignments)::BIGINT AS assignments,
           sum(tokens)::BIGINT AS tokens
    FROM part GROUP BY (step - 1) // {BLOCK}, layer, expert ORDER BY step, layer, expert"""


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
    if where.rank is not None:
        return _of_ranks(source, where, buckets)
    if counted := _of_long_run(source, where, buckets):
        return counted
    source.require("load", layout.RECORD)
    first, last = _range(source, ["load"], "SELECT min(step), max(step) FROM load", where)
    return _bucketed(Subquery(["load"], f"{_STEPS} FROM load"), first, last, _width(first, last, buckets), buckets)


def _of_long_run(source: Source, where: Selection, buckets: int) -> ExpertCounts | None:
    """Whole blocks come from the sums, and the steps at either end from the few parts that hold them."""
    sums = layout.summarised(source, "load", _BLOCKS, schema.BLOCKS)
    begins = [named[0] for part in sums if (named := schema.part_origin(part))]
    if not sums or len(begins) < len(sums):
        return None
    parts, blocks, layers = list(sums), list(sums.values()), where.condition(["layer"])
    ends = f"SELECT min(step), max(last_step) FROM {parquet([blocks[0], blocks[-1]])} WHERE {layers}"
    first, last = _range(source, [], ends, Selection())
    spans = [
        (max(low, first), min(high, last)) for low, high in _merged(where) if last and low <= last and high >= first
    ]
    if not spans:
        return None  # The plain way explains what the selection misses.
    origin, width = spans[0][0], _width(spans[0][0], spans[-1][1], buckets)
    by_blocks = buckets == 1 or width >= BLOCK // 4
    if by_blocks:
        origin, width = (origin - 1) // BLOCK * BLOCK + 1, -(-width // BLOCK) * BLOCK

    def between(files: list[Path], low: int, high: int) -> str:
        holding = files[max(bisect(begins, low) - 1, 0) : max(bisect(begins, high), 1)]
        return f"FROM {parquet(holding)} WHERE step BETWEEN {low} AND {high} AND {layers}"

    pieces = []
    for low, high in spans:
        start, stop = -(-(low - 1) // BLOCK) * BLOCK + 1, high if high == last else high // BLOCK * BLOCK
        edges = [(low, high)]
        if by_blocks and start < stop:
            pieces.append(f"{_SUMS} {between(blocks, start, stop)}")
            edges = [(low, start - 1), (stop + 1, high)]
        pieces += [f"{_STEPS} {between(parts, a, b)}" for a, b in edges if a <= b]
    return _bucketed(Subquery([], " UNION ALL ".join(pieces)), origin, spans[-1][1], width, buckets)


def _of_ranks(source: Source, where: Selection, buckets: int) -> ExpertCounts:
    """`load` is summed over ranks, so a rank's own tokens come from the finer tables."""
    source.require("dispatch", layout.SAMPLE)
    first, last = _range(source, ["dispatch"], "SELECT min(step), max(step) FROM dispatch", where)
    if source.run or not source.has("routing"):
        rows = Subquery(["dispatch"], f"{_STEPS} FROM dispatch")
    else:
        sql = f"""SELECT step, step AS last_step, layer, expert, n AS assignments, tokens FROM ({by_key("step")})"""
        rows = Subquery(["routing"], sql)
    note = "Counts are of the tokens that the selected ranks routed" + (", on sampled steps." if source.run else ".")
    return _bucketed(rows, first, last, _width(first, last, buckets), buckets, note)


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
    return -(-(last - first + 1) // buckets) if buckets else 1


def _range(source: Source, tables: list[str], sql: str, where: Selection) -> tuple[int, int]:
    first, last = source.query(tables, sql, where).columns
    return first[0].as_py(), last[0].as_py()


def _merged(where: Selection) -> list[tuple[int, int]]:
    """The selected steps as spans in order, none of which overlap."""
    merged: list[tuple[int, int]] = []
    for low, high in sorted(where.spans().get("step", [(0, 2**31 - 1)])):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(merged[-1][1], high))
        else:
            merged.append((low, high))
    return merged
