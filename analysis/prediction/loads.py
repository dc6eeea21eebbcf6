"""How many assignments each rank would serve, if the measured routing met another mesh or placement."""

import numpy as np

from moescope.analysis.selection import Selection, spans_text
from moescope.analysis.sources import dispatch, layout
from moescope.analysis.sources.source import Source
from moescope.planning.config import Config
from moescope.planning.copies import choose_copies, forecast
from moescope.planning.errors import CannotAnswer
from moescope.planning.placement import Placement
from moescope.planning.split import best_split

MOST_SPARES = 4  # That are advised.
ENOUGH = 0.75  # The share of the imbalance that the advised copies should remove.
LAYERS_TRIED = 4


def served(
    source: Source, steps: list[int], placement: Placement | None, spare: int | None = None
) -> tuple[dispatch.Batches, np.ndarray]:
    """The batches of one job's steps, and [batches, ep] what each rank would serve.

    That is under a placement, by default the run's, with so many spare experts chosen as the trainer would choose them.
    """
    batches = dispatch.read_batches(source, Selection(step=spans_text(steps)), every_step=True)
    placement = placement or _in_force(source, steps[0])
    spare, node = placement.spare if spare is None else spare, layout.ranks_per_node(source, None)
    first = dispatch.starts(batches.keys["layer"])
    by_layer = [
        _with_copies(loads, placement, layer, spare, node)
        for layer, loads in zip(batches.keys["layer"][first].tolist(), np.split(batches.loads, first[1:]), strict=True)
    ]
    return batches, np.concatenate(by_layer)


def _in_force(source: Source, step: int) -> Placement:
    for first, last, placement in layout.placements(source, None):
        if first <= step <= last:
            return placement
    raise CannotAnswer(f"{source.path} does not say which rank held which expert.")


def fewest_spares(source: Source, steps: list[int]) -> tuple[int, float]:
    """The spare experts that remove most of these steps' imbalance, and the share of it that they remove.

    They are tried on a few layers. (0, 0.0) says that no more than the run had would help.
    """
    config = source.config
    if config is None or config.mesh.ep == 1:
        return 0, 0.0
    layers = config.model.moe_layers[:: -(-len(config.model.moe_layers) // LAYERS_TRIED)]
    where = Selection(step=",".join(map(str, steps)), layer=",".join(map(str, layers)))
    batches, spans = dispatch.read_batches(source, where, every_step=True), layout.placements(source, None)
    placement = _in_force(source, steps[0])
    as_run = dispatch.served(batches, spans, as_run=True)
    even = as_run.sum() / placement.ep
    excess, best = as_run.max(1).sum() - even, (0, 0.0)
    experts, node = batches.loads.shape[1], layout.ranks_per_node(source, None)
    for spare in range(config.parallel.spare_experts + 1, min(MOST_SPARES, experts - experts // placement.ep) + 1):
        peaks = 0
        for layer in np.unique(batches.keys["layer"]).tolist():
            loads = batches.loads[batches.keys["layer"] == layer]
            peaks += _with_copies(loads, placement, layer, spare, node).max(1).sum()
        removed = float(1 - (peaks - even) / excess) if excess > 0 else 0.0
        if removed > best[1] + 0.05:
            best = spare, removed
        if removed >= ENOUGH:
            break
    return best


def _with_copies(loads: np.ndarray, placement: Placement, layer: int, spare: int, ranks_per_node: int) -> np.ndarray:
    """[batches, ep]: what each rank serves under the placement's homes, with copies chosen for these loads."""
    held = np.array(placement.experts(layer, loads.shape[1]))
    if spare:
        nodes = np.arange(placement.ep) // ranks_per_node
        held = np.hstack([held, choose_copies(forecast(loads), held, spare, nodes)])
    return best_split(loads, held)


def read_counts(source: Source, config: Config, steps: list[int]) -> np.ndarray:
    """[layers, steps, microbatches, experts], with all ranks' microbatches in the order of the global batch."""
    mesh, arch = config.mesh, config.model
    source.require("dispatch", "set record.timing_every above 0")
    rows = source.query(
        "dispatch", """
        SELECT layer, list_position($steps, step) - 1 AS turn,
               (microbatch * $dp + rank // ($ep * $cp) % $dp) * $ep + rank % $ep AS place, expert,
               sum(assignments)::INT AS assignments
        FROM dispatch WHERE step IN (SELECT unnest($steps)) AND expert < $experts GROUP BY ALL""",
        steps=steps, dp=mesh.dp, cp=mesh.cp, ep=mesh.ep, experts=arch.num_experts,
    )  # fmt: skip
    counts = np.zeros((arch.num_layers, len(steps), config.microbatches * mesh.data_ranks, arch.num_experts), np.int32)
    *index, assignments = (column.to_numpy() for column in rows.columns)
    counts[tuple(index)] = assignments
    return counts


def surplus(counts: np.ndarray, measured: Config, config: Config, placement: Placement, layer: int) -> np.ndarray:
    """[microbatches, steps, ranks]: what each rank serves above its ep group's mean.

    A batch that is smaller than the measured ones takes its share of one, and a longer step begins again.
    """
    mesh, (steps, recorded, experts) = config.mesh, counts[layer].shape
    so_far = counts[layer].cumsum(axis=1) - counts[layer]
    edges = np.arange(config.microbatches * mesh.dp + 1) * mesh.ep * config.train.micro_batch
    whole, part = np.divmod(edges, measured.train.micro_batch)
    laps, at = np.divmod(whole, recorded)
    share = (part / measured.train.micro_batch)[:, None]
    totals = counts[layer].sum(axis=1, keepdims=True)
    loads = np.diff(laps[:, None] * totals + so_far[:, at] + share * counts[layer][:, at], axis=1).reshape(-1, experts)
    if spare := config.parallel.spare_experts or placement.spare:
        loads = np.rint(loads)
    by_rank = _with_copies(loads, placement, layer, spare, layout.USUAL_NODE)
    by_rank = by_rank * (config.train.seq_len / measured.train.seq_len / mesh.cp)
    above = (by_rank - by_rank.mean(axis=1, keepdims=True)).reshape(steps, config.microbatches, mesh.dp, 1, mesh.ep)
    return above.repeat(mesh.cp, axis=3).reshape(steps, config.microbatches, -1).swapaxes(0, 1)
