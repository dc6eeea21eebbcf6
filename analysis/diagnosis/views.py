"""A diagnosis in outline, and what its replay shows: the step's parts, each rank's cost and replayed timelines."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from moescope.analysis.costs.model import CostModel
from moescope.analysis.costs.pricing import durations_without
from moescope.analysis.costs.ranks import rank_costs
from moescope.analysis.diagnosis.cause import Case
from moescope.analysis.diagnosis.diagnose import Diagnosis, diagnose
from moescope.analysis.diagnosis.finding import Finding
from moescope.analysis.diagnosis.verdict import Verdict
from moescope.analysis.diagnosis.whatif import FIXABLE, removal_of
from moescope.analysis.report import Report
from moescope.analysis.selection import ALL, Selection, spans_text
from moescope.analysis.sources.columns import nullable
from moescope.analysis.sources.source import Source
from moescope.analysis.step.pieces import Role, query
from moescope.analysis.step.replay import Link
from moescope.analysis.step.step import Step
from moescope.analysis.timeline.delay import few_ranks_note, ranks_that_matter
from moescope.analysis.timeline.stages import grouped_stages
from moescope.analysis.timeline.steps import summary
from moescope.planning.errors import CannotAnswer, InputError

MOST_PIECES = 1500


@dataclass(frozen=True, slots=True)
class Outline:
    """What a reader sees first. Every figure in it is of the same steps."""

    verdict: Verdict
    findings: tuple[Finding, ...]
    steps: str | None  # Those that were replayed, as a selection.
    measured_ms: float | None  # Their mean.
    summary: dict[str, Any] | None  # The row of that question.

    @property
    def gains(self) -> dict[str, float]:
        """By cause, in the order of removal, what the replayed step gains. Findings across steps lie outside it."""
        by_cause: dict[str, float] = defaultdict(float)
        for finding in self.findings if self.measured_ms else ():
            if finding.cost_ms and finding.cause in FIXABLE:
                by_cause[finding.cause] += finding.cost_ms
        return dict(by_cause)

    @property
    def gains_in_words(self) -> str:
        measured_ms, gain_ms = self.measured_ms or 0, sum(self.gains.values())
        times = f"{measured_ms:,.1f} ms would be {measured_ms - gain_ms:,.1f}"
        return f"Without {' and '.join(self.gains)}, {times}: {gain_ms / measured_ms:.0%} less, by replay."


class DiagnosisViews:
    """The diagnosis is made when the first answer needs it, and serves the other too."""

    def __init__(self, source: Source, where: Selection = ALL, ep: int | None = None) -> None:
        self.source, self.where, self.ep = source, where, ep

    @cached_property
    def _diagnosis(self) -> Diagnosis:
        return diagnose(self.source, self.where, self.ep)

    def findings(self) -> Report:
        return self._diagnosis

    def outline(self) -> Outline:
        found, figures = self._diagnosis, None
        with suppress(CannotAnswer):
            (row,) = summary(self.source, Selection(step=found.steps or self.where.step)).rows
            figures = row | {"step_ms": found.measured_ms or row["step_ms"]}
        outline = Outline(found.verdict, found.findings, found.steps, found.measured_ms, figures)
        # It is stored in the cache, which takes none of numpy's numbers.
        return msgspec.convert(msgspec.to_builtins(outline, enc_hook=lambda number: number.item()), Outline)


def step_parts(source: Source, where: Selection) -> Report:
    """What the step of the mean selected rank consists of. The rows add up to the measured step."""
    Step.of(source, where)  # Refuses a source that has no step to replay.
    report = grouped_stages(source, Selection(where.step, where.rank), ["stage"])
    sql = "SELECT stage, kind, per_step_ms FROM stages WHERE per_step_ms > 0 AND kind <> 'apart'"
    return replace(report, table=query(sql, stages=report.table))


def rank_table(step: Step, where: Selection = ALL) -> Report:
    """What each selected rank costs the step, as `stragglers` gives it, with its pipeline stage and node."""
    layout, costs = step.graph.layout, step.derived(rank_costs)
    ranks = step.graph.ranks[where.mask("rank", step.graph.ranks)]
    slow = list(step.derived(CostModel).devices.slow_ranks)
    columns = {
        "rank": ranks,
        "cost_ms": costs[ranks],
        "pp_stage": nullable(layout.pp_stage[ranks]),
        "node": nullable(layout.node[ranks]),
        "slow": np.isin(ranks, slow),
    }
    costliest = ranks[costs[ranks].argmax()]
    headline = f"Rank {costliest} costs most of the {len(ranks):,}: {costs[costliest]:,.1f} ms {step.period}"
    headline += ", and it is slower than its peers at equal work." if costliest in slow else "."
    return step.source.answer(pa.table(columns), step.replay_notes, headline=headline)


def costly_ranks(source: Source, where: Selection, around: int | None = None) -> list[int]:
    """The selected ranks, or of very many the costliest, or the one `around`, with some to compare them with."""
    step = Step.of(source, where)
    return ranks_that_matter(step, dict(enumerate(step.derived(rank_costs))), where, around)


def replayed_pieces(step: Step, where: Selection, without: Sequence[str]) -> Report:
    """The last step as measured, and as replayed without these causes. Short neighbours are merged."""
    if unknown := [cause for cause in without if cause not in FIXABLE]:
        raise InputError(
            f"--without {unknown[0]} is no cause that a replay can remove. Use one of {', '.join(FIXABLE)}."
        )
    graph, pieces, case = step.graph, step.graph.pieces, Case(step.source, step.where)
    ranks = costly_ranks(step.source, where)
    in_last_window = (graph.window[pieces.rank_step] == graph.window.max()) & (pieces.role != Role.LAUNCH)
    shown = pieces[in_last_window & np.isin(pieces.rank, ranks)]
    if not len(shown):
        raise CannotAnswer(f"{step.source.path} has no rank among {spans_text(ranks, most=6)}.")
    removals = list(filter(None, (removal_of(case, step, cause) for cause in without)))
    cut = Link.PIPELINE if any(removal.fills_bubble for removal in removals) else None
    begin = graph.begin[pieces.rank_step]
    timelines = {
        "measured": pieces.replace(start=pieces.start - begin, end=pieces.end - begin),
        "replayed": graph.replay(durations_without(step, removals), cut),
    }
    labels = graph.labels(shown, names=True) | {"lane": np.where(shown.communicates, "communication", "compute")}
    tables = []
    for name, timeline in timelines.items():
        times = {"start_ms": timeline.start[shown.rows] / 1e6, "end_ms": timeline.end[shown.rows] / 1e6}
        tables.append(pa.table(labels | times | {"timeline": [name] * len(shown)}))
    merged = query(_MERGED.format(stretches=max(MOST_PIECES // (4 * len(ranks)), 1)), pieces=pa.concat_tables(tables))
    selected = in_last_window & where.mask("rank", pieces.rank)
    measured_ms, replayed_ms = (timeline.end[selected].max() / 1e6 for timeline in timelines.values())
    subject = f"Step {step.steps[-1]}" if step.record == "timing" else "The capture"
    subject += " on the selected ranks" if where.rank is not None else ""
    headline = f"{subject} ends at {measured_ms:,.1f} ms as measured, and at {replayed_ms:,.1f} ms as replayed."
    count = int(where.mask("rank", graph.ranks).sum())
    notes = [few_ranks_note(ranks, count, "the costliest")] if len(ranks) < count else []
    return step.source.answer(merged, [*notes, *step.replay_notes], headline=headline)


_MERGED = """
    WITH scale AS (SELECT greatest(max(end_ms) / {stretches}, 1e-6) AS width FROM pieces)
    SELECT timeline, rank, lane, min(start_ms) AS start_ms, max(end_ms) AS end_ms,
           arg_max_null(name::VARCHAR, (end_ms - start_ms, start_ms)) AS name,
           arg_max_null(stage::VARCHAR, (end_ms - start_ms, start_ms)) AS stage,
           arg_max_null(phase::VARCHAR, (end_ms - start_ms, start_ms)) AS phase,
           count(*) AS pieces, sum(end_ms - start_ms) AS busy_ms
    FROM pieces, scale GROUP BY timeline, rank, lane, floor(start_ms / width) ORDER BY timeline, rank, lane, 4"""


def replay_report(source: Source, where: Selection, by: str, without: Sequence[str] = ()) -> Report:
    """`where` selects the steps that are replayed, and the ranks that are shown."""
    if by == "part":
        return step_parts(source, where)
    step = Step.of(source, where).require(where)
    return replayed_pieces(step, where, without) if by == "piece" else rank_table(step, where)
