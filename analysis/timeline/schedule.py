"""The pipeline's schedule as it ran: when each rank worked on which microbatch, and when it stood waiting."""

from itertools import pairwise

from moescope.analysis.report import Report, counted
from moescope.analysis.selection import ALL, Selection
from moescope.analysis.sources.database import literal
from moescope.analysis.sources.source import Source
from moescope.analysis.step.pieces import query
from moescope.analysis.timeline.stages import BUBBLE, stage_work

_IN_PASS = "kind = 'compute' AND microbatch IS NOT NULL AND phase IS NOT NULL"
_HOLDERS = f"""
    SELECT layer, list(DISTINCT rank ORDER BY rank) AS ranks, min(step) AS step FROM work
    WHERE {_IN_PASS} AND layer IS NOT NULL GROUP BY layer ORDER BY layer"""
_PASSES = f"""
    WITH passes AS (
        SELECT step, rank, microbatch,
               len(list_filter({{starts}}::INTEGER[],
                   lambda first: first <= coalesce(layer, CASE stage WHEN 'head' THEN 32767 ELSE 0 END))) AS chunk,
               phase, min(start_ns) AS start_ns, max(end_ns) AS end_ns
        FROM work WHERE {_IN_PASS} GROUP BY step, rank, microbatch, chunk, phase
        -- Weight gradients that were not delayed are part of their backward pass.
        QUALIFY phase <> 'w' OR min(start_ns) >= coalesce(max(CASE phase WHEN 'b' THEN max(end_ns) END)
                                                          OVER (PARTITION BY step, rank, microbatch, chunk), 0)),
    waits AS (
        SELECT step, rank, microbatch, NULL, '{BUBBLE}', start_ns, end_ns FROM work WHERE stage = '{BUBBLE}'
        UNION ALL SELECT step, rank, microbatch, NULL, 'wait', end_ns - coalesce(exposed_ns, adds_ns),
                         end_ns - coalesce(exposed_ns, adds_ns) + adds_ns
        FROM work WHERE stage = 'pipeline' AND adds_ns > 0)
    SELECT step, rank, microbatch, chunk, phase, (start_ns - min(start_ns) OVER ()) / 1e6 AS start_ms,
           (end_ns - min(start_ns) OVER ()) / 1e6 AS end_ms
    FROM (FROM passes UNION ALL FROM waits) ORDER BY rank, start_ns"""
_LONGEST_WAIT = f"""
    SELECT rank, sum(end_ms - start_ms) AS ms, coalesce(sum(end_ms - start_ms) FILTER (phase = '{BUBBLE}'), 0) AS bubble
    FROM passes WHERE phase IN ('{BUBBLE}', 'wait') GROUP BY rank ORDER BY ms DESC, rank LIMIT 1"""


def schedule(source: Source, where: Selection = ALL) -> Report:
    """A row for each forward (f), backward (b) and delayed weight gradient (w) of a chunk, and for each wait."""
    work, notes = stage_work(source, where)
    layers = query(_HOLDERS, work=work).to_pylist()
    if not layers:
        raise source.lacks("microbatch and layer labels", "give `Recorder.stage` the layer and the microbatch")
    config = source.config
    if config and (layers[0]["step"] or 0) >= source.segments[-1].first_step:
        # Two chunks of DualPipeV follow each other on one rank, so only the config can separate them.
        starts = [chunk.start for chunk in config.chunks[1:]]
    else:
        starts = [later["layer"] for earlier, later in pairwise(layers) if earlier["ranks"] != later["ranks"]]
    table, headline = query(_PASSES.format(starts=literal(starts)), work=work), "No rank waits for the pipeline."
    ranks = len(table["rank"].unique())
    for row in query(_LONGEST_WAIT, passes=table).to_pylist():
        waited = f"{row['ms']:,.1f} ms in all, of which {row['bubble']:,.1f} are the bubble"
        headline = f"Of {counted(ranks, 'rank')}, rank {row['rank']} waits longest for the pipeline: {waited}."
    note = "A pass lasts from its first stage's start to its last one's end. A `wait` is for a slower or later stage."
    return source.answer(table, [*notes, note], headline=headline)
