"""Whether a folder of shards is sound, and suits a config. Training checks only what it reads."""

from collections.abc import Iterator
from pathlib import Path

from moescope.planning.config import Config
from moescope.planning.errors import InputError
from moescope.trainer.data.corpus import open_corpus
from moescope.trainer.data.order import Order, held_out_size
from moescope.trainer.data.shards import MANIFEST


def check_data(folder: Path, config: Config, max_epochs: float | None = None) -> Iterator[tuple[str, bool, str]]:
    if not (folder / MANIFEST).is_file():
        raise InputError(f"{folder} has no {MANIFEST}. Name the folder that `moescope tokenize --out` wrote.")
    try:
        corpus = open_corpus(str(folder), config.model.vocab_size)
    except InputError as error:
        yield "opens", False, str(error)
        return
    yield "opens", True, f"a vocabulary of {corpus.vocab_size:,}; domains: {', '.join(corpus.domains)}"
    try:
        for index, shard in enumerate(corpus.shards):
            corpus.check_shard(index)
            corpus.read(index, 0, shard.tokens)
        yield "unchanged", True, "every shard is as it was written"
    except InputError as error:
        yield "unchanged", False, str(error)
    train = config.train
    try:
        order = Order(corpus, train.seed, train.global_batch, train.seq_len, config.data.weights, held_out_size(config))
    except InputError as error:
        yield "enough", False, str(error)
        return
    sequences, epochs = sum(order.sizes[domain] for domain in order.shares or [""]), max(order.epochs(train.steps))
    seen = "the most repeated domain" if order.shares else "each"
    yield (
        "enough",
        sequences >= train.global_batch and (max_epochs is None or epochs <= max_epochs),
        f"{sequences:,} sequences, {train.global_batch:,} per step: the run sees {seen} {epochs:.3g} times",
    )
