"""Evidence and advice for when the work of microbatches varies, so ranks take turns at being late."""

from moescope.analysis.diagnosis.finding import Ask, Finding, valid_changes
from moescope.analysis.diagnosis.pricing import Cost
from moescope.planning.config import Config

# Sound GPUs differ by a few percent, which evening out would also win.
SHARE_PCT = 5


def describe(cost: Cost, config: Config | None) -> Finding:
    batches = cost.fixes.batches
    assert batches
    return Finding(
        cause="uneven_batches",
        cost_ms=cost.cost_ms,
        share_pct=cost.share_pct,
        evidence=f"A microbatch's time varies by {batches.spread:.0%} (one standard deviation), up to "
        f"{batches.longest:.1f}× the mean, and its forward and backward vary together. So the data differ, and not "
        "the devices: another rank is late each time.",
        action="Pack sequences so that each microbatch has about the same sum of squared lengths, which attention's "
        "time follows, and deal them out evenly over the data-parallel ranks.",
        ask=Ask("stages", cost.where, {"by": "microbatch"}),
        changes=valid_changes(config, {"train.micro_batch": 2 * config.train.micro_batch}) if config else (),
    )
