"""The notes that a job starts with, on its model, its data and what a resume changes. A mismatch is refused."""

from collections.abc import Iterator
from pathlib import Path

from moescope.planning.assumed import is_config_json
from moescope.planning.config import FINE_TUNING_LR, Config, to_dict
from moescope.planning.errors import InputError
from moescope.planning.hf_config import HfModel, read_model
from moescope.trainer.data.corpus import Corpus, open_corpus, same_tokenizer
from moescope.trainer.data.order import Order, held_out_size
from moescope.trainer.data.validation import spread_over

# A checkpoint's tensors and its place in the data depend on these, so a resume cannot change them.
_FIXED = ("model.", "train.seed", "train.global_batch", "train.seq_len", "optimizer.name")
_OTHER_TOKENIZERS = ("tokenizer.model", "tiktoken.model", "vocab.json")  # Forms that cannot be read here.


def model_tokenizer(config: Config, folder: Path | None) -> str:
    """The folder of `--init` or of a resumed run, if it has the tokenizer that the weights were trained with."""
    if folder is None:
        return ""
    if not (folder / "tokenizer.json").is_file():
        if not config.data.path and any((folder / name).is_file() for name in _OTHER_TOKENIZERS):
            raise InputError(
                f"{folder} has a tokenizer but no tokenizer.json, so the built-in text cannot be put in its ids. Write "
                "one with transformers' AutoTokenizer.save_pretrained, or set data.path to shards made with it."
            )
        return ""
    if config.data.path and not same_tokenizer(folder, config.data.path):
        raise InputError(
            f"data.path = {config.data.path!r} was made with another tokenizer than that of {folder}, so its ids mean "
            f"other words to the model. Make the shards with `moescope tokenize --tokenizer {folder}`."
        )
    return str(folder.resolve())


def model_notes(source: str, config: Config, base: HfModel | None) -> Iterator[str]:
    if base is not None:
        yield from base.notes
        if config.model.num_layers < base.architecture.num_layers:
            yield f"only the first {config.model.num_layers} of the folder's layers are taken"
        if config.optimizer.lr == FINE_TUNING_LR:
            yield f"optimizer.lr is {FINE_TUNING_LR:g}, the default for a model that is trained already"
    elif is_config_json(source):
        yield from read_model(source).notes
        yield "a config.json starts from random weights. --init HF_DIR loads a folder's."
    if config.balance.forced:
        yield (
            "balance.forced is on: made-up, even routing replaces the routers' choices, so this run measures speed, "
            "and its loss and routing tables mean nothing"
        )


def data_notes(config: Config, corpus: Corpus, tokenizer: str) -> Iterator[str]:
    """What the weights and the held-out loss do to this corpus, or a refusal if it does not suit them."""
    train, data = config.train, config.data
    order = Order(corpus, train.seed, train.global_batch, train.seq_len, data.weights, held_out_size(config))
    if tokenizer and not data.path:
        yield "data.path is not set, so this trains on the built-in text, in the model's own tokens"
    if order.shares:
        mixture = zip(order.shares.items(), order.epochs(train.steps), strict=True)
        parts = [f"{domain} {float(share):.1%} ({epochs:.3g} epochs)" for (domain, share), epochs in mixture]
        yield f"mixture: {', '.join(parts)}"
        if unused := [domain for domain in corpus.domains if domain not in order.shares]:
            yield f"left out of training, having no weight in data.weights: {', '.join(unused)}"
    if order.held_out:
        yield f"{len(order.held_out):,} sequences are held out of training, for val_loss"
    if data.eval_path and not train.eval_every:
        raise InputError("data.eval_path is set, but train.eval_every is 0. Set it to the steps between evaluations.")
    if data.eval_path:
        validation = open_corpus(data.eval_path, config.model.vocab_size, "data.eval_path")
        if not same_tokenizer(data.path or tokenizer, data.eval_path):
            raise InputError(
                f"data.eval_path = {data.eval_path!r} was made with another tokenizer than {corpus.name}. "
                "Tokenize both with the same one."
            )
        spread_over(validation, train.seq_len, most=1)


def resume_notes(run: Path, stored: Config, config: Config, same_corpus: bool) -> Iterator[str]:
    """A note for each setting that a resume changes, or a refusal if it cannot."""
    stored_tables = to_dict(stored)
    for section, table in to_dict(config).items():
        for name, now in table.items():
            key, was = f"{section}.{name}", stored_tables[section].get(name)
            if now != was and key.startswith(_FIXED):
                raise InputError(
                    f"{run} was trained with {key} = {was}, which a resume cannot change to {now}. "
                    "Give the run's own config and --set options, or export it and start a new run with --init."
                )
            if now != was:
                yield f"{key} was {was!r} and is now {now!r}"
    if held_out_size(config) not in (0, held_out_size(stored)):
        yield "other sequences are held out than before: earlier steps may have trained on them, which lowers val_loss"
    if not same_corpus:
        yield "the corpus has changed, so the steps to come see other tokens than the unbroken run would have"
