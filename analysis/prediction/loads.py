"""How many assignments each rank would serve, if the measured routing met another mesh or placement."""

import numpy as np

from moescope.analysis.sources.source import Source
from moescope.planning.config import Config
from moescope.planning.placement import Placement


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
    by_rank = counts[layer] @ np.eye(mesh.ep)[placement.ranks(layer, experts)]
    so_far = by_rank.cumsum(axis=1) - by_rank
    edges = np.arange(config.microbatches * mesh.dp + 1) * mesh.ep * config.train.micro_batch
    whole, part = np.divmod(edges, measured.train.micro_batch)
    laps, at = np.divmod(whole, recorded)
    share = (part / measured.train.micro_batch)[:, None]
    served = np.diff(
        laps[:, None] * by_rank.sum(axis=1, keepdims=True) + so_far[:, at] + share * by_rank[:, at], axis=1
    )
    served *= config.train.seq_len / measured.train.seq_len / mesh.cp
    above = (served - served.mean(axis=2, keepdims=True)).reshape(steps, config.microbatches, mesh.dp, 1, mesh.ep)
    return above.repeat(mesh.cp, axis=3).reshape(steps, config.microbatches, -1).swapaxes(0, 1)
