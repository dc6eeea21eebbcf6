"""Each rank's peak memory in a run or a snapshot, what holds it, and how the estimate compares."""

from dataclasses import replace
from typing import Any, Literal

import pyarrow as pa

from moescope.analysis.report import Report
from moescope.analysis.selection import ALL, Selection
from moescope.analysis.sources.readers.snapshot import Snapshot
from moescope.analysis.sources.source import Source
from moescope.planning.errors import CannotAnswer
from moescope.planning.memory import RankMemory, estimate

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
_PEAKS = """
    SELECT step, rank, peak_bytes / 1e9 AS peak_gb, max(reserved_bytes) OVER ranks / 1e9 AS reserved_gb,
           stage, phase, layer, microbatch, bool_or(stage = 'out_of_memory') OVER ranks AS out_of_memory
    FROM memory WINDOW ranks AS (PARTITION BY step, rank)
    QUALIFY row_number() OVER (ranks ORDER BY peak_bytes DESC, end_ns) = 1 ORDER BY step, rank
"""


def memory(source: Source, where: Selection = ALL, by: By = "rank") -> Report:
    """By rank, the peak and where it fell. By stage, each one's peak and what it left allocated. By holder, what was
    alive at the peak. By time, every stage in order."""
    if not source.has("memory"):
        raise source.lacks("memory figures", _HINT)
    on_cpu = source.device == "CPU"
    notes = ["Measured on a CPU: the bytes of live tensors, not a GPU's memory."] if on_cpu else []
    if by == "rank":
        return _snapshot_peaks(source, where) if source.snapshots else _peaks(source, where, notes, on_cpu)
    if by == "holder":
        source.require("memory_holders", f"set {'record.' if source.config else ''}memory_snapshot to true")
        notes.append("A holder is the stage that allocated a tensor, or on a GPU the line of source.")
        table = source.query("memory_holders", _HOLDERS, where)
        row = max(table.to_pylist(), key=lambda row: row["size_gb"])
        headline = f"The largest holder is {row['holder']}, with {size(1e9 * row['size_gb'])} on rank {row['rank']}."
        return source.answer(table, notes, headline=headline)
    headline = _highest_peak(source.query("memory", _PEAKS, where).to_pylist())
    if by == "time":
        return source.answer(source.query("memory", _TIME, where), notes, headline=headline)
    if source.snapshots:
        raise CannotAnswer(f"{source.path}: a snapshot knows no stages. Its holders are lines of source.")
    # What a stage kept is the change since the one before, whichever layer that was.
    stages = _STAGES.format(layers=where.condition(["layer"]))
    return source.answer(source.query("memory", stages, Selection(where.step, where.rank)), notes, headline=headline)


def _highest_peak(peaks: list[dict[str, Any]]) -> str:
    row = max(peaks, key=lambda row: row["peak_gb"])
    step = "" if row["step"] is None else f" in step {row['step']}"
    stage = f", in {row['stage']}" if row["stage"] not in (None, "out_of_memory") else ""
    return f"Rank {row['rank']} peaks highest, at {size(1e9 * row['peak_gb'])}{step}{stage}."


def _peaks(source: Source, where: Selection, notes: list[str], on_cpu: bool) -> Report:
    peaks = source.query("memory", _PEAKS, where)
    rows, by_rank = peaks.to_pylist(), {}
    try:
        ranks, first_step = _estimate(source, on_cpu)
        by_rank = {predicted.rank: predicted.peak / 1e9 for predicted in ranks}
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
    if failed := [row for row in rows if row["out_of_memory"]]:
        notes.append(
            f"Rank {failed[0]['rank']} ran out of memory in step {failed[0]['step']}. `diagnose` says what to try."
        )
    peaks = peaks.add_column(3, "estimate_gb", pa.array(estimates, pa.float64()))
    peaks = peaks.add_column(4, "error_pct", pa.array(errors, pa.float64()))
    fullest = max(rows, key=lambda row: row["peak_gb"])
    if holders := holders_in_words(source, fullest["step"], fullest["rank"]):
        notes.append(holders)
    return source.answer(peaks, notes, headline=_highest_peak(rows))


def _snapshot_peaks(source: Source, where: Selection) -> Report:
    peaks = source.query("memory", _PEAKS, where).select(["step", "rank", "peak_gb", "reserved_gb", "out_of_memory"])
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


def _estimate(source: Source, on_cpu: bool) -> tuple[list[RankMemory], int]:
    """The estimate for the run's config, and the step since which that config has been in force."""
    if config := source.config:
        train = replace(config.train, device="cpu" if on_cpu else "cuda")
        return estimate(replace(config, train=train)), source.segments[-1].first_step
    raise CannotAnswer("There is no estimate, since `moescope train` did not make this run.")
