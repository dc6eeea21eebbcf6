"""Experts that take the same tokens: within a layer, and from one layer to the next."""

from dataclasses import replace
from itertools import pairwise

import pyarrow as pa

from moescope.analysis.report import Report
from moescope.analysis.selection import ALL, Selection
from moescope.analysis.sources import layout
from moescope.analysis.sources.source import Source
from moescope.planning.errors import CannotAnswer

_LIFT = "Lift is how many times more tokens a pair shares than chance would give. Rows go by tokens × ln(lift)."


def coactivation(source: Source, where: Selection = ALL, top: int = 20) -> Report:
    """The pairs of experts in a layer that fire together most beyond chance."""
    layout.require_tokens(source, where)
    table = source.query(
        "routing",
        """
        WITH totals AS (SELECT layer, count(*) AS total FROM routing GROUP BY layer),
             pairs AS (SELECT layer, expert, other_expert, count(*) AS tokens
                       FROM (SELECT layer, expert, unnest(expert_ids) AS other_expert
                             FROM (SELECT layer, expert_ids, unnest(expert_ids) AS expert FROM routing))
                       WHERE expert <= other_expert GROUP BY ALL),
             loads AS (SELECT layer, expert, tokens AS n FROM pairs WHERE expert = other_expert)
        SELECT layer, expert, other_expert, tokens, tokens / (n + other_n - tokens) AS jaccard,
               tokens / n * total / other_n AS lift
        FROM pairs JOIN totals USING (layer) JOIN loads USING (layer, expert)
        JOIN loads others(layer, other_expert, other_n) USING (layer, other_expert)
        WHERE expert < other_expert ORDER BY tokens * ln(lift) DESC, layer, expert, other_expert LIMIT $top
        """,
        where,
        top=top or None,
    )
    if not table.num_rows:
        raise CannotAnswer(f"{source.path}: no token took two experts in one layer. Ask for `paths` between layers.")
    headline = (
        "The clearest pair is experts {expert} and {other_expert} of layer {layer}, which share {tokens:,} tokens, "
        "{lift:.2f} times chance."
    )
    return _answer(source, table, headline)


def paths(source: Source, where: Selection = ALL, top: int = 20) -> Report:
    """The moves from an expert to one of the next MoE layer that tokens make most beyond chance."""
    layout.require_tokens(source, where)
    every_layer = replace(where, layer=None)
    layers = source.query("routing", "SELECT DISTINCT layer FROM routing ORDER BY 1", every_layer)[0].to_pylist()
    steps = [pair for pair in pairwise(layers) if where.holds("layer", pair[0])]
    if not steps:
        raise CannotAnswer(
            f"{source.path}: no MoE layer follows the selected ones. It has layers {layers[0]} to {layers[-1]}."
        )
    # A layer at a time, so that the join holds one layer's tokens.
    with source.open(["routing"], every_layer) as db:
        keys = "layer INT, expert INT, next_layer INT, next_expert INT"
        db.execute(f"CREATE TEMP TABLE moves ({keys}, tokens BIGINT, share DOUBLE, lift DOUBLE)")
        for layer, following in steps:
            db.execute(
                f"""
                INSERT INTO moves
                WITH both_layers AS MATERIALIZED (
                         SELECT here.expert_ids AS ids, next.expert_ids AS next_ids
                         FROM routing here JOIN routing next USING (step, sample, position)
                         WHERE here.layer = {layer} AND next.layer = {following}),
                     leaving AS (SELECT unnest(ids) AS expert, next_ids FROM both_layers),
                     arriving AS (SELECT unnest(next_ids) AS next_expert FROM both_layers)
                SELECT {layer}, expert, {following}, next_expert, tokens, tokens / n,
                       tokens / n * (SELECT count(*) FROM both_layers) / next_n
                FROM (SELECT expert, next_expert, count(*) AS tokens
                      FROM (SELECT expert, unnest(next_ids) AS next_expert FROM leaving) GROUP BY ALL)
                JOIN (SELECT expert, count(*) AS n FROM leaving GROUP BY ALL) USING (expert)
                JOIN (SELECT next_expert, count(*) AS next_n FROM arriving GROUP BY ALL) USING (next_expert)
                """
            )
        limit = f"LIMIT {int(top)}" if top else ""
        table = db.sql(f"FROM moves ORDER BY tokens * ln(lift) DESC, 1, 2, 4 {limit}").to_arrow_table()
    if not table.num_rows:
        raise CannotAnswer(f"{source.path}: no token is in two neighbouring layers. Give each the same sample numbers.")
    headline = (
        "The clearest path is from expert {expert} of layer {layer} to expert {next_expert} of layer {next_layer}, "
        "which takes {share:.0%} of its tokens, {lift:.2f} times chance."
    )
    return _answer(source, table, headline)


def _answer(source: Source, table: pa.Table, headline: str) -> Report:
    [first] = table.slice(0, 1).to_pylist()
    return source.answer(table, [_LIFT, *layout.token_notes(source)], headline=headline.format(**first))
