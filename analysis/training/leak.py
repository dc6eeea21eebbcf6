"""Memory that a job keeps from step to step, its rate, and the step at which it runs out."""

from collections import Counter
from dataclasses import dataclass
from typing import Literal

import numpy as np

from moescope.analysis.selection import Selection
from moescope.analysis.sources.source import Source
from moescope.analysis.step.times import WARM_UP_STEPS

BLOCKS, STEPS_IN_A_BLOCK = 6, 16  # The job's steps are cut into blocks, and this many of each are read.
LEAST_BYTES = 50e6
# Of what it held at first. A GPU's allocator is exact, while a process's heap drifts upwards for a long time.
LEAST_GROWTH = {"device": 0.01, "host": 0.1}

# The least in a block, since a peak comes and goes with the batch while a leak lifts the floor.
_FLOORS = """
    SELECT rank, list(step ORDER BY block) AS steps, list(bytes ORDER BY block) AS floors, max(peak) AS peak
    FROM (SELECT rank, (step - {first}) * {blocks} // {span} AS block, arg_min(step, bytes) AS step,
                 min(bytes) AS bytes, max(greatest(peak, bytes)) AS peak
          FROM ({rows}) WHERE step IN {steps} AND bytes > 0 GROUP BY ALL)
    GROUP BY rank HAVING count(*) = {blocks}"""


@dataclass(frozen=True, slots=True)
class Leak:
    memory: Literal["device", "host"]
    ranks: list[int | None]  # The one that leaks fastest first. A log names none.
    first_step: int
    last_step: int
    bytes_per_step: float
    limit: float | None  # The GPU's memory, or the node's.
    runs_out: int | None  # The step.


def find_leaks(source: Source, where: Selection) -> list[Leak] | None:
    """In the job that trained the last selected step. None if the source does not follow memory over enough steps."""
    if source.log and "memory_gb" in source.log.columns:
        table, forms = "metrics", {"device": "SELECT step, NULL AS rank, memory_gb * 1e9 AS bytes, bytes AS peak"}
        known = "memory_gb IS NOT NULL"
    elif source.definition("rank_steps"):
        table, known = "rank_steps", "true"
        forms = {
            "device": "SELECT step, rank, allocated_bytes AS bytes, peak_bytes AS peak",
            "host": "SELECT step, rank, rss_bytes AS bytes, peak_rss_bytes AS peak",
        }
    else:
        return None
    last = where.spans()["step"][-1][1] if where.step is not None else np.inf
    start = max((segment.first_step for segment in source.segments if segment.first_step <= last), default=0)
    chosen = f"{known} AND step >= {start + WARM_UP_STEPS} AND {where.condition(['step'])}"
    if not source.has("metrics"):
        return None
    steps = source.query("metrics", f"SELECT step FROM metrics WHERE {chosen} ORDER BY step")["step"].to_numpy()
    if len(steps) < 2 * BLOCKS:
        return None
    sampled = tuple(np.unique(steps[np.linspace(0, len(steps) - 1, BLOCKS * STEPS_IN_A_BLOCK).astype(int)]).tolist())
    leaks = []
    for memory, rows in forms.items():
        span = steps[-1] - steps[0] + 1
        sql = _FLOORS.format(rows=f"{rows} FROM {table}", first=steps[0], span=span, blocks=BLOCKS, steps=sampled)
        by_rank = source.query(table, sql).to_pylist()
        rates = {row["rank"]: rate for row in by_rank if (rate := _rate(row, LEAST_GROWTH[memory]))}
        if rates:
            peaks = {row["rank"]: row["peak"] for row in by_rank}
            limit, steps_left = _room(source, memory, rates, peaks)
            ranks, runs_out = sorted(rates, key=lambda rank: -rates[rank]), steps_left and steps[-1] + steps_left
            leaks.append(Leak(memory, ranks, int(steps[0]), int(steps[-1]), rates[ranks[0]], limit, runs_out))  # type: ignore[arg-type]
    return leaks


def _rate(row: dict, least_growth: float) -> float | None:
    """Bytes per step, if the floor rises from each block to the next and does not level off, as a cache's does."""
    steps, floors = np.array(row["steps"]), np.array(row["floors"], float)
    rates = np.diff(floors) / np.diff(steps)
    # It may have begun on the way.
    rising = rates[len(rates) // 3 :]
    is_steady = rising.min() > 0 and rising[-2:].mean() > 0.7 * rates.mean() and rising.min() > rising.mean() / 4
    is_large = floors[-1] - floors[0] > max(LEAST_BYTES, least_growth * floors[0])
    return float(np.median(rising)) if is_steady and is_large else None


def _room(source: Source, memory: str, rates: dict, peaks: dict) -> tuple[float | None, int | None]:
    """The size of the memory that fills first, and the steps until it does. The ranks of a node share its memory."""
    pools: dict[int | None, tuple[int | None, float | None]]  # Each rank's GPU or node, and its size.
    if source.log:
        if "memory_pct" not in source.log.columns:
            return None, None
        size = source.query("metrics", "SELECT arg_max(1e11 * memory_gb / memory_pct, step) FROM metrics")[0][0].as_py()
        pools = {None: (None, size)}
    else:
        devices = source.run.devices if source.run else ()
        pools = {
            device.rank: (device.rank, device.memory_bytes)
            if memory == "device"
            else (device.node, device.host_memory_bytes)
            for device in devices
        }
    used, growing, sizes = Counter[int | None](), Counter[int | None](), dict(pools.values())
    for rank, (pool, _) in pools.items():
        used[pool] += peaks.get(rank, 0)
        growing[pool] += rates.get(rank, 0)
    left = [(max(size - used[pool], 0) / growing[pool], size) for pool, size in sizes.items() if size and growing[pool]]
    steps, size = min(left, default=(None, None))
    return size, None if steps is None else int(steps) + 1
