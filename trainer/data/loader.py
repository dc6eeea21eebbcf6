"""The data loader: which sequences of a step, and which of their positions, a rank gets, and reading them.

There is no DataLoader or DistributedSampler, since there is no state: order.py maps a sample's number to its tokens.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from moescope.planning.config import Config
from moescope.trainer.data.corpus import Corpus, open_corpus
from moescope.trainer.data.mixture import Mixture
from moescope.trainer.data.order import Order, held_out_size
from moescope.trainer.data.shuffle import Location


@dataclass(frozen=True, slots=True)
class Batch:
    tokens: Tensor  # int64 [rows, length]
    targets: Tensor  # int64 [rows, length]: the token after each.
    documents: Tensor  # int32 [rows, length]: counts up from 0 in each row, at each document's start.
    samples: Tensor  # int64 [rows]: how many sequences of the run came before this one.
    domains: tuple[str, ...]


def rank_sequences(config: Config, rank: int, microbatch: int) -> range:
    """Which rows of the step's global batch make up this microbatch of this rank.

    The dp and the ep ranks all get different sequences, and the pp and cp ranks the same. A microbatch is
    `train.micro_batch` neighbours in every mesh, so a loss taken over one does not depend on the mesh.
    """
    mesh, at, size = config.mesh, config.mesh.position(rank), config.train.micro_batch
    first = ((microbatch * mesh.dp + at.dp) * mesh.ep + at.ep) * size
    return range(first, first + size)


def rank_positions(config: Config, rank: int) -> Tensor:
    """Which positions of each sequence a rank holds. Context parallelism shares them out."""
    mesh, seq_len = config.mesh, config.train.seq_len
    blocks = zigzag(mesh.position(rank).cp, mesh.cp, seq_len) if mesh.cp > 1 else (range(seq_len),)
    return torch.tensor([position for block in blocks for position in block])


def zigzag(index: int, cp: int, seq_len: int) -> tuple[range, range]:
    """The positions of a cp rank: an early block and its late mirror, so that causal attention costs all the same."""
    block = seq_len // (2 * cp)
    mirror = 2 * cp - 1 - index
    return range(index * block, (index + 1) * block), range(mirror * block, (mirror + 1) * block)


class Loader:
    def __init__(
        self, corpus: Corpus, seed: int, global_batch: int, seq_len: int, weights: Mapping[str, float] | None = None,
        held_out: int = 0, earlier: Sequence[Mixture] = (),
    ) -> None:  # fmt: skip
        self.corpus, self.global_batch, self.seq_len = corpus, global_batch, seq_len
        self.order = Order(corpus, seed, global_batch, seq_len, weights or {}, held_out, earlier)

    def batch(self, step: int, rows: Sequence[int]) -> Batch:
        """These rows of the step's global batch. Steps count from 1."""
        samples = [(step - 1) * self.global_batch + row for row in rows]
        return read_batch(self.corpus, [self.order.locate(step, row) for row in rows], self.seq_len, samples)


def open_loader(config: Config, tokenizer: str = "", mixtures: Sequence[Mixture] = (), after_step: int = 0) -> Loader:
    """For the steps after `after_step`. `mixtures` has the data's weights up to there, and perhaps beyond."""
    train, corpus = config.train, open_corpus(config.data.path, config.model.vocab_size, tokenizer=tokenizer)
    earlier = [mixture for mixture in mixtures if mixture.last_step < after_step]
    if after_step and (unfinished := mixtures[len(earlier) :]):
        earlier.append(Mixture(after_step, unfinished[0].weights))
    if earlier and earlier[-1].weights == config.data.weights:
        earlier.pop()
    weights, held_out = config.data.weights, held_out_size(config)
    return Loader(corpus, train.seed, train.global_batch, train.seq_len, weights, held_out, earlier)


def read_batch(corpus: Corpus, locations: Sequence[Location], seq_len: int, samples: Sequence[int]) -> Batch:
    text = np.empty((len(locations), seq_len + 1), np.int64)
    documents = np.empty((len(locations), seq_len), np.int32)
    for row, (shard, first_token) in enumerate(locations):
        text[row], starts = corpus.read(shard, first_token, first_token + seq_len + 1), corpus.arrays(shard).starts
        begun = np.searchsorted(starts, np.arange(first_token, first_token + seq_len), side="right")
        documents[row] = begun - begun[0]
    return Batch(
        torch.from_numpy(text[:, :-1].copy()),
        torch.from_numpy(text[:, 1:].copy()),
        torch.from_numpy(documents),
        torch.tensor(samples, dtype=torch.int64),
        tuple(corpus.shards[location.shard].domain for location in locations),
    )
