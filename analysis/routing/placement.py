"""Propose a placement of experts and their copies that minimises the busiest rank's load on held-out batches."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from moescope.analysis.report import Report
from moescope.analysis.routing import layout, packing, replica_placement
from moescope.analysis.routing.dispatch import read_batches, served
from moescope.analysis.routing.holdout import MAX_CHUNKS, LayerBatches, TokenChunks, hold_out, sample_chunks
from moescope.analysis.selection import ALL, Selection
from moescope.analysis.sources.source import Source
from moescope.planning.architecture import Architecture
from moescope.planning.copies import copy_bytes, forecast, ring
from moescope.planning.errors import CannotAnswer, InputError
from moescope.planning.placement import Placement
from moescope.planning.split import best_split, even_split, home_ranks

WORTHWHILE = 0.02  # A smaller gain in the experts' time is lost in the noise of a step.
SWAP_EVALUATIONS = 500_000_000  # The budget of one search at an effort of 1: a few seconds.
HOME_SWAPS = 256  # Swaps tried when there are copies. More would overfit the scenarios.

Target = Literal["moescope", "sglang"]


@dataclass(frozen=True, slots=True)
class Proposal:
    report: Report
    placement: Placement  # Fitted on all the batches.
    worthwhile: bool
    name: str  # The report's row for `placement`.
    verdict: str  # The report's first note.
    gain: float  # The share of the busiest rank's load that it takes off, on held-out batches if there are any.
    noise: float | None  # Two standard errors of that. None if nothing could be held out.


@dataclass(frozen=True, slots=True)
class _Candidate:
    held: np.ndarray  # [layers, ranks, slots]
    split: Callable[[np.ndarray, np.ndarray], np.ndarray] = best_split


def propose(
    source: Source,
    where: Selection = ALL,
    ep: int = 8,
    pool: int = 1,
    effort: float = 1.0,
    spare: int = 0,
    target: Target = "moescope",
    ranks_per_node: int | None = None,
    model: Architecture | None = None,
) -> Proposal:
    """Fit on some of the batches and score on the rest, beside the baselines. Then fit on all of them.

    Each rank also holds `spare` copies. `model` gives their size, where the source does not.
    """
    experts = layout.sizes(source).experts
    spans = layout.placements(source, ep)
    in_force = spans[-1][2]
    _check(ep, spare, experts, model)
    batches = read_batches(source, where, pool, or_steps=True)
    layers, held_out_note = hold_out(batches)
    if not layers[0].folds and not spare and source.has("routing"):
        raise CannotAnswer(f"{source.path} has a layer with one batch, so none can be held out. Record or select more.")
    nodes = np.arange(ep) // layout.ranks_per_node(source, ranks_per_node)
    if target == "sglang" and len(set(np.bincount(nodes))) > 1:
        raise InputError(f"--ep {ep} does not fill whole nodes. Say how many ranks one holds with --ranks-per-node.")
    chunks = sample_chunks(source, where, batches) if spare else None
    ran_with_copies = batches.by_copies is not None and layout.is_as_run(source, spans)
    baseline = "current" if in_force.layers or ran_with_copies else "default"
    proposed = "with_copies" if spare else "by_covariance"

    def fit(seen: list[np.ndarray]) -> dict[str, _Candidate]:
        fixed = {"default": Placement(ep), baseline: in_force}
        candidates = {
            name: _Candidate(np.array([placement.held(layer.layer, experts) for layer in layers]))
            for name, placement in fixed.items()
        }
        candidates |= _without_copies(layers, seen, ep, effort)
        return candidates | (_with_copies(layers, seen, chunks, spare, nodes, target, effort) if chunks else {})

    def peaks(candidates: dict[str, _Candidate], scored: list[np.ndarray]) -> dict[str, np.ndarray]:
        """The busiest rank's load in each scored batch, and under "mean" the mean rank's, summed over layers."""
        loads = [layer.loads[rows] for layer, rows in zip(layers, scored, strict=True)]
        by_layer = {"mean": [batch_loads.sum(1) / ep for batch_loads in loads]}
        for name, candidate in candidates.items():
            by_layer[name] = [candidate.split(*pair).max(1) for pair in zip(loads, candidate.held, strict=True)]
        if ran_with_copies:
            recorded = served(batches, spans, as_run=True).max(1)
            by_layer["current"] = [recorded[layer.rows][rows] for layer, rows in zip(layers, scored, strict=True)]
        return {name: _over_layers(values) for name, values in by_layer.items()}

    source.progress(f"Placing {experts} experts on {ep} ranks in {len(layers)} layer(s).")
    folds = [list(fold) for fold in zip(*(layer.folds for layer in layers), strict=True)]
    by_fold = [peaks(fit(fold), [~rows for rows in fold]) for fold in folds]
    everything = [np.ones(len(layer.loads), bool) for layer in layers]
    final = fit(everything)
    fitted = peaks(final, everything)
    scores = {name: np.concatenate([fold[name] for fold in by_fold]) for name in fitted} if folds else fitted
    rows: list[dict[str, Any]] = [
        {
            "placement": name,
            "held_out_imbalance": scores[name].sum() / scores["mean"].sum() if folds else None,
            "fitted_imbalance": fitted[name].sum() / fitted["mean"].sum(),
            "gain_pct": 100 * (1 - scores[name].sum() / scores[baseline].sum()),
        }
        for name in final
    ]
    saved = (scores[baseline] - scores[proposed]) / scores[baseline].sum()
    gain, noise = float(saved.sum()), float(2 * saved.std() * np.sqrt(len(saved))) if folds else None
    worthwhile = gain > max(WORTHWHILE, noise or 0)
    margin = "" if noise is None else f" ± {noise:.1%}"
    verdict = (
        f"{'Worth' if worthwhile else 'Not worth'} applying{_scope(where, len(layers))}: on "
        f"{'unseen batches' if folds else 'these counts'}, {proposed} takes {gain:.1%}{margin} off the busiest "
        f"rank's load under the {baseline} placement."
    )
    notes = [verdict, held_out_note]
    if spare:
        costs, cost_notes = _costs(source, model, final, experts, nodes, target)
        rows = [row | costs[row["placement"]] for row in rows]
        notes += cost_notes
    if spare and target == "moescope":
        notes.append("The trainer keeps these homes. It starts with these copies, and chooses again as routing drifts.")
    else:
        notes.append("The gain holds for text like this. Another mix of domains needs another placement.")
    table = pa.Table.from_pylist(rows)
    typed = [field.with_type(pa.float64()) if field.type == pa.null() else field for field in table.schema]
    placement = _as_placement(final[proposed].held, layers, in_force, spare, nodes, target)
    report = source.answer(table.cast(pa.schema(typed)), [*notes, *batches.notes])
    return Proposal(report, placement, worthwhile, proposed, verdict, gain, noise)


def _check(ep: int, spare: int, experts: int, model: Architecture | None) -> None:
    if ep < 2:
        raise InputError(f"--ep {ep} leaves nothing to place. Name the size of an expert-parallel group, 2 or more.")
    if not 0 <= spare <= (elsewhere := experts - experts // ep):
        raise InputError(f"--spare {spare}: at ep {ep} other ranks hold {elsewhere} experts. Use 0 to {elsewhere}.")
    if model and model.num_experts != experts:
        raise InputError(
            f"--model has {model.num_experts} experts per layer, and the source {experts}. Name its model."
        )


def _without_copies(
    layers: list[LayerBatches], seen: list[np.ndarray], ep: int, effort: float
) -> dict[str, _Candidate]:
    experts = layers[0].loads.shape[1]
    batches = [(layer.loads[rows], layer.weights[rows]) for layer, rows in zip(layers, seen, strict=True)]
    by_mean = np.stack([packing.by_mean(loads * weights[:, None], ep) for loads, weights in batches])
    moments = np.stack([packing.moments(loads, weights) for loads, weights in batches])
    by_covariance = packing.swap(moments, by_mean, _swap_rounds(len(layers), experts, effort))
    return {"by_mean": _Candidate(by_mean), "by_covariance": _Candidate(by_covariance)}


def _with_copies(
    layers: list[LayerBatches],
    seen: list[np.ndarray],
    chunks: TokenChunks,
    spare: int,
    nodes: np.ndarray,
    target: Target,
    effort: float,
) -> dict[str, _Candidate]:
    eplb, scenarios = [], []
    for layer, rows in zip(layers, seen, strict=True):
        loads, weights, bursts = layer.loads[rows], layer.weights[rows], chunks.within(layer, rows)
        eplb.append(packing.eplb(loads * weights[:, None], len(nodes), spare))
        count = 2 * int(np.clip(max(len(loads), len(bursts)), MAX_CHUNKS // 8, MAX_CHUNKS // 2))
        scenarios.append(forecast(loads, weights, bursts, count))
    candidates = {"eplb": _Candidate(np.stack(eplb), even_split), "eplb_best_split": _Candidate(np.stack(eplb))}
    if target == "sglang":
        rounds = _swap_rounds(len(layers), eplb[0].size, effort)
        proposed = _Candidate(replica_placement.for_even_split(scenarios, spare, nodes, rounds), even_split)
    else:
        rounds = int(effort * HOME_SWAPS)
        proposed = _Candidate(
            np.stack([replica_placement.for_best_split(layer, spare, nodes, rounds) for layer in scenarios])
        )
    return candidates | {"with_copies": proposed}


def _swap_rounds(layers: int, slots: int, effort: float) -> int:
    return int(effort * min(40 * slots, max(SWAP_EVALUATIONS / (layers * slots**2), slots)))


def _over_layers(peaks: list[np.ndarray]) -> np.ndarray:
    """Sum each batch over the layers. They see the same tokens, so they are no independent evidence."""
    total = np.zeros(max(map(len, peaks)))
    for layer_peaks in peaks:
        total[: len(layer_peaks)] += layer_peaks
    return total


def _scope(where: Selection, layers: int) -> str:
    """So that a verdict on some layers is not taken for one on the model."""
    return f" in the {layers} selected layer(s), which may not be all" if where.layer is not None else ""


def _costs(
    source: Source,
    model: Architecture | None,
    candidates: dict[str, _Candidate],
    experts: int,
    nodes: np.ndarray,
    target: Target,
) -> tuple[dict[str, dict[str, Any]], list[str]]:
    """Each row's columns for its copies, and notes that explain them."""
    config = source.config
    arch = model or (config.model if config else None)
    weights, gradient = copy_bytes(arch, config.train.precision if config else "bf16") if arch else (0, 0)
    trains = target == "moescope"
    stages = config.mesh.pp if config and trains else 1
    columns = {}
    for name, candidate in candidates.items():
        layers, ranks, slots = candidate.held.shape
        spare = slots - experts // ranks
        megabytes = spare * -(-layers // stages) * (weights + (gradient if trains else 0)) / 1e6
        away = [(nodes[home_ranks(held)[held]] != nodes[:, None]).sum() for held in candidate.held]
        columns[name] = {
            "spare": spare,
            "split": None if not spare else "best" if candidate.split is best_split else "even",
            "more_experts_pct": 100 * spare * ranks / experts,
            "memory_mb": megabytes if arch else None,
            "traffic_mb": (megabytes if trains else 0.0) if arch else None,
            "cross_node_pct": float(100 * np.mean(away) / (spare * ranks)) if spare else None,
        }
    if trains:
        notes = [
            "Costs are a rank's, over its layers. A copy is weights and an fp32 gradient, with no optimizer state. "
            "Once per step its weights come from its home and its gradient goes back: that is traffic_mb."
        ]
    else:
        notes = ["The split is even under --ep-dispatch-algorithm dynamic. Memory is a rank's, before quantising."]
    if not arch:
        notes.append("The experts' size is not known, so there are no megabytes. Name the model with --model.")
    return columns, notes


def _as_placement(
    held: np.ndarray, layers: list[LayerBatches], in_force: Placement, spare: int, nodes: np.ndarray, target: Target
) -> Placement:
    """Layers that were not selected keep their homes, and get copies round a ring."""
    size = held.shape[2] - spare
    placed = {}
    for layer, homes in in_force.layers.items():
        copies = ring(np.array(homes), spare, nodes, np.zeros(size * len(nodes)))
        placed[layer] = np.hstack([homes, copies]).tolist()
    for fitted, ranks in zip(layers, held, strict=True):
        if spare and target == "moescope":
            placed[fitted.layer] = np.hstack([np.sort(ranks[:, :size]), ranks[:, size:]]).tolist()
        else:
            placed[fitted.layer] = np.sort(ranks).tolist() if spare else sorted(np.sort(ranks).tolist())
    return Placement(len(nodes), placed, spare)
