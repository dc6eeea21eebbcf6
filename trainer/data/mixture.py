"""Mixing domains: each one's share of the samples, and where each has come to when a resume changes the weights."""

from collections import Counter
from collections.abc import Mapping
from fractions import Fraction
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from moescope.planning.errors import InputError
from moescope.trainer.data.corpus import Corpus
from moescope.trainer.data.shuffle import Location, Pool

BLOCK = 1 << 16  # How many places of an epoch are sorted by domain at once.


class Mixture(NamedTuple):
    """The value that `data.weights` had up to a step."""

    last_step: int
    weights: Mapping[str, float]


def domain_shares(corpus: Corpus, weights: Mapping[str, float]) -> dict[str, Fraction]:
    """Each weighted domain's exact share of the samples, in order of name."""
    for domain in weights:
        if domain not in corpus.domains:
            raise InputError(
                f"data.weights names {domain!r}, which is not a domain of {corpus.name}. "
                f"Its domains are {', '.join(corpus.domains)}."
            )
    exact = {domain: Fraction(str(weight)) for domain, weight in sorted(weights.items()) if weight > 0}
    if weights and not exact:
        raise InputError("data.weights are all 0. Give at least one domain a weight above 0.")
    total = sum(exact.values())
    return {domain: weight / total for domain, weight in exact.items()}


def domain_counts(shares: dict[str, Fraction], samples: int) -> Counter[str]:
    """Each domain's count among the first `samples`. In turn, each takes its share of what the earlier left."""
    counts, remaining_share = Counter[str](), Fraction(1)
    for domain, share in shares.items():
        counts[domain] = int(samples * share / remaining_share)
        samples, remaining_share = samples - counts[domain], remaining_share - share
    return counts


class PoolByDomain:
    """A pool of all shards, read a domain at a time, for a run that began without weights and then got some."""

    def __init__(self, pool: Pool, corpus: Corpus) -> None:
        self.pool, self.domains = pool, corpus.domains
        self._shard_domains = np.array([self.domains.index(shard.domain) for shard in corpus.shards])
        sizes = np.bincount(self._shard_domains, np.diff(pool.first_sequence)).astype(int).tolist()
        self.sizes = Counter(dict(zip(self.domains, sizes, strict=True)))  # In an epoch.
        self.sizes.subtract(corpus.shards[location.shard].domain for location in pool.held_out())
        self._block = lru_cache(maxsize=64)(self._read_block)
        self._block_counts = cache(lambda epoch, block: self._count(self._block(epoch, block)[1]))
        self._reached: dict[str, tuple[int, int, int]] = {}  # An epoch, a block, and the domain's draws before it.

    def drawn(self, draws: int) -> Counter[str]:
        """How many of the pool's first draws each domain had."""
        epoch, place = divmod(draws, self.pool.training_size)
        block, rest = divmod(place, BLOCK)
        counts = sum((self._block_counts(epoch, earlier) for earlier in range(block)), np.zeros(len(self.domains), int))
        counts += self._count(self._block(epoch, block)[1][:rest])
        return Counter({domain: epoch * self.sizes[domain] + int(counts[at]) for at, domain in enumerate(self.domains)})

    def training(self, domain: str, draw: int) -> Location:
        (epoch, place), index = divmod(draw, self.sizes[domain]), self.domains.index(domain)
        reached_epoch, block, before = self._reached.get(domain, (0, 0, 0))
        if reached_epoch != epoch or before > place:
            block, before = 0, 0
        while place >= before + self._block_counts(epoch, block)[index]:
            block, before = block + 1, before + self._block_counts(epoch, block)[index]
        self._reached[domain] = epoch, block, before
        sequences, domains = self._block(epoch, block)
        return self.pool.locate(int(sequences[domains == index][place - before]))

    def _read_block(self, epoch: int, block: int) -> tuple[np.ndarray, np.ndarray]:
        places = np.arange(block * BLOCK, min((block + 1) * BLOCK, self.pool.training_size))
        sequences = self.pool.sequences(epoch, places)
        return sequences, self._shard_domains[np.searchsorted(self.pool.first_sequence, sequences, side="right") - 1]

    def _count(self, domains: np.ndarray) -> np.ndarray:
        return np.bincount(domains, minlength=len(self.domains))
