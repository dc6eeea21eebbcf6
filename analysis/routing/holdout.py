"""Split dispatch batches into those to fit a placement on and those to score it on, and sample token chunks."""

from bisect import bisect

import numpy as np

from moescope.analysis.selection import Selection
from moescope.analysis.sources.dispatch import KEYS, Batches, dense_loads
from moescope.analysis.sources.grouping import GroupBy
from moescope.analysis.sources.readers.routing import EP_GROUP, MICROBATCH
from moescope.analysis.sources.source import Source

HELD_OUT = 1 / 4  # The share of the steps, if that is one or more.
CHUNK_TOKENS = 16
MAX_CHUNKS = 2048  # Sampled per layer.


def hold_out(batches: Batches) -> tuple[list[np.ndarray], np.ndarray, str]:
    """For each fit, which batches it sees: the others score it. Also each batch's weight in a fit, and a note."""
    layers = GroupBy(batches.keys["layer"])
    steps = GroupBy(batches.keys["layer"], batches.keys["step"])
    recency = steps.ids - layers.min(steps.ids)[layers.ids] + 1.0  # A layer's steps, counted from 1.
    latest = layers.max(recency)[layers.ids]
    if HELD_OUT * latest.min() >= 1:
        # Routers drift, so the recent steps count most, and the test is the next stretch of training.
        return [recency <= (1 - HELD_OUT) * latest], recency**2, "Held out: the last quarter of the steps."
    alike = np.ones(len(recency))
    if layers.count.min() >= 2:
        is_even = layers.row_number() % 2 == 0
        return [is_even, ~is_even], alike, "Held out: every other batch, then the rest."
    note = "A layer has only one count, so nothing is held out. Single batches will be less even than their sum."
    return [], alike, note


def sample_chunks(source: Source, where: Selection, batches: Batches) -> tuple[np.ndarray, np.ndarray] | None:
    """Short runs of neighbouring tokens, if any were recorded: [chunks, experts] loads, and each one's batch."""
    if not source.has("routing"):
        return None
    experts, steps = batches.loads.shape[1], np.unique(batches.keys["step"]).tolist()
    selected = f"FROM routing WHERE step IN (SELECT unnest({steps})) AND {where.condition(['layer', 'rank'])}"
    [tokens] = source.row("routing", f"SELECT count(*) {selected}")
    if not tokens:
        return None
    one_in = -(-tokens // (len(np.unique(batches.keys["layer"])) * CHUNK_TOKENS * MAX_CHUNKS))
    rows = source.query(
        "routing",
        f"""
        SELECT layer, step, microbatch, ep_group, list(expert) AS experts, list(n) AS n
        FROM (SELECT *, count(*)::INT AS n
              FROM (SELECT layer, step, {MICROBATCH} AS microbatch, {EP_GROUP} AS ep_group, sample,
                           position // {CHUNK_TOKENS} AS chunk, unnest(expert_ids) AS expert
                    {selected} AND hash(sample, position // {CHUNK_TOKENS}) % {one_in} = 0)
              GROUP BY ALL)
        GROUP BY layer, step, microbatch, ep_group, sample, chunk
        ORDER BY layer, step, microbatch, ep_group, sample, chunk""",
    )
    # A pooled batch has the keys of its first member, so a chunk belongs to the last batch that is not after it.
    batch_keys = list(zip(*(batches.keys[name].tolist() for name in KEYS), strict=True))
    chunk_keys = zip(*(rows[name].to_pylist() for name in KEYS), strict=True)
    batch = np.array([bisect(batch_keys, key) - 1 for key in chunk_keys], int)
    loads = dense_loads(rows, experts)
    whole = loads.sum(1) * 2 > loads.sum(1).max(initial=0)  # A sequence's last chunk may be a token or two.
    return loads[whole], batch[whole]
