"""When a value in a series of steps stands out: beyond the series' own noise, and by enough to matter."""

from typing import Any

import numpy as np

from moescope.analysis.selection import Selection

DEVIATIONS = 4
SMALL = 0.02  # Of the usual value, for a change that lasts. Real jobs wander by less.
LARGE = 0.1  # For one that is brief, or in a figure that drifts by itself.
SAMPLED_STEPS = 64  # A wide job has a thousand rows for each.


def margin(noise: Any, least: Any) -> Any:
    """How far a value with this standard deviation must lie from the usual one. For numbers or arrays."""
    return np.maximum(DEVIATIONS * noise, least)


def spread(values: np.ndarray) -> float:
    """The standard deviation, as the middle half of the values shows it."""
    return float(1.4826 * np.median(np.abs(values - np.median(values)))) if len(values) else 0


def noise_of(values: np.ndarray) -> float:
    """One value's standard deviation, from neighbours' differences, which a shift or a slope hardly changes."""
    return spread(np.diff(values)) / np.sqrt(2)


def blocks(values: np.ndarray, size: int) -> np.ndarray:
    """A row for each `size` consecutive values. What is left over at the start is dropped."""
    return values[len(values) % size :].reshape(-1, size)


def sample(steps: np.ndarray, most: int = SAMPLED_STEPS) -> tuple[int, ...]:
    """Evenly spaced. As text, it is a list for SQL's IN."""
    rows = np.linspace(0, len(steps) - 1, min(most, len(steps))).astype(int)
    return tuple(steps[rows].tolist())


def around(steps: np.ndarray, first: int, last: int) -> Selection:
    """The steps to show for these rows, with enough on either side to compare them with."""
    more = max((last - first) // 4, 10)
    shown = steps[max(first - more, 0) : last + more + 1]
    return Selection(step=f"{shown.min()}-{shown.max()}")
