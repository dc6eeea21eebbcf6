"""Where a loss curve spikes, climbs, or stops being finite."""

from typing import Literal, NamedTuple

import numpy as np

from moescope.analysis.training.series import LARGE, SMALL, blocks, noise_of, spread

# More than other series need, since one rise makes a finding. Batches differ, and of 100,000 some by 5 deviations.
LOSS_DEVIATIONS = 8
NORM_JUMP = 5  # A gradient norm that jumps this many times bears a rise out, however noisy the curve.
RECENT, BLOCKS = 16, 50  # The rows that give the level before a spike, and the blocks in which a climb is sought.


class Rise(NamedTuple):
    kind: Literal["non_finite", "spike", "climb"]
    start: int  # Rows. The loss is back at `end`, unless that lies past the last.
    end: int
    level: float  # Before it.
    peak: float


def loss_rises(loss: np.ndarray, norms: np.ndarray) -> list[Rise]:
    """In order. `norms` is 0 where it is not known."""
    # Mixed precision skips a step whose gradient overflows, so such gradients count only where they never end.
    is_finite = np.isfinite(loss) & np.logical_or.accumulate(np.isfinite(norms)[::-1])[::-1]
    finite = loss[is_finite]
    known = np.where(is_finite, loss, finite.max(initial=0))
    # A policy's objective hovers about 0, and may rise as training goes well.
    is_cross_entropy = len(finite) > 1 and finite[0] > 0 and np.quantile(finite, 0.1) > 0
    # While the loss falls a long median lags above it, and a short one follows a slow rise.
    level = np.minimum(_median_of_three_before(known), _median_before(known))
    margin = np.full(len(loss), np.finfo(np.float32).max)
    if is_cross_entropy:
        usual_norm = _median_before(np.nan_to_num(norms, nan=0, posinf=0))
        jumps = (norms > NORM_JUMP * usual_norm) & (usual_norm > 0)
        # Where the curve is very smooth, a rise of a few percent still does no harm.
        margin = np.maximum(np.where(jumps, 0, LOSS_DEVIATIONS * noise_of(finite)), LARGE * level)

    loss, rises, end = np.where(is_finite, loss, np.inf), [], 0
    for start in np.flatnonzero(loss > level + margin).tolist():
        if start >= end:
            end = _first_below(loss, start, level[start] + margin[start] / 2)
            broken = np.flatnonzero(~is_finite[start:end])
            rise = Rise("spike", start, end, level[start], loss[start:end].max())
            rises.append(rise._replace(kind="non_finite", start=start + broken[0]) if len(broken) else rise)
    climb = _climb(loss[: len(loss) if is_finite.all() else is_finite.argmin()], rises) if is_cross_entropy else None
    return sorted([*rises, *filter(None, [climb])], key=lambda rise: rise.start)


def _climb(loss: np.ndarray, spikes: list[Rise]) -> Rise | None:
    """The blocks' medians show a rise that no step's neighbours do."""
    size = max(len(loss) // BLOCKS, 3)
    if len(loss) < 4 * size:
        return None
    skipped = len(loss) % size
    medians = np.median(blocks(loss, size), axis=1)
    lowest = np.minimum.accumulate(medians)
    # The second differences leave the slope out, and keep what data drawn in phases adds to the noise.
    noise = max(noise_of(loss) / np.sqrt(size), spread(np.diff(medians, 2)) / np.sqrt(6))
    height = medians - lowest - np.maximum(LOSS_DEVIATIONS * noise, LARGE * lowest)
    top = int(height.argmax())
    if height[top] <= 0:
        return None
    is_low = medians <= lowest[top] + max(2 * noise, SMALL / 2 * lowest[top])
    start = np.flatnonzero(is_low[:top])[-1]
    end = _first_below(medians, top, lowest[top] * (1 + LARGE / 2))
    first_high = skipped + size * (start + np.argmax(height[start:] > 0))
    if any(spike.start < first_high + size and spike.end > first_high for spike in spikes):  # It jumped there.
        return None
    return Rise("climb", skipped + start * size + size // 2, skipped + end * size, lowest[top], medians[top])


def _first_below(values: np.ndarray, start: int, limit: float) -> int:
    """Past the end if there is none. Most come soon, so the search widens step by step."""
    width = RECENT
    while not (below := values[start : start + width] <= limit).any() and start + width < len(values):
        width *= RECENT
    return int(start + below.argmax()) if below.any() else len(values)


def _median_of_three_before(values: np.ndarray) -> np.ndarray:
    padded = np.pad(values, (3, 0), "edge")
    first, second, third = padded[:-3], padded[1:-2], padded[2:-1]
    # np.median would copy all three twice, which on millions of steps is the command's peak of memory.
    return third.clip(np.minimum(first, second), np.maximum(first, second))


def _median_before(values: np.ndarray) -> np.ndarray:
    """Of the last whole block of RECENT rows before each. The first rows have only the three before them."""
    medians = np.median(values[: len(values) // RECENT * RECENT].reshape(-1, RECENT), axis=1)
    return np.append(_median_of_three_before(values[:RECENT]), np.repeat(medians, RECENT))[: len(values)]
