"""Pipeline stages stand idle while the pipeline fills and drains."""

import numpy as np

from moescope.analysis.costs.model import CostModel
from moescope.analysis.costs.pricing import Cost, Removal
from moescope.analysis.diagnosis.cause import Case, Cause
from moescope.analysis.diagnosis.evidence import ask_stages, priced
from moescope.analysis.diagnosis.finding import Figure, Finding, halve_and_double, ms, valid_changes
from moescope.analysis.report import counted

# Every pipeline has a bubble. With the customary 4 × pp microbatches 1F1B idles for 11% at pp = 2, and 16% at pp = 4.
BUBBLE_PCT = 17


def removes(case: Case, model: CostModel) -> Removal | None:
    return Removal(least_pct=BUBBLE_PCT, fills_bubble=True) if model.step.has_pipeline else None


def describe(case: Case, cost: Cost) -> list[Finding]:
    graph, config = cost.step.graph, case.source.config
    ask = ask_stages(cost.step, None, Figure("per_step_ms", cost.step.bubble_ms(), {"stage": "bubble"}))
    stages, microbatches = np.count_nonzero(graph.stage_ranks), int(graph.pieces.microbatch.max()) + 1
    evidence = f"Filling and draining the pipeline takes {ms(ask.value)} {cost.step.period}"
    evidence += (
        f", with {counted(microbatches, 'microbatch', 'microbatches')} over {stages} stages." if microbatches else "."
    )
    changes: list[dict[str, object]] = []
    if config:
        size = config.train.micro_batch
        smaller = [divisor for divisor in range(size - 1, 0, -1) if size % divisor == 0]
        enough = [divisor for divisor in smaller if config.microbatches * size // divisor >= 4 * config.mesh.pp]
        changes += [{"train.micro_batch": divisor} for divisor in (*(enough[:1] or smaller[-1:]), *smaller[:1])]
        changes += [{"parallel.schedule": "dualpipev"}, halve_and_double(config, "pp", "dp")]
    action = "Cut the batch into more microbatches, use a schedule that fills the bubble, or use fewer stages."
    return [priced(cost, evidence, action, ask, changes=valid_changes(config, *changes))]


CAUSE = Cause(name="pipeline_bubble", meaning=__doc__, needs="a pipeline's times", removes=removes, describe=describe)
