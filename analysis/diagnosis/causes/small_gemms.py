"""Evidence and advice for when matrix products are too small to fill the GPU."""

from moescope.analysis.diagnosis.finding import Ask, Finding, halve_and_double, ms, valid_changes
from moescope.analysis.diagnosis.pricing import Cost
from moescope.analysis.prediction.fixes import SMALL_GEMM_US
from moescope.planning.config import Config

# Routers and low-rank projections are small in any model. Larger products would win back only part of this time.
SHARE_PCT = 15


def describe(cost: Cost, config: Config | None) -> Finding:
    who, lost_ms = cost.typical_rank()
    larger = {"train.micro_batch": 2 * config.train.micro_batch} if config else {}
    return Finding(
        cause="small_gemms",
        evidence=f"{who.capitalize()} spends {ms(lost_ms)} "
        f"{cost.graph.period} in matrix products of under {SMALL_GEMM_US} µs "
        "each. The cost is the gain if they took no time, which is the most that larger products could save.",
        action="Run a layer's experts as one grouped product, and give each more rows: a larger microbatch, or more "
        "ranks in an expert group.",
        ask=Ask("kernels", cost.where, {"by": "kernel"}),
        changes=valid_changes(config, larger, halve_and_double(config, "dp", "ep")) if config else (),
        **cost.fields(),
    )
