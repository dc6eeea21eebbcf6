"""A table read into Arrow in chunks, against the rows that Python's own SQLite gives."""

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
        ids = {*draw.sample(range(10 * count), count), 2**63 - 1, -(2**63), -5, 2**40}
        rows = [
            (n, draw.choice([1.5, b"x" * 70, None]), draw.choice(EDGES), text(), draw.choice(EDGES))
            for n in sorted(ids, key=lambda _: draw.random())
        ]
        db.executemany("INSERT INTO t VALUES (?, ?, ?, ?, ?)", rows)
        db.execute("DELETE FROM t WHERE id % 7 = 0")
        db.execute("ALTER TABLE t ADD COLUMN late INTEGER")
        db.execute("UPDATE t SET late = a WHERE id % 3 = 0")
        db.commit()
        return db.execute("SELECT id, a, b, late, NULL, CAST(name AS BLOB) FROM t ORDER BY id").fetchall()


def read(file):
    with sqlite.connect(file) as db:
        present = sqlite.columns(db, "t")
    numbers = {name: name if name in present else "NULL" for name in ("id", "a", "b", "late", "absent")}
    chunks = {}
    sqlite.for_each_chunk(file, "t", numbers, {"name": "name"}, chunks.__setitem__)
    return [tuple(row.values()) for index in sorted(chunks) for row in chunks[index].to_pylist()]


@pytest.mark.parametrize("page_size", [512, 65536])
def test_every_row_is_what_sqlite_reads(tmp_path, monkeypatch, page_size):
    monkeypatch.setattr(sqlite, "CHUNK_ROWS", 1000)
    expected = write(tmp_path / "t.sqlite", page_size, page_size)
    assert read(tmp_path / "t.sqlite") == expected


def test_an_empty_table_has_no_rows(tmp_path):
    with closing(sqlite3.connect(tmp_path / "t.sqlite", isolation_level=None)) as db:
        db.execute("CREATE TABLE t (a INTEGER, name TEXT)")
        assert read(tmp_path / "t.sqlite") == []


@pytest.mark.parametrize(
    ("setting", "last"), [("", "3000.0001"), ("", "'3000'"), ("PRAGMA encoding = 'UTF-16';", "3000")]
)
def test_a_column_keeps_its_type_whatever_its_first_rows_and_its_last_hold(tmp_path, monkeypatch, setting, last):
    monkeypatch.setattr(sqlite, "CHUNK_ROWS", 2000)
    large = 2**60 + 1  # A double would round it.
    with closing(sqlite3.connect(tmp_path / "t.sqlite")) as db:
        db.executescript(f"{setting} CREATE TABLE t (id INTEGER PRIMARY KEY, a, name)")
        db.executemany("INSERT INTO t VALUES (?, ?, NULL)", [(n, large) for n in range(3000)])
        db.executescript(f"INSERT INTO t VALUES (3000, {last}, 'é')")
    first_rows = [(n, large, None, None, None, None) for n in range(3000)]
    assert read(tmp_path / "t.sqlite") == [*first_rows, (3000, 3000, None, None, None, "é".encode())]


@pytest.mark.parametrize("lost", [1, 100, 512, 5000])
def test_a_file_that_is_cut_short_is_refused(tmp_path, lost):
    write(file := tmp_path / "t.sqlite", 0, count=200)
    file.write_bytes(file.read_bytes()[:-lost])
    with pytest.raises(InputError, match=r"t\.sqlite: the database is damaged or cut short"):
        read(file)


def test_a_damaged_row_id_loses_no_rows_in_silence(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite, "CHUNK_ROWS", 1000)
    with closing(sqlite3.connect(file := tmp_path / "t.sqlite", isolation_level=None)) as db:
        db.execute("CREATE TABLE t (name TEXT)")
        db.executemany("INSERT INTO t VALUES (?)", [("here" if n == 300 else "x",) for n in range(3000)])
    raw = bytearray(file.read_bytes())
    raw[raw.index(b"here") - 4] = 0xFF  # The first of the id's two bytes, before the two of the row's header.
    file.write_bytes(raw)
    with pytest.raises(InputError, match="out of order"):
        read(file)


def test_nothing_is_written_beside_a_database_in_write_ahead_mode(tmp_path):
    with closing(sqlite3.connect(file := tmp_path / "t.sqlite")) as db:
        db.executescript("PRAGMA journal_mode = WAL; CREATE TABLE t (name TEXT); INSERT INTO t VALUES ('a')")
    before = file.read_bytes(), tmp_path.stat().st_mtime_ns
    assert len(read(file)) == 1
    assert (file.read_bytes(), tmp_path.stat().st_mtime_ns) == before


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
