"""Read standalone routing files and dumps, checked once, as a run's `routing`, `load` and `dispatch`."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from moescope.analysis.sources import cache
from moescope.analysis.sources.database import literal, parquet
from moescope.analysis.sources.discovery import Contents
from moescope.analysis.sources.readers import dumps, routing_checks
from moescope.analysis.sources.readers.routing_checks import RoutingFile, rows_of
from moescope.planning.errors import InputError

TABLES = ("routing", "load", "dispatch")
# The dispatch batch of a row of `routing`. Where a file names no microbatches, each sample is a batch.
MICROBATCH = "coalesce(microbatch, sample)"
EP_GROUP = "CASE WHEN microbatch IS NULL THEN 0 ELSE coalesce(ep_group, 0) END"

_ROWS_FILE, _ABOUT_FILE = "rows.parquet", "about.json"  # What a conversion leaves in the cache.


def table(files: list[RoutingFile], name: str) -> str | None:
    """The query that yields one of TABLES, or None if these files do not hold it."""
    has_tokens = files[0].has_tokens
    if name == "routing" and has_tokens:
        for file in files:
            cache.value(file.folder / "lists-checked.json", partial(routing_checks.check_lists, file))
        return rows_of(files)
    if name == "dispatch" and has_tokens:
        return f"""
            SELECT step, microbatch, layer, ep_group, rank, expert, count(*) AS assignments, 0 AS padding
            FROM (SELECT step, {MICROBATCH} AS microbatch, layer, {EP_GROUP} AS ep_group, rank,
                         unnest(expert_ids) AS expert FROM ({rows_of(files)}))
            GROUP BY ALL"""
    if name == "dispatch":
        return _counted_batches(files[0])
    return _load(files) if name == "load" else None


def _counted_batches(file: RoutingFile) -> str:
    held = {"ep_group": "0", "rank": "NULL", "padding": "0"} | {column: column for column in file.columns}
    return f"""
        SELECT step::INTEGER AS step, microbatch::INTEGER AS microbatch, layer::SMALLINT AS layer,
               {held["ep_group"]}::INTEGER AS ep_group, {held["rank"]}::INTEGER AS rank, expert::SMALLINT AS expert,
               sum(assignments)::BIGINT AS assignments, NULL::INTEGER AS tokens,
               sum({held["padding"]})::BIGINT AS padding
        FROM {parquet([file.data])} GROUP BY 1, 2, 3, 4, 5, 6"""


def _load(files: list[RoutingFile]) -> str:
    """As in a run, an expert without assignments has a row too."""
    sums = parquet(cache.entry(file.folder / "sums.parquet", partial(_write_sums, file)) for file in files)
    return f"""
        WITH sums AS (SELECT step, layer, expert, sum(n)::BIGINT AS n, sum(padding)::BIGINT AS padding
                      FROM {sums} GROUP BY ALL)
        SELECT step, layer, expert::SMALLINT AS expert, coalesce(n, 0) AS assignments, tokens,
               coalesce(padding, 0) AS padding
        FROM (SELECT step, layer, n AS tokens FROM sums WHERE expert IS NULL)
        CROSS JOIN range({max(file.num_experts for file in files)}) experts(expert)
        LEFT JOIN sums USING (step, layer, expert)"""


def _write_sums(file: RoutingFile, draft: Path) -> None:
    """Each expert's assignments in each step, and under a null expert the layer's tokens."""
    if file.has_tokens:
        sums = f"""
            SELECT step, layer, expert, count(*) AS n, 0 AS padding
            FROM (SELECT step, layer, unnest(expert_ids) AS expert FROM ({rows_of([file])})) GROUP BY ALL
            UNION ALL SELECT step, layer, NULL, count(*), 0 FROM ({rows_of([file])}) GROUP BY step, layer"""
    else:
        sums = f"""
            SELECT step, layer, expert, CASE WHEN expert IS NOT NULL THEN sum(assignments)::BIGINT END AS n,
                   sum(padding)::BIGINT AS padding
            FROM ({_counted_batches(file)}) GROUP BY step, layer, ROLLUP (expert)"""
    with routing_checks.reading(file.name) as db:
        db.execute(f"COPY ({sums}) TO {literal(draft)} (FORMAT parquet)")


def read_files(contents: Contents) -> list[RoutingFile]:
    """The source's routing as Parquet files of one model. What was assumed or left out goes into its notes."""
    files = [*_parquet_and_npz_files(contents), *_dumps(contents)]
    if len(files) > 1 and (counts := next((file for file in files if not file.has_tokens), None)):
        other = next(file for file in files if file is not counts)
        raise InputError(f"{counts.name} and {other.name} are different kinds of record. Ask about each kind alone.")
    if not files:
        return []
    files = [_screened(file, contents) if file.has_tokens else file for file in files]
    largest = max(files, key=lambda file: file.num_experts)
    experts = largest.num_experts
    if odd := next((file for file in files if not file.inferred and file.num_experts != experts), None):
        raise InputError(
            f"{largest.name} has {experts} experts and {odd.name} {odd.num_experts}, so they are not of one model. "
            "Ask about each alone."
        )
    if all(file.inferred for file in files):
        contents.notes.append(f"These files do not state the number of experts. The highest id makes it {experts}.")
    return files


def _screened(file: RoutingFile, contents: Contents) -> RoutingFile:
    """The file, marked if it has rows to leave out."""
    found = cache.value(file.folder / "screened.json", partial(routing_checks.screen, file))
    is_one_of_several = len(contents.routing) > 1
    contents.notes += [f"{file.name.name}: {note}" if is_one_of_several else note for note in found.pop("notes")]
    return replace(file, **found)


def _parquet_and_npz_files(contents: Contents) -> list[RoutingFile]:
    files = []
    for name, key in _without_copies(contents.routing, contents).items():
        folder, data = cache.use(key), name
        if contents.routing[name] == "npz":
            from moescope.analysis.sources.readers import npz

            data = cache.entry(folder / _ROWS_FILE, partial(npz.convert, name))
        if about := cache.value(folder / _ABOUT_FILE, partial(routing_checks.describe, name, data)):
            files.append(RoutingFile(name, data, folder, **about))
        elif len(contents.routing) + len(contents.traces) + len(contents.dumps) > 1:
            contents.notes.append(f"Left out {name}, which holds no routing.")
        else:
            raise InputError(f"{name} is a Parquet file without expert_ids. Give a routing file, or a whole run.")
    return files


def _without_copies(names: Iterable[Path], contents: Contents) -> dict[Path, str]:
    """Each file's key in the cache."""
    first_with_key: dict[str, Path] = {}
    for name in names:
        key = cache.digest(name)
        if contents.routing.get(name) == "npz":
            key = cache.combine([key, name.name])  # The name gives the step.
        if first_with_key.setdefault(key, name) != name:
            contents.notes.append(f"Left out {name}, which is a copy of {first_with_key[key]}.")
    return {name: key for key, name in first_with_key.items()}


def _dumps(contents: Contents) -> list[RoutingFile]:
    """Other frameworks' dumps, with all the files of a kind converted into one."""
    names_of_kind = {kind: names for kind, names in contents.dumps.items() if kind != "megatron-job"}
    if "router-trace" in names_of_kind and "tokens-per-expert" in names_of_kind:
        del names_of_kind["tokens-per-expert"]
        contents.notes.append("Left out the tokens-per-expert logs, since the router trace holds the same tokens.")
    files = []
    for kind, names in names_of_kind.items():
        if kind == "sglang":
            names = list(_without_copies(names, contents))
        beside = (folder / dumps.MEGATRON_JOB_FILE for folder in names[0].absolute().parents[:2])
        job_file = next((path for path in beside if path.is_file()), None)
        inputs = [*names, job_file] if job_file else names
        folder = cache.use(cache.combine(part for name in inputs for part in (name.name, cache.digest(name))))
        converted = cache.entry(folder / kind, partial(_convert_dumps, kind, names, job_file))
        about = json.loads((converted / _ABOUT_FILE).read_text())
        contents.notes += about.pop("notes")
        files.append(RoutingFile(names[0], converted / _ROWS_FILE, folder, **about))
    return files


def _convert_dumps(kind: dumps.DumpKind, files: Sequence[Path], job_file: Path | None, folder: Path) -> None:
    """Write all the files of one kind as one table, since a rank's file has no meaning without the others."""
    from moescope.analysis.sources.readers import megatron, routed_experts, sglang
    from moescope.analysis.sources.readers.dump_writer import DumpWriter

    folder.mkdir()
    with DumpWriter(folder / _ROWS_FILE) as writer:
        match kind:
            case "sglang":
                sglang.read_recordings(files, writer)
            case "router-trace":
                megatron.read_router_traces(files, job_file, writer)
            case "tokens-per-expert":
                megatron.read_tokens_per_expert(files, job_file, writer)
            case "routed-experts":
                routed_experts.read_routed_experts(files, writer)
    (folder / _ABOUT_FILE).write_text(json.dumps(writer.about()))
