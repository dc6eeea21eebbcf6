"""Score a run or a Hugging Face model on text, on shards or on an array of token ids."""

import math
import tempfile
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import track

from moescope.instrumentation import Recorder
from moescope.instrumentation.schema import read_run, require_unused
from moescope.planning.architecture import Architecture
from moescope.planning.errors import InputError
from moescope.planning.hub import model_folder
from moescope.trainer.checkpoint import CheckpointWeights
from moescope.trainer.data.corpus import keep_tokenizer, open_corpus, same_tokenizer
from moescope.trainer.data.scoring import LazyBatch, array_batches, corpus_batches, is_array, read_tokens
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
    expert_order: Any  # How `placement --for huggingface` renumbered its experts.


def evaluate(
    source: str | Path,
    data: str | Path | Sequence[str],
    step: int | None = None,
    dtype: torch.dtype = torch.float32,
    device: str | None = None,
    record: Path | None = None,
    seq_len: int | None = None,
    max_sequences: int | None = None,
    tokenizer: str | None = None,
    text_key: str = "text",
) -> dict[str, Any]:
    """The mean next-token cross-entropy, with no auxiliary terms, on one device. `domains` has each domain's.

    `data` is a .npy file, a folder of shards, or any number of `[DOMAIN=]PATH` of text.
    `record` names a new run folder, which gets the routing of these tokens as its one step.
    """
    if device == "cuda" and not torch.cuda.is_available():
        raise InputError("--device cuda, but PyTorch finds no GPU. Use --device cpu, or see `moescope doctor`.")
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    if record:
        require_unused(record)
    opened = _open(model_folder(source), step)
    arch, sources = opened.arch, [str(data)] if isinstance(data, str | Path) else list(data)
    if record and not arch.moe_layers:
        raise InputError(f"{source} has no experts, so there is no routing to record. Leave out --record.")
    if (ids := [path for path in map(Path, sources) if is_array(path) or _is_shards(path)]) and len(sources) > 1:
        raise InputError(f"{ids[0]} holds token ids, which cannot be joined with other data. Give it alone.")

    with ExitStack() as stack:
        if is_array(first := Path(sources[0])):
            if seq_len or tokenizer:
                raise InputError(f"{first} is already cut into sequences of ids. Leave out --seq-len and --tokenizer.")
            batches, tokenizer_folder = array_batches(read_tokens(first, arch.vocab_size)[:max_sequences]), None
        else:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="moescope-")))
            tokenizer_folder = shards = _shards(opened, sources, tokenizer, text_key, scratch)
            corpus = open_corpus(str(shards), arch.vocab_size, "--data")
            corpus.check_old_shards()
            batches = corpus_batches(corpus, seq_len or opened.seq_len, max_sequences)
        try:
            model, recorder = load_model(arch, opened.weights, device, dtype).eval(), None
            if record is not None:
                precision = "fp32" if dtype == torch.float32 else "bf16"
                info = {"model": asdict(arch), "precision": precision, "expert_order": opened.expert_order}
                recorder = Recorder(
                    record, num_layers=arch.num_layers, num_experts=arch.num_experts, top_k=arch.slots, device=device,
                    expert_groups=arch.expert_groups, routing_every=1, token_ids=True, info=info,
                )  # fmt: skip
                stack.enter_context(recorder)
                keep_tokenizer(tokenizer_folder or opened.tokenizer_folder, record)
                stack.enter_context(recorder.step())
            return _score(model, batches, opened.mask_documents, recorder)
        except torch.OutOfMemoryError as error:
            raise InputError(f"{source} does not fit on one GPU. Use --precision bf16, or --device cpu.") from error


@torch.no_grad()
def _score(model: Model, batches: list[LazyBatch], mask_documents: bool, recorder: Recorder | None) -> dict[str, Any]:
    def watch(layer: int, routing: Routing) -> None:
        if recorder is not None:
            recorder.route(
                layer, routing.expert_ids, routing.weights, samples=batch.samples, token_ids=ids,
                domains=batch.domains or None, scores=routing.scores,
            )  # fmt: skip

    device, sequences = model.head_weight.device, 0
    nats: dict[str, float] = {}
    tokens = Counter[str]()
    for read in track(batches, "Evaluating", console=Console(stderr=True), transient=True):
        batch = read()
        ids, targets = batch.tokens.to(device), batch.targets.to(device)
        features = model.features(ids, batch.documents if mask_documents else None, watch)
        for domain in dict.fromkeys(batch.domains or [""]):
            rows = [row for row, name in enumerate(batch.domains or [""] * len(ids)) if name == domain]
            summed = cross_entropy(features[rows].flatten(0, 1), model.head_weight, targets[rows].flatten())
            nats[domain] = nats.get(domain, 0) + summed.item()
            tokens[domain] += targets[rows].numel()
        sequences += len(ids)
    loss = sum(nats.values()) / tokens.total()
    if recorder is not None:
        recorder.metrics(loss=loss)
    return {
        "loss": loss,
        "perplexity": math.inf if loss > 700 else math.exp(loss),
        "sequences": sequences,
        "tokens": tokens.total(),
        "domains": {domain: nats[domain] / tokens[domain] for domain in nats},
    }


def _is_shards(path: Path) -> bool:
    return (path / MANIFEST).is_file()


def _shards(opened: ModelSource, sources: list[str], tokenizer: str | None, text_key: str, scratch: Path) -> Path:
    """The folder of shards that was named, or one that is made in `scratch` of the text."""
    folder = opened.tokenizer_folder
    if _is_shards(shards := Path(sources[0])):
        if not same_tokenizer(tokenizer or folder, shards):
            raise InputError(
                f"{shards} was made with another tokenizer than the model's, so its ids mean other words. "
                "Give the text itself, or name the model's real tokenizer with --tokenizer."
            )
        return shards

    from moescope.trainer.data.vocabulary import load_vocabulary
    from moescope.trainer.tokenize import tokenize

    if tokenizer is None and folder and not Path(folder, "tokenizer.json").is_file():
        raise InputError(
            f"{sources[0]} is text, and {folder} has no tokenizer.json. Name the model's with --tokenizer."
        )
    vocabulary = load_vocabulary(tokenizer or folder or "bytes")
    if vocabulary.size > opened.arch.vocab_size:
        raise InputError(
            f"the tokenizer has {vocabulary.size} tokens and the model {opened.arch.vocab_size}. "
            "Name the model's own with --tokenizer."
        )
    tokenize(sources, scratch / "shards", vocabulary, text_key)
    return scratch / "shards"


def _open(source: Path, step: int | None) -> ModelSource:
    if (source / "run.json").is_file():
        checkpoint = CheckpointWeights(source, step)
        config, expert_order = checkpoint.config, read_run(source).get("expert_order", {})
        # A run keeps a copy of its data's tokenizer, unless that is the built-in corpus's bytes.
        tokenizer_folder = str(source) if config.data.path or (source / "tokenizer.json").is_file() else ""
        seq_len, mask_documents = config.train.seq_len, config.data.mask_documents
        return ModelSource(config.model, checkpoint, tokenizer_folder, seq_len, mask_documents, expert_order)
    if not (source / "config.json").is_file():
        raise InputError(
            f"{source} has neither a run.json nor a config.json. "
            "Name a run, a Hugging Face folder, or OWNER/MODEL on the Hub."
        )
    if step is not None:
        raise InputError(f"{source} is a Hugging Face folder, which has no steps. Leave out --step.")
    folder = FolderWeights(source)
    for note in folder.notes:
        say(f"note: {note}")
    seq_len = min(FOLDER_SEQ_LEN, folder.architecture.max_positions)
    return ModelSource(folder.architecture, folder, str(source), seq_len, False, folder.model.expert_order)
