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
    return batches, _by_rank(source, batches, placement, placement.spare if spare is None else spare)


def _by_rank(source: Source, batches: dispatch.Batches, placement: Placement, spare: int) -> np.ndarray:
    layer, node = batches.keys["layer"], layout.ranks_per_node(source, None)
    layers = np.unique(layer).tolist()
    return np.concatenate([_with_copies(batches.loads[layer == of], placement, of, spare, node) for of in layers])


def _in_force(source: Source, step: int) -> Placement:
    for first, last, placement in layout.placements(source, None):
        if first <= step <= last:
            return placement
    raise CannotAnswer(f"{source.path} does not say which rank held which expert.")


def fewest_spares(source: Source, config: Config, steps: list[int]) -> int:
    """The spare experts that remove most of these steps' imbalance, tried on a few layers. 0 if no more would help."""
    layers = config.model.moe_layers[:: -(-len(config.model.moe_layers) // LAYERS_TRIED)]
    batches = dispatch.read_batches(source, Selection(spans_text(steps), layer=spans_text(layers)), every_step=True)
    placement, experts = _in_force(source, steps[0]), config.model.num_experts
    as_run = dispatch.served(batches, layout.placements(source, None), as_run=True)
    even = as_run.sum() / placement.ep
    excess, best, best_left = as_run.max(axis=1).sum() - even, 0, 1.0
    for spare in range(config.parallel.spare_experts + 1, min(MOST_SPARES, experts - experts // placement.ep) + 1):
        left = (_by_rank(source, batches, placement, spare).max(axis=1).sum() - even) / excess if excess > 0 else 1
        if left < best_left - 0.05:
            best, best_left = spare, left
        if left <= 1 - ENOUGH:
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
