"""Which sequence of a corpus each sample of a run is. That follows from the seed alone, so there is no state to save.

Sequences are drawn from pools: one pool of all shards, or with `data.weights` one for each domain. A pool visits its
sequences once per epoch, in a new order each time. What it holds out for validation is the end of its first epoch, so
up to there a run trains on the same tokens whether or not it holds anything out. If a resume changes the weights, each
domain goes on from the sequence that it had come to.
"""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from moescope.planning.config import Config
from moescope.planning.errors import InputError
from moescope.trainer.data.corpus import Corpus

MAX_HELD_OUT_SHARE = 0.1  # The largest share of a pool's sequences that is held out.
BLOCK = 1 << 16  # How many places of an epoch are sorted by domain at once.


class Location(NamedTuple):
    shard: int
    first_token: int


class Mixture(NamedTuple):
    """The value that `data.weights` had up to a step."""

    last_step: int
    weights: Mapping[str, float]


class Pool:
    """The sequences of some shards."""

    def __init__(self, corpus: Corpus, shards: list[int], seq_len: int, key: str, wanted_held_out: int) -> None:
        self.shards, self.seq_len, self.key = shards, seq_len, key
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
            places = shuffled(places, self.training_size, f"{self.key} {epoch}")
        return shuffled(places, self.size, f"{self.key} 0") if self.held_out_size or not epoch else places

    def locate(self, sequence: int) -> Location:
        index = int(np.searchsorted(self.first_sequence, sequence, side="right")) - 1
        return Location(self.shards[index], (sequence - int(self.first_sequence[index])) * self.seq_len)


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


class Order:
    def __init__(
        self, corpus: Corpus, seed: int, global_batch: int, seq_len: int, weights: Mapping[str, float], held_out: int,
        earlier: Sequence[Mixture] = (),
    ) -> None:  # fmt: skip
        """For the steps after those of `earlier`. Holds out `held_out` sequences, mixed as the run's first step was."""
        self.seed, self.global_batch, self.earlier = seed, global_batch, earlier
        self.by_domain: PoolByDomain | None = None
        if first_shares := domain_shares(corpus, earlier[0].weights if earlier else weights):
            held = _counts(first_shares, held_out)
            self.pools = {
                domain: Pool(corpus, corpus.shards_of(domain), seq_len, f"{seed} domain {domain}", held[domain])
                for domain in (*first_shares, *corpus.domains)
            }
            self.sizes = {domain: pool.training_size for domain, pool in self.pools.items()}
        else:
            self.pools = {"": Pool(corpus, list(range(len(corpus.shards))), seq_len, str(seed), held_out)}
            self.by_domain = PoolByDomain(self.pools[""], corpus) if earlier else None
            self.sizes = self.by_domain.sizes if self.by_domain else {"": self.pools[""].training_size}

        # After a change, no weights mean shares by size.
        self.shares = domain_shares(corpus, weights or self.sizes) if weights or earlier else {}
        for domain in self.shares or [""]:
            if self.sizes[domain] == 0:
                raise _too_short(corpus, seq_len, domain or None)
        self.held_out = [location for pool in self.pools.values() for location in pool.held_out()]
        if held_out and not self.held_out:
            raise InputError(
                f"{corpus.name} is too small to hold out a sequence for train.eval_every. "
                "Tokenize more text, or name other shards in data.eval_path."
            )

        self.first_sample, self.drawn = 0, Counter[str]()  # Where the present weights begin.
        for last_step, earlier_weights in earlier:
            samples = last_step * global_batch - self.first_sample
            if self.by_domain and not self.first_sample:
                self.drawn = self.by_domain.drawn(samples)
            else:
                self.drawn += _counts(domain_shares(corpus, earlier_weights or self.sizes), samples)
            self.first_sample += samples

    def locate(self, step: int, row: int) -> Location:
        """The sequence in this row of the step's global batch. Steps count from 1."""
        sample = (step - 1) * self.global_batch - self.first_sample
        if not self.shares:
            return self.pools[""].training(sample + row)
        # Domains take turns in a fixed rhythm. Unshuffled, a rank could get the same domain in every step.
        sample += int(shuffled(np.array([row]), self.global_batch, f"{self.seed} step {step}")[0])
        before = _counts(self.shares, sample)
        (domain,) = _counts(self.shares, sample + 1) - before
        draw = self.drawn[domain] + before[domain]
        return self.by_domain.training(domain, draw) if self.by_domain else self.pools[domain].training(draw)

    def epochs(self, steps: int) -> list[float]:
        """How many times these steps go through each domain that has a share, or else through the corpus."""
        samples = steps * self.global_batch
        counts = _counts(self.shares, samples) if self.shares else {"": samples}
        return [drawn / self.sizes[domain] for domain, drawn in counts.items()]


def _counts(shares: dict[str, Fraction], samples: int) -> Counter[str]:
    """Each domain's count among the first `samples`. In turn, each takes its share of what the earlier left."""
    counts, remaining_share = Counter[str](), Fraction(1)
    for domain, share in shares.items():
        counts[domain] = int(samples * share / remaining_share)
        samples, remaining_share = samples - counts[domain], remaining_share - share
    return counts


def held_out_size(config: Config) -> int:
    """How many sequences of the training corpus the config asks to hold out."""
    train = config.train
    return train.eval_batches * train.global_batch if train.eval_every and not config.data.eval_path else 0


def spread_over(corpus: Corpus, seq_len: int, most: int) -> list[Location]:
    pool = Pool(corpus, list(range(len(corpus.shards))), seq_len, key="", wanted_held_out=0)
    if pool.size == 0:
        raise _too_short(corpus, seq_len, None)
    return pool.spread(most)


def _too_short(corpus: Corpus, seq_len: int, domain: str | None) -> InputError:
    lacking = f"no domain of {corpus.name} has" if domain is None else f"the domain {domain!r} of {corpus.name} lacks"
    return InputError(
        f"{lacking} the {seq_len + 1} tokens that one sequence needs. Tokenize more text, or shorten the sequences."
    )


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


def shuffled(indices: np.ndarray, size: int, key: str) -> np.ndarray:
    """These entries of a random permutation of range(size), without holding the permutation.

    A Feistel network permutes the next power of four, and is applied again until it lands inside the range.
    Unlike a library's generator, it gives the same order in every version of everything.
    """
    bits = ((size - 1).bit_length() + 1) // 2
    entries, outside = indices.copy(), np.arange(len(indices))
    while len(outside):
        left, right = np.divmod(entries[outside], 1 << bits)
        for noise in _round_noise(key, bits):
            left, right = right, left ^ noise[right]
        entries[outside] = left << bits | right
        outside = outside[entries[outside] >= size]
    return entries


@lru_cache(maxsize=4096)
def _round_noise(key: str, bits: int) -> np.ndarray:
    """[4 rounds, 2^bits]."""
    words = (f"{key} {turn} {half}".encode() for turn in range(4) for half in range(1 << bits))
    digests = b"".join(hashlib.blake2b(word, digest_size=8).digest() for word in words)
    return np.frombuffer(digests, "<i8").reshape(4, -1) & ((1 << bits) - 1)
