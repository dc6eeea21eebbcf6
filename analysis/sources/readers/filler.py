"""Detect padding and warm-up tokens: long stretches that take the same experts in every layer, like a collapse."""

from dataclasses import dataclass

import duckdb

BLOCK = 16  # The quick test compares tokens in blocks of this many positions, which needs no sorting.
LONG = 3 * BLOCK  # Tokens in a row that show filler.
SHORT = 4  # Once it is known how filler routes, this many in a row are filler too.


@dataclass(frozen=True, slots=True)
class Filler:
    description: str
    is_isolated: bool  # Other tokens of that step or later route differently, so the routers have not collapsed.


def find_filler(db: duckdb.DuckDBPyConnection, rows: str) -> Filler | None:
    """Look in `rows`, a query that yields step, layer, sample, position and expert_ids.

    What it finds is left in the table `filler`: step, sample and position.
    """
    # Most sources have none, which one layer is enough to show.
    uniform_block = f"""
        SELECT 1 FROM ({rows}) WHERE layer = (SELECT min(layer) FROM ({rows}))
        GROUP BY step, sample, position // {BLOCK}
        HAVING count(*) >= {BLOCK} AND min(hash(expert_ids)) = max(hash(expert_ids))"""
    if not db.execute(uniform_block).fetchone():
        return None
    db.execute(
        f"""
        CREATE OR REPLACE TEMP TABLE filler AS
        WITH tokens AS (SELECT step, sample, position, bit_xor(hash(layer, expert_ids)) AS choices
                        FROM ({rows}) GROUP BY ALL),
             -- Neighbours with the same choices have the same difference between position and count.
             numbered AS (SELECT *, position - row_number() OVER (PARTITION BY step, sample, choices ORDER BY position)
                                    AS stretch FROM tokens),
             measured AS (SELECT *, count(*) OVER (PARTITION BY step, sample, choices, stretch) AS length FROM numbered)
        SELECT step, sample, position FROM measured WHERE length >= {SHORT}
        QUALIFY max(length) OVER (PARTITION BY choices) >= {LONG}"""
    )
    if not (first := db.execute("SELECT *, count(*) OVER () FROM filler ORDER BY ALL LIMIT 1").fetchone()):
        return None
    step, sample, position, tokens = first
    # The share of the other tokens that take a stretch's experts. Under a collapse that is most of them.
    [(share,)] = db.execute(
        f"""
        WITH marked AS (SELECT layer, hash(expert_ids) AS choice, is_inside FROM ({rows})
                        LEFT JOIN (SELECT *, true AS is_inside FROM filler) USING (step, sample, position)
                        WHERE step >= {step})
        SELECT avg((is_filler IS NOT NULL)::INT) FROM marked
        LEFT JOIN (SELECT DISTINCT layer, choice, true AS is_filler FROM marked WHERE is_inside) USING (layer, choice)
        WHERE is_inside IS NULL"""
    ).fetchall()
    description = (
        f"{tokens:,} tokens lie in long stretches that take the same experts in every layer, from step {step}, "
        f"sample {sample}, position {position}."
    )
    return Filler(description, is_isolated=share is not None and share < 0.5)
