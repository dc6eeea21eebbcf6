"""Propose a placement of experts and their copies that minimises the busiest rank's load on held-out batches."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from moescope.analysis.report import Note, Report, counted
from moescope.analysis.routing.holdout import hold_out, sample_chunks
from moescope.analysis.selection import ALL, Selection
from moescope.analysis.sources import layout
from moescope.analysis.sources.columns import split_by
from moescope.analysis.sources.dispatch import read_batches, served
from moescope.analysis.sources.source import Source
from moescope.planning import sglang
from moescope.planning.architecture import Architecture
from moescope.planning.copies import copy_bytes, ring
from moescope.planning.errors import CannotAnswer, InputError
from moescope.planning.placement import Placement
from moescope.planning.placement_fit import LayerLoads, PlacementFit, Target
from moescope.planning.split import best_split, even_split, home_ranks

WORTHWHILE = 0.02  # A smaller gain in the experts' time is lost in the noise of a step.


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
    split: Literal["best", "even", "static", "dynamic"] = "best"  # Of an expert's tokens among its copies.

    def busiest_rank(self, loads: list[np.ndarray], nodes: np.ndarray) -> np.ndarray:
        """Its load in each batch of each layer in turn."""
        layers = zip(loads, self.held, strict=True)
        if self.split in ("static", "dynamic"):
            return np.concatenate([sglang.busiest_rank(*layer, nodes, self.split == "dynamic") for layer in layers])
        split = best_split if self.split == "best" else even_split
        return np.concatenate([split(*layer).max(1) for layer in layers])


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
    groups: int | None = None,
) -> Proposal:
    """Fit on some of the batches and score on the rest, beside the baselines. Then fit on all of them.

    Each rank also holds `spare` copies. `model` gives their size, where the source does not. `groups` is for a model
    that is to be renumbered: its router's groups of experts, which must stay whole.
    """
    experts = layout.sizes(source).experts
    spans = layout.placements(source, ep)
    # A renumbered model runs under the default placement, whatever the recorded run had.
    in_force = Placement(ep) if target == "huggingface" else spans[-1][2]
    _check(ep, spare, experts, model)
    batches = read_batches(source, where, pool, or_steps=True)
    layers = np.unique(batches.keys["layer"]).tolist()
    folds, weights, held_out_note = hold_out(batches)
    if not folds and not spare and source.has("routing"):
        raise CannotAnswer(f"{source.path} has a layer with one batch, so none can be held out. Record or select more.")
    nodes = np.arange(ep) // layout.ranks_per_node(source, ranks_per_node)
    if target == "sglang" and len(set(np.bincount(nodes))) > 1:
        raise InputError(Note(f"ep = {ep} does not fill whole nodes.", "ranks-per-node", "Give a node's size with {}."))
    keep_nodes = bool(nodes[-1]) and (groups > 1 if groups else layout.limits_groups(source, model))
    group_size = experts // groups if groups and groups > 1 else 0
    fit = PlacementFit(nodes, spare, target, effort, keep_nodes, group_size)
    chunks = sample_chunks(source, where, batches) if spare else None
    chunk_loads, chunk_batch = chunks or (batches.loads[:0], np.zeros(0, int))
    ran_with_copies = batches.by_copies is not None and layout.is_as_run(source, spans) and target != "huggingface"
    baseline = "current" if in_force.layers or ran_with_copies else "default"
    proposed = "with_copies" if spare else "by_covariance"

    def candidates(seen: np.ndarray) -> dict[str, _Candidate]:
        fixed = {"default": Placement(ep), baseline: in_force}
        held = {name: np.array([fixed[name].held(layer, experts) for layer in layers]) for name in fixed}
        loads = [
            LayerLoads(batches.loads[rows], weights[rows], chunk_loads[np.isin(chunk_batch, rows)])
            for rows in split_by(np.flatnonzero(seen), batches.keys["layer"])
        ]
        return _with_splits(held | fit(loads), target)

    def peaks(tried: dict[str, _Candidate], scored: np.ndarray) -> dict[str, np.ndarray]:
        """The busiest rank's load in each scored batch, and under "mean" the mean rank's."""
        layer_rows = split_by(np.flatnonzero(scored), batches.keys["layer"])
        loads = [batches.loads[rows] for rows in layer_rows]
        found = {name: candidate.busiest_rank(loads, nodes) for name, candidate in tried.items()}
        found["mean"] = batches.loads.sum(1)[scored] / ep
        if ran_with_copies:
            found["current"] = served(batches, spans, as_run=True).max(1)[scored]
        # Each batch is summed over the layers. They see the same tokens, so they are no independent evidence.
        place_in_layer = np.concatenate([np.arange(len(rows)) for rows in layer_rows])
        return {name: np.bincount(place_in_layer, values) for name, values in found.items()}

    source.progress(f"Placing {experts} experts on {ep} ranks in {counted(len(layers), 'layer')}.")
    by_fold = [peaks(candidates(seen), ~seen) for seen in folds]
    everything = np.ones(len(batches.loads), bool)
    final = candidates(everything)
    fitted = peaks(final, everything)
    scores = {name: np.concatenate([fold[name] for fold in by_fold]) for name in fitted} if folds else fitted
    imbalance = {name: scores[name].sum() / scores["mean"].sum() for name in final}
    rows: list[dict[str, Any]] = [
        {
            "placement": name,
            "held_out_imbalance": imbalance[name] if folds else None,
            "fitted_imbalance": fitted[name].sum() / fitted["mean"].sum(),
            "gain_pct": 100 * (1 - imbalance[name] / imbalance[baseline]),
        }
        for name in final
    ]
    saved = (scores[baseline] - scores[proposed]) / scores[baseline].sum()
    gain, noise = float(saved.sum()), float(2 * saved.std() * np.sqrt(len(saved))) if folds else None
    worthwhile = gain > max(WORTHWHILE, noise or 0)
    scope = "" if where.layer is None else f" in the {counted(len(layers), 'selected layer')}, which may not be all"
    scored_on = "unseen batches" if folds else "these counts"
    headline = (
        f"At ep {ep}, the fitted placement takes rank imbalance from {imbalance[baseline]:.3f} to "
        f"{imbalance[proposed]:.3f} on {scored_on}{scope}."
    )
    verdict = (
        f"{'Worth' if worthwhile else 'Not worth'} applying{scope}: on {scored_on}, {proposed} takes {gain:.1%}"
        f"{'' if noise is None else f' ± {noise:.1%}'} off the busiest rank's load under the {baseline} placement."
    )
    notes = [verdict, *_limits(fit), held_out_note]
    if spare:
        costs, cost_notes = _costs(source, model, final, experts, fit)
        rows = [row | costs[row["placement"]] for row in rows]
        notes += cost_notes
    table = pa.Table.from_pylist(rows)
    typed = [field.with_type(pa.float64()) if field.type == pa.null() else field for field in table.schema]
    report = source.answer(table.cast(pa.schema(typed)), [*notes, *batches.notes], headline=headline)
    placement = _as_placement(final[proposed].held, layers, in_force, fit)
    return Proposal(report, placement, worthwhile, proposed, verdict, gain, noise)


def _check(ep: int, spare: int, experts: int, model: Architecture | None) -> None:
    if ep < 2:
        raise InputError(f"--ep {ep} leaves nothing to place. Name the size of an expert-parallel group, 2 or more.")
    if not 0 <= spare <= (elsewhere := experts - experts // ep):
        raise InputError(f"--spare {spare}: at ep {ep} other ranks hold {elsewhere} experts. Use 0 to {elsewhere}.")
    if model and model.num_experts != experts:
        raise InputError(f"--model has {model.num_experts} experts, and the source {experts}. Name its model.")


def _with_splits(held: dict[str, np.ndarray], target: Target) -> dict[str, _Candidate]:
    """The report's rows. Those with copies are scored as the program that loads them would split their tokens."""
    rows = {name: _Candidate(ranks) for name, ranks in held.items() if name not in ("eplb", "with_copies")}
    if "eplb" in held and target == "sglang":
        rows["eplb"] = _Candidate(held["eplb"], "static")
        rows["with_copies"] = _Candidate(held["with_copies"], "static")
        rows["with_copies_dynamic"] = _Candidate(held["with_copies"], "dynamic")
    elif "eplb" in held:
        rows["eplb"] = _Candidate(held["eplb"], "even")
        rows["eplb_best_split"] = _Candidate(held["eplb"])
        rows["with_copies"] = _Candidate(held["with_copies"])
    return rows


def _limits(fit: PlacementFit) -> list[str]:
    notes = []
    if fit.group_size:
        notes.append(f"The router's groups of {fit.group_size} experts stay whole, which limits the gain.")
    if fit.keep_nodes:
        notes.append("Each expert stays on its node, since the router's groups limit the traffic between nodes.")
    if fit.spare and fit.target == "moescope":
        return [*notes, "The trainer starts with these copies, and chooses others as routing drifts."]
    return [*notes, "The gain holds for text like this. Another mix of domains needs another placement."]


def _costs(
    source: Source, model: Architecture | None, candidates: dict[str, _Candidate], experts: int, fit: PlacementFit
) -> tuple[dict[str, dict[str, Any]], list[str]]:
    """Each row's columns for its copies, and notes that explain them."""
    config, trains = source.config, fit.target == "moescope"
    arch = model or (config.model if config else None)
    weights, gradient = copy_bytes(arch, config.train.precision if config else "bf16") if arch else (0, 0)
    stages = config.mesh.pp if config and trains else 1
    columns = {}
    for name, candidate in candidates.items():
        layers, ranks, slots = candidate.held.shape
        spare = slots - experts // ranks
        megabytes = spare * -(-layers // stages) * (weights + (gradient if trains else 0)) / 1e6
        away = [(fit.nodes[home_ranks(held)[held]] != fit.nodes[:, None]).sum() for held in candidate.held]
        columns[name] = {
            "spare": spare,
            "split": candidate.split if spare else None,
            "more_experts_pct": 100 * spare * ranks / experts,
            "memory_mb": megabytes if arch else None,
            "traffic_mb": (megabytes if trains else 0.0) if arch else None,
            "cross_node_pct": float(100 * np.mean(away) / (spare * ranks)) if spare else None,
        }
    notes = [] if trains else ["`static` is SGLang's default dispatch. The other is --ep-dispatch-algorithm dynamic."]
    if not arch:
        notes.append(Note("The experts' size is not known, so there are no megabytes.", "model", "Give it with {}."))
    return columns, notes


def _as_placement(held: np.ndarray, layers: list[int], in_force: Placement, fit: PlacementFit) -> Placement:
    """Layers that were not selected keep their homes, and get copies round a ring."""
    size = held.shape[2] - fit.spare
    placed = {}
    for layer, homes in in_force.layers.items():
        copies = ring(np.array(homes), fit.spare, fit.nodes, np.zeros(size * len(fit.nodes)))
        placed[layer] = np.hstack([homes, copies]).tolist()
    for layer, ranks in zip(layers, held, strict=True):
        if fit.spare and fit.target == "moescope":
            placed[layer] = np.hstack([np.sort(ranks[:, :size]), ranks[:, size:]]).tolist()
        elif fit.spare or fit.group_size:  # Which rank is which matters.
            placed[layer] = np.sort(ranks).tolist()
        else:
            placed[layer] = sorted(np.sort(ranks).tolist())
    return Placement(len(fit.nodes), placed, fit.spare)
