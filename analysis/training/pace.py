"""Split the times of steps that did equal work into a level, stalls above it, and noise."""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

LASTING = 8  # This many slow steps on end are a new level. Fewer are stalls.
LEAST_CHANGE = 0.02  # Of a step's time. Real jobs wander by less.
LEAST_STALL = 0.1
DEVIATIONS = 4  # Beyond noise, for a stall and for a change of level.
_FFT_ROWS = 1 << 17  # A longer series is transformed in pieces, which takes less time and memory.
_BLOCKS = 200  # A slope is fitted to this many means.


@dataclass(frozen=True, slots=True)
class Pace:
    level: np.ndarray  # What each step would have taken without stalls or noise.
    best_yet: np.ndarray  # The lowest level that had lasted by then.
    stalls: np.ndarray
    is_due: np.ndarray  # The stalls that keep a period.
    period: int  # In rows.
    creeps: bool  # The level rises little by little.


def fit_pace(seconds: np.ndarray) -> Pace:
    count = len(seconds)
    if count <= LASTING:
        level = np.full(count, np.median(seconds))
        return Pace(level, level, np.zeros(count, bool), np.zeros(count, bool), 0, False)
    # A first guess that holds however many steps stall. Pure noise stands about one deviation above this floor.
    floor = _rolling(_rolling(seconds, LASTING, np.minimum), LASTING, np.maximum, backwards=True)
    height = seconds / floor - 1
    stalls = height > max((DEVIATIONS + 1) * np.quantile(height, 0.4), LEAST_STALL)
    for _ in range(2):
        level, _ = _level(seconds, ~stalls)
        excess = seconds / level - 1
        excess -= np.median(excess[~stalls])
        stalls = excess > max(DEVIATIONS * spread(excess[~stalls]), LEAST_STALL)
    period, is_due = _period(excess)
    stalls |= is_due
    level, is_ramp = _level(seconds, ~stalls)

    # A few quick steps set no pace.
    lasted = level if is_ramp else _rolling(level, int(np.clip(count // 10, LASTING, 4 * LASTING)), np.maximum)
    best_yet = np.minimum.accumulate(lasted)
    rise = (level - best_yet).max()
    return Pace(level, best_yet, stalls, is_due, period, creeps=bool(np.diff(level).max() < rise / 3))


def spread(values: np.ndarray) -> float:
    """The standard deviation, as the middle half of the values shows it."""
    return float(1.4826 * np.median(np.abs(values - np.median(values))))


def block_means(values: np.ndarray, size: int) -> np.ndarray:
    """Of consecutive blocks. What is left over at the start is dropped."""
    return values[len(values) % size :].reshape(-1, size).mean(axis=1)


def _rolling(values: np.ndarray, size: int, reduce: np.ufunc, backwards: bool = False) -> np.ndarray:
    """Over the window that begins at each value, or ends there. A window that would leave the series stays inside."""
    reduced = reduce.reduce(sliding_window_view(values, len(values) - size + 1))
    return np.pad(reduced, (size - 1, 0) if backwards else (0, size - 1), "edge")


def _period(excess: np.ndarray) -> tuple[int, np.ndarray]:
    """The lag at which the excess repeats itself best, and the rows that keep it, if any do.

    That they recur makes even small stalls certain.
    """
    count, fewest = len(excess), 4
    # One long stall must not outweigh the rest.
    clipped = excess.clip(0, np.partition(excess, -fewest)[-fewest])
    pieces = np.array_split(clipped - clipped.mean(), 1 + count // _FFT_ROWS)
    power = sum(np.abs(np.fft.rfft(piece, 2 ** int(np.log2(3 * len(pieces[0]))))) ** 2 for piece in pieces)
    repeats = np.fft.irfft(power)[2 : len(pieces[0]) // (fewest - 1) + 1]
    period = 2 + int((repeats >= 0.8 * repeats.max()).argmax())  # Its multiples do as well.
    phase = int(np.bincount(np.arange(count) % period, clipped).argmax())
    others = np.delete(excess, slice(phase, None, period))
    least = np.median(others) + max(DEVIATIONS / 3 * spread(others), LEAST_CHANGE, clipped.max() / 4)
    # The stalls may have begun or ended on the way: take the stretch in which high rows most outnumber the others.
    lead = np.cumsum(np.append(0, np.where(excess[phase::period] > least, 1, -1)))
    end = (lead - np.minimum.accumulate(lead)).argmax()
    start = end - lead[end::-1].argmin()
    is_due, majority = np.zeros(count, bool), lead[end] - lead[start]
    if majority >= fewest and np.mean(others > least) ** majority * count < 0.01:  # Chance would not do that.
        is_due[phase + start * period : phase + end * period : period] = True
    return period, is_due


def _level(seconds: np.ndarray, usual: np.ndarray) -> tuple[np.ndarray, bool]:
    """Flat stretches, or a ramp if that explains the usual steps as well with fewer numbers. Says which."""
    rows = np.flatnonzero(usual)
    logs = np.log(seconds[rows])
    noise = _noise(logs)
    starts = np.array(sorted(_shifts(logs, noise)))
    means = np.add.reduceat(seconds[rows], starts) / np.diff(starts, append=len(rows))
    flat = np.repeat(means, np.diff(np.append(0, rows[starts[1:]]), append=len(seconds)))
    ramp = _ramp(seconds, rows, noise)

    def misfit(level: np.ndarray) -> float:
        return float(np.square(logs - np.log(level[rows])).sum())

    if ramp is not None and misfit(ramp) < misfit(flat) + (len(starts) - 2) * (DEVIATIONS * noise) ** 2:
        return ramp, True
    return flat, False


def _noise(logs: np.ndarray) -> float:
    """One step's, as it shows in a mean of many. That is more where a slow step tends to follow a slow one."""
    size = int(np.clip(len(logs) // 32, 1, 4 * LASTING))
    between_blocks = spread(np.diff(block_means(logs, size))) * np.sqrt(size / 2) if len(logs) > 1 else 0
    between_steps = spread(np.diff(logs)) / np.sqrt(2) if len(logs) > 1 else 0
    return max(between_blocks, between_steps, 1e-4)


def _shifts(logs: np.ndarray, noise: float, offset: int = 0) -> list[int]:
    """Where each flat stretch starts, by binary segmentation."""
    count = len(logs)
    if count < 2 * LASTING:
        return [offset]
    before = np.arange(LASTING, count - LASTING + 1)
    weight = before * (1 - before / count)
    change = np.abs(np.cumsum(logs - logs.mean())[before - 1]) / weight
    deviations = change * np.sqrt(weight) / noise
    best = deviations.argmax()
    if deviations[best] < DEVIATIONS or change[best] < LEAST_CHANGE / 2:
        return [offset]
    split = int(before[best])
    return _shifts(logs[:split], noise, offset) + _shifts(logs[split:], noise, offset + split)


def _ramp(seconds: np.ndarray, rows: np.ndarray, noise: float) -> np.ndarray | None:
    """A level that is flat up to some row, and then rises in a straight line. None if none rises."""
    size = max(len(rows) // _BLOCKS, 1)
    x, y = block_means(rows, size), block_means(seconds[rows], size)
    if len(x) < 2 * LASTING:
        return None
    onsets = np.append(0, x[:-LASTING])
    since = np.maximum(x - onsets[:, None], 0)  # [onsets, blocks]
    centred = since - since.mean(axis=1, keepdims=True)
    slopes = centred @ y / np.square(centred).sum(axis=1)
    explained = np.sign(slopes) * np.square(slopes[:, None] * centred).sum(axis=1) * size / (noise * y.mean()) ** 2
    best = explained.argmax() if explained.max() > explained[0] + DEVIATIONS else 0
    start = y.mean() - slopes[best] * since[best].mean()
    if slopes[best] <= 0 or start <= 0:
        return None
    return start + slopes[best] * np.maximum(np.arange(len(seconds)) - onsets[best], 0)
