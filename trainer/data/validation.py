"""The sequences on which the held-out loss is measured."""

from collections.abc import Sequence

from moescope.planning.config import Config
from moescope.trainer.data.corpus import Corpus, open_corpus
from moescope.trainer.data.loader import Batch, Loader, read_batch
from moescope.trainer.data.order import too_short
from moescope.trainer.data.shuffle import Location, Pool

IGNORED = -1  # The target of padding, which the loss skips.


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


def spread_over(corpus: Corpus, seq_len: int, most: int) -> list[Location]:
    pool = Pool(corpus, list(range(len(corpus.shards))), seq_len, seed=0)
    if pool.size == 0:
        raise too_short(corpus, seq_len, None)
    return pool.spread(most)
