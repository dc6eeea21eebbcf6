"""Turn a run's checkpoint into a Hugging Face folder."""

from pathlib import Path

import torch

from moescope.planning.errors import InputError
from moescope.planning.hf_config import exported_config, read_model, to_hf
from moescope.trainer.checkpoint import CheckpointWeights
from moescope.trainer.data.vocabulary import Vocabulary, load_vocabulary
from moescope.trainer.folders import new_folder
from moescope.trainer.huggingface.base import copy_base, find_base
from moescope.trainer.huggingface.write import write_model
from moescope.trainer.log import say

_TOKENIZER_FILES = ("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt")


def export(
    run: Path,
    to: Path,
    step: int | None = None,
    dtype: torch.dtype = torch.float32,
    tokenizer: str | None = None,
    drop_balance_bias: bool = False,
) -> int:
    """Export the checkpoint of `step`, or the newest. Returns its step.

    The export of a run that began with --init is that folder with new weights. Any other gets its data's tokenizer.
    """
    weights = CheckpointWeights(run, step)
    arch, base = weights.config.model, find_base(run)
    biased = any(weights.get(f"layers.{layer}.router.balance_bias").any() for layer in arch.moe_layers)
    if biased and not arch.HF_BALANCE_BIAS and not drop_balance_bias:
        raise InputError(
            f"{run} chooses experts with a balancing bias (balance.bias_rate), which transformers' {arch.family} has "
            "no place for, so the export would give other logits. Pass --drop-balance-bias to accept that."
        )
    if base is not None and not (base / "config.json").is_file():
        say(f"note: the run began from {base}, which is gone, so the export lacks its chat template and settings.")
        base = None
    config = to_hf(arch)
    if base is not None:
        config = exported_config(base_model := read_model(base), arch)
        for note in base_model.notes:
            say(f"note: {note}")
    vocabulary = None
    if tokenizer or base is None or not any(base.glob("tokenizer*")):
        vocabulary = _vocabulary(run, weights, tokenizer)
    elif (base / "tokenizer.json").is_file() and not _has_vocabulary(base, _data_vocabulary(run)):
        say("note: the export has the base's tokenizer, but the run's data was made with another. See --tokenizer.")
    if vocabulary is not None and base is None:
        config |= {"bos_token_id": vocabulary.end_id, "eos_token_id": vocabulary.end_id}
    with new_folder(to) as folder:
        if base is not None:
            copy_base(base, folder)
        if vocabulary is not None and not (base and _has_vocabulary(base, vocabulary)):
            for file in (file for pattern in _TOKENIZER_FILES for file in folder.glob(pattern)):
                file.unlink()
            vocabulary.save(folder)
        write_model(folder, arch, weights, dtype, config)
    return weights.step


def _vocabulary(run: Path, weights: CheckpointWeights, tokenizer: str | None) -> Vocabulary:
    """The tokenizer that is named, or that of the run's data."""
    data, vocab_size = weights.config.data.path, weights.config.model.vocab_size
    if (run / "tokenizer_config.json").is_file():  # The run keeps a copy, since its data may move.
        data = str(run)
    if data and not tokenizer and not Path(data).expanduser().is_dir():
        raise InputError(f"the run's tokenizer was in data.path = {data!r}, which is gone. Name it with --tokenizer.")
    vocabulary = load_vocabulary(tokenizer or data or "bytes")
    if vocabulary.size > vocab_size:
        raise InputError(
            f"the tokenizer has {vocabulary.size} tokens and the model {vocab_size}. "
            "Give --tokenizer the one that the run's data was made with."
        )
    return vocabulary


def _data_vocabulary(run: Path) -> Vocabulary:
    return load_vocabulary(str(run) if (run / "tokenizer.json").is_file() else "bytes")


def _has_vocabulary(base: Path, vocabulary: Vocabulary) -> bool:
    try:
        return load_vocabulary(str(base)).tokenizer.get_vocab() == vocabulary.tokenizer.get_vocab()
    except InputError:  # It has no tokenizer.json, as with SentencePiece or tiktoken alone.
        return False
