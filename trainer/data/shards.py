"""The stored form of a corpus.

    corpus.json            the manifest
    00000.tokens           little-endian token ids of one domain, each document followed by the end token
    00000.starts           little-endian int64: where each document starts
    00000.checksums        little-endian uint32: `block_checksum` of each block. Older shards have none.
    tokenizer.json, tokenizer_config.json

The files hold plain numbers, so reading one runs no code.
"""

import hashlib
import json
import zlib
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np

from moescope.planning.errors import InputError

FORMAT = 1
MANIFEST = "corpus.json"
SHARD_TOKENS = 2**28  # A shard is closed at the first document's end past this.
BLOCK_TOKENS = 4096
MAX_DOMAINS = 1024
MAX_MANIFEST_BYTES = 64 << 20  # Enough for 400,000 shards.


@dataclass(frozen=True, slots=True)
class TokenShard:
    domain: str
    tokens: int
    documents: int
    sha256: str


@dataclass(frozen=True, slots=True)
class Manifest:
    format: int
    vocab_size: int
    token_bytes: int
    shards: list[TokenShard]


def tokens_file(folder: Path, index: int) -> Path:
    return folder / f"{index:05d}.tokens"


def starts_file(folder: Path, index: int) -> Path:
    return folder / f"{index:05d}.starts"


def checksums_file(folder: Path, index: int) -> Path:
    return folder / f"{index:05d}.checksums"


def block_checksum(shard: TokenShard, tokens: np.ndarray, starts: np.ndarray, block: int) -> int:
    """The CRC-32 of the shard's sha256, of a block's tokens, and of the documents' starts among them."""
    first, stop = block * BLOCK_TOKENS, (block + 1) * BLOCK_TOKENS
    begun = starts[slice(*np.searchsorted(starts, [first, stop]))]
    return zlib.crc32(shard.sha256.encode() + tokens[first:stop].tobytes() + begun.tobytes())


def map_shard(folder: Path, index: int, token_bytes: int) -> tuple[np.ndarray, np.ndarray]:
    """Its tokens, and where its documents start."""
    tokens = np.memmap(tokens_file(folder, index), f"<u{token_bytes}", "r")
    return np.asarray(tokens), np.asarray(np.memmap(starts_file(folder, index), "<i8", "r"))


def read_manifest(folder: Path, setting: str = "data.path") -> Manifest:
    """Read the manifest, and check that every shard is there at its full size."""
    path = folder / MANIFEST
    again = "Make the shards with `moescope tokenize`."
    if not path.is_file():
        raise InputError(f"{setting} = {str(folder)!r} is not a folder with a {MANIFEST}. {again}")
    try:
        if path.stat().st_size > MAX_MANIFEST_BYTES:
            raise ValueError(f"it is over {MAX_MANIFEST_BYTES >> 20} MiB")
        manifest = _parse(json.loads(path.read_bytes()))
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path} cannot be read: {error}. {again}") from error
    for index, shard in enumerate(manifest.shards):
        for file, size in (
            (tokens_file(folder, index), shard.tokens * manifest.token_bytes),
            (starts_file(folder, index), shard.documents * 8),
        ):
            if not file.is_file() or file.stat().st_size != size:
                raise InputError(f"{file} is missing or is not the {size} bytes that {MANIFEST} says. {again}")
    return manifest


def _parse(stored: object) -> Manifest:
    match stored:
        case {"format": version} if version != FORMAT:
            raise ValueError(f"it has format {version}, and this version of moescope reads format {FORMAT}")
        case {"format": _, "vocab_size": int(vocab_size), "token_bytes": int(2 | 4 as width), "shards": list(shards)}:
            return Manifest(FORMAT, vocab_size, width, [_parse_shard(shard) for shard in shards])
    raise ValueError("it lacks a valid format, vocab_size, token_bytes or shards")


def _parse_shard(stored: object) -> TokenShard:
    match stored:
        case {"domain": str(domain), "tokens": int(tokens), "documents": int(documents), "sha256": str(digest)}:
            if 0 < documents <= tokens and domain.encode() and digest.isascii():
                return TokenShard(domain, tokens, documents, digest)
    raise ValueError("a shard lacks a valid domain, tokens, documents or sha256")


@dataclass(slots=True)
class _OpenShard:
    index: int
    domain: str
    tokens: int = 0
    documents: int = 0
    digest: "hashlib._Hash" = field(default_factory=hashlib.sha256)


class ShardWriter:
    """Appends documents to a shard of their domain. A shard has one domain, so every sequence has one too."""

    def __init__(self, folder: Path, vocab_size: int, shard_tokens: int = SHARD_TOKENS) -> None:
        self.folder, self.vocab_size, self.shard_tokens = folder, vocab_size, shard_tokens
        self.token_bytes = 2 if vocab_size <= 2**16 else 4
        self.shards: list[_OpenShard] = []
        self.open_shards: dict[str, _OpenShard] = {}

    def append(self, domain: str, pieces: list[tuple[np.ndarray, bool]]) -> None:
        """Add (token ids, whether they start a document) in order."""
        if domain not in self.open_shards and len(self.open_shards) == MAX_DOMAINS:
            raise InputError(
                f"the text has over {MAX_DOMAINS:,} domains, such as {domain!r}, and each takes a shard. "
                "Choose a coarser key with --domain-key, or name the domain: DOMAIN=PATH."
            )
        pending: dict[int, tuple[list[bytes], list[int]]] = {}
        for ids, starts_document in pieces:
            shard = self.open_shards.get(domain)
            if shard is None or (starts_document and shard.tokens >= self.shard_tokens):
                shard = self.open_shards[domain] = _OpenShard(len(self.shards), domain)
                self.shards.append(shard)
            chunks, starts = pending.setdefault(shard.index, ([], []))
            if starts_document:
                starts.append(shard.tokens)
                shard.documents += 1
            chunks.append(ids.astype(f"<u{self.token_bytes}").tobytes())
            shard.digest.update(chunks[-1])
            shard.tokens += len(ids)
        for index, (chunks, starts) in pending.items():
            with tokens_file(self.folder, index).open("ab") as file:
                file.writelines(chunks)
            with starts_file(self.folder, index).open("ab") as file:
                file.write(np.array(starts, "<u8").tobytes())

    def finish(self) -> Manifest:
        shards = [
            TokenShard(shard.domain, shard.tokens, shard.documents, shard.digest.hexdigest()) for shard in self.shards
        ]
        for index, shard in enumerate(shards):
            arrays, blocks = map_shard(self.folder, index, self.token_bytes), range(-(-shard.tokens // BLOCK_TOKENS))
            checksums = np.array([block_checksum(shard, *arrays, block) for block in blocks], "<u4")
            checksums_file(self.folder, index).write_bytes(checksums.tobytes())
        manifest = Manifest(FORMAT, self.vocab_size, self.token_bytes, shards)
        (self.folder / MANIFEST).write_text(json.dumps(asdict(manifest), indent=2))
        return manifest
