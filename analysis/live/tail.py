"""The last steps of a table that a job is writing. A part is read only when it is new or has grown."""

import os
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from moescope.instrumentation import schema


class Tail:
    """For the tables that rank 0 writes, `metrics` and `load`."""

    def __init__(self, run: Path, table: str, steps: int) -> None:
        self._folder, self._steps = run / table, steps
        self._schema = schema.arrow_schema(table)
        self._parts: dict[str, tuple[tuple[int, int], pa.Table]] = {}  # By name: its version, and its rows.
        self.rows = self._schema.empty_table()
        self.damaged: set[str] = set()

    def refresh(self) -> bool:
        """Returns whether `rows` has changed."""
        try:
            names = sorted((name for name in os.listdir(self._folder) if schema.part_origin(Path(name))), reverse=True)
        except FileNotFoundError:
            names = []
        parts, first_step = {}, None
        for name in names:
            if (part := self._part(name)) is None:
                continue
            parts[name] = part
            first_step = first_step or pc.max(part[1]["step"]).as_py() - self._steps + 1
            if pc.min(part[1]["step"]).as_py() <= first_step:
                break
        changed = parts.keys() != self._parts.keys() or any(part is not self._parts[n] for n, part in parts.items())
        self._parts = parts
        if changed:
            rows = pa.concat_tables([self._schema.empty_table(), *(rows for _, rows in reversed(parts.values()))])
            self.rows = rows.filter(pc.field("step") >= (first_step or 0))
        return changed

    def _part(self, name: str) -> tuple[tuple[int, int], pa.Table] | None:
        try:
            stat = (self._folder / name).stat()
            version = (stat.st_ino, stat.st_mtime_ns)
            if name in self._parts and self._parts[name][0] == version:
                return self._parts[name]
            with open(self._folder / name, "rb") as file:  # Opened once, since the job may replace it.
                rows = pq.ParquetFile(file, page_checksum_verification=True).read(self._schema.names)
            rows = rows.select(self._schema.names).cast(self._schema)
        except FileNotFoundError:  # A resume has just removed it.
            return None
        except (OSError, KeyError, pa.ArrowException):
            self.damaged.add(str(self._folder / name))
            return None
        if not rows.num_rows:
            return None
        return version, rows.filter(pc.field("step") > pc.max(rows["step"]).as_py() - self._steps)
