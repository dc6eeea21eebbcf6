"""Where a rank's time goes: compute, communication that nothing hides, and standing idle."""

from typing import Literal

from moescope.analysis.report import Report
from moescope.analysis.selection import ALL, Selection
from moescope.analysis.sources.source import Source
from moescope.analysis.timeline.record_choice import device_note, require_gpu

By = Literal["rank", "step", "collective"]

# A row adds to the union of intervals (`added_ns`) what lies past the latest end of the rows that started before it.
# `activity` holds that for whole processes. A selection, single steps, or a rank of several captures need a new sort.
_RECOMPUTED_ACTIVITY = """(
    SELECT * REPLACE (greatest(start_ns - reach, 0) AS idle_ns,
                      greatest(end_ns - greatest(start_ns, category_reach), 0) AS added_ns)
    FROM (SELECT *, max(end_ns) OVER earlier AS reach, CASE
              WHEN class = 'communication' THEN max(CASE WHEN class = 'communication' THEN end_ns END) OVER earlier
              WHEN kind = 'copy' THEN max(CASE WHEN kind = 'copy' THEN end_ns END) OVER earlier
              ELSE max(CASE WHEN class <> 'communication' AND kind IN ('kernel', 'graph') THEN end_ns END) OVER earlier
              END AS category_reach
          FROM activity WINDOW earlier AS (
              PARTITION BY {keys} ORDER BY start_ns ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)))"""
_BREAKDOWN = """
    WITH times AS (
        SELECT {keys}, max(end_ns) - min(start_ns) AS span, span - sum(idle_ns) AS busy,
               sum(added_ns * (class <> 'communication' AND kind IN ('kernel', 'graph'))::INTEGER) AS compute,
               sum(added_ns * (class = 'communication')::INTEGER) AS comm,
               sum(added_ns * (kind = 'copy')::INTEGER) AS copy,
               sum(idle_launch_ns * (idle_ns > 0)::INTEGER) AS launch,
               sum(idle_sync_ns * (idle_ns > 0)::INTEGER) AS sync,
               sum(idle_between_ns * (idle_ns > 0)::INTEGER) AS between_kernels,
               sum(bytes) FILTER (kind = 'copy')
                   / nullif(sum(end_ns - start_ns) FILTER (kind = 'copy' AND bytes IS NOT NULL), 0) AS copy_gb_s
        FROM {rows} WHERE rank IS NOT NULL GROUP BY {keys}),
    waits AS (
        SELECT {keys}, sum(exposed_ns) AS exposed, sum(pipeline_ns) AS pipeline, sum(late_peer_ns) AS late_peer,
               sum(transfer_ns) AS transfer, sum(unknown_ns) AS unknown, {bandwidth} AS comm_gb_s
        FROM collectives GROUP BY {keys})
    SELECT {time_keys}, span / 1e6 AS span_ms, busy / 1e6 AS busy_ms, (span - busy) / 1e6 AS idle_ms,
           compute / 1e6 AS compute_ms, comm / 1e6 AS comm_ms, coalesce(exposed, 0) / 1e6 AS exposed_comm_ms,
           100 * (1 - exposed / nullif(comm, 0)) AS overlap_pct,
           coalesce(launch, 0) / 1e6 AS idle_launch_ms, coalesce(sync, 0) / 1e6 AS idle_sync_ms,
           coalesce(between_kernels, 0) / 1e6 AS idle_between_ms,
           (span - busy - coalesce(launch + sync + between_kernels, 0)) / 1e6 AS idle_unknown_ms,
           coalesce(pipeline, 0) / 1e6 AS exposed_pipeline_ms, coalesce(late_peer, 0) / 1e6 AS exposed_late_peer_ms,
           coalesce(transfer, 0) / 1e6 AS exposed_transfer_ms, coalesce(unknown, 0) / 1e6 AS exposed_unknown_ms,
           comm_gb_s, copy / 1e6 AS copy_ms, copy_gb_s
    FROM times LEFT JOIN waits ON {same} ORDER BY {time_keys}"""

# Bytes per nanosecond are GB/s. Waiting for a peer moves nothing, so it is taken out where it is known.
_BANDWIDTH = "sum(bytes) / nullif(sum(end_ns - start_ns - wait_ns) FILTER (bytes IS NOT NULL), 0)"

_BY_COLLECTIVE = f"""
    SELECT coalesce(collective, name) AS collective, stage, communicator, count(*) AS instances,
           sum(end_ns - start_ns) / 1e6 AS time_ms, sum(exposed_ns) / 1e6 AS exposed_comm_ms,
           sum(pipeline_ns) / 1e6 AS exposed_pipeline_ms, sum(late_peer_ns) / 1e6 AS exposed_late_peer_ms,
           sum(transfer_ns) / 1e6 AS exposed_transfer_ms, sum(unknown_ns) / 1e6 AS exposed_unknown_ms,
           sum(bytes) / 1e6 AS size_mb, {_BANDWIDTH} AS comm_gb_s
    FROM collectives GROUP BY ALL ORDER BY exposed_comm_ms DESC, time_ms DESC"""


def breakdown(source: Source, where: Selection = ALL, by: By = "rank") -> Report:
    """Split each rank's span. Idle time is split by its cause, and so is exposed communication."""
    require_gpu(source)
    notes = [device_note(source)]
    if by == "collective":
        source.require("collectives", "capture a job that runs on several GPUs")
        table = source.query("collectives", _BY_COLLECTIVE, where)
    else:
        keys = ["rank", "step"] if by == "step" else ["rank"]
        recompute = (
            where
            or by == "step"
            or source.query("ranks", "SELECT 1 FROM ranks GROUP BY rank HAVING count(*) > 1").num_rows
        )
        sql = _BREAKDOWN.format(
            rows=_RECOMPUTED_ACTIVITY.format(keys=", ".join(keys)) if recompute else "activity",
            keys=", ".join(keys),
            time_keys=", ".join(f"times.{key}" for key in keys),
            same=" AND ".join(f"times.{key} IS NOT DISTINCT FROM waits.{key}" for key in keys),
            bandwidth=_BANDWIDTH,
        )
        table = source.query(["activity", "collectives"], sql, where)
        if not table.num_rows:
            raise source.lacks("GPU kernels, only copies", "capture a stretch in which the job computes")
        if any(table["idle_unknown_ms"].to_pylist()):
            outside = ", or spent on work outside the selection" if where or by == "step" else ""
            notes.append(f"idle_unknown_ms is idle time before work that has no launch record{outside}.")
    return source.answer(table, notes + peer_notes(source, where))


def peer_notes(source: Source, where: Selection) -> list[str]:
    """What is not known about who took part in the collectives."""
    missing, guessed = source.query(
        "collectives", f"""
        SELECT count(*) FILTER (NOT complete AND NOT pipeline) AS missing,
               count(*) FILTER (members > 2 AND communicator IS NULL AND stage IS NULL) AS guessed
        FROM collectives WHERE {where.condition()}"""
    ).to_pylist()[0].values()  # fmt: skip
    notes = []
    if missing:
        notes.append(
            f"{missing:,} communication kernel(s) have peers that are not in the capture. What is not seen to be a "
            "wait for a late peer is unknown, and counts in the bandwidth. Capture every rank to tell them apart."
        )
    if guessed:
        notes.append("The trace names no communicators, so like kernels that end together are taken as one collective.")
    return notes
