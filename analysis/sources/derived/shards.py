"""Write the attributed tables in shards: a Parquet file for several processes, with ranks and on one time axis.

A job of thousands of ranks then has tens of files, and a query over all ranks opens no more.
"""

import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from moescope.analysis.sources import cache
from moescope.analysis.sources.columns import BATCH_ROWS, concat, nullable, numbers, parquet_writer
from moescope.analysis.sources.derived.process import ProcessTables
from moescope.analysis.sources.derived.ranks import RankSource, surveyed_processes
from moescope.analysis.sources.derived.vocabulary import NameRules
from moescope.analysis.sources.readers.events import COLUMNS
from moescope.analysis.sources.readers.trace import Trace
from moescope.planning.errors import InputError

SHARD_ROWS = 300_000  # Of all tables together. A larger process is a shard by itself.
_FEWEST_SHARDS = 8  # Enough to keep several cores busy.
_TIMES = ("start_ns", "end_ns", "launch_start_ns", "launch_end_ns", "sync_end_ns", "operator_start_ns")


@dataclass(frozen=True, slots=True)
class ShardProcess:
    """One process of one file."""

    number: int
    file: int
    path: Path
    process: int
    tables: ProcessTables
    shift_ns: int  # What puts its times on the capture's axis.
    members: tuple[RankSource, ...]
    rows: int


def plan(traces: list[Trace], members: list[RankSource]) -> list[list[ShardProcess]]:
    """The processes of each shard, in order of rank."""
    by_process: dict[tuple[int, int], list[RankSource]] = {}
    for member in members:
        by_process.setdefault((member.file, member.process), []).append(member)
    origin = min(trace.about["base_ns"] for trace in traces)
    units: list[ShardProcess] = []
    for file, trace in enumerate(traces):
        processes = surveyed_processes(trace)
        ends = (survey.end_ns for surveys in processes.values() for name, survey in surveys.items() if name != "calls")
        last_ns, shift_ns = max(ends, default=0), trace.about["base_ns"] - origin
        for process, surveys in (processes or {0: {}}).items():  # Even an empty trace gives its tables their columns.
            parts = {table: trace.parts(table, process) for table in COLUMNS}
            main_threads = (survey.main_thread for survey in surveys.values() if survey.main_thread is not None)
            tables = ProcessTables(parts, next(main_threads, None), last_ns)
            ranks, rows = tuple(by_process.get((file, process), ())), sum(survey.rows for survey in surveys.values())
            units.append(ShardProcess(len(units), file, trace.file, process, tables, shift_ns, ranks, rows))
    units.sort(key=lambda unit: unit.members[0].rank or 0 if unit.members else -1)
    limit = min(SHARD_ROWS, sum(unit.rows for unit in units) // _FEWEST_SHARDS)
    shards: list[list[ShardProcess]] = []
    held = 0
    for unit in units:
        if not shards or held + unit.rows > limit:
            shards.append([])
            held = 0
        shards[-1].append(unit)
        held += unit.rows
    return shards


def write(folder: Path, units: list[ShardProcess], tables: tuple[str, ...], vocabulary: NameRules) -> Counter[str]:
    """Make a cache entry with `TABLE.parquet` for each of the tables. Returns what was counted on the way."""

    def fill(draft: Path) -> None:
        draft.mkdir()
        files = {table: _BufferedParquet(draft / f"{table}.parquet") for table in tables}
        counts: Counter[str] = Counter()
        for unit in units:
            try:
                counts.update(_add(unit, vocabulary, files))
            except InputError as error:
                raise InputError(f"{unit.path}: {error}") from None
        for file in files.values():
            file.close()
        (draft / "counts.json").write_text(json.dumps(counts))

    return Counter(json.loads((cache.entry(folder, fill) / "counts.json").read_text()))


class _BufferedParquet:
    """Gathers small tables into row groups."""

    def __init__(self, path: Path) -> None:
        self._path, self._held, self._rows = path, list[pa.Table](), 0
        self._writer: pq.ParquetWriter | None = None

    def add(self, rows: pa.Table) -> None:
        self._held.append(rows)
        self._rows += len(rows)
        if self._rows >= BATCH_ROWS:
            self._flush()

    def close(self) -> None:
        self._flush()
        assert self._writer is not None  # Every process gives a table, if only an empty one.
        self._writer.close()

    def _flush(self) -> None:
        if self._held:
            rows, self._held, self._rows = concat(self._held), [], 0
            self._writer = self._writer or parquet_writer(self._path, rows)
            self._writer.write_table(rows, row_group_size=BATCH_ROWS)


def _add(unit: ShardProcess, vocabulary: NameRules, files: dict[str, _BufferedParquet]) -> Counter[str]:
    for batch in unit.tables.batches("calls", list(COLUMNS["calls"])) if "calls" in files else ():
        files["calls"].add(_on_host(unit, batch))
    if set(files) == {"calls"}:
        return Counter()
    from moescope.analysis.sources.derived.attribution import Attribution

    one_rank = any(member.whole_process for member in unit.members)
    pp = unit.members[0].position.get("pp", (0, None)) if unit.members else (0, None)
    attribution = Attribution(unit.tables, vocabulary, one_rank, "activity" in files, pp)
    if "activity" in files:
        activity = attribution.activity()
        ids, ranks = (unit.number << 32) + np.arange(len(activity)), _ranks(unit, numbers(activity, "device"))
        files["activity"].add(_with_rank_and_shift(unit, activity.append_column("id", pa.array(ids)), ranks))
        rows, after = attribution.waits()
        after_ids = nullable(ids[after], after < 0)
        files["waits"].add(pa.table({"rank": nullable(ranks[rows]), "id": ids[rows], "after_id": after_ids}))
        files["steps"].add(_on_host(unit, attribution.steps()))
    for batch in attribution.ranges() if "ranges" in files else ():
        files["ranges"].add(_on_host(unit, batch))
    for batch in attribution.totals() if "totals" in files else ():
        files["totals"].add(batch)
    return attribution.counts


def _on_host(unit: ShardProcess, rows: pa.Table) -> pa.Table:
    devices = numbers(rows, "device") if "device" in rows.column_names else np.full(len(rows), -1)
    return _with_rank_and_shift(unit, rows, _ranks(unit, devices, on_host=True))


def _ranks(unit: ShardProcess, devices: np.ndarray, on_host: bool = False) -> np.ndarray:
    """Each row's rank, or −1. What the host does for none of its devices goes to its first rank."""
    first = unit.members[0] if unit.members else None
    covers_all = first and (on_host or first.whole_process or first.device is None)
    ranks = np.full(len(devices), first.rank if first and covers_all else -1, np.int32)
    for member in unit.members:
        ranks[devices == member.device] = member.rank or 0  # Every member has a rank by now.
    return ranks


def _with_rank_and_shift(unit: ShardProcess, rows: pa.Table, ranks: np.ndarray) -> pa.Table:
    columns = dict(zip(rows.column_names, rows.columns, strict=True))
    if unit.shift_ns:
        columns |= {name: pc.add(columns[name], unit.shift_ns) for name in _TIMES if name in columns}
    origin = {"file": np.full(len(rows), unit.file, np.int32), "process": np.full(len(rows), unit.process)}
    return pa.table({"rank": nullable(ranks)} | origin | columns)
