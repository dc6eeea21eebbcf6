"""Build the SQL for a run's Parquet tables and its expert placement, or for routing files that stand alone."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from moescope.analysis.sources import cache
from moescope.analysis.sources.database import literal, parquet
from moescope.analysis.sources.discovery import Contents
from moescope.analysis.sources.readers import routing
from moescope.analysis.sources.run_file import PlacementSpan, load_run
from moescope.instrumentation import schema

TABLES = (*schema.TABLES, "placement")


def finished(folder: Path) -> bool:
    return schema.is_run(folder) and load_run(folder).status == "finished"


def table(contents: Contents, name: str) -> str | None:
    """The query that yields one of TABLES, or None if the source does not hold it."""
    if not contents.run:
        return routing.table(contents, name)
    if name == "placement":
        size = sizes(contents)
        return size and placement_table(contents.run.placements, size)
    if not (files := parts(contents, name)):
        return None
    # Only metrics gain columns as a run goes on, and matching columns by name opens every part.
    options = "union_by_name = true" if name == "metrics" else ""
    return f"FROM {parquet(files, options)} WHERE {contents.run_tables[name].condition}"


def parts(contents: Contents, name: str) -> list[Path]:
    """A table's usable parts. A running job replaces each rank's newest, so those are read from copies."""
    if not contents.run:
        return []
    files = contents.run_tables[name].files
    if contents.run.status != "running":
        return files
    newest = set({origin[1]: file for file in files if (origin := schema.part_origin(file))}.values())
    return [_copy(file) if file in newest else file for file in files]


def _copy(file: Path) -> Path:
    with file.open("rb") as stream:

        def write(draft: Path) -> None:
            with draft.open("wb") as copy:
                shutil.copyfileobj(stream, copy)

        return cache.entry(cache.use(cache.identity(file, os.fstat(stream.fileno()))) / file.name, write)


def sizes(contents: Contents) -> routing.Sizes | None:
    """The routers' sizes, or None if the source has no experts."""
    if not contents.run:
        return routing.sizes(contents)
    stated = contents.run.routing
    return routing.Sizes(stated.num_experts, stated.top_k, stated.num_layers) if stated.num_experts else None


def placement_table(spans: Sequence[PlacementSpan], size: routing.Sizes) -> str:
    """The query that yields, for each range of steps, which rank of an ep group holds each expert of each layer."""
    queries = []
    for first, last, placement in spans:
        placement.check("the placement", ep=placement.ep, num_experts=size.experts, moe_layers=range(size.layers))
        # As text, since the parser is slow on thousands of literals.
        moved = [f"WHEN {n} THEN {literal(str(placement.ranks(n, size.experts)))}::INT[]" for n in placement.layers]
        holder = f"(CASE layer {' '.join(moved)} END)[expert + 1]" if moved else "NULL"
        queries.append(
            f"""SELECT {first} AS first_step, {last} AS last_step, {placement.ep} AS ep, layer::SMALLINT AS layer,
                       expert::SMALLINT AS expert,
                       coalesce({holder}, expert // {max(size.experts // placement.ep, 1)})::INT AS ep_rank
                FROM range({size.layers}) layers(layer), range({size.experts}) experts(expert)"""
        )
    return " UNION ALL ".join(queries)
