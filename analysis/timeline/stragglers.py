"""Which rank reaches each collective last, and what each rank costs the step."""

from typing import Literal

import pyarrow as pa

from moescope.analysis.costs.model import CostModel
from moescope.analysis.costs.ranks import rank_costs
from moescope.analysis.report import Report
from moescope.analysis.selection import ALL, Selection, ranks_text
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
    meets = graph.pieces.meets[waits.pieces]
    transfers = graph.pieces[waits.pieces[meets]]
    members = graph.labels(transfers) | transfers.columns("meeting", "start")
    members["collective"] = text_column(graph.collectives or graph.names, transfers.name)
    members |= {name: getattr(waits, name)[meets] for name in ("in_pipeline", "peer_ns", "late_ns")}
    if not query(f"FROM members WHERE {where.condition(['layer'])} LIMIT 1", members=members).num_rows:
        chosen = " in the selection" if where else ""
        raise source.lacks(f"collectives seen on two ranks{chosen}", "record or capture every rank of a parallel job")

    costs = step.derived(rank_costs)
    ranks = {"rank": graph.ranks.astype("int32"), "per_step_ms": costs[graph.ranks]}
    ranks["clock_offset_ms"] = graph.layout.clock_offset_ns[graph.ranks] / 1e6
    sql = _MEETINGS.format(layers=where.condition(["layer"]))
    sql += _BY_RANK.format(steps=len(step.times.step)) if by == "rank" else _BY_COLLECTIVE
    order = "cost_ms DESC, others_wait_ms DESC, " + ("rank" if by == "rank" else "step, layer")
    table = query(f"FROM ({sql}) WHERE {where.condition(['rank'])} ORDER BY {order}", members=members, ranks=ranks)

    doubt = step.derived(CostModel).devices.doubt
    notes = [doubt] if doubt else []
    notes += [*step.replay_notes, "others_wait_ms is all waiting for a rank, also where it only passes a delay on."]
    headline = _costliest_rank(step, where, table) if by == "rank" else _costliest_collective(table)
    return source.answer(table.slice(0, top or None), notes, headline=headline)


def _costliest_rank(step: Step, where: Selection, ranks: pa.Table) -> str:
    (first,) = ranks.slice(0, 1).to_pylist()
    among = " of the selected ranks" if where.rank is not None else ""
    costs = "costs" if len(ranks) == 1 else f"costs most{among}:"
    headline = f"Rank {first['rank']} {costs} {first['per_step_ms']:,.1f} ms {step.period}."
    slow = sorted(step.derived(CostModel).devices.slow_ranks)
    if not slow:
        return f"{headline} No device is shown to be slower than its peers."
    return f"{headline} Slow over equal work: {ranks_text(slow)}."


def _costliest_collective(collectives: pa.Table) -> str:
    if not len(collectives):
        return "No collective waited for the selected ranks."
    (first,) = collectives.slice(0, 1).to_pylist()
    name = first["stage"] or first["collective"] or "a collective"
    when = "" if first["step"] is None else f" in step {first['step']}"
    return (
        f"The costliest wait is for rank {first['rank']}, which reaches {name}{when} {first['late_ms']:,.1f} ms late: "
        f"the others' compute stands still for {first['cost_ms']:,.1f} ms in all."
    )
