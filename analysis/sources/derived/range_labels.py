"""Look up step, microbatch, layer, stage and phase from the user's ranges that are open at a point in time."""

from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np
import pyarrow as pa

from moescope.analysis.sources.columns import codes, decoded, named, nullable, numbers, pick, take
from moescope.analysis.sources.derived.dialects import COUNTS, MOE_BLOCK
from moescope.analysis.sources.derived.intervals import RangeStacks, reach_before
from moescope.analysis.sources.derived.threads import ThreadAxis
from moescope.analysis.sources.derived.vocabulary import NameRules
from moescope.analysis.sources.grouping import GroupBy, changes, join, order_by
from moescope.instrumentation.labels import LAYER_STAGES, OTHER_STAGES, PHASES

# Stages and phases are handled as indices. A shard's other stage names are numbered after these.
STAGES = (*LAYER_STAGES, "dense_mlp", "shared_experts", MOE_BLOCK, *OTHER_STAGES)
ATTENTION, DISPATCH, MLP, COMBINE, AGGREGATE, DENSE_MLP, SHARED_EXPERTS, WHOLE_BLOCK = range(8)
EMBED, HEAD, PIPELINE, GATHER_PARAMS, REDUCE_GRADS, OPTIMIZER = map(
    STAGES.index, ("embed", "head", "pipeline", "gather_params", "reduce_grads", "optimizer")
)
FORWARD, BACKWARD = PHASES.index("f"), PHASES.index("b")
FIELDS = (*COUNTS, "stage", "phase")
MARKS = ("wait", "stage", "step")


@dataclass(slots=True)
class Labels:
    """The labels of some points: a number in each field, or −1."""

    step: np.ndarray
    microbatch: np.ndarray
    layer: np.ndarray
    stage: np.ndarray
    phase: np.ndarray

    def in_layer_stage(self) -> np.ndarray:
        return (self.stage >= 0) & (self.stage <= WHOLE_BLOCK)

    def columns(self, stages: list[str]) -> dict[str, pa.Array]:
        return {name: nullable(getattr(self, name)) for name in COUNTS} | {
            "stage": decoded(np.where(self.stage == WHOLE_BLOCK, MLP, self.stage), stages),
            "phase": decoded(self.phase, PHASES),
        }


class LabelledRanges:
    """Ranges with what their names mean. `stages` numbers the stage names, and grows by those that are new."""

    def __init__(self, table: pa.Table, axis: ThreadAxis, vocabulary: NameRules, stages: list[str]) -> None:
        self.table, self.process = table, numbers(table, "process")
        self.starts, self.ends = axis.spans(table)
        self.times = axis.time(self.starts)
        self._names = table["name"].combine_chunks()
        self._meanings = vocabulary.meanings(self._names.dictionary.to_pylist())
        stages += sorted({meaning.stage for meaning in self._meanings if meaning.stage} - set(stages))
        self._stages = stages
        self._values: dict[str, np.ndarray] = {}
        self._stating: dict[str, RangeStacks] = {}

    def values(self, field: str) -> np.ndarray:
        """A field of each range's meaning as a number, or −1. It may be changed in place until it is looked up."""
        if field not in self._values:
            words = {"stage": self._stages, "phase": PHASES}.get(field, ())
            as_number: dict[Any, int] = {None: -1} | {word: place for place, word in enumerate(words)}
            stated = list(map(attrgetter(field), self._meanings))
            self._values[field] = np.array(list(map(as_number.get, stated, stated)), np.int64)[codes(self._names)]
        return self._values[field]

    def stacks(self, chosen: np.ndarray) -> RangeStacks:
        return RangeStacks(self.starts, self.ends, chosen)

    def innermost(self, field: str, points: np.ndarray) -> np.ndarray:
        """The innermost open range that states a field."""
        if field not in self._stating:
            self._stating[field] = self.stacks(self.values(field) >= 0)
        return self._stating[field].innermost(points)

    def at(self, field: str, points: np.ndarray) -> np.ndarray:
        return take(self.values(field), self.innermost(field, points))

    def close_gaps(self, field: str, threads: np.ndarray) -> None:
        """Let what lies between two consecutive values of a field on one thread have the later one."""
        values, starts = self.values(field), self.starts.copy()
        rows = np.flatnonzero(values >= 0)
        rows = rows[order_by(starts[rows])]
        follows = ~changes(threads[rows]) & (values[rows] == np.roll(values[rows], 1) + 1)
        previous_end = np.minimum(reach_before(self.ends[rows]), starts[rows])
        starts[rows[follows]] = previous_end[follows]
        self._stating[field] = RangeStacks(starts, self.ends, values >= 0)


class UserRanges:
    """The user's ranges. A thread that has none open, as autograd's, inherits the main thread's."""

    def __init__(self, ranges: pa.Table, axis: ThreadAxis, vocabulary: NameRules) -> None:
        self.axis, self.stages = axis, list(STAGES)
        self.stated = stated = LabelledRanges(ranges, axis, vocabulary, self.stages)
        self._complete = np.unique(stated.process[stated.values("complete") > 0])
        self._all = stated.stacks(np.ones(len(ranges), bool))
        self._number_steps()
        stated.close_gaps("step", axis.thread(stated.starts))
        self.main_threads = self._find_main_threads()

    def is_complete(self, process: np.ndarray) -> np.ndarray:
        """Whether each of these processes labels every stage."""
        return np.isin(process, self._complete)

    def label_points(self, points: np.ndarray) -> np.ndarray:
        """Each point, moved to the main thread if its own has no user range open."""
        moved = self.axis.moved(points, self.main_threads)
        off_main = np.flatnonzero(self.axis.thread(moved) != self.axis.thread(points))
        in_own_range = off_main[self._all.innermost(points[off_main]) >= 0]
        moved[in_own_range] = points[in_own_range]
        return moved

    def range_name(self, points: np.ndarray) -> pa.Array:
        return pick(self.stated.table["name"], self._all.innermost(self.label_points(points)))

    def at(self, points: np.ndarray, in_backward: np.ndarray) -> Labels:
        """`in_backward` marks the points that are known to lie in a backward pass."""
        stated, is_complete = self.stated, self.is_complete(self.axis.process(points))
        points, on_main = self.label_points(points), self.axis.moved(points, self.main_threads)

        def here_or_on_main(field: str) -> np.ndarray:
            ranges = stated.innermost(field, points)
            missing = np.flatnonzero((ranges < 0) & (points != on_main))
            ranges[missing] = stated.innermost(field, on_main[missing])
            return ranges

        found = {field: stated.at(field, points) for field in ("layer", "stage", "phase")}
        found |= {field: take(stated.values(field), here_or_on_main(field)) for field in ("step", "microbatch")}
        found["phase"][in_backward & ~is_complete & (found["phase"] < 0)] = BACKWARD
        for field in ("microbatch", "layer"):
            if (stated.values(f"backward_{field}") >= 0).any():
                pair = here_or_on_main(field)
                of_backward = take(stated.values(f"backward_{field}"), pair)
                in_pair = np.where(found["phase"] >= BACKWARD, of_backward, take(stated.values(field), pair))
                found[field] = np.where((of_backward >= 0) & ~is_complete, in_pair, found[field])
        return Labels(**found)

    def marks(self) -> np.ndarray:
        """What each range itself marks, as an index into MARKS. Of nested stages one counts, so that times add up."""
        stated = self.stated
        stages = stated.values("stage")
        outer = stated.stacks((stages >= 0) & ~self.is_complete(stated.process)).parents()
        is_stage = (stages >= 0) & ((outer < 0) | (take(stages, outer) == WHOLE_BLOCK))
        is_stage[outer[is_stage & (outer >= 0)]] = False
        waits = stated.values("is_wait") > 0
        is_step = stated.values("step") >= 0
        return np.select([waits, is_stage, is_step], [MARKS.index(mark) for mark in ("wait", "stage", "step")], -1)

    def _number_steps(self) -> None:
        stated = self.stated
        steps, process = stated.values("step"), stated.process
        from_recorder = (steps >= 0) & named(stated.table, "name", lambda name: "step=" in name)
        # The profiler counts its own steps from where it started.
        steps[np.isin(process, process[from_recorder]) & ~from_recorder] = -1
        unnumbered = np.flatnonzero((stated.values("is_step") > 0) & ~np.isin(process, process[steps >= 0]))
        unnumbered = unnumbered[order_by(stated.times[unnumbered])]
        steps[unnumbered] = 1 + GroupBy(process[unnumbered]).row_number()

    def _find_main_threads(self) -> np.ndarray:
        """For each thread, the one that has its process's id.

        In a container the ids may differ. The thread that marks the steps, or else most ranges, drives the job.
        """
        axis, threads = self.axis, self.axis.thread(self.stated.starts)
        ranges = np.bincount(threads, minlength=len(axis.processes))
        steps = np.bincount(threads, self.stated.values("step") >= 0, minlength=len(axis.processes))
        likeliest_last = np.lexsort((-ranges, -steps, ~axis.has_process_id))[::-1]
        return likeliest_last[join([axis.processes[likeliest_last]], [axis.processes])]
