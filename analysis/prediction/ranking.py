"""Rank meshes by the tokens/s that a replay of their step predicts."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from moescope.analysis.prediction.nominal import TYPICAL, Efficiency, Machine, gpu_machine, task_ms
from moescope.analysis.step.planned import PlannedStep, modelled_step
from moescope.planning.config import Config
from moescope.planning.counts import first_alike
from moescope.planning.devices import Device
from moescope.planning.fit import Fitted
from moescope.planning.memory import stage_parts, usual_imbalance
from moescope.planning.tasks import TaskKind

_EXCHANGES = ("dispatch", "combine")
_PER_LAYER = ("attention", "mlp", "aggregate", *_EXCHANGES, "gather_params", "reduce_grads")


@dataclass(frozen=True, slots=True)
class Ranked:
    fitted: Fitted
    step: PlannedStep


def predicted_step(
    config: Config, device: Device, imbalance: float | None = None, efficiency: Efficiency = TYPICAL
) -> PlannedStep:
    return modelled_step(config, _durations(config, gpu_machine(device, config.train.precision, efficiency), imbalance))


def tokens_per_s(config: Config, step: PlannedStep) -> float:
    """Of the whole job."""
    return config.train.global_batch * config.train.seq_len / step.step_ms * 1e3


def fastest(fitting: list[Fitted], device: Device, imbalance: float | None, top: int) -> list[Ranked]:
    """The `top` meshes with the shortest step, or with 0 all. One that cannot be among them is not replayed."""
    on = gpu_machine(device, fitting[0].config.train.precision)
    durations = [_durations(fitted.config, on, imbalance) for fitted in fitting]
    bounds = [_least_ms(fitted.config, duration) for fitted, duration in zip(fitting, durations, strict=True)]
    ranked: list[Ranked] = []
    for index in sorted(range(len(fitting)), key=bounds.__getitem__):
        if 0 < top <= len(ranked) and bounds[index] > ranked[top - 1].step.step_ms:
            break
        ranked.append(Ranked(fitting[index], modelled_step(fitting[index].config, durations[index])))
        ranked.sort(key=lambda mesh: (mesh.step.step_ms, mesh.fitted.peak))
    return ranked[: top or None]


def _durations(config: Config, on: Machine, imbalance: float | None) -> Callable[[TaskKind], float]:
    """Layers of one kind and with one recompute choice take equally long, so the first of them stands for all."""
    ratio = (imbalance or usual_imbalance(config)) if config.mesh.ep > 1 else 1.0
    kinds = [(first, config.recompute(layer)) for layer, first in enumerate(first_alike(config.model))]
    stands_for = [kinds.index(kind) for kind in kinds]
    duration = cache(lambda kind: task_ms(kind, config, on, ratio))

    def of_kind(kind: TaskKind) -> float:
        if kind.name in _PER_LAYER and isinstance(kind.part, int):
            return duration(TaskKind(kind.name, stands_for[kind.part], kind.phase))
        return duration(kind)

    return of_kind


def _least_ms(config: Config, duration: Callable[[TaskKind], float]) -> float:
    """A lower bound on the step: the busiest stream of the busiest stage, if it never had to wait."""
    least, has_exchange = 0.0, config.mesh.ep > 1
    for stage in range(config.mesh.pp):
        compute, exchange, once = 0.0, 0.0, 0.0
        for part in stage_parts(config, stage):
            is_moe = isinstance(part, int) and config.model.is_moe(part)
            names = [part] if isinstance(part, str) else ["attention", "mlp", "aggregate"] if is_moe else ["attention"]
            compute += sum(duration(TaskKind(name, part, phase)) for name in names for phase in "fb")
            once += duration(TaskKind("gather_params", part)) + duration(TaskKind("reduce_grads", part))
            if is_moe and has_exchange:
                compute += duration(TaskKind("mlp", part, "w"))
                exchange += sum(duration(TaskKind(name, part, phase)) for name in _EXCHANGES for phase in "fb")
        least = max(least, config.microbatches * compute + once, config.microbatches * exchange)
    return least
