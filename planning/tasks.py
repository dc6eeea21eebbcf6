"""A planned training step as a graph: each stage that our trainer would run, and what it has to wait for.

The ranks of one pipeline stage all run the same program, so a task stands for all of them at once.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from moescope.planning import schedules
from moescope.planning.config import Config
from moescope.planning.schedules import Action, Backward, Forward, Part, Transfer, WeightGradients
from moescope.planning.stage_order import ENTER, LEAVE, Pass, stage_order

TimingLabel = tuple[str, int | None, str | None, int | None]  # A row of `timing`: stage, layer, phase and microbatch.


class TaskKind(NamedTuple):
    """Tasks of one kind differ only in their microbatch. For those run once per step, `part` is the pipeline rank."""

    name: str
    part: Part
    phase: str | None = None


class StepLayout(NamedTuple):
    """All that the graph's shape depends on. Many meshes share one."""

    schedule: schedules.ScheduleName
    pp: int
    microbatches: int
    chunks: tuple[range, ...]  # The layers of each.
    moe_layers: frozenset[int]
    exchanges: bool  # Tokens travel between ranks.
    sharded: bool  # Parameters are gathered and gradients reduced.
    distributed: bool


@dataclass(eq=False, slots=True)
class Task:
    kind: TaskKind
    microbatch: int
    pp_rank: int = 0
    label: TimingLabel = ("", None, None, None)
    turn: int = 0  # How many of the rank's rows with this label come before it.
    stream: str = "compute"  # Or "exchange", or one for each peer in the pipeline. A stream runs its tasks in order.
    inputs: "list[Task]" = field(default_factory=list)
    group: Literal["ep", "stage"] | None = None  # A collective begins when the last rank of this group is ready.


def step_layout(config: Config) -> StepLayout:
    mesh = config.mesh
    return StepLayout(
        schedule=config.schedule,
        pp=mesh.pp,
        microbatches=config.microbatches,
        chunks=config.chunks,
        moe_layers=frozenset(config.model.moe_layers),
        exchanges=mesh.ep > 1,
        sharded=mesh.stage_size > 1 or config.train.precision != "fp32",
        distributed=mesh.size > 1,
    )


def step_tasks(layout: StepLayout) -> list[Task]:
    """All tasks of a step, stream by stream."""
    actions = schedules.schedule(layout.schedule, layout.pp, layout.microbatches)
    programs = schedules.with_transfers(layout.schedule, actions)
    transfers: dict[tuple[TaskKind, int], Task] = {}
    ranks = [_PipelineRank(layout, index, transfers) for index in range(layout.pp)]
    norms = []
    for rank in ranks:
        rank.once("data", "data")
        rank.follow(programs[rank.index])
        if layout.sharded:
            rank.once("flush", "reduce_grads")
        norms.append(rank.once("norm", "optimizer"))
    for rank in ranks:
        if layout.distributed:
            closing = rank.once("close", "pipeline" if layout.pp > 1 else "reduce_grads")
            closing.inputs, closing.group = norms, "stage"
        rank.once("optimizer", "optimizer")
    return [task for rank in ranks for stream in rank.streams.values() for task in stream]


class _PipelineRank:
    """Turns one pipeline rank's program into tasks."""

    def __init__(self, layout: StepLayout, index: int, transfers: dict[tuple[TaskKind, int], Task]) -> None:
        self.layout, self.index, self.transfers = layout, index, transfers
        self.chunks = schedules.chunk_parts(layout.schedule, layout.chunks, index)
        self.streams: dict[str, list[Task]] = {"compute": []}
        self.turns, self.finished = Counter[TimingLabel](), Counter[Part]()
        self.gathered: set[Part] = set()

    def once(self, name: str, stage: str) -> Task:
        return self._add(Task(TaskKind(name, self.index), 0), (stage, None, None, None))

    def follow(self, program: list[Action | Transfer]) -> None:
        for action in program:
            if isinstance(action, Transfer):
                self._start_transfer(action)
            else:
                self._run(action)

    def _run(self, action: Action) -> None:
        layout = self.layout
        awaited: dict[Pass, Task | None] = {}  # What each pass's next stage needs: its input, then each all-to-all.
        for work in schedules.parts(action):
            if not isinstance(work, WeightGradients):
                awaited[work] = self.transfers.get(self._transfer_key(work))
        for work, part, stage, phase in stage_order(action, self.chunks, layout.moe_layers, layout.exchanges):
            if stage == ENTER and layout.sharded and part not in self.gathered:
                self.gathered.add(part)
                task = self._collective("gather_params", part)
            elif stage == LEAVE and (
                isinstance(work, WeightGradients) or (isinstance(work, Backward) and not work.delay)
            ):
                self.finished[part] += 1
                if layout.sharded and self.finished[part] == layout.microbatches:
                    self._collective("reduce_grads", part)
                continue
            elif stage in (ENTER, LEAVE):
                continue
            elif stage in ("dispatch", "combine"):
                exchange = self._stage(stage, part, phase, work.microbatch, "exchange")
                exchange.inputs, exchange.group = [self.streams["compute"][-1]], "ep"
                awaited[work] = exchange
                continue
            else:
                task = self._stage(stage, part, phase, work.microbatch)
            if phase != "w" and (needed := awaited.pop(work, None)):
                task.inputs.append(needed)

    def _start_transfer(self, action: Transfer) -> None:
        work = action.work
        key = self._transfer_key(work)
        transfer = self.transfers.setdefault(key, Task(*key))
        transfer.inputs.append(self.streams["compute"][-1])  # It needs both ends to have started it.
        if not action.send:
            layers = self.layout.chunks[work.chunk]
            layer, phase = (layers[0], "f") if isinstance(work, Forward) else (layers[-1], "b")
            self._add(transfer, ("pipeline", layer, phase, work.microbatch), f"from {action.peer}")

    def _transfer_key(self, work: Forward | Backward) -> tuple[TaskKind, int]:
        return TaskKind("pipeline", work.chunk, "f" if isinstance(work, Forward) else "b"), work.microbatch

    def _collective(self, name: str, part: Part) -> Task:
        label = (name, part if isinstance(part, int) else None, None, None)
        return self._add(Task(TaskKind(name, part), 0, group="stage"), label)

    def _stage(self, name: str, part: Part, phase: str, microbatch: int, stream: str = "compute") -> Task:
        label = (name, part if isinstance(part, int) else None, phase, microbatch)
        return self._add(Task(TaskKind(name, part, phase), microbatch), label, stream)

    def _add(self, task: Task, label: TimingLabel, stream: str = "compute") -> Task:
        task.pp_rank, task.label, task.turn, task.stream = self.index, label, self.turns[label], stream
        self.turns[label] += 1
        self.streams.setdefault(stream, []).append(task)
        return task
