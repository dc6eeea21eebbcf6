"""Rescale measured task durations to another mesh, schedule, batch size or recompute setting.

Times keep their scatter: ranks wait for the slowest of their group, so a replay of means would be too fast.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from moescope.analysis.prediction.changes import Changes
from moescope.analysis.prediction.measured import Measured
from moescope.analysis.prediction.nominal import Machine, mlp_ms, nominal_ms, weights_share
from moescope.instrumentation.labels import COMM_STAGES
from moescope.planning.config import Config
from moescope.planning.tasks import Task, TaskKind

Surplus = Callable[[int], np.ndarray]  # For a layer: what each rank serves above the mean, shaped as its times.


@dataclass(slots=True)
class TaskDurations:
    measured: Measured
    config: Config
    tasks: list[Task]
    machine: Machine
    changes: Changes
    surpluses: tuple[Surplus, Surplus] | None  # As measured and as changed, if the experts' loads change.
    by_tokens: dict[int, float]  # For each layer that the cost model has a slope for: that part of the experts' time.
    unmeasured: set[str] = field(default_factory=set)  # Stages that had to be given their nominal time.
    _times: dict[TaskKind, np.ndarray] = field(default_factory=dict)
    _split: dict[TaskKind, list[int]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for task in self.tasks:
            if task.kind.phase == "w":
                self._split.setdefault(task.kind, []).append(task.microbatch)

    def time(self, task: Task) -> np.ndarray:
        if task.kind not in self._times:
            times = self._changed(task.kind)
            self._times[task.kind] = np.where(times > 0, times / self._speed(task), times)
        return self._times[task.kind][task.microbatch]

    def _speed(self, task: Task) -> np.ndarray | float:
        stage, stage_size = task.label[0], self.config.mesh.stage_size
        speed = self.changes.stages.get(stage, 1)
        if stage in COMM_STAGES:
            return speed * self.changes.link
        return speed * np.array(
            [self.changes.ranks.get(task.pp_rank * stage_size + index, 1) for index in range(stage_size)]
        )

    def _changed(self, kind: TaskKind) -> np.ndarray:
        if kind.name not in ("attention", "mlp") or kind.phase not in ("b", "w"):
            return self._resized(kind, self._like(kind))
        # Schedules differ in which backwards leave their weights' gradients for later, so the two are split anew.
        forward, backward, weights = (kind._replace(phase=phase) for phase in "fbw")
        times, layer = self.measured.times, int(kind.part)
        apart = times.get(weights, np.zeros_like(times[backward]))
        whole = times[backward] + apart
        if (was_split := apart > 0).any():
            share = apart.sum() / whole[was_split].sum()
        else:
            beside_forward = weights_share(kind.name, layer, self.measured.config, self.machine)
            share = min(beside_forward * times[forward].sum() / max(whole.sum(), 1e-9), 0.5)
        shares = np.zeros((self.config.microbatches, len(self.measured.steps), self.config.mesh.stage_size))
        split = self._split.get(weights, [])
        shares[split] = self._resampled(np.divide(apart, whole, np.full_like(whole, share), where=was_split))[split]
        whole = self._resized(backward, (backward, whole))
        if kind.phase == "w":
            return whole * shares
        was, now = (config.recompute(layer) in (kind.name, "full") for config in (self.measured.config, self.config))
        rest = whole * (1 - shares)
        return rest if was == now else np.maximum(rest + (now - was) * self._changed(forward), 0.2 * rest)

    def _like(self, kind: TaskKind) -> tuple[TaskKind, np.ndarray] | None:
        """The measured tasks that stand for these."""
        times, measured = self.measured.times, self.measured.config
        if kind.name in ("data", "flush", "norm", "close", "optimizer"):
            kind = kind._replace(part=int(kind.part) * measured.mesh.pp // self.config.mesh.pp)
        elif kind.name == "pipeline" and measured.mesh.pp > 1:
            cut_alike = (measured.schedule, measured.mesh.pp) == (self.config.schedule, self.config.mesh.pp)
            transfers = [times_ms for other, times_ms in times.items() if other.name == "pipeline"]
            return kind, times[kind] if cut_alike else np.median(np.concatenate(transfers), axis=0, keepdims=True)
        elif kind.name in ("gather_params", "reduce_grads") and kind in times and not times[kind].any():
            return (kind, times[kind]) if measured.mesh == self.config.mesh else None  # No ratio can scale nothing.
        return (kind, times[kind]) if kind in times else None

    def _resized(self, kind: TaskKind, like: tuple[TaskKind, np.ndarray] | None) -> np.ndarray:
        nominal = nominal_ms(kind, self.config, self.machine)
        if like is None:
            self.unmeasured.add(kind.name)
            shape = (self.config.microbatches, len(self.measured.steps), self.config.mesh.stage_size)
            return np.broadcast_to(nominal * self._slowness(), shape)
        other, times = like
        ratio = nominal / nominal_ms(other, self.measured.config, self.machine)
        if kind.name != "mlp" or self.surpluses is None:
            times = self._resampled(times, once=kind.phase is None)
            return np.where(times > 0, times * ratio, times)
        before, after = (surplus(int(kind.part)) for surplus in self.surpluses)
        slope = self._slope(kind, times)
        even = self._resampled(times - slope * before) * ratio
        return np.maximum(even + slope * after, 0)

    def _slope(self, kind: TaskKind, times: np.ndarray) -> float:
        """What one more assignment adds to these tasks. Where loads never varied, the nominal share serves."""
        config = self.measured.config
        mean = config.train.micro_batch * config.train.seq_len / config.mesh.cp * config.model.experts_per_token
        nominal = 1 - mlp_ms(config, self.machine, 0) / mlp_ms(config, self.machine, mean)
        return times.mean() / mean * self.by_tokens.get(int(kind.part), nominal)

    def _resampled(self, times: np.ndarray, once: bool = False) -> np.ndarray:
        """Deal the measured microbatches out to the new ones. The first, which also sets gradients up, stays first."""
        (recorded, steps, ranks), stage_size = times.shape, self.config.mesh.stage_size
        first = times[:1, :, np.arange(stage_size) % ranks]
        pool = (times[1:] if recorded > 1 else times).swapaxes(0, 1).reshape(steps, -1)
        later = 0 if once else self.config.microbatches - 1
        rest = pool[:, np.arange(later * stage_size) % pool.shape[1]].reshape(steps, later, stage_size)
        return np.concatenate([first, rest.swapaxes(0, 1)])

    def _slowness(self) -> float:
        """On a CPU, communication is done by the same cores, so it is as much slower than nominal as they are."""
        if self.machine.name != "CPU":
            return 1.0
        kinds = [kind for kind in self.measured.times if kind.name in ("attention", "mlp") and kind.phase == "f"]
        took = sum(float(self.measured.times[kind].mean()) for kind in kinds)
        return took / sum(nominal_ms(kind, self.measured.config, self.machine) for kind in kinds)
