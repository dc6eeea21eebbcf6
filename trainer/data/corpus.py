"""The tokens that a run trains on: a folder of shards, or the text that comes with Python."""

import hashlib
import json
import shutil
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from moescope.planning.errors import InputError
from moescope.planning.files import write_whole
from moescope.trainer.data.shards import TokenShard, read_manifest, starts_file, tokens_file

# Without a tokenizer, a token is a byte of UTF-8, and one more id ends a document.
BYTE_END = 256
BYTE_VOCAB_SIZE = 257


@dataclass(frozen=True, slots=True)
class Corpus:
    name: str
    vocab_size: int
    shards: list[TokenShard]
    arrays: Callable[[int], tuple[np.ndarray, np.ndarray]]  # A shard's tokens, and where its documents start.

    @property
    def domains(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(shard.domain for shard in self.shards))

    def shards_of(self, domain: str) -> list[int]:
        return [index for index, shard in enumerate(self.shards) if shard.domain == domain]

    @property
    def fingerprint(self) -> str:
        """Equal for two corpora only if they hold the same tokens, wherever they lie."""
        return hashlib.sha256(" ".join(shard.sha256 for shard in self.shards).encode()).hexdigest()[:16]


def open_corpus(path: str, vocab_size: int, setting: str = "data.path") -> Corpus:
    """Open a folder of shards, or the built-in corpus if the path is empty, for a model with this many embeddings."""
    corpus = _mapped(Path(path).expanduser(), setting) if path else _built_in()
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
    def arrays(index: int) -> tuple[np.ndarray, np.ndarray]:
        tokens = np.memmap(tokens_file(folder, index), f"<u{manifest.token_bytes}", "r")
        return tokens, np.memmap(starts_file(folder, index), "<i8", "r")

    return Corpus(str(folder), manifest.vocab_size, manifest.shards, arrays)


def _built_in() -> Corpus:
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

    shards, arrays = [], []
    for domain, documents in (("code", code), ("prose", prose)):
        lengths = np.array([len(document) for document in documents])
        text = np.frombuffer(b"".join(documents), np.uint8).astype("<u2")
        tokens = np.insert(text, lengths.cumsum(), BYTE_END)
        arrays.append((tokens, (lengths + 1).cumsum() - lengths - 1))
        shards.append(TokenShard(domain, len(tokens), len(documents), hashlib.sha256(tokens.tobytes()).hexdigest()))
    return Corpus("the built-in corpus", BYTE_VOCAB_SIZE, shards, arrays.__getitem__)
