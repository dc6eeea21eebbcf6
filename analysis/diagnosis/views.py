"""Run `diagnose` once, and serve its findings, the step's parts, each rank's cost and replayed timelines."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pyarrow as pa

from moescope.analysis.diagnosis.diagnose import as_report, diagnosis
from moescope.analysis.diagnosis.finding import MEANINGS, Finding
from moescope.analysis.diagnosis.result import Diagnosis, Verdict
from moescope.analysis.report import Report
from moescope.analysis.selection import ALL, Selection, spans_text
from moescope.analysis.sources.source import Source
from moescope.analysis.timeline.steps import summary
from moescope.planning.errors import CannotAnswer, InputError

READABLE_RANKS = 16  # A timeline of more opens on the few that matter.
COSTLIEST_RANKS, FOCUS_RANKS = 3, 8
MOST_PIECES = 1500


@dataclass(frozen=True, slots=True)
class Outline:
    """What a reader sees first. Every figure in it is of the same steps."""

    verdict: Verdict
    findings: tuple[Finding, ...]
    steps: str | None  # Those that were replayed, as a selection.
    measured_ms: float | None  # Their mean.
    replayed_ms: float | None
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
        result = self._diagnosis
        steps = spans_text(result.steps) or None
        measured_ms, replayed_ms = None, None
        if fidelity := result.fidelity:
            measured_ms, replayed_ms = fidelity.measured_ms, fidelity.replayed_ms
        headline = self._headline(steps or self.where.step, measured_ms)
        return Outline(result.verdict, tuple(result.findings), steps, measured_ms, replayed_ms, headline)

    def parts(self) -> Report:
        """What the mean rank's step consists of. The rows add up to the measured step.

        Of the waiting in the pipeline, `bubble` is what the finding of that name prices, and `pipeline` the rest, such
        as the waiting for a slow or a heavy stage.
        """
        result = self._diagnosis
        table, rows = result.step_parts(), []
        bubble_ms = sum(finding.cost_ms or 0 for finding in result.findings if finding.cause == "pipeline_bubble")
        for row in table.to_pylist():
            if (row["stage"], row["kind"]) == ("bubble", "waiting"):
                priced_ms = min(bubble_ms, row["per_step_ms"])
                rows.append(row | {"per_step_ms": priced_ms})
                row |= {"stage": "pipeline", "per_step_ms": row["per_step_ms"] - priced_ms}
            rows.append(row)
        return self._report(pa.Table.from_pylist([row for row in rows if row["per_step_ms"]], table.schema))

    def ranks(self) -> Report:
        """What each rank costs the step, with its pipeline stage and node."""
        return self._report(self._diagnosis.rank_table())

    def pieces(self, without: Sequence[str] = (), ranks: Sequence[int] | None = None) -> Report:
        """The last step as measured, and as replayed without these causes. Short neighbours are merged."""
        if unknown := [cause for cause in without if cause not in MEANINGS]:
            raise InputError(f"--without {unknown[0]} is not a cause. Use one of {', '.join(MEANINGS)}.")
        result = self._diagnosis
        ranks = ranks or ranks_that_matter(self.ranks())
        timelines = {"measured": result.timeline((), ranks, recorded=True), "replayed": result.timeline(without, ranks)}
        if not timelines["measured"].num_rows:
            raise CannotAnswer(f"{self.source.path} has none of rank(s) {spans_text(ranks, most=6)}.")
        both = pa.concat_tables(
            table.append_column("timeline", pa.repeat(name, table.num_rows)) for name, table in timelines.items()
        )
        with self.source.open([]) as db:
            db.register("pieces", both)
            merged = db.sql(_MERGED.format(stretches=max(MOST_PIECES // (4 * len(ranks)), 1))).to_arrow_table()
        return self._report(merged)

    def _headline(self, steps: int | str | None, measured_ms: float | None) -> dict[str, Any] | None:
        """`summary` takes the median step. Costs are means, so beside them stands the mean, and rates follow it."""
        try:
            (row,) = summary(self.source, Selection(step=steps)).rows
            (whole,) = summary(self.source).rows if steps else (row,)
        except CannotAnswer:
            return None
        if measured_ms and row["step_ms"]:
            scale = row["step_ms"] / measured_ms
            row |= {rate: row[rate] and row[rate] * scale for rate in ("tokens_per_s", "mfu_pct")}
        return row | {"step_ms": measured_ms or row["step_ms"], "steps": whole["steps"]}

    def _report(self, table: pa.Table) -> Report:
        graph = self._diagnosis.graph
        assert graph
        return self.source.answer(table, [" ".join(graph.notes), graph.fidelity.note()])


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
    costliest = [row for row in rows[:COSTLIEST_RANKS] if row["cost_ms"] >= rows[0]["cost_ms"] / 10]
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
    return sorted([*ranks, *neighbours[: FOCUS_RANKS - len(ranks)]])


def replay_report(source: Source, where: Selection, by: str, without: Sequence[str] = ()) -> Report:
    """`where` selects the steps that are replayed, and the ranks that are shown."""
    diagnosed = DiagnosisViews(source, Selection(step=where.step))
    if by == "part":
        return diagnosed.parts()
    if by == "piece" and where.rank is None:
        return diagnosed.pieces(without)
    costs = diagnosed.ranks()
    shown = [where.holds("rank", rank) for rank in costs.table["rank"].to_pylist()]
    if not any(shown):
        raise CannotAnswer(f"{source.path}: --rank {where.rank} selects nothing.")
    costs = replace(costs, table=costs.table.filter(shown))
    return costs if by == "rank" else diagnosed.pieces(without, costs.table["rank"].to_pylist())
