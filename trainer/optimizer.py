"""AdamW and Muon on a rank's shards, and the learning rate's schedules."""

import math
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor

from moescope.instrumentation import torch_private
from moescope.planning.config import OptimizerConfig
from moescope.trainer.parallel.groups import Groups
from moescope.trainer.parallel.sharding import Shard


def learning_rate(settings: OptimizerConfig, step: int, steps: int) -> float:
    """A linear warm-up, and then the schedule down to `min_lr_ratio` at the last step. Steps count from 1."""
    if step <= settings.warmup_steps:
        return settings.lr * step / settings.warmup_steps
    match settings.schedule:
        case "cosine":
            height = (1 + math.cos(math.pi * (step - settings.warmup_steps) / (steps - settings.warmup_steps))) / 2
        case "wsd":
            height = min(1.0, (steps - step) / (settings.decay_fraction * steps)) if settings.decay_fraction else 1.0
        case "constant":
            height = 1.0
    return settings.lr * (settings.min_lr_ratio + (1 - settings.min_lr_ratio) * height)


def squared_norm(gradients: dict[str, Tensor], replicas: int = 1) -> Tensor:
    """This rank's part of the squared global norm. Each element is on one rank of each replica, so the parts add up."""
    return torch.stack(list(torch_private.foreach_norm(list(gradients.values())))).double().square().sum() / replicas


class Optimizer:
    """Muon takes the layers' projections if it is chosen, and AdamW all the rest. Only matrices decay."""

    def __init__(
        self, settings: OptimizerConfig, parameters: dict[str, Shard], projections: set[str], groups: Groups
    ) -> None:
        self.settings, self.parameters, self.groups = settings, parameters, groups
        self.muon = [name for name in parameters if name in projections and settings.name == "muon"]
        self.state = {
            f"{name}:{moment}": replace(shard, values=torch.zeros_like(shard.values))
            for name, shard in parameters.items()
            for moment in (("momentum",) if name in self.muon else ("exp_avg", "exp_avg_sq"))
        }
        adamw = [name for name, shard in parameters.items() if f"{name}:exp_avg" in self.state and shard.rows]
        decays = {name: len(parameters[name].shape) > 1 and not name.endswith("bias") for name in adamw}
        self._adamw = [
            (settings.weight_decay, [name for name in adamw if decays[name]]),
            (0.0, [name for name in adamw if not decays[name]]),
        ]

    def step(self, gradients: dict[str, Tensor], grad_norm: float, lr: float, step: int) -> None:
        if 0 < self.settings.clip_norm < grad_norm + 1e-6:
            torch_private.foreach_mul_(list(gradients.values()), self.settings.clip_norm / (grad_norm + 1e-6))
        steps = torch.full((), step, dtype=torch.float32, device=self.groups.device)
        beta1, beta2 = self.settings.betas
        for decay, names in self._adamw:
            if names:
                torch_private.fused_adamw_(
                    [self.parameters[name].values for name in names],
                    [gradients[name] for name in names],
                    [self.state[f"{name}:exp_avg"].values for name in names],
                    [self.state[f"{name}:exp_avg_sq"].values for name in names],
                    [], [steps] * len(names), lr=lr, beta1=beta1, beta2=beta2, weight_decay=decay,
                    eps=self.settings.eps, amsgrad=False, maximize=False,
                )  # fmt: skip
        for name in self.muon:
            self._muon(name, gradients[name], lr)

    def forget(self, layer: int, experts: list[int]) -> None:
        """Clear the moments of experts that start anew."""
        for name, shard in self.state.items():
            if name.startswith((f"layers.{layer}.experts.", f"layers.{layer}.router.")):
                shard.values[[index for index, row in enumerate(shard.rows) if row in experts]] = 0

    def _muon(self, name: str, gradient: Tensor, lr: float) -> None:
        """Nesterov momentum, orthogonalised, and scaled as in arXiv:2502.16982 to share AdamW's learning rate."""
        shard, momentum = self.parameters[name], self.state[f"{name}:momentum"].values
        momentum.mul_(self.settings.momentum).add_(gradient)
        update = gradient.add(momentum, alpha=self.settings.momentum)
        ranks = self.groups.dense_mesh.size()
        if update.ndim == 2 and ranks > 1:  # An expert's matrix is whole on its rank, this is not.
            height, width = shard.shape
            pieces = update.new_zeros(ranks, -(-height // ranks), width)
            padded = torch.cat([update, pieces[0, len(update) :]])
            dist.all_gather(list(pieces), padded, self.groups.dense_mesh.get_group())
            update = orthogonalized(pieces.flatten(0, 1)[:height])[list(shard.rows)]
        else:
            update = orthogonalized(update)
        shard.values.mul_(1 - lr * self.settings.weight_decay)
        shard.values.add_(update, alpha=-lr * 0.2 * math.sqrt(max(shard.shape[-2:])))


def orthogonalized(matrices: Tensor) -> Tensor:
    """Five Newton-Schulz steps, which bring every singular value of each matrix near 1."""
    tall = matrices.shape[-2] > matrices.shape[-1]
    x = matrices.mT if tall else matrices
    x = (x / x.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-7)).to(torch.bfloat16 if x.is_cuda else x.dtype)
    for _ in range(5):
        gram = x @ x.mT
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    return (x.mT if tall else x).to(matrices.dtype)
