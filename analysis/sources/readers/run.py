"""A run folder's tables, and the same tables from routing files that stand alone."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from moescope.analysis.sources import cache
from moescope.analysis.sources.database import literal, parquet
from moescope.analysis.sources.discovery import Contents
from moescope.analysis.sources.readers import routing
from moescope.instrumentation import schema
from moescope.planning.errors import InputError
from moescope.planning.placement import Placement, parse_placement

TABLES = (*schema.TABLES, "placement")
LAST_STEP = 2**31 - 1

Segment = tuple[int, int, Placement]  # The first and the last step under one placement.


def describe(folder: Path) -> dict[str, Any]:
    try:
        return schema.read_run(folder)
    except schema.RecordingError as error:
        raise InputError(str(error)) from None


def finished(folder: Path) -> bool:
    return schema.is_run(folder) and describe(folder).get("status") == "finished"


def table(contents: Contents, name: str) -> str | None:
    """The query that yields one of TABLES, or None if the source does not hold it."""
    if not contents.run:
        return routing.table(contents, name)
    if name == "placement":
        size = sizes(contents)
        return size and placement_table(segments(contents.run), size)
    files = parts(contents.run, name)
    # Only metrics gain columns as a run goes on, and matching columns by name opens every part.
    return f"FROM {parquet(files, 'union_by_name = true' * (name == 'metrics'))}" if files else None


def parts(run: Path, name: str) -> list[Path]:
    """A table's parts. A living job replaces each rank's newest, so those are read from copies that hold still."""
    files = schema.parts(run, name)
    if describe(run).get("status") != "running":
        return files
    newest = {origin[1]: file for file in files if (origin := schema.part_origin(file))}
    return [_copy(file) if file in newest.values() else file for file in files]


def identity(file: Path, stat: os.stat_result) -> str:
    """A cache key for a part. Parts are replaced and never edited, so their content need not be read."""
    return cache.combine([file.resolve(), stat.st_ino, stat.st_size, stat.st_mtime_ns])


def _copy(file: Path) -> Path:
    with file.open("rb") as stream:

        def write(draft: Path) -> None:
            with draft.open("wb") as copy:
                shutil.copyfileobj(stream, copy)

        return cache.entry(cache.use(identity(file, os.fstat(stream.fileno()))) / file.name, write)


def sizes(contents: Contents) -> routing.Sizes | None:
    """The routers' sizes, or None if the source has no experts."""
    if not contents.run:
        return routing.sizes(contents)
    match describe(contents.run):
        case {"routing": {"num_experts": 0}}:
            return None
        case {"routing": {"num_experts": int(experts), "top_k": int(top_k), "num_layers": int(layers)}} if (
            0 < experts <= schema.MAX_EXPERTS and 0 < layers <= routing.MAX_LAYERS
        ):
            return routing.Sizes(experts, top_k, layers)
        case {"routing": stated}:
            raise InputError(f"{contents.run / schema.RUN_FILE}: routing = {stated} is damaged. Copy the run again.")
    return None


def segments(run: Path) -> list[Segment]:
    found = []
    name = run / schema.RUN_FILE
    stated = describe(run).get("segments")
    for segment in stated if isinstance(stated, list) and stated else [None]:
        match segment:
            case {"first_step": int(first), "last_step": int() | None as last, "mesh": {"ep": ep}, **rest}:
                placement = parse_placement({"ep": ep, "layers": rest.get("placement") or {}}, name)
                found.append((first, last or LAST_STEP, placement))
            case _:
                raise InputError(f"{name}: its list of segments is damaged. Copy the run again.")
    return found


def placement_table(spans: Sequence[Segment], size: routing.Sizes) -> str:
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
