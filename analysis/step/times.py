"""How long each step took, and which steps are steady: whole, past start-up, and slowed by no profiler."""

import re
from dataclasses import dataclass, field

import numpy as np

from moescope.analysis.report import Note, counted
from moescope.analysis.selection import Selection, spans_text
from moescope.analysis.sources.database import literal
from moescope.analysis.sources.grouping import NEVER
from moescope.analysis.sources.source import Source
from moescope.analysis.step.pieces import APART_STAGES, SLIVER, arrays

CAPTURE_HINT = (
    "capture the job on a GPU with `moescope profile --out RUN -- COMMAND` or `nsys profile --trace=cuda,nvtx`, "
    "or give the PyTorch profiler ProfilerActivity.CUDA"
)
ALLOCATOR_CALLS = r"^(cuda|hip|cu)(Malloc|Free|MemAlloc|MemFree|MemCreate|MemMap|MemUnmap|MemRelease)(_v\d+)?$"
WARM_UP_STEPS = 2
START_UP_TIMES = 1.5  # The steps after those are still start-up if they alone take this many times the later ones.
START_UP_NS = 200_000_000  # No launch takes this long once a job is under way, and no batch takes this long to copy.

_OF_METRICS = """
    SELECT step, max(step_time_s) * 1e3 AS ms, max({steps}) AS steps FROM metrics
    WHERE isfinite(step_time_s) AND step_time_s > 0 GROUP BY step ORDER BY step"""
_OF_TIMING = """
    SELECT step, max(span) / 1e6 AS ms, 1 AS steps
    FROM (SELECT step, max(end_ns) - min(start_ns) AS span FROM timing GROUP BY step, rank)
    GROUP BY step ORDER BY step"""
# A step begins on the host as the one before it ends, and on the GPU as much later as its first kernel stood queued.
# Its period lasts until the next one begins. By itself it lasts as long as the slower of the host and the GPU.
_OF_CAPTURE = f"""
    WITH on_device AS (
        SELECT rank, step, count(*) AS pieces, min(a.start_ns) AS first_ns, max(a.end_ns) AS last_ns,
               min(a.start_ns) - arg_min(launch_start_ns, a.start_ns) AS queued_ns,
               sum(a.end_ns - a.start_ns) FILTER (launch_start_ns < steps.start_ns) AS early_work_ns,
               bool_or(stage IN {APART_STAGES}) AS is_interrupted
        FROM activity a JOIN steps USING (rank, step) GROUP BY rank, step),
    marked AS (
        SELECT rank, step, whole, coalesce(pieces, 0) AS pieces, is_interrupted, last_ns, end_ns AS host_end_ns,
               previous_end_ns IS NOT NULL AS has_previous,
               greatest(start_ns - previous_end_ns, early_work_ns, 0) AS before_ns,
               greatest(coalesce(previous_end_ns, start_ns), $since - offset_ns) AS host_start_ns,
               greatest(first_ns, $since - offset_ns) AS busy_from_ns,
               host_start_ns + greatest(queued_ns, 0) AS begin_ns,
               lag(pieces) OVER in_order > 0 AND has_previous
                   AND lead(pieces) OVER in_order > 0 AND lead(has_previous) OVER in_order AS is_inner
        FROM steps LEFT JOIN on_device USING (rank, step)
             JOIN (SELECT rank, min(offset_ns) AS offset_ns FROM clocks GROUP BY rank) USING (rank)
        WINDOW in_order AS (PARTITION BY rank ORDER BY step)),
    -- Steps may differ, as with accumulated gradients. Only one at an end of the capture can be a sliver of a step.
    sized AS (
        SELECT *, 2 * pieces < coalesce(min(nullif(pieces, 0)) FILTER (is_inner) OVER of_rank,
                                        max(pieces) OVER of_rank) AS is_sliver
        FROM marked WINDOW of_rank AS (PARTITION BY rank)),
    periods AS (
        SELECT step, whole AND NOT is_sliver AS is_whole, before_ns, has_previous, is_interrupted,
               lead(has_previous AND NOT is_sliver) OVER in_order AS has_next,
               greatest(busy_from_ns, CASE WHEN has_previous THEN lag(last_ns) OVER in_order END) AS alone_from_ns,
               greatest(host_end_ns - host_start_ns, last_ns - alone_from_ns, 0) AS own_ns,
               CASE WHEN has_next THEN lead(begin_ns) OVER in_order - begin_ns ELSE own_ns END AS ns,
               NOT has_previous AND has_next AND lead(whole) OVER in_order
                   AND lead(before_ns) OVER in_order > ns / {SLIVER} AS lacks_beginning
        FROM sized WINDOW in_order AS (PARTITION BY rank ORDER BY step))
    SELECT step, CASE WHEN bool_or(has_next OR has_previous) THEN median(ns) ELSE max(ns) END / 1e6 AS ms,
           median(before_ns) / 1e6 AS before_ms, bool_or(has_previous) AS has_previous,
           count(*) FILTER (is_interrupted) > 0 AS is_interrupted,
           bool_and(is_whole) AND count(*) = max(count(*)) OVER () AND count(*) FILTER (lacks_beginning) = 0 AS whole
    FROM periods GROUP BY step ORDER BY step"""
_SPAN = """
    SELECT max(span) / 1e6 FROM (
        SELECT max(end_ns) - min(start_ns) AS span FROM {table} JOIN (
            SELECT rank, min(offset_ns) AS offset_ns FROM clocks GROUP BY rank) USING (rank)
        WHERE start_ns + offset_ns >= {since} GROUP BY rank)"""

# The few long calls are picked first. As a subquery of every call, the overlap with all kernels takes quadratic time.
_LOADING_LIBRARIES = f"""
    WITH long AS MATERIALIZED (
        SELECT row_number() OVER () AS call, rank, name, start_ns, end_ns, offset_ns
        FROM calls JOIN clocks USING (file, rank)
        WHERE end_ns - start_ns > {START_UP_NS} AND correlation IS NOT NULL
        AND NOT regexp_matches(name, 'Synchronize|Memcpy|Wait|Query|Profiler')
        AND end_ns > (SELECT min(start_ns) FROM activity) AND start_ns < (SELECT max(start_ns) FROM activity)),
    busy AS (
        SELECT call, sum(least(a.end_ns, long.end_ns) - greatest(a.start_ns, long.start_ns)) AS busy_ns
        FROM long JOIN activity a ON a.rank = long.rank AND a.start_ns < long.end_ns AND a.end_ns > long.start_ns
        GROUP BY call)
    -- A job under way may stand long in the allocator, or in a call that work on the GPU holds up.
    SELECT CASE WHEN NOT bool_and(regexp_matches(name, {literal(ALLOCATOR_CALLS)})) THEN max(end_ns + offset_ns) END
    FROM long LEFT JOIN busy USING (call) WHERE 2 * coalesce(busy_ns, 0) < end_ns - start_ns"""
_LOADING_A_MODEL = f"""
    WITH first_product AS (
        SELECT rank, min(start_ns) AS product_ns FROM activity WHERE class LIKE '%gemm' OR class = 'convolution'
        GROUP BY rank)
    SELECT max(copied_ns) FROM (
        SELECT max(end_ns + offset_ns) FILTER (end_ns <= product_ns) AS copied_ns
        FROM activity JOIN first_product USING (rank) JOIN clocks USING (file, rank)
        WHERE kind = 'copy' AND contains(name, 'HtoD') GROUP BY rank
        HAVING copied_ns - min(start_ns + offset_ns) > {START_UP_NS}
        AND 2 * sum(end_ns - start_ns) FILTER (end_ns <= product_ns) > sum(end_ns - start_ns))"""
_FREEING_STEPS = f"""
    SELECT DISTINCT step FROM calls JOIN steps USING (rank)
    WHERE regexp_matches(name, {literal(ALLOCATOR_CALLS)}) AND contains(name, 'Free')
    AND calls.start_ns BETWEEN steps.start_ns AND steps.end_ns"""
_START_UP = {
    "some ranks wait there for others whose profilers had not started": """
        SELECT max(end_ns + offset_ns) FROM collectives WHERE startup""",
    "CUDA loads its libraries there": _LOADING_LIBRARIES,
    "a model is copied to the GPU there, before its first matrix product": _LOADING_A_MODEL,
}


@dataclass(slots=True)
class StepTimes:
    """Each array has an entry for each step. A capture that marks none is one step, numbered -1."""

    step: np.ndarray
    ms: np.ndarray
    is_steady: np.ndarray
    has_previous: np.ndarray  # A capture ran on into it from the step before. A run's steps each stand alone.
    notes: list[str] = field(default_factory=list)
    since_ns: int = NEVER  # What a capture holds before this is start-up.

    @property
    def stretch(self) -> np.ndarray:
        """Counts from 0, and is equal for steps that are replayed together, with nothing left out between them."""
        breaks = (np.diff(self.step) > 1) | ~self.has_previous[1:]
        return np.append(0, np.cumsum(breaks))

    @property
    def stretch_ns(self) -> np.ndarray:
        return np.rint(1e6 * np.bincount(self.stretch, self.ms)).astype(np.int64)

    @property
    def is_marked(self) -> bool:
        return -1 not in self.step

    @property
    def warnings(self) -> list[str]:
        """A mean says little where a tenth of it comes from one long step."""
        if len(self.ms) < 2:
            return []
        slowest = self.ms.argmax()
        median_ms = np.median(np.delete(self.ms, slowest))
        if 10 * (self.ms[slowest] - median_ms) <= self.ms.sum():
            return []
        fact = (
            f"Step {self.step[slowest]} takes {self.ms[slowest]:,.1f} ms and the others {median_ms:,.1f}. "
            f"Figures per step hold only if that recurs every {len(self.step)} steps."
        )
        return [Note(fact, "step", "To leave it out, choose the others with {}.")]

    def index_of(self, steps: np.ndarray) -> np.ndarray:
        """Work in no step counts with the first."""
        return np.minimum(np.searchsorted(self.step, steps), len(self.step) - 1)

    def only(self, kept: np.ndarray) -> "StepTimes":
        columns = self.step[kept], self.ms[kept], self.is_steady[kept], self.has_previous[kept]
        return StepTimes(*columns, [*self.notes], self.since_ns)

    def within(self, where: Selection) -> "StepTimes":
        return self.only(where.mask("step", self.step))

    def judged(self) -> "StepTimes":
        """The steady steps, or all where none is."""
        if not self.is_steady.any():
            return self
        steady, others = self.only(self.is_steady), self.step[~self.is_steady].tolist()
        if others:
            left_out = f"{counted(len(others), 'step')} ({spans_text(others, most=4)})"
            fact = (
                f"Left out {left_out} as start-up, slowed by a profiler, cut off, of an earlier cycle, or holding an "
                "evaluation or a checkpoint."
            )
            steady.notes.append(Note(fact, "step", "To see one, choose it with {}."))
        return steady


def step_times(source: Source) -> StepTimes:
    """By the job's own log if it has one, since a profiler slows the steps that it captures."""
    if source.has("metrics") or source.has("timing"):
        return run_times(source)
    if source.contents.traces and (source.on_gpu or source.has("operators") or source.has("steps")):
        return capture_times(source)
    raise source.lacks("step times", f"train with moescope, or {CAPTURE_HINT}")


def run_times(source: Source) -> StepTimes:
    sql = _OF_METRICS.format(steps="steps" if source.log else 1)
    table = source.query("metrics", sql) if source.has("metrics") else None
    if table is None or (not table.num_rows and source.has("timing")):
        table = source.query("timing", _OF_TIMING)
    steps = arrays(table)
    is_steady = ~np.isin(steps.step, profiled_steps(source))
    covers_from = steps.step - steps.steps + 1  # A log's line stands for all steps since the one before.
    firsts = [segment.first_step for segment in source.segments]
    for first, following in zip(firsts, [*firsts[1:], np.inf], strict=True):
        is_steady &= (steps.step < first) | (covers_from >= first + WARM_UP_STEPS)
        of_job = np.flatnonzero(is_steady & (first <= steps.step) & (steps.step < following))
        if len(of_job) and steps.step[of_job[0]] == first + WARM_UP_STEPS:
            is_steady[of_job[: _slow_first_steps(steps.ms[of_job])]] = False
    return StepTimes(steps.step, steps.ms, is_steady, np.zeros_like(is_steady))


def capture_times(source: Source) -> StepTimes:
    since_ns, notes = NEVER, []
    for reason, sql in _START_UP.items() if source.on_gpu else ():
        [until] = source.row(["activity", "collectives", "calls", "clocks"], sql)
        if until is not None:
            since_ns = max(since_ns, until)
            notes.append(f"The first part of the capture is start-up, and is left out: {reason}.")
    if not source.has("steps"):
        table = "activity" if source.on_gpu else "operators"
        [span_ms] = source.row([table, "clocks"], _SPAN.format(table=table, since=since_ns))
        if span_ms is None:
            raise source.lacks("kernels after its start-up", "capture a later stretch, in which the job computes")
        notes.append("It has no step markers, so the whole capture counts as one step.")
        return StepTimes(np.array([-1]), np.array([span_ms]), np.array([True]), np.array([False]), notes, since_ns)

    steps = arrays(source.query(["steps", "activity", "clocks"], _OF_CAPTURE, since=since_ns))
    is_steady = steps.whole & (steps.ms > 0)
    if (is_steady & ~steps.is_interrupted).any():
        is_steady &= ~steps.is_interrupted
    cycle = np.cumsum(np.append(0, np.diff(steps.step) > 1))
    is_steady &= cycle == cycle[is_steady].max(initial=0)
    whole = np.flatnonzero(is_steady)
    is_steady[whole[: _slow_first_steps(steps.ms[whole])]] = False
    if len(whole) > 2 and _only_first_frees_memory(source, steps.step[whole]):
        is_steady[whole[0]] = False
    if steps.before_ms[is_steady].sum() > steps.ms[is_steady].sum() / SLIVER:
        before_ms = steps.before_ms[is_steady].mean()
        notes.append(f"A step's time includes the {before_ms:,.3f} ms that the loop spends before it opens its range.")
    return StepTimes(steps.step, steps.ms, is_steady, steps.has_previous, notes, since_ns)


def profiled_steps(source: Source) -> list[int]:
    steps = [source.run.record.memory_step] if source.run and source.run.record.memory_step else []
    named = [re.match(r"step(\d+)-rank", file.name) for file, _ in source.contents.traces]
    steps += [int(match[1]) for match in named if match]
    if not all(named) and source.on_gpu:
        steps += source.query("steps", "SELECT DISTINCT step FROM steps WHERE whole")["step"].to_pylist()
    return steps


def _only_first_frees_memory(source: Source, steps: np.ndarray) -> bool:
    """Then the allocator was still settling, as it is after libraries have tried out their workspaces."""
    freeing = source.query(["calls", "steps"], _FREEING_STEPS)["step"].to_numpy()
    return np.flatnonzero(np.isin(steps, freeing)).tolist() == [0]


def _slow_first_steps(ms: np.ndarray) -> int:
    """How many of these steps still compile or tune. A later step that is as slow shows a fault instead."""
    if len(ms) < 3:
        return 0
    is_slow = ms > START_UP_TIMES * np.median(ms[len(ms) // 2 :])
    count = int(is_slow.sum())
    are_few = count <= min(WARM_UP_STEPS, len(ms) // 2)
    come_first = is_slow[:count].all()
    return count if are_few and come_first else 0
