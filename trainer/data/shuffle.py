"""The shuffle: a pool visits each sequence once in an epoch, in an order that follows from `train.seed`."""

import hashlib
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from moescope.trainer.data.corpus import Corpus

MAX_HELD_OUT_SHARE = 0.1  # The largest share of a pool's sequences that is held out.


class Location(NamedTuple):
    shard: int
    first_token: int


class Pool:
    """The sequences of some shards."""

    def __init__(
        self,
        corpus: Corpus,
        shards: list[int],
        seq_len: int,
        seed: int,
        wanted_held_out: int = 0,
        domain: str | None = None,
    ) -> None:
        self.shards, self.seq_len = shards, seq_len
        self.seed = str(seed) if domain is None else f"{seed} domain {domain}"
        # A sequence's last target is the next one's first token.
        self.first_sequence = np.cumsum([0] + [(corpus.shards[shard].tokens - 1) // seq_len for shard in shards])
        self.size = int(self.first_sequence[-1])
        most_held_out = max(1, int(self.size * MAX_HELD_OUT_SHARE)) if self.size > 1 else 0
        self.held_out_size = min(wanted_held_out, most_held_out)
        self.training_size = self.size - self.held_out_size

    def training(self, draw: int) -> Location:
        epoch, place = divmod(draw, self.training_size)
        return self.locate(int(self.sequences(epoch, np.array([place]))[0]))

    def held_out(self) -> list[Location]:
        places = np.arange(self.training_size, self.size)
        return [self.locate(sequence) for sequence in self.sequences(0, places).tolist()]

    def spread(self, most: int) -> list[Location]:
        """All its sequences, or `most` of them at even distances. No seed has a part in the choice."""
        count = min(most, self.size)
        return [self.locate(index * self.size // count) for index in range(count)]

    def sequences(self, epoch: int, places: np.ndarray) -> np.ndarray:
        """Those at these places of an epoch."""
        if epoch:
            places = shuffled(places, self.training_size, f"{self.seed} {epoch}")
        return shuffled(places, self.size, f"{self.seed} 0") if self.held_out_size or not epoch else places

    def locate(self, sequence: int) -> Location:
        index = int(np.searchsorted(self.first_sequence, sequence, side="right")) - 1
        return Location(self.shards[index], (sequence - int(self.first_sequence[index])) * self.seq_len)


def shuffled(indices: np.ndarray, size: int, seed: str) -> np.ndarray:
    """These entries of a random permutation of range(size), without holding the permutation.

    A Feistel network permutes the next power of four, and is applied again until it lands inside the range.
    torch.randperm would need memory for every sequence, and may give another order in another version.
    """
    bits = ((size - 1).bit_length() + 1) // 2
    entries, outside = indices.copy(), np.arange(len(indices))
    while len(outside):
        left, right = np.divmod(entries[outside], 1 << bits)
        for noise in _round_noise(seed, bits):
            left, right = right, left ^ noise[right]
        entries[outside] = left << bits | right
        outside = outside[entries[outside] >= size]
    return entries


@lru_cache(maxsize=4096)
def _round_noise(seed: str, bits: int) -> np.ndarray:
    """[4 rounds, 2^bits]."""
    words = (f"{seed} {turn} {half}".encode() for turn in range(4) for half in range(1 << bits))
    digests = b"".join(hashlib.blake2b(word, digest_size=8).digest() for word in words)
    return np.frombuffer(digests, "<i8").reshape(4, -1) & ((1 << bits) - 1)
