"""Memory that a job keeps from step to step, its rate, and the step at which it runs out."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from moescope.analysis.selection import Selection
from moescope.analysis.sources.source import Source
from moescope.analysis.step.times import WARM_UP_STEPS
from moescope.analysis.training.series import LARGE, SMALL, sample

BLOCKS = 6  # The job's steps are cut into this many.
LEAST_BYTES = 50e6
# What is held, its peak, and the least growth that counts. A GPU's allocator is exact, while a process's heap drifts
# upwards for a long time.
COLUMNS = {"GPU": ("allocated_bytes", "peak_bytes", SMALL), "host": ("rss_bytes", "peak_rss_bytes", LARGE)}

_LOGGED = "(SELECT step, NULL AS rank, memory_gb * 1e9 AS allocated_bytes, allocated_bytes AS peak_bytes FROM metrics)"
# The least in a block, since a peak comes and goes with the batch while a leak lifts the floor.
_FLOORS = """
    SELECT rank, list(step ORDER BY block) AS steps, list(bytes ORDER BY block) AS floors, max(peak) AS peak
    FROM (SELECT rank, (step - $first) * $blocks // $span AS block, arg_min(step, {held}) AS step,
                 min({held}) AS bytes, max(greatest({peak}, {held})) AS peak
          FROM {rows} WHERE step IN {steps} AND {held} > 0 GROUP BY ALL)
    GROUP BY rank HAVING count(*) = $blocks"""


class Leak(NamedTuple):
    memory: str  # GPU or host.
    rates: dict[int | None, float]  # Bytes per step, by the ranks that leak. A log names none.
    first_step: int
    last_step: int
    runs_out: tuple[int, float] | None  # After how many more steps, and the size of that GPU's memory or that node's.


def find_leaks(source: Source, where: Selection) -> list[Leak] | None:
    """In the job that trained the last selected step. None if the source does not follow memory over enough steps."""
    if source.log and "memory_gb" in source.log.columns:
        table, rows, known, memories = "metrics", _LOGGED, "memory_gb IS NOT NULL", ["GPU"]
    elif source.definition("rank_steps") and source.has("metrics"):
        table, rows, known, memories = "rank_steps", "rank_steps", "true", ["GPU", "host"]
    else:
        return None
    last = where.last("step") or np.inf
    start = max((segment.first_step for segment in source.segments if segment.first_step <= last), default=0)
    chosen = f"{known} AND step >= {start + WARM_UP_STEPS} AND {where.condition(['step'])}"
    steps = sample(source.query("metrics", f"SELECT step FROM metrics WHERE {chosen} ORDER BY step")[0].to_numpy())
    if len(steps) < 2 * BLOCKS:
        return None
    leaks = []
    for memory in memories:
        held, peak, least_growth = COLUMNS[memory]
        sql = _FLOORS.format(held=held, peak=peak, rows=rows, steps=steps)
        by_rank = source.query(table, sql, first=steps[0], span=steps[-1] - steps[0] + 1, blocks=BLOCKS).to_pylist()
        if rates := {row["rank"]: rate for row in by_rank if (rate := _rate(row, least_growth))}:
            peaks = {row["rank"]: row["peak"] for row in by_rank}
            leaks.append(Leak(memory, rates, steps[0], steps[-1], _runs_out(source, memory, rates, peaks)))
    return leaks


def _rate(row: dict, least_growth: float) -> float | None:
    """Bytes per step, if the floor rises from each block to the next and does not level off, as a cache's does."""
    floors = row["floors"]
    rates = np.diff(floors) / np.diff(row["steps"])
    rising = rates[1:]  # It may have begun on the way.
    is_steady = rising.min() > rising.mean() / 4 and rising[-2:].mean() > 0.7 * rates.mean()
    is_large = floors[-1] - floors[0] > max(LEAST_BYTES, least_growth * floors[0])
    return float(np.median(rising)) if is_steady and is_large else None


def _runs_out(source: Source, memory: str, rates: dict, peaks: dict) -> tuple[int, float] | None:
    """Of the memory that fills first. The ranks of a node share its memory."""
    sharers = defaultdict[tuple, list](list)  # By GPU or node, and its size.
    if source.log and "memory_pct" in source.log.columns:
        (size,) = source.row("metrics", "SELECT arg_max(1e11 * memory_gb / memory_pct, step) FROM metrics")
        sharers[None, size] = [None]
    for device in source.run.devices if source.run else ():
        pool = (device.rank, device.memory_bytes) if memory == "GPU" else (device.node, device.host_memory_bytes)
        sharers[pool].append(device.rank)
    ends = []
    for (_, size), ranks in sharers.items():
        if size and (rate := sum(rates.get(rank, 0) for rank in ranks)):
            free = max(size - sum(peaks.get(rank, 0) for rank in ranks), 0)
            ends.append((int(free / rate) + 1, size))
    return min(ends, default=None)
