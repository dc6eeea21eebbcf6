"""What ranks share of a step, and how it is put together on its way to rank 0. No rank waits for that."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import pyarrow as pa

from moescope.instrumentation import schema
from moescope.instrumentation.tally import load_table

Row = dict[str, Any]
Weighted = tuple[float, float]  # A value and its weight.

# A mean under this name is of the squares of a norm whose shards lie on several ranks.
SQUARED_NORM = "squared_grad_norm"


@dataclass(slots=True)
class Share:
    """Some ranks' part in one step. A later share of the same step amends it."""

    step: int
    ranks: dict[int, Row] = field(default_factory=dict)  # Rows of `rank_steps`.
    given: dict[str, tuple[int, float]] = field(default_factory=dict)  # The loop's metrics, with who gave each.
    means: dict[str, list[Weighted]] = field(default_factory=dict)  # Metrics to which every rank contributes.
    counts: dict[tuple[int, ...], np.ndarray] = field(default_factory=dict)  # Of experts, by the layers they are of.
    rows: dict[str, list[Row]] = field(default_factory=dict)  # Of small tables, which rank 0 writes.
    parts: dict[str, list[pa.Table]] = field(default_factory=dict)  # Of large ones, which a group's first rank writes.

    def merge(self, other: Self) -> None:
        self.ranks |= other.ranks
        for name, (rank, value) in other.given.items():
            if rank <= self.given.get(name, (rank,))[0]:
                self.given[name] = (rank, value)
        for layers, counts in other.counts.items():
            self.counts[layers] = self.counts[layers] + counts if layers in self.counts else counts
        _extend(self.means, other.means)
        _extend(self.rows, other.rows)
        _extend(self.parts, other.parts)

    @property
    def nbytes(self) -> int:
        tables = sum(table.get_total_buffer_size() for tables in self.parts.values() for table in tables)
        return tables + sum(counts.nbytes for counts in self.counts.values()) + 1000 * (len(self.ranks) + 1)


def _extend(lists: dict[str, list[Any]], more: dict[str, list[Any]]) -> None:
    for name, items in more.items():
        lists[name] = lists.get(name, []) + items


class Collector:
    """Holds each step's shares until every member has given its own, has left, or has had `patience_s` to."""

    def __init__(self, members: Iterable[int], patience_s: float) -> None:
        self._reported: dict[int, float] = dict.fromkeys(members, 0)
        self._patience_s = patience_s
        self._waiting: dict[int, tuple[float, Share]] = {}

    def add(self, member: int, share: Share) -> None:
        if share.ranks:
            self._reported[member] = max(self._reported[member], share.step)
        if share.step in self._waiting:
            self._waiting[share.step][1].merge(share)
        else:
            self._waiting[share.step] = (time.monotonic() + self._patience_s, share)

    def leave(self, member: int) -> None:
        self._reported[member] = math.inf

    def take(self, through: float = 0) -> list[Share]:
        """The steps that are ready, in order. Those up to `through` are taken as they are."""
        now = time.monotonic()
        overdue = [step for step, (due, _) in self._waiting.items() if due <= now]
        last = max(min(self._reported.values()), through, *overdue)
        return [self._waiting.pop(step)[1] for step in sorted(self._waiting) if step <= last]


def summed_load(share: Share) -> pa.Table | None:
    by_layer: dict[int, Any] = defaultdict(int)
    for layers, counts in share.counts.items():
        for layer, row in zip(layers, counts, strict=True):
            by_layer[layer] += row
    ordered = sorted(by_layer)
    return load_table("load", np.stack([by_layer[n] for n in ordered]), share.step, ordered) if ordered else None


def metrics_row(share: Share, tokens: int | None) -> Row:
    """Its times are the lowest rank's, so that the steps add up to one clock."""
    times = share.ranks[min(share.ranks)]
    row: Row = dict.fromkeys(schema.TABLES["metrics"])
    row |= {name: times[name] for name in ("step", "wall_s", "checkpoint_s", "eval_s", "rollout_s")}
    row["time"] = times["end_ns"] / 1e9
    row["step_time_s"] = max(times["wall_s"] - times["checkpoint_s"] - times["eval_s"], 0)
    row |= {name: _mean(values) for name, values in share.means.items()}
    if SQUARED_NORM in row:
        row["grad_norm"] = math.sqrt(row.pop(SQUARED_NORM))
    row |= {name: value for name, (_, value) in share.given.items()}
    if row["tokens_per_s"] is None and tokens and row["step_time_s"]:
        row["tokens_per_s"] = tokens / row["step_time_s"]
    return row


def _mean(values: list[Weighted]) -> float:
    if len({value for value, _ in values}) == 1:  # Such as a learning rate, which rounding must not change.
        return values[0][0]
    return sum(value * weight for value, weight in values) / sum(weight for _, weight in values)
