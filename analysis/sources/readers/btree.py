"""Decode the rows of a SQLite table from its pages, all rows of a batch of pages at once.

SQLite hands Python a row at a time, and its threads share one allocator's lock. This is about six times as fast.
The layout is that of https://www.sqlite.org/fileformat2.html, sections 1.6 and 2.1.
"""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa

ROWID = -1  # As a column's position: an INTEGER PRIMARY KEY is stored as the row's id.
MAX_ROW_BYTES = 16 << 20
_INTERIOR, _LEAF, _MAX_DEPTH = 5, 13, 20
# The bytes of a value, by the serial types of one byte. From 12 on they are blobs and texts in turn.
_SIZES = np.array([0, 1, 2, 3, 4, 6, 8, 8, 0, 0, 0, 0, *(n // 2 for n in range(116))])


class Damaged(ValueError):
    """The pages do not hold what their table's definition says."""


class Pages:
    def __init__(self, file: Path) -> None:
        self.file = file
        with file.open("rb") as stream:
            header = stream.read(100)
        stated = int.from_bytes(header[16:18])
        self.size = 65536 if stated == 1 else stated
        self.usable, self.count = self.size - header[20], file.stat().st_size // self.size
        if int.from_bytes(header[56:60]) > 1:
            raise Damaged("its text is not UTF-8")

    def leaves(self, root: int) -> np.ndarray:
        """The pages that hold a table's rows, in order. All lie equally deep, so a level is all of one kind."""
        level = np.array([root])
        for _ in range(_MAX_DEPTH):
            if self._read(level[:1])[0] == _LEAF:
                return level
            data = self._read(level)
            page, cells = self._cells(data, _INTERIOR)
            last = _unsigned(data, np.arange(len(level)) * self.size + 8, 4)
            order = np.argsort(np.append(page, np.arange(len(level))), kind="stable")
            level = np.append(_unsigned(data, cells, 4), last)[order]
            if len(level) > self.count or len(np.unique(level)) < len(level):
                break
        raise Damaged("a table's pages lead in a circle")

    def rows(self, leaves: np.ndarray, numbers: Sequence[int], texts: Sequence[int]) -> dict[int, pa.Array]:
        """The columns at these positions, as integers and as bytes."""
        try:
            data = self._read(leaves)
            length, at = _varint(data, self._cells(data, _LEAF)[1])
            rowid, at = _varint(data, at)
            if len(long := np.flatnonzero(length > self.usable - 35)):
                whole = [self._spilled(data, int(at[row]), int(length[row])) for row in long]
                at[long] = len(data) + np.cumsum(length[long]) - length[long]
                data = np.concatenate([data, np.frombuffer(b"".join([*whole, bytes(16)]), np.uint8)])
            columns = {ROWID: _array(rowid)}
            header, type_at = _varint(data, at)
            value = header_end = at + header
            for position in range(max(*numbers, *texts, ROWID) + 1):
                serial, after = _varint(data, type_at)
                if (lacking := type_at >= header_end).any():  # The column was added after the row.
                    serial[lacking], after[lacking] = 0, type_at[lacking]
                size = _SIZES[serial] if serial.max(initial=0) < 128 else _large_sizes(serial)
                if position in numbers:
                    columns[position] = _integers(data, value, serial, size)
                elif position in texts:
                    columns[position] = _bytes(data, value, size * (serial >= 12))
                type_at, value = after, value + size
            if (value > at + length).any():
                raise Damaged("a row is longer than it states")
        except IndexError:
            raise Damaged("a row lies outside its page") from None
        return columns

    def _read(self, pages: np.ndarray) -> np.ndarray:
        """These pages end to end, and some zeros, so that a word can be read at any of their bytes."""
        if pages.min() < 2 or pages.max() > self.count:
            raise Damaged("a page is missing")
        data = np.zeros(len(pages) * self.size + 16, np.uint8)
        breaks = [0, *(np.flatnonzero(np.diff(pages) != 1) + 1).tolist(), len(pages)]
        with self.file.open("rb", buffering=0) as stream:
            for first, last in pairwise(breaks):  # Neighbours are read together.
                stream.seek((int(pages[first]) - 1) * self.size)
                stream.readinto(data[first * self.size : last * self.size].data)
        return data

    def _cells(self, data: np.ndarray, kind: int) -> tuple[np.ndarray, np.ndarray]:
        """Each cell's page, and where in the data it starts."""
        starts = np.arange(0, len(data) - 16, self.size)
        counts, header = _unsigned(data, starts + 3, 2), 8 if kind == _LEAF else 12
        if (data[starts] != kind).any() or counts.max() > self.usable // 5:
            raise Damaged("a page is not of its table")
        page = np.repeat(np.arange(len(starts)), counts)
        slots = 2 * np.arange(len(page)) + (starts + header - 2 * (np.cumsum(counts) - counts))[page]
        offsets = _unsigned(data, slots, 2)
        if offsets.min(initial=header) < header or offsets.max(initial=0) > self.usable - 4:
            raise Damaged("a row lies outside its page")
        return page, starts[page] + offsets

    def _spilled(self, data: np.ndarray, at: int, length: int) -> bytes:
        """A row that is longer than a page keeps its start there, and the rest in a chain of others."""
        if length > min(MAX_ROW_BYTES, self.count * self.size):
            raise Damaged(f"a row states a length of {length:,} bytes")
        least = (self.usable - 12) * 32 // 255 - 23
        local = least + (length - least) % (self.usable - 4)
        local = local if local <= self.usable - 35 else least
        row, following = bytearray(data[at : at + local]), data[at + local : at + local + 4].tobytes()
        with self.file.open("rb") as stream:
            while len(row) < length:
                if not 1 < (page := int.from_bytes(following)) <= self.count:
                    raise Damaged("a page is missing")
                stream.seek((page - 1) * self.size)
                following = stream.read(4)
                row += stream.read(self.usable - 4)
        return bytes(row[:length])


def _unsigned(data: np.ndarray, at: np.ndarray, size: int) -> np.ndarray:
    return _words(data, f">u{size}")[at].astype(np.int64)


def _words(data: np.ndarray, kind: str) -> np.ndarray:
    """The big-endian number that starts at each byte."""
    return np.ndarray(len(data) - 8, kind, data, strides=1)


def _varint(data: np.ndarray, at: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The numbers that start here, and where they end: seven bits per byte while its top bit is set, and eight last."""
    byte = data[at]
    value, after, unfinished = (byte & 127).astype(np.int64), at + 1, np.flatnonzero(byte > 127)
    for bits in (7, 7, 7, 7, 7, 7, 7, 8):
        if not len(unfinished):
            break
        rows = slice(None) if len(unfinished) == len(at) else unfinished
        byte = data[after[rows]]
        value[rows] = value[rows] << bits | byte & (2**bits - 1)
        after[rows] += 1
        unfinished = unfinished[byte > 127]
    return value, after


def _large_sizes(serial: np.ndarray) -> np.ndarray:
    return np.where(serial < 12, _SIZES[np.minimum(serial, 12)], (serial - 12) >> 1)


def _integers(data: np.ndarray, at: np.ndarray, serial: np.ndarray, size: np.ndarray) -> pa.Array:
    if ((serial == 7) | (serial > 9)).any():
        raise Damaged("a column of integers holds something else")
    stored = _words(data, ">i8")[at] >> (64 - 8 * np.maximum(size, 1))
    return _array(np.where(size > 0, stored, serial == 9), serial > 0)  # Types 8 and 9 are the constants 0 and 1.


def _array(values: np.ndarray, present: np.ndarray | None = None) -> pa.Array:
    # From buffers, since pa.array would import pandas, which takes longer than a small conversion.
    bits = None if present is None or present.all() else pa.py_buffer(np.packbits(present, bitorder="little"))
    return pa.Array.from_buffers(pa.int64(), len(values), [bits, pa.py_buffer(values)])


def _bytes(data: np.ndarray, at: np.ndarray, size: np.ndarray) -> pa.Array:
    """The data is cut at each value's two ends, and every second piece is taken. A null may come out empty."""
    if not size.any():
        return pa.nulls(len(at), pa.large_binary())
    order = np.argsort(at, kind="stable")
    cuts = np.column_stack((at[order], (at + size)[order])).ravel()
    if (np.diff(cuts) < 0).any() or cuts[0] < 0 or cuts[-1] > len(data):
        raise Damaged("two rows overlap")
    pieces = pa.Array.from_buffers(pa.large_binary(), len(cuts) - 1, [None, pa.py_buffer(cuts), pa.py_buffer(data)])
    places = np.empty_like(order)
    places[order] = 2 * np.arange(len(order))
    return pieces.take(_array(places))
