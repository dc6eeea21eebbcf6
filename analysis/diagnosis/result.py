"""The Diagnosis data class: findings, the verdict, and the raw tables of ranks, step parts and timelines."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa

from moescope.analysis.diagnosis.finding import Finding, ms
from moescope.analysis.diagnosis.pricing import Cost
from moescope.analysis.prediction.fixes import BUBBLE, Fixes
from moescope.analysis.prediction.rank_costs import rank_costs
from moescope.analysis.report import Report
from moescope.analysis.sources.columns import nullable
from moescope.analysis.step.exposed_time import recorded_waiting
from moescope.analysis.step.graph import Fidelity, StepGraph
from moescope.analysis.step.pieces import PHASES, Role, text_column
from moescope.analysis.training.goodput import is_wasteful
from moescope.planning.errors import CannotAnswer

_LASTING = ("router_collapse", "slow_steps", "routing_mismatch")
_ABOUT_TIME = {"slow_rank", "exposed_comm", "input_stall", "launch_bound", "copy_bound", "expert_imbalance"}


class Verdict(NamedTuple):
    tone: Literal["good", "bad", "unchecked"]
    headline: str
    detail: str


@dataclass(frozen=True, slots=True)
class DiagnosisReport(Report):
    """The rows' findings, whose evidence and settings stand apart here."""

    findings: tuple[Finding, ...] = ()
    verdict: Verdict | None = None
    goodput: Report | None = None


@dataclass(slots=True)
class Diagnosis:
    findings: list[Finding] = field(default_factory=list)
    checked: set[str] = field(default_factory=set)
    unchecked: dict[str, str] = field(default_factory=dict)  # Each cause with what it would need.
    notes: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)  # Why the source cannot be called healthy, whatever was found.
    left_out: int = 0  # Findings of other ranks or layers than were asked for.
    graph: StepGraph | None = None  # None for a source without times.
    fixes: Fixes | None = None
    costs: list[Cost] = field(default_factory=list)
    goodput: Report | None = None  # Of the whole run, unless steps were selected.

    @property
    def steps(self) -> list[int]:
        return self.graph.steps if self.graph else []

    @property
    def fidelity(self) -> Fidelity | None:
        """The measured and the replayed step, and the replay's error."""
        return self.graph.fidelity if self.graph else None

    @property
    def verdict(self) -> Verdict:
        if self.findings:
            first, count = self.findings[0], len(self.findings)
            period = self.graph.period if self.graph else "per step"
            price = f", at {ms(first.cost_ms)} {period} ({first.share_pct or 0:.0f}%)" if first.cost_ms else ""
            headline = "1 finding." if count == 1 else f"{count} findings."
            return Verdict("bad", headline, f"First comes {first.cause}{_place(first)}{price}.")
        if self.left_out:
            return Verdict("unchecked", "No finding here.", f"{self.left_out} lie(s) in other ranks or layers.")
        checks = f"the {len(self.checked)} cause(s) that were checked"
        if self.doubts:
            return Verdict(
                "unchecked", "No finding, but not known to be healthy.", f"That is of {checks}. {self.doubts[0]}"
            )
        if self.goodput and is_wasteful(self.goodput):
            return Verdict("unchecked", "No finding in its steps.", self.goodput.headline)
        if (
            self.graph
            and self.graph.record == "timing"
            and not self.checked & _ABOUT_TIME
            and len(self.graph.stages) > 1
        ):
            return Verdict(
                "unchecked",
                "No finding.",
                f"That is of {checks}. One process waits for no other: `routing-cost --ep N` predicts what uneven "
                "routing would cost on N.",
            )
        if self.graph is None or not self.checked & _ABOUT_TIME:
            return Verdict(
                "unchecked", "No finding.", f"That is of {checks}. It has no stage times or kernels to judge speed by."
            )
        whole = f"{ms(self.graph.measured_ms)} {'step' if self.graph.steps else 'capture'}"
        return Verdict("good", "Healthy:", f"none of {checks} costs a notable part of its {whole}.")

    def unchecked_note(self) -> list[str]:
        by_need = defaultdict(list)
        for cause, need in self.unchecked.items():
            by_need[need].append(cause)
        listed = "; ".join(f"{', '.join(causes)} (needs {need})" for need, causes in by_need.items())
        return [f"This source cannot show {listed}."] if listed else []

    def rank_table(self) -> pa.Table:
        """`rank, cost_ms, pp_stage, node, slow` for each rank. The cost is per step, as `stragglers` gives it."""
        fixes = self._fixes()
        graph, ranks = fixes.graph, fixes.graph.ranks
        return pa.table(
            {
                "rank": ranks,
                "cost_ms": rank_costs(fixes).per_step_ms[ranks],
                "pp_stage": nullable(graph.layout.pp_stage[ranks]),
                "node": nullable(graph.layout.node[ranks]),
                "slow": np.isin(ranks, [slow.rank for slow in fixes.slow_ranks]),
            }
        )

    def step_parts(self) -> pa.Table:
        """The mean rank's measured step, as `stage, kind, per_step_ms`. A transfer counts as far as it is exposed."""
        graph = self._fixes().graph
        pieces, waiting = graph.pieces, recorded_waiting(graph)
        work, exposed = np.flatnonzero(pieces.role < Role.COPY), waiting.transfers[~waiting.in_pipeline]
        rows = []
        for kind, chosen, times in (
            ("compute", work, (pieces.end - pieces.start)[work]),
            ("communication", exposed, waiting.exposed_ns[~waiting.in_pipeline]),
        ):
            sums = np.bincount(pieces.stage[chosen] + 1, times) * graph.per_step_ms(1) / len(graph.ranks)
            rows += [
                (name, kind, total) for name, total in zip(["unlabelled", *graph.stages], sums, strict=False) if total
            ]
        rows += [("bubble", "waiting", waiting.bubble_ms)] if waiting.bubble_ms else []
        rows.append(("other", "waiting", max(graph.measured_ms - sum(total for _, _, total in rows), 0)))
        return pa.table(list(zip(*rows, strict=True)), names=["stage", "kind", "per_step_ms"])

    def timeline(
        self,
        without: Collection[str] = (),
        ranks: Collection[int] | None = None,
        step: int | None = None,
        recorded: bool = False,
    ) -> pa.Table:
        """The replayed pieces of one step, by default the last, with these causes removed."""
        fixes = self._fixes()
        graph, pieces = fixes.graph, fixes.graph.pieces
        removed = [cause for cause in without if cause in fixes.shares]
        if recorded:
            start, end = graph.recorded()
        else:
            start, end = graph.replay(fixes.durations(removed), "pipeline" if BUBBLE in removed else None)
        chosen = pieces.role != Role.LAUNCH
        if graph.steps and (graph.record == "timing" or step is not None):
            chosen &= pieces.step == (graph.steps[-1] if step is None else step)
        rows = np.flatnonzero(chosen if ranks is None else chosen & np.isin(pieces.rank, list(ranks)))
        rows = rows[np.lexsort((start[rows], pieces.rank[rows]))]
        return pa.table(
            {
                "rank": pieces.rank[rows],
                "lane": np.where(pieces.communicates[rows], "communication", "compute"),
                "name": text_column(graph.names, pieces.name[rows]),
                "stage": text_column(graph.stages, pieces.stage[rows]),
                "phase": text_column(PHASES, pieces.phase[rows]),
                "microbatch": nullable(pieces.microbatch[rows]),
                "layer": nullable(pieces.layer[rows]),
                "start_ms": start[rows] / 1e6,
                "end_ms": end[rows] / 1e6,
            }
        )

    def causes_down_to(self, finding: Finding) -> list[str]:
        """For `timeline`: this finding's cause, and those above it."""
        return list(dict.fromkeys(other.cause for other in self.findings[: self.findings.index(finding) + 1]))

    def _fixes(self) -> Fixes:
        if self.fixes is None:
            raise CannotAnswer("This source has no stage times or GPU kernels to replay.")
        return self.fixes


def _place(finding: Finding) -> str:
    """A collapse belongs to a layer. Its rank is only the one that serves the busy experts."""
    words = ""
    if finding.layer is not None:
        words += f" in layer {finding.layer}"
    if finding.rank is not None and finding.cause != "router_collapse":
        words += f" on rank {finding.rank}"
    if finding.step is not None:
        words += f" from step {finding.step}" if finding.cause in _LASTING else f" in step {finding.step}"
    return words
