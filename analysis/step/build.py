"""Build and keep a source's StepGraph from its `timing` table or its GPU capture, leaving out start-up."""

from pathlib import Path
from typing import Literal
from weakref import WeakKeyDictionary, WeakValueDictionary

from moescope.analysis.selection import ALL, Selection, spans_text
from moescope.analysis.sources.cache import stamp
from moescope.analysis.sources.database import literal
from moescope.analysis.sources.derived.intervals import NEVER
from moescope.analysis.sources.source import Source
from moescope.analysis.step import capture
from moescope.analysis.step.graph import StepGraph
from moescope.analysis.step.sample import START_UP_TIMES, sample_steps
from moescope.analysis.step.timing import timing_graph
from moescope.planning.errors import CannotAnswer

Record = Literal["timing", "capture"]
KEPT_PIECES = 500_000  # A graph up to this size stays with its source, for the next question.
MOST_ACTIVITY = 3_000_000  # Of a capture of more, the last steps are read.
# No launch, and no making of a stream or a context, takes this long once a job is under way. Nor does the allocator.
START_UP_CALL_NS, START_UP_ALLOCATION_NS = 200_000_000, 1_000_000_000

_kept: WeakKeyDictionary[Source, dict[Record, tuple[Selection, StepGraph]]] = WeakKeyDictionary()
# The graph of a run's usual steps serves all questions for as long as something holds it, as the dashboard does.
_in_use: WeakValueDictionary[tuple[Path, str], StepGraph] = WeakValueDictionary()


def step_graph(source: Source, where: Selection, record: Record) -> StepGraph:
    """Of the steps that `where` selects. It always holds all ranks and layers."""
    where = Selection(step=where.step)
    known_for, graph = _kept.get(source, {}).get(record, (None, None))
    if graph is None or known_for != where:
        graph = _sampled(source, where) if record == "timing" else _captured(source, where)
        if len(graph.pieces) <= KEPT_PIECES:
            _kept.setdefault(source, {})[record] = where, graph
    return graph


def graph_in_use(source: Source) -> StepGraph | None:
    """The graph of the run's usual steps, if this process holds it already."""
    return _in_use.get((source.path, stamp(source.path))) if _in_use else None


def require_selected(source: Source, where: Selection, graph: StepGraph | None) -> None:
    """Refuse a rank or a layer that the source does not have. No finding there would pass for a clean bill."""
    ranks = graph.ranks.tolist() if graph else list(range(source.segments[-1].ranks or 0))
    layers = max(int(graph.pieces.layer.max()) + 1 if graph else 0, source.run.routing.num_layers if source.run else 0)
    for column, known in (("rank", ranks), ("layer", list(range(layers)))):
        for low, high in where.spans().get(column, ()) if known or graph else ():
            if not any(low <= number <= high for number in known):
                held = f"{column}(s) {spans_text(known, most=6)}" if known else f"no {column} labels"
                raise CannotAnswer(
                    f"{source.path}: --{column} {getattr(where, column)} selects nothing. It has {held}."
                )


def _sampled(source: Source, where: Selection) -> StepGraph:
    sample, graph = sample_steps(source, where), graph_in_use(source)
    if graph is None or graph.steps != sample.steps:
        graph = timing_graph(source, sample)
        if where == ALL and source.run and source.run.status != "running":
            _in_use[source.path, stamp(source.path)] = graph
    return graph


def _captured(source: Source, where: Selection) -> StepGraph:
    where, notes = _steady_steps(source, where)
    with source.open([*capture.TABLES, *capture.HOST_TABLES], where) as db:
        since_ns = NEVER
        for reason, sql in _START_UP.items():
            if (until := db.sql(sql).fetchall()[0][0]) is not None:
                since_ns = max(since_ns, until)
                notes.append(f"The first part of the capture is start-up, and is left out: {reason}.")
        graph = capture.capture_graph(db, since_ns)
    if graph is None:
        what = "nothing after its start-up" if since_ns > NEVER else "no kernel of any rank"
        raise CannotAnswer(f"{source.path} holds {what}. Capture a later step, in which the job computes.")
    if not graph.steps:
        notes.append("It has no step markers, so costs are for the whole capture.")
    graph.notes = [f"Measured on {source.device}.", *notes, *graph.notes]
    graph.derive_waits()
    graph.began_in_start_up = since_ns > NEVER
    return graph


# The few long calls are picked first. As a subquery of every call, the overlap with all kernels takes quadratic time.
_LONG_CALLS = f"""
    WITH long AS MATERIALIZED (
        SELECT row_number() OVER () AS call, rank, name, start_ns, end_ns, offset_ns
        FROM calls JOIN clocks USING (file, rank)
        WHERE end_ns - start_ns > {START_UP_CALL_NS}
        AND NOT regexp_matches(name, 'Synchronize|Memcpy|Wait|Query|Profiler')
        AND end_ns > (SELECT min(start_ns) FROM activity) AND start_ns < (SELECT max(start_ns) FROM activity)),
    busy AS (
        SELECT call, sum(least(a.end_ns, long.end_ns) - greatest(a.start_ns, long.start_ns)) AS busy_ns
        FROM long JOIN activity a ON a.rank = long.rank AND a.start_ns < long.end_ns AND a.end_ns > long.start_ns
        GROUP BY call)
    -- A call that was held up by work on the GPU is no start-up.
    FROM long LEFT JOIN busy USING (call) WHERE 2 * coalesce(busy_ns, 0) < end_ns - start_ns"""
_START_UP = {
    "some ranks wait there for others whose profilers had not started": """
        SELECT max(end_ns + offset_ns) FROM collectives WHERE startup""",
    "CUDA loads its libraries and makes its first allocations there": f"""
        SELECT CASE WHEN bool_or(NOT regexp_matches(name, {literal(capture.ALLOCATOR_CALLS)})
                                 OR end_ns - start_ns > {START_UP_ALLOCATION_NS})
                    THEN max(end_ns + offset_ns) END FROM ({_LONG_CALLS})""",
}


def _steady_steps(source: Source, where: Selection) -> tuple[Selection, list[str]]:
    """The last run of consecutive steps, since the time between two captures is not idle, without a slow first step."""
    sql = f"""SELECT step, count(*) AS rows, max(end_ns) - min(start_ns) AS length_ns FROM activity
              WHERE step IS NOT NULL AND {where.condition(["step"])} GROUP BY step ORDER BY step DESC"""
    steps = source.query("activity", sql).to_pylist()
    if where.step is not None and not steps:
        raise CannotAnswer(f"{source.path}: its capture holds none of --step {where.step}. Leave out --step.")
    kept: list[dict[str, int]] = []
    rows, notes = 0, []
    for step in steps:
        rows += step["rows"]
        if kept and (step["step"] != kept[-1]["step"] - 1 or rows > MOST_ACTIVITY):
            notes.append(f"Of the captured steps, only those from step {kept[-1]['step']} on were read.")
            break
        kept.append(step)
    later = sorted(step["length_ns"] for step in kept[:-1])
    if where.step is None and len(later) > 1 and kept[-1]["length_ns"] > START_UP_TIMES * later[-1]:
        notes.append(f"Step {kept.pop()['step']} takes far longer than the later ones, and counts as start-up.")
    if where.step is None and len(kept) == len(steps):
        return ALL, notes
    return Selection(step=spans_text(step["step"] for step in kept)), notes
