"""The pieces of work and the transfers that a step graph is made of, as one array for each column."""

from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyarrow as pa

from moescope.analysis.sources.columns import take
from moescope.analysis.sources.database import cursor
from moescope.analysis.sources.derived.intervals import end_to_end
from moescope.analysis.sources.grouping import GroupBy, asof_join, shared_keys

PHASES = (None, "f", "b", "w", "c")  # `c` is a forward pass that belongs to no microbatch's own work.
NO_PHASE, FORWARD, BACKWARD, WEIGHTS, COUNTING = range(5)
PHASE_SQL = "(CASE phase WHEN 'f' THEN 1 WHEN 'b' THEN 2 WHEN 'w' THEN 3 ELSE 0 END)::TINYINT"
SLIVER = 50  # Clocks are read a little apart, so neighbours may seem to overlap by one part in so many.

# Names that other trainers give to stages and ranges.
APART_STAGES = ("checkpoint", "eval")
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


class Pieces:
    """A table. -1 stands for a label that was not recorded. `stage` and `name` index the graph's lists of names."""

    step: np.ndarray
    rank: np.ndarray
    microbatch: np.ndarray
    layer: np.ndarray
    stage: np.ndarray
    phase: np.ndarray
    name: np.ndarray  # Of a kernel, or for a launch of its caller. In a `timing` table, the stage again.
    start: np.ndarray  # Nanoseconds.
    end: np.ndarray
    blocked: np.ndarray  # How long compute stood waiting for it, where the record says so.

    # These are added while the graph is built.
    role: np.ndarray
    stream: np.ndarray
    rank_step: np.ndarray  # Equal for the pieces of one rank in one window of the replay.
    pp_stage: np.ndarray
    chained: np.ndarray  # It follows the piece before it.
    meeting: np.ndarray  # Equal for a collective's members, or a send and its receive. -1 for none.
    leaves_early: np.ndarray  # A member that does not wait for the others, as a buffered send.
    lacks_peers: np.ndarray  # A transfer of which some members are not in the record.

    def __init__(self, **columns: np.ndarray) -> None:
        vars(self).update(columns)

    def __len__(self) -> int:
        return len(self.start)

    def __getitem__(self, chosen: np.ndarray) -> "Rows":
        """By a mask, or by row numbers."""
        return Rows(self, np.flatnonzero(chosen) if chosen.dtype == bool else chosen)

    @property
    def computes(self) -> np.ndarray:
        return self.role <= Role.EXPERTS

    @property
    def communicates(self) -> np.ndarray:
        return self.role >= Role.EXCHANGE

    @property
    def in_pipeline(self) -> np.ndarray:
        return self.role == Role.PIPELINE

    @property
    def in_microbatch(self) -> np.ndarray:
        return self.microbatch >= 0

    @property
    def in_layer(self) -> np.ndarray:
        return self.layer >= 0

    @property
    def in_pass(self) -> np.ndarray:
        return self.phase != NO_PHASE

    @property
    def is_backward(self) -> np.ndarray:
        return (self.phase == BACKWARD) | (self.phase == WEIGHTS)

    @property
    def meets(self) -> np.ndarray:
        return self.meeting >= 0

    @property
    def ns(self) -> np.ndarray:
        return self.end - self.start

    @property
    def middle(self) -> np.ndarray:
        return (self.start + self.end) // 2

    @property
    def sliver(self) -> np.ndarray:
        return self.ns // SLIVER

    @property
    def under_way(self) -> np.ndarray:
        """From when it surely runs, though clocks are read a little apart."""
        return self.start + self.sliver

    def columns(self, *names: str) -> dict[str, np.ndarray]:
        return {name: getattr(self, name) for name in names}

    def group_by(self, *keys: str | np.ndarray) -> GroupBy:
        return GroupBy(*(getattr(self, key) if isinstance(key, str) else key for key in keys))

    def replace(self, **columns: np.ndarray) -> "Pieces":
        return Pieces(**vars(self) | columns)

    def on_one_axis(self) -> "Pieces":
        """With each rank's step moved behind the one before it, so that all are worked out at once."""
        shift = end_to_end(GroupBy(self.rank_step), self.start, self.end)[self.rank_step]
        return self.replace(start=self.start + shift, end=self.end + shift)

    def take(self, rows: np.ndarray, **changed: Any) -> "Pieces":
        """A copy of these rows, with some columns set anew."""
        taken = Pieces(**{name: column[rows] for name, column in vars(self).items()})
        for name, values in changed.items():
            getattr(taken, name)[:] = values
        return taken

    def rearrange(self, order: np.ndarray | slice, added: "Pieces | None" = None) -> None:
        """Append rows and then reorder all, a column at a time so that memory does not double."""
        for name, column in vars(self).items():
            whole = column if added is None else np.concatenate([column, getattr(added, name)])
            setattr(self, name, whole[order])

    def insert(self, added: "Pieces", before: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns where each old row now stands, with -1 for row -1, and where each added one does."""
        count = len(self)
        places = np.append(np.arange(count), before - 0.5)
        order = np.argsort(places, kind="stable")
        self.rearrange(order, added)
        new_row = np.argsort(order)
        return np.append(new_row[:count], -1), new_row[count:]


class Rows(Pieces):
    """Some of the pieces, to read from. A column is copied when it is first asked for."""

    def __init__(self, whole: Pieces, rows: np.ndarray) -> None:
        self.whole, self.rows = whole, rows

    def __getattr__(self, name: str) -> np.ndarray:
        column = vars(self)[name] = getattr(self.whole, name)[self.rows]
        return column

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, chosen: np.ndarray) -> "Rows":
        return Rows(self.whole, self.rows[chosen])

    def row_of(self, found: np.ndarray) -> np.ndarray:
        """The row numbers of these places among them, with -1 for a place outside."""
        return take(self.rows, found)

    def next_user(self, users: "Rows", *keys: str) -> np.ndarray:
        """For each of these transfers, the first user with its keys to be under way after it has ended, or -1."""
        if not len(self):
            return self.rows
        of_user, of_transfer = shared_keys([*users.columns(*keys).values()], [*self.columns(*keys).values()])
        return users.row_of(asof_join(of_user, users.under_way, of_transfer, self.end, later=True))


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
            missing_as = missing.get(name, -1)
            values = texts[name].encode(column) if name in texts else column.fill_null(missing_as).to_numpy()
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
