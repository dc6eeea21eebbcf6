"""The host waits for the GPU, whose queue is then empty."""

from moescope.analysis.diagnosis.finding import Ask, Finding, ms
from moescope.analysis.diagnosis.ledger import Account
from moescope.analysis.sources.source import Source

# Reading the loss once a step, and the token counts once a layer, leaves the GPU idle for about 1%.
SHARE_PCT = 5


def find(lost: Account, source: Source) -> Finding | None:
    if lost.share_pct < SHARE_PCT:
        return None
    who, own = lost.whose()
    after = source.query(
        "activity",
        """SELECT coalesce(operator, range_name, name)[:80] AS name, sum(count(*)) OVER ()::BIGINT AS gaps
           FROM activity WHERE idle_sync_ns > 0 GROUP BY 1 ORDER BY sum(idle_sync_ns) DESC LIMIT 1""",
        lost.ledger.where,
    ).to_pylist()[0]
    return Finding(
        cause="host_sync",
        evidence=f"The GPU of {who} stands idle for {ms(own)} a step after the host has waited for it. "
        f"Of {after['gaps']:,} such gap(s), those before {after['name']} take longest.",
        action=f"Find what reads a value back just before {after['name']}: .item(), .tolist(), .cpu(), nonzero, or a "
        "branch on a tensor. Keep the value on the device, or read it a step later.",
        ask=Ask("breakdown", lost.ledger.where),
        **lost.fields(),
    )
