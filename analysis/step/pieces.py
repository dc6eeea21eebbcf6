"""The pieces of work and the transfers that a step graph is made of, as one array for each column."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from enum import IntEnum
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyarrow as pa

from moescope.analysis.sources.database import cursor
from moescope.analysis.sources.grouping import GroupBy, asof_join, shared_keys
from moescope.analysis.step.replay import Timeline

PHASES = (None, "f", "b", "w", "c")  # `c` is a forward pass that belongs to no microbatch's own work.
NO_PHASE, FORWARD, BACKWARD, WEIGHTS, COUNTING = range(5)
PHASE_SQL = "(CASE phase WHEN 'f' THEN 1 WHEN 'b' THEN 2 WHEN 'w' THEN 3 ELSE 0 END)::TINYINT"
SLIVER = 50  # Clocks are read a little apart, so neighbours may seem to overlap by one part in so many.

# Names that other trainers give to stages and ranges.
LOADER_NAMES = r"(?i)dataloader|data.?(load|fetch|wait)|(get|next|load|fetch).?(batch|data)|batch.?generator|^data$"


class Role(IntEnum):
    COMPUTE = 0
    EXPERTS = 1  # Compute whose time follows the tokens that were routed to the rank.
    DATA = 2
    ROLLOUT = 3
    APART = 4  # Evaluation and checkpoints, which are no part of a step's time.
    COPY = 5
    LAUNCH = 6  # The host's time from one launch call to the next.
    EXCHANGE = 7  # The all-to-all of expert parallelism.
    COLLECTIVE = 8
    PIPELINE = 9
    WAIT = 10  # Compute stood still, and no other rank is seen to take part.


@dataclass(slots=True)
class Pieces:
    """-1 stands for a label that was not recorded. `stage` and `name` index the graph's lists of names."""

    step: np.ndarray
    rank: np.ndarray
    microbatch: np.ndarray
    layer: np.ndarray
    stage: np.ndarray
    phase: np.ndarray
    name: np.ndarray  # Of a kernel, or for a launch of its caller. In a `timing` table, the stage again.
    role: np.ndarray
    stream: np.ndarray
    start: np.ndarray  # Nanoseconds.
    end: np.ndarray
    blocked: np.ndarray  # How long compute stood waiting for it, where the record says so.

    def __len__(self) -> int:
        return len(self.start)

    @property
    def computes(self) -> np.ndarray:
        return self.role <= Role.EXPERTS

    @property
    def communicates(self) -> np.ndarray:
        return self.role >= Role.EXCHANGE

    @property
    def is_backward(self) -> np.ndarray:
        return (self.phase == BACKWARD) | (self.phase == WEIGHTS)

    @property
    def timeline(self) -> Timeline:
        return Timeline(self.start, self.end)

    def middle(self, rows: np.ndarray) -> np.ndarray:
        return (self.start[rows] + self.end[rows]) // 2

    def take(self, rows: np.ndarray, **changed: Any) -> "Pieces":
        """A copy of these rows, with some columns set anew."""
        taken = Pieces(*(getattr(self, field.name)[rows] for field in fields(self)))
        for column, values in changed.items():
            getattr(taken, column)[:] = values
        return taken

    def rearrange(self, order: np.ndarray | slice, added: Sequence["Pieces"] = ()) -> None:
        """Append rows and then reorder all, a column at a time so that memory does not double."""
        for field in fields(self):
            columns = [getattr(pieces, field.name) for pieces in (self, *added)]
            setattr(self, field.name, (np.concatenate(columns) if added else columns[0])[order])

    def columns(self, rows: np.ndarray, *names: str) -> dict[str, np.ndarray]:
        return {name: getattr(self, name)[rows] for name in names}

    def group_by(self, rows: np.ndarray, *names: str) -> GroupBy:
        return GroupBy(*self.columns(rows, *names).values())

    def next_user(self, transfers: np.ndarray, users: np.ndarray, keys: Sequence[np.ndarray]) -> np.ndarray:
        """For each transfer, the first of `users` with the same keys to be under way after it has ended, or -1."""
        if not len(transfers):
            return transfers
        of_user, of_transfer = shared_keys([key[users] for key in keys], [key[transfers] for key in keys])
        under_way = self.start[users] + (self.end[users] - self.start[users]) // SLIVER
        found = asof_join(of_user, under_way, of_transfer, self.end[transfers], later=True)
        return np.append(users, -1)[found]


class Names:
    """Numbers texts as they come, batch by batch."""

    def __init__(self) -> None:
        self.codes: dict[str, int] = {}

    def encode(self, column: pa.ChunkedArray) -> np.ndarray:
        """The codes of a dictionary-encoded column, with -1 for null."""
        texts = column.combine_chunks()
        codes = [self.codes.setdefault(text, len(self.codes)) for text in texts.dictionary.to_pylist()]
        return np.array([*codes, -1], np.int32)[texts.indices.fill_null(-1).to_numpy()]


def read_columns(
    batches: Iterable[pa.Table], texts: Mapping[str, Names], missing: Mapping[str, int] = {}
) -> dict[str, np.ndarray]:
    """Arrow batches as numpy columns. Text is numbered by its `Names`, and null is -1 unless `missing` says."""
    parts: dict[str, list[np.ndarray]] = {}
    for batch in batches:
        for name, column in zip(batch.column_names, batch.columns, strict=True):
            values = texts[name].encode(column) if name in texts else column.fill_null(missing.get(name, -1)).to_numpy()
            parts.setdefault(name, []).append(values)
    return {name: np.concatenate(parts.pop(name)) for name in list(parts)}


def text_column(names: Sequence[str | None], codes: np.ndarray) -> pa.Array:
    return pa.array([*names, None], pa.string()).take(np.where(codes < 0, len(names), codes))


def query(sql: str, **tables: Mapping[str, Any] | pa.Table) -> pa.Table:
    """Run SQL over tables in memory, each named by its keyword."""
    with cursor(None) as db:
        for name, columns in tables.items():
            db.register(name, pa.table(columns))
        return db.sql(sql).to_arrow_table()


def arrays(table: pa.Table) -> SimpleNamespace:
    return SimpleNamespace(**{name: table[name].to_numpy() for name in table.column_names})
