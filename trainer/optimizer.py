"""The learning rate's schedules, gradient clipping, and the update of a rank's shards."""

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.utils import clip_grads_with_norm_, get_total_norm
from torch.optim.adamw import adamw

from moescope.planning.config import Config
from moescope.trainer.muon import muon_step
from moescope.trainer.parallel.shard import Shard


def learning_rate(config: Config, step: int) -> float:
    """A linear warm-up, and then the schedule down to `min_lr_ratio` at the last step. Steps count from 1."""
    optimizer, steps = config.optimizer, config.train.steps
    if step <= optimizer.warmup_steps:
        return optimizer.lr * step / optimizer.warmup_steps
    match optimizer.schedule:
        case "cosine":
            height = (1 + math.cos(math.pi * (step - optimizer.warmup_steps) / (steps - optimizer.warmup_steps))) / 2
        case "wsd":
            height = min(1.0, (steps - step) / (optimizer.decay_fraction * steps)) if optimizer.decay_fraction else 1.0
        case "constant":
            height = 1.0
    return optimizer.lr * (optimizer.min_lr_ratio + (1 - optimizer.min_lr_ratio) * height)


def squared_grad_norm(shards: list[Shard]) -> Tensor:
    """This rank's part of the squared global norm. Of shards that several ranks hold, only one rank's count."""
    return get_total_norm(_gradients([shard for shard in shards if not shard.replica])).double().square()


class Optimizer:
    """Muon takes the layers' projections if it is chosen, and AdamW all the rest. Only matrices decay.

    It is no torch.optim.Optimizer because its state is shards too, which a checkpoint loads into any mesh.
    """

    def __init__(self, config: Config, parameters: dict[str, Shard], projections: set[str]) -> None:
        self.config, self.parameters = config, parameters
        self.muon = [name for name in parameters if name in projections and config.optimizer.name == "muon"]
        self.state = {
            f"{name}:{moment}": replace(shard, values=torch.zeros_like(shard.values))
            for name, shard in parameters.items()
            for moment in (("momentum",) if name in self.muon else ("exp_avg", "exp_avg_sq"))
        }
        others = [name for name, shard in parameters.items() if f"{name}:exp_avg" in self.state and shard.rows]
        decays = {name: len(parameters[name].shape) > 1 and not name.endswith("bias") for name in others}
        self.decaying = [name for name in others if decays[name]]
        self.not_decaying = [name for name in others if not decays[name]]

    def step(self, grad_norm: float, lr: float, step: int) -> None:
        """`grad_norm` is over all ranks, which is why this is only the second half of `clip_grad_norm_`."""
        if 0 < self.config.optimizer.clip_norm < grad_norm + 1e-6:
            values = [shard.values for shard in self.parameters.values()]
            clip_grads_with_norm_(values, self.config.optimizer.clip_norm, values[0].new_full((), grad_norm))
        self._adamw(self.decaying, self.config.optimizer.weight_decay, lr, step)
        self._adamw(self.not_decaying, 0.0, lr, step)
        for name in self.muon:
            muon_step(self.parameters[name], self.state[f"{name}:momentum"].values, lr, self.config.optimizer)

    def zero_grad(self) -> None:
        for shard in self.parameters.values():
            shard.values.grad = None

    def forget(self, layer: int, experts: list[int]) -> None:
        """Clear the moments of experts that start anew."""
        for name, shard in self.state.items():
            if name.startswith((f"layers.{layer}.experts.", f"layers.{layer}.router.")):
                for expert in set(experts).intersection(shard.rows):
                    shard.row(expert).zero_()

    def _adamw(self, names: list[str], weight_decay: float, lr: float, step: int) -> None:
        if not (shards := [self.parameters[name] for name in names]):
            return
        beta1, beta2 = self.config.optimizer.betas
        adamw(
            [shard.values for shard in shards],
            _gradients(shards),
            exp_avgs=[self.state[f"{name}:exp_avg"].values for name in names],
            exp_avg_sqs=[self.state[f"{name}:exp_avg_sq"].values for name in names],
            max_exp_avg_sqs=[],
            state_steps=list(shards[0].values.new_full((len(shards),), step - 1)),
            lr=lr, beta1=beta1, beta2=beta2, eps=self.config.optimizer.eps, weight_decay=weight_decay,
            amsgrad=False, maximize=False, fused=True,
        )  # fmt: skip


def _gradients(shards: list[Shard]) -> list[Tensor]:
    return [shard.values.grad for shard in shards if shard.values.grad is not None]
