"""Turn text into the shards that `data.path` names."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.progress import DownloadColumn, Progress

from moescope.planning.errors import InputError
from moescope.trainer.data.documents import TextPiece, find_files, read_pieces
from moescope.trainer.data.shards import SHARD_TOKENS, Manifest, ShardWriter
from moescope.trainer.data.vocabulary import Vocabulary
from moescope.trainer.folders import new_folder

BATCH_CHARS = 2**22  # Enough for the tokenizer to keep every core busy.


def tokenize(
    sources: list[str],
    out: Path,
    vocabulary: Vocabulary,
    text_key: str = "text",
    domain_key: str = "domain",
    shard_tokens: int = SHARD_TOKENS,
) -> Manifest:
    files = find_files(sources)
    with new_folder(out) as folder:
        writer = ShardWriter(folder, vocabulary.size, shard_tokens)
        for batch in _batches(_read_with_progress(files, text_key, domain_key)):
            by_domain = defaultdict(list)
            for piece, ids in zip(batch, vocabulary.encode([piece.text for piece in batch]), strict=True):
                by_domain[piece.domain].append((np.append(ids, vocabulary.end_id) if piece.last else ids, piece.first))
            for domain, pieces in by_domain.items():
                writer.append(domain, pieces)
        if not writer.shards:
            raise InputError(f"there is no text in {', '.join(sources)}. Name files that are not empty.")
        vocabulary.save(folder)
        return writer.finish()


def _read_with_progress(files: list[tuple[Path, str | None]], text_key: str, domain_key: str) -> Iterator[TextPiece]:
    with Progress(*Progress.get_default_columns(), DownloadColumn(), console=Console(stderr=True)) as progress:
        task = progress.add_task("Tokenizing", total=sum(path.stat().st_size for path, _ in files))
        done = 0

        def show(position: int) -> None:
            progress.update(task, completed=done + position)

        for path, domain in files:
            yield from read_pieces(path, domain, text_key, domain_key, show)
            done += path.stat().st_size
        show(0)


def _batches(pieces: Iterator[TextPiece]) -> Iterator[list[TextPiece]]:
    batch, chars = [], 0
    for piece in pieces:
        batch.append(piece)
        chars += len(piece.text)
        if chars >= BATCH_CHARS:
            yield batch
            batch, chars = [], 0
    yield batch
