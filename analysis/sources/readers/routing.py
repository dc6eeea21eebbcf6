"""Routing files that stand alone, checked once and seen as a run's `routing`, `load` and `dispatch`."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import duckdb

from moescope.analysis.sources import cache
from moescope.analysis.sources.database import connect, literal, parquet, unglob
from moescope.analysis.sources.discovery import Contents
from moescope.analysis.sources.run_file import MAX_LAYERS
from moescope.instrumentation import schema
from moescope.planning.errors import InputError

MAX_ROWS_A_BYTE = 1000  # Real routing takes several bytes a row, and a router that never varies about a hundredth.
MAX_PAGE_BYTES = 4 << 30  # Of one column of one row group, unpacked.

_COLUMNS = schema.TABLES["routing"]
_REQUIRED = ("layer", "sample", "position", "expert_ids")
_METADATA = """Its Parquet metadata needs the key `moescope`, holding {"format": 1, "num_experts": E, "top_k": K}."""
_INTEGER = r"U?(TINYINT|SMALLINT|INTEGER|BIGINT)"
_NUMBER = rf"({_INTEGER}|FLOAT|DOUBLE|DECIMAL\(.*\))"


class Sizes(NamedTuple):
    experts: int
    top_k: int
    layers: int  # One more than the last MoE layer.


@dataclass(frozen=True, slots=True)
class _File:
    name: Path  # As the user knows it.
    data: Path  # The Parquet file, which for an npz is in the cache.
    folder: Path  # Its entry in the cache.
    about: dict[str, Any]


def table(contents: Contents, name: str) -> str | None:
    if name not in ("routing", "load", "dispatch") or not (files := _files(contents)):
        return None
    counted = parquet(cache.entry(file.folder / "load.parquet", partial(_count, file)) for file in files)
    if name == "load":
        return f"""
            WITH counted AS (SELECT step, layer, expert, sum(count)::BIGINT AS count FROM {counted} GROUP BY ALL)
            SELECT step, layer, expert::SMALLINT AS expert, coalesce(count, 0) AS assignments, tokens
            FROM (SELECT step, layer, count AS tokens FROM counted WHERE expert IS NULL)
            CROSS JOIN range({_sizes(files, contents).experts}) experts(expert)
            LEFT JOIN counted USING (step, layer, expert)"""
    _sizes(files, contents)
    if name == "routing":
        for file in files:
            cache.value(file.folder / "tokens-checked.json", partial(_check_tokens, file))
    rows = _rows(files)
    if name == "routing":
        return rows
    return f"""
        SELECT step, microbatch, layer, ep_group, rank, expert, count(*) AS assignments
        FROM (SELECT step, coalesce(microbatch, sample) AS microbatch, layer, rank, unnest(expert_ids) AS expert,
                     CASE WHEN microbatch IS NULL THEN 0 ELSE coalesce(ep_group, 0) END AS ep_group FROM ({rows}))
        GROUP BY ALL"""


def _rows(files: list[_File]) -> str:
    """Their rows under the schema's names and types. Files with the same columns are read in one scan."""
    scans = []
    for held in dict.fromkeys(tuple(file.about["columns"]) for file in files):
        alike = parquet((file.data for file in files if tuple(file.about["columns"]) == held), "union_by_name = true")
        values = {"step": "1"} | {name: name for name in held}
        columns = (f"({values.get(name, 'NULL')})::{kind} AS {name}" for name, kind in _COLUMNS.items())
        scans.append(f"SELECT {', '.join(columns)} FROM {alike}")
    return " UNION ALL ".join(scans)


def sizes(contents: Contents) -> Sizes | None:
    files = _files(contents)
    return _sizes(files, contents) if files else None


def _sizes(files: list[_File], contents: Contents) -> Sizes:
    stated = [file for file in files if not file.about.get("inferred")]
    largest = max(files, key=lambda file: file.about["num_experts"])
    experts = largest.about["num_experts"]
    if other := next((file for file in stated if file.about["num_experts"] != experts), None):
        raise InputError(
            f"{largest.name} has {experts} experts and {other.name} {other.about['num_experts']}, so they are not of "
            "one model. Ask about each alone."
        )
    if not stated:
        contents.notes.append(f"These files do not state the number of experts. The highest id makes it {experts}.")
    top_k, layers = (max(file.about[key] for file in files) for key in ("top_k", "layers"))
    return Sizes(experts, top_k, layers)


def _files(contents: Contents) -> list[_File]:
    files = []
    seen: dict[str, Path] = {}
    for name in (*contents.routing, *contents.npz):
        key = cache.digest(name)
        if name in contents.npz:
            key = cache.combine([key, name.name])  # The name gives the step.
        if seen.setdefault(key, name) != name:
            contents.notes.append(f"Left out {name}, which is a copy of {seen[key]}.")
            continue
        folder, data = cache.use(key), name
        if name in contents.npz:
            data = cache.entry(folder / "routing.parquet", partial(_convert, name))
        about = cache.value(folder / "routing.json", partial(_describe, name, data))
        if about:
            files.append(_File(name, data, folder, about))
        elif len(contents.routing) + len(contents.npz) + len(contents.traces) > 1:
            contents.notes.append(f"Left out {name}, which holds no routing.")
        else:
            raise InputError(f"{name} is a Parquet file without expert_ids. Give a routing file, or a whole run.")
    return files


def _convert(name: Path, draft: Path) -> None:
    from moescope.analysis.sources.readers import npz  # Only this needs numpy and pyarrow.

    npz.convert(name, draft)


@contextmanager
def _reading(name: Path) -> Iterator[duckdb.DuckDBPyConnection]:
    try:
        with connect() as db:
            yield db
    except (duckdb.Error, UnicodeDecodeError) as error:
        cause = str(error).partition("\n")[0][:300]
        raise InputError(f"{name} cannot be read as routing: {cause}. Copy or write it again.") from None


def _describe(name: Path, data: Path) -> dict[str, Any]:
    """The file's metadata and columns, or nothing if it is some other table."""
    path, rows = literal(unglob(data)), parquet([data])
    with _reading(name) as db:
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
            listed = _COLUMNS[column].endswith("[]")
            wanted = ".*" if column == "domain" else _NUMBER + r"\[\d*\]" * listed
            if not re.fullmatch(wanted, kinds[column]) and (column in _REQUIRED or kinds[column] != '"NULL"'):
                raise InputError(f"{name}: its column {column} is {kinds[column]}. Write it as {_COLUMNS[column]}.")
        values, page = db.execute(
            f"SELECT sum(num_values) / count(DISTINCT column_id), max(total_uncompressed_size) "
            f"FROM parquet_metadata({path})"
        ).fetchall()[0]
        if (values or 0) > max(MAX_ROWS_A_BYTE * data.stat().st_size, 10**7) or (page or 0) > MAX_PAGE_BYTES:
            raise InputError(f"{name} unpacks to far more than routing of its size can. Write it in smaller parts.")
        # pandas makes a column of integers floating-point if it has a gap, so whole numbers pass in any type.
        least = {"step": 0, "layer": 0, "position": 0, "rank": 0, "ep_group": 0, "microbatch": 0, "token_id": 0}
        most = {"layer": MAX_LAYERS - 1, "sample": 2**63 - 1}
        scalars = [column for column in columns if _COLUMNS[column].endswith("INT") or _COLUMNS[column] == "INTEGER"]
        for column in scalars:
            low, high = least.get(column, -(2**63)), most.get(column, 2**31 - 1)
            wrong = f"{column} NOT BETWEEN {low} AND {high}"
            wrong += f" OR {column} IS NULL" * (column in (*_REQUIRED, "step"))
            wrong += f" OR {column} != round({column})" * (not re.fullmatch(_INTEGER + '|"NULL"', kinds[column]))
            _refuse(db, name, data, wrong, column, f"Each {column} is a whole number from {low} to {high}")
        if not re.match(_INTEGER, kinds["expert_ids"]):
            wrong = "len(list_filter(expert_ids, lambda id: id != round(id)))"
            _refuse(db, name, data, wrong, "expert_ids", "Ids are whole numbers")
        layers = db.execute(f"SELECT coalesce(max(layer), 0)::INT + 1 FROM {rows}").fetchall()[0][0]
    return about | {"columns": columns, "layers": layers}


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
    """Name the first row of which `wrong` holds, if there is one."""
    rows = parquet([data], "file_row_number = true")
    found = db.execute(f"SELECT file_row_number, layer, sample, position, {column} FROM {rows} WHERE {wrong} LIMIT 1")
    for row, layer, sample, position, value in found.fetchall():
        place = f"row {row} (layer {layer}, sample {sample}, position {position})"
        raise InputError(f"{name}: {place} has {column} = {'null' if value is None else str(value)[:200]}. {rule}.")


def _count(file: _File, draft: Path) -> None:
    """Count assignments, and tokens under a null expert. The counts show a wrong id without a pass of its own."""
    experts, rows = file.about["num_experts"], parquet([file.data])
    step = "step::INT" if "step" in file.about["columns"] else "1"
    keys = f"{step} AS step, layer::SMALLINT AS layer"
    with _reading(file.name) as db:
        db.execute(
            f"""CREATE TABLE counted AS SELECT step, layer, expert, count(*) AS count
                FROM (SELECT {keys}, unnest(expert_ids) AS expert FROM {rows}) GROUP BY ALL"""
        )
        if db.execute(f"FROM counted WHERE expert IS NULL OR expert NOT BETWEEN 0 AND {experts - 1}").fetchone():
            wrong = f"len(list_filter(expert_ids, lambda id: id IS NULL OR id NOT BETWEEN 0 AND {experts - 1}))"
            rule = f"The file states {experts} experts, so ids run from 0 to {experts - 1}"
            _refuse(db, file.name, file.data, wrong, "expert_ids", rule)
        db.execute(
            f"""COPY (SELECT step, layer, expert::SMALLINT AS expert, count FROM counted
                      UNION ALL SELECT {keys}, NULL, count(*) FROM {rows} GROUP BY 1, 2)
                TO {literal(draft)} (FORMAT parquet)"""
        )


def _check_tokens(file: _File) -> bool:
    with _reading(file.name) as db:
        wrong = "expert_ids IS NULL OR list_unique(expert_ids) != len(expert_ids)"
        _refuse(db, file.name, file.data, wrong, "expert_ids", "A token lists each of its experts once")
        if "weights" in file.about["columns"]:
            wrong = "len(weights::DOUBLE[]) != len(expert_ids)"
            _refuse(db, file.name, file.data, wrong, "weights", "A token has one weight for each of its experts")
    return True
