"""Which rank reaches each collective last, and what each rank costs the step."""

from typing import Literal

import numpy as np

from moescope.analysis.costs.model import CostModel
from moescope.analysis.costs.ranks import rank_costs
from moescope.analysis.report import Report
from moescope.analysis.selection import ALL, Selection, spans_text
from moescope.analysis.sources.source import Source
from moescope.analysis.step.pieces import query, text_column
from moescope.analysis.step.step import Step

By = Literal["rank", "collective"]
_MEETINGS = """
    WITH chosen AS (FROM members WHERE meeting IN (SELECT meeting FROM members WHERE {layers})),
    meetings AS (
        SELECT arg_max(struct_pack(step, microbatch, layer, stage, phase, collective, rank, in_pipeline), start)
                   AS last,
               count(*) AS members, max(peer_ns) AS late_ns, sum(peer_ns) AS wait_ns, sum(late_ns) AS exposed_ns
        FROM chosen GROUP BY meeting)"""
_BY_COLLECTIVE = """
    SELECT last.step, last.microbatch, last.layer, last.stage, last.phase, last.collective, members, last.rank,
           late_ns / 1e6 AS late_ms, wait_ns / 1e6 AS others_wait_ms, exposed_ns / 1e6 AS cost_ms
    FROM meetings"""
# A receive that is posted early waits for its send by design, which makes nobody late.
_BY_RANK = """,
    waited_for AS (
        SELECT last.rank, CASE WHEN last.in_pipeline THEN exposed_ns ELSE wait_ns END AS ns FROM meetings)
    SELECT rank, coalesce(collectives, 0) AS collectives, coalesce(times_last, 0) AS times_last,
           coalesce(others_wait_ns, 0) / 1e6 AS others_wait_ms, per_step_ms * {steps} AS cost_ms, per_step_ms,
           coalesce(own_wait_ns, 0) / 1e6 AS own_wait_ms, clock_offset_ms
    FROM ranks
    LEFT JOIN (SELECT rank, count(*) AS collectives, sum(late_ns) AS own_wait_ns FROM chosen GROUP BY rank) USING (rank)
    LEFT JOIN (SELECT rank, count(*) FILTER (ns > 0) AS times_last, sum(ns) AS others_wait_ns FROM waited_for
               GROUP BY rank) USING (rank)"""


def stragglers(source: Source, where: Selection = ALL, by: By = "rank", top: int = 0) -> Report:
    """A rank's cost is the replay's gain when it keeps its peers' pace. `--rank` picks the ranks to blame."""
    step = Step.of(source, where).require(where)
    graph, waits = step.graph, step.waits
    meets = graph.wiring.group[waits.pieces] >= 0
    rows = waits.pieces[meets]
    members = graph.labels(rows) | {
        "meeting": graph.wiring.group[rows],
        "collective": text_column(graph.collectives or graph.names, graph.pieces.name[rows]),
        "start": graph.pieces.start[rows],
    }
    members |= {name: getattr(waits, name)[meets] for name in ("in_pipeline", "peer_ns", "late_ns")}
    if not query(f"FROM members WHERE {where.condition(['layer'])} LIMIT 1", members=members).num_rows:
        chosen = f" with {where}" if where else ""
        raise source.lacks(f"collectives seen on two ranks{chosen}", "record or capture every rank of a parallel job")

    costs = step.derived(rank_costs)
    ranks = {"rank": graph.ranks.astype(np.int32), "per_step_ms": costs[graph.ranks]}
    ranks["clock_offset_ms"] = graph.layout.clock_offset_ns[graph.ranks] / 1e6
    sql = _MEETINGS.format(layers=where.condition(["layer"]))
    sql += _BY_RANK.format(steps=len(step.times.step)) if by == "rank" else _BY_COLLECTIVE
    order = "cost_ms DESC, others_wait_ms DESC, " + ("rank" if by == "rank" else "step, layer")
    limit = f"LIMIT {top}" if top else ""
    sql = f"FROM ({sql}) WHERE {where.condition(['rank'])} ORDER BY {order} {limit}"

    costliest = max((rank for rank in graph.ranks.tolist() if where.holds("rank", rank)), key=costs.__getitem__)
    devices = step.derived(CostModel).devices
    slow = f"Slow: {spans_text((slow.rank for slow in devices.slow), most=6)}." if devices.slow else "No rank is slow."
    among = f" of ranks {where.rank}" if where.rank is not None else ""
    headline = f"Rank {costliest} costs most{among}: {costs[costliest]:,.1f} ms {step.period}. {slow}"
    notes = [devices.doubt] if devices.doubt else []
    notes += [*step.replay_notes, "others_wait_ms is all waiting for a rank, also where it only passes a delay on."]
    return source.answer(query(sql, members=members, ranks=ranks), notes, headline=headline)
