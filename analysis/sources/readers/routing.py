"""Read standalone routing files and dumps, checked once, as a run's `routing`, `load` and `dispatch`."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from moescope.analysis.sources import cache
from moescope.analysis.sources.database import literal, parquet
from moescope.analysis.sources.discovery import Contents
from moescope.analysis.sources.readers import dumps, routing_checks
from moescope.analysis.sources.readers.routing_checks import RoutingFile, rows_of
from moescope.planning.errors import InputError

_ROWS_FILE, _ABOUT_FILE = "rows.parquet", "about.json"  # What a conversion of dumps leaves in its folder.


class Sizes(NamedTuple):
    experts: int
    top_k: int  # 0 if the source holds only counts.
    layers: int  # One more than the last MoE layer.


def table(contents: Contents, name: str) -> str | None:
    if name not in ("routing", "load", "dispatch") or not (files := _files(contents)):
        return None
    experts = _sizes(files, contents).experts
    if not files[0].has_tokens:
        return _table_from_counts(files[0], name, experts)
    counted = parquet(cache.entry(file.folder / "counted.parquet", partial(_count, file)) for file in files)
    if name == "load":
        sums = f"SELECT step, layer, expert, sum(count)::BIGINT AS count, 0 AS padding FROM {counted} GROUP BY ALL"
        return _load(sums, experts)
    if name == "routing":
        for file in files:
            cache.value(file.folder / "weights-checked.json", partial(routing_checks.check_weights, file))
        return rows_of(files)
    return f"""
        SELECT step, microbatch, layer, ep_group, rank, expert, count(*) AS assignments, 0 AS padding
        FROM (SELECT step, coalesce(microbatch, sample) AS microbatch, layer, rank, unnest(expert_ids) AS expert,
                     CASE WHEN microbatch IS NULL THEN 0 ELSE coalesce(ep_group, 0) END AS ep_group
              FROM ({rows_of(files)}))
        GROUP BY ALL"""


def sizes(contents: Contents) -> Sizes | None:
    files = _files(contents)
    return _sizes(files, contents) if files else None


def stated_ep(contents: Contents) -> int | None:
    """How many ranks shared the experts, if a dump says so."""
    return next((file.about["ep"] for file in _files(contents) if file.about.get("ep")), None)


def states_experts(contents: Contents) -> bool:
    """Whether the number of experts is known, and not only the highest id."""
    return not all(file.about.get("inferred") for file in _files(contents))


def _load(counted: str, experts: int) -> str:
    """`counted` yields step, layer, expert, count and padding. Its row with a null expert counts the tokens."""
    return f"""
        WITH counted AS ({counted})
        SELECT step, layer, expert::SMALLINT AS expert, coalesce(count, 0) AS assignments, tokens,
               coalesce(padding, 0) AS padding
        FROM (SELECT step, layer, count AS tokens FROM counted WHERE expert IS NULL)
        CROSS JOIN range({experts}) experts(expert)
        LEFT JOIN counted USING (step, layer, expert)"""


def _table_from_counts(file: RoutingFile, name: str, experts: int) -> str | None:
    held = {"ep_group": "0", "rank": "NULL", "padding": "0"} | {column: column for column in file.about["columns"]}
    sums = f"sum(assignments)::BIGINT AS assignments, sum({held['padding']})::BIGINT AS padding"
    dispatch = f"""
        SELECT step::INTEGER AS step, microbatch::INTEGER AS microbatch, layer::SMALLINT AS layer,
               {held["ep_group"]}::INTEGER AS ep_group, {held["rank"]}::INTEGER AS rank, expert::SMALLINT AS expert,
               {sums}
        FROM {parquet([file.data])} GROUP BY 1, 2, 3, 4, 5, 6"""
    counted = f"""
        SELECT step, layer, expert, CASE WHEN expert IS NOT NULL THEN sum(assignments)::BIGINT END AS count,
               sum(padding)::BIGINT AS padding
        FROM ({dispatch}) GROUP BY GROUPING SETS ((step, layer, expert), (step, layer))"""
    return {"dispatch": dispatch, "load": _load(counted, experts)}.get(name)


def _count(file: RoutingFile, draft: Path) -> None:
    """Count assignments, and tokens under a null expert. The counts show a wrong id without a pass of its own."""
    experts, rows = file.about["num_experts"], rows_of([file], typed_ids=False)
    with routing_checks.reading(file.name) as db:
        db.execute(
            f"""CREATE TABLE counted AS SELECT step, layer, expert, count(*) AS count
                FROM (SELECT step, layer, unnest(expert_ids) AS expert FROM ({rows})) GROUP BY ALL"""
        )
        if db.execute(f"FROM counted WHERE expert IS NULL OR expert NOT BETWEEN 0 AND {experts - 1}").fetchone():
            routing_checks.refuse_wrong_id(db, file)
        db.execute(
            f"""COPY (SELECT step, layer, expert::SMALLINT AS expert, count FROM counted
                      UNION ALL SELECT step, layer, NULL, count(*) FROM ({rows}) GROUP BY 1, 2)
                TO {literal(draft)} (FORMAT parquet)"""
        )


def _sizes(files: list[RoutingFile], contents: Contents) -> Sizes:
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


def _files(contents: Contents) -> list[RoutingFile]:
    files = [*_parquet_and_npz_files(contents), *_dumps(contents)]
    if len(files) > 1 and (counts := next((file for file in files if not file.has_tokens), None)):
        other = next(file for file in files if file is not counts)
        raise InputError(f"{counts.name} and {other.name} are different kinds of record. Ask about each kind alone.")
    return [_screened(file, contents) if file.has_tokens else file for file in files]


def _screened(file: RoutingFile, contents: Contents) -> RoutingFile:
    """The file, marked if it has rows to leave out. What was found in it goes into the source's notes."""
    found = cache.value(file.folder / "screened.json", partial(routing_checks.screen, file))
    several = len(contents.routing) + len(contents.npz) > 1
    contents.notes += [f"{file.name.name}: {note}" if several else note for note in found["notes"]]
    return replace(file, has_impossible_rows=found["impossible_rows"] > 0, has_filler=found["filler"])


def _parquet_and_npz_files(contents: Contents) -> list[RoutingFile]:
    files = []
    for name, key in _without_duplicates([*contents.routing, *contents.npz], contents).items():
        folder, data = cache.use(key), name
        if name in contents.npz:
            data = cache.entry(folder / "tokens.parquet", partial(_convert_npz, name))
        about = cache.value(folder / "routing.json", partial(routing_checks.describe, name, data))
        if about:
            files.append(RoutingFile(name, data, folder, about))
        elif len(contents.routing) + len(contents.npz) + len(contents.traces) + len(contents.dumps) > 1:
            contents.notes.append(f"Left out {name}, which holds no routing.")
        else:
            raise InputError(f"{name} is a Parquet file without expert_ids. Give a routing file, or a whole run.")
    return files


def _without_duplicates(names: Sequence[Path], contents: Contents) -> dict[Path, str]:
    """Each file's key in the cache."""
    first_with_key: dict[str, Path] = {}
    for name in names:
        key = cache.digest(name)
        if name in contents.npz:
            key = cache.combine([key, name.name])  # The name gives the step.
        if first_with_key.setdefault(key, name) != name:
            contents.notes.append(f"Left out {name}, which is a copy of {first_with_key[key]}.")
    return {name: key for key, name in first_with_key.items()}


def _dumps(contents: Contents) -> list[RoutingFile]:
    """Other frameworks' dumps, with all the files of a kind converted into one."""
    names_of_kind: dict[dumps.DumpKind, list[Path]] = {}
    for name, kind in contents.dumps:
        if kind != "megatron-job":
            names_of_kind.setdefault(kind, []).append(name)
    if "router-trace" in names_of_kind and "tokens-per-expert" in names_of_kind:
        del names_of_kind["tokens-per-expert"]
        contents.notes.append("Left out the tokens-per-expert logs, since the router trace holds the same tokens.")
    files = []
    for kind, names in names_of_kind.items():
        if kind == "sglang":
            names = list(_without_duplicates(names, contents))
        beside = (folder / dumps.MEGATRON_JOB_FILE for folder in names[0].absolute().parents[:2])
        job_file = next((path for path in beside if path.is_file()), None)
        inputs = [*names, job_file] if job_file else names
        folder = cache.use(cache.combine(part for name in inputs for part in (name.name, cache.digest(name))))
        converted = cache.entry(folder / kind, partial(_convert_dumps, kind, names, job_file))
        about: dict[str, Any] = json.loads((converted / _ABOUT_FILE).read_text())
        contents.notes += about["notes"]
        files.append(RoutingFile(names[0], converted / _ROWS_FILE, folder, about))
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


def _convert_npz(name: Path, draft: Path) -> None:
    from moescope.analysis.sources.readers import npz

    npz.convert(name, draft)
