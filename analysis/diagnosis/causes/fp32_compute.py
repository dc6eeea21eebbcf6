"""Matrix products run in fp32, on a GPU that has faster types."""

import numpy as np

from moescope.analysis.costs.model import CostModel
from moescope.analysis.costs.pricing import ORDINARY_PCT, Cost, Removal
from moescope.analysis.diagnosis.cause import Case, Cause
from moescope.analysis.diagnosis.causes.small_gemms import is_small_gemm
from moescope.analysis.diagnosis.evidence import in_kernels, priced, short_name
from moescope.analysis.diagnosis.finding import Finding, ms, valid_changes
from moescope.analysis.sources.derived.classes import product_precision
from moescope.analysis.step.replay import Share
from moescope.planning.devices import DEVICES, find_device


def removes(case: Case, model: CostModel) -> Removal | None:
    """Each product is taken to speed up as the peak does. Of a GPU whose peaks are not known, the least known gain."""
    graph = model.graph
    if model.step.record != "capture":
        return None
    if any(name.startswith("maxwell_") for name in graph.names):  # Pascal runs these too. Neither has tensor cores.
        return Removal()
    devices = list(filter(None, [find_device(case.source.device)])) or DEVICES.values()
    saved = {kind: min(1 - of.tflops[kind] / of.tflops["bf16"] for of in devices) for kind in ("fp32", "tf32")}
    precisions = [product_precision(name, kind) for name, kind in zip(graph.names, graph.kernel_classes, strict=True)]
    by_name = np.array([saved.get(precision or "", 0.0) for precision in (*precisions, None)])
    if not by_name.any():
        return Removal()
    share = model.all_of(graph.pieces.computes & (by_name[graph.pieces.name] > 0) & ~is_small_gemm(model))
    saved_ns = share.work * by_name[graph.pieces.name[share.pieces]]
    return Removal(Share(share.pieces, saved_ns), ORDINARY_PCT, is_upper_bound=True)


def describe(case: Case, cost: Cost) -> list[Finding]:
    source, step, kernel = case.source, cost.step, cost.largest("name")
    ask, work = in_kernels(step, kernel), step.graph.durations.work
    share = work[cost.share.pieces].sum() / work[step.graph.pieces.computes].sum()
    peaks = f"the peaks of {source.device}" if find_device(source.device) else "the least gain among the known GPUs"
    evidence = (
        f"Products of fp32 tensors take {share:.0%} of the kernels' time, first of them {short_name(kernel)} "
        f"({ms(ask.value)} in all). The cost is priced from {peaks} in bf16, and so is an upper bound."
    )
    action = "Compute in 16 bits, as with torch.autocast, and check the loss."
    if product_precision(kernel, "gemm") == "fp32":
        action += ' Where fp32 must stay, torch.set_float32_matmul_precision("high") uses TF32 from Ampere on.'
    return [priced(cost, evidence, action, ask, changes=valid_changes(source.config, {"train.precision": "bf16"}))]


CAUSE = Cause(name="fp32_compute", meaning=__doc__, needs="a GPU capture", removes=removes, describe=describe)
