"""Replay the graph that `planning` builds, for a mesh or a schedule that was never run."""

from collections.abc import Callable
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from moescope.analysis.step.replay import Durations, Edges, Wiring
from moescope.planning.config import Config
from moescope.planning.tasks import StepLayout, TaskKind, step_layout, step_tasks


class PlannedStep(NamedTuple):
    step_ms: float
    bubble_ms: float  # What even the busiest stage stands waiting for the pipeline.
    exposed_comm_ms: float  # What the mean rank stands waiting for other communication.


class PlannedGraph:
    """`stage_size` ranks of each pipeline stage, in expert groups of `ep`. One of each stands for equal ranks."""

    def __init__(self, layout: StepLayout, stage_size: int = 1, ep: int = 1) -> None:
        self.tasks = tasks = step_tasks(layout)
        self.kinds = list(dict.fromkeys(task.kind for task in tasks))
        kind_numbers = {kind: number for number, kind in enumerate(self.kinds)}
        self.kind_of_task = np.array([kind_numbers[task.kind] for task in tasks])
        numbers = {task: number for number, task in enumerate(tasks)}
        inputs = [(numbers[needed], number) for task, number in numbers.items() for needed in task.inputs]
        needed, needing = np.array(inputs, int).reshape(-1, 2).T
        lanes = [(task.pp_rank, task.stream) for task in tasks]
        follows = np.array([False] + [lane == before for before, lane in pairwise(lanes)])

        # The pieces are all tasks of the first rank of each stage, then those of the second, and so on.
        self.stage_size, rank = stage_size, np.arange(stage_size)[:, None]
        first_piece = rank * len(tasks)
        edges = Edges.of(first_piece + needed, first_piece + needing)
        members = np.array([{"ep": ep, "stage": stage_size, None: 1}[task.group] for task in tasks])
        first_meeting = np.arange(len(tasks)) * stage_size
        meeting = np.where(members > 1, first_meeting + rank // members, -1).ravel()
        none = np.zeros(len(meeting), bool)
        self._wiring = Wiring(np.tile(follows, stage_size), edges, meeting, leaves_early=none, in_pipeline=none)

        on_compute = np.array([task.stream == "compute" for task in tasks])
        is_pipeline = np.array([task.label[0] == "pipeline" for task in tasks])
        self._is_collective = np.array([task.group is not None for task in tasks])
        self._after_pipeline = is_pipeline.copy()
        self._after_pipeline[needing[is_pipeline[needed]]] = True
        self._pp_rank = np.array([task.pp_rank for task in tasks])
        self._counted, self._pp = on_compute & follows, layout.pp

    def replay(self, ms: np.ndarray) -> PlannedStep:
        """`ms` is how long each task takes on each rank: [ranks of a stage, tasks]."""
        durations = Durations(gap=np.zeros(ms.size), work=1e6 * ms.ravel())
        ends = self._wiring.ends(durations, np.arange(ms.size)).reshape(ms.shape) / 1e6
        worked = np.where(self._is_collective, 0, ms)
        stood = np.mean(np.diff(ends, prepend=0) - worked, axis=0) * self._counted
        bubble = np.bincount(self._pp_rank, stood * self._after_pipeline).min()
        exposed = stood[~self._after_pipeline].sum() / self._pp
        return PlannedStep(*np.maximum([ends.max(), bubble, exposed], 0).tolist())


def modelled_step(config: Config, task_ms: Callable[[TaskKind], float]) -> PlannedStep:
    """The step of a job whose ranks are all alike. `task_ms` is asked once for each kind of task.

    Past the pipeline's depth each microbatch adds the same time, so a longer step is extended from two short ones.
    """
    layout, known = step_layout(config), dict[TaskKind, float]()

    def replayed(microbatches: int) -> np.ndarray:
        graph = _shared_graph(layout._replace(microbatches=microbatches))
        known.update({kind: task_ms(kind) for kind in graph.kinds if kind not in known})
        return np.array(graph.replay(np.array([known[kind] for kind in graph.kinds])[None, graph.kind_of_task]))

    steady = 2 * layout.pp if layout.schedule == "dualpipev" else layout.pp
    if layout.microbatches <= steady + 2:
        return PlannedStep(*replayed(layout.microbatches).tolist())
    short, longer = replayed(steady), replayed(steady + 2)
    per_microbatch = (longer - short) / 2
    return PlannedStep(*(short + per_microbatch * (layout.microbatches - steady)).tolist())


_shared_graph = lru_cache(maxsize=32)(PlannedGraph)
