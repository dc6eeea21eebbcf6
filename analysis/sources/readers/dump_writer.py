"""Write the Parquet file that other frameworks' routing dumps are converted to: per-token experts, or counts."""

from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from moescope.analysis.sources.run_file import MAX_LAYERS
from moescope.instrumentation import schema
from moescope.planning.errors import InputError

ROWS_PER_GROUP = 1 << 17


class DumpWriter:
    def __init__(self, target: Path) -> None:
        self.num_experts: int | None = None  # If the dump states it.
        self.ep: int | None = None  # The ranks that shared the experts, if known.
        self.tp = 1  # How far apart they were.
        self.notes: list[str] = []
        self._target = target
        self._writer: pq.ParquetWriter | None = None
        self._pending: list[pa.Table] = []
        self._pending_rows = 0
        self._columns: list[str] = []
        self._highest_id = self._top_k = self._layers = 0

    def add_tokens(self, origin: object, expert_ids: np.ndarray, **columns: int | np.ndarray) -> None:
        """Add rows of `routing` from [tokens, k] ids, of which -1 is an empty slot. `origin` is for messages."""
        if not expert_ids.size:
            return
        lowest, highest, limit = expert_ids.min(), expert_ids.max(), self.num_experts or schema.MAX_EXPERTS
        if lowest < -1 or highest >= limit:
            wrong = lowest if lowest < -1 else highest
            raise InputError(f"{origin} has the expert id {wrong}. Ids run from 0 to {limit - 1}. Copy it again.")
        used = expert_ids >= 0
        lengths = used.sum(1)
        offsets = pa.array(np.r_[0, lengths.cumsum()], pa.int32())
        lists = pa.ListArray.from_arrays(offsets, expert_ids[used].astype(np.int16))
        self._highest_id = max(self._highest_id, int(highest))
        self._top_k = max(self._top_k, int(lengths.max()))
        self._add(origin, len(expert_ids), columns, expert_ids=lists)

    def add_counts(self, origin: object, assignments: np.ndarray, **columns: int | np.ndarray) -> None:
        """Add rows of `dispatch`, for a dump that does not list tokens."""
        if not assignments.size:
            return
        if assignments.min() < 0:
            raise InputError(
                f"{origin} has the count {assignments.min()}, so a counter overflowed. Record less at once."
            )
        self._add(origin, len(assignments), columns, assignments=pa.array(assignments.astype(np.int64)))

    def about(self) -> dict[str, Any]:
        return {
            "num_experts": self.num_experts or max(self._highest_id + 1, self._top_k),
            "inferred": self.num_experts is None,
            "top_k": self._top_k,
            "num_layers": self._layers,
            "columns": self._columns,
            "ep": self.ep,
            "tp": self.tp,
            "notes": self.notes,
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._flush()
        if self._writer:
            self._writer.close()

    def _add(self, origin: object, rows: int, numbers: dict[str, int | np.ndarray], **arrays: pa.Array) -> None:
        self._layers = max(self._layers, int(np.max(numbers["layer"])) + 1)
        if self._layers > MAX_LAYERS or (self.num_experts or 0) > schema.MAX_EXPERTS:
            raise InputError(f"{origin} has more layers or experts than any model. Copy it again.")
        columns = {name: np.broadcast_to(np.asarray(value, np.int64), rows) for name, value in numbers.items()}
        table = pa.table(columns | arrays)
        self._columns = table.column_names
        self._pending.append(table)
        self._pending_rows += rows
        if self._pending_rows >= ROWS_PER_GROUP:
            self._flush()

    def _flush(self) -> None:
        if self._pending:
            table = pa.concat_tables(self._pending)
            self._pending, self._pending_rows = [], 0
            self._writer = self._writer or pq.ParquetWriter(self._target, table.schema)
            self._writer.write_table(table, row_group_size=ROWS_PER_GROUP)


def wrapped_minus_one(expert_ids: np.ndarray, num_experts: int | None = None) -> np.ndarray:
    """Where an unsigned array holds a -1 that became its type's largest value."""
    largest = np.iinfo(expert_ids.dtype).max
    found = expert_ids == largest
    if expert_ids.dtype.kind != "u":
        return np.zeros_like(found)
    if largest == 255:
        # A model of 256 experts has an expert 255, and uses those just below it too.
        is_an_expert = num_experts > 255 if num_experts else ((expert_ids >= 240) & ~found).any()
        return np.zeros_like(found) if is_an_expert else found
    return found
