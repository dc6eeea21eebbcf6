"""Memory is full or nearly so, or the allocator keeps going back to the driver."""

from functools import partial

from moescope.analysis.diagnosis.finding import Ask, Finding, halve_and_double, ms, valid_changes
from moescope.analysis.diagnosis.pricing import Cost
from moescope.analysis.selection import Selection
from moescope.analysis.sources.source import Source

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


def find(cost: Cost | None, source: Source, where: Selection) -> Finding | None:
    """Raises CannotAnswer if there is neither a capture nor a peak to hold against a device's size."""
    config = source.config
    less: list[dict[str, object]] = []
    if config:
        less = [{"train.recompute": "full"}, {"train.micro_batch": config.train.micro_batch // 2}]
        less.append(halve_and_double(config, "dp", "pp"))
    finding = partial(
        Finding,
        cause="memory_pressure",
        action="Recompute activations or use a smaller microbatch; `moescope estimate --fit` lists meshes that fit. "
        "Against fragmentation, set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
        changes=valid_changes(config, *less) if config else (),
    )
    peaks = source.query("memory", _PEAKS.format(where.condition(["step"]))).to_pylist() if source.has("memory") else []
    sizes = {device.rank: device.memory_bytes for device in source.run.devices} if source.run else {}
    for row in peaks:
        size, held = sizes.get(row["rank"]) or 0, f"{(row['peak'] or 0) / 1e9:,.2f} GB"
        if row["failed"] or (size and row["peak"] > FULL * size):
            full = f"ran out of memory, holding {held}" if row["failed"] else f"peaks at {held} of {size / 1e9:,.2f} GB"
            return finding(
                cost_ms=cost.cost_ms if cost else None,
                share_pct=cost.share_pct if cost else None,
                rank=row["rank"],
                layer=row["layer"],
                step=row["step"],
                evidence=f"In step {row['step']}, rank {row['rank']} {full}.",
                ask=Ask("memory", Selection(step=row["step"])),
            )
    if cost is None and not any(sizes.get(row["rank"]) for row in peaks):
        raise source.lacks("memory figures of a GPU", "capture or train on one")
    if cost is None:
        return None
    who, lost_ms = cost.typical_rank()
    return finding(
        evidence=f"The host of {who} waits {ms(lost_ms)} "
        f"{cost.graph.period} while the driver frees and allocates memory. "
        "Past the first steps, that happens when the allocator's cache has no block that fits.",
        ask=Ask("sql", options={"query": _STALLS}),
        **cost.fields(),
    )
