"""Where a rank's time goes: compute, communication that nothing hides, and standing idle."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Literal

import numpy as np
import pyarrow as pa

from moescope.analysis.report import Report, counted
from moescope.analysis.selection import ALL, Selection, spans_text
from moescope.analysis.sources.source import Source
from moescope.analysis.step.times import CAPTURE_HINT, capture_times

if TYPE_CHECKING:  # The step's graph and its costs take a tenth of a second to import, and only `host` needs them.
    from moescope.analysis.step.step import Step

By = Literal["rank", "step", "collective", "host"]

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

_UNSURE = """
    SELECT count(*) FILTER (NOT complete AND NOT pipeline) AS missing,
           count(*) FILTER (members > 2 AND communicator IS NULL AND stage IS NULL) AS guessed
    FROM collectives WHERE {selected}"""
_STEPS_LIE_APART = "SELECT count(DISTINCT step) <= max(step) - min(step) FROM steps"
_BY_COLLECTIVE = f"""
    SELECT coalesce(collective, name) AS collective, stage, communicator, count(*) AS instances,
           sum(end_ns - start_ns) / 1e6 AS time_ms, sum(exposed_ns) / 1e6 AS exposed_comm_ms,
           sum(pipeline_ns) / 1e6 AS exposed_pipeline_ms, sum(late_peer_ns) / 1e6 AS exposed_late_peer_ms,
           sum(transfer_ns) / 1e6 AS exposed_transfer_ms, sum(unknown_ns) / 1e6 AS exposed_unknown_ms,
           sum(bytes) / 1e6 AS size_mb, {_BANDWIDTH} AS comm_gb_s
    FROM collectives GROUP BY ALL ORDER BY exposed_comm_ms DESC, time_ms DESC"""


def breakdown(source: Source, where: Selection = ALL, by: By = "rank") -> Report:
    """Split each rank's span. Idle time is split by its cause, and so is exposed communication."""
    if not source.on_gpu:
        from moescope.analysis.step.step import times_stages

        instead = ". For this run, ask `stages` or `stragglers`, which need no GPU" if times_stages(source) else ""
        raise source.lacks("GPU kernels", CAPTURE_HINT + instead)
    if by == "host":
        from moescope.analysis.step.step import Step

        return host_breakdown(Step.of(source, where, "capture").require(where), where)
    notes = [f"Measured on {source.device}."]
    # The time between captures of steps that lie apart is not idle time.
    if where.step is None and by != "step" and source.row("steps", _STEPS_LIE_APART)[0]:
        times = capture_times(source)
        if times.is_steady.any():
            where = replace(where, step=spans_text(times.judged().step.tolist()))
            notes = [*times.judged().notes, *notes]
    if by == "collective":
        source.require("collectives", "capture a job that runs on several GPUs")
        table = source.query("collectives", _BY_COLLECTIVE, where)
        first = table.slice(0, 1).to_pylist()[0]
        headline = f"Most exposed is {first['collective'][:70]}: {first['exposed_comm_ms']:,.1f} ms over all ranks."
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
        total = {name: sum(table[f"{name}_ms"].to_pylist()) for name in ("span", "compute", "exposed_comm", "idle")}
        compute, exposed, idle = (total[name] / (total["span"] or 1) for name in list(total)[1:])
        headline = f"The GPU computes {compute:.0%} of the time, only communicates {exposed:.0%}, and idles {idle:.0%}."
    return source.answer(table, peer_notes(source, where) + notes, headline=headline)


def host_breakdown(step: Step, where: Selection) -> Report:
    """What the time of the mean selected rank's host went to, apart from its waits for the GPU."""
    from moescope.analysis.costs.host import idle_ns
    from moescope.analysis.costs.model import CostModel

    graph, rows = step.graph, []
    ranks = [rank for rank in graph.ranks.tolist() if where.holds("rank", rank)]
    for doing, share in step.derived(CostModel).host._asdict().items():
        if share is not None:
            share = share.only(np.isin(graph.pieces.rank[share.pieces], ranks) & (share.total > 0))
            sums = np.array([share.total.sum(), idle_ns(step, share).sum()])
            rows.append((doing, *step.per_step_ms(sums) / len(ranks), len(share.pieces)))
    if not rows:
        raise step.source.lacks("launch records", CAPTURE_HINT)
    rows.sort(key=lambda row: row[1], reverse=True)
    table = pa.table(list(zip(*rows, strict=True)), names=["doing", "per_step_ms", "gpu_idle_ms", "instances"])
    headline = f"The largest part of the host's time is {rows[0][0]}: {rows[0][1]:,.1f} ms {step.period}."
    return step.source.answer(table, step.notes, headline=headline)


def peer_notes(source: Source, where: Selection) -> list[str]:
    """What is not known about who took part in the collectives."""
    missing, guessed = source.row("collectives", _UNSURE.format(selected=where.condition()))
    notes = []
    if missing:
        notes.append(
            f"There are peers that are not in the capture, for {counted(missing, 'kernel')}. What is not seen to be a "
            "wait for a late peer is unknown, and counts in the bandwidth. Capture every rank to tell them apart."
        )
    if guessed:
        notes.append("The trace names no communicators, so like kernels that end together are taken as one collective.")
    return notes
