"""A tokenizer and its end-of-document token, from a Hugging Face folder, from the Hub, or for plain bytes."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from moescope.planning.errors import InputError

_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "config.json")


@dataclass(frozen=True, slots=True)
class Vocabulary:
    tokenizer: Tokenizer
    end_id: int
    is_bytes: bool = False

    @property
    def size(self) -> int:
        return max(self.tokenizer.get_vocab().values()) + 1

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        if self.is_bytes:
            return [np.frombuffer(text.encode(), np.uint8).astype(np.uint32) for text in texts]
        encodings = self.tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, np.uint32) for encoding in encodings]

    def save(self, folder: Path) -> None:
        """Write the files from which transformers' AutoTokenizer loads the same tokenizer."""
        self.tokenizer.save(str(folder / "tokenizer.json"))
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": self.tokenizer.id_to_token(self.end_id)}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))


def load_vocabulary(name: str, end_token: str | None = None) -> Vocabulary:
    """`name` is "bytes", a tokenizer.json, a folder that holds one, or a repository on the Hugging Face Hub."""
    if name == "bytes":
        return _bytes()
    path = Path(name).expanduser()
    try:
        if not path.exists():
            from huggingface_hub import snapshot_download

            path = Path(snapshot_download(name, allow_patterns=["tokenizer.json", *_SETTINGS]))
        file = path / "tokenizer.json" if path.is_dir() else path
        tokenizer = Tokenizer.from_file(str(file))
        beside = [file.with_name(file_name) for file_name in _SETTINGS]
        settings = [dict(json.loads(other.read_bytes())) for other in beside if other.is_file()]
    except Exception as error:  # tokenizers raises plain Exception, and the Hub's client a dozen kinds.
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"cannot load the tokenizer {name!r}: {cause}. "
            "Give `bytes`, a tokenizer.json, a folder that holds one, or the name of a model on the Hugging Face Hub."
        ) from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    end_id = tokenizer.token_to_id(end_token) if end_token else _stated_end(tokenizer, settings)
    if end_id is None:
        problem = f"has no token {end_token!r}" if end_token else "does not say which token ends a document"
        raise InputError(f"the tokenizer {name!r} {problem}. Name one of its tokens with --end-token.")
    return Vocabulary(tokenizer, end_id)


def _stated_end(tokenizer: Tokenizer, settings: list[dict[str, Any]]) -> int | None:
    for table in settings:
        match table:
            case {"eos_token": str(token) | {"content": str(token)}}:
                return tokenizer.token_to_id(token)
            case {"eos_token_id": int(end_id) | [int(end_id), *_]} if 0 <= end_id < tokenizer.get_vocab_size():
                return end_id
    return None


def _bytes() -> Vocabulary:
    """A byte-level BPE with no merges, whose ids are the bytes' values."""
    # The byte-level format writes a printable byte as itself, and the others, in order, as U+0100 onwards.
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(sorted(char for char in alphabet if ord(char) > 255))
    ids = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(ids, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    return Vocabulary(tokenizer, len(ids), is_bytes=True)
