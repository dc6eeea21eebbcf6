"""Build the SQL for a run's Parquet tables and its expert placement."""

import os
import shutil
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from moescope.analysis.sources import cache
from moescope.analysis.sources.completeness import RunTables
from moescope.analysis.sources.database import literal, parquet
from moescope.analysis.sources.run_file import Job, PlacementSpan, load_run
from moescope.analysis.sources.run_parts import ParquetPart
from moescope.instrumentation import schema

SUPERSEDED = "superseded_"  # Before a table's name: its rows of steps that were trained again.
TABLES = (*schema.TABLES, "placement", "jobs", schema.ENDINGS, *(SUPERSEDED + name for name in schema.TABLES))

# Parquet's statistics leave NaN out. Trusting them, DuckDB would skip the very rows in which a loss is NaN.
_NAN = "can_have_nan = true"
_JOB_COLUMNS = {
    "job": "INTEGER", "first_step": "INTEGER", "last_step": "INTEGER", "ranks": "INTEGER", "process_started": "DOUBLE",
    "started": "DOUBLE", "ended": "DOUBLE", "status": "VARCHAR",
}  # fmt: skip


def finished(folder: Path) -> bool:
    return schema.is_run(folder) and load_run(folder).status == "finished"


def table(tables: RunTables, name: str) -> str | None:
    """The query that yields one of TABLES, or None if the run does not hold it."""
    run = tables.run
    if name == "placement":
        experts = run.routing.num_experts
        return placement_table(run.placements, run.routing.num_layers, experts) if experts else None
    if name == schema.ENDINGS:
        files = schema.parts(run.folder, name)
        return f"FROM {parquet(files)}" if files else None
    if name.startswith(SUPERSEDED):
        return _superseded_table(run.folder, name.removeprefix(SUPERSEDED))
    alike = defaultdict(list)
    for file, part in parts(tables, name).items():
        alike[part.columns].append(file)  # DuckDB's `union_by_name` would open every part.
    if not alike:
        return None
    return _with_all_columns(name, [f"FROM {parquet(files, _NAN)}" for files in alike.values()], tables[name].condition)


def _with_all_columns(name: str, queries: list[str], condition: str = "true") -> str:
    """Rows with the columns of today's format. What an older one lacks is null, and its padding is 0."""
    columns = schema.TABLES[name]
    no_rows = "SELECT " + ", ".join(f'NULL::{kind} AS "{column}"' for column, kind in columns.items()) + " WHERE false"
    zeros = ", ".join(f"coalesce({column}, 0) AS {column}" for column in columns if column.startswith("padding"))
    rows = " UNION ALL BY NAME ".join([no_rows, *queries])
    return f"SELECT * {zeros and f'REPLACE ({zeros})'} FROM ({rows}) WHERE {condition}"


def _superseded_table(folder: Path, name: str) -> str | None:
    queries = []
    for job in sorted((folder / schema.SUPERSEDED).glob("job" + "[0-9]" * 5)):
        if files := schema.parts(job, name):
            queries.append(
                f"SELECT *, {int(job.name[3:])} AS job FROM {parquet(files, f'union_by_name = true, {_NAN}')}"
            )
    return _with_all_columns(name, queries) if queries else None


def jobs_table(jobs: Sequence[Job]) -> str | None:
    rows = [
        ", ".join(f"{literal(getattr(job, column))}::{kind} AS {column}" for column, kind in _JOB_COLUMNS.items())
        for job in jobs
    ]
    return " UNION ALL ".join(f"SELECT {row}" for row in rows) or None


def parts(tables: RunTables, name: str) -> dict[Path, ParquetPart]:
    """A table's usable parts. A running job replaces each rank's newest, so those are read from copies."""
    usable = tables[name].parts
    if tables.run.status != "running":
        return usable
    newest = set({origin[1]: file for file in usable if (origin := schema.part_origin(file))}.values())
    return {_copy(file) if file in newest else file: part for file, part in usable.items()}


def _copy(file: Path) -> Path:
    with file.open("rb") as stream:

        def write(draft: Path) -> None:
            with draft.open("wb") as copy:
                shutil.copyfileobj(stream, copy)

        return cache.entry(cache.use(cache.identity(file, os.fstat(stream.fileno()))) / file.name, write)


def placement_table(spans: Sequence[PlacementSpan], layers: int, experts: int) -> str:
    """The query that yields, for each range of steps, which rank of an ep group holds each expert of each layer."""
    queries = []
    for first, last, placement in spans:
        placement.check("the placement", ep=placement.ep, num_experts=experts, moe_layers=range(layers))
        # As text, since the parser is slow on thousands of literals.
        moved = [f"WHEN {n} THEN {literal(str(placement.ranks(n, experts)))}::INT[]" for n in placement.layers]
        holder = f"(CASE layer {' '.join(moved)} END)[expert + 1]" if moved else "NULL"
        queries.append(
            f"""SELECT {first} AS first_step, {last} AS last_step, {placement.ep} AS ep, layer::SMALLINT AS layer,
                       expert::SMALLINT AS expert,
                       coalesce({holder}, expert // {max(experts // placement.ep, 1)})::INT AS ep_rank
                FROM range({layers}) layers(layer), range({experts}) experts(expert)"""
        )
    return " UNION ALL ".join(queries)
