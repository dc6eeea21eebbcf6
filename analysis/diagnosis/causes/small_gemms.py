"""Matrix products are too small to fill the GPU."""

import numpy as np

from moescope.analysis.costs.model import CostModel
from moescope.analysis.costs.pricing import NOTABLE_PCT, ORDINARY_PCT, Cost, Removal
from moescope.analysis.diagnosis.cause import Case, Cause
from moescope.analysis.diagnosis.evidence import GROUPED_GEMM, in_kernels, loops_over_experts, priced, short_name
from moescope.analysis.diagnosis.finding import Finding, halve_and_double, larger_micro_batch, ms, valid_changes

# A kernel spends some microseconds starting and draining whatever its size. Under this, they are a large part of it.
SMALL_US = 20


def is_small_gemm(model: CostModel) -> np.ndarray:
    pieces = model.graph.pieces
    is_gemm = np.array([kind in ("gemm", "grouped_gemm") for kind in (*model.graph.kernel_classes, None)])
    return pieces.computes & is_gemm[pieces.name] & (pieces.ns < SMALL_US * 1000)


def removes(case: Case, model: CostModel) -> Removal | None:
    if model.step.record != "capture":
        return None
    # Routers and low-rank projections are small in any model, and larger products would win back only part of the time.
    return Removal(model.all_of(is_small_gemm(model)), NOTABLE_PCT + ORDINARY_PCT, is_upper_bound=True)


def describe(case: Case, cost: Cost) -> list[Finding]:
    config, kernel = case.source.config, cost.largest("name")
    ask = in_kernels(cost.step, kernel)
    evidence = (
        f"Matrix products of under {SMALL_US} µs each take so long, first of them {short_name(kernel)} "
        f"({ms(ask.value)} in all). The cost is the gain if they took no time: the most that larger ones could save."
    )
    action = "Give each product more rows with a larger batch, and join projections that share an input."
    action = f"{GROUPED_GEMM} {action}" if loops_over_experts(cost.step) else action
    changes = valid_changes(config, larger_micro_batch(config), halve_and_double(config, "dp", "ep"))
    return [priced(cost, evidence, action, ask, changes=changes)]


CAUSE = Cause(name="small_gemms", meaning=__doc__, needs="a GPU capture", removes=removes, describe=describe)
