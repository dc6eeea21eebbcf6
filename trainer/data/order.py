"""Which sequence of a corpus each sample of a run is. That follows from the seed alone, so there is no state to save.

Sequences are drawn from pools: one pool of all shards, or with `data.weights` one for each domain. A pool visits its
sequences once per epoch, in a new order each time. What it holds out for validation is the end of its first epoch, so
up to there a run trains on the same tokens whether or not it holds anything out.
"""

import hashlib
from collections.abc import Mapping
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from moescope.planning.config import Config
from moescope.planning.errors import InputError
from moescope.trainer.data.corpus import Corpus

MAX_HELD_OUT_SHARE = 0.1  # The largest share of a pool's sequences that is held out.


class Location(NamedTuple):
    shard: int
    first_token: int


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
        epoch, index = divmod(draw, self.training_size)
        if epoch == 0:
            return self._in_first_epoch(index)
        index = shuffled(index, self.training_size, f"{self.key} {epoch}")
        return self._in_first_epoch(index) if self.held_out_size else self.locate(index)

    def held_out(self) -> list[Location]:
        return [self._in_first_epoch(index) for index in range(self.training_size, self.size)]

    def _in_first_epoch(self, index: int) -> Location:
        return self.locate(shuffled(index, self.size, f"{self.key} 0"))

    def locate(self, sequence: int) -> Location:
        index = int(np.searchsorted(self.first_sequence, sequence, side="right")) - 1
        return Location(self.shards[index], (sequence - int(self.first_sequence[index])) * self.seq_len)


class Order:
    def __init__(
        self, corpus: Corpus, seed: int, global_batch: int, seq_len: int, weights: Mapping[str, float], held_out: int
    ) -> None:
        """Holds out `held_out` sequences, or fewer of a small corpus. The weights apply to those too."""
        self.seed, self.global_batch = seed, global_batch
        self.shares = domain_shares(corpus, weights)
        if self.shares:
            self.pools = [
                Pool(corpus, corpus.shards_of(domain), seq_len, f"{seed} domain {domain}", count)
                for domain, count in zip(self.shares, self._counts(held_out), strict=True)
            ]
        else:
            self.pools = [Pool(corpus, list(range(len(corpus.shards))), seq_len, str(seed), held_out)]
        for domain, pool in zip(self.shares or [None], self.pools, strict=True):
            if pool.size == 0:
                raise _too_short(corpus, seq_len, domain)
        self.held_out = [location for pool in self.pools for location in pool.held_out()]
        if held_out and not self.held_out:
            raise InputError(
                f"{corpus.name} is too small to hold out a sequence for train.eval_every. "
                "Tokenize more text, or name other shards in data.eval_path."
            )

    def locate(self, step: int, row: int) -> Location:
        """The sequence in this row of the step's global batch. Steps count from 1."""
        first_sample = (step - 1) * self.global_batch
        if not self.shares:
            return self.pools[0].training(first_sample + row)
        # Domains take turns in a fixed rhythm. Unshuffled, a rank could get the same domain in every step.
        sample = first_sample + shuffled(row, self.global_batch, f"{self.seed} step {step}")
        remaining_share = Fraction(1)
        for pool, share in zip(self.pools, self.shares.values(), strict=True):
            draws_before = int(sample * share / remaining_share)
            if int((sample + 1) * share / remaining_share) > draws_before:
                return pool.training(draws_before)
            sample, remaining_share = sample - draws_before, remaining_share - share
        raise AssertionError("the last domain takes all that remains")

    def epochs(self, steps: int) -> list[float]:
        """How many times these steps go through each pool."""
        samples = steps * self.global_batch
        counts = self._counts(samples) if self.shares else [samples]
        return [count / pool.training_size for count, pool in zip(counts, self.pools, strict=True)]

    def _counts(self, samples: int) -> list[int]:
        """Each domain's count among the first `samples`. In turn, each takes its share of what the earlier left."""
        counts, remaining_share = [], Fraction(1)
        for share in self.shares.values():
            counts.append(int(samples * share / remaining_share))
            samples, remaining_share = samples - counts[-1], remaining_share - share
        return counts


def held_out_size(config: Config) -> int:
    """How many sequences of the training corpus the config asks to hold out."""
    train = config.train
    return train.eval_batches * train.global_batch if train.eval_every and not config.data.eval_path else 0


def spread_over(corpus: Corpus, seq_len: int, most: int) -> list[Location]:
    """All of a corpus's sequences, or `most` of them at even distances. No seed has a part in the choice."""
    pool = Pool(corpus, list(range(len(corpus.shards))), seq_len, key="", wanted_held_out=0)
    if pool.size == 0:
        raise _too_short(corpus, seq_len, None)
    count = min(most, pool.size)
    return [pool.locate(index * pool.size // count) for index in range(count)]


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


def shuffled(index: int, size: int, key: str) -> int:
    """Entry `index` of a random permutation of range(size), without holding the permutation.

    A Feistel network permutes the next power of four, and is applied again until it lands inside the range.
    Unlike a library's generator, it gives the same order in every version of everything.
    """
    bits = ((size - 1).bit_length() + 1) // 2
    mask = (1 << bits) - 1
    while True:
        left, right = index >> bits, index & mask
        for turn in range(4):
            noise = hashlib.blake2b(f"{key} {turn} {right}".encode(), digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(noise, "little") & mask)
        index = left << bits | right
        if index < size:
            return index
