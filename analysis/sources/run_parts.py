"""What each Parquet part of a run holds, and whether it can be read. Parts are inspected once, and remembered."""

import json
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from moescope.analysis.sources import cache
from moescope.analysis.sources.grouping import changes
from moescope.instrumentation import schema
from moescope.instrumentation.labels import GC_STAGE
from moescope.planning.files import write_text

# A crash or a failing disk leaves whole sectors of zeros, which compression would never have left standing.
ZEROED_SECTOR = bytes(512)
SCAN_BYTES = 256 << 20  # A table up to this size is scanned. In a larger one, damage is found when a question reads it.
# Their steps are taken from the footers' ranges, and not read row by row.
_LARGE_TABLES = ("load", "routing", "padding_routing", "rollout", "rank_steps", "machine")
# These are not followed rank by rank, but by the rank that wrote each part.
BY_WRITER = ("metrics", "load", "rank_steps", "machine", "faults")


class ParquetPart(msgspec.Struct):
    steps: dict[int, list[int]] = {}  # By rank, the steps that have rows.
    damage: str | None = None
    only_pauses: bool = False  # `timing` with no stage but the garbage collector's, which any rank may lack.
    columns: str = ""  # Their names, joined. Older formats have fewer, and a loop may add metrics at any step.


def inspect_parts(run: Path, table: str) -> dict[Path, ParquetPart]:
    stats = {}
    for file in schema.parts(run, table):
        with suppress(FileNotFoundError):  # A resume is removing it.
            stats[file] = file.stat()
    if not stats:
        return {}
    scan = sum(stat.st_size for stat in stats.values()) <= SCAN_BYTES
    memo = cache.use(cache.combine(["parts", run.resolve()])) / f"{table}.json"
    known = {}
    with suppress(OSError, ValueError):
        known = msgspec.json.decode(memo.read_bytes(), type=dict[str, ParquetPart])
    keys = {file: cache.identity(file, stat) for file, stat in stats.items()}
    current = {key: known.get(key) or _inspect(file, table, scan) for file, key in keys.items()}
    if current.keys() != known.keys():
        with suppress(OSError):  # The answer is good without it.
            write_text(memo, msgspec.json.encode(current).decode())
    return {file: current[key] for file, key in keys.items()}


def read_error(file: Path) -> str | None:
    """Why a Parquet file cannot be read from end to end, or None if it can."""
    try:
        with pq.ParquetFile(file, page_checksum_verification=True) as parquet:
            rows = sum(batch.num_rows for batch in parquet.iter_batches())
            return None if rows == parquet.metadata.num_rows else "rows are missing from it"
    except (OSError, pa.ArrowException) as error:
        return _first_line(error)


def _inspect(file: Path, table: str, scan: bool) -> ParquetPart:
    try:
        source = pa.py_buffer(content := file.read_bytes()) if scan else file
        with pq.ParquetFile(source) as parquet:
            columns = parquet.schema_arrow.names
            if absent := {"step", "rank"}.intersection(schema.TABLES[table]).difference(columns):
                return ParquetPart(damage=f"it has no column `{min(absent)}`")
            if not parquet.metadata.num_rows:
                return ParquetPart()
            compressed = parquet.metadata.row_group(0).column(0).compression == "ZSTD"
            if scan and compressed and ZEROED_SECTOR in content:
                return ParquetPart(damage="some of its bytes have been zeroed")
            only_pauses = table == "timing" and set(_ranges(parquet, "stage") or [()]) == {(GC_STAGE, GC_STAGE)}
            return ParquetPart(_steps_by_rank(parquet, table, file), None, only_pauses, ",".join(columns))
    except (OSError, pa.ArrowException) as error:
        return ParquetPart(damage=_first_line(error))


def _steps_by_rank(parquet: pq.ParquetFile, table: str, file: Path) -> dict[int, list[int]]:
    stated = json.loads((parquet.metadata.metadata or {}).get(schema.STEPS_KEY, "{}"))
    if table not in BY_WRITER and stated.get("rows") == parquet.metadata.num_rows:
        return {int(rank): steps for rank, steps in stated["steps"].items()}
    _, writer = schema.part_origin(file) or (0, 0)
    rank_ranges = [(writer, writer)] if table in BY_WRITER else _ranges(parquet, "rank")
    ranks = {rank for ends in rank_ranges or [] for rank in ends}
    step_ranges = _ranges(parquet, "step")
    if len(ranks) == 1 and step_ranges:
        if table in _LARGE_TABLES or all(last - first <= 1 for first, last in step_ranges):
            return {ranks.pop(): sorted({step for first, last in step_ranges for step in range(first, last + 1)})}
        step = parquet.read(["step"], use_threads=False)["step"].drop_null().to_numpy()
        return {ranks.pop(): sorted(set(step[changes(step)].tolist()))}  # Hashing every row takes longer than reading.
    keys = [key for key in ("rank", "step") if key in schema.TABLES[table]]
    steps = defaultdict(list)
    for row in parquet.read(keys).drop_null().group_by(keys).aggregate([]).sort_by("step").to_pylist():
        steps[row.get("rank", 0)].append(row["step"])
    return dict(steps)


def _ranges(parquet: pq.ParquetFile, column: str) -> list[tuple] | None:
    """The least and greatest value of a column in each row group, or None if the footer does not state them."""
    metadata = parquet.metadata
    paths = metadata.schema.names
    if column not in paths:
        return None
    groups = (metadata.row_group(group) for group in range(metadata.num_row_groups))
    statistics = [group.column(paths.index(column)).statistics for group in groups]
    if not all(stated and stated.has_min_max for stated in statistics):
        return None
    return [(stated.min, stated.max) for stated in statistics]


def share_a_row(first: Path, second: Path, step: int) -> bool:
    """Whether two parts hold an identical place in this step, rather than each a different share of the step."""
    places = ("rank", "microbatch", "layer", "expert", "sample", "position", "stage", "phase", "holder")
    keys = ["step", *(name for name in places if name in pq.read_schema(first).names)]
    rows = [pq.read_table(file, columns=keys, filters=[("step", "=", step)]) for file in (first, second)]
    distinct = [table.group_by(keys).aggregate([]) for table in rows]
    together = pa.concat_tables(distinct, promote_options="permissive").group_by(keys).aggregate([])
    return len(together) < sum(map(len, distinct))


def count_assignments(files: Iterable[Path], step: int) -> int:
    tables = (pq.read_table(file, columns=["assignments"], filters=[("step", "=", step)]) for file in files)
    return sum(int(table["assignments"].to_numpy().sum()) for table in tables)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(". ")
