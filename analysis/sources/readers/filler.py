"""Detect padding and warm-up tokens: long stretches that take the same experts in every layer, like a collapse."""

from dataclasses import dataclass

import duckdb

BLOCK = 16  # Tokens are compared in blocks of this many positions, which needs no sorting.
LEAST_BLOCKS = 3  # In one sample. Any stretch of 63 tokens covers that many.


@dataclass(frozen=True, slots=True)
class Filler:
    note: str
    is_isolated: bool  # Other tokens of that step or later route differently, so the routers have not collapsed.


def find_filler(db: duckdb.DuckDBPyConnection, rows: str) -> Filler | None:
    """Look in `rows`, a query that yields step, layer, sample, position and expert_ids."""
    # Most sources have none, which one layer is enough to show.
    first_layer = db.execute(f"SELECT min(layer) FROM ({rows})").fetchall()[0][0]
    if first_layer is None or not db.execute(_stretches(f"FROM ({rows}) WHERE layer = {first_layer}")).fetchone():
        return None
    db.execute(f"CREATE OR REPLACE TEMP TABLE stretches AS {_stretches(rows)}")
    first = db.execute(f"SELECT step, sample, block * {BLOCK}, count(*) OVER () FROM stretches ORDER BY ALL LIMIT 1")
    if not (found := first.fetchone()):
        return None
    step, sample, position, blocks = found
    # The share of the other tokens that take a stretch's experts. Under a collapse that is most of them.
    [(share,)] = db.execute(
        f"""
        WITH marked AS (SELECT layer, hash(expert_ids) AS choice, block IS NOT NULL AS is_inside
                        FROM ({rows}) tokens LEFT JOIN stretches
                        ON (tokens.step, tokens.sample, position // {BLOCK}) = (stretches.step, stretches.sample, block)
                        WHERE tokens.step >= {step})
        SELECT avg((is_filler IS NOT NULL)::INT) FROM marked
        LEFT JOIN (SELECT DISTINCT layer, choice, true AS is_filler FROM marked WHERE is_inside) USING (layer, choice)
        WHERE NOT is_inside"""
    ).fetchall()
    is_isolated = share is not None and share < 0.5
    verdict = (
        "Other tokens do not, so this looks like warm-up filler or padding, and not a collapse."
        if is_isolated
        else "Warm-up filler or padding looks like this too: rule it out before calling it a collapse."
    )
    return Filler(
        f"At least {blocks * BLOCK:,} tokens lie in long stretches of identical rows in every layer, from step {step}, "
        f"sample {sample}, position {position}. {verdict} They are counted, so record again without them.",
        is_isolated,
    )


def _stretches(rows: str) -> str:
    """The blocks of long stretches: step, sample and block."""
    return f"""
        SELECT step, sample, block
        FROM (SELECT step, sample, position // {BLOCK} AS block,
                     count(*) >= {BLOCK} AND min(hash(expert_ids)) = max(hash(expert_ids)) AS is_uniform
              FROM ({rows}) GROUP BY step, sample, block, layer)
        GROUP BY step, sample, block HAVING bool_and(is_uniform)
        QUALIFY count(*) OVER (PARTITION BY step, sample) >= {LEAST_BLOCKS}"""
