"""The pieces of work and the transfers that a step graph is made of, as one array for each column."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from enum import IntEnum
from typing import Any

import numpy as np
import pyarrow as pa

from moescope.analysis.step.arrays import find_row, group_ids

PHASES = (None, "f", "b", "w", "c")  # `c` is a forward pass that belongs to no microbatch's own work.
NO_PHASE, FORWARD, BACKWARD, WEIGHTS, COUNTING = range(5)

# Names that other trainers give to stages and ranges.
LOADER_NAMES = r"(?i)dataloader|data.?(load|fetch|wait)|(get|next|load|fetch).?(batch|data)|batch.?generator|^data$"
GC_NAMES = r"(?i)^(python[ _]|stage=)?gc\b|garbage.?collect"


class Role(IntEnum):
    COMPUTE = 0
    EXPERTS = 1  # Compute whose time follows the tokens that were routed to the rank.
    DATA = 2
    COPY = 3
    LAUNCH = 4  # The host's time from one launch to the next.
    EXCHANGE = 5  # The all-to-all of expert parallelism.
    COLLECTIVE = 6
    PIPELINE = 7
    UNTRACED_WAIT = 8  # Shown only by a gap, at whose end several ranks go on together.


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
    start: np.ndarray  # Nanoseconds.
    end: np.ndarray

    def __len__(self) -> int:
        return len(self.start)

    @property
    def computes(self) -> np.ndarray:
        return self.role <= Role.EXPERTS

    @property
    def communicates(self) -> np.ndarray:
        return self.role >= Role.EXCHANGE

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


class Names:
    """Numbers texts as they come, batch by batch."""

    def __init__(self) -> None:
        self.codes: dict[str, int] = {}

    def code(self, text: str) -> int:
        return self.codes.setdefault(text, len(self.codes))

    def encode(self, column: pa.ChunkedArray) -> np.ndarray:
        """The codes of a dictionary-encoded column, with -1 for null."""
        texts = column.combine_chunks()
        codes = np.array([*map(self.code, texts.dictionary.to_pylist()), -1], np.int32)
        return codes[texts.indices.fill_null(-1).to_numpy()]


def next_user(pieces: Pieces, transfers: np.ndarray, users: np.ndarray, labels: Sequence[np.ndarray]) -> np.ndarray:
    """For each transfer, the first of `users` with the same labels to be under way after it has ended, or -1."""
    if not len(transfers):
        return transfers
    keys = group_ids(*(label[np.concatenate([users, transfers])] for label in labels))
    under_way = pieces.start[users] + (pieces.end[users] - pieces.start[users]) // 50
    found = find_row(keys[: len(users)], under_way, keys[len(users) :], pieces.end[transfers], later=True)
    return np.append(users, -1)[found]


def integers(table: pa.Table, column: str, dtype: type, missing: int = -1) -> np.ndarray:
    return table[column].fill_null(missing).to_numpy().astype(dtype)


def text_column(names: Sequence[str | None], codes: np.ndarray) -> pa.Array:
    return pa.array([*names, None], pa.string()).take(np.where(codes < 0, len(names), codes))
