"""MoBA, mixture of block attention (arXiv:2502.13189): each query attends to the few blocks of keys that suit it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moescope.planning.architecture import Architecture
from moescope.trainer.models.layer import Context, Core
from moescope.trainer.operators.attention import attention


class BlockMixture(Core):
    def __init__(self, arch: Architecture, plain: Core) -> None:
        super().__init__(plain.scale)
        self.block_size, self.top_blocks = arch.key_block, arch.moba_top_k

    def forward(self, q: Tensor, k: Tensor, v: Tensor, context: Context, sinks: Tensor | None = None) -> Tensor:
        assert context.ring is None, "Architecture.check_axes refuses parallel.cp"
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        blocks = self.choose(q.detach().float(), k.detach().float(), context.documents)
        out = attention(q, k, v, self.scale, None, sinks, context.documents, blocks, self.block_size)
        return out.transpose(1, 2).flatten(2)

    def choose(self, q: Tensor, k: Tensor, documents: Tensor | None) -> Tensor:
        """bool [batch, heads, length, blocks]: a query's own block, and the earlier ones whose mean key scores best."""
        batch, heads, length, _ = q.shape
        spare, count = -length % self.block_size, -(-length // self.block_size)
        query_block = torch.arange(length, device=q.device)[:, None] // self.block_size
        block = torch.arange(count, device=q.device)
        if documents is None:
            documents = torch.zeros(batch, length, dtype=torch.int32, device=q.device)
        documents = documents.to(q.device, non_blocking=True)
        # A later query can share only a block's last document, so the keys of the others stay out of the mean.
        by_block = F.pad(documents, (0, spare)).unflatten(1, (count, -1))
        pooled = (by_block == by_block[..., -1:])[:, None, :, :, None]
        means = (F.pad(k, (0, 0, 0, spare)).unflatten(2, (count, -1)) * pooled).sum(3) / pooled.sum(3)
        earlier = ((block < query_block) & (documents[:, :, None] == by_block[:, None, :, -1]))[:, None]
        scores = (q @ means.repeat_interleave(heads // k.shape[1], dim=1).mT).masked_fill(~earlier, -torch.inf)
        best = scores.topk(min(self.top_blocks - 1, count)).indices
        return torch.zeros_like(scores, dtype=torch.bool).scatter(-1, best, True) & earlier | (block == query_block)
