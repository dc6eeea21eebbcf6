"""Run `diagnose` once, and serve its findings, the step's parts, each rank's cost and replayed timelines."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from moescope.analysis.costs.model import CostModel
from moescope.analysis.costs.pricing import durations_without
from moescope.analysis.costs.ranks import rank_costs
from moescope.analysis.diagnosis.cause import Case
from moescope.analysis.diagnosis.diagnose import Diagnosis, as_report, diagnosis
from moescope.analysis.diagnosis.finding import Finding
from moescope.analysis.diagnosis.verdict import Verdict
from moescope.analysis.diagnosis.whatif import FIXABLE, removal_of
from moescope.analysis.report import Report
from moescope.analysis.selection import ALL, Selection, spans_text
from moescope.analysis.sources.columns import nullable
from moescope.analysis.sources.source import Source
from moescope.analysis.step.graph import Link, Timeline
from moescope.analysis.step.pieces import Role, query
from moescope.analysis.step.step import Step
from moescope.analysis.timeline.stages import grouped_stages
from moescope.analysis.timeline.steps import summary
from moescope.planning.errors import CannotAnswer, InputError

READABLE_RANKS = 16  # A timeline of more opens on the few that matter.
MOST_PIECES = 1500


@dataclass(frozen=True, slots=True)
class Outline:
    """What a reader sees first. Every figure in it is of the same steps."""

    verdict: Verdict
    findings: tuple[Finding, ...]
    steps: str | None  # Those that were replayed, as a selection.
    measured_ms: float | None  # Their mean.
    headline: dict[str, Any] | None  # The row of `summary`.


class DiagnosisViews:
    """The diagnosis is made when the first answer needs it, and serves all the others."""

    def __init__(self, source: Source, where: Selection = ALL, ep: int | None = None) -> None:
        self.source, self.where, self.ep = source, where, ep

    @cached_property
    def _diagnosis(self) -> Diagnosis:
        return diagnosis(self.source, self.where, self.ep)

    def findings(self) -> Report:
        return as_report(self.source, self._diagnosis)

    def outline(self) -> Outline:
        result, step = self._diagnosis, self._diagnosis.step
        steps = spans_text(step.steps) or None if step else None
        try:
            (row,) = summary(self.source, Selection(step=steps or self.where.step)).rows
            headline = row | {"steps": summary(self.source).rows[0]["steps"]}
            headline["step_ms"] = step.measured_ms if step else row["step_ms"]
        except CannotAnswer:
            headline = None
        return Outline(result.verdict, tuple(result.findings), steps, step.measured_ms if step else None, headline)

    def parts(self) -> Report:
        return step_parts(self.source, self.where)

    def ranks(self) -> Report:
        return rank_table(Step.of(self.source, self.where))

    def pieces(self, without: Sequence[str] = (), ranks: Sequence[int] | None = None) -> Report:
        return replayed_pieces(Step.of(self.source, self.where), without, ranks)


def step_parts(source: Source, where: Selection) -> Report:
    """What the step of the mean selected rank consists of. The rows add up to the measured step."""
    Step.of(source, where)  # Refuses a source that has no step to replay.
    report = grouped_stages(source, Selection(where.step, where.rank), ["stage"])
    sql = "SELECT stage, kind, per_step_ms FROM stages WHERE per_step_ms > 0 AND kind <> 'apart'"
    return replace(report, table=query(sql, stages=report.table))


def rank_table(step: Step) -> Report:
    """What each rank costs the step, as `stragglers` gives it, with its pipeline stage and node."""
    layout, ranks, costs = step.graph.layout, step.graph.ranks, step.derived(rank_costs)
    columns = {
        "rank": ranks,
        "cost_ms": costs[ranks],
        "pp_stage": nullable(layout.pp_stage[ranks]),
        "node": nullable(layout.node[ranks]),
        "slow": np.isin(ranks, [slow.rank for slow in step.derived(CostModel).devices.slow]),
    }
    headline = f"Rank {ranks[costs[ranks].argmax()]} costs most: {costs.max():,.1f} ms {step.period}."
    return step.source.answer(pa.table(columns), step.replay_notes, headline=headline)


def replayed_pieces(step: Step, without: Sequence[str], ranks: Sequence[int] | None) -> Report:
    """The last step as measured, and as replayed without these causes. Short neighbours are merged."""
    if unknown := [cause for cause in without if cause not in FIXABLE]:
        raise InputError(
            f"--without {unknown[0]} is no cause that a replay can remove. Use one of {', '.join(FIXABLE)}."
        )
    graph, pieces, case = step.graph, step.graph.pieces, Case(step.source, step.where)
    ranks = ranks or ranks_that_matter(rank_table(step))
    in_last_window = graph.window[graph.rank_steps.ids] == graph.window.max()
    rows = np.flatnonzero(in_last_window & (pieces.role != Role.LAUNCH) & np.isin(pieces.rank, ranks))
    if not len(rows):
        raise CannotAnswer(f"{step.source.path} has no rank among {spans_text(ranks, most=6)}.")
    removals = list(filter(None, (removal_of(case, step, cause) for cause in without)))
    cut = Link.PIPELINE if any(removal.fills_bubble for removal in removals) else None
    begin = graph.begin[graph.rank_steps.ids]
    timelines = {
        "measured": Timeline(pieces.start - begin, pieces.end - begin),
        "replayed": graph.replay(durations_without(step, removals), cut),
    }
    labels = graph.labels(rows, names=True) | {"lane": np.where(pieces.communicates[rows], "communication", "compute")}
    both = pa.concat_tables(
        pa.table(labels | {"timeline": [name] * len(rows), "start_ms": start[rows] / 1e6, "end_ms": end[rows] / 1e6})
        for name, (start, end) in timelines.items()
    )
    merged = query(_MERGED.format(stretches=max(MOST_PIECES // (4 * len(ranks)), 1)), pieces=both)
    measured_ms, replayed_ms = (timeline.end[rows].max() / 1e6 for timeline in timelines.values())
    headline = f"These ranks end at {measured_ms:,.1f} ms as measured, and at {replayed_ms:,.1f} ms as replayed."
    return step.source.answer(merged, step.replay_notes, headline=headline)


_MERGED = """
    WITH scale AS (SELECT greatest(max(end_ms) / {stretches}, 1e-6) AS width FROM pieces)
    SELECT timeline, rank, lane, min(start_ms) AS start_ms, max(end_ms) AS end_ms,
           arg_max_null(name::VARCHAR, (end_ms - start_ms, start_ms)) AS name,
           arg_max_null(stage::VARCHAR, (end_ms - start_ms, start_ms)) AS stage,
           count(*) AS pieces, sum(end_ms - start_ms) AS busy_ms
    FROM pieces, scale GROUP BY timeline, rank, lane, floor(start_ms / width) ORDER BY timeline, rank, lane, 4"""


def ranks_that_matter(costs: Report, around: int | None = None) -> list[int]:
    """All ranks of a small job. Of a wide one: the costliest, an ordinary peer, and some of other pipeline stages.

    `around` is a rank that takes the place of the costliest.
    """
    rows = sorted(costs.rows, key=lambda row: -row["cost_ms"])
    if around is None and len(rows) <= READABLE_RANKS:
        return sorted(row["rank"] for row in rows)
    costliest = [row for row in rows[:3] if row["cost_ms"] >= rows[0]["cost_ms"] / 10]
    chosen = [row for row in rows if row["rank"] == around] or costliest
    by_stage: dict[int | None, list[int]] = {}
    for row in sorted(rows, key=lambda row: row["rank"]):
        by_stage.setdefault(row["pp_stage"], []).append(row["rank"])
    first = chosen[0]
    peers = [row for row in rows if row["pp_stage"] == first["pp_stage"] and row not in chosen]
    ranks = {row["rank"] for row in [*chosen, *peers[-1:]]}
    # The ranks at the same position of the other stages pass its microbatches on.
    position = by_stage.pop(first["pp_stage"]).index(first["rank"])
    neighbours = [stage[min(position, len(stage) - 1)] for stage in by_stage.values()]
    neighbours.sort(key=lambda rank: abs(rank - first["rank"]))
    return sorted([*ranks, *neighbours[: READABLE_RANKS // 2 - len(ranks)]])


def replay_report(source: Source, where: Selection, by: str, without: Sequence[str] = ()) -> Report:
    """`where` selects the steps that are replayed, and the ranks that are shown."""
    if by == "part":
        return step_parts(source, where)
    step = Step.of(source, where).require(where)
    ranks = [rank for rank in step.graph.ranks.tolist() if where.holds("rank", rank)]
    if by == "piece":
        return replayed_pieces(step, without, None if where.rank is None else ranks)
    costs = rank_table(step)
    return replace(costs, table=costs.table.filter(np.isin(step.graph.ranks, ranks)))
