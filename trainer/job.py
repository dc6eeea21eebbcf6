"""What a training job is to do, checked before any work starts. Free of torch, so that a refusal is instant."""

import importlib.util
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from moescope.instrumentation.schema import is_run, read_run, require_idle, require_unused
from moescope.planning.assumed import is_config_json
from moescope.planning.config import FINE_TUNING_LR, Config, from_dict, load_config, to_dict
from moescope.planning.errors import InputError
from moescope.planning.hf_config import HfModel, check_fits, read_model
from moescope.planning.hub import model_folder
from moescope.planning.placement import Placement, with_placement
from moescope.trainer.data.corpus import Corpus, open_corpus, same_tokenizer
from moescope.trainer.data.order import Mixture, Order, held_out_size, spread_over

# A checkpoint's tensors and its place in the data depend on these, so a resume cannot change them.
_FIXED = ("model.", "train.seed", "train.global_batch", "train.seq_len", "optimizer.name")
_OTHER_TOKENIZERS = ("tokenizer.model", "tiktoken.model", "vocab.json")  # Forms that cannot be read here.


@dataclass(frozen=True, slots=True)
class Job:
    config: Config
    run: Path
    placement: Placement
    last_step: int
    init: Path | None = None  # A Hugging Face folder to start from.
    resume: bool = False
    capture_step: int | None = None  # For the PyTorch profiler. Under nsys the recorder is told from outside.
    notes: tuple[str, ...] = ()
    expert_order: Any = None  # How `placement --for huggingface` renumbered the experts of `init`.
    tokenizer: str = ""  # The folder with the model's tokenizer. Without one, the built-in corpus is bytes.
    mixtures: tuple[Mixture, ...] = ()  # The data's weights in the steps that a resumed run has behind it.


def under_torchrun() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def plan_job(
    source: str, overrides: Sequence[str] = (), run: Path | None = None, init: Path | None = None, resume: bool = False,
    until: int | None = None,
) -> Job:  # fmt: skip
    """A job from a preset or a config file. `until` ends it early, without changing the learning rate's schedule."""
    if run is None and (resume or under_torchrun()):
        raise InputError(f"{'--resume' if resume else 'torchrun'} needs to know the run's folder. Add --out RUN.")
    run = run or Path("runs", f"{Path(source).stem}-{time.strftime('%Y%m%d-%H%M%S')}")
    # There may be no run yet to resume: a job that is queued again has the same command line as the first time.
    before = read_run(run) if resume and is_run(run) else {}
    if before and "config" not in before:
        raise InputError(f"{run} was not made by `moescope train`, so it cannot be resumed. Name another folder.")
    stored = from_dict(before["config"]) if before else None

    init = init and model_folder(init)
    base = read_model(init) if init else None
    model = base.architecture if base else None
    if stored and before.get("init") and not init:
        init, model = Path(before["init"]), stored.model
    config, placement = with_placement(load_config(source, overrides, model, stored))
    if init and not stored:
        check_fits(init, config.model)
    if until is not None and until > config.train.steps:
        config = replace(config, train=replace(config.train, steps=until))
    _check_launch(config, run, resumes=stored is not None)

    tokenizer = _tokenizer(config, run if stored else init)
    corpus = open_corpus(config.data.path, config.model.vocab_size, tokenizer=tokenizer)
    notes = [*_model_notes(source, config, base if not stored else None), *_data_notes(config, corpus, tokenizer)]
    mixtures: list[Mixture] = []
    if stored:
        same_corpus = before.get("data", {}).get("fingerprint") == corpus.fingerprint
        notes = [*_changes(run, stored, config, same_corpus), *notes]
        if same_corpus:
            mixtures = [Mixture(**mixture) for mixture in before["data"].get("earlier_weights", ())]
            mixtures.append(Mixture(stored.train.steps, stored.data.weights))
    return Job(
        config, run, placement, until or config.train.steps, init and init.resolve(), resume=stored is not None,
        notes=tuple(notes), expert_order=before.get("expert_order", base.expert_order if base else {}),
        tokenizer=tokenizer, mixtures=tuple(mixtures),
    )  # fmt: skip


def _check_launch(config: Config, run: Path, resumes: bool) -> None:
    if under_torchrun() and (size := os.environ["WORLD_SIZE"]) != str(config.mesh.size):
        raise InputError(
            f"torchrun started {size} processes, but parallel.pp × dp × cp × ep = {config.mesh.size}. "
            "Change the mesh with --set, or the number of processes."
        )
    if not resumes:
        require_unused(run)
    elif not under_torchrun():
        require_idle(run)
    for key, wanted, package in (
        ("log.tensorboard", config.log.tensorboard, "tensorboard"),
        ("log.wandb_project", config.log.wandb_project, "wandb"),
    ):
        if wanted and importlib.util.find_spec(package) is None:
            raise InputError(f"{key} is set, but {package} is not installed. Run: pip install {package}")


def _tokenizer(config: Config, folder: Path | None) -> str:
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


def _model_notes(source: str, config: Config, base: HfModel | None) -> Iterator[str]:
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


def _data_notes(config: Config, corpus: Corpus, tokenizer: str) -> Iterator[str]:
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


def _changes(run: Path, stored: Config, config: Config, same_corpus: bool) -> Iterator[str]:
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
