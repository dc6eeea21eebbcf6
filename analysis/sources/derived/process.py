"""Read one process's rows from a trace's tables, as Arrow batches."""

from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa

from moescope.analysis.sources import columns
from moescope.analysis.sources.columns import among, concat, numbers, read_parquet, without_unused_names
from moescope.analysis.sources.database import cursor, literal, parquet
from moescope.analysis.sources.readers.trace import Trace

_PID = 0xFFFFFF  # Nsight keeps the machine in the bits above.
_LOADED_ROWS = 200_000  # A table with fewer is read once, and kept for all of the trace's processes.


@dataclass(frozen=True, slots=True)
class ProcessTables:
    trace: Trace
    id: int
    last_ns: int  # The capture's end.

    def batches(self, table: str, names: list[str], kind: str | None = None) -> Iterator[pa.Table]:
        """These columns of all rows, or of those of one kind. There is always a batch."""
        has_all = all(process["process"] == self.id for process in self.trace.survey(table)["processes"])
        if self.trace.rows(table) <= _LOADED_ROWS:
            rows = self.trace.load(table)
            rows = rows if has_all else rows.filter(numbers(rows, "process") == self.id)
            yield _of_kind(rows, kind, names) if kind else rows.select(names)
        elif has_all:
            for part in self.trace.parts(table):
                for batch in read_parquet(part, [*names, "kind"] if kind else names):
                    yield _of_kind(batch, kind, names) if kind else batch
        else:
            chosen = f"process = {literal(self.id)}" + (f" AND kind = {literal(kind)}" if kind else "")
            with cursor(self.trace.db) as db:
                stored = parquet(self.trace.parts(table))
                yield from columns.batches(db, f"SELECT {', '.join(names)} FROM {stored} WHERE {chosen}")

    def fetch(self, tables: list[str], names: list[str]) -> pa.Table:
        batches = [batch for table in tables for batch in self.batches(table, names)]
        return concat([batch for batch in batches if len(batch)] or batches[:1])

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
                if len(main := threads[(threads == self.id) | (threads == self.id & _PID)]):
                    return int(main[0])
        return None


def _of_kind(batch: pa.Table, kind: str, names: list[str]) -> pa.Table:
    return without_unused_names(batch.select(names).filter(among(batch, "kind", kind)))
