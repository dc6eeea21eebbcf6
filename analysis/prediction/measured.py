"""The recorded graph's durations, sorted into the tasks of the graph that `planning` builds for the run's config."""

from dataclasses import dataclass

import numpy as np

from moescope.analysis.sources.grouping import join, order_by
from moescope.analysis.step.pieces import PHASES
from moescope.analysis.step.replay import Durations
from moescope.analysis.step.step import Step
from moescope.planning.config import Config
from moescope.planning.errors import CannotAnswer
from moescope.planning.tasks import Task, TaskKind


@dataclass(frozen=True, slots=True)
class Measured:
    """A task's time holds no waiting, and does hold the host's work before it."""

    config: Config
    steps: list[int]
    # Milliseconds, as [microbatches, steps, ranks of a stage]. Zero for weight gradients that were not split off.
    times: dict[TaskKind, np.ndarray]


def measure(step: Step, durations: Durations, tasks: list[Task], most_steps: int) -> Measured:
    source = step.source
    config, pieces, steps = source.config, step.graph.pieces, step.steps[-most_steps:]
    assert config
    stage_size = config.mesh.stage_size
    timed = pieces[(pieces.step >= steps[0]) & (pieces.rank < config.mesh.size)]
    timed = timed[order_by(timed.start)]
    recorded = [timed.rank // stage_size, timed.stage, timed.layer, timed.phase, timed.microbatch]
    recorded.append(timed.group_by("rank_step", *recorded).row_number())

    stage_codes = {name: code for code, name in enumerate(step.graph.stages)}
    planned = np.array([_key(task, stage_codes) for task in tasks]).T
    task_of_row = join(list(planned), recorded)
    timed, task_of_row = timed[task_of_row >= 0], task_of_row[task_of_row >= 0]
    by_task = np.zeros((len(tasks), len(steps), stage_size))
    place = task_of_row, np.searchsorted(steps, timed.step), timed.rank % stage_size
    by_task[place] = (durations.work[timed.rows] + np.maximum(durations.gap[timed.rows], 0)) / 1e6

    times: dict[TaskKind, np.ndarray] = {}
    found = np.bincount(task_of_row, minlength=len(tasks))
    for task, took, count in zip(tasks, by_task, found.tolist(), strict=True):
        if count < took.size and task.kind.phase in ("f", "b"):
            stage, layer, phase, microbatch = task.label
            raise CannotAnswer(
                f"{source.path}: on some rank its timing table has no {stage} {phase} for layer {layer}, microbatch "
                f"{microbatch}, which its config calls for. So only fix= and faster.* can be predicted."
            )
        if task.kind not in times:
            times[task.kind] = np.zeros((config.microbatches if task.kind.phase else 1, len(steps), stage_size))
        times[task.kind][task.microbatch] = took
    return Measured(config, steps, times)


def _key(task: Task, stage_codes: dict[str, int]) -> tuple[int, ...]:
    stage, layer, phase, microbatch = task.label
    numbers = (-1 if number is None else number for number in (layer, PHASES.index(phase), microbatch))
    return task.pp_rank, stage_codes.get(stage, len(stage_codes)), *numbers, task.turn
