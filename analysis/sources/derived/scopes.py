"""What the user's ranges say about any moment on any thread of one process."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from moescope.analysis.sources.columns import each, nullable, numbers, pick, rename, take
from moescope.analysis.sources.derived import dialects
from moescope.analysis.sources.derived.intervals import Stacks
from moescope.instrumentation.labels import AXES, Label

_COUNTS = ("step", "microbatch", "layer")
_WORDS = ("stage", "phase")


class Scopes:
    def __init__(self, ranges: pa.Table, main_thread: int | None) -> None:
        """`ranges` are the process's user ranges. `main_thread` is None if its id is not the process's."""
        self.names = ranges["name"]
        names = self.names.combine_chunks().dictionary.to_pylist()
        own_steps = any(dialects.label(name, own_steps=True).step is not None for name in names)
        self.label: Callable[[str], Label] = partial(dialects.label, own_steps=own_steps)
        self.position = _position([self.label(name) for name in names])

        threads, starts, ends = (numbers(ranges, column) for column in ("thread", "start_ns", "end_ns"))
        self._all = Stacks(threads, starts, ends)
        self._fields = {}
        for field in (*_COUNTS, *_WORDS):
            stated = partial(self._stated, field)
            values = rename(ranges, "name", stated) if field in _WORDS else self._counts(ranges, stated)
            stating = np.flatnonzero(values.is_valid().to_numpy(zero_copy_only=False))
            self._fields[field] = (values, stating, Stacks(threads[stating], starts[stating], ends[stating]))

        if main_thread is None and len(threads):
            # In a container the ids may differ. The thread that marks the steps, or else most ranges, drives the job.
            marks_steps = self._fields["step"][1]
            ids, counts = np.unique(threads[marks_steps] if len(marks_steps) else threads, return_counts=True)
            main_thread = ids[counts.argmax()]
        self.main_thread = -1 if main_thread is None else main_thread

    def borrows(self, threads: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Where the main thread's ranges count too, because the thread has no user range of its own open."""
        return (threads != self.main_thread) & (threads >= 0) & (self._all.innermost(threads, times) < 0)

    def at(self, threads: np.ndarray, times: np.ndarray) -> dict[str, pa.Array]:
        """The step, microbatch, layer, stage, phase and innermost user range in force."""
        main = np.where(threads >= 0, self.main_thread, -1)
        speaker = np.where(self.borrows(threads, times), main, threads)
        found = {"range_name": pick(self.names, self._all.innermost(speaker, times))}
        for field, (values, stating, stacks) in self._fields.items():
            index = stacks.innermost(speaker, times)
            if field in ("step", "microbatch") and (speaker != main).any():
                index = np.where(index >= 0, index, stacks.innermost(main, times))
            found[field] = pick(values, take(stating, index))
        return found

    def states(self, name: str) -> str | None:
        """What a range itself marks: a step, a stage, or a wait for one."""
        said = self.label(name)
        return "wait" if said.wait else "stage" if said.stage else None if said.step is None else "step"

    def _stated(self, field: str, name: str) -> Any:
        return getattr(self.label(name), field)

    @staticmethod
    def _counts(ranges: pa.Table, stated: Callable[[str], int | None]) -> pa.Array:
        return nullable(each(ranges, "name", lambda name: -1 if (count := stated(name)) is None else count))


def _position(labels: list[Label]) -> dict[str, int | None]:
    """The process's rank, and its index on each axis of the mesh."""
    stated = asdict(next((label for label in labels if label.rank is not None), dialects.NOTHING))
    world = int(np.prod([stated[axis][1] for axis in AXES])) if all(stated[axis] for axis in AXES) else None
    position = {"rank": stated["rank"], "world_size": world}
    for axis in AXES:
        position[axis], position[f"{axis}_size"] = stated[axis] or (None, None)
    return position
