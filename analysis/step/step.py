"""The Step: which record and which steps every question about time is answered from, and what follows from them."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Literal, TypeVar, cast

import numpy as np
import pyarrow as pa

from moescope.analysis.report import Note, counted
from moescope.analysis.selection import ALL, Selection, named, spans_text
from moescope.analysis.sources.grouping import GroupBy
from moescope.analysis.sources.source import Source
from moescope.analysis.step import path
from moescope.analysis.step.capture import capture_graph
from moescope.analysis.step.graph import StepGraph
from moescope.analysis.step.pieces import arrays
from moescope.analysis.step.replay import Durations, Link
from moescope.analysis.step.times import CAPTURE_HINT, StepTimes, capture_times, run_times
from moescope.analysis.step.timing import timing_graph
from moescope.analysis.step.timing_rows import COMPUTE_STREAM
from moescope.analysis.step.waits import Waits, find_waits
from moescope.instrumentation.labels import GC_STAGE
from moescope.planning.errors import CannotAnswer

T = TypeVar("T")
Record = Literal["timing", "capture"]
# Of `timing` or of kernels. The first keeps an answer within a second, and a diagnosis of the second takes about 1 GB.
QUICK_ROWS, MOST_ROWS = 200_000, 3_200_000
EXPLAINED_PCT = 75  # Below this, a record says too little of its step to call it healthy.


def times_stages(source: Source) -> bool:
    """Whether the loop timed any stage. The recorder times garbage-collector pauses by itself."""
    sql = f"FROM timing WHERE stage IS DISTINCT FROM '{GC_STAGE}' LIMIT 1"
    return source.definition("timing") is not None and source.query("timing", sql).num_rows > 0


def choose_record(source: Source, where: Selection, finest: bool = False) -> Record | None:
    """`timing` spans many steps with no profiler attached. A GPU's capture serves for the steps that it holds.

    With `finest`, it also serves where no step is asked for.
    """
    if not times_stages(source):
        return "capture" if source.on_gpu else None
    if not source.on_gpu:
        return "timing"
    timed = f"SELECT DISTINCT step FROM timing WHERE {where.condition(['step'])}"
    uncaptured = source.query(["timing", "steps"], f"{timed} EXCEPT SELECT step FROM steps")
    return "timing" if uncaptured.num_rows and not (finest and where.step is None) else "capture"


def choose_steps(source: Source, where: Selection, record: Record) -> StepTimes:
    """The latest steady steps of the selection that the record holds, as many as can be read at once."""
    if record == "timing":
        times, rows = run_times(source), rows_by_step(source, "timing", where)
    else:
        sql = "SELECT coalesce(step, -1) AS step, count(*) AS rows FROM activity GROUP BY step"
        times, rows = capture_times(source), arrays(source.query("activity", sql))
    times = times.only(np.isin(times.step, rows.step)).within(where)
    if not len(times.step):
        held = spans_text(step for step in rows.step.tolist() if step >= 0)
        what = f"step {where.step} selects nothing" if where.step is not None else "no finished step has a record"
        raise CannotAnswer(f"{source.path}: {what} in its {record}." + (f" It has steps {held}." if held else ""))
    times = times.judged()
    if source.run:  # A resume can change the mesh.
        of_last_job = times.step >= source.run.segment_at(int(times.step[-1])).first_step
        times = times.only(of_last_job) if of_last_job.any() else times

    step_rows = int(rows.rows[np.isin(rows.step, times.step)].max())
    is_quick = record == "timing" and where.step is None
    fewest = 4 if 4 * step_rows <= MOST_ROWS else 2  # Two tell a slow rank from one bad step.
    wanted = max(QUICK_ROWS // step_rows, fewest) if is_quick else len(times.step)
    count = min(wanted, max(MOST_ROWS // step_rows, 1))
    if count < len(times.step):
        fact = f"Read the last {counted(count, 'step')} of the {len(times.step):,} that it has."
        times = times.only(np.arange(len(times.step))[-count:])
        times.notes.insert(0, Note(fact, "step", "Choose others with {}."))
    return times


def rows_by_step(source: Source, table: str, where: Selection) -> Any:
    """A run's steps with their `rows` in a table, judged by one rank. Parquet's statistics skip the others' parts."""
    selected = where.condition(["step"])
    [rank] = source.row(table, f"SELECT max(rank) FROM (FROM {table} WHERE {selected} LIMIT 1)")
    sql = f"SELECT step, count(*) * $ranks AS rows FROM {table} WHERE rank = $rank GROUP BY step"
    return arrays(source.query(table, sql, rank=rank or 0, ranks=source.segments[-1].ranks or 1))


class Step:
    """The mean of the chosen steps. It always holds all ranks and layers. Times in milliseconds are per step."""

    def __init__(self, source: Source, record: Record, times: StepTimes) -> None:
        self.source, self.record, self.times = source, record, times
        self.steps: list[int] = self.times.step.tolist() if self.times.is_marked else []
        self.measured_ms = float(self.times.ms.mean())
        self._derived: dict[object, object] = {}

    @staticmethod
    def of(source: Source, where: Selection = ALL, record: Record | None = None) -> "Step":
        """The source keeps its latest Step of one step, and of several, for the next question."""
        record = record or choose_record(source, where)
        if record is None:
            hint = f"train with moescope, attach its recorder, or {CAPTURE_HINT}"
            raise source.lacks("stage times or GPU kernels", hint)
        times = choose_steps(source, where, record)
        key = Step, record, len(times.step) == 1
        held = cast(Step | None, source.held.get(key))
        if held is None or not np.array_equal(held.times.step, times.step):
            held = source.held[key] = Step(source, record, times)
        held.times = times  # Its notes speak of this selection.
        return held

    def derived(self, build: Callable[["Step"], T]) -> T:
        """`build(self)`, worked out once."""
        if build not in self._derived:
            self._derived[build] = build(self)
        return cast(T, self._derived[build])

    @cached_property
    def graph(self) -> StepGraph:
        return (timing_graph if self.record == "timing" else capture_graph)(self.source, self.times)

    @cached_property
    def waits(self) -> Waits:
        return find_waits(self.graph.pieces, self._host_ns(self.graph.durations))

    def replayed_waits(self, durations: Durations) -> Waits:
        return find_waits(self.graph.replay(durations), self._host_ns(durations))

    def _host_ns(self, durations: Durations) -> np.ndarray | int:
        """In a `timing` table, the gap before a stage is the host's work."""
        if self.record == "capture":
            return 0
        return np.maximum(durations.gap, 0).astype(np.int64) * self.graph.pieces.chained

    @cached_property
    def critical_path(self) -> pa.Table:
        """A row for each piece on it, and for each stretch that nothing recorded explains. They add up to the steps."""
        return path.critical_path(self.graph, self.times)

    @property
    def where(self) -> Selection:
        return Selection(step=spans_text(self.steps) or None)

    @property
    def on_cpu(self) -> bool:
        return self.source.device == "CPU"

    @property
    def period(self) -> str:
        """What its milliseconds are of, in words."""
        return "per step" if self.steps else "in the capture"

    def per_step_ms(self, total_ns: Any) -> Any:
        return total_ns / len(self.times.step) / 1e6

    @cached_property
    def outside_ms(self) -> float:
        """What the measured step holds beyond its graph: the time before any rank's first piece or after its last."""
        return self.measured_ms - self.per_step_ms(self.graph.length_ns(self.graph.durations))

    def replayed_ms(self, durations: Durations, cut: Link | None = None) -> float:
        """The step with other durations. With the recorded ones it is the measured step, which is the one baseline."""
        return max(self.per_step_ms(self.graph.length_ns(durations, cut)) + self.outside_ms, 0.0)

    @cached_property
    def has_pipeline(self) -> bool:
        pieces = self.graph.pieces
        is_paired = pieces.in_pipeline & pieces.meets
        return bool(is_paired.any() or Link.PIPELINE in self.graph.edges.link)

    def bubble_ms(self, durations: Durations | None = None) -> float:
        """What filling and draining take: the gain if no rank waited for the pipeline, with all microbatches alike.

        Were they left as they are, the bubble would be charged for every late microbatch and every slow link.
        """
        if durations is None or durations is self.graph.durations:
            return self._recorded_bubble_ms
        return self._bubble_ms(durations)

    @cached_property
    def _recorded_bubble_ms(self) -> float:
        return self._bubble_ms(self.graph.durations)

    def _bubble_ms(self, durations: Durations) -> float:
        if not self.has_pipeline:  # Where the other ends are not in the record, all that is known is that ranks waited.
            has_transfers = self.graph.pieces.in_pipeline.any()
            waited_ns = self.waits.exposed_ns[self.waits.in_pipeline].sum() if has_transfers else 0
            return float(self.per_step_ms(waited_ns)) / len(self.graph.ranks)
        gap, work = map(self._operations.mean_over, durations)
        work[self.graph.pieces.in_pipeline] = 0
        alike = Durations(gap, work)
        return self.replayed_ms(alike) - self.replayed_ms(alike, Link.PIPELINE)

    @cached_property
    def _operations(self) -> GroupBy:
        return self.graph.pieces.group_by("pp_stage", "name", "role", "layer", "phase", "chained")

    @cached_property
    def explained_pct(self) -> float:
        """How much of the mean rank's step a replay gives from the work alone, with no gap kept as measured.

        Every wait must then follow from the graph, and so a graph that lacks edges between the ranks falls short.
        """
        graph, (gap, work) = self.graph, self.graph.durations
        pieces, edges = graph.pieces, graph.edges
        is_unmatched = pieces.communicates & ~pieces.meets
        crosses_ranks = pieces.rank[edges.awaited] != pieces.rank[edges.waiting]
        is_unmatched[edges.waiting[crosses_ranks]] = False
        work_alone = Durations(np.minimum(gap, 0), np.where(is_unmatched, 0, work))
        lost_ns = (graph.recorded_ends - graph.rank_ends(work_alone)).sum()
        if self.record == "timing":  # A gap may be a wait also where a later collective makes up for it.
            stood_ns = np.maximum(gap, 0) + work * is_unmatched
            lost_ns = max(lost_ns, stood_ns[pieces.stream == COMPUTE_STREAM].sum())
        lost_ns /= len(graph.ranks)
        lost_ms = self.per_step_ms(lost_ns) + max(self.outside_ms, 0)
        return max(100 * (1 - lost_ms / self.measured_ms), 0.0) if self.measured_ms else 100.0

    @property
    def measured_on(self) -> str:
        record = "the run's `timing` table" if self.record == "timing" else "its capture"
        steps = f", {named('step', self.steps)}" if self.steps else ""
        return f"Measured on {self.source.device}, from {record}{steps}."

    @property
    def notes(self) -> list[str]:
        """What may make an answer wrong comes before `measured_on`, and how it was worked out after."""
        warnings = [*self.graph.warnings, *self.times.warnings]
        if not self.times.is_steady.any():
            warnings = ["None of these steps is past start-up and whole, so they may not be typical.", *warnings]
        return [*warnings, self.measured_on, *self.times.notes, *self.graph.notes]

    @property
    def replay_notes(self) -> list[str]:
        """For an answer that rests on a replay."""
        fact = f"From its work alone, with every wait derived, the replay gives {self.explained_pct:.0f}% of the step."
        if self.explained_pct >= EXPLAINED_PCT:
            return [*self.notes, fact]
        advice = "Record every rank, and put a stage around each place where a rank waits."
        return [f"The record explains the step poorly, so costs may be far off. {fact} {advice}", *self.notes]

    def require(self, where: Selection) -> "Step":
        """Refuse a rank or a layer that the record does not have. No finding there would pass for a clean bill."""
        routed_layers = self.source.run.routing.num_layers if self.source.run else 0
        layers = range(max(int(self.graph.pieces.layer.max()) + 1, routed_layers))
        for column, known in (("rank", self.graph.ranks.tolist()), ("layer", layers)):
            for low, high in where.spans().get(column, ()):
                if not any(low <= number <= high for number in known):
                    held = f"{column}s {spans_text(known, most=6)}" if known else f"no {column} labels"
                    asked = f"{column} {getattr(where, column)}"
                    raise CannotAnswer(f"{self.source.path}: {asked} selects nothing. It has {held}.")
        return self
