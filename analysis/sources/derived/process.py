"""One process's sound rows of a trace's four tables, as Arrow batches."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from moescope.analysis.sources import columns
from moescope.analysis.sources.columns import among, concat, numbers
from moescope.analysis.sources.database import cursor, literal
from moescope.analysis.sources.readers.events import COLUMNS
from moescope.analysis.sources.readers.trace import Trace

_PID = 0xFFFFFF  # Nsight keeps the machine in the bits above.


@dataclass(frozen=True, slots=True)
class Process:
    trace: Trace
    id: int
    last_ns: int  # The capture's end.

    def batches(self, table: str, names: list[str], kind: str | None = None) -> Iterator[pa.Table]:
        """These columns of all rows, or of those of one kind. There is always a batch."""
        if self.trace.is_all_of(table, self.id):
            # With nothing to leave out, text can stay encoded as it is stored, which DuckDB would not let it.
            text = [name for name in COLUMNS[table] if COLUMNS[table][name] == "VARCHAR"]
            for part in self.trace.parts(table):
                with part.open("rb") as stream, pq.ParquetFile(stream, read_dictionary=text) as file:
                    for group in range(file.num_row_groups):
                        batch = file.read_row_group(group, [*names, *["kind"] * bool(kind)], use_threads=False)
                        batch = _of_kind(batch, kind) if kind else batch
                        yield pa.table({name: batch[name] for name in names})  # Parts differ in what may be null.
            return
        chosen = f"process = {literal(self.id)}" + f" AND kind = {literal(kind)}" * bool(kind)
        with cursor(self.trace.db) as db:
            yield from columns.batches(db, f"SELECT {', '.join(names)} FROM ({self.trace.table(table)}) WHERE {chosen}")

    def fetch(self, tables: list[str], names: list[str]) -> pa.Table:
        return concat([batch for table in tables for batch in self.batches(table, names)])

    def ranges(self, names: list[str], kind: str | None = None) -> Iterator[pa.Table]:
        """A range that the capture cut off stays open to the capture's end, and is marked as `cut`."""
        for batch in self.batches("ranges", names, kind):
            ends = batch["end_ns"]
            closed = batch.set_column(names.index("end_ns"), "end_ns", ends.fill_null(self.last_ns))
            yield closed.append_column("cut", ends.is_null())

    def main_thread(self) -> int | None:
        """The thread that has the process's id, if it did anything."""
        for table in ("calls", "ranges"):
            for batch in self.batches(table, ["thread"]):
                threads = numbers(batch, "thread")
                if len(main := threads[np.isin(threads, [self.id, self.id & _PID])]):
                    return int(main[0])
        return None


def _of_kind(batch: pa.Table, kind: str) -> pa.Table:
    """The names of other kinds' rows leave the dictionary with them."""
    rows = batch.filter(among(batch, "kind", kind))
    return rows.set_column(rows.column_names.index("name"), "name", rows["name"].cast(pa.string()).dictionary_encode())
