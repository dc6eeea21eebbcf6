"""The batches that `evaluate` scores, from an array of token ids or from shards."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from tokenize import TokenError

import numpy as np
import torch

from moescope.planning.errors import InputError
from moescope.trainer.data.corpus import Corpus
from moescope.trainer.data.loader import Batch, read_batch
from moescope.trainer.data.shuffle import Location, Pool

BATCH_TOKENS = 8192
LEAST_BATCHES = 8  # A recorded batch counts as one all-to-all, and `placement` needs some to hold out.

LazyBatch = Callable[[], Batch]


def is_array(path: Path) -> bool:
    if path.suffix.lower() == ".npy":
        return True
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(6) == np.lib.format.MAGIC_PREFIX


def array_batches(sequences: np.ndarray) -> list[LazyBatch]:
    """Each row is one sequence and one document, with no domain."""
    rows = _batch_rows(*sequences.shape)

    def read(first: int) -> Batch:
        ids = torch.from_numpy(sequences[first : first + rows].astype(np.int64, order="C"))
        documents = torch.zeros_like(ids[:, 1:], dtype=torch.int32)
        return Batch(ids[:, :-1], ids[:, 1:], documents, torch.arange(first, first + len(ids)), ())

    return [partial(read, first) for first in range(0, len(sequences), rows)]


def corpus_batches(corpus: Corpus, seq_len: int, max_sequences: int | None) -> list[LazyBatch]:
    """Every token but a shard's first is a target once, unless `max_sequences` picks some, equally from each domain."""
    pools = {domain: Pool(corpus, corpus.shards_of(domain), seq_len, seed=0) for domain in corpus.domains}
    tails: dict[str, list[tuple[list[Location], int]]] = {domain: [] for domain in pools}
    for index, shard in enumerate(corpus.shards):
        if length := (shard.tokens - 1) % seq_len:  # What is left of a shard is a shorter sequence.
            tails[shard.domain].append(([Location(index, shard.tokens - 1 - length)], length))
    quotas = {domain: pool.size + len(tails[domain]) for domain, pool in pools.items()}
    left = max_sequences or sum(quotas.values())
    for done, domain in enumerate(sorted(quotas, key=quotas.__getitem__)):  # A small one leaves more to the rest.
        quotas[domain] = min(quotas[domain], left // (len(quotas) - done))
        left -= quotas[domain]
    locations = [location for domain, pool in pools.items() for location in pool.spread(quotas[domain])]
    rows = _batch_rows(len(locations), seq_len)
    groups = [(locations[first : first + rows], seq_len) for first in range(0, len(locations), rows)]
    groups += [tail for domain, pool in pools.items() for tail in tails[domain][: max(quotas[domain] - pool.size, 0)]]
    batches: list[LazyBatch] = []
    first_sample = 0
    for group, length in groups:
        batches.append(partial(read_batch, corpus, group, length, range(first_sample, first_sample + len(group))))
        first_sample += len(group)
    return batches


def _batch_rows(sequences: int, length: int) -> int:
    return max(min(BATCH_TOKENS // length, sequences // LEAST_BATCHES), 1)


def read_tokens(path: Path, vocab_size: int) -> np.ndarray:
    """Map a .npy file of any integer type. An array of objects would be unpickled, so it is refused."""
    advice = "Save an integer array of [sequences, length] with numpy.save."
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except (OSError, ValueError, TypeError, OverflowError, SyntaxError, TokenError, RecursionError) as error:
        raise InputError(f"{path} cannot be read as a .npy file: {error}. {advice}") from error
    if array.dtype.kind not in "iu" or array.ndim != 2:
        raise InputError(f"{path} holds {array.dtype} of shape {array.shape}. {advice}")
    if array.shape[0] < 1 or array.shape[1] < 2:
        raise InputError(f"{path} has shape {array.shape}, so no token follows another. {advice}")
    if array.min() < 0 or array.max() >= vocab_size:
        row, position = np.unravel_index(((array < 0) | (array >= vocab_size)).argmax(), array.shape)
        raise InputError(
            f"{path}: sequence {row}, position {position} holds {array[row, position]}, outside the model's "
            f"vocabulary of 0 to {vocab_size - 1}. Use the model's own tokenizer, and no padding or label masks."
        )
    return array
