"""What a pipeline rank holds at each moment of a step that could be its peak, as counts that are true of any model.

The walk through the schedule is done once. A mesh's memory is then these counts times its sizes, so `--fit` can try
hundreds of meshes and recompute choices.
"""

from collections import Counter
from enum import IntEnum
from functools import lru_cache
from itertools import pairwise

import numpy as np

from moescope.planning import schedules
from moescope.planning.schedules import Backward, Forward, Overlap, Part
from moescope.planning.stage_order import part_order
from moescope.planning.tasks import StepLayout


class Term(IntEnum):
    """The kinds of memory that one part of the model can hold."""

    SAVED = 0  # For each microbatch, from its forward to its backward.
    DELAYED = 1  # For each microbatch, from a backward to the weight gradients that it put off.
    GRADIENTS = 2  # Whole and in fp32, from the part's first forward to its last backward.
    GATHERED = 3  # The copy of the weights that is computed with, for as long.
    REDUCED = 4  # The gradients' shards, from then on.
    FP8_CACHE = 5
    FORWARD = 6  # The temporaries of a running forward.
    BACKWARD = 7
    HALF_FORWARD = 8  # What an overlapped forward, half a layer ahead, has saved so far.
    ALL_GATHER = 9
    REDUCE_SCATTER = 10


def moments(layout: StepLayout, stage: int) -> np.ndarray:
    """[moments, the stage's parts, Term]: how many of each are alive."""
    steady = 2 * layout.pp + 2  # More microbatches only repeat the steady state.
    return _moments(layout._replace(microbatches=min(layout.microbatches, steady)))[stage]


@lru_cache(maxsize=32)
def _moments(layout: StepLayout) -> list[np.ndarray]:
    by_stage = schedules.schedule(layout.schedule, layout.pp, layout.microbatches)
    return [_walk(layout, stage, actions) for stage, actions in enumerate(by_stage)]


def _walk(layout: StepLayout, stage: int, actions: list[schedules.Action]) -> np.ndarray:
    chunks = schedules.chunk_parts(layout.schedule, layout.chunks, stage)
    row_of = {part: row for row, part in enumerate(part for chunk in chunks.values() for part in chunk)}
    following, finished = dict(pairwise(row_of)), Counter[Part]()
    alive, found = np.zeros((len(row_of), len(Term))), []

    def record(*temporaries: tuple[Part, Term]) -> None:
        found.append(alive.copy())
        for part, term in temporaries:
            found[-1][row_of[part], term] += 1

    for action in actions:
        for work, part in part_order(action, chunks, layout.moe_layers, layout.exchanges):
            held = alive[row_of[part]]
            if isinstance(work, Forward):
                held[Term.SAVED] += 1
                if work.microbatch == 0:
                    held[[Term.GRADIENTS, Term.GATHERED, Term.FP8_CACHE]] = 1
                    prefetch = [(following[part], Term.ALL_GATHER)] if part in following else []
                    record((part, Term.ALL_GATHER), *prefetch)
                    record((part, Term.FORWARD), *prefetch)
                else:
                    record((part, Term.FORWARD))
                continue
            if isinstance(work, Backward):
                overlapped = [(part, Term.HALF_FORWARD)] if isinstance(action, Overlap) and layout.exchanges else []
                record((part, Term.BACKWARD), *overlapped)
                held[Term.SAVED] -= 1
                if work.delay:
                    held[Term.DELAYED] += 1
                    continue
            else:
                held[Term.DELAYED] -= 1
            finished[part] += 1
            if finished[part] == layout.microbatches:
                held[Term.GATHERED] = 0
                record((part, Term.REDUCE_SCATTER))
                held[Term.GRADIENTS], held[Term.REDUCED] = 0, 1
    return np.array(found)
