"""What grew in a run's slow steps, on which ranks, and what else moved with it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from moescope.analysis.sources.source import Source
from moescope.analysis.training.series import SAMPLED_STEPS, margin, sample, spread

LEAST_MOVE = 0.05

_PARTS = """
    SELECT step, rank, part, seconds - median(seconds) FILTER (NOT is_slow) OVER (PARTITION BY rank, part) AS more_s,
           is_slow
    FROM (SELECT *, step IN {slow} AS is_slow FROM rank_steps WHERE step IN {steps})
    UNPIVOT (seconds FOR part IN (data_s, compute_s, comm_s, optimizer_s, untimed_s, gc_s, cpu_wait_s))"""
# Another rank may be late in each step. Some rank always is a little, so the usual steps' latest is taken off.
_BY_PART = """
    SELECT part, avg(most_s) FILTER (is_slow) - avg(most_s) FILTER (NOT is_slow) AS more_s
    FROM (SELECT part, is_slow, max(more_s) AS most_s FROM ({parts}) GROUP BY part, is_slow, step) GROUP BY part"""
_BY_RANK = "SELECT rank, avg(more_s) FROM ({parts}) WHERE is_slow AND part = $part GROUP BY rank ORDER BY 2 DESC, 1"
# For each figure: its table, its value in a step, and how it is written.
_COMPANIONS = {
    "imbalance": (
        "load",
        "max(assignments + padding) / avg(assignments + padding)",
        "the busiest expert's load over the mean, from {:.2f} to {:.2f}",
    ),
    "tokens": ("metrics", "max(tokens_per_s * step_time_s)", "tokens in a step, from {:,.0f} to {:,.0f}"),
    "device memory": ("rank_steps", "max(allocated_bytes) / 1e9", "GPU memory, from {:.2f} to {:.2f} GB"),
    "host memory": ("rank_steps", "max(rss_bytes) / 1e9", "host memory, from {:.2f} to {:.2f} GB"),
    "clock": ("machine", "min(sm_clock_mhz)", "the slowest GPU's clock, from {:,.0f} to {:,.0f} MHz"),
    "temperature": ("machine", "max(temperature_c)", "the hottest GPU, from {:.0f} to {:.0f} C"),
}
_IN_A_STEP = """
    SELECT step, avg(value)
    FROM (SELECT step, {value} AS value FROM {table} WHERE step IN {steps} GROUP BY {keys})
    GROUP BY step"""


class Growth(NamedTuple):
    companions: dict[str, str]  # What moved with it, by name, each in words.
    part: str | None = None  # A column of `rank_steps` without its unit. None if the source does not time the parts.
    more_s: float = 0
    ranks: Sequence[int] = ()  # Those on which it grew, the most first. None do, if it is another one each time.
    all_ranks: int = 0


def growth(source: Source, slow: np.ndarray, usual: np.ndarray, excess_s: float) -> Growth:
    """`slow` and `usual` are steps' numbers, and the slow ones take `excess_s` longer."""
    companions = dict(_companions(source, slow, usual))
    if not len(usual) or source.definition("rank_steps") is None:
        return Growth(companions)
    parts = _PARTS.format(slow=sample(slow), steps=sample(slow) + sample(usual))
    by_part = source.query("rank_steps", _BY_PART.format(parts=parts)).drop_null().to_pylist()
    grown = {row["part"].removesuffix("_s"): row["more_s"] for row in by_part if row["more_s"] > excess_s / 3}
    # These two overlap the others, and so explain them.
    for name, words in (("gc", "garbage collection"), ("cpu_wait", "waiting for a CPU core")):
        if name in grown:
            companions[name] = f"{words}, by {1e3 * grown.pop(name):,.0f} ms"
    if not grown:
        return Growth(companions)
    # Ranks wait because of one that does not, so waiting is the answer only if no rank's own work grew.
    part = max(grown, key=lambda part: (part != "comm", grown[part]))
    ranks, more_s = source.query("rank_steps", _BY_RANK.format(parts=parts), part=f"{part}_s").to_pydict().values()
    late = [rank for rank, seconds in zip(ranks, more_s, strict=True) if (seconds or 0) > grown[part] / 2]
    return Growth(companions, part, grown[part], late, len(ranks))


def _companions(source: Source, slow: np.ndarray, usual: np.ndarray) -> Iterator[tuple[str, str]]:
    for name, (table, value, words) in _COMPANIONS.items():
        if source.definition(table) is None:
            continue
        # The machine is read only every few seconds.
        most = 50 * SAMPLED_STEPS if table == "machine" else SAMPLED_STEPS
        chosen = sample(slow, most) + sample(usual, most)
        keys = "step, layer" if table == "load" else "step"
        sql = _IN_A_STEP.format(value=value, table=table, steps=chosen, keys=keys)
        steps, values = (column.to_numpy() for column in source.query(table, sql).drop_null().columns)
        during, before = values[np.isin(steps, slow)], values[np.isin(steps, usual)]
        if len(during) and len(before) > 1:
            noise = spread(before) * np.sqrt(1 / len(during) + 1 / len(before))
            usual_value, slow_value = np.median(before), np.median(during)
            if abs(slow_value - usual_value) > margin(noise, LEAST_MOVE * usual_value):
                yield name, words.format(usual_value, slow_value)
