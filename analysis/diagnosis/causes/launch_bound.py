"""Evidence and advice for when the GPU runs out of work because the host launches kernels too slowly."""

from moescope.analysis.diagnosis.finding import Ask, Finding, ms, valid_changes
from moescope.analysis.diagnosis.pricing import Cost
from moescope.planning.config import Config

# The profiler itself slows each launch, which opens gaps of several percent in a job that has none without it.
SHARE_PCT = 10


def describe(cost: Cost, config: Config | None) -> Finding:
    who, lost_ms = cost.typical_rank()
    launches = len(cost.share.pieces) / len(cost.graph.ranks) / cost.graph.windows.steps
    larger = {"train.micro_batch": 2 * config.train.micro_batch} if config else {}
    return Finding(
        cause="launch_bound",
        evidence=f"The host of {who} takes {ms(lost_ms)} "
        f"{cost.graph.period} for {launches:,.0f} launches, and the GPU runs "
        "out of work meanwhile.",
        action="Launch fewer and larger kernels: torch.compile, CUDA graphs, a larger microbatch. "
        "If the capture recorded stacks or shapes, capture again without, since they slow the host.",
        ask=Ask("breakdown", cost.where),
        changes=valid_changes(config, {"train.compile": True}, larger) if config else (),
        **cost.fields(),
    )
