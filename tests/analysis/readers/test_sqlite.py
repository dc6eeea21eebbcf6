"""Our reading of a table's pages, against SQLite's own."""

import random
import sqlite3
from contextlib import closing, suppress

import pytest

from moescope.analysis.sources.readers import sqlite
from moescope.planning.errors import InputError

EDGES = [None, *(sign * 2**bits + step for bits in range(63) for sign in (1, -1) for step in (-1, 0))]
EDGES += [2**63 - 1, -(2**63)]


def write(file, seed, page_size=512, count=3000):
    """Integers of every width, texts that span pages, rows out of order and deleted, and a column added late."""
    draw = random.Random(seed)

    def text():
        long = page_size * draw.choice([1, 1, 3]) - draw.randrange(130)
        return draw.randbytes(long // 2).hex() if draw.random() < 0.03 else draw.choice([None, "", "é" * 40, "a"])

    with closing(sqlite3.connect(file)) as db:
        db.execute(f"PRAGMA page_size = {page_size}")
        db.execute("CREATE TABLE t (id INTEGER PRIMARY KEY, skipped, a INTEGER, name TEXT, b INTEGER)")
        ids = {*draw.sample(range(10**6), count), *EDGES[1:]}
        rows = [
            (n, draw.choice([1.5, b"x" * 70, None]), draw.choice(EDGES), text(), draw.choice(EDGES))
            for n in sorted(ids, key=lambda _: draw.random())
        ]
        db.executemany("INSERT INTO t VALUES (?, ?, ?, ?, ?)", rows)
        db.execute("DELETE FROM t WHERE id % 7 = 0")
        db.execute("ALTER TABLE t ADD COLUMN late INTEGER")
        db.execute("UPDATE t SET late = a WHERE id % 3 = 0")
        db.commit()
        return db.execute("SELECT id, a, b, late, NULL, coalesce(name, '') FROM t ORDER BY id").fetchall()


def read(file):
    numbers = {name: name for name in ("id", "a", "b", "late", "absent")}
    rows = (row for chunk in sqlite.chunks(file, "t", numbers, {"name": "name"}) for row in chunk.to_pylist())
    return [tuple((row | {"name": row["name"] or ""}).values()) for row in rows]


@pytest.mark.parametrize("page_size", [512, 4096, 65536])
def test_every_row_is_what_sqlite_reads(tmp_path, monkeypatch, page_size):
    monkeypatch.setattr(sqlite, "BATCH_BYTES", 65536)
    monkeypatch.setattr(sqlite, "CHUNK_BATCHES", 3)
    expected = write(tmp_path / "t.sqlite", page_size, page_size)
    assert read(tmp_path / "t.sqlite") == expected


def test_an_empty_table_has_no_rows(tmp_path):
    with closing(sqlite3.connect(tmp_path / "t.sqlite", isolation_level=None)) as db:
        db.execute("CREATE TABLE t (a INTEGER)")
        assert read(tmp_path / "t.sqlite") == []


@pytest.mark.parametrize(
    ("setting", "layout", "last"),
    [
        ("", "", "3000.0001"),
        ("", "", "'3000'"),
        ("PRAGMA encoding = 'UTF-16';", "", "3000"),
        ("", "WITHOUT ROWID", "3000"),
    ],
)
def test_a_valid_table_that_the_decoder_does_not_take_is_read_by_sqlite(tmp_path, monkeypatch, setting, layout, last):
    monkeypatch.setattr(sqlite, "BATCH_BYTES", 4096)
    monkeypatch.setattr(sqlite, "CHUNK_BATCHES", 2)  # So that some rows are out before the decoder gives up.
    with closing(sqlite3.connect(tmp_path / "t.sqlite")) as db:
        db.executescript(f"{setting} CREATE TABLE t (id INTEGER PRIMARY KEY, a, name) {layout}")
        db.executemany("INSERT INTO t VALUES (?, ?, 'é')", [(n, n) for n in range(3000)])
        db.executescript(f"INSERT INTO t VALUES (3000, {last}, 'é')")
    assert read(tmp_path / "t.sqlite") == [(n, n, None, None, None, "é") for n in range(3001)]


@pytest.mark.parametrize("rounds", [300, pytest.param(5000, marks=pytest.mark.exhaustive)])
def test_damaged_pages_give_rows_or_a_refusal(tmp_path, rounds):
    write(file := tmp_path / "t.sqlite", 0, count=50)
    sound, draw, answered = file.read_bytes(), random.Random(0), 0
    for _ in range(rounds):
        damaged = bytearray(sound)
        for _ in range(draw.choice([1, 3, 40])):
            page = draw.randrange(1, len(sound) // 512) * 512
            damaged[page + draw.randrange(draw.choice([16, 512]))] = draw.choice([0, 1, 5, 13, 128, 255])
        file.write_bytes(damaged)
        with suppress(InputError):
            answered += bool(read(file))
    assert 0 < answered < rounds
