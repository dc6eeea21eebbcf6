"""Python's garbage collector stops a rank, and with it the others."""

from dataclasses import replace

from moescope.analysis.costs.model import CostModel
from moescope.analysis.costs.pricing import NOTABLE_PCT, Cost, Removal
from moescope.analysis.diagnosis.cause import Case, Cause
from moescope.analysis.diagnosis.evidence import in_host_time, in_stages, priced, rank_words
from moescope.analysis.diagnosis.finding import Ask, Figure, Finding, ms
from moescope.analysis.step.times import run_times
from moescope.analysis.step.timing_rows import step_condition

NEEDS = "moescope's recorder, or a range named gc"
ACTION = (
    "Call gc.freeze() once the model and the data are set up, or gc.disable() and then gc.collect() on all ranks at "
    "the same step, every few hundred steps."
)


def removes(case: Case, model: CostModel) -> Removal | None:
    return None if model.host.gc is None else Removal(model.host.gc)


def describe(case: Case, cost: Cost) -> list[Finding]:
    # A transfer that a pause holds up says nothing of where the pause struck.
    struck = ~cost.step.graph.pieces.communicates[cost.share.pieces]
    cost = replace(cost, share=cost.share.only(struck)) if struck.any() else cost
    step, rank = cost.step, cost.main("rank")
    ask = in_stages(step, rank, "time_ms", stage="gc") if step.record == "timing" else in_host_time(step, rank, "gc")
    ranks = len(step.graph.ranks) if rank is None else 1
    paused_ms = ask.value / len(step.times.step) / ranks if step.record == "timing" else ask.value
    evidence = f"The garbage collector stops {rank_words(rank)} for {ms(paused_ms)} {step.period}."
    return [priced(cost, evidence, ACTION, ask)]


def find(case: Case) -> list[Finding]:
    """For a loop that marks only its steps. In each step, all ranks are taken to wait for the longest pauses."""
    source = case.source
    if "gc_pause" in case.replayed or not (source.has("timing") and source.has("metrics")):
        raise source.lacks("pauses to judge", NEEDS)
    times = run_times(source).within(case.where).judged()
    if not len(times.step):
        raise source.lacks("finished step", NEEDS)
    sql = f"""
        SELECT sum(ms) / {len(times.step)} AS per_step_ms FROM (
            SELECT max(ms) AS ms FROM (SELECT step, sum(end_ns - start_ns) / 1e6 AS ms FROM timing
                WHERE stage = 'gc' AND {step_condition(times.step.tolist())} GROUP BY step, rank) GROUP BY step)"""
    paused_ms = source.row("timing", sql)[0] or 0
    share_pct = 100 * paused_ms / times.ms.mean()
    if share_pct < NOTABLE_PCT:
        return []
    ask = Ask("sql", options={"query": " ".join(sql.split())}, figure=Figure("per_step_ms", paused_ms))
    evidence = f"The garbage collector stops the job for {ms(paused_ms)} per step."
    return [
        Finding(cause="gc_pause", cost_ms=paused_ms, share_pct=share_pct, evidence=evidence, action=ACTION, ask=ask)
    ]


CAUSE = Cause(name="gc_pause", meaning=__doc__, needs=NEEDS, removes=removes, describe=describe, find=find)
