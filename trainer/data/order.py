"""Which sequence of a corpus each sample of a run is. That follows from the seed alone, so there is no state to save.

Sequences are drawn from pools: one pool of all shards, or with `data.weights` one for each domain. A pool visits its
sequences once per epoch, in a new order each time. What it holds out for validation is the end of its first epoch, so
up to there a run trains on the same tokens whether or not it holds anything out. If a resume changes the weights, each
domain goes on from the sequence that it had come to.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from moescope.planning.config import Config
from moescope.planning.errors import InputError
from moescope.trainer.data.corpus import Corpus
from moescope.trainer.data.mixture import Mixture, PoolByDomain, domain_counts, domain_shares
from moescope.trainer.data.shuffle import Location, Pool, shuffled


class Order:
    def __init__(
        self, corpus: Corpus, seed: int, global_batch: int, seq_len: int, weights: Mapping[str, float], held_out: int,
        earlier: Sequence[Mixture] = (),
    ) -> None:  # fmt: skip
        """For the steps after those of `earlier`. Holds out `held_out` sequences, mixed as the run's first step was."""
        self.seed, self.global_batch, self.earlier = seed, global_batch, earlier
        self.by_domain: PoolByDomain | None = None
        if first_shares := domain_shares(corpus, earlier[0].weights if earlier else weights):
            held = domain_counts(first_shares, held_out)
            self.pools = {
                domain: Pool(corpus, corpus.shards_of(domain), seq_len, seed, held[domain], domain)
                for domain in (*first_shares, *corpus.domains)
            }
            self.sizes = {domain: pool.training_size for domain, pool in self.pools.items()}
        else:
            self.pools = {"": Pool(corpus, list(range(len(corpus.shards))), seq_len, seed, held_out)}
            self.by_domain = PoolByDomain(self.pools[""], corpus) if earlier else None
            self.sizes = self.by_domain.sizes if self.by_domain else {"": self.pools[""].training_size}

        # After a change, no weights mean shares by size.
        self.shares = domain_shares(corpus, weights or self.sizes) if weights or earlier else {}
        for domain in self.shares or [""]:
            if self.sizes[domain] == 0:
                raise too_short(corpus, seq_len, domain or None)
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
                self.drawn += domain_counts(domain_shares(corpus, earlier_weights or self.sizes), samples)
            self.first_sample += samples

    def locate(self, step: int, row: int) -> Location:
        """The sequence in this row of the step's global batch. Steps count from 1."""
        sample = (step - 1) * self.global_batch - self.first_sample
        if not self.shares:
            return self.pools[""].training(sample + row)
        # Domains take turns in a fixed rhythm. Unshuffled, a rank could get the same domain in every step.
        sample += int(shuffled(np.array([row]), self.global_batch, f"{self.seed} step {step}")[0])
        before = domain_counts(self.shares, sample)
        (domain,) = domain_counts(self.shares, sample + 1) - before
        draw = self.drawn[domain] + before[domain]
        return self.by_domain.training(domain, draw) if self.by_domain else self.pools[domain].training(draw)

    def epochs(self, steps: int) -> list[float]:
        """How many times these steps go through each domain that has a share, or else through the corpus."""
        samples = steps * self.global_batch
        counts = domain_counts(self.shares, samples) if self.shares else {"": samples}
        return [drawn / self.sizes[domain] for domain, drawn in counts.items()]


def held_out_size(config: Config) -> int:
    """How many sequences of the training corpus the config asks to hold out."""
    train = config.train
    return train.eval_batches * train.global_batch if train.eval_every and not config.data.eval_path else 0


def too_short(corpus: Corpus, seq_len: int, domain: str | None) -> InputError:
    lacking = f"no domain of {corpus.name} has" if domain is None else f"the domain {domain!r} of {corpus.name} lacks"
    return InputError(
        f"{lacking} the {seq_len + 1} tokens that one sequence needs. Tokenize more text, or shorten the sequences."
    )
