"""Which rank reaches each collective last, and what that costs the others."""

from typing import Literal

from moescope.analysis.report import Report
from moescope.analysis.selection import ALL, Selection
from moescope.analysis.sources.source import Source
from moescope.analysis.timeline.basis import device_note, mesh_by_step, require_gpu, timing_note, uses_timing
from moescope.analysis.timeline.breakdown import peer_notes

By = Literal["rank", "collective"]

# Both give a row for each member of each collective: who came last, how long this member waited for it, and how much
# of that wait no compute covered.
_FROM_CAPTURE = """
    SELECT match, rank, step, microbatch, layer, stage, phase, collective, last_rank, wait_ns,
           CASE WHEN pipeline THEN least(wait_ns, exposed_ns) ELSE late_peer_ns END AS cost_ns
    FROM collectives WHERE members > 1"""
_FROM_TIMING = """
    WITH placed AS (FROM timing ASOF JOIN ({mesh}) mesh ON step >= first_step),
    arrivals AS (
        SELECT *, CASE WHEN stage IN ('dispatch', 'combine') THEN rank // ep ELSE rank // (dp * cp * ep) END AS team,
               row_number() OVER (PARTITION BY step, rank, microbatch, layer, stage, phase ORDER BY start_ns) AS turn
        FROM placed WHERE stage IN ('dispatch', 'combine', 'gather_params', 'reduce_grads'))
    SELECT hash(step, microbatch, layer, stage, phase, team, turn) AS match, rank, step, microbatch, layer, stage,
           phase, stage AS collective, arg_max(rank, start_ns) OVER members AS last_rank,
           least(max(start_ns) OVER members, end_ns) - start_ns AS wait_ns,
           -- Compute stands blocked through the end of the stage, so only a wait that reaches in there costs.
           greatest(start_ns + wait_ns - greatest(end_ns - blocked_ns, start_ns), 0) AS cost_ns
    FROM arrivals WINDOW members AS (PARTITION BY step, microbatch, layer, stage, phase, team, turn)
    QUALIFY count(*) OVER members > 1
    -- All ranks of a pipeline stand in its bubble. The one that waits least sets the pace, and is blamed for the rest.
    UNION ALL SELECT hash(step, line), rank, step, NULL, NULL, 'pipeline', NULL, 'pipeline',
           arg_min(rank, blocked) OVER members, blocked - min(blocked) OVER members AS extra, extra
    FROM (SELECT step, rank, rank % (dp * cp * ep) AS line, sum(blocked_ns) AS blocked
          FROM placed WHERE stage = 'pipeline' GROUP BY ALL)
    WINDOW members AS (PARTITION BY step, line) QUALIFY count(*) OVER members > 1"""

_BY_RANK = """
    WITH waits AS ({waits}),
    caused AS (SELECT last_rank AS rank, count(DISTINCT match) FILTER (wait_ns > 0) AS times_last, sum(wait_ns) AS wait,
                      sum(cost_ns) AS cost, sum(cost_ns / others) AS delay
               FROM (SELECT *, count(*) OVER (PARTITION BY match) - 1 AS others FROM waits) GROUP BY ALL),
    own AS (SELECT rank, count(*) AS collectives, sum(cost_ns) AS lost, greatest(count(DISTINCT step), 1) AS steps
            FROM waits GROUP BY ALL)
    SELECT rank, collectives, coalesce(times_last, 0) AS times_last, coalesce(wait, 0) / 1e6 AS others_wait_ms,
           coalesce(cost, 0) / 1e6 AS cost_ms, coalesce(delay, 0) / steps / 1e6 AS per_step_ms,
           lost / 1e6 AS own_wait_ms, {offset} AS clock_offset_ms
    FROM own LEFT JOIN caused USING (rank) WHERE {ranks} ORDER BY cost_ms DESC, others_wait_ms DESC, rank"""
_BY_COLLECTIVE = """
    FROM (SELECT min(step) AS step, min(microbatch) AS microbatch, min(layer) AS layer, min(stage) AS stage,
                 min(phase) AS phase, min(collective) AS collective, count(*) AS members, min(last_rank) AS rank,
                 max(wait_ns) / 1e6 AS late_ms, sum(wait_ns) / 1e6 AS others_wait_ms, sum(cost_ns) / 1e6 AS cost_ms
          FROM ({waits}) GROUP BY match)
    WHERE {ranks} ORDER BY cost_ms DESC, others_wait_ms DESC, step, layer"""


def stragglers(source: Source, where: Selection = ALL, by: By = "rank", top: int = 0) -> Report:
    """`cost_ms` is the others' waiting that no compute hid, summed over them. `--rank` picks the ranks to blame."""
    peers = Selection(step=where.step, layer=where.layer)
    if uses_timing(source, where):
        waits, notes, offset = _FROM_TIMING.format(mesh=mesh_by_step(source)), [timing_note(source)], "NULL::DOUBLE"
        tables = ["timing"]
    else:
        require_gpu(source)
        source.require("collectives", "capture a job that runs on several GPUs")
        waits, notes = _FROM_CAPTURE, [device_note(source), *peer_notes(source, peers), *_clock_notes(source)]
        offset = "(SELECT any_value(offset_ns) / 1e6 FROM clocks WHERE clocks.rank = own.rank)"
        tables = ["collectives", "clocks"]
    sql = (_BY_RANK if by == "rank" else _BY_COLLECTIVE).format(
        waits=waits, offset=offset, ranks=where.condition(["rank"])
    )
    table = source.query(tables, f"{sql} {f'LIMIT {top}' if top else ''}", peers)
    if not table.num_rows:
        chosen = f" with {where}" if where else ""
        raise source.lacks(f"collectives seen on two ranks{chosen}", "record or capture every rank of a parallel job")
    unhidden = "cost_ms and own_wait_ms count" if by == "rank" else "cost_ms counts"
    notes.append(f"others_wait_ms is all waiting for the rank, and {unhidden} only waiting that no compute hid.")
    return source.answer(table, notes)


def _clock_notes(source: Source) -> list[str]:
    clocks = source.query(
        "clocks", "SELECT rank, offset_ns, aligned FROM clocks ORDER BY abs(offset_ns) DESC"
    ).to_pylist()
    notes = []
    if clocks[0]["offset_ns"]:
        notes.append(
            f"Clocks were aligned by collectives that end together; rank {clocks[0]['rank']}'s was moved most, "
            f"by {clocks[0]['offset_ns'] / 1e6:,.3f} ms."
        )
    if apart := sorted(clock["rank"] for clock in clocks if not clock["aligned"]):
        notes.append(
            f"{len(apart)} rank(s), from {apart[0]}, share no collective with the first, and keep their clocks."
        )
    return notes
