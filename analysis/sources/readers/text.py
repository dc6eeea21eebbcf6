"""Open a file whatever its compression, and read a text file as blocks of UTF-8 whatever its encoding."""

import bz2
import codecs
import gzip
import io
import itertools
import json
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, BinaryIO

from moescope.planning.errors import InputError

BLOCK_BYTES = 4 << 20
# Real traces shrink 10 to 100 times. Only padding shrinks by more.
MAX_EXPANSION = 300
_ALWAYS_ALLOWED_BYTES = 64 << 20
READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError)  # Of a file that is damaged or cut short.


def _open_zstd(stream: BinaryIO) -> Any:
    import pyarrow as pa

    return pa.CompressedInputStream(stream, "zstd")


# By a file's first bytes, since its name may say otherwise. Not xopen: its gzip reader drops the last 128 KB of a
# file that is cut short or has bytes after its end, and a killed job leaves such files.
_COMPRESSIONS: dict[bytes, tuple[str, Callable[[BinaryIO], Any]]] = {
    b"\x1f\x8b": ("gzip", gzip.open),
    b"\xfd7zXZ\0": ("xz", lzma.open),
    b"BZh": ("bzip2", bz2.open),
    b"\x28\xb5\x2f\xfd": ("zstd", _open_zstd),
}


@contextmanager
def open_unpacked(file: Path) -> Iterator[IO[bytes]]:
    """The content of a plain or compressed file. Reading it may raise any of READ_ERRORS."""
    with file.open("rb") as stream:
        if compression := _compression(stream):
            _, open_packed = compression
            with io.BufferedReader(open_packed(stream)) as unpacked:
                yield unpacked
        else:
            yield stream


def _compression(stream: io.BufferedReader) -> tuple[str, Callable[[BinaryIO], Any]] | None:
    return next((found for magic, found in _COMPRESSIONS.items() if stream.peek(6).startswith(magic)), None)


def _as_latin(error: UnicodeError) -> tuple[str, int]:
    """Bytes that are not UTF-8 nearly always come from a Western Windows code page."""
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("latin-1"), error.end


codecs.register_error("latin", _as_latin)


def decode(raw: bytes) -> str:
    return raw.decode("utf-8", "latin")


def archive_kind(file: Path) -> str | None:
    """What the file is, if it has to be unpacked before it can be read."""
    head = next(TextFile(file, block_bytes=512).unpacked(), b"")
    if head.startswith(b"PK\x03\x04"):
        return "a zip archive"
    if head[257:262] == b"ustar":
        return "a tar archive"
    is_binary = head.startswith((b"SQLite format 3\0", b"NVIDIA Tegra Profiler Report", b"PAR1"))
    return "a compressed database, report or Parquet file" if is_binary else None


class TextFile:
    """Iterating gives the blocks. Afterwards, `notes` and `cut` say what was found on the way."""

    def __init__(self, file: Path, block_bytes: int = BLOCK_BYTES) -> None:
        self.file = file
        self.block_bytes = block_bytes
        self.notes: list[str] = []
        self.cut = False

    def __iter__(self) -> Iterator[bytes]:
        blocks = self.unpacked()
        first = next(blocks, b"")
        encoding, blocks = json.detect_encoding(first), itertools.chain([first], blocks)
        if encoding.startswith("utf-8"):  # Bytes that are not UTF-8 are left for the reader to repair.
            self.notes = ["skipped a byte-order mark"] if encoding == "utf-8-sig" else []
            return itertools.chain([next(blocks).removeprefix(codecs.BOM_UTF8)], blocks)
        self.notes = [f"read it as {encoding[:6].upper()}"]
        return map(str.encode, codecs.iterdecode(blocks, encoding, "replace"))

    def unpacked(self) -> Iterator[bytes]:
        with self.file.open("rb") as stream:
            if (compression := _compression(stream)) is None:
                yield from iter(lambda: stream.read(self.block_bytes), b"")
                return
            name, open_packed = compression
            total = 0
            try:
                with open_packed(stream) as packed:
                    while block := packed.read1(self.block_bytes):
                        total += len(block)
                        if total > max(_ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * stream.tell()):
                            raise InputError(
                                f"{self.file}: it expands more than {MAX_EXPANSION} times, which no real trace does. "
                                "If you trust it, unpack it and give the result."
                            )
                        yield block
            except EOFError:
                self.cut = True
            except READ_ERRORS as error:
                if str(error).startswith("Truncated"):  # Arrow's word for a zstd file that is cut short.
                    self.cut = True
                elif not (total and str(error).startswith("Not a gzipped file")):  # Bytes after the end do no harm.
                    raise InputError(f"{self.file}: the {name} data is damaged ({error}). Copy it again.") from None
