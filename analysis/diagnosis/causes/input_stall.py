"""Evidence and advice for when the step waits for its batch."""

from moescope.analysis.diagnosis.finding import Ask, Finding, ms
from moescope.analysis.diagnosis.pricing import Cost

# A loader that works ahead hands over a batch in about 1% of a step. The margin is for very short steps.
SHARE_PCT = 5


def describe(cost: Cost) -> Finding:
    who, lost_ms = cost.typical_rank()
    timed = cost.graph.record == "timing"
    alone = cost.main("rank") is not None and len(cost.graph.ranks) > 1
    storage = f"Look at the storage and the network of {who}'s node. " if alone else ""
    return Finding(
        cause="input_stall",
        evidence=f"{who.capitalize()} waits {ms(lost_ms)} {cost.graph.period} for its batch.",
        action=storage
        + "Put tokenized data on a local disk, and load ahead of the step in worker processes, into pinned memory.",
        ask=Ask("stages", cost.where, {"by": "rank"}) if timed else Ask("ranges", cost.where, {"top": 0}),
        **cost.fields(),
    )
