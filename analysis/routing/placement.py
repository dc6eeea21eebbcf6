"""Where to put experts, so that the busiest rank of a batch that has not been seen is least busy."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from moescope.analysis.report import Report
from moescope.analysis.routing import layout, packing
from moescope.analysis.routing.batches import rank_loads, read_batches, starts
from moescope.analysis.selection import ALL, Selection
from moescope.analysis.sources.source import Source
from moescope.planning.errors import CannotAnswer, InputError
from moescope.planning.placement import Placement

WORTHWHILE = 0.02  # A smaller gain in the experts' time is lost in the noise of a step.
LEAST_STEPS = 4  # With this many, what is held out is the future.
SWAPS_WEIGHED = 500_000_000  # In one search, at an effort of 1: a few seconds.


@dataclass(frozen=True, slots=True)
class Proposal:
    report: Report
    placement: Placement  # Fitted on all the batches.
    worthwhile: bool


def propose(source: Source, where: Selection = ALL, ep: int = 8, pool: int = 1, effort: float = 1.0) -> Proposal:
    """Fit on some of the batches and score on the rest, beside the baselines. Then fit on all of them."""
    experts = layout.sizes(source).experts
    in_force = layout.placements(source, ep)[-1][2]
    if ep < 2:
        raise InputError(f"--ep {ep} leaves nothing to place. Name the size of an expert-parallel group, 2 or more.")
    batches = read_batches(source, where, pool)
    first = starts(batches.keys["layer"])
    layers = batches.keys["layer"][first].tolist()
    loads, steps = np.split(batches.loads, first[1:]), np.split(batches.keys["step"], first[1:])
    if min(map(len, loads)) < 2:
        raise CannotAnswer(f"{source.path} has a layer with one batch, so none can be held out. Record or select more.")
    if in_time := all(len(np.unique(each)) >= LEAST_STEPS for each in steps):
        # Routers drift, so the recent steps count most, and the test is the next stretch of training.
        recency = [np.unique(each, return_inverse=True)[1] + 1.0 for each in steps]
        folds = [[each <= each[-1] * 0.75 for each in recency]]
        weights = [each**2 for each in recency]
    else:
        folds = [[np.arange(len(each)) % 2 == half for each in loads] for half in (0, 1)]
        weights = [np.ones(len(each)) for each in loads]

    def fit(chosen: list[np.ndarray]) -> dict[str, np.ndarray]:
        seen = [(each[rows], weight[rows]) for each, weight, rows in zip(loads, weights, chosen, strict=True)]
        packings = {"default": np.array([Placement(ep).experts(layer, experts) for layer in layers])}
        if in_force.layers:
            packings["current"] = np.array([in_force.experts(layer, experts) for layer in layers])
        packings["by_mean"] = np.stack([packing.by_mean(each * weight[:, None], ep) for each, weight in seen])
        rounds = int(effort * min(40 * experts, max(SWAPS_WEIGHED / (len(layers) * experts**2), experts)))
        moments = np.stack([packing.moments(each, weight) for each, weight in seen])
        return packings | {"by_covariance": packing.swap(moments, packings["by_mean"], rounds)}

    def peaks(packed: np.ndarray, chosen: list[np.ndarray]) -> list[np.ndarray]:
        return [rank_loads(each[rows], held).max(1) for each, held, rows in zip(loads, packed, chosen, strict=True)]

    source.progress(f"Placing {experts} experts on {ep} ranks in {len(layers)} layer(s).")
    unseen: dict[str, list[np.ndarray]] = {}
    held_out_mean = 0.0
    for fold in folds:
        rest = [~rows for rows in fold]
        held_out_mean += sum(each[rows].sum() for each, rows in zip(loads, rest, strict=True)) / ep
        for name, packed in fit(fold).items():
            unseen.setdefault(name, []).append(_over_layers(peaks(packed, rest)))
    everything = [np.ones(len(each), bool) for each in loads]
    final = fit(everything)
    scores = {name: np.concatenate(each) for name, each in unseen.items()}
    baseline = "current" if in_force.layers else "default"
    rows = [
        {
            "placement": name,
            "held_out_imbalance": scores[name].sum() / held_out_mean,
            "fitted_imbalance": _over_layers(peaks(packed, everything)).sum() / (sum(map(np.sum, loads)) / ep),
            "gain_pct": 100 * (1 - scores[name].sum() / scores[baseline].sum()),
        }
        for name, packed in final.items()
    ]
    saved = scores[baseline] - scores["by_covariance"]
    gain, noise = np.array([saved.sum(), 2 * saved.std() * np.sqrt(len(saved))]) / scores[baseline].sum()
    worthwhile = bool(gain > max(WORTHWHILE, noise))
    verdict = f"on unseen batches, by_covariance takes {gain:.1%} ± {noise:.1%} off the busiest rank's load under the "
    notes = [
        f"{'Worth' if worthwhile else 'Not worth'} applying: {verdict}{baseline} placement.",
        "Held out: the last quarter of the steps." if in_time else "Held out: every other batch, then the rest.",
        "The gain holds for text like this. Another mix of domains needs another placement.",
    ]
    chosen = {layer: sorted(np.sort(held).tolist()) for layer, held in zip(layers, final["by_covariance"], strict=True)}
    report = source.answer(pa.Table.from_pylist(rows), [*notes, *batches.notes])
    return Proposal(report, Placement(ep, in_force.layers | chosen), worthwhile)


def _over_layers(peaks: list[np.ndarray]) -> np.ndarray:
    """Sum each batch over the layers. They see the same tokens, so they are no independent evidence."""
    total = np.zeros(max(map(len, peaks)))
    for each in peaks:
        total[: len(each)] += each
    return total
