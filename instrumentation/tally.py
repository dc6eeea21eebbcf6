"""A step's counts on one device. They are plain tensor operations on buffers made beforehand, so a CUDA graph replays
them, and none makes the host wait for the device, as `bincount` would.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from moescope.instrumentation import schema
from moescope.instrumentation.clocks import to_host

GRAPHED_CALLS = 4096  # The router calls in a step's CUDA graphs that can be told apart, for `dispatch`.
WATCHED_TENSORS = 4096  # In a step. One that holds more has enough to show where a NaN begins.

# A layer's counts are two rows, for real tokens and for padding: the empty slots, each expert, and ids past the last.
# Counts on the host have the tokens in place of the empty slots.
TOKENS, EXPERTS, INVALID = 0, slice(1, -1), -1


class TallyCopy(NamedTuple):
    """A tally at the end of a step."""

    counts: Any  # [layers, 2, experts + 2]
    slots: dict[int, int]  # For each layer, a token's slots. 0 where tokens were counted directly.
    mismatches: Any  # [layers, 2]: recomputed tokens that took other experts, and all recomputed tokens.
    watched_layers: list[int]
    watched_sums: Any
    graphed_sums: Any  # [layers]
    calls: list[tuple[int, int | None]]  # The layer and microbatch of each call outside a graph, on a sampled step.
    call_counts: Any
    graphed_calls: Any  # [GRAPHED_CALLS + 1, 1 + 2 × (experts + 2)]: each call's layer + 1, and its counts.


class Tally:
    def __init__(self, device: torch.device, num_layers: int, num_experts: int) -> None:
        self.device, self._width = device, num_experts + 2
        with torch.inference_mode(False):
            self.counts = torch.zeros(num_layers, 2 * self._width, dtype=torch.int32, device=device)
            self._mismatches = torch.zeros(num_layers, 2, dtype=torch.int64, device=device)
            self._graphed_sums = torch.zeros(num_layers, dtype=torch.float32, device=device)
            self._edges = torch.arange(num_experts + 1, device=device)
            self._ones = lru_cache(maxsize=256)(torch.ones(1, dtype=torch.int32, device=device).expand)
            self._rows = self.counts.unbind()
        self._slots: dict[int, int] = {}
        self._watched: list[tuple[int, Tensor]] = []
        self._calls: list[tuple[int, int | None, Tensor]] = []
        self._graphed_calls: Tensor | None = None
        self._checks_recomputation = False

    def prepare_for_graphs(self) -> None:
        if self._graphed_calls is None:
            shape = (GRAPHED_CALLS + 1, 1 + 2 * self._width)
            self._graphed_calls = torch.zeros(shape, dtype=torch.int32, device=self.device)
            self._cursor = torch.zeros(1, dtype=torch.int64, device=self.device)

    def buffers(self) -> list[Tensor]:
        """All that a graph's replay adds to."""
        graphed = [] if self._graphed_calls is None else [self._cursor]
        return [self.counts, self._graphed_sums, *graphed]

    def clear(self) -> None:
        self._watched, self._calls = [], []
        self.counts.zero_()
        if self._checks_recomputation:
            self._mismatches.zero_()
        self._graphed_sums.zero_()
        if self._graphed_calls is not None:
            self._cursor.zero_()

    def slots_of(self, expert_ids: Tensor) -> Tensor:
        """Each id's place in a row of counts, flat. An id out of range must not reach a kernel as an index."""
        return torch.bucketize(expert_ids.contiguous(), self._edges, right=True).view(-1)

    def count_slots(self, layer: int, slots: Tensor, top_k: int, real: Tensor | None, row: Tensor | None) -> None:
        """`real` is false for padding. Without a `row` of its own, the call adds to its layer's."""
        if real is not None:
            slots = torch.add(slots.view(-1, top_k), ~real.view(-1, 1), alpha=self._width).view(-1)
        self._slots[layer] = top_k
        (self._rows[layer] if row is None else row).scatter_add_(0, slots, self._ones(slots.shape[0]))

    def count_map(
        self, layer: int, ran: Tensor, chosen: Tensor | None, real: Tensor | None, row: Tensor | None
    ) -> None:
        """`ran` is a [tokens, experts] map. What of it was not `chosen` only fills an expert up to its capacity."""
        self._slots[layer] = 0
        for_real, for_padding = (self._rows[layer] if row is None else row).view(2, -1)
        if real is not None:
            chosen = (ran if chosen is None else chosen) & real.view(-1, 1)
        real_tokens = len(ran) if real is None else real.sum()
        for_real[TOKENS].add_(real_tokens)
        for_real[EXPERTS].add_((ran if chosen is None else chosen).sum(0))
        if chosen is not None:
            for_padding[TOKENS].add_(len(ran) - real_tokens)
            for_padding[EXPERTS].add_((ran & ~chosen).sum(0))

    def new_row(self) -> Tensor:
        return torch.zeros_like(self._rows[0])

    def add_call(self, layer: int, microbatch: int | None, row: Tensor, in_graph: bool) -> None:
        """Keep a call's own counts too. A graph's replays find their places through a cursor on the device."""
        self._rows[layer].add_(row)
        if not in_graph:
            self._calls.append((layer, microbatch, row))
        elif self._graphed_calls is not None:
            self._graphed_calls.index_copy_(0, self._cursor, torch.cat([row.new_full((1,), layer + 1), row])[None])
            self._cursor.add_(1).clamp_(max=GRAPHED_CALLS)

    def compare(self, layer: int, forward: Tensor, recomputed: Tensor) -> None:
        """Two choices for the same tokens, as [tokens, k] slots in any order or as [tokens, experts] maps."""
        if forward.dtype != torch.bool:
            forward, recomputed = forward.sort(1).values, recomputed.sort(1).values
        self._checks_recomputation = True
        differing, compared = self._mismatches[layer]
        differing.add_((forward != recomputed).any(1).sum())
        compared.add_(len(forward))

    def watch(self, layer: int, values: Tensor, in_graph: bool) -> None:
        """A sum is finite only if all its terms are."""
        total = values.detach().sum(dtype=torch.float32)
        if in_graph:
            self._graphed_sums[layer].add_(total)
        elif len(self._watched) < WATCHED_TENSORS:
            self._watched.append((layer, total))

    def copy(self, is_sampled: bool, is_awaited: bool) -> TallyCopy:
        """Start the copies to the host. They block unless the step's end `is_awaited` on this device."""

        def start(tensor: Tensor | None) -> Tensor | None:
            return None if tensor is None else to_host(tensor, is_awaited)

        graphed_calls = None
        if is_sampled and self._graphed_calls is not None:
            is_filled = torch.arange(GRAPHED_CALLS + 1, device=self.device) < self._cursor
            graphed_calls = self._graphed_calls * is_filled[:, None]
        return TallyCopy(
            counts=start(self.counts.view(len(self.counts), 2, -1)),
            slots=self._slots.copy(),
            mismatches=start(self._mismatches if self._checks_recomputation else None),
            watched_layers=[layer for layer, _ in self._watched],
            watched_sums=start(torch.stack([total for _, total in self._watched]) if self._watched else None),
            graphed_sums=start(self._graphed_sums),
            calls=[(layer, microbatch) for layer, microbatch, _ in self._calls],
            call_counts=start(torch.stack([row for *_, row in self._calls]) if self._calls else None),
            graphed_calls=start(graphed_calls),
        )


def with_tokens(counts: np.ndarray, slots: Sequence[int]) -> np.ndarray:
    """[calls, 2, experts + 2] counts from the device, with the tokens in place of the empty slots."""
    counts, per_token = counts.astype(np.int64), np.array(slots)[:, None]
    counts[:, :, TOKENS] = np.where(per_token, counts.sum(2) // np.maximum(per_token, 1), counts[:, :, TOKENS])
    return counts


def load_table(table: str, counts: np.ndarray, *keys: int | Sequence[int]) -> pa.Table:
    """`load` or `dispatch`. Each of its first columns is one number, or has one for each row of `counts`."""
    rows, _, experts = counts[:, :, EXPERTS].shape
    columns = [np.repeat(key, rows * experts if isinstance(key, int) else experts) for key in keys]
    columns.append(np.tile(np.arange(experts), rows))
    for kind in counts.swapaxes(0, 1):
        columns += [kind[:, EXPERTS].ravel(), np.repeat(kind[:, TOKENS], experts)]
    return schema.from_columns(table, columns)
