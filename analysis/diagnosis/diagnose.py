"""What a step loses, by root cause, costliest first."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import pyarrow as pa

from moescope.analysis.diagnosis.captured import captured_ledger
from moescope.analysis.diagnosis.causes import (
    bad_capture,
    copy_bound,
    expert_imbalance,
    exposed_comm,
    gc_pause,
    host_sync,
    input_stall,
    launch_bound,
    loss_spike,
    memory_pressure,
    pipeline_bubble,
    router_collapse,
    slow_rank,
    small_gemms,
)
from moescope.analysis.diagnosis.finding import MEANINGS, Finding, ms
from moescope.analysis.diagnosis.ledger import UNEXPLAINED_PCT, Account, Ledger
from moescope.analysis.diagnosis.routing_cost import Fit
from moescope.analysis.diagnosis.timed import timed_ledger
from moescope.analysis.report import Report
from moescope.analysis.selection import ALL, Selection
from moescope.analysis.sources.source import Source
from moescope.analysis.timeline.basis import CAPTURE_HINT, times_stages
from moescope.planning.errors import CannotAnswer

COLUMNS = pa.schema(
    {
        "cause": pa.string(), "cost_ms": pa.float64(), "rank": pa.int64(), "layer": pa.int64(), "evidence": pa.string(),
        "action": pa.string(), "share_pct": pa.float64(), "step": pa.int64(), "settings": pa.string(),
        "command": pa.string(),
    }
)  # fmt: skip
_TIMED = ("gc", "data", "slow", "imbalance", "transfer", "bubble")

_GPU = "a capture of a GPU, with the host's launches"
_SPREAD = "experts that are spread over ranks; --ep N judges any routing as if they were"
_PEERS = "stage times or a GPU capture of several ranks"


def diagnose(source: Source, where: Selection = ALL, ep: int | None = None) -> Report:
    """A row a cause, with its cost in milliseconds a step. A healthy source has none."""
    found, notes = findings(source, where, ep)
    rows = []
    for finding in found:
        row = {name: getattr(finding, name, None) for name in COLUMNS.names}
        tries = ", or ".join(" ".join(f"--set {setting}" for setting in change) for change in finding.changes)
        row["command"] = finding.ask.command(source.path)
        row["evidence"] = f"{finding.evidence} See: {row['command']}"
        row["action"] = finding.action + f" Try: {tries}" * bool(tries)
        row["settings"] = " ".join(finding.changes[0]) if finding.changes else None
        rows.append(row)
    return source.answer(pa.Table.from_pylist(rows, COLUMNS), notes)


def findings(source: Source, where: Selection = ALL, ep: int | None = None) -> tuple[list[Finding], list[str]]:
    """The findings and the notes. `ep` is the size of an expert group, for routing that does not say."""
    steps, config, checks = Selection(step=where.step), source.config, _Checks()
    books, fit = _books(source, steps, checks.notes)

    layers: set[int] = set()
    with checks.needing("router_collapse", "experts' loads, from enough tokens a step"):
        collapsed = router_collapse.collapsed_layers(source, steps, checks.notes)
        layers = {row["layer"] for row in collapsed}
        of_collapse, books.imbalance = _split(books.imbalance, layers)
        checks.add("router_collapse", router_collapse.find(collapsed, of_collapse, steps, config))
    as_run = ep in (None, source.segments[-1].mesh.get("ep"))
    if as_run and (books.imbalance or times_stages(source)):
        checks.judge("expert_imbalance", books.imbalance, _SPREAD, expert_imbalance.find, fit, config)
    else:
        with checks.needing("expert_imbalance", _SPREAD):
            checks.add("expert_imbalance", expert_imbalance.find_untimed(source, steps, ep, layers, config))
    checks.judge("slow_rank", books.slow, _PEERS, slow_rank.find)
    checks.judge("exposed_comm", books.transfer, _PEERS, exposed_comm.find, config, source.device == "CPU")
    checks.judge("pipeline_bubble", books.bubble, "the times of a pipeline", pipeline_bubble.find, config)
    checks.judge("input_stall", books.data, "a stage or a range named for data loading", input_stall.find)
    checks.judge("gc_pause", books.gc, "moescope's recorder, or a range named gc", gc_pause.find)
    checks.judge("launch_bound", books.launch, _GPU, launch_bound.find, config)
    checks.judge("host_sync", books.sync, _GPU, host_sync.find, source)
    checks.judge("copy_bound", books.copy, _GPU, copy_bound.find)
    checks.judge("small_gemms", books.gemms, _GPU, small_gemms.find, config)
    with checks.needing("memory_pressure", _GPU):
        checks.add("memory_pressure", memory_pressure.find(books.allocator, source, steps, config))
    with checks.needing("loss_spike", f"the losses of at least {loss_spike.FEWEST_STEPS} steps"):
        checks.add("loss_spike", loss_spike.find(source, steps, config))
    if source.contents.traces:
        checks.add("bad_capture", bad_capture.find(source))
    else:
        checks.lacking["a capture"].append("bad_capture")

    if not checks.found and checks.made <= {"bad_capture"}:
        within = f" in {steps}" * bool(steps)
        why = " ".join(checks.notes) or f"To get what it needs, train with moescope, or {CAPTURE_HINT}."
        raise CannotAnswer(f"{source.path} has no times, routing or losses{within} that could show a cause. {why}")
    found = sorted((each for each in checks.found if _selected(each, where)), key=lambda each: -(each.cost_ms or 0))
    notes = checks.notes
    if books.waiting_ms > UNEXPLAINED_PCT / 100 * books.step_ms > 0:
        notes.append(
            f"The mean rank also waits {ms(books.waiting_ms)} a step for peers with no steady cause, as when ranks "
            "share their cores or take turns at being late. `stragglers` shows who waits for whom."
        )
    if (lost := books.imbalance) and 0.5 <= lost.share_pct / expert_imbalance.SHARE_PCT < 1:
        notes.append(
            f"Expert imbalance costs {ms(lost.cost_ms)} a step, {lost.share_pct:.1f}%, and is a finding from "
            f"{expert_imbalance.SHARE_PCT}%. `routing-cost` shows where."
        )
    if not checks.found:
        notes.append(f"None of these is above its threshold: {', '.join(c for c in MEANINGS if c in checks.made)}.")
    notes += [
        f"This source cannot show {', '.join(causes)}. That needs {need}." for need, causes in checks.lacking.items()
    ]
    return found, notes


class _Checks:
    """Which causes were looked for, which were found, and what the others would need."""

    def __init__(self) -> None:
        self.found: list[Finding] = []
        self.made: set[str] = set()
        self.lacking: dict[str, list[str]] = defaultdict(list)
        self.notes: list[str] = []

    def add(self, cause: str, finding: Finding | None) -> None:
        self.made.add(cause)
        self.found += [finding] if finding else []

    def judge(
        self, cause: str, lost: Account | None, need: str, find: Callable[..., Finding | None], *more: Any
    ) -> None:
        if lost is None:
            self.lacking[need].append(cause)
        else:
            self.add(cause, find(lost, *more))

    @contextmanager
    def needing(self, cause: str, need: str) -> Iterator[None]:
        try:
            yield
        except CannotAnswer:
            self.lacking[need].append(cause)


def _books(source: Source, where: Selection, notes: list[str]) -> tuple[Ledger, Fit | None]:
    """`timing` comes first, since it spans many steps with no profiler attached. A capture adds what it cannot see."""
    timed, captured, fit = None, None, None
    try:
        if source.has("timing"):
            timed, fit = timed_ledger(source, where)
            notes += timed.notes
    except CannotAnswer as reason:
        notes.append(str(reason))
    try:
        if source.on_gpu:
            captured = captured_ledger(source, where)
            notes += captured.notes
    except CannotAnswer as reason:
        notes.append(str(reason))
    if timed and captured:
        return replace(captured, **{name: value for name in _TIMED if (value := getattr(timed, name))}), fit
    return timed or captured or Ledger("timing", where, 0, 1), fit


def _split(lost: Account | None, layers: set[int]) -> tuple[Account | None, Account | None]:
    """The part of an account that lies in these layers, and the rest."""
    if lost is None or not (total := sum(place.ms for place in lost.places)):
        return None, lost
    parts = ([place for place in lost.places if (place.layer in layers) == inside] for inside in (True, False))
    inner, outer = (Account(lost.cost_ms * sum(p.ms for p in part) / total, part, lost.ledger) for part in parts)
    return inner, outer


def _selected(finding: Finding, where: Selection) -> bool:
    """A finding that names no rank or layer is about all of them."""
    places = {"rank": finding.rank, "layer": finding.layer}
    return all(
        (place := places.get(column)) is None or any(low <= place <= high for low, high in spans)
        for column, spans in where.spans().items()
    )
