"""Memory leaks, is full or nearly so, or is fragmented."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from moescope.analysis.diagnosis.cause import Case, Cause
from moescope.analysis.diagnosis.causes import allocator
from moescope.analysis.diagnosis.finding import Ask, Figure, Finding, halve_and_double, valid_changes
from moescope.analysis.live.heartbeats import fullest_memory
from moescope.analysis.live.hosts import describe_rank, host_of
from moescope.analysis.live.status import status_of
from moescope.analysis.selection import Selection, ranks_text
from moescope.analysis.sources.source import Source
from moescope.analysis.training.leak import COLUMNS, Leak, find_leaks
from moescope.analysis.training.memory import PEAKS, holders_in_words, size, snapshot_in_words

# Routing moves an MoE's peak by several percent from step to step, and NCCL needs room too.
FULL, HOST_FULL = 0.92, 0.95
FRAGMENTED = 0.25  # Of what the allocator has reserved.

_USE_LESS = "Recompute activations, use a smaller microbatch, or spread the model over more GPUs."
_EXPAND = (
    "Memory is fragmented. Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, so that free blocks can be joined."
)


def find(case: Case) -> list[Finding]:
    """A leak in the memory that holds the tensors explains why it is full, so it takes that finding's place."""
    source, where = case.source, case.where
    leaks = find_leaks(source, where)
    found = [_leak(source, leak) for leak in leaks or ()]
    if leaks and (leaks[0].memory == "GPU" or source.device == "CPU"):
        for index, crash in enumerate(case.findings):
            if crash.cause == "crash" and "out of memory" in crash.evidence:
                case.findings[index] = replace(crash, action=f"Its memory leaks. {found[0].action}")
        return found
    checks = [*_snapshots(source, where), *_recorded(source, where), *_now(source), *_logged(source, where)]
    if leaks is None and not checks:
        raise source.lacks("memory figures", "record the job, or take a memory snapshot")
    return found + [finding for finding in checks if finding][:1]


def _leak(source: Source, leak: Leak) -> Finding:
    fastest = max(leak.rates, key=leak.rates.__getitem__)
    ranks = [rank for rank in leak.rates if rank is not None]
    on_ranks = f" on {ranks_text(ranks)}" if ranks else ""
    evidence = (
        f"A leak: {leak.memory} memory{on_ranks} grows by {size(leak.rates[fastest])} per step, "
        f"from step {leak.first_step} to {leak.last_step}."
    )
    if leak.runs_out:
        steps_left, limit = leak.runs_out
        whose = "GPU's" if leak.memory == "GPU" else "node's"
        evidence += f" At that rate the {whose} {size(limit)} run out at about step {leak.last_step + steps_left:,}."
    shows = "Two memory snapshots, some steps apart," if leak.memory == "GPU" else "tracemalloc or memray"
    action = (
        "Find what the loop keeps from each step, such as a list of outputs, a loss that is summed without .item(), "
        f"or a cache with no bound. {shows} will show the line."
    )
    column, steps = COLUMNS[leak.memory][0], Selection(step=f"{leak.first_step}-{leak.last_step}")
    query = f"SELECT step, {column} FROM rank_steps WHERE rank = {fastest} AND {steps.condition()} ORDER BY step"
    ask = Ask("metrics", steps) if source.log else Ask("sql", options={"query": query})
    rank = fastest if len(ranks) < (source.ranks or 0) else None
    return _finding(evidence, action, ask, rank=rank, step=leak.first_step)


def _snapshots(source: Source, where: Selection) -> Iterator[Finding | None]:
    """Each of these four yields once for each thing that it could judge: a finding, or None if that is sound."""
    for snapshot in sorted(source.snapshots, key=lambda snapshot: (not snapshot.failed, -snapshot.peak)):
        step, rank, failed = snapshot.step, snapshot.rank, snapshot.failed
        if step is not None and not where.holds("step", step):
            continue
        if failed:
            is_fragmented = failed.reserved - failed.allocated > max(failed.size, (1 - FULL) * failed.reserved)
        else:
            is_fragmented = min(snapshot.fragmented, snapshot.reserved - snapshot.peak) > FRAGMENTED * snapshot.reserved
        is_fragmented &= not snapshot.is_expandable
        if not (failed or is_fragmented):
            yield None
            continue
        evidence = f"{snapshot_in_words(snapshot)} {holders_in_words(source, step, rank)}"
        action = f"If a line's tensors pile up from step to step, that is a leak. If not: {_USE_LESS}"
        ask = Ask("memory", Selection(step, rank), figure=Figure("peak_gb", snapshot.peak / 1e9))
        yield _finding(evidence, _EXPAND if is_fragmented else action, ask, rank=rank, step=step)


def _recorded(source: Source, where: Selection) -> Iterator[Finding | None]:
    if not (source.run and source.has("memory")):
        return
    sizes = {device.rank: device.memory_bytes for device in source.run.devices}
    sql = f"FROM ({PEAKS}) WHERE {where.condition(['step'])} ORDER BY out_of_memory DESC, peak_gb DESC"
    for row in source.query("memory", sql).to_pylist():
        step, rank, peak = row["step"], row["rank"], 1e9 * (row["peak_gb"] or 0)
        failed, limit = row["out_of_memory"], sizes.get(rank) or 0
        if failed or peak > FULL * limit > 0:
            full = f"ran out of memory, holding {size(peak)}" if failed else f"peaks at {size(peak)} of {size(limit)}"
            ask = Ask("memory", Selection(step=step), figure=Figure("peak_gb", peak / 1e9, {"rank": rank}))
            yield _full(source, f"In step {step}, rank {rank} {full}.", ask, rank=rank, layer=row["layer"], step=step)
        elif limit:
            yield None


def _now(source: Source) -> Iterator[Finding | None]:
    """From the last heartbeats, since routing moves the peak long after the step in which memory is followed."""
    status = status_of(source)
    beats = [state.beat for state in status.ranks if not state.beat.ended] if status else []
    device, host = fullest_memory(beats)
    if device and device > FULL:
        beat = next(beat for beat in beats if beat.device_memory == device)
        evidence = f"Tensors on {describe_rank(source, beat.rank)} have taken up to {device:.0%} of its GPU's memory."
        finding = _full(source, evidence, Ask("summary"))
    elif host and host > HOST_FULL:
        beat = next(beat for beat in beats if beat.host_memory == host)
        evidence = f"The host memory of {describe_rank(source, beat.rank)} is {host:.0%} full."
        action = "Use fewer loader workers or a higher limit, and look for a checkpoint that is being staged."
        finding = _finding(f"{evidence} At its limit the system kills a rank.", action, Ask("summary"))
    else:
        yield from [None] if device else []
        return
    yield replace(finding, rank=beat.rank, host=host_of(source, beat.rank), step=beat.position.step)


def _logged(source: Source, where: Selection) -> Iterator[Finding | None]:
    if source.log and "memory_pct" in source.log.columns:
        sql = "SELECT step, memory_gb, memory_pct FROM metrics ORDER BY memory_pct DESC, step LIMIT 1"
        step, gigabytes, percent = source.row("metrics", sql, where)
        evidence = f"In step {step} the allocator reserves {size(1e9 * gigabytes)}, {percent:.0f}% of the GPU's memory."
        yield _full(source, evidence, Ask("metrics", where), step=step) if percent > 100 * FULL else None


def _full(source: Source, evidence: str, ask: Ask, **place: Any) -> Finding:
    if not (config := source.config):
        return _finding(evidence, _USE_LESS, ask, **place)
    less = {"train.recompute": "full"}, {"train.micro_batch": config.train.micro_batch // 2}
    changes = valid_changes(config, *less, halve_and_double(config, "dp", "pp"))
    action = f"{_USE_LESS} `moescope estimate --fit` lists meshes that fit."
    return _finding(evidence, action, ask, changes=changes, **place)


def _finding(evidence: str, action: str, ask: Ask, **fields: Any) -> Finding:
    return Finding(cause="memory_pressure", cost_ms=None, evidence=evidence, action=action, ask=ask, **fields)


CAUSE = Cause(
    name="memory_pressure",
    meaning="Memory leaks, is full or fragmented, or the allocator keeps going back to the driver.",
    needs="a longer run, a memory snapshot or a GPU capture",
    removes=allocator.removes,
    describe=allocator.describe,
    find=find,
)
