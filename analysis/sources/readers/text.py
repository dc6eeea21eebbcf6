"""A text file as blocks of bytes, whether or not it is gzipped, has a byte-order mark or is UTF-16."""

import codecs
import itertools
import zlib
from collections.abc import Iterator
from pathlib import Path

from moescope.planning.errors import InputError

BLOCK_BYTES = 4 << 20
# Real traces shrink 10 to 30 times. Only padding shrinks by hundreds.
MAX_EXPANSION = 300
_ALWAYS_ALLOWED_BYTES = 64 << 20
_GZIP = b"\x1f\x8b"


def _as_latin(error: UnicodeError) -> tuple[str, int]:
    """Bytes that are not UTF-8 nearly always come from a Western Windows code page."""
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("latin-1"), error.end


codecs.register_error("latin", _as_latin)


def decode(raw: bytes) -> str:
    return raw.decode("utf-8", "latin")


class Text:
    """Iterating gives the blocks. Afterwards, `notes` and `cut` say what was found on the way."""

    def __init__(self, file: Path, block_bytes: int = BLOCK_BYTES) -> None:
        self.file = file
        self.block_bytes = block_bytes
        self.notes: list[str] = []
        self.cut = False

    def __iter__(self) -> Iterator[bytes]:
        self.notes = []
        blocks = self._inflated()
        first = next(blocks, b"")
        if first.startswith(codecs.BOM_UTF8):
            self.notes.append("skipped a byte-order mark")
            first = first[3:]
        marked = first.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        if not marked and first[:4].count(0) != 2:
            yield from itertools.chain([first], blocks)
            return
        self.notes.append("read it as UTF-16")
        encoding = "utf-16" if marked else "utf-16-le" if first[0] else "utf-16-be"
        decoder = codecs.getincrementaldecoder(encoding)("replace")
        for block in itertools.chain([first], blocks):
            yield decoder.decode(block).encode()

    def _inflated(self) -> Iterator[bytes]:
        with self.file.open("rb") as stream:
            if not stream.peek(2).startswith(_GZIP):
                yield from iter(lambda: stream.read(self.block_bytes), b"")
                return
            inflater, pending, total = zlib.decompressobj(wbits=31), b"", 0
            while True:
                pending = pending or stream.read(self.block_bytes)
                if inflater.eof:
                    if not pending.startswith(_GZIP[:1]):  # Otherwise another gzip member follows.
                        return
                    inflater = zlib.decompressobj(wbits=31)
                try:
                    block = inflater.decompress(pending, self.block_bytes)
                except zlib.error as error:
                    raise InputError(f"{self.file}: the gzip data is damaged ({error}). Copy it again.") from None
                if not (block or pending or inflater.eof):
                    self.cut = True
                    return
                pending = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
                total += len(block)
                if total > max(_ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * (stream.tell() - len(pending))):
                    raise InputError(
                        f"{self.file}: it expands more than {MAX_EXPANSION} times, which no real trace does. "
                        "If you trust it, unpack it with gunzip and give the result."
                    )
                if block:
                    yield block
