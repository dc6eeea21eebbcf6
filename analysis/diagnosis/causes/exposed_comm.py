"""Compute stands still while data travels, with all peers present."""

import numpy as np

from moescope.analysis.costs.model import CostModel
from moescope.analysis.costs.pricing import ORDINARY_PCT, Cost, Removal
from moescope.analysis.diagnosis.cause import Case, Cause
from moescope.analysis.diagnosis.evidence import in_stages, priced, short_name
from moescope.analysis.diagnosis.finding import Finding, halve_and_double, larger_micro_batch, ms, valid_changes
from moescope.analysis.sources.source import Source
from moescope.analysis.step.pieces import Role
from moescope.analysis.step.replay import Share
from moescope.planning.config import Config

# Between processes on a CPU an exchange takes the cores that compute: threads are woken and bytes are copied. That is
# no fault of a link, so each is allowed about twice what it takes in healthy runs, and parameters five times that.
CPU_EXCHANGE_MS = 2


def removes(case: Case, model: CostModel) -> Removal | None:
    pieces = model.graph.pieces
    share = model.all_of(pieces.communicates & (pieces.role != Role.WAIT) & ~pieces.lacks_peers)
    if not len(share.pieces):
        return None
    if model.step.on_cpu:  # A slow link delays every message, and a busy machine only some.
        alike = pieces[share.pieces].group_by("rank", "layer", "stage", "phase", "microbatch")
        allowed_ns = 1e6 * CPU_EXCHANGE_MS * np.where(pieces.role[share.pieces] == Role.COLLECTIVE, 5, 1)
        share = Share(share.pieces, np.clip(alike.quantile(share.work, 0.25)[alike.ids] - allowed_ns, 0, share.work))
    # The first and the last transfer of a step have nothing to hide behind, however well a job overlaps.
    return Removal(share, ORDINARY_PCT)


def describe(case: Case, cost: Cost) -> list[Finding]:
    step, config = cost.step, case.source.config
    stage = cost.largest("stage")
    ask = in_stages(step, None, "exposed_ms", stage=stage or "communication")
    what = stage or f"transfers, above all {short_name(cost.largest('name'))}"
    beyond = ", beyond what an exchange between CPU processes normally takes" if step.on_cpu else ""
    still_ms = ask.value / len(step.graph.ranks) / len(step.times.step)
    evidence = (
        f"The mean rank stands still for {ms(still_ms)} {step.period} in {what}, or {ms(ask.value)} over all ranks and "
        f"steps. The cost is of all transfers{beyond}, without their waits for a late peer."
    )
    action = (
        "Overlap it with more compute, send fewer and larger messages, or keep the group within a node. If the "
        "bandwidth is far below the link's, check the link."
    )
    if step.record == "capture" and not case.source.run and not _states_job_size(case.source):
        evidence += (
            f" The capture does not state the job's size. If that is more than its {len(step.graph.ranks):,} ranks, "
            "this may be waiting for the others instead."
        )
        action = f"First make sure that every node was captured. {action}"
    return [priced(cost, evidence, action, ask, changes=valid_changes(config, *_changes(config, stage)))]


def _states_job_size(source: Source) -> bool:
    return source.query("ranks", "FROM ranks WHERE world_size IS NOT NULL LIMIT 1").num_rows > 0


def _changes(config: Config | None, stage: str | None) -> list[dict[str, object]]:
    larger = larger_micro_batch(config)
    match stage:
        case "dispatch" | "combine":
            return [{"parallel.schedule": "dualpipev"}, halve_and_double(config, "ep", "dp"), larger]
        case "pipeline":
            return [halve_and_double(config, "pp", "dp"), larger]
        case "attention":
            return [halve_and_double(config, "cp", "dp")]
    return [halve_and_double(config, "dp", "ep"), halve_and_double(config, "dp", "pp")]


NEEDS = "transfers, timed on every rank"
CAUSE = Cause(name="exposed_comm", meaning=__doc__, needs=NEEDS, removes=removes, describe=describe)
