"""Play a job through, all ranks of a pipeline stage at once, and price its faults by playing it without them."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from benchmarks.simulator.jobs import Fault, Job

LINK_MS = 0.05  # Of a pipeline transfer.
SHARDING_MS = 0.3  # Of a gather or a reduction over a stage's ranks.
HOST_MS = 0.03  # From the host's having caught up with the GPU to the next kernel's start.


@dataclass(slots=True)
class Piece:
    """One stage of work on every rank of a pipeline stage. Times are arrays over those ranks, in milliseconds."""

    step: int
    microbatch: int | None
    layer: int | None
    stage: str
    phase: str | None
    start: np.ndarray
    end: np.ndarray
    group: str | None = None  # Of a collective: "ep", "stage" or "world". Or "send" or "recv".
    after_sync: bool = False  # The host waited for the GPU before it launched this.
    pause: np.ndarray | None = None  # Of the garbage collector, at the piece's start.


@lru_cache(maxsize=16)
def assignments(job: Job, stage: int) -> np.ndarray:
    """What each rank's router chose: [step, microbatch, layer of the stage, rank of the stage, expert]."""
    rng = np.random.default_rng([job.seed, 1, stage])
    shape = (job.steps, job.microbatches, job.stage_size)
    layers = []
    for _ in job.layers_of(stage):
        shares = np.ones((job.ep, job.experts // job.ep))
        for fault in job.faults:
            if fault.cause == "expert_imbalance":
                shares *= (job.ep - fault.size) / (job.ep - 1)
                shares[fault.ranks[0] if fault.ranks else rng.integers(job.ep)] = fault.size
        layers.append(rng.multinomial(job.tokens * job.top_k, shares.ravel() / shares.sum(), shape).astype(np.int16))
    return np.stack(layers, axis=2)


class Playback:
    """A job played through with some of its faults `removed`. The noise is the same whichever those are."""

    def __init__(self, job: Job, removed: Collection[Fault] = ()) -> None:
        self.job, self.removed = job, {fault.cause for fault in removed}
        self.faults = [fault for fault in job.faults if fault not in removed]
        self.sent: dict[tuple[int, int, int, str], Piece] = {}  # By step, receiving stage, microbatch and phase.
        rng = np.random.default_rng([job.seed, 2])
        self.speed = np.tile(1 + rng.normal(0, job.noise / 3, job.ranks), (job.steps, 1))
        for fault in self.active("slow_rank"):
            self.speed[np.ix_(fault.steps or range(job.steps), fault.ranks)] *= fault.size
        spread = sum(fault.size for fault in job.faults if fault.cause == "uneven_batches")
        self.batch_work = np.exp(spread * rng.normal(size=(job.steps, job.microbatches, job.stage_size)))
        self.batch_work /= self.batch_work.mean(axis=(1, 2), keepdims=True)
        if "uneven_batches" in self.removed:
            self.batch_work[:] = 1
        self.paused_ranks = rng.integers(job.ranks, size=job.steps)
        self.stages = [PipelineStage(self, index) for index in range(job.pp)]
        if "uneven_stages" in self.removed:
            mean_work = np.mean([stage.forward_ms for stage in self.stages])
            for stage in self.stages:
                stage.speed = stage.speed * mean_work / stage.forward_ms
        for step in range(job.steps):
            self._play_step(step)
        self.step_ms = max(stage.now.max() for stage in self.stages) / job.steps

    def active(self, cause: str) -> list[Fault]:
        return [fault for fault in self.faults if fault.cause == cause]

    def _play_step(self, step: int) -> None:
        running = [stage.play_schedule(step) for stage in self.stages]
        while running:  # Each goes on until it needs what a neighbour has not sent yet.
            running = [schedule for schedule in running if next(schedule, "done") != "done"]
        last = max(stage.now.max() for stage in self.stages)
        for stage in self.stages:
            stage.finish_step(step, last)


class PipelineStage:
    def __init__(self, playback: Playback, index: int) -> None:
        job = self.job = playback.job
        self.playback, self.index, self.layers = playback, index, job.layers_of(index)
        self.ranks = np.arange(index * job.stage_size, (index + 1) * job.stage_size)
        self.speed = playback.speed[:, self.ranks]
        self.rng = np.random.default_rng([job.seed, 3, index])
        self.now = np.zeros(job.stage_size)
        self.pieces: list[Piece] = []
        self.load = self._relative_load()
        layers_ms = len(self.layers) * (job.attention_ms + job.experts_ms)
        heavy = [fault.size for fault in job.faults if fault.cause == "uneven_stages"]
        self.head_ms = (0.02 + sum(size - 1 for size in heavy)) * layers_ms if index == job.pp - 1 else 0
        self.forward_ms = layers_ms + self.head_ms
        self.all_to_all_ms = job.all_to_all_ms * np.prod([fault.size for fault in playback.active("exposed_comm")])
        if "exposed_comm" in playback.removed:
            self.all_to_all_ms = 0

    def _relative_load(self) -> np.ndarray:
        """What each rank's experts serve, over the mean: [step, microbatch, layer, rank]."""
        job, counts = self.job, assignments(self.job, self.index)
        by_group = counts.reshape(*counts.shape[:3], job.dp, job.ep, job.ep, -1)
        served = by_group.sum(axis=(4, 6), dtype=np.int64).reshape(counts.shape[:4])
        return np.ones(served.shape) if "expert_imbalance" in self.playback.removed else served / served.mean()

    def play_schedule(self, step: int) -> Iterator[None]:
        job = self.job
        waits = np.full(job.stage_size, 0.1)
        for fault in self.playback.active("input_stall"):
            waits += fault.size * np.isin(self.ranks, fault.ranks or self.ranks)
        self._add((step, None, None, "data", None), self.now, self.now + waits, after_sync=True)
        self._collective((step, None, None, "gather_params", None), "stage", SHARDING_MS, after_sync=True)
        warm_up = min(job.pp - 1 - self.index, job.microbatches)
        order = [(microbatch, "f") for microbatch in range(warm_up)]
        for microbatch in range(job.microbatches):
            if microbatch + warm_up < job.microbatches:
                order.append((microbatch + warm_up, "f"))
            order.append((microbatch, "b"))
        for microbatch, phase in order:
            direction = 1 if phase == "f" else -1
            if 0 <= self.index - direction < job.pp:
                while (step, self.index, microbatch, phase) not in self.playback.sent:
                    yield
                self._receive(step, microbatch, phase)
            self._pass(step, microbatch, phase)
            if 0 <= self.index + direction < job.pp:
                send = Piece(step, microbatch, None, "pipeline", phase, self.now, self.now, "send")
                self.playback.sent[step, self.index + direction, microbatch, phase] = send
                self.pieces.append(send)
        self._collective((step, None, None, "reduce_grads", None), "stage", SHARDING_MS)

    def finish_step(self, step: int, last_arrival: float) -> None:
        """All ranks add up the gradient's norm, and then update their weights."""
        stage = "pipeline" if self.job.pp > 1 else "reduce_grads"
        self._add((step, None, None, stage, None), self.now, np.full_like(self.now, last_arrival + LINK_MS), "world")
        self._compute((step, None, None, "optimizer", None), 1.0)

    def _receive(self, step: int, microbatch: int, phase: str) -> None:
        """A send does not hold compute up, and ends with its receive."""
        send, start = self.playback.sent.pop((step, self.index, microbatch, phase)), self._after_gap()
        send.end = np.maximum(send.start, start) + LINK_MS
        layer = self.layers[0] if phase == "f" else self.layers[-1]
        self._add((step, microbatch, layer, "pipeline", phase), start, send.end, "recv")

    def _pass(self, step: int, microbatch: int, phase: str) -> None:
        job, forward = self.job, phase == "f"
        work: list[tuple[int | None, str, np.ndarray | float | None]] = []
        for index, layer in enumerate(self.layers):
            attention = job.attention_ms * self.playback.batch_work[step, microbatch]
            experts = job.experts_ms * (0.1 + 0.9 * self.load[step, microbatch, index])
            work += [(layer, "attention", attention), (layer, "dispatch", None)]
            work += [(layer, "mlp", experts), (layer, "combine", None)]
        if self.head_ms:
            work.append((None, "head", self.head_ms))
        for position, (layer, stage, ms) in enumerate(work if forward else work[::-1]):
            place = (step, microbatch, layer, stage, phase)
            if ms is not None:
                self._compute(place, ms if forward else 2 * ms, after_sync=forward and position == 0)
            elif job.ep > 1:
                self._collective(place, "ep", self.all_to_all_ms)

    def _compute(self, place: tuple, ms: np.ndarray | float, after_sync: bool = False) -> None:
        start, pause = self._after_gap(after_sync), None
        end = start + ms * self.speed[place[0]] * self.rng.lognormal(0, self.job.noise, len(start))
        if after_sync and place[1] == self.job.microbatches // 2:
            for fault in self.playback.active("gc_pause"):
                pause = fault.size * (self.ranks == self.playback.paused_ranks[place[0]])
                end = end + pause
        self._add(place, start, end, None, after_sync, pause)

    def _collective(self, place: tuple, group: str, ms: float, after_sync: bool = False) -> None:
        start = self._after_gap(after_sync)
        size = self.job.ep if group == "ep" else self.job.stage_size
        last_arrival = start.reshape(-1, size).max(axis=1)
        end = last_arrival + ms * self.rng.lognormal(0, 2 * self.job.noise, len(last_arrival))
        self._add(place, start, end.repeat(size), group, after_sync)

    def _after_gap(self, after_sync: bool = False) -> np.ndarray:
        return self.now + self.rng.exponential(self.job.gap_ms, len(self.now)) + (HOST_MS if after_sync else 0)

    def _add(
        self,
        place: tuple,
        start: np.ndarray,
        end: np.ndarray,
        group: str | None = None,
        after_sync: bool = False,
        pause: np.ndarray | None = None,
    ) -> None:
        self.pieces.append(Piece(*place, start, end, group, after_sync, pause))
        self.now = end


def true_costs(job: Job) -> dict[Fault, float]:
    """What the step gains as each fault is removed, the costliest first, in milliseconds."""
    costs: dict[Fault, float] = {}
    step_ms = Playback(job).step_ms
    while left := [fault for fault in job.faults if fault not in costs]:
        without = {fault: Playback(job, [*costs, fault]).step_ms for fault in left}
        costliest = min(without, key=without.__getitem__)
        costs[costliest], step_ms = step_ms - without[costliest], without[costliest]
    return costs
