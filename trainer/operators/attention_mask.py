"""Which keys a query sees: causal, and within a window, a document or chosen blocks."""

from typing import NamedTuple

import torch
from torch import Tensor


class Mask(NamedTuple):
    """Query i sees key j if 0 <= i + offset - j < window, in the same document, and in a block that it chose.

    Document ids never fall along a row. They may lie on the host, where reading them does not wait for the device.
    """

    offset: int = 0  # The first query's position less the first key's.
    window: int | None = None
    q_documents: Tensor | None = None  # [batch, queries]
    k_documents: Tensor | None = None  # [batch, keys]
    blocks: Tensor | None = None  # bool [batch, heads, queries, blocks of keys]
    block_size: int = 1

    def hides_all(self, queries: int, keys: int) -> bool:
        return queries + self.offset <= 0 or (self.window is not None and self.offset - keys + 1 >= self.window)

    def plain(self, queries: int, keys: int) -> bool | None:
        """True for a square causal mask and False for none at all, which every library has. Otherwise None."""
        slides = self.window is not None and self.window < queries + self.offset
        if slides or self.q_documents is not None or self.blocks is not None:
            return None
        if self.offset == 0 and queries == keys:
            return True
        return False if self.offset >= keys - 1 else None

    def is_self_attention(self, queries: int, keys: int) -> bool:
        """Whether queries and keys are the same positions, with at most a window and documents to hide some."""
        return self.offset == 0 and queries == keys and self.blocks is None

    def visible(self, queries: int, keys: int, device: torch.device) -> Tensor:
        """bool [batch or 1, heads or 1, queries, keys]."""
        seen = torch.ones(1, 1, queries, keys, dtype=torch.bool, device=device).tril_(self.offset)
        if self.window is not None:
            seen.triu_(self.offset - self.window + 1)
        if self.q_documents is not None and self.k_documents is not None:
            same_document = self.q_documents[:, None, :, None] == self.k_documents[:, None, None, :]
            seen = seen & same_document.to(device)
        if self.blocks is not None:
            seen = seen & self.blocks.repeat_interleave(self.block_size, dim=-1)[..., :keys]
        return seen
