"""The work of microbatches varies, so ranks take turns at being late."""

from moescope.analysis.costs.model import CostModel
from moescope.analysis.costs.pricing import Cost, Removal
from moescope.analysis.diagnosis.cause import Case, Cause
from moescope.analysis.diagnosis.evidence import figure_in, priced
from moescope.analysis.diagnosis.finding import Ask, Finding, larger_micro_batch, ms, valid_changes
from moescope.analysis.selection import Selection
from moescope.analysis.timeline.stages import grouped_stages


def removes(case: Case, model: CostModel) -> Removal | None:
    return Removal(model.sizes.excess) if model.sizes else None


def describe(case: Case, cost: Cost) -> list[Finding]:
    step, config, sizes, pieces = cost.step, case.source.config, cost.model.sizes, cost.step.graph.pieces
    assert sizes
    microbatches = pieces[cost.share.pieces].group_by("step", "rank", "microbatch")
    longest = cost.share.pieces[microbatches.first[microbatches.sum(cost.share.work).argmax()]]
    number, rank, microbatch = (int(label[longest]) for label in (pieces.step, pieces.rank, pieces.microbatch))
    where, row = Selection(step.where.step, rank), {"step": number, "microbatch": microbatch}
    row = {key: None if value < 0 else value for key, value in row.items()}  # type: ignore[misc]
    figure = figure_in(grouped_stages(step.source, where, ["step", "microbatch"]), "time_ms", kind="compute", **row)
    evidence = (
        f"A microbatch's time varies by {sizes.spread:.0%} (one standard deviation), up to {sizes.longest:.1f}× the "
        f"mean: one takes {ms(figure.value)} on rank {rank}. Its parts vary together, so the data differ, and not the "
        "devices."
    )
    action = (
        "Pack sequences so that each microbatch has about the same sum of squared lengths, which attention's time "
        "follows, and deal them out evenly over the data-parallel ranks."
    )
    changes = valid_changes(config, larger_micro_batch(config))
    ask = Ask("stages", where, {"by": "step,microbatch"}, figure)
    return [priced(cost, evidence, action, ask, rank=None, layer=None, changes=changes)]


NEEDS = "times labelled by microbatch and phase"
CAUSE = Cause(name="uneven_batches", meaning=__doc__, needs=NEEDS, removes=removes, describe=describe)
