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
from moescope.planning.config import Config, from_dict, load_config, to_dict
from moescope.planning.errors import InputError
from moescope.planning.hf_config import check_fits, read_model
from moescope.planning.placement import Placement, with_placement
from moescope.trainer.data.corpus import Corpus, open_corpus, same_tokenizer
from moescope.trainer.data.order import Order, held_out_size, spread_over
from moescope.trainer.huggingface.hub import model_folder

# A checkpoint's tensors and its place in the data depend on these, so a resume cannot change them.
_FIXED = ("model.", "train.seed", "train.global_batch", "train.seq_len", "optimizer.name")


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
    before = read_run(run) if resume and is_run(run) else None
    if before is not None and "config" not in before:
        raise InputError(f"{run} was not made by `moescope train`, so it cannot be resumed. Name another folder.")
    init = init and model_folder(init)
    base = read_model(init) if init else None
    model = base.architecture if base else None
    if before is not None and before.get("init") and not init:
        init, model = Path(before["init"]), from_dict(before["config"]).model
    config, placement = with_placement(load_config(source, overrides, model))
    if init and before is None:
        check_fits(init, config.model)
    if until is not None and until > config.train.steps:
        config = replace(config, train=replace(config.train, steps=until))

    if under_torchrun():
        if (size := os.environ["WORLD_SIZE"]) != str(config.mesh.size):
            raise InputError(
                f"torchrun started {size} processes, but parallel.pp × dp × cp × ep = {config.mesh.size}. "
                "Change the mesh with --set, or the number of processes."
            )
    elif before is None:
        require_unused(run)
    else:
        require_idle(run)
    for key, wanted, package in (
        ("log.tensorboard", config.log.tensorboard, "tensorboard"),
        ("log.wandb_project", config.log.wandb_project, "wandb"),
    ):
        if wanted and importlib.util.find_spec(package) is None:
            raise InputError(f"{key} is set, but {package} is not installed. Run: pip install {package}")
    corpus = open_corpus(config.data.path, config.model.vocab_size)
    notes = () if before is None else tuple(_changes(run, before, config, corpus.fingerprint))
    notes += tuple(_data_notes(config, corpus))
    notes += base.notes if base else ()
    if base and config.model.num_layers < base.architecture.num_layers:
        notes += (
            f"only the first {config.model.num_layers} of the folder's {base.architecture.num_layers} layers are taken",
        )
    if is_config_json(source) and not init:
        notes += (
            *read_model(source).notes,
            "a config.json starts from random weights. --init HF_DIR loads a folder's.",
        )
    if config.balance.forced:
        notes += (
            "balance.forced is on: made-up, even routing replaces the routers' choices, so this run measures speed, "
            "and its loss and routing tables mean nothing",
        )
    last_step = until or config.train.steps
    expert_order = before.get("expert_order", {}) if before else base.expert_order if base else {}
    return Job(
        config, run, placement, last_step, init and init.resolve(), before is not None, None, notes, expert_order
    )


def _data_notes(config: Config, corpus: Corpus) -> Iterator[str]:
    """What the weights and the held-out loss do to this corpus, or a refusal if it does not suit them."""
    train, data = config.train, config.data
    order = Order(corpus, train.seed, train.global_batch, train.seq_len, data.weights, held_out_size(config))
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
        if not same_tokenizer(data.path, data.eval_path):
            raise InputError(
                f"data.eval_path = {data.eval_path!r} was made with another tokenizer than {corpus.name}. "
                "Tokenize both with the same one."
            )
        spread_over(validation, train.seq_len, most=1)


def _changes(run: Path, before: dict[str, Any], config: Config, fingerprint: str) -> Iterator[str]:
    """A note for each setting that a resume changes, or a refusal if it cannot."""
    stored_config = from_dict(before["config"])
    stored = to_dict(stored_config)
    for section, table in to_dict(config).items():
        for name, now in table.items():
            key, was = f"{section}.{name}", stored[section][name]
            if now != was and key.startswith(_FIXED):
                raise InputError(
                    f"{run} was trained with {key} = {was}, which a resume cannot change to {now}. "
                    "Give the run's own config and --set options, or export it and start a new run with --init."
                )
            if now != was:
                yield f"{key} was {was!r} and is now {now!r}"
    if reweighted := stored_config.data.weights != config.data.weights:
        yield "with other weights each domain goes on from another place, so some sequences repeat or are skipped"
    if held_out_size(config) and (reweighted or held_out_size(stored_config) != held_out_size(config)):
        yield "other sequences are held out than before: earlier steps may have trained on them, which lowers val_loss"
    if before.get("data", {}).get("fingerprint") != fingerprint:
        yield "the corpus has changed, so the steps to come see other tokens than the unbroken run would have"
