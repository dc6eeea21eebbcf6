"""Whether a folder of shards is sound, and suits a config. Training looks only at their sizes, which is quicker."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from moescope.planning.config import Config
from moescope.planning.errors import InputError
from moescope.trainer.data.corpus import open_corpus
from moescope.trainer.data.order import Order, held_out_size
from moescope.trainer.data.shards import MANIFEST, tokens_file


def check_data(folder: Path, config: Config, max_epochs: float | None = None) -> Iterator[tuple[str, bool, str]]:
    if not (folder / MANIFEST).is_file():
        raise InputError(f"{folder} has no {MANIFEST}. Name the folder that `moescope tokenize --out` wrote.")
    try:
        corpus = open_corpus(str(folder), config.model.vocab_size)
    except InputError as error:
        yield "opens", False, str(error)
        return
    yield "opens", True, f"a vocabulary of {corpus.vocab_size:,}; domains: {', '.join(corpus.domains)}"
    damaged = []
    for index, shard in enumerate(corpus.shards):
        with tokens_file(folder, index).open("rb") as file:
            unchanged = hashlib.file_digest(file, "sha256").hexdigest() == shard.sha256
        starts = corpus.arrays(index)[1]
        if not (unchanged and starts[0] == 0 and starts[-1] < shard.tokens and (np.diff(starts) > 0).all()):
            damaged.append(index)
    found = f"shard {damaged[0]} has changed since it was written" if damaged else "every shard is as it was written"
    yield "unchanged", not damaged, found
    train = config.train
    try:
        order = Order(corpus, train.seed, train.global_batch, train.seq_len, config.data.weights, held_out_size(config))
    except InputError as error:
        yield "enough", False, str(error)
        return
    sequences, epochs = sum(pool.training_size for pool in order.pools), max(order.epochs(train.steps))
    seen = "the most repeated domain" if order.shares else "each"
    yield (
        "enough",
        sequences >= train.global_batch and (max_epochs is None or epochs <= max_epochs),
        f"{sequences:,} sequences, {train.global_batch:,} per step: the run sees {seen} {epochs:.3g} times",
    )
