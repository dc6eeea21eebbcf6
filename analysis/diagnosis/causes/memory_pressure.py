"""Memory leaks, is full or nearly so, or is fragmented."""

from collections.abc import Iterator
from dataclasses import replace

from moescope.analysis.diagnosis.cause import Case, Cause
from moescope.analysis.diagnosis.causes import allocator
from moescope.analysis.diagnosis.finding import Ask, Figure, Finding, halve_and_double, valid_changes
from moescope.analysis.live.hosts import describe_rank, host_of
from moescope.analysis.live.status import status_of
from moescope.analysis.selection import Selection, spans_text
from moescope.analysis.sources.source import Source
from moescope.analysis.training.leak import Leak, find_leaks
from moescope.analysis.training.memory import holders_in_words, size, snapshot_in_words

# Routing moves an MoE's peak by several percent from step to step, and NCCL needs room too.
FULL, HOST_FULL = 0.92, 0.95
FRAGMENTED = 0.25  # Of what the allocator has reserved.

_USE_LESS = "Recompute activations, use a smaller microbatch, or spread the model over more GPUs."
_EXPAND = "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, so that free blocks can be joined."
_PEAKS = """
    SELECT step, rank, max(peak_bytes) AS peak, arg_max(layer, peak_bytes) AS layer,
           bool_or(stage = 'out_of_memory') AS failed
    FROM memory WHERE {} GROUP BY ALL ORDER BY failed DESC, peak DESC"""


def find(case: Case) -> list[Finding]:
    """A leak in the memory that holds the tensors explains why it is full, so it takes that finding's place."""
    source = case.source
    leaks = find_leaks(source, case.where)
    found = [_leak(source, leak) for leak in leaks or ()]
    if leaks and (leaks[0].memory == "device" or source.device == "CPU"):
        for index, crash in enumerate(case.findings):
            if crash.cause == "crash" and "out of memory" in crash.evidence:
                case.findings[index] = replace(crash, action=f"Its memory leaks. {found[0].action}")
        return found
    checks = [*_snapshots(source, case.where), *_recorded(source, case.where), *_now(source), *_logged(case)]
    if leaks is None and not checks:
        raise source.lacks("memory figures", "record the job, or take a memory snapshot")
    return found + [finding for finding in checks if finding][:1]


def _leak(source: Source, leak: Leak) -> Finding:
    ranks = [rank for rank in leak.ranks if rank is not None]
    where = f" on {'rank' if len(ranks) == 1 else 'ranks'} {spans_text(ranks, most=8)}" if ranks else ""
    evidence = (
        f"A leak: {'GPU' if leak.memory == 'device' else 'host'} memory{where} grows by {size(leak.bytes_per_step)} "
        f"per step, from step {leak.first_step} to {leak.last_step}."
    )
    if leak.limit and leak.runs_out:
        whose = "GPU's" if leak.memory == "device" else "node's"
        evidence += f" At that rate the {whose} {size(leak.limit)} run out at about step {leak.runs_out:,}."
    column = "allocated_bytes" if leak.memory == "device" else "rss_bytes"
    steps = Selection(step=f"{leak.first_step}-{leak.last_step}")
    query = f"SELECT step, {column} FROM rank_steps WHERE rank = {leak.ranks[0]} AND {steps.condition()} ORDER BY step"
    shows = "Two memory snapshots, some steps apart," if leak.memory == "device" else "tracemalloc or memray"
    return Finding(
        cause="memory_pressure",
        cost_ms=None,
        rank=ranks[0] if 0 < len(ranks) < (source.ranks or 0) else None,
        step=leak.first_step,
        evidence=evidence,
        action="Find what the loop keeps from each step, such as a list of outputs, a loss that is summed without "
        f".item(), or a cache with no bound. {shows} will show the line.",
        ask=Ask("metrics", steps) if source.log else Ask("sql", options={"query": query}),
    )


def _snapshots(source: Source, where: Selection) -> Iterator[Finding | None]:
    """Each of these four yields once for each thing that it could judge: a finding, or None if that is sound."""
    for snapshot in sorted(source.snapshots, key=lambda snapshot: (not snapshot.failed, -snapshot.peak)):
        if snapshot.step is not None and not where.holds("step", snapshot.step):
            continue
        failed = snapshot.failed
        if failed:
            is_fragmented = failed.reserved - failed.allocated > max(failed.size, (1 - FULL) * failed.reserved)
        else:
            is_fragmented = min(snapshot.fragmented, snapshot.reserved - snapshot.peak) > FRAGMENTED * snapshot.reserved
        is_fragmented &= not snapshot.is_expandable
        if not (failed or is_fragmented):
            yield None
            continue
        action = f"If a line's tensors pile up from step to step, that is a leak. If not: {_USE_LESS}"
        yield Finding(
            cause="memory_pressure",
            cost_ms=None,
            rank=snapshot.rank,
            step=snapshot.step,
            evidence=f"{snapshot_in_words(snapshot)} {holders_in_words(source, snapshot.step, snapshot.rank)}",
            action=f"Memory is fragmented. {_EXPAND}" if is_fragmented else action,
            ask=Ask("memory", Selection(snapshot.step, snapshot.rank), figure=Figure("peak_gb", snapshot.peak / 1e9)),
        )


def _recorded(source: Source, where: Selection) -> Iterator[Finding | None]:
    if not (source.run and source.has("memory")):
        return
    sizes = {device.rank: device.memory_bytes for device in source.run.devices}
    for row in source.query("memory", _PEAKS.format(where.condition(["step"]))).to_pylist():
        limit, held = sizes.get(row["rank"]), size(row["peak"] or 0)
        if row["failed"] or (limit and row["peak"] > FULL * limit):
            full = f"ran out of memory, holding {held}" if row["failed"] else f"peaks at {held} of {size(limit or 0)}"
            figure = Figure("peak_gb", (row["peak"] or 0) / 1e9, {"rank": row["rank"]})
            ask = Ask("memory", Selection(step=row["step"]), figure=figure)
            finding = _full(source, f"In step {row['step']}, rank {row['rank']} {full}.", ask)
            yield replace(finding, rank=row["rank"], layer=row["layer"], step=row["step"])
        elif limit:
            yield None


def _now(source: Source) -> Iterator[Finding | None]:
    """From the last heartbeats, since routing moves the peak long after the step in which memory is followed."""
    status = status_of(source)
    if not status:
        return
    beats = [state.beat for state in status.ranks if not state.beat.ended]
    for beat in sorted(beats, key=lambda beat: (-(beat.device_memory or 0), -(beat.host_memory or 0))):
        who = describe_rank(source, beat.rank)
        if (share := beat.device_memory or 0) > FULL:
            finding = _full(
                source, f"Tensors on {who} have taken up to {share:.0%} of its GPU's memory.", Ask("summary")
            )
        elif (share := beat.host_memory or 0) > HOST_FULL:
            finding = Finding(
                cause="memory_pressure",
                cost_ms=None,
                evidence=f"The host memory of {who} is {share:.0%} full. At its limit the system kills a rank.",
                action="Use fewer loader workers or a higher limit, and look for a checkpoint that is being staged.",
                ask=Ask("summary"),
            )
        else:
            yield from [None] if beat.device_memory else []
            continue
        yield replace(finding, rank=beat.rank, host=host_of(source, beat.rank), step=beat.position.step)


def _logged(case: Case) -> Iterator[Finding | None]:
    if not (case.source.log and "memory_pct" in case.source.log.columns):
        return
    sql = "SELECT step, memory_gb, memory_pct FROM metrics ORDER BY memory_pct DESC, step LIMIT 1"
    step, gigabytes, percent = case.source.query("metrics", sql, case.where).to_pylist()[0].values()
    evidence = f"In step {step} the allocator reserves {size(1e9 * gigabytes)}, {percent:.0f}% of the GPU's memory."
    yield replace(_full(case.source, evidence, Ask("metrics", case.where)), step=step) if percent > 100 * FULL else None


def _full(source: Source, evidence: str, ask: Ask) -> Finding:
    finding = Finding(cause="memory_pressure", cost_ms=None, evidence=evidence, action=_USE_LESS, ask=ask)
    if config := source.config:
        less = {"train.recompute": "full"}, {"train.micro_batch": config.train.micro_batch // 2}
        changes = valid_changes(config, *less, halve_and_double(config, "dp", "pp"))
        return replace(finding, action=f"{_USE_LESS} `moescope estimate --fit` lists meshes that fit.", changes=changes)
    return finding


CAUSE = Cause(
    name="memory_pressure",
    meaning="Memory leaks, is full or fragmented, or the allocator keeps going back to the driver.",
    needs="a longer run, a memory snapshot or a GPU capture",
    removes=allocator.removes,
    describe=allocator.describe,
    find=find,
)
