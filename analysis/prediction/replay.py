"""Go through a step's graph in both directions: from when its tasks ended to how long each took, and back.

A task's time runs from when all that it waits for had ended. So it holds no waiting, and does hold the host's work
between stages. Times are milliseconds, in arrays of [steps, ranks of a pipeline stage].
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from moescope.analysis.prediction.tasks import Kind, Task, step_tasks
from moescope.analysis.selection import Selection
from moescope.analysis.sources.source import Source
from moescope.analysis.timeline.steps import step_times
from moescope.planning.config import Config
from moescope.planning.errors import CannotAnswer

MAX_STEPS = 32

_ENDS = """
    WITH rows AS (
        SELECT step, rank, stage, layer, phase, microbatch, start_ns, end_ns FROM timing
        WHERE step IN (SELECT unnest($steps)) AND stage <> 'gc'),
    marks AS (FROM rows UNION ALL SELECT step, rank, 'start', NULL, NULL, NULL, min(start_ns), min(start_ns)
              FROM rows GROUP BY step, rank)
    SELECT rank // $lanes AS pp, stage, layer, phase, microbatch, turn, list(end_ms ORDER BY step, rank) AS ends
    FROM (SELECT *, (end_ns - min(start_ns) OVER (PARTITION BY step)) / 1e6 AS end_ms,
                 row_number() OVER (PARTITION BY step, rank, stage, layer, phase, microbatch ORDER BY start_ns) - 1
                 AS turn
          FROM marks)
    GROUP BY ALL HAVING count(*) = len($steps) * $lanes"""


@dataclass(frozen=True, slots=True)
class Measured:
    config: Config
    steps: list[int]
    step_ms: np.ndarray  # [steps]
    outside_ms: np.ndarray  # [steps]: what a step takes before rank 0's first stage and after its last.
    times: dict[Kind, np.ndarray]  # [microbatches, steps, ranks]. Zero for weight gradients that were not split off.
    replayed: "Replayed"
    notes: list[str]


@dataclass(frozen=True, slots=True)
class Replayed:
    """Each is [steps]. The waits are the mean rank's."""

    step_ms: np.ndarray
    bubble_ms: np.ndarray
    exposed_comm_ms: np.ndarray


def measure(source: Source, where: Selection, config: Config, most_steps: int) -> Measured:
    steps, step_ms, notes = _choose_steps(source, where, config, min(most_steps, MAX_STEPS))
    lanes = config.mesh.dense_shards
    rows = source.query("timing", _ENDS, steps=steps, lanes=lanes)
    keys = zip(*(rows[name].to_pylist() for name in rows.column_names[:-1]), strict=True)
    values = rows["ends"].combine_chunks().flatten().to_numpy().reshape(-1, len(steps), lanes)
    recorded = dict(zip(keys, values, strict=True))

    tasks, ends = step_tasks(config), dict[Task, np.ndarray]()
    times: dict[Kind, np.ndarray] = {}
    for task in tasks:
        _, begins = _ready(task, ends, config.mesh.ep)
        end = recorded.get((task.rank, *task.label, task.turn))
        if end is None and task.kind.phase in ("f", "b"):
            stage, layer, phase, microbatch = task.label
            raise CannotAnswer(
                f"{source.path}: its timing table has no {stage} {phase} for layer {layer}, microbatch {microbatch}, "
                "which its config calls for, so it cannot be replayed. Train the run again with this moescope."
            )
        ends[task] = begins if end is None else end
        if task.kind not in times:
            times[task.kind] = np.zeros((config.microbatches if task.kind.phase else 1, len(steps), lanes))
        # A collective that was prefetched, or that runs on behind the host, can end before its last member is ready.
        times[task.kind][task.microbatch] = np.maximum(ends[task] - begins, -np.inf if task.meets else 0)
    outside_ms = step_ms - _length(ends)
    replayed = replay(config, tasks, lambda task: times[task.kind][task.microbatch], outside_ms)
    return Measured(config, steps, step_ms, outside_ms, times, replayed, notes)


def replay(config: Config, tasks: list[Task], time: Callable[[Task], np.ndarray], outside_ms: np.ndarray) -> Replayed:
    ends: dict[Task, np.ndarray] = {}
    waits: dict[bool, np.ndarray] = defaultdict(lambda: np.zeros((len(outside_ms), config.mesh.dense_shards)))
    for task in tasks:
        ready, begins = _ready(task, ends, config.mesh.ep)
        ends[task] = np.maximum(ready, begins + time(task))
        if task.before and not task.beside:
            if task.inputs:
                pipeline = config.mesh.pp > 1 and task.inputs[0].kind.name in ("pipeline", "norm")
                waits[pipeline] += ready - ends[task.before]
            if task.meets:
                waits[task.label[0] == "pipeline"] += ends[task] - ready
    bubble, exposed = (waits[pipeline].mean(axis=1) / config.mesh.pp for pipeline in (True, False))
    return Replayed(_length(ends) + outside_ms, bubble, exposed)


def _ready(task: Task, ends: dict[Task, np.ndarray], ep: int) -> tuple[np.ndarray, np.ndarray]:
    """When each rank could begin a task, and when it does, having waited for the rest of its group."""
    ready = ends[task.before] if task.before else np.zeros(())
    for needed in task.inputs:
        ready = np.maximum(ready, ends[needed])
    if task.meets is None:
        return ready, ready
    size = ep if task.meets == "ep" else ready.shape[1]
    return ready, ready.reshape(len(ready), -1, size).max(axis=2).repeat(size, axis=1)


def _length(ends: dict[Task, np.ndarray]) -> np.ndarray:
    """A step is timed on rank 0."""
    first, last = (next(ends[task] for task in ends if task.kind == Kind(name, 0)) for name in ("start", "optimizer"))
    return last[:, 0] - first[:, 0]


def _choose_steps(
    source: Source, where: Selection, config: Config, most: int
) -> tuple[list[int], np.ndarray, list[str]]:
    """The latest steady steps that every rank has timed. The stored config is that of the run's last job alone."""
    first = source.segments[-1].first_step
    sql = "SELECT step FROM timing WHERE step >= $first AND stage = 'data' GROUP BY step HAVING count(*) = $ranks"
    whole = source.query(
        "timing", sql,
        first=first, ranks=config.mesh.size,
    )["step"]  # fmt: skip
    times = step_times(source, where).table
    rows = times.take(np.flatnonzero(np.isin(times["step"].to_numpy(), whole.to_numpy()))).to_pylist()
    if not rows:
        raise CannotAnswer(
            f"{source.path}: no step {'of ' * bool(where)}{where} was timed on all {config.mesh.size} rank(s) by the "
            f"run's last job, which began at step {first}. Choose other steps, or lower record.timing_every."
        )
    steady = rows if where.step is not None else [row for row in rows if row["steady"]]
    notes = [] if steady else ["No timed step is steady, so warm-up is replayed. Train for 7 steps or more."]
    rows = (steady or rows)[-most:]
    return [row["step"] for row in rows], np.array([row["time_ms"] for row in rows]), notes
