"""What the routing questions share: model sizes, expert placement, input checks and cached table summaries."""

import time
from contextlib import suppress
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import duckdb

from moescope.analysis.report import Note, counted
from moescope.analysis.selection import Selection, named
from moescope.analysis.sources import cache
from moescope.analysis.sources.completeness import sql_list
from moescope.analysis.sources.database import connect, literal, parquet
from moescope.analysis.sources.readers import run
from moescope.analysis.sources.run_file import LAST_STEP, PlacementSpan
from moescope.analysis.sources.source import Source, Subquery
from moescope.instrumentation import schema
from moescope.planning.architecture import Architecture
from moescope.planning.errors import CannotAnswer, InputError
from moescope.planning.expert_order import ExpertOrder, parse_order, translation
from moescope.planning.placement import Placement

RECORD = "train an MoE with moescope, or attach its recorder to your model (docs/recording.md)"
PER_TOKEN = "set record.routing_tokens or record.routing_every above 0, or touch RUN/trigger-routing while it trains"
SAMPLE = "set record.timing_every above 0"
NAME_EP = "Name a number of ranks to share the experts with {}."
_TO_GET = {
    "domain": "train on a corpus with domains, name them with `evaluate --data`, or call the recorder's `domains`",
    "token_id": "set record.token_ids, or give `attach` token_ids=True. Anyone with the run can then read its text",
}
USUAL_NODE = 8  # Ranks per node, where a run does not say.
DIRECT_BYTES = 16 << 20  # A smaller table is quicker to read whole than to summarise.
DISPATCH_ROWS = 8_000_000  # What a question about batches reads at most.

# What a run's copies changed: a copy's rank gains the n assignments that it served, and the expert's home loses them.
MOVES = Subquery(
    ("copies", "placement"),
    """
    SELECT layer, step, microbatch, ep_group, ep, unnest([rank % ep, ep_rank]) AS ep_rank,
           unnest([assignments, -assignments]) AS n
    FROM copies JOIN placement USING (layer, expert) WHERE step BETWEEN first_step AND last_step""",
)


class Sizes(NamedTuple):
    experts: int
    top_k: int  # 0 if the source holds only counts.
    layers: int  # One more than the last MoE layer.


def sizes(source: Source) -> Sizes:
    stated = [source.run.routing] if source.run else source.routing_files
    if not (experts := max((size.num_experts for size in stated), default=0)):
        raise CannotAnswer(f"{source.path} holds no routing of tokens to experts. To get it, {RECORD}.")
    return Sizes(experts, max(size.top_k for size in stated), max(size.num_layers for size in stated))


def require_tokens(source: Source, where: Selection, column: str | None = None) -> Sizes:
    """Refuse a source without per-token routing, or without one of its optional columns."""
    size = sizes(source)
    source.require("routing", PER_TOKEN)
    if column and not len(source.query("routing", f"SELECT 1 FROM routing WHERE {column} IS NOT NULL LIMIT 1", where)):
        raise CannotAnswer(f"{source.path}: its routing has no {column}. To get it, {_TO_GET[column]}.")
    return size


def placements(source: Source, ep: int | None, placement: Placement | None = None) -> list[PlacementSpan]:
    """Where experts live: as asked, or else as they did. The list is empty if neither is known."""
    size = sizes(source)
    recorded = source.run.placements if source.run else []
    if recorded and placement is None and all(ep in (None, placed.ep) for _, _, placed in recorded):
        return recorded
    if ep is None and placement is None:
        ep = next((file.ep for file in source.routing_files if file.ep), None)
        if not ep and source.has("routing"):
            ranks = "SELECT count(DISTINCT rank) AS ep FROM routing WHERE ep_group IS NOT NULL GROUP BY step, ep_group"
            [ep] = source.row("routing", f"SELECT max(ep) FROM ({ranks})")
        return [(0, LAST_STEP, Placement(ep))] if ep and size.experts % ep == 0 else []
    chosen = placement or Placement(ep or 0)
    if chosen.ep < 1 or size.experts % chosen.ep:
        divisors = ", ".join(str(n) for n in range(2, size.experts + 1) if size.experts % n == 0)
        raise InputError(f"--ep {chosen.ep} does not divide the {size.experts} experts. Use one of {divisors}.")
    chosen.check("the placement", ep=ep or chosen.ep, num_experts=size.experts, moe_layers=range(size.layers))
    return [(0, LAST_STEP, chosen)]


def is_as_run(source: Source, spans: list[PlacementSpan], asked: Placement | None = None) -> bool:
    """Whether `placements` gave what the run did, rather than something to try."""
    return asked is None and source.run is not None and spans == source.run.placements


def rank_stride(source: Source) -> str:
    """In SQL, how far apart an ep group's ranks are in each step: tensor parallelism counts faster than ep."""
    if source.routing_files:
        return str(max(file.tp for file in source.routing_files))
    cases = [f"WHEN step >= {job.first_step} THEN {job.mesh.get('tp', 1)}" for job in reversed(source.segments)]
    return f"(CASE {' '.join(cases)} ELSE 1 END)"


def steps_with_known_copies(source: Source, table: str) -> tuple[str, list[str]]:
    """A condition that keeps the steps of `dispatch` or `routing` for which it is known what the copies served."""
    if not (source.run and (tables := source.run_tables)):
        return "true", []
    recorded, routed = tables["copies"].ranks_by_step, tables[table].ranks_by_step
    spare = source.config.parallel.spare_experts if source.config else 0
    with_copies = {source.run.segment_at(step).first_step for step in recorded}
    with_copies |= {source.segments[-1].first_step} if spare else set()
    lacking = []
    for step, ranks in routed.items():
        segment, written = source.run.segment_at(step), recorded.get(step, set())
        if segment.first_step in with_copies and (not ranks <= written or len(written) % segment.mesh.get("ep", 1)):
            lacking.append(step)
    if not lacking:
        return "true", []
    fault = f"lacks rows of {named('step', lacking)}, so what their ranks served is not known"
    if len(lacking) == len(routed):
        raise CannotAnswer(f"{source.path} has spare experts, but its `copies` table {fault}. Copy the run again.")
    return f"step NOT IN {sql_list(lacking)}", [f"`copies` {fault}. They are left out."]


def ranks_per_node(source: Source, asked: int | None) -> int:
    """As asked, or else as recorded if the run spanned nodes, or else the usual."""
    if asked is not None and asked < 1:
        raise InputError(f"--ranks-per-node {asked} must be at least 1.")
    nodes = [device.node for device in source.run.devices] if source.run else []
    return asked or (nodes.count(0) if len(set(nodes)) > 1 else max(len(nodes), USUAL_NODE))


def limits_groups(source: Source, model: Architecture | None) -> bool:
    """Whether the router keeps each token within some groups of neighbouring experts, as DeepSeek's does."""
    if model := model or (source.config.model if source.config else None):
        return getattr(model, "top_groups", 1) < getattr(model, "expert_groups", 1)
    if source.run and source.run.routing.expert_groups > 1:
        return True
    if not source.has("routing"):
        return False
    # A dump does not say, but its tokens show it: every group is used, and no token spans over half of those it could.
    experts, top_k, _ = sizes(source)
    tests = [
        f"2 * max(list_unique({groups})) <= {min(count, top_k)} AND count(DISTINCT {groups}[1]) = {count}"
        for count in (2, 4, 8, 16)
        if experts % count == 0
        for groups in [f"list_transform(expert_ids, lambda id: id // {experts // count})"]
    ]
    sql = f"SELECT count(*) >= 1000 AND ({' OR '.join(tests) or 'false'}) FROM (FROM routing LIMIT 100000)"
    return bool(source.row("routing", sql)[0])


def expert_order(source: Source) -> ExpertOrder | None:
    """How the run's model was renumbered, or None if the source does not say whether it was."""
    stored = source.run.info.get("expert_order") if source.run else None
    return None if stored is None else parse_order(stored, sizes(source).experts, source.path / schema.RUN_FILE)


def expert_id_sql(source: Source, other: Source, expert: str) -> str:
    """SQL for the id that `other` has for an expert of `source`, in rows with a `layer`, if one was renumbered."""
    order, other_order, experts = expert_order(source), expert_order(other), sizes(source).experts
    if order is None or other_order is None or order == other_order:
        return expert
    ids = [translation(order, other_order, layer, experts) for layer in range(sizes(source).layers)]
    return f"({literal(str(ids))}::SMALLINT[][])[layer + 1][{expert} + 1]"


def summaries(source: Source, table: str, query: str, ready: str | None = None) -> dict[Path, Path]:
    """Each part of a long run's table, with a file that holds the rows of `query`, which reads `part`.

    They are cached, so a growing run costs only its new parts. The recorder leaves some in the run's folder `ready`.
    A short run has none.
    """
    parts = list(run.parts(source.run_tables, table)) if source.run_tables else []
    stats = [part.stat() for part in parts]
    if sum(stat.st_size for stat in stats) <= DIRECT_BYTES:
        return {}
    folder = cache.use(cache.combine([source.path.resolve(), table, query]))
    targets = [folder / f"{cache.identity(part, stat)}.parquet" for part, stat in zip(parts, stats, strict=True)]
    if ready:
        left = {file.name: file for file in schema.parts(source.path, ready)}
        targets = [left.get(part.name, target) for part, target in zip(parts, targets, strict=True)]
    if missing := [(part, target) for part, target in zip(parts, targets, strict=True) if not target.exists()]:
        source.progress(f"Summarising {counted(len(missing), 'part')} of {table}, once.")
        with connect() as db:
            for part, target in missing:
                cache.entry(target, partial(_summarise, db, query, part))
        for stale in set(folder.iterdir()) - set(targets):  # Of parts that have since grown.
            with suppress(OSError):
                if time.time() - stale.stat().st_mtime > cache.IN_USE_S:
                    stale.unlink()
    return dict(zip(parts, targets, strict=True))


def _summarise(db: duckdb.DuckDBPyConnection, query: str, part: Path, draft: Path) -> None:
    try:
        db.execute(f"COPY (WITH part AS (FROM {parquet([part])}) {query}) TO {literal(draft)} (FORMAT parquet)")
    except duckdb.Error as error:
        raise InputError(f"{part}: {str(error).splitlines()[0]}. Copy it again, or remove it.") from None


def latest_sampled(source: Source, where: Selection) -> tuple[str, list[str]]:
    """A condition on `dispatch` that keeps the latest steps that are quick to read, and a note if that is not all."""
    source.require("dispatch", SAMPLE)
    known, notes = steps_with_known_copies(source, "dispatch")
    summary = summaries(source, "dispatch", "SELECT step, layer, count(*) AS rows FROM part GROUP BY ALL")
    if not summary:
        return known, notes
    sql = f"""SELECT step, sum(rows)::BIGINT AS rows FROM {parquet(summary.values())}
              WHERE {where.condition(["step", "layer"])} GROUP BY step ORDER BY step DESC"""
    steps, rows = source.query([], sql).to_pydict().values()
    kept = max(sum(total <= DISPATCH_ROWS for total in accumulate(rows)), 2)
    if kept >= len(steps):
        return known, notes
    fact = f"Read the last {kept} of {len(steps)} sampled steps, from step {steps[kept - 1]}."
    note = Note(fact, "step", "Choose others with {}.")
    return f"step >= {steps[kept - 1]} AND {known}", [*notes, note]


def token_notes(source: Source) -> list[str]:
    return ["This is of the tokens whose routing was recorded one by one, not of the whole run."] if source.run else []
