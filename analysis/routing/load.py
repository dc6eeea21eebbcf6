"""How evenly tokens are spread over experts."""

from dataclasses import replace
from typing import Any, Literal

import pyarrow as pa
import pyarrow.compute as pc

from moescope.analysis.report import Note, Report
from moescope.analysis.routing.counts import balance, by_key, counts
from moescope.analysis.selection import ALL, Selection, named
from moescope.analysis.sources import layout
from moescope.analysis.sources.readers.run import placement_table
from moescope.analysis.sources.source import Source
from moescope.planning.errors import CannotAnswer

NEARLY_ALL = 0.99

By = Literal["layer", "expert", "rank", "step", "domain"]


def expert_load(
    source: Source, where: Selection = ALL, by: By = "layer", buckets: int = 200, ep: int | None = None
) -> Report:
    """Each layer's balance: whole, by step or by domain. Or the assignments of each of its experts or ranks."""
    experts = layout.sizes(source).experts
    if by == "rank":
        return _by_rank(source, where, ep)
    if by == "domain":
        layout.require_tokens(source, where, "domain")
        sql = f"SELECT domain, layer, {balance(experts)} FROM ({by_key('domain')}) GROUP BY ALL ORDER BY domain, layer"
        table = source.query("routing", sql, where)
        return source.answer(table, layout.token_notes(source), headline=least_even(table))
    load = counts(source, where, buckets if by == "step" else 1)
    if by == "step":
        sql = f"""
            SELECT min(step) AS step, max(last_step) AS last_step, layer, {balance(experts)} FROM ({load.query})
            GROUP BY (step - {load.origin}) // {load.width}, layer ORDER BY step, layer"""
        table = source.query(load.query.tables, sql, where)
        return source.answer(table, load.notes, headline=least_even(table))
    sql = f"SELECT layer, {balance(experts)} FROM counted GROUP BY layer ORDER BY layer"
    if by == "expert":
        sql = f"""
            SELECT layer, expert::SMALLINT AS expert, coalesce(n, 0) AS assignments,
                   assignments * {experts} / nullif(total, 0) AS load_ratio
            FROM (SELECT layer, sum(n) AS total FROM counted GROUP BY layer)
            CROSS JOIN range({experts}) experts(expert) LEFT JOIN counted USING (layer, expert)
            ORDER BY layer, expert"""
    with source.open(load.query.tables, where) as db:
        db.execute(f"CREATE TEMP TABLE counted AS {load.query}")
        table = db.sql(sql).to_arrow_table()
        always = db.sql(
            f"""SELECT layer, list(expert::VARCHAR ORDER BY expert), min(n / tokens) FROM counted
                WHERE n >= {NEARLY_ALL} * tokens AND tokens >= {experts}
                GROUP BY layer HAVING count(*) < {experts} ORDER BY layer"""
        ).fetchall()
    return source.answer(table, [*_taking_every_token(always), *load.notes], headline=least_even(table))


def least_even(table: pa.Table) -> str:
    """A headline for rows of one expert's load, or of one layer's balance, which may be of a domain or some steps."""
    if not (row := highest(table, "load_ratio" if "expert" in table.column_names else "max_vio")):
        return "No token of the selection went to an expert."
    if "expert" in row:
        return "Expert {expert} of layer {layer} is the busiest, at {load_ratio:.2f} times the mean.".format(**row)
    scope = f" on {row['domain']}" if "domain" in row else ""
    if "step" in row:
        scope = f" in {named('step', range(row['step'], row['last_step'] + 1))}"
    ratio = row["max_vio"] + 1
    return f"Layer {row['layer']}{scope} is the least even: its busiest expert takes {ratio:.2f} times the mean."


def highest(table: pa.Table, column: str) -> dict[str, Any] | None:
    return next(iter(table.filter(pc.equal(table[column], pc.max(table[column]))).slice(0, 1).to_pylist()), None)


def _taking_every_token(rows: list[tuple[int, list[str], float]]) -> list[str]:
    if not rows:
        return []
    names = [f"{'experts' if ids[1:] else 'expert'} {', '.join(ids)} of layer {layer}" for layer, ids, _ in rows]
    shown = names if len(names) <= 4 else [*names[:3], f"some of {len(names) - 3} more layers"]
    subject = " and ".join(shown).capitalize()
    least = min(share for _, _, share in rows)
    tokens = "every token" if least >= 1 else f"nearly every token ({int(1000 * least) / 10}% or more)"
    verb = "takes" if sum(len(ids) for _, ids, _ in rows) == 1 else "each take"
    return [f"{subject} {verb} {tokens}, as a shared expert would."]


def _by_rank(source: Source, where: Selection, ep: int | None) -> Report:
    """What each rank's experts received. Here --rank selects the rank that holds them."""
    size = layout.sizes(source)
    spans = layout.placements(source, ep)
    if not spans:
        raise CannotAnswer(Note(f"{source.path} does not say which rank held which expert.", "ep", layout.NAME_EP))
    # Under another ep than the job's, its groups mean nothing: they are pooled into one.
    as_run = layout.is_as_run(source, spans)
    tp = layout.rank_stride(source) if as_run else "1"
    base = f"ep_group // {tp} * ep * {tp} + ep_group % {tp}" if ep is None or as_run else "0"
    steps, notes = layout.latest_sampled(source, replace(where, rank=None))
    tables, moves = ["dispatch"], ""
    if as_run and source.has("copies"):
        tables += layout.MOVES.tables
        moves = f"""UNION ALL SELECT layer, {base}, {tp}, ep, ep_rank, n
                    FROM ({layout.MOVES}) SEMI JOIN sent USING (step, layer, ep_group)"""
    sampled = ", on sampled steps" if source.run else ""
    copies = " and copies" if moves else ""
    notes.insert(0, f"A rank's assignments are the real ones that its experts{copies} served{sampled}.")
    table = source.query(
        tables,
        f"""
        WITH sent AS (SELECT step, layer, ep_group, expert, sum(assignments) AS n
                      FROM dispatch WHERE {steps} GROUP BY ALL),
             holders AS ({placement_table(spans, size.layers, size.experts)}),
             served AS (SELECT layer, {base} AS base, {tp} AS tp, ep, ep_rank, sum(n) AS n
                        FROM sent JOIN holders USING (layer, expert) WHERE step BETWEEN first_step AND last_step
                        GROUP BY ALL {moves}),
             members AS (SELECT DISTINCT layer, base + tp * unnest(range(ep)) AS rank FROM served)
        FROM (SELECT layer, rank, coalesce(sum(n), 0)::BIGINT AS assignments,
                     assignments / avg(assignments) OVER (PARTITION BY layer) AS load_ratio
              FROM members LEFT JOIN (SELECT layer, base + tp * ep_rank AS rank, n FROM served) USING (layer, rank)
              GROUP BY layer, rank)
        WHERE {where.condition(["rank"])} ORDER BY layer, rank
        """,
        replace(where, rank=None),
    )
    if not (row := highest(table, "load_ratio")):
        raise CannotAnswer(Note(f"{source.path}: no selected rank holds experts.", "rank", "Choose another with {}."))
    verb = "takes" if ep is None or as_run else f"would take, at ep {ep},"
    headline = f"Rank {row['rank']} {verb} the most: {row['load_ratio']:.2f} times the mean in layer {row['layer']}."
    return source.answer(table, notes, headline=headline)
