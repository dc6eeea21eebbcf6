"""Evidence and advice for when Python's garbage collector stops a rank, and the others wait for it."""

from dataclasses import replace

from moescope.analysis.diagnosis.finding import Ask, Finding, ms
from moescope.analysis.diagnosis.pricing import Cost

# The pauses are timed directly, so noise cannot fake them. A loop that has frozen its objects loses under 1%.
SHARE_PCT = 4


def describe(cost: Cost) -> Finding:
    # A transfer that a pause holds up says nothing of where the pause struck.
    struck = ~cost.graph.pieces.communicates[cost.share.pieces]
    cost = replace(cost, share=cost.share.only(struck)) if struck.any() else cost
    who, lost_ms = cost.typical_rank()
    timed = cost.graph.record == "timing"
    return Finding(
        cause="gc_pause",
        evidence=f"Python's garbage collector stops {who} for {ms(lost_ms)} {cost.graph.period}.",
        action="Call gc.freeze() once the model and the data are set up, or gc.disable() and then gc.collect() on all "
        "ranks at the same step, every few hundred steps.",
        ask=Ask("stages", cost.where, {"by": "rank"}) if timed else Ask("ranges", cost.where, {"top": 0}),
        **cost.fields(),
    )
