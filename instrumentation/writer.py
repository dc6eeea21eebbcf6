"""Parquet parts, from rows that come step by step. Only the background thread uses this."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import pyarrow as pa
import pyarrow.parquet as pq

from moescope.instrumentation import schema

PART_BYTES = 64 << 20  # The most that a part holds, in memory.
REWRITE_BYTES = 64 << 20  # A part is sealed once its saves together have written this much.
# A reader lags by a tenth of the job's age, within these limits. Fewer saves make fewer, longer parts.
MIN_LAG_S, MIN_METRICS_LAG_S, MAX_LAG_S, MAX_STEPS_LAG_S = 5, 1, 120, 30
BYTES_PER_LAG_S = 100_000  # A large part waits longer, since each save encodes all of it again.
_STEP_TABLES = ("metrics", "rank_steps", "faults", "machine")
ROW_GROUP_ROWS = 1 << 17

Rows: TypeAlias = pa.Table | list[dict[str, Any]]


def write_part(rows: pa.Table, path: Path) -> int:
    """Returns its bytes. They are made in memory, so that a disk that hangs holds no thread inside Arrow."""
    clocks = [name for name in ("start_ns", "end_ns") if name in rows.column_names]
    seconds = [field.name for field in rows.schema if field.type == pa.float32()]
    encodings = dict.fromkeys(clocks, "DELTA_BINARY_PACKED") | dict.fromkeys(seconds, "BYTE_STREAM_SPLIT")
    # Parquet knows a list's values by their path.
    paths = [f"{field.name}.list.element" if pa.types.is_list(field.type) else field.name for field in rows.schema]
    encoded = pa.BufferOutputStream()
    pq.write_table(
        _with_steps(rows),
        encoded,
        row_group_size=ROW_GROUP_ROWS,
        compression="zstd",
        write_page_checksum=True,
        use_dictionary=[name for name in paths if name not in encodings],
        column_encoding=encodings or None,
    )
    with schema.whole_file(path) as draft:
        return draft.write_bytes(encoded.getvalue())


def _with_steps(rows: pa.Table) -> pa.Table:
    """A reader checks that no rank lacks a sampled step. Of a group's part, that would take reading all its rows."""
    if not {"rank", "microbatch"} <= set(rows.column_names) or len(rows["rank"].unique()) < 2:
        return rows
    held = rows.group_by("rank", use_threads=False).aggregate([("step", "distinct")]).to_pydict()
    steps = {rank: sorted(steps) for rank, steps in zip(held["rank"], held["step_distinct"], strict=True)}
    stated = {schema.STEPS_KEY: json.dumps({"rows": len(rows), "steps": steps})}
    return rows.replace_schema_metadata((rows.schema.metadata or {}) | stated)


def write_blocks(load: pa.Table, part: Path) -> None:
    """Sum a sealed part of `load` by blocks of steps, so that no reader has to go through all of a long run."""
    counts = [name for name in ("assignments", "tokens", "padding", "padding_tokens") if name in load.column_names]
    blocks = load.append_column("block", [(load["step"].to_numpy() - 1) // schema.BLOCK_STEPS])
    figures = [("step", "min"), ("step", "max"), *((name, "sum") for name in counts)]
    sums = blocks.group_by(["block", "layer", "expert"], use_threads=False).aggregate(figures)
    names = {"step_min": "step", "step_max": "last_step", "layer": "layer", "expert": "expert"}
    names |= {f"{name}_sum": name for name in counts}
    write_part(sums.select(list(names)).rename_columns(names), part.parent.with_name(schema.BLOCKS) / part.name)


@dataclass(slots=True)
class _Part:
    """A table's newest part, which is written again as it grows. It is sealed only when a later step comes."""

    path: Path
    first_step: int
    last_step: int
    earlier: list[Rows] = field(default_factory=list)
    newest: list[Rows] = field(default_factory=list)  # The rows of the last step, which may yet be amended.
    size: int = 0  # In memory.
    written_bytes: int = 0  # By all its saves together.
    saved: bool = False


class Writer:
    """`may_write` is asked before each save."""

    def __init__(self, run: Path, rank: int, may_write: Callable[[], bool], warn: Callable[[str, str], object]) -> None:
        self._run, self._rank, self._may_write, self._warn = run, rank, may_write, warn
        self._parts: dict[str, _Part] = {}
        self._started = time.monotonic()
        self._save_due: dict[str, float] = {}

    def add(self, table: str, step: int, rows: Rows, replace: bool = False) -> None:
        """With `replace`, these take the place of the step's rows so far."""
        part = self._parts.get(table)
        if not len(rows) or (part and step < part.first_step):
            return
        if part and step > part.last_step and (part.size >= PART_BYTES or part.written_bytes >= REWRITE_BYTES):
            self._seal(table, part)
        if (part := self._parts.get(table)) is None:
            part = self._parts[table] = _Part(self._run / table / schema.part_name(step, self._rank), step, step)
        if step > part.last_step:
            part.earlier, part.newest, part.last_step = part.earlier + part.newest, [], step
        elif replace:
            part.newest = []
        (part.newest if step == part.last_step else part.earlier).append(rows)
        part.size += rows.get_total_buffer_size() if isinstance(rows, pa.Table) else 8 * len(rows) * len(rows[0])
        part.saved = False

    def save(self, everything: bool = False) -> bool:
        """Save the parts that are due, and say whether all rows are on the disk."""
        for table, part in self._parts.items():
            if not part.saved and (everything or time.monotonic() >= self._save_due.get(table, 0)):
                self._save(table, part)
        return all(part.saved for part in self._parts.values())

    def close(self) -> None:
        if (part := self._parts.get("load")) and part.last_step - part.first_step >= schema.BLOCK_STEPS:
            self._seal("load", part)

    def _save(self, table: str, part: _Part) -> None:
        now = time.monotonic()
        max_lag_s = MAX_STEPS_LAG_S if table in _STEP_TABLES else MAX_LAG_S
        min_lag_s = MIN_METRICS_LAG_S if table == "metrics" else MIN_LAG_S
        lag_s = max((now - self._started) / 10, part.size / BYTES_PER_LAG_S, min_lag_s)
        self._save_due[table] = now + min(lag_s, max_lag_s)
        part.earlier = [_joined(table, part.earlier)] if part.earlier else []
        try:
            if self._may_write():
                part.written_bytes += write_part(_joined(table, part.earlier + part.newest), part.path)
                part.saved = True
        except OSError as error:
            self._warn(
                f"disk {error.errno}",
                f"{part.path} cannot be written: {error.strerror or error}. Training goes on. Rows wait in memory for "
                f"space, up to {PART_BYTES >> 20} MB per table, and are lost beyond that.",
            )

    def _seal(self, table: str, part: _Part) -> None:
        if not part.saved:
            self._save(table, part)
        if part.saved or part.size >= PART_BYTES:
            del self._parts[table]
        if part.saved and table == "load" and self._may_write():
            write_blocks(_joined(table, part.earlier + part.newest), part.path)


def _joined(table: str, pieces: list[Rows]) -> pa.Table:
    tables = [piece for piece in pieces if isinstance(piece, pa.Table)]
    if rows := [row for piece in pieces if isinstance(piece, list) for row in piece]:
        known = schema.arrow_schema(table)
        added = {name: pa.float64() for row in rows for name in row.keys() - schema.TABLES[table].keys()}
        tables.append(pa.Table.from_pylist(rows, pa.schema([*known, *sorted(added.items())])))
    return pa.concat_tables(tables, promote_options="default").combine_chunks()  # A loop may add a metric at any step.
