"""Evidence and advice for when pipeline stages stand idle while the pipeline fills and drains."""

import numpy as np

from moescope.analysis.diagnosis.finding import Ask, Finding, halve_and_double, ms, valid_changes
from moescope.analysis.diagnosis.pricing import Cost
from moescope.planning.config import Config

# Every pipeline has a bubble. With the customary 4 × pp microbatches 1F1B idles for 11% at pp = 2, and 16% at pp = 4.
SHARE_PCT = 17


def describe(cost: Cost, config: Config | None) -> Finding:
    graph = cost.graph
    stages, microbatches = len(np.unique(graph.layout.pp_stage[graph.ranks])), int(graph.pieces.microbatch.max()) + 1
    evidence = f"Filling and draining the pipeline takes {ms(cost.cost_ms)} {cost.graph.period}"
    evidence += f", with {microbatches} microbatch(es) over {stages} stages." if microbatches and stages > 1 else "."
    if len(cost.share.pieces):
        evidence += " The other end of some transfers is not in the capture, so all waiting for those counts here."
    changes: list[dict[str, object]] = []
    if config:
        size = config.train.micro_batch
        smaller = [divisor for divisor in range(size - 1, 0, -1) if size % divisor == 0]
        enough = [divisor for divisor in smaller if config.microbatches * size // divisor >= 4 * config.mesh.pp]
        changes += [{"train.micro_batch": divisor} for divisor in (*(enough[:1] or smaller[-1:]), *smaller[:1])]
        changes += [{"parallel.schedule": "dualpipev"}, halve_and_double(config, "pp", "dp")]
    return Finding(
        cause="pipeline_bubble",
        cost_ms=cost.cost_ms,
        share_pct=cost.share_pct,
        evidence=evidence,
        action="Cut the batch into more microbatches, use a schedule that fills the bubble, or use fewer stages.",
        ask=Ask("stages", cost.where, {"by": "rank"}) if graph.stages else Ask("breakdown", cost.where),
        changes=valid_changes(config, *changes) if config else (),
    )
