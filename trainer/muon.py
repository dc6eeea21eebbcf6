"""Muon's update of one projection. A matrix that is cut between ranks is made whole to be orthogonalised."""

import math

import torch
from torch import Tensor

from moescope.planning.config_keys import OptimizerConfig
from moescope.trainer.parallel.shard import Shard


def muon_step(shard: Shard, momentum: Tensor, lr: float, optimizer: OptimizerConfig) -> None:
    """Nesterov momentum, orthogonalised, and scaled as in arXiv:2502.16982 to share AdamW's learning rate."""
    gradient = shard.values.grad
    assert gradient is not None
    momentum.mul_(optimizer.momentum).add_(gradient)
    update = gradient.add(momentum, alpha=optimizer.momentum)
    if shard.cut is None:
        update = orthogonalized(update)
    else:
        update = shard.cut.take(orthogonalized(shard.cut.gather(update))).view_as(update)
    shard.values.mul_(1 - lr * optimizer.weight_decay)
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
