"""Tiled attention in Triton, for the masks and dtypes that the libraries lack: windows, documents, chosen blocks.

Scores exist a tile at a time, in base 2. Tiles outside the causal band are never visited. The backward has one kernel
for the queries and one for keys and values, so it needs no atomics. Tensors lie as [batch, length, heads, features].

The kernels share three tuples: `sizes` is (queries, keys, heads, key heads), `band` is (offset, window), and
`block_layout` is (block size, blocks per query). Documents and blocks are None where the mask has none.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from moescope.trainer.operators.attention_mask import Mask

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _rows(
    x: tl.tensor, batch: tl.tensor, head: tl.tensor, at: tl.tensor, length: tl.tensor, heads: tl.tensor, W: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to one head's features at these positions, and which of them exist."""
    feature = tl.arange(0, max(16, triton.next_power_of_2(W)))[None, :]
    pointers = x + ((batch.to(tl.int64) * length + at[:, None]) * heads + head) * W + feature
    return pointers, (at[:, None] < length) & (feature < W)


@triton.jit
def _load(
    x: tl.tensor, batch: tl.tensor, head: tl.tensor, at: tl.tensor, length: tl.tensor, heads: tl.tensor, W: tl.constexpr
) -> tl.tensor:
    pointers, inside = _rows(x, batch, head, at, length, heads, W)
    return tl.load(pointers, inside, 0.0)


@triton.jit
def _visible(
    batch: tl.tensor,
    head: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    sizes: tl.tuple,
    band: tl.tuple,
    q_documents: tl.tensor,
    k_documents: tl.tensor,
    blocks: tl.tensor,
    block_layout: tl.tuple,
    WHOLE_TILES: tl.constexpr,
) -> tl.tensor:
    """Whether query i sees key j. One is a column and the other a row."""
    queries, keys, heads, _ = sizes
    offset, window = band
    behind = i + offset - j
    seen = (behind >= 0) & (behind < window) & (i < queries) & (j < keys)
    if q_documents is not None:
        q_document = tl.load(q_documents + batch * queries + i, i < queries, 0)
        seen &= q_document == tl.load(k_documents + batch * keys + j, j < keys, 0)
    if blocks is not None:
        block_size, blocks_per_query = block_layout
        choices = blocks + ((batch.to(tl.int64) * heads + head) * queries + i) * blocks_per_query
        if WHOLE_TILES:  # The tile's keys are all in one block, so one look-up per query does.
            seen &= tl.load(choices + tl.min(j) // block_size, i < queries, 0) != 0
        else:
            seen &= tl.load(choices + j // block_size, seen, 0) != 0
    return seen


@triton.jit
def attention_forward(
    tensors: tl.tuple,
    scale: tl.tensor,
    sizes: tl.tuple,
    band: tl.tuple,
    q_documents: tl.tensor,
    k_documents: tl.tensor,
    blocks: tl.tensor,
    block_layout: tl.tuple,
    WHOLE_TILES: tl.constexpr,
    QK: tl.constexpr,
    V: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    q, k, v, out, lse = tensors
    queries, keys, heads, key_heads = sizes
    offset, window = band
    # The last queries see the most keys, so they start first.
    first, head, batch = (tl.num_programs(0) - 1 - tl.program_id(0)) * TILE, tl.program_id(1), tl.program_id(2)
    i, key_head = first + tl.arange(0, TILE), head // (heads // key_heads)
    query = _load(q, batch, head, i, queries, heads, QK)
    results, inside = _rows(out, batch, head, i, queries, heads, V)
    mixed, total = tl.zeros(results.shape, tl.float32), tl.zeros((TILE,), tl.float32)
    top = tl.full((TILE,), -1e30, tl.float32)  # Finite, so that a query which has seen nothing yet makes no NaN.
    earliest = tl.maximum(first + offset - window + 1, 0) // STEP * STEP
    for start in range(earliest, tl.minimum(first + offset + TILE, keys), STEP):
        j = start + tl.arange(0, STEP)
        scores = tl.dot(query, _load(k, batch, key_head, j, keys, key_heads, QK).T, input_precision="ieee")
        seen = _visible(
            batch,
            head,
            i[:, None],
            j[None, :],
            sizes,
            band,
            q_documents,
            k_documents,
            blocks,
            block_layout,
            WHOLE_TILES,
        )
        scores = tl.where(seen, scores * (scale * LOG2_E), -float("inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - higher[:, None]), tl.exp2(top - higher)
        value = _load(v, batch, key_head, j, keys, key_heads, V)
        mixed = tl.dot(weights.to(value.dtype), value, mixed * decay[:, None], input_precision="ieee")
        total, top = total * decay + tl.sum(weights, 1), higher
    divisor = tl.where(total == 0, 1.0, total)
    tl.store(results, mixed / divisor[:, None], inside)
    log_total = tl.where(total == 0, -float("inf"), (top + tl.log2(divisor)) / LOG2_E)
    tl.store(lse + (batch.to(tl.int64) * heads + head) * queries + i, log_total, i < queries)


@triton.jit
def attention_backward_queries(
    tensors: tl.tuple,
    scale: tl.tensor,
    sizes: tl.tuple,
    band: tl.tuple,
    q_documents: tl.tensor,
    k_documents: tl.tensor,
    blocks: tl.tensor,
    block_layout: tl.tuple,
    WHOLE_TILES: tl.constexpr,
    QK: tl.constexpr,
    V: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """d_q, and for the other kernel each query's `delta`, the sum of d_out × out."""
    d_out, q, k, v, out, lse, delta, d_q = tensors
    queries, keys, heads, key_heads = sizes
    offset, window = band
    first, head, batch = (tl.num_programs(0) - 1 - tl.program_id(0)) * TILE, tl.program_id(1), tl.program_id(2)
    i, key_head = first + tl.arange(0, TILE), head // (heads // key_heads)
    query, d_mixed = _load(q, batch, head, i, queries, heads, QK), _load(d_out, batch, head, i, queries, heads, V)
    statistic = (batch.to(tl.int64) * heads + head) * queries + i
    mean = tl.sum(d_mixed.to(tl.float32) * _load(out, batch, head, i, queries, heads, V).to(tl.float32), 1)
    tl.store(delta + statistic, mean, i < queries)
    log_total = tl.load(lse + statistic, i < queries, 0.0) * LOG2_E
    d_query = tl.zeros(query.shape, tl.float32)
    earliest = tl.maximum(first + offset - window + 1, 0) // STEP * STEP
    for start in range(earliest, tl.minimum(first + offset + TILE, keys), STEP):
        j = start + tl.arange(0, STEP)
        key = _load(k, batch, key_head, j, keys, key_heads, QK)
        scores = tl.dot(query, key.T, input_precision="ieee") * (scale * LOG2_E) - log_total[:, None]
        seen = _visible(
            batch,
            head,
            i[:, None],
            j[None, :],
            sizes,
            band,
            q_documents,
            k_documents,
            blocks,
            block_layout,
            WHOLE_TILES,
        )
        weights = tl.exp2(tl.where(seen, scores, -float("inf")))
        d_weights = tl.dot(d_mixed, _load(v, batch, key_head, j, keys, key_heads, V).T, input_precision="ieee")
        d_query = tl.dot((weights * (d_weights - mean[:, None])).to(key.dtype), key, d_query, input_precision="ieee")
    results, inside = _rows(d_q, batch, head, i, queries, heads, QK)
    tl.store(results, d_query * scale, inside)


@triton.jit
def attention_backward_keys(
    tensors: tl.tuple,
    delta: tl.tensor,
    scale: tl.tensor,
    sizes: tl.tuple,
    band: tl.tuple,
    q_documents: tl.tensor,
    k_documents: tl.tensor,
    blocks: tl.tensor,
    block_layout: tl.tuple,
    WHOLE_TILES: tl.constexpr,
    QK: tl.constexpr,
    V: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """d_k, or without `delta` d_v, summed over the heads that share it. Tiles here are [keys, queries].

    Both sums at once would not fit in the registers.
    """
    d_out, q, k, v, lse, result = tensors
    queries, keys, heads, key_heads = sizes
    offset, window = band
    first, key_head, batch = tl.program_id(0) * TILE, tl.program_id(1), tl.program_id(2)
    j, shared = first + tl.arange(0, TILE), heads // key_heads
    key, value = _load(k, batch, key_head, j, keys, key_heads, QK), _load(v, batch, key_head, j, keys, key_heads, V)
    width: tl.constexpr = V if delta is None else QK
    total = tl.zeros((TILE, max(16, triton.next_power_of_2(width))), tl.float32)
    earliest = tl.maximum(first - offset, 0) // STEP * STEP
    steps = tl.cdiv(tl.maximum(tl.minimum(first + TILE - 1 - offset + window, queries) - earliest, 0), STEP)
    for turn in range(shared * steps):
        head, i = key_head * shared + turn // steps, earliest + turn % steps * STEP + tl.arange(0, STEP)
        statistic = (batch.to(tl.int64) * heads + head) * queries + i
        query = _load(q, batch, head, i, queries, heads, QK)
        scores = tl.dot(key, query.T, input_precision="ieee") * (scale * LOG2_E)
        scores -= tl.load(lse + statistic, i < queries, 0.0)[None, :] * LOG2_E
        seen = _visible(
            batch,
            head,
            i[None, :],
            j[:, None],
            sizes,
            band,
            q_documents,
            k_documents,
            blocks,
            block_layout,
            WHOLE_TILES,
        )
        weights = tl.exp2(tl.where(seen, scores, -float("inf")))
        d_mixed = _load(d_out, batch, head, i, queries, heads, V)
        if delta is None:
            total = tl.dot(weights.to(value.dtype), d_mixed, total, input_precision="ieee")
        else:
            d_weights = tl.dot(value, d_mixed.T, input_precision="ieee")
            d_scores = weights * (d_weights - tl.load(delta + statistic, i < queries, 0.0)[None, :]) * scale
            total = tl.dot(d_scores.to(key.dtype), query, total, input_precision="ieee")
    results, inside = _rows(result, batch, key_head, j, keys, key_heads, width)
    tl.store(results, total, inside)


def forward(q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Mask) -> tuple[Tensor, Tensor]:
    batch, heads, queries, _ = q.shape
    out = q.new_empty(batch, queries, heads, v.shape[3]).transpose(1, 2)
    lse = q.new_empty(batch, heads, queries, dtype=torch.float32)
    attention_forward[_grid(q)]((q, k, v, out, lse), **_arguments(q, v, scale, mask, step=64))
    return out, lse


def backward(
    d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float, mask: Mask
) -> tuple[Tensor, Tensor, Tensor]:
    delta, d_q, d_k, d_v = map(torch.empty_like, (lse, q, k, v))
    arguments = _arguments(q, v, scale, mask, step=32)
    attention_backward_queries[_grid(q)]((d_out, q, k, v, out, lse, delta, d_q), **arguments)
    attention_backward_keys[_grid(k)]((d_out, q, k, v, lse, d_k), delta, **arguments)
    attention_backward_keys[_grid(k)]((d_out, q, k, v, lse, d_v), None, **arguments)
    return d_q, d_k, d_v


def _grid(x: Tensor) -> Any:
    return lambda arguments: (triton.cdiv(x.shape[2], arguments["TILE"]), x.shape[1], x.shape[0])


def _arguments(q: Tensor, v: Tensor, scale: float, mask: Mask, step: int) -> dict[str, Any]:
    """A program keeps TILE queries or keys, and goes through the others STEP at a time."""
    queries, keys = q.shape[2], v.shape[2]
    window = max(0, queries + mask.offset) if mask.window is None else mask.window
    q_documents, k_documents, chosen_blocks = (
        None if table is None else table.contiguous().to(q.device, non_blocking=True)
        for table in (mask.q_documents, mask.k_documents, mask.blocks)
    )
    blocks = 0 if mask.blocks is None else mask.blocks.shape[-1]
    tile, step = (128, step) if q.shape[3] <= 128 else (64, 32)
    # Small tiles where registers run short: fp32 has no tensor cores, and a short block needs one look-up per score.
    if q.dtype == torch.float32 or (blocks and mask.block_size % tile):
        tile, step = 32, 16
    return {
        "scale": scale,
        "sizes": (queries, keys, q.shape[1], v.shape[1]),
        "band": (mask.offset, window),
        "q_documents": q_documents,
        "k_documents": k_documents,
        "blocks": chosen_blocks,
        "block_layout": (mask.block_size, blocks),
        "WHOLE_TILES": mask.block_size % tile == 0,
        "QK": q.shape[3],
        "V": v.shape[3],
        "TILE": tile,
        "STEP": step,
        "num_warps": 8,
        "num_stages": 2,
        "maxnreg": 255,  # Or ptxas may spill to fit two programs on a multiprocessor.
    }
