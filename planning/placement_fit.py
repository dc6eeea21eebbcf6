"""Fit placements to each layer's loads by every method that `placement` compares, within what the model allows."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from moescope.planning import packing, replicas, sglang
from moescope.planning.copies import forecast
from moescope.planning.errors import InputError

SWAP_EVALUATIONS = 500_000_000  # The budget of one search at an effort of 1: a few seconds.
HOME_SWAPS = 256  # Swaps tried when there are copies. More would overfit the scenarios.
LEAST_SCENARIOS, MOST_SCENARIOS = 512, 2048

Target = Literal["moescope", "sglang", "huggingface"]


@dataclass(frozen=True, slots=True)
class LayerLoads:
    batches: np.ndarray  # [batches, experts]
    weights: np.ndarray  # [batches]: how much each counts.
    chunks: np.ndarray  # [chunks, experts]: short runs of those batches' tokens. Only copies need them.

    def of(self, experts: slice) -> "LayerLoads":
        chunks = self.chunks[:, experts]
        return LayerLoads(self.batches[:, experts], self.weights, chunks[chunks.any(1)])


@dataclass(frozen=True, slots=True)
class PlacementFit:
    nodes: np.ndarray  # [ranks]
    spare: int = 0
    target: Target = "moescope"
    effort: float = 1.0
    # A router that limits a token to some groups limits it to some nodes, as long as each expert stays on its own.
    keep_nodes: bool = False
    group_size: int = 0  # If above 0, experts move only within groups of this many neighbours, and groups as wholes.

    def __call__(self, layers: list[LayerLoads]) -> dict[str, np.ndarray]:
        """For each method, [layers, ranks, slots] of expert ids."""
        fitted = self._node_by_node(layers) if self.keep_nodes else self._anywhere(layers, first_expert=0)
        if self.spare and self.target == "sglang":
            rounds = self._swap_rounds(len(layers), fitted["eplb"][0].size)
            scenarios = list(map(_scenarios, layers))
            fitted["with_copies"] = sglang.fit_replicas(scenarios, self.spare, self.nodes, rounds, self.keep_nodes)
        return fitted

    def _anywhere(self, layers: list[LayerLoads], first_expert: int) -> dict[str, np.ndarray]:
        """The loads' columns are the experts from `first_expert` on, and the result counts them from 0."""
        fitted = self._without_copies(layers, first_expert + np.arange(layers[0].batches.shape[1]))
        if self.spare:
            weighted = [layer.batches * layer.weights[:, None] for layer in layers]
            fitted["eplb"] = np.stack([packing.eplb(loads, len(self.nodes), self.spare) for loads in weighted])
        if self.spare and self.target == "moescope":
            rounds = int(self.effort * HOME_SWAPS)
            held = [replicas.for_best_split(_scenarios(layer), self.spare, self.nodes, rounds) for layer in layers]
            fitted["with_copies"] = np.stack(held)
        return fitted

    def _node_by_node(self, layers: list[LayerLoads]) -> dict[str, np.ndarray]:
        rank_size = layers[0].batches.shape[1] // len(self.nodes)
        by_node, first = [], 0
        for ranks in np.bincount(self.nodes):
            if self.spare > (ranks - 1) * rank_size:
                raise InputError(
                    f"--spare {self.spare}: this model's experts stay on their nodes, where other ranks hold only "
                    f"{(ranks - 1) * rank_size}. Ask for fewer, or say how many ranks a node has with --ranks-per-node."
                )
            experts = slice(first, first + ranks * rank_size)
            one_node = replace(self, nodes=np.zeros(ranks, int))
            fitted = one_node._anywhere([layer.of(experts) for layer in layers], first)
            by_node.append({method: held + first for method, held in fitted.items()})
            first = experts.stop
        return {method: np.concatenate([fitted[method] for fitted in by_node], 1) for method in by_node[0]}

    def _without_copies(self, layers: list[LayerLoads], experts: np.ndarray) -> dict[str, np.ndarray]:
        ranks, rank_size = len(self.nodes), len(experts) // len(self.nodes)
        loads, weights = [layer.batches for layer in layers], [layer.weights for layer in layers]
        unit, groups = 1, None
        if 0 < self.group_size < rank_size and rank_size % self.group_size == 0:  # Each rank holds whole groups.
            unit = self.group_size
            loads = [batches.reshape(len(batches), -1, unit).sum(2) for batches in loads]
        elif self.group_size:
            groups = experts // self.group_size
        weighted = [batches * weight[:, None] for batches, weight in zip(loads, weights, strict=True)]
        rounds = self._swap_rounds(len(layers), len(experts) // unit)
        fitted = {
            "by_mean": np.stack([packing.by_mean(batches, ranks, groups) for batches in weighted]),
            "by_covariance": packing.by_covariance(loads, weights, ranks, rounds, groups),
        }
        return {
            method: (held[..., None] * unit + np.arange(unit)).reshape(len(layers), ranks, rank_size)
            for method, held in fitted.items()
        }

    def _swap_rounds(self, layers: int, slots: int) -> int:
        return int(self.effort * min(40 * slots, max(SWAP_EVALUATIONS / (layers * slots**2), slots)))


def _scenarios(layer: LayerLoads) -> np.ndarray:
    count = np.clip(2 * max(len(layer.batches), len(layer.chunks)), LEAST_SCENARIOS, MOST_SCENARIOS)
    return forecast(layer.batches, layer.weights, layer.chunks, int(count))
