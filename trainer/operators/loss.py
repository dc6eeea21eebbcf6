"""Cross-entropy fused with the output projection. The logits exist a chunk of rows at a time.

There is no autograd here. The gradients are taken with the loss, which spares a backward the second projection.
"""

import torch
from torch import Tensor

from moescope.planning.activations import loss_chunk_rows
from moescope.trainer.operators import gemm
from moescope.trainer.operators.custom import custom_op
from moescope.trainer.operators.libraries import use_triton


@torch.no_grad()
def cross_entropy(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """The summed loss of [tokens, hidden] under a [vocab, hidden] weight, in fp32. Targets below 0 are skipped."""
    return _cross_entropy(hidden, weight, targets, 1.0, None)[0]


@torch.no_grad()
def cross_entropy_with_gradients(
    hidden: Tensor, weight: Tensor, targets: Tensor, scale: float, d_weight: Tensor
) -> tuple[Tensor, Tensor]:
    """The summed loss, and the gradient of `scale` times it for `hidden`. The weight's is added to `d_weight`.

    The products apply the scale, in fp32. Rounded to bf16, 1 / tokens would be up to 0.4% off in every gradient alike.
    """
    return _cross_entropy(hidden, weight, targets, scale, d_weight)


def reference(logits: Tensor, targets: Tensor) -> Tensor:
    """Each row's loss. The logits are overwritten with their gradient."""
    kept, chosen = (targets >= 0).unsqueeze(1), targets.clamp(min=0).unsqueeze(1)
    wide = logits.float()
    shifted = wide.sub_(wide.amax(1, keepdim=True))
    picked = shifted.gather(1, chosen)
    total = shifted.exp_().sum(1, keepdim=True)
    logits.copy_(wide.mul_(kept / total).scatter_add_(1, chosen, -kept.float()))
    return ((total.log() - picked) * kept).squeeze(1)


def _allocate(
    hidden: Tensor, weight: Tensor, targets: Tensor, scale: float, d_weight: Tensor | None
) -> tuple[Tensor, Tensor]:
    return hidden.new_zeros((), dtype=torch.float32), hidden.new_empty(0 if d_weight is None else hidden.shape)


@custom_op("cross_entropy", _allocate, mutates=("d_weight",))
def _cross_entropy(
    hidden: Tensor, weight: Tensor, targets: Tensor, scale: float, d_weight: Tensor | None
) -> tuple[Tensor, Tensor]:
    row_losses = reference
    if use_triton(hidden):
        from moescope.trainer.operators.loss_kernel import forward as row_losses

    loss, d_hidden = _allocate(hidden, weight, targets, scale, d_weight)
    step = loss_chunk_rows(len(hidden), len(weight), hidden.is_cuda)
    for start in range(0, len(hidden), step):
        rows = slice(start, start + step)
        logits = gemm.matmul(hidden[rows], weight)
        loss += row_losses(logits, targets[rows]).sum()
        if d_weight is not None:
            d_hidden[rows].addmm_(logits, weight, beta=0, alpha=scale)
            gemm.add_product(d_weight, logits.T, hidden[rows], scale)
        del logits
    return loss, d_hidden
