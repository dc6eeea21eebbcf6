"""Placements with replicas for SGLang: what its dispatch makes of one, how to fit one to that, and its file.

A sender uses the first replica on its own rank. Failing that it uses the first in its node, unless the node has them
all. Any other sender is tied to a replica drawn at start-up under `static` dispatch, the default, and draws one for
each token under `dynamic`. Every sender is taken to route an equal part of each batch.

`held` is [ranks, slots] of expert ids, and `nodes` [ranks].
"""

import json
from pathlib import Path

import numpy as np

from moescope.planning import packing
from moescope.planning.files import write_text
from moescope.planning.placement import Placement

DRAWS = 16  # Start-ups over which `static` dispatch is averaged.


def busiest_rank(loads: np.ndarray, held: np.ndarray, nodes: np.ndarray, dynamic: bool = False) -> np.ndarray:
    """[batches]: the busiest rank's expected assignments, given [batches, experts] loads."""
    ranks, random = len(held), np.random.default_rng(0)
    senders = np.zeros((1 if dynamic else DRAWS, loads.shape[1], ranks))  # For each expert, that use each rank.
    slots_of_expert = np.split(np.argsort(held, None, kind="stable"), np.bincount(held.ravel()).cumsum()[:-1])
    for expert, slots in enumerate(slots_of_expert):
        holders = slots // held.shape[1]
        if len(holders) == 1:
            senders[:, expert, holders[0]] = ranks
            continue
        nearest = np.full(ranks, -1)
        if len(set(nodes[holders])) > 1:
            for holder in holders[::-1]:
                nearest[nodes == nodes[holder]] = holder
        nearest[holders] = holders
        unbound, chances = (nearest < 0).sum(), np.bincount(holders, minlength=ranks) / len(holders)
        drawn = unbound * chances if dynamic else random.multinomial(unbound, chances, DRAWS)
        senders[:, expert] = np.bincount(nearest[nearest >= 0], minlength=ranks) + drawn
    return np.mean([(loads @ draw).max(1) for draw in senders], 0) / ranks


def fit_replicas(layers: list[np.ndarray], spare: int, nodes: np.ndarray, rounds: int, keep_nodes: bool) -> np.ndarray:
    """[layers, ranks, slots] for `static` dispatch, from each layer's scenarios: the better of two layouts.

    In the first, all of an expert's replicas are in one node. They can be many, but most senders draw one, so their
    parts vary. In the second they are in different nodes, and an expert that every node has gets exactly equal parts.
    With `keep_nodes`, no token goes to a node that it would not go to by default.
    """
    node_count, experts = int(nodes[-1]) + 1, layers[0].shape[1]
    node_spare = spare * len(nodes) // node_count
    means = [scenarios.mean(0) for scenarios in layers]
    default = np.arange(experts).reshape(node_count, -1)
    homes = [default] * len(layers) if keep_nodes else _pack(layers, node_count, rounds)
    layouts = [[_hottest_at_home(mean, home, node_spare) for mean, home in zip(means, homes, strict=True)]]
    if node_count > 1 and keep_nodes:
        layouts.append([_hottest_everywhere(mean, default, node_spare) for mean in means])
    elif node_spare * node_count <= experts * (node_count - 1):
        layouts.append([_deal_to_nodes(mean, node_spare * node_count, node_count) for mean in means])
    packed = [_onto_ranks(layers, on_nodes, len(nodes), rounds) for on_nodes in layouts]
    return np.stack(
        [
            min(options, key=lambda held: busiest_rank(scenarios.clip(0), held, nodes).sum())
            for scenarios, *options in zip(layers, *packed, strict=True)
        ]
    )


def _hottest_at_home(mean: np.ndarray, homes: np.ndarray, extra: int) -> np.ndarray:
    return np.array([_with_hottest(mean, ids, ids, extra) for ids in homes])


def _with_hottest(mean: np.ndarray, held: np.ndarray, candidates: np.ndarray, extra: int) -> np.ndarray:
    """A node's experts, and `extra` replicas of those candidates that have most load per replica."""
    counts = np.ones(len(candidates), int)
    for _ in range(extra):
        counts[(mean[candidates] / counts).argmax()] += 1
    return np.r_[held, candidates.repeat(counts - 1)]


def _hottest_everywhere(mean: np.ndarray, homes: np.ndarray, extra: int) -> np.ndarray:
    """[nodes, slots]: every node gets the hottest experts, whose tokens then stay in their senders' nodes."""
    home_node, everywhere = np.arange(len(mean)) // homes.shape[1], []
    free = np.full(len(homes), extra)
    for expert in np.argsort(-mean, kind="stable")[: homes.shape[1] - 1]:
        needed = np.arange(len(homes)) != home_node[expert]
        if (free >= needed).all():
            everywhere.append(expert)
            free -= needed
    return np.array(
        [
            _with_hottest(mean, np.union1d(ids, everywhere).astype(int), np.setdiff1d(ids, everywhere), left)
            for ids, left in zip(homes, free, strict=True)
        ]
    )


def _deal_to_nodes(mean: np.ndarray, extra: int, node_count: int) -> np.ndarray:
    """[nodes, slots]: `extra` replicas go to the experts with most load per replica, and each to the lightest nodes."""
    counts = np.ones(len(mean), int)
    for _ in range(extra):
        counts[np.where(counts < node_count, mean / counts, -np.inf).argmax()] += 1
    held: list[list[int]] = [[] for _ in range(node_count)]
    totals = np.zeros(node_count)
    # Those with replicas go first, to the emptiest nodes, so that every later one still finds enough nodes with room.
    for expert in np.lexsort((-mean, -counts)):
        filled = np.array(list(map(len, held)))
        crowding = filled if counts[expert] > 1 else filled == counts.sum() // node_count
        for node in np.lexsort((totals, crowding))[: counts[expert]]:
            held[node].append(expert)
            totals[node] += mean[expert] / counts[expert]
    return np.array(held)


def _onto_ranks(layers: list[np.ndarray], on_nodes: list[np.ndarray], ranks: int, rounds: int) -> np.ndarray:
    """[layers, ranks, slots], from each layer's [nodes, slots], as if an expert's replicas had equal parts."""
    shares = [
        scenarios[:, slots] / np.bincount(held.ravel())[slots]
        for scenarios, held in zip(layers, on_nodes, strict=True)
        for slots in held
    ]
    replicas = np.concatenate(on_nodes)
    packed_slots = _pack(shares, ranks // len(on_nodes[0]), rounds).reshape(replicas.shape)
    return np.take_along_axis(replicas, packed_slots, 1).reshape(len(layers), ranks, -1)


def _pack(layers: list[np.ndarray], bins: int, rounds: int) -> np.ndarray:
    weights = [np.ones(len(scenarios)) for scenarios in layers]
    return packing.by_covariance([scenarios.clip(0) for scenarios in layers], weights, bins, rounds)


def write_for_sglang(placement: Placement, path: str | Path, num_layers: int, num_experts: int) -> None:
    """Write what SGLang's --init-expert-location loads: a row for every layer, dense ones too, rank after rank.

    SGLang passes each key of the file on as an argument, so there can be no other, not even a format number.
    """
    slots = num_experts + placement.ep * placement.spare
    rows = [[slot % num_experts for slot in range(slots)] for _ in range(num_layers)]  # SGLang's own default.
    for layer, ranks in placement.layers.items():
        rows[layer] = [expert for held in ranks for expert in held]
    lines = ",\n".join(f"  {json.dumps(row)}" for row in rows)
    write_text(Path(path), f'{{"physical_to_logical_map": [\n{lines}\n]}}\n')
