"""The pipeline's schedule as it ran: when each rank worked on which microbatch, and when it stood waiting."""

from itertools import pairwise

from moescope.analysis.report import Report
from moescope.analysis.selection import ALL, Selection
from moescope.analysis.sources.source import Source
from moescope.analysis.step.bubble import pipeline_waits
from moescope.analysis.timeline.record_choice import uses_timing
from moescope.analysis.timeline.stages import BUBBLE
from moescope.analysis.timeline.window import CRITICAL_LANE, pieces
from moescope.instrumentation.labels import COMM_STAGES

_PASSES = """
    WITH work AS (
        SELECT * REPLACE (coalesce(layer, CASE stage WHEN 'head' THEN 32767 ELSE 0 END) AS layer) FROM ({work})),
    passes AS (
        SELECT step, rank, microbatch, len(list_filter($starts::INTEGER[], lambda first: first <= layer)) AS chunk,
               phase, min(start_ns) AS start_ns, max(end_ns) AS end_ns
        FROM work GROUP BY step, rank, microbatch, chunk, phase
        -- Weight gradients that were not delayed are part of their backward pass.
        QUALIFY phase <> 'w' OR min(start_ns) >= coalesce(max(CASE phase WHEN 'b' THEN max(end_ns) END)
                                                          OVER (PARTITION BY step, rank, microbatch, chunk), 0))
    SELECT step, rank, microbatch, chunk, phase, (start_ns - min(start_ns) OVER ()) / 1e6 AS start_ms,
           (end_ns - min(start_ns) OVER ()) / 1e6 AS end_ms
    FROM (FROM passes {waits}) ORDER BY rank, start_ns"""
_WAITS = f"UNION ALL SELECT step, rank, microbatch, NULL, '{BUBBLE}', start_ns, end_ns FROM ({{}})"


def schedule(source: Source, where: Selection = ALL) -> Report:
    """A row for each forward (f), backward (b) and delayed weight gradient (w) of a chunk, and for each bubble."""
    rows, notes = pieces(source, where)
    work = f"""
        FROM ({rows}) WHERE microbatch IS NOT NULL AND phase IS NOT NULL AND stage NOT IN {(*COMM_STAGES, "gc")}
        AND lane <> '{CRITICAL_LANE}'"""
    layers = source.query(
        rows.tables,
        f"SELECT layer, list(DISTINCT rank ORDER BY rank) AS ranks, min(step) AS step FROM ({work}) "
        "WHERE layer IS NOT NULL GROUP BY layer ORDER BY layer",
        where,
    ).to_pylist()
    if not layers:
        raise source.lacks(
            "microbatch and layer labels", "train with moescope, or give `Recorder.stage` the layer and the microbatch"
        )
    config = source.config
    if config and (layers[0]["step"] or 0) >= source.segments[-1].first_step:
        # Two chunks of DualPipeV follow each other on one rank, so only the config can separate them.
        starts = [chunk.start for chunk in config.chunks[1:]]
    else:
        starts = [later["layer"] for earlier, later in pairwise(layers) if earlier["ranks"] != later["ranks"]]
    waits = ""
    if (timed := uses_timing(source, where)) or source.on_gpu:
        waits = _WAITS.format(pipeline_waits(source, where, "timing" if timed else "capture"))
    notes.append("A pass lasts from its first stage's start to its last one's end, waits for the all-to-all included.")
    return source.report(rows.tables, _PASSES.format(work=work, waits=waits), where, notes, starts=starts)
