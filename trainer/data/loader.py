"""Reads a step's sequences from the corpus, and those held out for validation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from moescope.planning.config import Config
from moescope.planning.errors import InputError
from moescope.trainer.data.corpus import Corpus, open_corpus
from moescope.trainer.data.order import Location, Order, held_out_size, spread_over

IGNORED = -1  # The target of padding, which the loss skips.


@dataclass(frozen=True, slots=True)
class Batch:
    tokens: Tensor  # int64 [rows, length]
    targets: Tensor  # int64 [rows, length]: the token after each.
    documents: Tensor  # int32 [rows, length]: counts up from 0 in each row, at each document's start.
    samples: Tensor  # int64 [rows]: how many sequences of the run came before this one.
    domains: tuple[str, ...]


class Loader:
    def __init__(
        self, corpus: Corpus, seed: int, global_batch: int, seq_len: int, weights: Mapping[str, float] | None = None,
        held_out: int = 0,
    ) -> None:  # fmt: skip
        self.corpus, self.global_batch, self.seq_len = corpus, global_batch, seq_len
        self.order = Order(corpus, seed, global_batch, seq_len, weights or {}, held_out)

    def batch(self, step: int, rows: Sequence[int]) -> Batch:
        """These rows of the step's global batch. Steps count from 1."""
        samples = [(step - 1) * self.global_batch + row for row in rows]
        return read_batch(self.corpus, [self.order.locate(step, row) for row in rows], self.seq_len, samples)


def open_loader(config: Config) -> Loader:
    train, corpus = config.train, open_corpus(config.data.path, config.model.vocab_size)
    return Loader(corpus, train.seed, train.global_batch, train.seq_len, config.data.weights, held_out_size(config))


class ValidationSet:
    """The same sequences at every evaluation, as whole global batches. Padding fills the last."""

    def __init__(self, config: Config, loader: Loader) -> None:
        train = config.train
        self.global_batch, self.seq_len = train.global_batch, train.seq_len
        if config.data.eval_path:
            self.corpus = open_corpus(config.data.eval_path, config.model.vocab_size, "data.eval_path")
            self.locations = spread_over(self.corpus, train.seq_len, train.eval_batches * train.global_batch)
        else:
            self.corpus, self.locations = loader.corpus, loader.order.held_out
        self.tokens = len(self.locations) * train.seq_len
        self.batches = -(-len(self.locations) // train.global_batch)

    def batch(self, index: int, rows: Sequence[int]) -> Batch:
        """These rows of a global batch, counted from 0."""
        samples, count = [index * self.global_batch + row for row in rows], len(self.locations)
        # Padding repeats real sequences, which route as evenly as any others.
        batch = read_batch(self.corpus, [self.locations[sample % count] for sample in samples], self.seq_len, samples)
        batch.targets[batch.samples >= count] = IGNORED
        return batch


def read_batch(corpus: Corpus, locations: Sequence[Location], seq_len: int, samples: Sequence[int]) -> Batch:
    text = np.empty((len(locations), seq_len + 1), np.int64)
    documents = np.empty((len(locations), seq_len), np.int32)
    for row, (shard, first_token) in enumerate(locations):
        tokens, starts = corpus.arrays(shard)
        text[row] = tokens[first_token : first_token + seq_len + 1]
        if text[row].max() >= corpus.vocab_size:
            raise InputError(
                f"{corpus.name}: token {first_token + text[row].argmax()} of shard {shard} is {text[row].max()}, "
                f"outside the vocabulary of {corpus.vocab_size}. The shard is damaged: tokenize again."
            )
        begun = np.searchsorted(starts, np.arange(first_token, first_token + seq_len), side="right")
        documents[row] = begun - begun[0]
    return Batch(
        torch.from_numpy(text[:, :-1].copy()),
        torch.from_numpy(text[:, 1:].copy()),
        torch.from_numpy(documents),
        torch.tensor(samples, dtype=torch.int64),
        tuple(corpus.shards[location.shard].domain for location in locations),
    )
