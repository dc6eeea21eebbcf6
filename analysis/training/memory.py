"""Each rank's peak memory in a run or a snapshot, what holds it, and how the estimate compares."""

from dataclasses import replace
from typing import Literal

import pyarrow as pa

from moescope.analysis.report import Report
from moescope.analysis.selection import ALL, Selection
from moescope.analysis.sources.readers.snapshot import Snapshot
from moescope.analysis.sources.source import Source
from moescope.planning.errors import CannotAnswer
from moescope.planning.memory import estimate

By = Literal["rank", "stage", "holder", "time"]

_HINT = "train as far as record.memory_step (the recorder's `memory_step`), or give a PyTorch memory snapshot"
_STAGES = """
    WITH changes AS (
        SELECT *, allocated_bytes - lag(allocated_bytes) OVER (PARTITION BY step, rank ORDER BY end_ns) AS kept_bytes
        FROM memory)
    SELECT step, rank, stage, phase, count(*) AS instances,
           max(peak_bytes) / 1e9 AS peak_gb, sum(kept_bytes) / 1e9 AS kept_gb
    FROM changes WHERE {layers} GROUP BY ALL ORDER BY step, rank, peak_gb DESC, stage, phase
"""
_HOLDERS = r"""
    WITH kinds AS (
        SELECT step, rank, regexp_replace(holder, '^layer=\d+ ', '') AS holder, tensors, bytes FROM memory_holders)
    SELECT step, rank, holder, sum(tensors)::BIGINT AS tensors, sum(bytes) / 1e9 AS size_gb,
           100 * sum(bytes) / sum(sum(bytes)) OVER (PARTITION BY step, rank) AS share_pct
    FROM kinds GROUP BY step, rank, holder ORDER BY step, rank, size_gb DESC, holder
"""
_TIME = """
    SELECT step, rank, (end_ns - min(end_ns) OVER (PARTITION BY step)) / 1e6 AS time_ms, microbatch, layer, stage,
           phase, allocated_bytes / 1e9 AS allocated_gb, peak_bytes / 1e9 AS peak_gb,
           reserved_bytes / 1e9 AS reserved_gb
    FROM memory ORDER BY step, rank, end_ns
"""
PEAKS = """
    SELECT step, rank, peak_bytes / 1e9 AS peak_gb, max(reserved_bytes) OVER ranks / 1e9 AS reserved_gb,
           stage, phase, layer, microbatch, bool_or(coalesce(stage, '') = 'out_of_memory') OVER ranks AS out_of_memory
    FROM memory WINDOW ranks AS (PARTITION BY step, rank)
    QUALIFY row_number() OVER (ranks ORDER BY peak_bytes DESC, end_ns) = 1 ORDER BY step, rank
"""


def memory(source: Source, where: Selection = ALL, by: By = "rank") -> Report:
    """By rank, the peak and where it fell. By stage, each one's peak and what it left allocated. By holder, what was
    alive at the peak. By time, every stage in order."""
    if not source.has("memory"):
        raise source.lacks("memory figures", _HINT)
    notes = ["Measured on a CPU: the bytes of live tensors, not a GPU's memory."] if source.device == "CPU" else []
    if by == "holder":
        source.require("memory_holders", f"set {'record.' if source.config else ''}memory_snapshot to true")
        notes.append("A holder is the stage that allocated a tensor, or on a GPU the line of source.")
        table = source.query("memory_holders", _HOLDERS, where)
        row = max(table.to_pylist(), key=lambda row: row["size_gb"])
        headline = f"The largest holder is {row['holder']}, with {size(1e9 * row['size_gb'])} on rank {row['rank']}."
        return source.answer(table, notes, headline=headline)
    table = source.query("memory", PEAKS, where)
    row = max(table.to_pylist(), key=lambda row: row["peak_gb"])
    match by:
        case "rank" if source.snapshots:
            return _snapshot_peaks(source, table)
        case "rank":
            table = _with_estimates(source, table, where, notes)
            notes += filter(None, [holders_in_words(source, row["step"], row["rank"])])
        case "time":
            table = source.query("memory", _TIME, where)
        case "stage" if source.snapshots:
            raise CannotAnswer(f"{source.path}: a snapshot knows no stages. Its holders are lines of source.")
        case "stage":  # What a stage kept is the change since the one before, whichever layer that was.
            sql = _STAGES.format(layers=where.condition(["layer"]))
            table = source.query("memory", sql, Selection(where.step, where.rank))
    step = "" if row["step"] is None else f" in step {row['step']}"
    stage = f", in {row['stage']}" if row["stage"] not in (None, "out_of_memory") else ""
    headline = f"Rank {row['rank']} peaks highest, at {size(1e9 * row['peak_gb'])}{step}{stage}."
    return source.answer(table, notes, headline=headline)


def _with_estimates(source: Source, peaks: pa.Table, where: Selection, notes: list[str]) -> pa.Table:
    rows, first_step, by_rank = peaks.to_pylist(), source.segments[-1].first_step, {}
    try:
        by_rank = _estimated_gb(source)
    except CannotAnswer as reason:
        notes.append(str(reason))
    estimates = [by_rank.get(row["rank"]) if by_rank and row["step"] >= first_step else None for row in rows]
    if by_rank and None in estimates:
        notes.append(f"The run was resumed at step {first_step}, perhaps with other settings: no estimate before that.")
    # A selection of layers, or a step that was cut short, need not hold the peak that the estimate is of.
    errors = [
        100 * (estimated / row["peak_gb"] - 1)
        if estimated and row["peak_gb"] and where.layer is None and not row["out_of_memory"]
        else None
        for estimated, row in zip(estimates, rows, strict=True)
    ]
    if row := next((row for row in rows if row["out_of_memory"]), None):
        notes.append(f"Rank {row['rank']} ran out of memory in step {row['step']}. `diagnose` says what to try.")
    peaks = peaks.add_column(3, "estimate_gb", pa.array(estimates, pa.float64()))
    return peaks.add_column(4, "error_pct", pa.array(errors, pa.float64()))


def _estimated_gb(source: Source) -> dict[int, float]:
    if not (config := source.config):
        raise CannotAnswer("There is no estimate, since `moescope train` did not make this run.")
    train = replace(config.train, device="cpu" if source.device == "CPU" else "cuda")
    return {predicted.rank: predicted.peak / 1e9 for predicted in estimate(replace(config, train=train))}


def _snapshot_peaks(source: Source, peaks: pa.Table) -> Report:
    peaks = peaks.select(["step", "rank", "peak_gb", "reserved_gb", "out_of_memory"])
    by_place = {(snapshot.step, snapshot.rank): snapshot for snapshot in source.snapshots}
    snapshots = [by_place[row["step"], row["rank"]] for row in peaks.to_pylist()]
    sizes = {
        "fragmented_gb": [snapshot.fragmented / 1e9 for snapshot in snapshots],
        "largest_free_gb": [snapshot.largest_free / 1e9 for snapshot in snapshots],
        "failed_gb": [snapshot.failed.size / 1e9 if snapshot.failed else None for snapshot in snapshots],
    }
    for name, values in sizes.items():
        peaks = peaks.append_column(name, pa.array(values, pa.float64()))
    worst = max(snapshots, key=lambda snapshot: (bool(snapshot.failed), snapshot.peak))
    notes = [holders_in_words(source, worst.step, worst.rank)]
    if not worst.has_history:
        notes.append("The snapshot has no history, so this is the moment at which it was taken, and not the peak.")
    return source.answer(peaks, filter(None, notes), headline=snapshot_in_words(worst))


def snapshot_in_words(snapshot: Snapshot) -> str:
    if failed := snapshot.failed:
        free = "" if failed.device_free is None else f", and {size(failed.device_free)} free on the device"
        return (
            f"Rank {snapshot.rank} failed to allocate {size(failed.size)} at {failed.line}, with "
            f"{size(failed.allocated)} allocated, {size(failed.reserved)} reserved{free}."
        )
    return (
        f"Rank {snapshot.rank} peaks at {size(snapshot.peak)} of {size(snapshot.reserved)} reserved, and ends with "
        f"{size(snapshot.fragmented)} free between live blocks."
    )


def holders_in_words(source: Source, step: int | None, rank: int) -> str:
    if not source.has("memory_holders"):
        return ""
    sql = f"FROM ({_HOLDERS}) WHERE step IS NOT DISTINCT FROM $step AND rank = $rank ORDER BY size_gb DESC LIMIT 3"
    holders = source.query("memory_holders", sql, step=step, rank=rank).to_pylist()
    shares = ", ".join(f"{row['holder']} ({row['share_pct']:.0f}%)" for row in holders)
    return f"Rank {rank}'s peak is held by tensors from: {shares}." if shares else ""


def size(count: float) -> str:
    """Of bytes."""
    return f"{count / 1e9:,.2f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"
