"""A token mixer is the part of a layer through which tokens see each other. These are its costs, for one token."""

from dataclasses import dataclass
from typing import Protocol


class Mixer(Protocol):
    """All figures leave out the projections around the mixer, which are counted from their shapes."""

    def flops(self, seq_len: int) -> float:
        """Of the forward's matrix products, averaged over the positions of a sequence."""

    def features(self) -> int:
        """How many numbers the forward reads and writes."""

    def sent_features(self, cp: int) -> float:
        """How many numbers the forward sends to other ranks under context parallelism."""

    def repeated_flops(self, cp: int) -> float:
        """What context parallelism adds to the forward's work."""

    def saved_bytes(self, itemsize: int, cp: int) -> float:
        """What the forward keeps for the backward."""

    def backward_bytes(self, itemsize: int, cp: int) -> float:
        """What the backward needs on top of that while it runs."""


@dataclass(frozen=True)
class SoftmaxAttention:
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    window: int | None = None  # How many tokens a query sees, itself included. None: all before it.
    maps: int = 1  # With 2, neighbouring heads share their values, so each map weighs twice as many features.
    key_block: int = 0  # If not 0, a query scores blocks of this many keys and attends to the best `top_blocks`.
    top_blocks: int = 0

    def flops(self, seq_len: int) -> float:
        """Only the scores that the causal mask, a window or the choice of blocks leave count as work."""
        reach = self.key_block * (self.top_blocks - 0.5) if self.key_block else self.window or seq_len
        seen = min(reach, seq_len)
        keys = seen - seen * (seen - 1) / (2 * seq_len)
        blocks = -(-seq_len // self.key_block) if self.key_block else 0
        return 2 * self.heads * (keys * (self.head_dim + self.maps * self.value_dim) + blocks * self.head_dim)

    def features(self) -> int:
        return (self.heads + self.kv_heads) * (self.head_dim + self.value_dim)

    def sent_features(self, cp: int) -> float:
        return (cp - 1) * self.kv_heads * (self.head_dim + self.value_dim)

    def repeated_flops(self, cp: int) -> float:
        return 0

    def saved_bytes(self, itemsize: int, cp: int) -> float:
        """Queries, keys, the output and its log-sum-exp. The values are a view of a projection's output."""
        outputs = 4 if self.maps == 2 else 2 if cp > 1 else 1
        features = (self.heads + self.kv_heads) * self.head_dim + outputs * self.heads * self.value_dim
        return features * itemsize + 4 * self.heads

    def backward_bytes(self, itemsize: int, cp: int) -> float:
        """The gradients of q, k, v and the output. A ring also sums them in fp32."""
        return self.features() * (itemsize + 4 if cp > 1 else itemsize)
