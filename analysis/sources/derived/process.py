"""Read one process's rows from a trace's tables, as Arrow batches."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from moescope.analysis.sources.columns import among, concat, without_unused_names
from moescope.analysis.sources.readers.events import COLUMNS
from moescope.analysis.sources.readers.parts import read_part


@dataclass(frozen=True, slots=True)
class ProcessTables:
    parts: dict[str, list[Path]]  # By table.
    main_thread: int | None  # The thread that has the process's id, if it did anything.
    last_ns: int  # The capture's end.

    def batches(self, table: str, names: list[str]) -> Iterator[pa.Table]:
        """These columns of all rows. There is always a batch."""
        for part in self.parts[table]:
            yield read_part(part, table, names)
        if not self.parts[table]:
            yield pa.schema({name: COLUMNS[table][name] for name in names}).empty_table()

    def fetch(self, tables: list[str], names: list[str]) -> pa.Table:
        tables = [table for table in tables if self.parts[table]] or tables[:1]
        return concat([batch for table in tables for batch in self.batches(table, names)])

    def ranges(self, names: list[str]) -> Iterator[pa.Table]:
        """A range that the capture cut off stays open to the capture's end, and is marked as `cut`."""
        for batch in self.batches("ranges", names):
            ends = batch["end_ns"]
            closed = batch.set_column(names.index("end_ns"), "end_ns", ends.fill_null(self.last_ns))
            yield closed.append_column("cut", ends.is_null())

    def user_ranges(self, names: list[str]) -> pa.Table:
        batches = self.ranges([*names, "kind"])
        return concat([without_unused_names(batch.filter(among(batch, "kind", "user"))) for batch in batches])
