"""Read documents from text, JSONL and Parquet files, as people save and publish them."""

import io
import json
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO, cast

import msgspec
import pyarrow.parquet as pq
from xopen import xopen

from moescope.planning.errors import InputError

DEFAULT_DOMAIN = "text"
PIECE_CHARS = 2**20  # A longer text file reaches the tokenizer in pieces, to bound memory.
MAX_LINE_CHARS = 2**28
MAX_UNPACKING = 500  # Text packs about 4 to 1, and a file made to fill the disk 1000 to 1.
SNIFFED_CHARS = 2**24  # How much of a line is read to tell whether a file is JSONL.
PARQUET_BATCH_ROWS = 1024
_JSONL_NAME = re.compile(r"\.(jsonl|ndjson|json)([._-]?\d+|\.(gz|zst|zstd|xz|bz2))*$", re.IGNORECASE)
_PARQUET_START = b"PAR1\x15"  # The magic number, and the first byte of a page's header or of the footer.

Record = dict[str, object]


@dataclass(frozen=True, slots=True)
class TextPiece:
    text: str
    domain: str
    first: bool = True  # Whether it begins its document.
    last: bool = True


def find_files(sources: list[str]) -> list[tuple[Path, str | None]]:
    """Expand each `PATH` or `DOMAIN=PATH` into files, with the domain that was given for them."""
    found = []
    for source in sources:
        label, _, place = source.partition("=")
        domain, path = (label, Path(place)) if place and not Path(source).exists() else (None, Path(source))
        path = path.expanduser()
        if path.is_dir():
            visible = (entry for entry in path.rglob("*") if not _hidden(entry.relative_to(path)))
            files = sorted(entry for entry in visible if entry.is_file())
        else:
            files = [path] if path.is_file() else []
        if not files:
            raise InputError(f"{path} is neither a file nor a folder with files. Name text, JSONL or Parquet files.")
        found += [(file, domain) for file in files]
    return found


def _hidden(path: Path) -> bool:
    return any(part.startswith(".") or part == "__pycache__" for part in path.parts)


def read_pieces(
    path: Path, domain: str | None, text_key: str, domain_key: str, on_position: Callable[[int], None]
) -> Iterator[TextPiece]:
    """Parquet holds one document per row, JSONL one per line, and any other file is one document."""
    try:
        # Opened by descriptor, the file has no name, so xopen tells its compression from its content alone.
        with open(os.open(path, os.O_RDONLY), "rb") as raw:
            if raw.peek().startswith(_PARQUET_START):
                for number, row in enumerate(_parquet_rows(path, text_key, domain_key, on_position), start=1):
                    yield from _document(row, f"{path}, row {number}", domain, text_key, domain_key)
                return
            stream = cast(io.BufferedReader, xopen(raw, "rb", threads=0))
            with io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)[:4])) as text:
                is_jsonl = _is_jsonl(path, text, text_key)
                for piece in _records(path, text, domain, text_key, domain_key) if is_jsonl else _whole(text, domain):
                    on_position(raw.tell())
                    if stream.tell() > max(MAX_UNPACKING * raw.tell(), 2**24):
                        raise OSError(f"it unpacks to over {MAX_UNPACKING} times its size")
                    if "\0" in piece.text and not is_jsonl:
                        raise UnicodeError
                    yield piece
    except InputError:
        raise
    except UnicodeError as error:
        raise InputError(
            f"{path} is not UTF-8 text, JSONL or Parquet. Unpack it if it is an archive (tar, zip), "
            "convert it if it is text in another encoding, or leave it out."
        ) from error
    except Exception as error:  # Each decompressor has an error class of its own.
        raise InputError(f"{path} cannot be read: {error}. Fix it, or leave it out.") from error


def _is_jsonl(path: Path, text: TextIO, text_key: str) -> bool:
    """Told by its name, or by its content: a first line that is a record, or two lines that are JSON objects."""
    if _JSONL_NAME.search(path.name):
        return True
    lines = (line for line in iter(lambda: text.readline(SNIFFED_CHARS), "") if not line.isspace())
    first, second = next(lines, ""), next(lines, "")
    text.seek(0)
    if len(first) == SNIFFED_CHARS:  # Too long to parse just to find out.
        return first.lstrip().startswith('{"')
    record = _json_object(first)
    return record is not None and (isinstance(_value(record, text_key), str) or _json_object(second) is not None)


def _json_object(line: str) -> Record | None:
    try:
        return msgspec.json.decode(line, type=dict)
    except (msgspec.MsgspecError, RecursionError):
        return None


def _whole(text: TextIO, domain: str | None) -> Iterator[TextPiece]:
    buffered, first = text.read(PIECE_CHARS), True
    while more := text.read(PIECE_CHARS):
        # Tokenizers split before a space that follows a word, so cutting there changes no token.
        cut = len(buffered[: max(buffered.rfind(" "), 0)].rstrip()) or len(buffered)
        yield TextPiece(buffered[:cut], domain or DEFAULT_DOMAIN, first, last=False)
        buffered, first = buffered[cut:] + more, False
    if buffered.strip() or not first:
        yield TextPiece(buffered, domain or DEFAULT_DOMAIN, first)


def _records(path: Path, text: TextIO, domain: str | None, text_key: str, domain_key: str) -> Iterator[TextPiece]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARS), ""), start=1):
        if line.isspace():
            continue
        place = f"{path}, line {number}"
        if len(line) == MAX_LINE_CHARS:
            raise InputError(f"{place} is over {MAX_LINE_CHARS:,} characters long. Split the document.")
        try:
            record = msgspec.json.decode(line.lstrip("\ufeff"), type=dict)  # Files joined by `cat` keep their marks.
        except (msgspec.MsgspecError, RecursionError) as error:
            raise InputError(f"{place}: {error}. Each line must be one JSON object.") from error
        yield from _document(record, place, domain, text_key, domain_key)


def _parquet_rows(path: Path, text_key: str, domain_key: str, on_position: Callable[[int], None]) -> Iterator[Record]:
    """The rows' text and domain. A null text is an empty document, as it is in published corpora."""
    size, rows_read = path.stat().st_size, 0
    with pq.ParquetFile(path) as file:
        names = file.schema_arrow.names
        wanted = [spelling.lower() for key in (text_key, domain_key) for spelling in (key, key.partition(".")[0])]
        columns = [name for name in names if name.lower() in wanted]
        if not any(name.lower() in wanted[:2] for name in columns):
            raise InputError(
                f"{path} has no column {text_key!r} (it has {', '.join(names)}). Name one with --text-key."
            )
        for batch in file.iter_batches(PARQUET_BATCH_ROWS, columns=columns):
            for row in batch.to_pylist():
                yield {name: "" if value is None else value for name, value in row.items()}
            rows_read += len(batch)
            on_position(size * rows_read // file.metadata.num_rows)


def _document(record: Record, place: str, domain: str | None, text_key: str, domain_key: str) -> Iterator[TextPiece]:
    if not isinstance(document := _value(record, text_key), str):
        keys = ", ".join(list(record)[:10]) or "none"
        raise InputError(f"{place} has no string under {text_key!r} (its keys: {keys}). Name one with --text-key.")
    label = domain or _value(record, domain_key)
    if not isinstance(label, str | int | None):
        raise InputError(f"{place}: {domain_key!r} is not a name. Give another key with --domain-key.")
    if document.strip():
        yield TextPiece(document, DEFAULT_DOMAIN if label in (None, "") else str(label))


def _value(record: Record, key: str) -> object:
    """The value under `key`, or under the only key that differs in case alone. `meta.source` is a nested key."""
    if key in record:
        return record[key]
    alike = [value for name, value in record.items() if name.lower() == key.lower()]
    if len(alike) == 1:
        return alike[0]
    outer, _, inner = key.partition(".")
    nested = record.get(outer)
    return _value(nested, inner) if inner and isinstance(nested, dict) else None
