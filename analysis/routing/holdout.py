"""Split dispatch batches into those to fit a placement on and those to score it on, and sample token chunks."""

from bisect import bisect
from dataclasses import dataclass

import numpy as np

from moescope.analysis.selection import Selection
from moescope.analysis.sources.dispatch import KEYS, Batches, dense_loads, starts
from moescope.analysis.sources.source import Source
from moescope.planning.placement_fit import LayerLoads

LEAST_STEPS = 4  # With at least this many steps, the latest ones are held out.
CHUNK_TOKENS = 16
MAX_CHUNKS = 2048  # Sampled per layer.


@dataclass(frozen=True, slots=True)
class LayerBatches:
    layer: int
    rows: slice  # Of all the layers' batches.
    loads: np.ndarray  # [batches, experts]
    weights: np.ndarray  # [batches]: how much each counts in a fit.
    folds: list[np.ndarray]  # For each fit, the batches that it sees. The others score it.

    def seen(self, chosen: np.ndarray, chunks: "TokenChunks | None") -> LayerLoads:
        rows = self.rows.start + np.flatnonzero(chosen)
        within = chunks.loads[np.isin(chunks.batch, rows)] if chunks else self.loads[:0]
        return LayerLoads(self.loads[chosen], self.weights[chosen], within)


@dataclass(frozen=True, slots=True)
class TokenChunks:
    """Short runs of neighbouring tokens."""

    loads: np.ndarray  # [chunks, experts]
    batch: np.ndarray  # [chunks]: the row, among all the layers' batches, that each is part of.


def hold_out(batches: Batches) -> tuple[list[LayerBatches], str]:
    """Each layer's batches with their folds, and a note that says what is held out."""
    first = starts(batches.keys["layer"]).tolist()
    spans = [slice(start, stop) for start, stop in zip(first, [*first[1:], len(batches.loads)], strict=True)]
    recency = [np.unique(batches.keys["step"][rows], return_inverse=True)[1] + 1.0 for rows in spans]
    if all(order[-1] >= LEAST_STEPS for order in recency):
        # Routers drift, so the recent steps count most, and the test is the next stretch of training.
        folds = [[order <= order[-1] * 0.75] for order in recency]
        weights, note = [order**2 for order in recency], "Held out: the last quarter of the steps."
    elif min(map(len, recency)) >= 2:
        folds = [[np.arange(len(order)) % 2 == half for half in (0, 1)] for order in recency]
        weights, note = [np.ones(len(order)) for order in recency], "Held out: every other batch, then the rest."
    else:
        folds, weights = [[] for _ in spans], [np.ones(len(order)) for order in recency]
        note = "A layer has only one count, so nothing is held out. Single batches will be less even than their sum."
    layers = batches.keys["layer"][first].tolist()
    loads = [batches.loads[rows] for rows in spans]
    return [LayerBatches(*fields) for fields in zip(layers, spans, loads, weights, folds, strict=True)], note


def sample_chunks(source: Source, where: Selection, batches: Batches) -> TokenChunks:
    """A sample of the chunks of these batches, as far as their routing was recorded token by token."""
    experts, steps = batches.loads.shape[1], np.unique(batches.keys["step"]).tolist()
    selected = f"FROM routing WHERE step IN (SELECT unnest($steps)) AND {where.condition(['layer', 'rank'])}"
    tokens = 0
    if source.has("routing"):
        tokens = source.query("routing", f"SELECT count(*) {selected}", steps=steps)[0][0].as_py()
    if not tokens:
        return TokenChunks(np.zeros((0, experts), np.int32), np.zeros(0, int))
    one_in = -(-tokens // (len(np.unique(batches.keys["layer"])) * CHUNK_TOKENS * MAX_CHUNKS))
    rows = source.query(
        "routing",
        f"""
        SELECT layer, step, microbatch, ep_group, list(expert) AS experts, list(n) AS n
        FROM (SELECT *, count(*)::INT AS n
              FROM (SELECT layer, step, coalesce(microbatch, sample) AS microbatch, sample,
                           CASE WHEN routing.microbatch IS NULL THEN 0 ELSE coalesce(ep_group, 0) END AS ep_group,
                           position // {CHUNK_TOKENS} AS chunk, unnest(expert_ids) AS expert
                    {selected} AND hash(sample, position // {CHUNK_TOKENS}) % {one_in} = 0)
              GROUP BY ALL)
        GROUP BY layer, step, microbatch, ep_group, sample, chunk
        ORDER BY layer, step, microbatch, ep_group, sample, chunk""",
        steps=steps,
    )
    # A pooled batch has the keys of its first member, so a chunk belongs to the last batch that is not after it.
    batch_keys = list(zip(*(batches.keys[name].tolist() for name in KEYS), strict=True))
    chunk_keys = zip(*(rows[name].to_pylist() for name in KEYS), strict=True)
    batch = np.array([bisect(batch_keys, key) - 1 for key in chunk_keys], int)
    loads = dense_loads(rows, experts)
    whole = loads.sum(1) * 2 > loads.sum(1).max(initial=0)  # A sequence's last chunk may be a token or two.
    return TokenChunks(loads[whole], batch[whole])
