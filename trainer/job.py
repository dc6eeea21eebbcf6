"""What a training job is to do, checked before any work starts. Free of torch, so that a refusal is instant."""

import importlib.util
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from moescope.instrumentation.schema import is_run, read_run, require_idle, require_unused
from moescope.planning.config import Config, from_dict, load_config
from moescope.planning.errors import InputError
from moescope.planning.hf_config import check_fits, read_model
from moescope.planning.hub import model_folder
from moescope.planning.placement import Placement, with_placement
from moescope.trainer.data.corpus import open_corpus
from moescope.trainer.data.mixture import Mixture
from moescope.trainer.job_notes import data_notes, model_notes, model_tokenizer, resume_notes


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

    tokenizer = model_tokenizer(config, run if stored else init)
    corpus = open_corpus(config.data.path, config.model.vocab_size, tokenizer=tokenizer)
    notes = [*model_notes(source, config, base if not stored else None), *data_notes(config, corpus, tokenizer)]
    mixtures: list[Mixture] = []
    if stored:
        same_corpus = before.get("data", {}).get("fingerprint") == corpus.fingerprint
        notes = [*resume_notes(run, stored, config, same_corpus), *notes]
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
