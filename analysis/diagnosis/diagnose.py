"""What a step loses, by root cause, costliest first."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import pyarrow as pa

from moescope.analysis.diagnosis.catalog import CAUSES
from moescope.analysis.diagnosis.cause import Case
from moescope.analysis.diagnosis.causes import (
    bad_capture,
    copy_bound,
    expert_imbalance,
    exposed_comm,
    gc_pause,
    host_sync,
    input_stall,
    launch_bound,
    memory_pressure,
    pipeline_bubble,
    router_collapse,
    slow_rank,
    small_gemms,
    uneven_batches,
    uneven_stages,
)
from moescope.analysis.diagnosis.finding import Finding, ms
from moescope.analysis.diagnosis.pricing import Cost, price
from moescope.analysis.diagnosis.result import Diagnosis, DiagnosisReport
from moescope.analysis.live.status import unhealthy
from moescope.analysis.prediction.fixes import GPU_CAUSES, shared_fixes
from moescope.analysis.routing.collapse_filter import collapsed_layers
from moescope.analysis.selection import ALL, Selection
from moescope.analysis.sources.source import Source
from moescope.analysis.step.build import Record, require_selected, step_graph
from moescope.analysis.step.graph import StepGraph
from moescope.analysis.timeline.record_choice import CAPTURE_HINT
from moescope.analysis.training.goodput import goodput
from moescope.planning.errors import CannotAnswer

COLUMNS = pa.schema(
    {
        "cause": pa.string(), "cost_ms": pa.float64(), "rank": pa.int64(), "layer": pa.int64(), "evidence": pa.string(),
        "action": pa.string(), "share_pct": pa.float64(), "step": pa.int64(), "settings": pa.string(),
        "command": pa.string(), "stage": pa.string(), "host": pa.string(),
    }
)  # fmt: skip

_GPU = "a GPU capture with the host's launches"
_PIPELINE = "a pipeline's times"
_NEEDS = {
    "expert_imbalance": "experts spread over ranks, or --ep N",
    "slow_rank": "the times of several ranks",
    "exposed_comm": "transfers, timed on every rank",
    "pipeline_bubble": _PIPELINE,
    "uneven_stages": _PIPELINE,
    "uneven_batches": "times labelled by microbatch and phase",
    "input_stall": "a stage or range named for data loading",
    "gc_pause": "moescope's recorder, or a range named gc",
    **dict.fromkeys(GPU_CAUSES, _GPU),
    "router_collapse": "experts' loads",
    **{cause.name: cause.needs for cause in CAUSES if not cause.is_urgent and cause.name not in GPU_CAUSES},
    "bad_capture": "a capture",
}


def diagnose(source: Source, where: Selection = ALL, ep: int | None = None) -> DiagnosisReport:
    """A row for each cause, with its cost in milliseconds per step. A healthy source has none."""
    return as_report(source, diagnosis(source, where, ep))


def findings_of(name: str, source: Source, where: Selection = ALL) -> list[Finding]:
    """One cause's findings, without the work that only the others need."""
    for cause in CAUSES:
        if cause.name == name:
            return cause.find(Case(source, where))
    if name == "router_collapse":
        return list(filter(None, [router_collapse.describe(collapsed_layers(source, where, []), None, where, None)]))
    return [finding for finding in diagnosis(source, where).findings if finding.cause == name]


def as_report(source: Source, result: Diagnosis) -> DiagnosisReport:
    rows = []
    for finding in result.findings:
        row = {name: getattr(finding, name, None) for name in COLUMNS.names}
        row["command"] = finding.ask.command(source.path)
        row["evidence"] = f"{finding.evidence} See: {row['command']}"
        if finding.changes:
            row["action"] = f"{finding.action} Try: {', or '.join(finding.options)}"
            row["settings"] = " ".join(finding.changes[0])
        rows.append(row)
    verdict = result.verdict
    lead = [] if rows else [f"{verdict.headline} {verdict.detail}"]
    report = source.answer(pa.Table.from_pylist(rows, COLUMNS), [*lead, *result.notes])
    return DiagnosisReport(
        report.table, report.notes, findings=tuple(result.findings), verdict=verdict, goodput=result.goodput
    )


def diagnosis(source: Source, where: Selection = ALL, ep: int | None = None) -> Diagnosis:
    """All that `diagnose` finds, as data. `ep` is the size of an expert group, for routing that does not say."""
    checks = _Checks(source, Selection(step=where.step), ep)
    urgent = checks.urgent
    result = checks.result
    try:
        checks.run()
    except CannotAnswer as reason:
        if not urgent and not source.contents.flight_dumps:
            raise
        result.notes += [str(reason)] if source.run else []
    if not urgent:
        require_selected(source, where, result.graph)
    if source.contents.flight_dumps and not urgent:
        result.notes.append("The dumps show no collective that is waiting.")
    selected = [finding for finding in result.findings if _selected(finding, where)]
    result.left_out, result.findings = len(result.findings) - len(selected), urgent + selected
    result.doubts += filter(None, [unhealthy(source), *source.faults[:1]])
    if where.step is None:
        with suppress(CannotAnswer):
            result.goodput = goodput(source)
            result.notes[:0] = [result.goodput.headline, *result.goodput.notes[:1]]
    if source.log or (source.snapshots and not source.contents.traces):
        result.notes.append("To learn where a step's time goes, record the job with `attach`, or capture a step.")
    elif source.run or source.contents.traces or result.checked:
        result.unchecked = {cause: need for cause, need in _NEEDS.items() if cause not in result.checked}
        result.notes += result.unchecked_note()
    return result


class _Checks:
    """Looks for each cause that the source can show."""

    def __init__(self, source: Source, where: Selection, ep: int | None) -> None:
        self.source, self.where, self.ep = source, where, ep
        self.result = Diagnosis()
        self.collapsed: list[dict] = []
        self.urgent: list[Finding] = []
        for cause in CAUSES:
            with suppress(CannotAnswer):
                self.urgent += cause.find(Case(source, where, ep, notes=self.result.notes)) if cause.is_urgent else []

    def run(self) -> None:
        source, where, result, config = self.source, self.where, self.result, self.source.config
        with self._checking("router_collapse"):
            self.collapsed = collapsed_layers(source, where, result.notes)
        as_run = self.ep in (None, source.segments[-1].mesh.get("ep"))
        for graph in self._graphs():
            self._replay(graph, as_run)
        priced = {cost.cause: cost for cost in result.costs}
        unpriced: list[Finding | None] = []
        if "router_collapse" not in priced:
            unpriced.append(router_collapse.describe(self.collapsed, None, where, config))
        times_experts = result.graph is not None and result.graph.layout.ep_group.max() >= 0
        if "expert_imbalance" not in result.checked and not (as_run and times_experts):
            with self._checking("expert_imbalance"):
                layers = {row["layer"] for row in self.collapsed}
                unpriced.append(expert_imbalance.find_untimed(source, where, self.ep, layers, config))
        case = Case(source, where, self.ep, self.urgent + result.findings, result.notes)
        for cause in (cause for cause in CAUSES if not cause.is_urgent):
            with self._checking(cause.name):
                unpriced += cause.find(case)
        # A cause may have added to another's evidence or advice.
        self.urgent[:], result.findings = case.findings[: len(self.urgent)], case.findings[len(self.urgent) :]
        if source.contents.traces:
            result.checked.add("bad_capture")
            unpriced.append(bad_capture.find(source))
        for finding in filter(None, unpriced):
            # A spike's cost comes from no replay, so it takes its place by size.
            above = [
                index for index, other in enumerate(result.findings) if (other.cost_ms or 0) >= (finding.cost_ms or 0)
            ]
            result.findings.insert(max(above, default=-1) + 1, finding)

        if not result.findings and result.checked <= {"bad_capture"}:
            within = f" in {where}" if where else ""
            why = " ".join(result.notes) or f"To get what it needs, train with moescope, or {CAPTURE_HINT}."
            raise CannotAnswer(f"{source.path} has no times, routing or losses{within} that could show a cause. {why}")

    def _graphs(self) -> Iterator[StepGraph]:
        """`timing` comes first, since it spans many steps with no profiler attached."""
        records: dict[Record, bool] = {"timing": self.source.has("timing"), "capture": self.source.on_gpu}
        for record in filter(records.get, records):
            try:
                yield step_graph(self.source, self.where, record)
            except CannotAnswer as reason:
                self.result.notes.append(str(reason))

    def _replay(self, graph: StepGraph, as_run: bool) -> None:
        """A later graph adds only the causes that the earlier one cannot show."""
        source, result = self.source, self.result
        fixes = shared_fixes(source, graph, {row["layer"] for row in self.collapsed})
        result.graph, result.fixes = result.graph or graph, result.fixes or fixes
        least_pct = {
            "gc_pause": gc_pause.SHARE_PCT,
            "input_stall": input_stall.SHARE_PCT,
            "memory_pressure": memory_pressure.SHARE_PCT,
            "host_sync": host_sync.SHARE_PCT,
            "slow_rank": slow_rank.least_pct(fixes),
            "router_collapse": 0,
            "expert_imbalance": expert_imbalance.least_pct(fixes),
            "uneven_batches": uneven_batches.SHARE_PCT,
            "uneven_stages": uneven_stages.least_pct(graph),
            "exposed_comm": exposed_comm.SHARE_PCT,
            "pipeline_bubble": pipeline_bubble.SHARE_PCT,
            "launch_bound": launch_bound.SHARE_PCT,
            "copy_bound": copy_bound.SHARE_PCT,
            "small_gemms": small_gemms.SHARE_PCT,
        }
        settled = result.checked - {"router_collapse"} if result.graph is graph else result.checked
        settled = settled if as_run else settled | {"expert_imbalance"}
        least_pct = {cause: pct for cause, pct in least_pct.items() if cause in fixes.shares and cause not in settled}
        costs, near_misses = price(fixes, least_pct)
        result.checked |= least_pct.keys()
        result.costs += costs
        for cost in costs:
            hidden = cost.hidden_note()
            for finding in self._findings(cost):
                result.findings.append(replace(finding, evidence=f"{finding.evidence} {hidden}".rstrip()))
        result.notes += [" ".join(graph.notes), graph.fidelity.note()]
        if graph is result.graph and graph.fidelity.poor:
            result.doubts.append("The record explains the step poorly.")
        if near_misses:
            listed = ", ".join(
                f"{cost.cause} {ms(cost.cost_ms)} ({cost.share_pct:.1f}%, where a row needs {least_pct[cost.cause]:g}%)"
                for cost in near_misses
            )
            result.notes.append(f"Too small for a row: {listed}. `whatif --set fix=CAUSE` prices any cause.")

    def _findings(self, cost: Cost) -> list[Finding]:
        source, config = self.source, self.source.config
        match cost.cause:
            case "slow_rank":
                return slow_rank.describe(cost, source)
            case "router_collapse":
                found = router_collapse.describe(self.collapsed, cost, self.where, config)
            case "expert_imbalance":
                found = expert_imbalance.describe(cost, source)
            case "uneven_batches":
                found = uneven_batches.describe(cost, config)
            case "uneven_stages":
                found = uneven_stages.describe(cost, config)
            case "exposed_comm":
                found = exposed_comm.describe(cost, source)
            case "pipeline_bubble":
                found = pipeline_bubble.describe(cost, config)
            case "input_stall":
                found = input_stall.describe(cost)
            case "gc_pause":
                found = gc_pause.describe(cost)
            case "launch_bound":
                found = launch_bound.describe(cost, config)
            case "host_sync":
                found = host_sync.describe(cost)
            case "copy_bound":
                found = copy_bound.describe(cost)
            case "small_gemms":
                found = small_gemms.describe(cost, config)
            case _:
                found = memory_pressure.describe(cost)
        return [found] if found else []

    @contextmanager
    def _checking(self, cause: str) -> Iterator[None]:
        with suppress(CannotAnswer):
            yield
            self.result.checked.add(cause)


def _selected(finding: Finding, where: Selection) -> bool:
    """A finding that names no rank or layer is about all of them."""
    places = {"rank": finding.rank, "layer": finding.layer}
    return all(
        (place := places.get(column)) is None or any(low <= place <= high for low, high in spans)
        for column, spans in where.spans().items()
    )
