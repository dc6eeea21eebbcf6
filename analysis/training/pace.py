"""Split the times of steps that did equal work into a level, stalls above it, and noise."""

from math import isqrt
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from moescope.analysis.training.series import DEVIATIONS, LARGE, SMALL, blocks, margin, noise_of, spread

LASTING = 8  # This many slow steps on end are a new level. Fewer are stalls.
_FFT_ROWS = 1 << 17  # A longer series is transformed in pieces, which takes less time and memory.
_BLOCKS = 200  # A slope is fitted to this many means.


class Pace(NamedTuple):
    level: np.ndarray  # What each step would have taken without stalls or noise.
    best_yet: np.ndarray  # The lowest level that had lasted by then.
    stalls: np.ndarray
    is_due: np.ndarray  # The stalls that keep a period.
    period: int  # In rows.


def fit_pace(seconds: np.ndarray) -> Pace:
    count = len(seconds)
    if count <= LASTING:
        level = np.full(count, np.median(seconds))
        return Pace(level, level, np.zeros(count, bool), np.zeros(count, bool), 0)
    # A first guess that holds however many steps stall. Pure noise stands about one deviation above this floor.
    floor = _rolling(_rolling(seconds, LASTING, np.minimum), LASTING, np.maximum, backwards=True)
    height = seconds / floor - 1
    stalls = height > margin(np.quantile(height, 0.4), LARGE)
    for _ in range(2):
        level, _ = _level(seconds, ~stalls)
        excess = seconds / level - 1
        stalls = excess > margin(spread(excess[~stalls]), LARGE)
    period, is_due = _period(excess)
    stalls |= is_due
    if is_due.any():  # A stall far longer than the period's others has its own cause, and only fell on their beat.
        is_due &= excess < 5 * np.median(excess[is_due])
    level, is_ramp = _level(seconds, ~stalls)
    # A few quick steps set no pace.
    lasted = level if is_ramp else _rolling(level, min(isqrt(count), 4 * LASTING), np.maximum)
    return Pace(level, np.minimum.accumulate(lasted), stalls, is_due, period)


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
    least = np.median(others) + max(SMALL, clipped.max() / 4)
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
    # One step's noise as it shows in a mean of many. That is more where a slow step tends to follow a slow one.
    size = int(np.clip(len(logs) // 32, 1, 4 * LASTING))
    noise = max(noise_of(logs), noise_of(blocks(logs, size).mean(axis=1)) * np.sqrt(size))
    starts = np.array(_shifts(logs, noise))
    means = np.add.reduceat(seconds[rows], starts) / np.diff(starts, append=len(rows))
    flat = np.repeat(means, np.diff(np.append(0, rows[starts[1:]]), append=len(seconds)))
    ramp = _ramp(seconds, rows)

    def misfit(level: np.ndarray) -> float:
        return float(np.square(logs - np.log(level[rows])).sum())

    chance = (len(starts) - 2) * (DEVIATIONS * noise) ** 2  # What its further stretches gain the flat level anyway.
    if ramp is not None and misfit(ramp) < misfit(flat) + chance:
        return ramp, True
    return flat, False


def _shifts(logs: np.ndarray, noise: float, offset: int = 0) -> list[int]:
    """Where each flat stretch starts, by binary segmentation."""
    count = len(logs)
    if count < 2 * LASTING:
        return [offset]
    before = np.arange(LASTING, count - LASTING + 1)
    weight = before * (1 - before / count)
    change = np.abs(np.cumsum(logs - logs.mean())[before - 1]) / weight
    best = (change * np.sqrt(weight)).argmax()
    if change[best] < margin(noise / np.sqrt(weight[best]), SMALL / 2):
        return [offset]
    split = int(before[best])
    return _shifts(logs[:split], noise, offset) + _shifts(logs[split:], noise, offset + split)


def _ramp(seconds: np.ndarray, rows: np.ndarray) -> np.ndarray | None:
    """A level that is flat up to some row, and then rises in a straight line. None if none rises."""
    size = max(len(rows) // _BLOCKS, 1)
    x, y = blocks(rows, size).mean(axis=1), blocks(seconds[rows], size).mean(axis=1)
    if len(x) < 2 * LASTING:
        return None
    onsets = np.append(0, x[:-LASTING])
    since = np.maximum(x - onsets[:, None], 0)  # [onsets, blocks]
    centred = since - since.mean(axis=1, keepdims=True)
    slopes = centred @ y / np.square(centred).sum(axis=1)
    best = (slopes * np.linalg.norm(centred, axis=1)).argmax()
    start = y.mean() - slopes[best] * since[best].mean()
    if slopes[best] <= 0 or start <= 0:
        return None
    return start + slopes[best] * np.maximum(np.arange(len(seconds)) - onsets[best], 0)
