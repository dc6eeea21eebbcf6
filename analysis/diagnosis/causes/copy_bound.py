"""Evidence and advice for when memory copies run with no kernel beside them."""

from moescope.analysis.diagnosis.finding import Ask, Finding, ms
from moescope.analysis.diagnosis.pricing import Cost

# Ordinary jobs spend 1 or 2% of a step on copies: the batch, and tensors made contiguous.
SHARE_PCT = 5


def describe(cost: Cost) -> Finding:
    who, lost_ms = cost.typical_rank()
    kinds = cost.by("name")
    kind = next(iter(kinds))
    if "HtoD" in kind or "DtoH" in kind:
        action = (
            "Keep on the device what is copied in every step, such as offloaded weights. Copy the rest from pinned "
            "memory on a stream of its own, ahead of its use."
        )
    else:
        action = "Remove the copies (.contiguous(), .clone(), cat) by writing results where they are needed."
    return Finding(
        cause="copy_bound",
        evidence=f"On {who}, copies run for {ms(lost_ms)} "
        f"{cost.graph.period}, and the step waits for {ms(cost.cost_ms)}. "
        f"{kinds[kind] / sum(kinds.values()):.0%} of their time is {kind}.",
        action=action,
        ask=Ask("breakdown", cost.where),
        **cost.fields(),
    )
