"""What a step loses, by root cause, costliest first."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace

import pyarrow as pa

from moescope.analysis.costs.model import CostModel
from moescope.analysis.costs.pricing import Cost, Pricing
from moescope.analysis.diagnosis.catalog import CAUSES
from moescope.analysis.diagnosis.cause import Case, Cause
from moescope.analysis.diagnosis.finding import Finding, ms
from moescope.analysis.diagnosis.verdict import Verdict, verdict
from moescope.analysis.report import Report
from moescope.analysis.selection import ALL, Selection, spans_text
from moescope.analysis.sources.source import Source
from moescope.analysis.step.step import Step, choose_record
from moescope.analysis.step.times import CAPTURE_HINT
from moescope.analysis.training.goodput import goodput
from moescope.planning.errors import CannotAnswer

COLUMNS = pa.schema(
    {
        "cause": pa.string(), "cost_ms": pa.float64(), "rank": pa.int64(), "layer": pa.int64(), "evidence": pa.string(),
        "action": pa.string(), "share_pct": pa.float64(), "step": pa.int64(), "settings": pa.string(),
        "command": pa.string(), "stage": pa.string(), "host": pa.string(),
    }
)  # fmt: skip


@dataclass(frozen=True, slots=True, kw_only=True)
class Diagnosis(Report):
    """The rows' findings, whose evidence and settings stand apart here."""

    findings: tuple[Finding, ...]
    verdict: Verdict
    goodput: Report | None  # Of the whole run, unless steps were selected.
    steps: str | None  # Those that were replayed, as a selection.
    measured_ms: float | None  # Their mean. None for a source without stage times or kernels.


def diagnose(source: Source, where: Selection = ALL, ep: int | None = None) -> Diagnosis:
    """A row for each cause, with its cost in milliseconds per step. A healthy source has none.

    `ep` is the size of an expert group, for routing that does not say.
    """
    search = _Search(Case(source, Selection(step=where.step), ep))
    search.run(CAUSES)
    case, step = search.case, search.step
    if not (case.findings or search.checked - {"bad_capture"} or source.contents.flight_dumps):
        why = " ".join(case.notes) or f"To get what it needs, train with moescope, or {CAPTURE_HINT}."
        within = f" in step {where.step}" if case.where else ""
        raise CannotAnswer(f"{source.path} has no times, routing or losses{within} that could show a cause. {why}")
    if step and not search.urgent:
        step.require(where)
    whole_run = None
    with suppress(CannotAnswer):
        whole_run = goodput(source) if where.step is None else None

    findings = [found for place, found in enumerate(case.findings) if place < search.urgent or _holds(where, found)]
    judged = verdict(source, step, findings, len(case.findings) - len(findings), whole_run)
    headline = f"{judged.headline} {judged.detail}"
    notes = [*case.notes, *search.limits(), *search.method_notes]
    notes += [whole_run.headline, *whole_run.notes[:1]] if whole_run else []
    table = pa.Table.from_pylist([_row(source, finding) for finding in findings], COLUMNS)
    return Diagnosis(
        table,
        source.answer(table, notes if findings else [headline, *notes]).notes,
        headline=headline,
        findings=tuple(findings),
        verdict=judged,
        goodput=whole_run,
        steps=spans_text(step.steps) if step and step.steps else None,
        measured_ms=step.measured_ms if step else None,
    )


def _row(source: Source, finding: Finding) -> dict[str, object]:
    row = {name: getattr(finding, name, None) for name in COLUMNS.names}
    row["command"] = finding.ask.command(source.path)
    row["evidence"] = f"{finding.evidence} See: {row['command']}"
    if finding.changes:
        row["action"] = f"{finding.action} Try: {', or '.join(finding.options)}"
        row["settings"] = " ".join(finding.changes[0])
    return row


def findings_of(name: str, source: Source, where: Selection = ALL) -> list[Finding]:
    """One cause's findings, without the work that only the others need. It replays only if nothing else finds them."""
    (cause,) = (cause for cause in CAUSES if cause.name == name)
    search = _Search(Case(source, Selection(step=where.step)))
    search.run([replace(cause, describe=None) if cause.find else cause])
    return search.case.findings


@dataclass(slots=True)
class _Search:
    case: Case
    checked: set[str] = field(default_factory=set)
    step: Step | None = None
    method_notes: list[str] = field(default_factory=list)
    urgent: int = 0  # How many of the first findings are.

    def run(self, causes: Sequence[Cause]) -> None:
        case = self.case
        for cause in (cause for cause in causes if cause.is_urgent):
            case.findings += self._find(cause)
        self.urgent, self.checked = len(case.findings), set()
        priced = [cause for cause in causes if cause.describe]
        for step in self._steps() if priced else ():
            self._replay(step, [cause for cause in priced if cause.name not in case.replayed])
        self.checked |= case.replayed
        for cause in (cause for cause in causes if not cause.is_urgent):
            for finding in self._find(cause):  # Its cost comes from no replay, so it takes its place by size.
                costs = [other.cost_ms or 0 for other in case.findings]
                above = [place for place, cost_ms in enumerate(costs, 1) if cost_ms >= (finding.cost_ms or 0)]
                case.findings.insert(max([self.urgent, *above]), finding)

    def limits(self) -> Iterator[str]:
        """What the source could not show."""
        source = self.case.source
        if source.contents.flight_dumps and not self.urgent:
            yield "The dumps show no collective that is waiting."
        by_need = defaultdict(list)
        for cause in (cause for cause in CAUSES if cause.name not in self.checked and not cause.is_urgent):
            by_need[cause.needs].append(cause.name)
        if source.log or (source.snapshots and not source.contents.traces):
            yield "To learn where a step's time goes, record the job with `attach`, or capture a step."
        elif by_need and (source.run or source.contents.traces or self.checked):
            listed = "; ".join(f"{', '.join(names)} (needs {need})" for need, names in by_need.items())
            yield f"This source cannot show {listed}."

    def _find(self, cause: Cause) -> list[Finding]:
        with suppress(CannotAnswer):
            if cause.find:
                found = cause.find(self.case)
                self.checked.add(cause.name)
                return found
        return []

    def _steps(self) -> Iterator[Step]:
        """A run's other record adds the causes that only it can show."""
        source, where = self.case.source, self.case.where
        chosen = choose_record(source, where)
        for record in dict.fromkeys(filter(None, [chosen, "capture" if source.on_gpu else None])):
            try:
                step = Step.of(source, where, record)  # type: ignore[arg-type]
                _fit_model(step)
            except CannotAnswer as reason:
                self.case.notes += [str(reason)] if record == chosen else []
            else:
                yield step

    def _replay(self, step: Step, causes: list[Cause]) -> None:
        case, model = self.case, step.derived(CostModel)
        removals = {cause.name: removal for cause in causes if (removal := cause.removes(case, model))}
        pricing = Pricing(step, removals)
        costs, near_misses = pricing.costs()
        case.replayed |= removals.keys()
        describers = {cause.name: cause.describe for cause in causes if cause.describe}
        for place, cost in enumerate(costs):
            hidden = _hidden_note(cost, costs[place + 1 :], pricing)
            found = describers[cost.cause](case, cost)
            case.findings += [replace(finding, evidence=finding.evidence + hidden) for finding in found]
        case.notes += [model.devices.doubt] if model.devices.doubt and not self.step else []
        notes = step.notes if self.step else step.replay_notes
        leading = notes.index(step.measured_on) + 1
        case.notes += notes[:leading]
        self.method_notes += notes[leading:]
        self.step = self.step or step
        if near_misses:
            listed = ", ".join(
                f"{cost.cause} {ms(cost.cost_ms)} ({cost.share_pct:.1f}%, where a row needs "
                f"{removals[cost.cause].least_pct:g}%)"
                for cost in near_misses
            )
            case.notes.append(f"Too small for a row: {listed}. `whatif` prices any cause.")


def _fit_model(step: Step) -> None:
    """A second core makes the first replays meanwhile."""
    step.graph.durations  # noqa: B018
    with ThreadPoolExecutor(1) as second_core:
        second_core.submit(lambda: (step.explained_pct, step.bubble_ms()))
        step.derived(CostModel)


def _hidden_note(cost: Cost, later: list[Cost], pricing: Pricing) -> str:
    """A sentence if this cause and others hide each other, so that its own cost misleads."""
    if later and cost.cost_ms < later[0].cost_ms / 2:
        both_ms = cost.cost_ms + later[0].cost_ms
        return f" It and {later[0].cause} hide each other: fixing both gains {ms(both_ms)}."
    if (alone_ms := pricing.gain_ms(cost.cause)) < cost.cost_ms / 2:
        return f" Removing only this cause gains {ms(alone_ms)}: the rest comes once those above it are fixed too."
    return ""


def _holds(where: Selection, finding: Finding) -> bool:
    """A finding that names no rank or layer is about all of them."""
    places = {"rank": finding.rank, "layer": finding.layer}
    return all(place is None or where.holds(column, place) for column, place in places.items())
