"""How evenly tokens are spread over experts."""

from dataclasses import replace
from typing import Literal

from moescope.analysis.report import Report
from moescope.analysis.routing.counts import balance, by_key, counts
from moescope.analysis.selection import ALL, Selection
from moescope.analysis.sources import layout
from moescope.analysis.sources.readers.run import placement_table
from moescope.analysis.sources.source import Source
from moescope.planning.errors import CannotAnswer

By = Literal["layer", "expert", "rank", "step", "domain"]


def expert_load(
    source: Source, where: Selection = ALL, by: By = "layer", buckets: int = 200, ep: int | None = None
) -> Report:
    """Each layer's balance: whole, by step or by domain. Or the assignments of each of its experts or ranks."""
    experts = layout.sizes(source).experts
    if by == "rank":
        return _by_rank(source, where, ep)
    if by == "domain":
        layout.require_tokens(source, where, "domain", "train on a corpus with domains, or give the recorder `domains`")
        sql = f"SELECT domain, layer, {balance(experts)} FROM ({by_key('domain')}) GROUP BY ALL ORDER BY domain, layer"
        return source.report("routing", sql, where, layout.token_notes(source))
    counted = counts(source, where, buckets if by == "step" else 1)
    match by:
        case "layer":
            sql = f"SELECT layer, {balance(experts)} FROM ({counted.query}) GROUP BY layer ORDER BY layer"
        case "step":
            sql = f"""
                SELECT min(step) AS step, max(last_step) AS last_step, layer, {balance(experts)} FROM ({counted.query})
                GROUP BY (step - {counted.origin}) // {counted.width}, layer ORDER BY step, layer"""
        case "expert":
            sql = f"""
                WITH counted AS MATERIALIZED ({counted.query})
                SELECT layer, expert::SMALLINT AS expert, coalesce(n, 0) AS assignments,
                       assignments * {experts} / nullif(total, 0) AS load_ratio
                FROM (SELECT layer, sum(n) AS total FROM counted GROUP BY layer)
                CROSS JOIN range({experts}) experts(expert) LEFT JOIN counted USING (layer, expert)
                ORDER BY layer, expert"""
    return source.report(counted.query.tables, sql, where, counted.notes)


def _by_rank(source: Source, where: Selection, ep: int | None) -> Report:
    """What each rank's experts received. Here --rank selects the rank that holds them."""
    spans = layout.placements(source, ep)
    if not spans:
        raise CannotAnswer(f"{source.path} does not say which rank held which expert. Name a group's size with --ep.")
    # Under another ep than the job's, its groups mean nothing: they are pooled into one.
    as_run = layout.is_as_run(source, spans)
    tp = layout.rank_stride(source) if as_run else "1"
    base = f"ep_group // {tp} * ep * {tp} + ep_group % {tp}" if ep is None or as_run else "0"
    steps, notes = layout.latest_sampled(source, replace(where, rank=None))
    tables, moves = ["dispatch"], ""
    if as_run and layout.has_copies(source):
        tables += layout.MOVES.tables
        moves = f"""UNION ALL SELECT layer, {base}, {tp}, ep, ep_rank, n
                    FROM ({layout.MOVES}) SEMI JOIN sent USING (step, layer, ep_group)"""
    sampled = ", on sampled steps" if source.run else ""
    notes.insert(0, f"A rank's assignments are those that its experts{' and copies' if moves else ''} served{sampled}.")
    report = source.report(
        tables,
        f"""
        WITH sent AS (SELECT step, layer, ep_group, expert, sum(assignments) AS n
                      FROM dispatch WHERE {steps} GROUP BY ALL),
             holders AS ({placement_table(spans, layout.sizes(source))}),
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
        notes,
    )
    if not report.table.num_rows:
        raise CannotAnswer(f"{source.path}: {where} selects no rank that holds experts. Leave out --rank.")
    return report
