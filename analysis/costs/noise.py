"""How much the logarithms of times vary by chance, and by the batches' sizes. A few slow ranks change neither."""

from typing import NamedTuple

import numpy as np

STAGES, PIPELINES, STEPS, MICROBATCHES = range(4)  # The axes of the samples.


class Noise(NamedTuple):
    """Variances of a step's mean microbatch."""

    loading: np.ndarray  # [stages, 1, 1]: a stage with more attention varies more with the same batches.
    own: float  # What the stages of a pipeline do not share.
    of_sizes: float
    unsteady: np.ndarray  # [pipelines, steps]: more, where one microbatch stalled and so says little of its step.


def measure_noise(samples: np.ndarray, least: float) -> Noise:
    """`least` is the variance of sound devices, which differ a little however many samples there are."""
    differences = np.diff(samples, axis=MICROBATCHES)
    spread = np.nanstd(differences, axis=(PIPELINES, STEPS, MICROBATCHES), keepdims=True)
    loading = np.nan_to_num(spread / np.nanmean(spread), nan=1).clip(0.5, 2)
    alike = samples / loading
    total = step_variance(alike)
    # A batch's size cancels in the difference of two stages.
    without_sizes = np.diff(alike, axis=STAGES) / np.sqrt(2) if len(alike) > 1 else alike
    own = min(step_variance(without_sizes), total)
    worst_stage = np.nan_to_num(np.nanmax(_scatter(without_sizes), axis=STAGES))
    return Noise(loading[..., 0], max(own, least), total - own, np.maximum(worst_stage - own, 0))


def step_variance(samples: np.ndarray) -> float:
    """Of a step's mean. It is the largest of three estimates, since each misses what its samples have in common."""
    means = np.nanmean(samples, axis=MICROBATCHES)
    _, pipelines, steps = means.shape
    by_steps = 0.0
    if steps > 2:
        by_steps = _variance_along(means, STEPS)
    elif pipelines >= 8:
        # Neighbours bear with slow nodes, but each lone slow rank spoils two of their differences. The median bears
        # with those. It is allowed three times its deviation, so that it does not win by chance.
        by_steps = min(_variance_along(means, PIPELINES), 3**2 * _variance_about_median(means, PIPELINES))
    by_microbatches = _variance_along(samples, MICROBATCHES) / microbatches_per_step(samples)
    of_ranks = np.nanmean(_scatter(samples), axis=STEPS)
    of_median_rank = float(np.nan_to_num(np.nanquantile(of_ranks, 0.5, method="lower")))
    return max(by_steps, by_microbatches, of_median_rank)


def microbatches_per_step(samples: np.ndarray) -> float:
    is_known = np.isfinite(samples)
    return max(is_known.sum() / max(is_known.any(axis=MICROBATCHES).sum(), 1), 1)


def _variance_along(values: np.ndarray, axis: int) -> float:
    """From neighbours' differences. Their median is 0.954 standard deviations for normal draws."""
    differences = np.abs(np.diff(values, axis=axis))
    if not differences.size:
        return 0.0
    return float(np.nan_to_num(np.nanmedian(differences) / 0.954) ** 2)


def _variance_about_median(values: np.ndarray, axis: int) -> float:
    """The median distance from it is 0.674 standard deviations for normal draws."""
    distances = np.abs(values - np.nanmedian(values, axis=axis, keepdims=True))
    return float(np.nan_to_num(np.nanmedian(distances) / 0.674) ** 2)


def _scatter(samples: np.ndarray) -> np.ndarray:
    """The variance of each step's mean, by how its microbatches differ beyond what they do in every step."""
    if samples.shape[STEPS] > 2:
        samples = samples - np.nanmedian(samples, axis=STEPS, keepdims=True)
    count = np.isfinite(samples).sum(axis=MICROBATCHES)
    return np.nanvar(samples, axis=MICROBATCHES, ddof=1) / count
