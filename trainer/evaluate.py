"""Score a run or a Hugging Face folder on an array of token ids, on shards or on text."""

import math
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import track

from moescope.instrumentation import Recorder
from moescope.planning.architecture import Architecture
from moescope.planning.errors import InputError
from moescope.trainer.checkpoint import CheckpointWeights
from moescope.trainer.data.corpus import open_corpus, same_tokenizer
from moescope.trainer.data.loader import Batch
from moescope.trainer.data.scoring import array_batches, corpus_batches, is_array, read_tokens
from moescope.trainer.data.shards import MANIFEST
from moescope.trainer.huggingface.read import FolderWeights
from moescope.trainer.log import say
from moescope.trainer.models.build import WeightSource, load_model
from moescope.trainer.models.layer import Model, Routing
from moescope.trainer.operators.loss import cross_entropy

FOLDER_SEQ_LEN = 2048  # For a Hugging Face folder, which does not say how long its training sequences were.


@dataclass(frozen=True, slots=True)
class ModelSource:
    """A model to score, and how it expects its text."""

    arch: Architecture
    weights: WeightSource
    tokenizer_folder: str  # Empty for the built-in corpus's bytes.
    seq_len: int
    mask_documents: bool


def evaluate(
    source: Path,
    data: Path,
    step: int | None = None,
    dtype: torch.dtype = torch.float32,
    device: str | None = None,
    record: Path | None = None,
    seq_len: int | None = None,
    max_sequences: int | None = None,
    tokenizer: str | None = None,
    text_key: str = "text",
) -> dict[str, Any]:
    """The mean next-token cross-entropy, with no auxiliary terms, on one device.

    `record` names a new run folder, which gets the routing of these tokens as its one step.
    """
    opened = _open(source, step)
    arch = opened.arch
    if device == "cuda" and not torch.cuda.is_available():
        raise InputError("--device cuda, but PyTorch finds no GPU. Use --device cpu, or see `moescope doctor`.")
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    if record and not arch.moe_layers:
        raise InputError(f"{source} has no experts, so there is no routing to record. Leave out --record.")
    with ExitStack() as stack:
        batches = stack.enter_context(_batches(opened, data, seq_len, max_sequences, tokenizer, text_key))
        try:
            model, recorder = load_model(arch, opened.weights, device, dtype).eval(), None
            if record is not None:
                recorder = Recorder(
                    record, num_layers=arch.num_layers, num_experts=arch.num_experts, top_k=arch.slots, device=device,
                    routing_every=1,
                )  # fmt: skip
                stack.enter_context(recorder)
                stack.enter_context(recorder.step())
            return _score(model, batches, opened.mask_documents and not is_array(data), recorder)
        except torch.OutOfMemoryError as error:
            raise InputError(f"{source} does not fit on one GPU. Use --precision bf16, or --device cpu.") from error


@torch.no_grad()
def _score(model: Model, batches: Iterable[Batch], mask_documents: bool, recorder: Recorder | None) -> dict[str, Any]:
    def watch(layer: int, routing: Routing) -> None:
        if recorder is not None:
            recorder.route(
                layer, routing.expert_ids, routing.weights, samples=batch.samples, token_ids=ids,
                domains=batch.domains or None,
            )  # fmt: skip

    device, summed_loss, sequences, tokens = model.head.weight.device, 0.0, 0, 0
    for batch in track(batches, "Evaluating", console=Console(stderr=True), transient=True):
        ids, targets = batch.tokens.to(device), batch.targets.to(device).flatten()
        features = model.features(ids, batch.documents if mask_documents else None, watch).flatten(0, 1)
        summed_loss += cross_entropy(features, model.head.weight, targets).item()
        sequences, tokens = sequences + len(ids), tokens + len(targets)
    loss = summed_loss / tokens
    if recorder is not None:
        recorder.metrics(loss=loss)
    perplexity = math.inf if loss > 700 else math.exp(loss)
    return {"loss": loss, "perplexity": perplexity, "sequences": sequences, "tokens": tokens}


@contextmanager
def _batches(
    opened: ModelSource,
    data: Path,
    seq_len: int | None,
    max_sequences: int | None,
    tokenizer: str | None,
    text_key: str,
) -> Iterator[Iterator[Batch]]:
    vocab_size, length = opened.arch.vocab_size, seq_len or opened.seq_len
    if is_array(data):
        if seq_len or tokenizer:
            raise InputError(f"{data} is already cut into sequences of ids. Leave out --seq-len and --tokenizer.")
        yield array_batches(read_tokens(data, vocab_size)[:max_sequences])
    elif (data / MANIFEST).is_file():
        corpus = open_corpus(str(data), vocab_size, "--data")
        if not same_tokenizer(tokenizer or opened.tokenizer_folder, data):
            raise InputError(
                f"{data} was made with another tokenizer than the model's, so its ids mean other words. "
                "Give the text itself, or name the model's real tokenizer with --tokenizer."
            )
        yield corpus_batches(corpus, length, max_sequences)
    else:
        from moescope.trainer.data.vocabulary import load_vocabulary
        from moescope.trainer.tokenize import tokenize

        folder = opened.tokenizer_folder
        if tokenizer is None and folder and not Path(folder, "tokenizer.json").is_file():
            raise InputError(f"{data} is text, and {folder} has no tokenizer.json. Name the model's with --tokenizer.")
        with tempfile.TemporaryDirectory(prefix="moescope-") as scratch:
            shards = Path(scratch, "shards")
            manifest = tokenize([str(data)], shards, load_vocabulary(tokenizer or folder or "bytes"), text_key)
            if manifest.vocab_size > vocab_size:
                raise InputError(
                    f"the tokenizer has {manifest.vocab_size} tokens and the model {vocab_size}. "
                    "Name the model's own with --tokenizer."
                )
            yield corpus_batches(open_corpus(str(shards), vocab_size), length, max_sequences)


def _open(source: Path, step: int | None) -> ModelSource:
    if (source / "run.json").is_file():
        checkpoint = CheckpointWeights(source, step)
        config = checkpoint.config
        # A run keeps a copy of its shards' tokenizer.
        tokenizer_folder = str(source) if config.data.path else ""
        return ModelSource(config.model, checkpoint, tokenizer_folder, config.train.seq_len, config.data.mask_documents)
    if not (source / "config.json").is_file():
        raise InputError(f"{source} has neither a run.json nor a config.json. Name a run or a Hugging Face folder.")
    if step is not None:
        raise InputError(f"{source} is a Hugging Face folder, which has no steps. Leave out --step.")
    folder = FolderWeights(source)
    for note in folder.notes:
        say(f"note: {note}")
    arch = folder.architecture
    return ModelSource(arch, folder, str(source), min(FOLDER_SEQ_LEN, arch.max_positions), mask_documents=False)
