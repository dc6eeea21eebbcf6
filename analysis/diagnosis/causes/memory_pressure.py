"""Memory is full or nearly so, or the allocator keeps going back to the driver."""

from functools import partial

from moescope.analysis.diagnosis.finding import Ask, Finding, ms, possible, traded
from moescope.analysis.diagnosis.ledger import Account
from moescope.analysis.selection import Selection
from moescope.analysis.sources.source import Source
from moescope.planning.config import Config

# In a steady step the caching allocator asks the driver for nothing, so any real share is a symptom.
SHARE_PCT = 3
# Of the device's memory. Routing moves an MoE's peak by several percent from step to step, and NCCL needs room too.
FULL = 0.92

_PEAKS = """
    SELECT step, rank, max(peak_bytes) AS peak, arg_max(layer, peak_bytes) AS layer,
           bool_or(stage = 'out_of_memory') AS failed
    FROM memory WHERE {} GROUP BY ALL ORDER BY failed DESC, peak DESC"""
_STALLS = "SELECT rank, name, count(*) AS calls, sum(end_ns - start_ns) / 1e6 AS time_ms FROM calls "
_STALLS += "WHERE regexp_matches(name, 'Malloc|Free|Mem(Alloc|Create|Map|Unmap|Release)') GROUP BY ALL ORDER BY 4 DESC"


def find(lost: Account | None, source: Source, where: Selection, config: Config | None) -> Finding | None:
    """Raises CannotAnswer if there is neither a capture nor a peak to hold against a device's size."""
    less: list[dict[str, object]] = []
    if config:
        less = [{"train.recompute": "full"}, {"train.micro_batch": config.train.micro_batch // 2}]
        less.append(traded(config, "dp", "pp"))
    finding = partial(
        Finding,
        cause="memory_pressure",
        action="Recompute activations or use a smaller microbatch; `moescope estimate --fit` lists meshes that fit. "
        "Against fragmentation, set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
        changes=possible(config, *less) if config else (),
    )
    peaks = source.query("memory", _PEAKS.format(where.condition(["step"]))).to_pylist() if source.has("memory") else []
    sizes = {device.rank: device.memory_bytes for device in source.run.devices} if source.run else {}
    for row in peaks:
        size, held = sizes.get(row["rank"]) or 0, f"{(row['peak'] or 0) / 1e9:,.2f} GB"
        if row["failed"] or (size and row["peak"] > FULL * size):
            full = f"ran out of memory, holding {held}" if row["failed"] else f"peaks at {held} of {size / 1e9:,.2f} GB"
            stalls = lost if lost and lost.share_pct >= SHARE_PCT else None
            return finding(
                cost_ms=stalls.cost_ms if stalls else None,
                share_pct=stalls.share_pct if stalls else None,
                rank=row["rank"],
                layer=row["layer"],
                step=row["step"],
                evidence=f"In step {row['step']}, rank {row['rank']} {full}.",
                ask=Ask("memory", Selection(step=row["step"])),
            )
    if lost is None and not any(sizes.get(row["rank"]) for row in peaks):
        raise source.lacks("memory figures of a GPU", "capture or train on one")
    if lost is None or lost.share_pct < SHARE_PCT:
        return None
    who, own = lost.whose()
    return finding(
        evidence=f"The GPU of {who} stands idle for {ms(own)} a step while the driver frees and allocates memory. "
        "Past the first steps, that happens when the allocator's cache has no block that fits.",
        ask=Ask("sql", options={"query": _STALLS}),
        **lost.fields(),
    )
