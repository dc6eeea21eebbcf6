"""Evidence and advice for when the host waits for the GPU, whose queue is then empty."""

from moescope.analysis.diagnosis.finding import Ask, Finding, ms
from moescope.analysis.diagnosis.pricing import Cost

# Reading the loss once a step, and the token counts once a layer, leaves the GPU idle for about 1%.
SHARE_PCT = 5


def describe(cost: Cost) -> Finding:
    who, idle_ms = cost.typical_rank()
    caller = (next(iter(cost.by("name"))) or "a kernel")[:80]
    return Finding(
        cause="host_sync",
        evidence=f"The GPU of {who} stands idle for {ms(idle_ms)} "
        f"{cost.graph.period} after the host has waited for it. "
        f"Of {len(cost.share.pieces):,} such gap(s), those before {caller} take longest.",
        action=f"Find what reads a value back just before {caller}: .item(), .tolist(), .cpu(), nonzero, or a "
        "branch on a tensor. Keep the value on the device, or read it a step later.",
        ask=Ask("breakdown", cost.where),
        **cost.fields(),
    )
