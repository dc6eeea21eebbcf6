"""Infer stages, phases and layers where no label states them, from the classes of kernels and their order of launch.

Some kernels tell their stage by themselves, and serve as landmarks: attention's core, a router's top-k, a grouped GEMM,
an exchange between experts. A kernel between two landmarks goes with one of them, and a norm marks where a layer's two
halves meet. What these rules cannot place stays unknown.
"""

import re
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from moescope.analysis.sources.columns import split_by, take
from moescope.analysis.sources.derived import classes, layers
from moescope.analysis.sources.derived.range_labels import (
    ATTENTION,
    BACKWARD,
    COMBINE,
    DENSE_MLP,
    DISPATCH,
    EMBED,
    FORWARD,
    HEAD,
    MLP,
    OPTIMIZER,
    PIPELINE,
    WHOLE_BLOCK,
    Labels,
)
from moescope.analysis.sources.grouping import GroupBy, changes

# A kernel's role. Those from CORE on are landmarks, and those from EDGE on lie between two passes through the layers.
OTHER, UNKNOWN, SOFTMAX, GEMM, NORM = range(5)
CORE, ROTARY, ROUTER, EXPERTS, ACTIVATION, EXCHANGE, EDGE, EMBEDDING, LOSS, UPDATE = range(5, 15)
TO_EXPERTS, FROM_EXPERTS = 0, 1  # Which way an exchange goes.
_EDGE_STAGES = {EMBEDDING: EMBED, LOSS: HEAD, UPDATE: OPTIMIZER}
_BACKWARD_NAME = re.compile(r"bwd|backward|bprop|[dw]grad", re.IGNORECASE)


@lru_cache(maxsize=1 << 16)
def role(name: str, kernel_class: str) -> int:
    function = classes.function_name(name)
    match kernel_class:
        case "attention":
            return CORE
        case "rope":
            return ROTARY
        case "grouped_gemm":
            return EXPERTS
        case "gemm":
            return GEMM
        case "softmax" if "logsoftmax" not in name.lower():
            return SOFTMAX
        case "router" if not re.search("layout|count_expert|moe_align", function):
            return ROUTER
        case "activation" if re.search("glu|silu|gelu|relu", name, re.IGNORECASE):
            return ACTIVATION
        case "embedding":
            return EMBEDDING
        case "loss":
            return LOSS
        case "optimizer" if re.search("adam|adagrad|muon|sgd|newton", name, re.IGNORECASE):
            return UPDATE
    is_norm = kernel_class == "norm" or "rsqrt" in name  # Of a norm that is written out, or fused by Inductor.
    if is_norm or "sampl" in function:
        return NORM if is_norm else EDGE
    return UNKNOWN if kernel_class == classes.UNCLASSIFIED else OTHER


@lru_cache(maxsize=1 << 16)
def named_direction(name: str) -> int:
    """TO_EXPERTS or FROM_EXPERTS, if a communication kernel's name says so, and otherwise −1."""
    function = classes.function_name(name)
    return TO_EXPERTS if "dispatch" in function else FROM_EXPERTS if "combine" in function else -1


@lru_cache(maxsize=1 << 16)
def named_backward(name: str) -> bool:
    return bool(_BACKWARD_NAME.search(re.split(r"\((?!anonymous)", name[:2000], maxsplit=1)[0]))


@dataclass(slots=True)
class LaunchSequence:
    """One rank's activity in order of launch."""

    roles: np.ndarray
    names: np.ndarray
    durations: np.ndarray
    communicates: np.ndarray
    may_exchange: np.ndarray  # Communication that could be an exchange between experts.
    may_pipe: np.ndarray  # A send or a receive, of which nothing says what it is for.
    in_layer: np.ndarray  # Communication that is known to be part of a layer's own work.
    directions: np.ndarray
    backward: np.ndarray  # Its name says that it is a backward kernel.
    off_main: np.ndarray  # Launched by another thread than the main one.
    streams: np.ndarray


def infer(kernels: LaunchSequence, labels: Labels) -> np.ndarray:
    """Fill in the labels. Returns which rows got an inferred stage or layer."""
    stated_stages, stated_layers = labels.stage.copy(), labels.layer.copy()
    _find_pipeline_transfers(kernels, labels)
    roles = _landmarks(kernels, labels)
    passes = np.cumsum((roles >= EDGE) | changes(labels.step) | changes(labels.microbatch))
    if np.isin(roles, (CORE, EXPERTS)).any():
        directions = _exchange_directions(kernels, roles)
        roles[(roles == EXCHANGE) & (directions < 0)] = OTHER
        labels.stage[:] = np.where(labels.stage < 0, _compute_stages(kernels, roles, passes), labels.stage)
        exchanges = (directions >= 0) & np.isin(labels.stage, (-1, MLP, WHOLE_BLOCK))
        labels.stage[exchanges] = DISPATCH
        _fill_phases(kernels, labels, roles, directions, passes)
        # Backward, the gradient of a combine goes to the experts, and that of a dispatch comes back.
        labels.stage[exchanges & ((directions == FROM_EXPERTS) != (labels.phase >= BACKWARD))] = COMBINE
        if not (labels.layer[labels.in_layer_stage()] >= 0).any():
            _count_layers(labels, roles, directions, passes)
    else:
        labels.phase[labels.in_layer_stage() & (labels.phase < 0)] = FORWARD
    if not (stated_layers >= 0).any():
        _check_against_repeats(kernels, labels, roles, passes, stated_stages)
    return (labels.stage != stated_stages) | (labels.layer != stated_layers)


def _previous(chosen: np.ndarray) -> np.ndarray:
    """For each row, the nearest chosen one at or before it, or −1."""
    return np.maximum.accumulate(np.where(chosen, np.arange(len(chosen)), -1))


def _next(chosen: np.ndarray) -> np.ndarray:
    """For each row, the nearest chosen one at or after it, or −1."""
    found = _previous(chosen[::-1])[::-1]
    return np.where(found >= 0, len(chosen) - 1 - found, -1)


def _neighbours(roles: np.ndarray, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The roles of the nearest chosen rows before and after each. The capture's ends count as edges."""
    return take(roles, _previous(chosen), EDGE), take(roles, _next(chosen), EDGE)


def _any_in_run(runs: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """For each row, whether a chosen one has the same run number."""
    return np.bincount(runs, chosen)[runs] > 0


def _find_pipeline_transfers(kernels: LaunchSequence, labels: Labels) -> None:
    """NCCL runs one kernel for these and for an all-to-all. Only these lie several layers apart, many times a step."""
    unlabelled = np.flatnonzero(kernels.may_pipe & (labels.stage < 0))
    if not len(unlabelled):
        return
    work = np.flatnonzero(np.isin(kernels.roles, (GEMM, EXPERTS, CORE)))
    is_core = kernels.roles[work] == CORE
    attention_blocks = work[is_core & changes(is_core)]
    steps = len(np.unique(labels.step))
    for calls in split_by(unlabelled, kernels.streams):
        has_products = np.diff(np.searchsorted(work[~is_core], calls)) > 0
        spans_layers = np.diff(np.searchsorted(attention_blocks, calls)) > 1
        if spans_layers.sum() >= max(0.75 * has_products.sum(), 2 * steps + 1):
            labels.stage[calls] = PIPELINE


def _landmarks(kernels: LaunchSequence, labels: Labels) -> np.ndarray:
    roles = np.where(kernels.communicates, np.where(kernels.may_exchange, EXCHANGE, OTHER), kernels.roles)
    roles[(labels.stage == MLP) & (roles == GEMM)] = EXPERTS
    roles[(labels.stage == ATTENTION) & np.isin(roles, (ACTIVATION, EXCHANGE))] = OTHER
    roles[np.isin(labels.stage, (EMBED, HEAD, PIPELINE, OPTIMIZER))] = EDGE

    if not (roles == CORE).any():
        _find_unfused_attention(roles, labels)
    _find_unnamed_mlps(roles, labels)
    # A top-k is a router's only if experts follow it. Sampling has one too.
    _, after = _neighbours(roles, (roles >= CORE) & (roles != ROUTER))
    roles[(roles == ROUTER) & ~np.isin(after, (EXCHANGE, EXPERTS, ACTIVATION))] = OTHER
    if (roles == CORE).any() and not (roles == EXPERTS).any():
        _find_ungrouped_experts(kernels, roles)
    before, after = _neighbours(roles, (roles >= CORE) & (roles != ACTIVATION))
    roles[(roles == ACTIVATION) & ((before == EXPERTS) | (after == EXPERTS))] = EXPERTS
    return roles


def _find_unfused_attention(roles: np.ndarray, labels: Labels) -> None:
    """Its core is a softmax between two GEMMs, with no norm among them. A router's has a top-k after it."""
    before, after = _neighbours(roles, roles >= GEMM)
    is_core = (roles == SOFTMAX) & (before == GEMM) & (after == GEMM)
    passes = np.cumsum((roles >= EDGE) | changes(labels.step))
    is_repeated = np.bincount(passes, is_core)[passes] > 2  # A classifier has one or two as well.
    roles[is_core & is_repeated & _any_in_run(passes, roles == NORM)] = CORE


def _find_unnamed_mlps(roles: np.ndarray, labels: Labels) -> None:
    """Norms cut a layer into parts. Where no name shows the MLP, it is the first with products after attention."""
    parts = np.cumsum((roles == NORM) | (roles >= EDGE))
    has_work = _any_in_run(parts, np.isin(roles, (GEMM, CORE, ROUTER)))
    core = _previous(roles == CORE)
    parts_since_core = np.cumsum(changes(parts) & has_work) - take(np.cumsum(changes(parts) & has_work), core)
    is_named = _any_in_run(
        np.cumsum((roles == CORE) | (roles >= EDGE)), np.isin(roles, (EXPERTS, ACTIVATION, EXCHANGE))
    )
    is_mlp = (core >= 0) & (parts_since_core == 1) & ~is_named & ~_any_in_run(parts, roles == CORE) & (labels.stage < 0)
    # A pass's last norm is followed by the head, and so the MLP must lie in the same pass and be closed by a norm.
    is_mlp &= (_previous(roles >= EDGE) < core) & (take(roles, _next((roles == NORM) | (roles >= EDGE))) == NORM)
    is_routed = _any_in_run(parts, roles == ROUTER)
    after_router = take(parts, _previous(roles == ROUTER)) == parts
    roles[is_mlp & after_router & np.isin(roles, (GEMM, UNKNOWN))] = EXPERTS
    roles[is_mlp & ~is_routed & (roles == GEMM)] = ACTIVATION


def _find_ungrouped_experts(kernels: LaunchSequence, roles: np.ndarray) -> None:
    """Experts that run as plain GEMMs: alone between two exchanges, or without exchanges, right after a router."""
    is_exchange = roles == EXCHANGE
    if not is_exchange.any():
        before, _ = _neighbours(roles, (roles >= CORE) & (roles != ACTIVATION))
        if np.count_nonzero((roles == ACTIVATION) & (before == ROUTER)) > 1:
            roles[roles == ACTIVATION] = EXPERTS
        return
    stretches = np.cumsum(is_exchange)
    alone = ~_any_in_run(stretches, np.isin(roles, (NORM, CORE, ROTARY, ROUTER)) | (roles >= EDGE))
    alone &= (stretches > 0) & (stretches < stretches[-1])
    # Sequence parallelism also has all-to-alls between the projections of attention.
    if (roles == NORM).any() and not (roles == ROUTER).any() and not (kernels.directions[is_exchange] >= 0).any():
        alone &= _any_in_run(stretches, roles == ACTIVATION)
    roles[alone & (roles == GEMM)] = EXPERTS


def _exchange_directions(kernels: LaunchSequence, roles: np.ndarray) -> np.ndarray:
    """Which way each exchange goes, or −1 for other rows."""
    is_exchange = roles == EXCHANGE
    named = is_exchange & (kernels.directions >= 0)
    # A pipeline's transfers may run the same kernel, on a stream of their own and far less often.
    streams, counts = np.unique(kernels.streams[named if named.any() else is_exchange], return_counts=True)
    is_exchange = named | (is_exchange & np.isin(kernels.streams, streams[counts * 3 > counts.max(initial=0)]))
    computes = (roles >= CORE) & ~np.isin(roles, (EXCHANGE, ACTIVATION))
    runs = np.cumsum(computes)
    if named.any():  # A notification or a barrier goes with the exchange beside it.
        directions = np.full(len(roles), -1)
        for beside in (_previous(named), _next(named)):
            directions = np.where(take(runs, beside) == runs, take(kernels.directions, beside), directions)
        return np.where(is_exchange, directions, -1)
    before, after = (side == EXPERTS for side in _neighbours(roles, computes))
    # With experts on both sides, the first half returns from the ones, and the second half goes to the others.
    count = np.cumsum(is_exchange)
    place = count - take(count, _previous(computes), 0)
    first_half = 2 * place <= np.bincount(runs, is_exchange)[runs]
    directions = np.select([before & (first_half | ~after), after], [FROM_EXPERTS, TO_EXPERTS], -1)
    return np.where(is_exchange, directions, -1)


def _compute_stages(kernels: LaunchSequence, roles: np.ndarray, passes: np.ndarray) -> np.ndarray:
    """The stage of every row but the exchanges, or −1."""
    is_landmark, is_norm = roles >= CORE, roles == NORM
    left, right = _previous(is_landmark), _next(is_landmark)
    before, after = (np.where(take(passes, side) == passes, take(roles, side), EDGE) for side in (left, right))
    stage_of_role = np.full(UPDATE + 1, -1)
    stage_of_role[[CORE, ROTARY, ROUTER, EXPERTS, ACTIVATION]] = ATTENTION, ATTENTION, ATTENTION, MLP, DENSE_MLP
    stage_before, stage_after = stage_of_role[before], stage_of_role[after]

    def in_gap(found: np.ndarray) -> np.ndarray:
        return (found > left) & ((found < right) | (right < 0)) & (take(passes, found) == passes)

    norm_before, norm_after = in_gap(np.append(-1, _previous(is_norm)[:-1])), in_gap(np.append(_next(is_norm)[1:], -1))
    has_norm = norm_before | is_norm | norm_after
    has_gemm = in_gap(_previous(roles == GEMM)) | in_gap(_next(roles == GEMM))
    leaves_mlp, enters_mlp = stage_before > ATTENTION, stage_after > ATTENTION
    leaves_attention, enters_attention = stage_before == ATTENTION, stage_after == ATTENTION

    rules: list[tuple[np.ndarray, np.ndarray | int]] = [
        # GEMMs between two attention kernels may be a whole MLP with a fused activation.
        ((before == CORE) & (after == CORE) & has_gemm, -1),
        ((stage_before == stage_after) | (after == EXCHANGE), stage_before),
        ((before == EXCHANGE) | ((before == ROUTER) & enters_mlp), stage_after),
        (leaves_mlp & norm_after & ~norm_before & ~is_norm, stage_before),
        (enters_mlp & norm_before & ~norm_after & ~is_norm, stage_after),
        (has_norm & ((leaves_attention & enters_mlp) | (leaves_mlp & enters_attention)), ATTENTION),
        # Beside an edge, attention reaches only as far as its nearest norm.
        (has_norm & ((enters_attention & ~norm_after) | (leaves_attention & ~norm_before)), ATTENTION),
    ]
    stages = np.full(len(roles), -1)
    for applies, found in reversed(rules):  # The first that applies wins.
        stages = np.where(applies, found, stages)
    for edge, stage in _EDGE_STAGES.items():
        stages[roles == edge] = stage
    # Communication beside the computing stream, as of gradients, is no part of the stage that launched it.
    beside = kernels.communicates & ~kernels.in_layer & (kernels.streams != take(kernels.streams, left))
    stages[beside | (roles == EXCHANGE)] = -1
    return stages


def _fill_phases(
    kernels: LaunchSequence, labels: Labels, roles: np.ndarray, directions: np.ndarray, passes: np.ndarray
) -> None:
    phases, in_layer = labels.phase, labels.in_layer_stage()
    if (kernels.backward & kernels.off_main).any():  # Autograd has a thread of its own.
        phases[in_layer & kernels.off_main & (phases < 0)] = BACKWARD
    unstated = in_layer & (phases < 0)
    if not (kernels.backward & unstated).any():
        phases[unstated] = FORWARD
        return

    # Backward is launched like forward, as by a schedule that calls it by hand. Each run of one stage is judged alone.
    rows = np.flatnonzero(in_layer & (directions < 0))
    is_core, backward = roles[rows] == CORE, kernels.backward[rows]
    exchanges_before = np.cumsum(directions >= 0)
    begins = np.logical_or.reduce([changes(key[rows]) for key in (labels.stage, passes, phases, exchanges_before)])
    cores = np.flatnonzero(is_core)
    begins[cores] |= changes(backward[cores]) & ~changes(np.cumsum(begins)[cores])  # One pass ends as another begins.
    runs = np.cumsum(begins)
    found = np.where(_any_in_run(runs, np.isin(roles[rows], (CORE, ROUTER))), FORWARD, -1)
    found[_any_in_run(runs, backward)] = BACKWARD
    phases[rows] = np.where(phases[rows] < 0, found, phases[rows])
    if (roles == ROUTER).any():
        _fill_exchange_phases(phases, roles, directions)
    # The rest have the phase of the attention around them, unless that differs on their two sides.
    sides = (_previous((roles == CORE) & (phases >= 0)), _next((roles == CORE) & (phases >= 0)))
    before, after = (np.where(take(passes, side) == passes, take(phases, side), -1) for side in sides)
    agreed = np.where((before == after) | (before < 0) | (after < 0), np.maximum(before, after), -1)
    phases[:] = np.where(in_layer & (phases < 0), agreed, phases)


def _fill_exchange_phases(phases: np.ndarray, roles: np.ndarray, directions: np.ndarray) -> None:
    """Tokens go to the experts after a router, and gradients without one. Both return in the order that they went."""
    rows = np.flatnonzero(directions >= 0)
    begins = changes(directions[rows]) | changes(np.cumsum((roles >= CORE) & (roles != EXCHANGE))[rows])
    firsts = rows[begins]
    outbound, returning = (np.flatnonzero(directions[firsts] == direction) for direction in (TO_EXPERTS, FROM_EXPERTS))
    if not len(outbound):
        return
    found = np.full(len(firsts), -1)
    found[outbound] = np.where(np.diff(np.cumsum(roles == ROUTER)[firsts[outbound]], prepend=0) > 0, FORWARD, BACKWARD)
    returning = returning[returning > outbound[0]][: len(outbound)]
    found[returning] = found[outbound[: len(returning)]]
    phases[rows] = np.where(phases[rows] < 0, found[np.cumsum(begins) - 1], phases[rows])


def _count_layers(labels: Labels, roles: np.ndarray, directions: np.ndarray, passes: np.ndarray) -> None:
    """A layer begins with its attention. Forward counts up from 0 in each pass, and backward counts down to it."""
    is_core = (roles == CORE) & (labels.stage == ATTENTION)
    if not is_core.any():
        return
    # Without edges, only a change of phase ends a pass. A schedule that overlaps the two changes it in every layer.
    new_layer = changes(np.cumsum(np.isin(roles, (EXPERTS, ACTIVATION)))[is_core])
    layers_per_phase = np.bincount(np.cumsum(changes(labels.phase[is_core])), new_layer)[1:]
    if np.median(layers_per_phase) > 1:
        known, phase_changes = labels.in_layer_stage() & (labels.phase >= 0), np.zeros(len(roles), bool)
        phase_changes[known] = changes(labels.phase[known] >= BACKWARD)
        passes = passes + np.cumsum(phase_changes)
    for phase in (FORWARD, BACKWARD):
        rows = np.flatnonzero(labels.in_layer_stage() & (labels.phase == phase))
        rows = rows if phase == FORWARD else rows[::-1]
        new_pass = changes(passes[rows])
        new_run = new_pass | changes(labels.stage[rows] == ATTENTION)
        begins = new_run & _any_in_run(np.cumsum(new_run), is_core[rows])
        count = np.cumsum(begins)
        in_pass = count - (count - begins)[_previous(new_pass)] - 1
        labels.layer[rows] = in_pass // _overlapping_microbatches(roles[rows], directions[rows])


def _overlapping_microbatches(roles: np.ndarray, directions: np.ndarray) -> int:
    """Two take turns through each layer if attention runs while tokens are on their way to the experts."""
    sent_between = np.cumsum(
        changes(np.cumsum(roles == CORE)) & _any_in_run(np.cumsum(roles == CORE), directions == TO_EXPERTS)
    )
    served = np.flatnonzero((roles == EXPERTS) & changes(np.cumsum(roles == CORE) * (roles == EXPERTS)))
    senders = np.diff(np.unique(sent_between[served]))
    return 2 if len(senders) > 1 and np.median(senders) == 2 else 1


def _check_against_repeats(
    kernels: LaunchSequence, labels: Labels, roles: np.ndarray, passes: np.ndarray, stated_stages: np.ndarray
) -> None:
    """Where the landmarks give far fewer layers than the kernels repeat, what was inferred from them is withdrawn."""
    is_backward = (labels.phase >= BACKWARD) | (kernels.off_main & (kernels.backward & kernels.off_main).any())
    rows, is_core = np.flatnonzero(~kernels.communicates & (roles < EDGE)), roles == CORE
    if not (roles == GEMM).any() or not np.isin(roles, (CORE, ROTARY, ROUTER, EXPERTS, ACTIVATION)).any():
        return  # Other networks repeat too.
    groups = GroupBy(passes[rows], is_backward[rows])
    counted = groups.max(labels.layer[rows]) + 1
    is_suspect = (counted == 0) | (groups.sum(is_core[rows]) >= 4 * counted)
    is_suspect &= groups.sum(roles[rows] == NORM) >= 4 * np.maximum(counted, 1)
    is_norm = roles == NORM
    last_exchange = _previous(kernels.communicates & (kernels.directions >= 0))
    tokens_are_away = take(kernels.directions, last_exchange) == TO_EXPERTS
    group = np.full(len(roles), -1)
    group[rows] = groups.ids
    for of_pass in split_by(rows[is_suspect[groups.ids]], group):
        repeats = layers.by_repeats(kernels.names[of_pass], kernels.durations[of_pass], is_norm[of_pass])
        if repeats.max() + 1 >= 4 * max(counted[group[of_pass[0]]], 0.5):
            in_order = repeats.max() - repeats if is_backward[of_pass[0]] else repeats
            # A norm runs while tokens are with the experts only if microbatches overlap, and each repeats the layers.
            overlaps = 4 * tokens_are_away[of_pass].sum(where=is_norm[of_pass]) > is_norm[of_pass].sum()
            labels.layer[of_pass] = np.where((repeats >= 0) & ~overlaps, in_order, -1)
            unsure = of_pass[roles[of_pass] < CORE]
            labels.stage[unsure] = stated_stages[unsure]
