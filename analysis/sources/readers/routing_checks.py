"""Validate a routing file: its metadata and columns, and rows that no router can have produced."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path
from typing import Any

import duckdb

from moescope.analysis.report import counted
from moescope.analysis.sources import cache
from moescope.analysis.sources.database import connect, literal, parquet, scalar, unglob
from moescope.analysis.sources.readers.filler import find_filler
from moescope.analysis.sources.run_file import MAX_LAYERS
from moescope.instrumentation import schema
from moescope.planning.errors import CannotAnswer, InputError

MAX_ROWS_PER_BYTE = 1000  # Real routing takes several bytes a row, and a router that never varies about a hundredth.
MAX_PAGE_BYTES = 4 << 30  # Of one column of one row group, unpacked.

FILLER_FILE = "filler.parquet"

_COLUMNS = schema.TABLES["routing"]
_REQUIRED = ("layer", "sample", "position", "expert_ids")
_METADATA = """Its Parquet metadata needs the key `moescope`, holding {"format": 1, "num_experts": E, "top_k": K}."""
_PLACE = "row {} (layer {}, sample {}, position {})"
_INTEGER = r"U?(TINYINT|SMALLINT|INTEGER|BIGINT)"
_NUMBER = rf"({_INTEGER}|FLOAT|DOUBLE|DECIMAL\(.*\))"


@dataclass(frozen=True, slots=True)
class RoutingFile:
    name: Path  # As the user knows it.
    data: Path  # The Parquet file, which for any other format is in the cache.
    folder: Path  # Its entry in the cache.
    columns: list[str]
    num_experts: int
    inferred: bool  # Whether `num_experts` only follows from the highest id.
    top_k: int
    num_layers: int
    ep: int | None = None  # How many ranks shared the experts, if a dump says so.
    tp: int = 1  # How far apart those ranks were.
    has_impossible_rows: bool = False
    has_filler: bool = False  # Then its folder has FILLER_FILE.

    @property
    def has_tokens(self) -> bool:
        """Whether it lists each token's experts. Otherwise it holds only counts."""
        return "expert_ids" in self.columns


def rows_of(files: Sequence[RoutingFile]) -> str:
    """Their real tokens' rows, under the schema's names and types. Files with the same columns are read in one scan."""
    alike: dict[tuple[tuple[str, ...], str, Path | None], list[Path]] = {}
    for file in files:
        condition = f"NOT ({_impossible(file)})" if file.has_impossible_rows else "true"
        filler = file.folder / FILLER_FILE if file.has_filler else None
        alike.setdefault((tuple(file.columns), condition, filler), []).append(file.data)
    scans = []
    for (held, condition, filler), paths in alike.items():
        values = {"step": "1"} | {name: name for name in held}
        selected = ", ".join(f"{values.get(name, 'NULL')}::{kind} AS {name}" for name, kind in _COLUMNS.items())
        scan = f"SELECT {selected} FROM (FROM {parquet(paths, 'union_by_name = true')} WHERE {condition})"
        scans.append(f"FROM ({scan}) ANTI JOIN {parquet([filler])} USING (step, sample, position)" if filler else scan)
    return " UNION ALL ".join(scans)


def screen(file: RoutingFile) -> dict[str, Any]:
    """Refuse a wrong id, count the rows that no router can give, and look for filler among the others."""
    with reading(file.name) as db:
        notes = [] if _is_clean(db, file) else _check_ids(db, file)
        has_impossible_rows = bool(notes)
        filler = find_filler(db, rows_of([replace(file, has_impossible_rows=has_impossible_rows)]))
        if filler and filler.is_isolated:
            cache.entry(file.folder / FILLER_FILE, lambda draft: db.table("filler").to_parquet(str(draft)))
            notes.append(f"{filler.description} Other tokens do not, so they are left out as filler or padding.")
        elif filler:
            notes.append(f"{filler.description} No other tokens show whether that is filler or a collapse.")
    has_filler = bool(filler and filler.is_isolated)
    return {"has_impossible_rows": has_impossible_rows, "has_filler": has_filler, "notes": notes}


def _is_clean(db: duckdb.DuckDBPyConnection, file: RoutingFile) -> bool:
    """A quick proof that no id is wrong or repeated. Taking each out once and comparing pairs is faster than lists."""
    if file.top_k > 16:
        return False
    slots = range(1, file.top_k + 1)
    ids = ", ".join(f"expert_ids[{slot}] AS id{slot}" for slot in slots)
    repeats = [f"id{a} = id{b}" for a, b in combinations(slots, 2)]
    wrong = [f"coalesce(id{slot} NOT BETWEEN 0 AND {file.num_experts - 1}, length >= {slot})" for slot in slots]
    is_suspect = " OR ".join([*repeats, *wrong, f"length > {file.top_k}"])
    rows = f"SELECT {ids}, len(expert_ids) AS length FROM {parquet([file.data])}"
    return not scalar(db, f"SELECT bool_or({is_suspect}) FROM ({rows})")


def _check_ids(db: duckdb.DuckDBPyConnection, file: RoutingFile) -> list[str]:
    """Refuse an id out of range. Returns a note if there are rows that no router can give."""
    highest = file.num_experts - 1
    impossible = _impossible(file)
    wrong = f"len(list_filter(expert_ids, lambda id: id IS NULL OR id NOT BETWEEN 0 AND {highest})) > 0"
    rule = f"The file states {file.num_experts} experts, so ids run from 0 to {highest}"
    _refuse(db, file.name, file.data, f"CASE WHEN {wrong} THEN NOT ({impossible}) END", "expert_ids", rule)
    if not (count := scalar(db, f"SELECT count(*) FROM {parquet([file.data])} WHERE {impossible}")):
        return []
    [(place, ids)] = _first_row(db, file.data, impossible, "expert_ids")
    first = f"The first is {place}: {ids}."
    if count == scalar(db, f"SELECT count(*) FROM {parquet([file.data])}"):
        raise CannotAnswer(f"{file.name} holds only rows that no router can give. {first} Record it again.")
    return [f"Left out {counted(count, 'row')} that no router can give, with a repeated id or a wrapped -1. {first}"]


def _impossible(file: RoutingFile) -> str:
    """True of a row that repeats an id, or holds a -1 that an unsigned type wrapped around."""
    repeats = "list_unique(expert_ids) != list_count(expert_ids)"
    wrapped = [value for value in (2**8 - 1, 2**16 - 1, 2**32 - 1) if value >= file.num_experts]
    return f"coalesce({repeats}, false) OR coalesce(list_max(expert_ids)::DOUBLE IN {tuple(wrapped)}, false)"


def check_lists(file: RoutingFile) -> None:
    """Only questions about single tokens need this, and it has to read the weights."""
    with reading(file.name) as db:
        _refuse(db, file.name, file.data, "expert_ids IS NULL", "expert_ids", "A token has a list of its experts")
        if "weights" in file.columns:
            wrong = "len(weights::DOUBLE[]) != len(expert_ids)"
            _refuse(db, file.name, file.data, wrong, "weights", "A token has one weight for each of its experts")


@contextmanager
def reading(name: Path) -> Iterator[duckdb.DuckDBPyConnection]:
    try:
        with connect() as db:
            yield db
    except (duckdb.Error, UnicodeDecodeError) as error:
        cause = str(error).partition("\n")[0][:300]
        raise InputError(f"{name} cannot be read as routing: {cause}. Copy or write it again.") from None


def describe(name: Path, data: Path) -> dict[str, Any]:
    """The file's metadata and columns, or nothing if it is some other table."""
    path, rows = literal(unglob(data)), parquet([data])
    with reading(name) as db:
        described = db.execute(f"DESCRIBE FROM {rows}").fetchall()
        kinds = {column.lower(): kind for column, kind, *_ in described}
        stated = db.execute(f"SELECT value FROM parquet_kv_metadata({path}) WHERE key = 'moescope'").fetchall()
        if not stated and "expert_ids" not in kinds:
            return {}
        about = _metadata(name, stated[0][0] if stated else b"")
        if missing := [column for column in _REQUIRED if column not in kinds]:
            raise InputError(f"{name} has no column {missing[0]}. A routing file needs {', '.join(_REQUIRED)}.")
        columns = [column for column in _COLUMNS if column in kinds]
        for column in columns:
            wanted = _NUMBER + r"\[\d*\]" if _COLUMNS[column].endswith("[]") else _NUMBER
            wanted = ".*" if column == "domain" else wanted
            if not re.fullmatch(wanted, kinds[column]) and (column in _REQUIRED or kinds[column] != '"NULL"'):
                raise InputError(f"{name}: its column {column} is {kinds[column]}. Write it as {_COLUMNS[column]}.")
        values, page = db.execute(
            f"SELECT sum(num_values) / count(DISTINCT column_id), max(total_uncompressed_size) "
            f"FROM parquet_metadata({path})"
        ).fetchall()[0]
        if (values or 0) > max(MAX_ROWS_PER_BYTE * data.stat().st_size, 10**7) or (page or 0) > MAX_PAGE_BYTES:
            raise InputError(f"{name} unpacks to far more than routing of its size can. Write it in smaller parts.")
        # pandas makes a column of integers floating-point if it has a gap, so whole numbers pass in any type.
        scalars = [column for column in columns if _COLUMNS[column].endswith("INT") or _COLUMNS[column] == "INTEGER"]
        for column in scalars:
            low = -(2**63) if column == "sample" else 0
            high = MAX_LAYERS - 1 if column == "layer" else 2**63 - 1 if _COLUMNS[column] == "BIGINT" else 2**31 - 1
            wrong = f"{column} NOT BETWEEN {low} AND {high}"
            if column in (*_REQUIRED, "step"):
                wrong += f" OR {column} IS NULL"
            if not re.fullmatch(_INTEGER + '|"NULL"', kinds[column]):
                wrong += f" OR {column} != round({column})"
            _refuse(db, name, data, wrong, column, f"Each {column} is a whole number from {low} to {high}")
        if not re.match(_INTEGER, kinds["expert_ids"]):
            wrong = "len(list_filter(expert_ids, lambda id: id != round(id)))"
            _refuse(db, name, data, wrong, "expert_ids", "Ids are whole numbers")
        layers = scalar(db, f"SELECT coalesce(max(layer), 0)::INT + 1 FROM {rows}")
    return about | {"columns": columns, "num_layers": layers}


def _metadata(name: Path, raw: bytes) -> dict[str, Any]:
    try:
        stated = json.loads(raw)
    except (ValueError, RecursionError):
        stated = None
    match stated:
        case {"format": number} if number != schema.ROUTING_FORMAT:
            raise InputError(f"{name} has format {number!r}, and this moescope reads {schema.ROUTING_FORMAT}. Upgrade.")
        case {"num_experts": int(experts) | float(experts), "top_k": int(top_k) | float(top_k)} if (
            1 <= top_k <= experts <= schema.MAX_EXPERTS and experts % 1 == top_k % 1 == 0
        ):
            return {"num_experts": int(experts), "top_k": int(top_k), "inferred": stated.get("inferred") is True}
    raise InputError(
        f"{name} does not state a number of experts from 1 to {schema.MAX_EXPERTS} and a top_k within it. {_METADATA}"
    )


def _refuse(db: duckdb.DuckDBPyConnection, name: Path, data: Path, wrong: str, column: str, rule: str) -> None:
    for place, value in _first_row(db, data, wrong, column):
        raise InputError(f"{name}: {place} has {column} = {'null' if value is None else str(value)[:200]}. {rule}.")


def _first_row(db: duckdb.DuckDBPyConnection, data: Path, condition: str, column: str) -> list[tuple[str, Any]]:
    """The place of the first row that meets the condition, if there is one, and its value in this column."""
    rows = parquet([data], "file_row_number = true")
    sql = f"SELECT {column}, file_row_number, layer, sample, position FROM {rows} WHERE {condition} LIMIT 1"
    return [(_PLACE.format(*place), value) for value, *place in db.execute(sql).fetchall()]
