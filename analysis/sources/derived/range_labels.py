"""Look up step, microbatch, layer, stage and phase from the user's ranges that are open at a timestamp."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np
import pyarrow as pa

from moescope.analysis.sources.columns import codes, decoded, nullable, numbers, pick, take
from moescope.analysis.sources.derived.dialects import COUNTS, MOE_BLOCK
from moescope.analysis.sources.derived.intervals import RangeStacks
from moescope.analysis.sources.derived.vocabulary import NameRules
from moescope.instrumentation.labels import LAYER_STAGES, OTHER_STAGES, PHASES

# Stages and phases are handled as indices. A process's other stage names are numbered after these.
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
    """The labels of some timestamps: a number in each field, or −1."""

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

    def __init__(self, ranges: pa.Table, vocabulary: NameRules, stages: list[str]) -> None:
        names = ranges["name"].combine_chunks()
        self.names: list[str] = names.dictionary.to_pylist()
        self.meanings = vocabulary.meanings(self.names)
        self.threads, self.starts, self.ends = (numbers(ranges, column) for column in ("thread", "start_ns", "end_ns"))
        self._codes = codes(names)
        stages += sorted({meaning.stage for meaning in self.meanings if meaning.stage} - set(stages))
        self._stages = stages
        self._fields: dict[str, tuple[np.ndarray, np.ndarray, RangeStacks]] = {}

    def per_range(self, field: str) -> np.ndarray:
        """A field of each range's meaning as a number, or −1."""
        words = {"stage": self._stages, "phase": PHASES}.get(field, ())
        as_number: dict[Any, int] = {None: -1} | {word: place for place, word in enumerate(words)}
        stated = list(map(attrgetter(field), self.meanings))
        return take(np.array(list(map(as_number.get, stated, stated)), np.int64), self._codes)

    def per_name(self, value: Callable[[str], int]) -> np.ndarray:
        return take(np.fromiter(map(value, self.names), np.int64), self._codes)

    def where_name(self, chosen: Callable[[str], object]) -> np.ndarray:
        return np.fromiter(map(bool, map(chosen, self.names)), bool)[self._codes]

    def stating(self, field: str) -> np.ndarray:
        """The ranges that state a field."""
        return self._field(field)[0]

    def values(self, field: str) -> np.ndarray:
        return self._field(field)[1]

    def set_field(self, field: str, values: np.ndarray) -> None:
        stating = np.flatnonzero(values >= 0)
        self._fields[field] = (
            stating,
            values,
            RangeStacks(self.threads[stating], self.starts[stating], self.ends[stating]),
        )

    def innermost(self, field: str, threads: np.ndarray, times: np.ndarray) -> np.ndarray:
        """The innermost open range that states a field."""
        stating, _, stacks = self._field(field)
        return take(stating, stacks.innermost(threads, times))

    def at(self, field: str, threads: np.ndarray, times: np.ndarray) -> np.ndarray:
        if not len(self.stating(field)):
            return np.full(len(times), -1)
        return take(self.values(field), self.innermost(field, threads, times))

    def outer_stages(self) -> np.ndarray:
        """For each range that states a stage, the nearest one around it that does too."""
        stating, _, stacks = self._field("stage")
        found = np.full(len(self.starts), -1)
        found[stating] = take(stating, stacks.parents())
        return found

    def _field(self, field: str) -> tuple[np.ndarray, np.ndarray, RangeStacks]:
        if field not in self._fields:
            self.set_field(field, self.per_range(field))
        return self._fields[field]


class UserRanges:
    """The user's ranges. A thread that has none open, as autograd's, inherits the main thread's."""

    def __init__(self, ranges: pa.Table, main_thread: int | None, vocabulary: NameRules) -> None:
        """`main_thread` is None if no thread has the process's id."""
        self._names, self.stages = ranges["name"], list(STAGES)
        self.stated = stated = LabelledRanges(ranges, vocabulary, self.stages)
        self.complete = any(meaning.complete for meaning in stated.meanings)
        self._all = RangeStacks(stated.threads, stated.starts, stated.ends)
        stated.set_field("step", self._steps())
        if main_thread is None and len(stated.threads):
            # In a container the ids may differ. The thread that marks the steps, or else most ranges, drives the job.
            marking = stated.threads[stated.stating("step")]
            ids, counts = np.unique(marking if len(marking) else stated.threads, return_counts=True)
            main_thread = ids[counts.argmax()]
        self.main_thread = -1 if main_thread is None else main_thread

    def inherits_main_ranges(self, threads: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Where the main thread's ranges count too, because the thread has no user range of its own open."""
        found = (threads != self.main_thread) & (threads >= 0)
        found[found] = self._all.innermost(threads[found], times[found]) < 0
        return found

    def range_name(self, threads: np.ndarray, times: np.ndarray) -> pa.Array:
        return pick(self._names, self._all.innermost(self._label_threads(threads, times), times))

    def at(self, threads: np.ndarray, times: np.ndarray, in_backward: np.ndarray) -> Labels:
        """`in_backward` marks the timestamps that are known to lie in a backward pass."""
        label_threads, main = self._label_threads(threads, times), np.where(threads >= 0, self.main_thread, -1)
        found = {field: self.stated.at(field, label_threads, times) for field in FIELDS}
        for field in ("step", "microbatch") if (label_threads != main).any() else ():
            found[field] = np.where(found[field] >= 0, found[field], self.stated.at(field, main, times))
        if self.complete:
            return Labels(**found)
        found["phase"][in_backward & (found["phase"] < 0)] = BACKWARD
        for field in ("microbatch", "layer"):
            if len(self.stated.stating(f"backward_{field}")):
                pair = self.stated.innermost(field, label_threads, times)
                pair = np.where(pair >= 0, pair, self.stated.innermost(field, main, times))
                of_forward, of_backward = (
                    take(self.stated.values(name), pair) for name in (field, f"backward_{field}")
                )
                in_pair = np.where(found["phase"] >= BACKWARD, of_backward, of_forward)
                found[field] = np.where(of_backward >= 0, in_pair, found[field])
        return Labels(**found)

    def marks(self) -> np.ndarray:
        """What each range itself marks, as an index into MARKS. Of nested stages one counts, so that times add up."""
        stated = self.stated
        stages = stated.values("stage")
        is_stage = stages >= 0
        if not self.complete:
            outer = stated.outer_stages()
            is_stage &= (outer < 0) | (take(stages, outer) == WHOLE_BLOCK)
            is_stage[outer[is_stage & (outer >= 0)]] = False
        waits = stated.per_range("is_wait") > 0
        is_step = stated.values("step") >= 0
        return np.select([waits, is_stage, is_step], [MARKS.index(mark) for mark in ("wait", "stage", "step")], -1)

    def _label_threads(self, threads: np.ndarray, times: np.ndarray) -> np.ndarray:
        """The thread whose ranges label each timestamp."""
        return np.where(self.inherits_main_ranges(threads, times), self.main_thread, threads)

    def _steps(self) -> np.ndarray:
        stated = self.stated
        steps = stated.per_range("step")
        from_recorder = (steps >= 0) & stated.where_name(lambda name: "step=" in name)
        if from_recorder.any():  # The profiler counts its own steps from where it started.
            return np.where(from_recorder, steps, -1)
        if not (steps >= 0).any():
            unnumbered = np.flatnonzero(stated.per_range("is_step") > 0)
            steps[unnumbered[np.argsort(stated.starts[unnumbered])]] = np.arange(1, len(unnumbered) + 1)
        return steps
