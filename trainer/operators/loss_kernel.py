"""Cross-entropy of a chunk of logits in Triton. A program reads its row twice, and overwrites it with its gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moescope.trainer.operators.grids import next_power_of_2


@triton.jit
def cross_entropy_rows(
    logits: tl.tensor, targets: tl.tensor, losses: tl.tensor, VOCAB: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * VOCAB
    target = tl.load(targets + row)
    top, total, picked = -float("inf"), 0.0, 0.0
    for first in range(0, VOCAB, COLUMNS):
        column = first + tl.arange(0, COLUMNS)
        values = tl.load(logits + column, column < VOCAB, 0.0).to(tl.float32)
        # Taken here, not by a load of its own, which another warp's store of the gradient could overtake.
        picked += tl.sum(tl.where(column == target, values, 0.0))
        values = tl.where(column < VOCAB, values, -float("inf"))
        higher = tl.maximum(top, tl.max(values))
        total = total * tl.exp(top - higher) + tl.sum(tl.exp(values - higher))
        top = higher
    lse = top + tl.log(total)
    tl.store(losses + row, tl.where(target >= 0, lse - picked, 0.0))
    for first in range(0, VOCAB, COLUMNS):
        column = first + tl.arange(0, COLUMNS)
        values = tl.load(logits + column, column < VOCAB, 0.0).to(tl.float32)
        grad = tl.exp(values - lse) - (column == target).to(tl.float32)
        tl.store(logits + column, tl.where(target >= 0, grad, 0.0), column < VOCAB)


def forward(logits: Tensor, targets: Tensor) -> Tensor:
    rows, vocab = logits.shape
    losses, columns = logits.new_empty(rows, dtype=torch.float32), min(next_power_of_2(vocab), 8192)
    cross_entropy_rows[rows,](logits, targets.contiguous(), losses, vocab, columns, num_warps=max(1, columns // 512))
    return losses
