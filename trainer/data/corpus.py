"""The tokens that a run trains on: a folder of shards, or the text that comes with Python."""

import hashlib
import json
import os
import shutil
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import numpy as np

from moescope.planning.errors import InputError
from moescope.planning.files import write_whole
from moescope.trainer.data.shards import (
    BLOCK_TOKENS,
    TokenShard,
    block_checksum,
    checksums_file,
    map_shard,
    read_manifest,
)

# Without a tokenizer, a token is a byte of UTF-8, and one more id ends a document.
BYTE_END = 256
BYTE_VOCAB_SIZE = 257


class ShardArrays(NamedTuple):
    tokens: np.ndarray
    starts: np.ndarray  # Where its documents start.
    checksums: np.ndarray | None = None


@dataclass(frozen=True, slots=True)
class Corpus:
    name: str
    vocab_size: int
    shards: list[TokenShard]
    arrays: Callable[[int], ShardArrays]

    @property
    def domains(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(shard.domain for shard in self.shards))

    def shards_of(self, domain: str) -> list[int]:
        return [index for index, shard in enumerate(self.shards) if shard.domain == domain]

    @property
    def fingerprint(self) -> str:
        """Equal for two corpora only if they hold the same tokens, wherever they lie."""
        return hashlib.sha256(" ".join(shard.sha256 for shard in self.shards).encode()).hexdigest()[:16]

    def read(self, index: int, first: int, stop: int) -> np.ndarray:
        """Some tokens of a shard, if the blocks that they lie in are as they were written."""
        tokens, starts, checksums = self.arrays(index)
        if checksums is not None:
            for block in range(first // BLOCK_TOKENS, -(-stop // BLOCK_TOKENS)):
                if block >= len(checksums) or checksums[block] != block_checksum(
                    self.shards[index], tokens, starts, block
                ):
                    raise self._damaged(f"shard {index} fails its checksum from token {block * BLOCK_TOKENS:,} on")
        if (text := tokens[first:stop]).max() >= self.vocab_size:
            place = f"token {first + text.argmax()} of shard {index}"
            raise self._damaged(f"{place} is {text.max()}, outside the vocabulary of {self.vocab_size}")
        return text

    def check_old_shards(self, share: slice = slice(None)) -> None:
        """Those without checksums for their blocks can only be checked whole. A job's ranks share them out."""
        for index in range(len(self.shards))[share]:
            if self.arrays(index).checksums is None:
                self.check_shard(index)

    def check_shard(self, index: int) -> None:
        (tokens, starts, _), shard = self.arrays(index), self.shards[index]
        starts_rise = starts[0] == 0 and starts[-1] < shard.tokens and (np.diff(starts) > 0).all()
        if not starts_rise or hashlib.sha256(tokens.data).hexdigest() != shard.sha256:
            raise self._damaged(f"shard {index} has changed since it was written")

    def _damaged(self, problem: str) -> InputError:
        return InputError(f"{self.name} is damaged: {problem}. Copy it again, or tokenize again.")


def open_corpus(path: str, vocab_size: int, setting: str = "data.path", tokenizer: str = "") -> Corpus:
    """Open a folder of shards for a model with this many embeddings.

    An empty path is the built-in corpus, in bytes or in the tokens of the folder `tokenizer`.
    """
    corpus = _mapped(Path(path).expanduser(), setting) if path else _built_in(tokenizer)
    if corpus.vocab_size > vocab_size:
        raise InputError(
            f"{corpus.name} has {corpus.vocab_size} different tokens, but model.vocab_size = {vocab_size}. "
            f"Raise it to at least {corpus.vocab_size}, or set {setting} to shards made with the model's tokenizer."
        )
    return corpus


def same_tokenizer(first: str | Path, second: str | Path) -> bool:
    """Whether two folders' tokenizers give the same ids, as far as they say. An empty path is the built-in corpus."""
    vocabularies = [_token_ids(folder) for folder in (first, second)]
    return None in vocabularies or vocabularies[0] == vocabularies[1]


def keep_tokenizer(folder: str | Path, run: Path) -> None:
    """With a copy in the run, analysis can show tokens as text, and an export does not need the corpus."""
    for name in ("tokenizer.json", "tokenizer_config.json") if folder else ():
        if (file := Path(folder).expanduser() / name).is_file():
            write_whole(run / name, partial(shutil.copyfile, file))


def _token_ids(folder: str | Path) -> object:
    """The ids of a tokenizer.json's ordinary tokens. Models add special ones, which leave these as they are."""
    if not folder:
        return "bytes"
    try:
        vocabulary = json.loads((Path(folder).expanduser() / "tokenizer.json").read_bytes())["model"]["vocab"]
    except (OSError, ValueError, LookupError, TypeError):
        return None
    return "bytes" if len(vocabulary) == BYTE_END else vocabulary


def _mapped(folder: Path, setting: str) -> Corpus:
    manifest = read_manifest(folder, setting)

    # Each map holds a file descriptor, and a large corpus has more shards than a process may keep open.
    @lru_cache(maxsize=128)
    def arrays(index: int) -> ShardArrays:
        file = checksums_file(folder, index)
        checksums = np.fromfile(file, "<u4") if file.is_file() else None
        return ShardArrays(*map_shard(folder, index, manifest.token_bytes), checksums)

    return Corpus(str(folder), manifest.vocab_size, manifest.shards, arrays)


def _built_in(tokenizer: str) -> Corpus:
    """The prose of Python's help topics, and as much again of the standard library's source."""
    prose = [text.encode() for _, text in sorted(topics.items())]
    library = Path(sysconfig.get_path("stdlib"))
    code, wanted = [], sum(map(len, prose))
    for module in sorted(library.glob("[a-z]*.py")):
        if wanted > 0 and 0 < module.stat().st_size <= 32_000:  # Many small modules are more varied than a few large.
            code.append(module.read_bytes())
            wanted -= len(code[-1])
    if not code:
        raise InputError(f"{library} holds no source for the built-in corpus. Set data.path to shards of your own.")

    vocabulary = None
    if _token_ids(tokenizer) != "bytes":
        from moescope.trainer.data.vocabulary import load_vocabulary

        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # Its threads would not survive forking the ranks.
        vocabulary = load_vocabulary(tokenizer)
    shards, arrays = [], []
    for domain, texts in (("code", code), ("prose", prose)):
        if vocabulary is None:
            documents = [np.append(np.frombuffer(text, np.uint8), BYTE_END).astype("<u2") for text in texts]
        else:
            encoded = vocabulary.encode([text.decode(errors="replace") for text in texts])
            documents = [np.append(ids, vocabulary.end_id).astype("<u4") for ids in encoded]
        tokens, lengths = np.concatenate(documents), np.array([len(document) for document in documents])
        arrays.append(ShardArrays(tokens, lengths.cumsum() - lengths))
        shards.append(TokenShard(domain, len(tokens), len(documents), hashlib.sha256(tokens.data).hexdigest()))
    return Corpus("the built-in corpus", vocabulary.size if vocabulary else BYTE_VOCAB_SIZE, shards, arrays.__getitem__)
