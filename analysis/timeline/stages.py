"""Time by layer, stage and phase: how much communication is hidden, and how large the pipeline's bubble is."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from moescope.analysis.report import Note, Report
from moescope.analysis.selection import ALL, Selection
from moescope.analysis.sources.columns import nullable
from moescope.analysis.sources.database import literal
from moescope.analysis.sources.derived.intervals import Cover, exposure
from moescope.analysis.sources.grouping import GroupBy
from moescope.analysis.sources.source import Source
from moescope.analysis.step.pieces import Role, query, text_column
from moescope.analysis.step.step import Step, choose_record, times_stages
from moescope.instrumentation.labels import LAYER_STAGES, PHASES
from moescope.planning.errors import CannotAnswer, InputError

KEYS = ("step", "rank", "microbatch", "layer", "stage", "phase")
BUBBLE, UNLABELLED = "bubble", "unlabelled"
_ORDER = ["data", "embed", *LAYER_STAGES, "head"]
_KINDS = {
    Role.PIPELINE: "waiting",
    Role.DATA: "waiting",
    Role.ROLLOUT: "rollout",
    Role.APART: "apart",
    Role.COPY: "copy",
    Role.WAIT: "waiting",
}
_ON_HOST = f"""
    WITH staged AS (
        SELECT *, (rank, thread) IN (SELECT (rank, thread) FROM ranges WHERE stage = 'attention') AS on_main_thread
        FROM ranges WHERE marks IN ('stage', 'wait'))
    SELECT step, rank, microbatch, layer, stage, phase, start_ns, end_ns,
           CASE WHEN marks = 'wait' OR stage IN ('pipeline', 'data', 'gc') THEN 'waiting' ELSE 'compute' END AS kind,
           (end_ns - start_ns) * (marks = 'stage')::INTEGER AS time_ns, NULL::BIGINT AS hidden_ns,
           CASE WHEN marks = 'wait' THEN end_ns - start_ns END AS exposed_ns,
           CASE WHEN stage NOT IN ('pipeline', 'gc') AND on_main_thread THEN end_ns - start_ns END AS adds_ns
    FROM staged
    UNION ALL BY NAME
    SELECT step, rank, microbatch, '{BUBBLE}' AS stage, start_ns, end_ns, 'waiting' AS kind,
           end_ns - start_ns AS time_ns, time_ns AS adds_ns
    FROM staged WHERE stage = 'pipeline' AND on_main_thread"""


def stage_times(source: Source, where: Selection = ALL, by: Sequence[str] = ("layer", "stage", "phase")) -> Report:
    """Sum the stages' times over all that `by` leaves out. `per_step_ms` is what a row adds to a mean rank's step."""
    if not by or any(key not in KEYS for key in by):
        raise InputError(f"--by {','.join(by)} is not a grouping of stages. Choose among {', '.join(KEYS)}.")
    if not has_stages(source):
        lack = source.lacks("stage labels", "record it with `moescope.instrumentation.attach`")
        raise CannotAnswer(Note(str(lack), "names", "Or map the names that `ranges` shows with {}."))
    return grouped_stages(source, where, by)


def grouped_stages(source: Source, where: Selection, by: Sequence[str]) -> Report:
    """The same for any record. Work that no stage holds is one row."""
    work, notes = stage_work(source, where)
    table = _grouped(work, list(dict.fromkeys([*by, "stage"])))
    headline = _largest_part(work, table if list(by) == ["stage"] else _grouped(work, ["stage"]))
    if "phase" in by:
        headline += _most_exposed(_grouped(work, ["stage", "phase"]))
    return source.answer(table, notes, headline=headline)


def _largest_part(work: pa.Table, stages: pa.Table) -> str:
    largest = max(stages.to_pylist(), key=lambda row: row["per_step_ms"] or 0)
    ranks = work["rank"].unique()
    whose = f"rank {ranks[0]}" if len(ranks) == 1 else "the mean rank"
    size = f"{largest['per_step_ms'] or 0:,.1f} ms, or {largest['share_pct'] or 0:.0f}%"
    return f"The largest part of {whose}'s time is {largest['stage']}: {size}."


def _most_exposed(phases: pa.Table) -> str:
    transfers = [row for row in phases.to_pylist() if row["kind"] == "communication" and row["exposed_ms"]]
    if not transfers:
        return ""
    most = max(transfers, key=lambda row: row["exposed_ms"])
    phase = {"f": " forward", "b": " backward"}.get(most["phase"], "")
    return f" Most exposed is {most['stage']}{phase}: {most['exposed_ms']:,.1f} ms over all ranks and steps."


def _grouped(work: pa.Table, by: list[str]) -> pa.Table:
    within = [key for key in by if key in ("step", "rank")]
    order = {"stage": f"list_position({literal(_ORDER)}, stage), stage", "phase": f"list_position({[*PHASES]}, phase)"}
    return query(
        f"""
        WITH sums AS (
            SELECT {", ".join(by)}, mode(kind) AS kind, sum(time_ns) AS time_ns, sum(hidden_ns) AS hidden_ns,
                   sum(exposed_ns) AS exposed_ns, sum(adds_ns) AS adds_ns
            FROM work GROUP BY ALL HAVING any_value(kind) <> 'untimed' OR sum(adds_ns) >= 1000),
        rank_steps AS (
            SELECT {"".join(f"{key} AS of_{key}, " for key in within)}
                   greatest(count(*) FILTER (step IS NOT NULL), count(DISTINCT rank)) AS rank_steps
            FROM (SELECT DISTINCT rank, step FROM work) GROUP BY ALL)
        SELECT {", ".join(by)}, time_ns / 1e6 AS time_ms, hidden_ns / 1e6 AS hidden_ms, exposed_ns / 1e6 AS exposed_ms,
               100 * hidden_ms / nullif(hidden_ms + exposed_ms, 0) AS hidden_pct,
               adds_ns / rank_steps / 1e6 AS per_step_ms,
               100 * adds_ns / nullif(sum(adds_ns) OVER (PARTITION BY {", ".join(within) or "true"}), 0) AS share_pct,
               kind
        FROM sums JOIN rank_steps ON {" AND ".join(f"{key} IS NOT DISTINCT FROM of_{key}" for key in within) or "true"}
        ORDER BY {", ".join(order.get(key, key) for key in by)}""",
        work=work,
    )


def stage_work(source: Source, where: Selection) -> tuple[pa.Table, list[str]]:
    """A row for each selected piece of work, with what it adds to its rank's step, and notes on the record."""
    if choose_record(source, where) is None:
        note = "This capture has no GPU kernels, so these are its ranges' times on the host, and none counts as hidden."
        return source.query("ranges", _ON_HOST, where), [note]
    step = Step.of(source, where).require(where)
    work = step.derived(_work)
    if where.rank is not None or where.layer is not None:
        work = query(f"FROM work WHERE {where.condition(['rank', 'layer'])}", work=work)
    if not work.num_rows:
        raise CannotAnswer(f"{source.path}: the selection holds no work.")
    return work, step.notes


def has_stages(source: Source) -> bool:
    signs = {"activity": "stage IS NOT NULL OR layer IS NOT NULL"} if source.on_gpu else {"ranges": "marks = 'stage'"}
    with suppress(CannotAnswer):
        return times_stages(source) or any(
            source.query(table, f"FROM {table} WHERE {sign} LIMIT 1").num_rows for table, sign in signs.items()
        )
    return False


def _work(step: Step) -> pa.Table:
    """The rows' `adds_ns` add up to each rank's steps, but for evaluation and checkpoints, which come on top."""
    adds_ns, in_bubble = _adds_ns(step), _bubble_ns(step)
    parts = [_pieces(step, adds_ns, in_bubble), _bubble(step, in_bubble)]
    if pauses := step.graph.pauses:
        parts.append(_named("gc", "waiting", pauses.columns("step", "rank") | {"time_ns": pauses.ns}))
    return pa.concat_tables([*parts, _untimed(step, adds_ns)], promote_options="permissive")


def _pieces(step: Step, adds_ns: np.ndarray, in_bubble: np.ndarray) -> pa.Table:
    graph, pieces, waits = step.graph, step.graph.pieces, step.waits
    adds_ns, exposed_ns = adds_ns.copy(), np.full(len(pieces), -1)
    adds_ns[waits.pieces] -= in_bubble
    exposed_ns[waits.pieces] = waits.exposed_ns
    work = pieces[pieces.role != Role.LAUNCH]
    exposed_ns = np.minimum(exposed_ns[work.rows], work.ns)
    kinds = [_KINDS.get(role, "communication" if role >= Role.EXCHANGE else "compute") for role in Role]
    stages = [*graph.stages, "copies", "communication", UNLABELLED]
    choices = [work.role == Role.COPY, (work.stage < 0) & work.communicates, work.stage < 0]
    columns = {
        "stage": text_column(stages, np.select(choices, len(graph.stages) + np.arange(3), work.stage)),
        "kind": text_column(kinds, work.role),
        "start_ns": work.start,
        "end_ns": work.end,
        "time_ns": work.ns,
        "hidden_ns": nullable(work.ns - exposed_ns, exposed_ns < 0),
        "exposed_ns": nullable(exposed_ns),
        "adds_ns": adds_ns[work.rows],
    }
    return pa.table(graph.labels(work) | columns)


def _bubble(step: Step, in_bubble: np.ndarray) -> pa.Table:
    waits, ns = step.graph.pieces[step.waits.pieces[in_bubble > 0]], in_bubble[in_bubble > 0]
    labels = {name: nullable(label) for name, label in waits.columns("step", "rank", "microbatch").items()}
    times = {"start_ns": waits.end - ns, "end_ns": waits.end, "time_ns": ns, "adds_ns": ns}
    return _named(BUBBLE, "waiting", labels | times)


def _untimed(step: Step, adds_ns: np.ndarray) -> pa.Table:
    """What is left of each rank's steps."""
    pieces, ranks, times = step.graph.pieces, step.graph.ranks, step.times
    timed_ns = np.zeros((len(times.step), ranks[-1] + 1))
    np.add.at(timed_ns, (times.index_of(pieces.step), pieces.rank), np.where(pieces.role == Role.APART, 0.0, adds_ns))
    rest_ns = np.rint(1e6 * times.ms[:, None] - timed_ns[:, ranks]).ravel().astype(np.int64)
    rank_steps = {"step": nullable(times.step.repeat(len(ranks))), "rank": np.tile(ranks, len(times.step))}
    name = "untimed" if step.record == "timing" else "idle"
    return _named(name, "untimed", rank_steps | {"time_ns": rest_ns, "adds_ns": rest_ns})


def _named(stage: str, kind: str, columns: dict[str, Any]) -> pa.Table:
    rows = len(columns["rank"])
    return pa.table(columns | {"stage": pa.repeat(stage, rows), "kind": pa.repeat(kind, rows)})


def _adds_ns(step: Step) -> np.ndarray:
    """For work, what nothing that started earlier covers. Copies count where no kernel runs, and waits as exposed."""
    pieces = step.graph.pieces.on_one_axis()
    work, copies = pieces[pieces.role < Role.COPY], pieces[pieces.role == Role.COPY]
    kernels = pieces[(pieces.role != Role.COPY) & (pieces.role != Role.LAUNCH)]
    adds_ns = np.zeros(len(pieces), np.int64)
    for chosen, above in ((work, kernels[np.arange(0)]), (copies, kernels)):
        if len(chosen):
            times = chosen.start, chosen.end, chosen.start, chosen.in_pipeline
            adds_ns[chosen.rows] = exposure(Cover(above.start, above.end), *times)[0]
    adds_ns[step.waits.pieces] = step.waits.exposed_ns
    return adds_ns


def _bubble_ns(step: Step) -> np.ndarray:
    """Each wait's part of the bubble. Beyond that, a rank waits for a slower stage or a late microbatch."""
    waits = step.waits
    waited = waits.exposed_ns * waits.in_pipeline
    if not waited.any():
        return waited
    ranks = GroupBy(step.graph.pieces.rank[waits.pieces])
    of_rank = ranks.sum(waited)
    # All ranks have the same bubble, as far as they wait that long.
    levels = np.append(0, np.sort(of_rank))
    totals = np.cumsum(levels) + levels * np.arange(len(levels))[::-1]
    level = np.interp(1e6 * step.bubble_ms() * len(step.times.step) * len(step.graph.ranks), totals, levels)
    return np.rint(waited * np.minimum(level / np.maximum(of_rank, 1), 1)[ranks.ids]).astype(np.int64)
