"""Each rank's pace: how much longer it takes than sound ranks do over equal work, and in which steps.

In logarithms, a microbatch's time on a rank is weight[stage] + size[microbatch] + pace[rank, step] + noise. A size is a
random draw that all stages of a pipeline share. A pace is 0 on a sound rank, and above that on a slow one. One stage
after another is given the slow ranks that explain most, until none explains more than chance would.
"""

import warnings
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

DEVIATIONS = 4.5  # Of noise, for a rank to be slow. Among thousands, some are far out by chance.
PENALTY = DEVIATIONS**2 / 2  # The same as a log-likelihood.


class Samples(NamedTuple):
    """Logarithms of a time over its operations' usual time. NaN where there is none."""

    microbatches: np.ndarray  # [stages, pipelines, steps, microbatches]
    fixed: np.ndarray  # [stages, pipelines, steps]: of the work that no batch changes, such as the optimizer's.


@dataclass(frozen=True, slots=True)
class Paces:
    pace: np.ndarray  # [stages, pipelines, steps]
    rival: np.ndarray  # The same shape: slow ranks of another stage that would explain the times as well.
    is_confirmed: np.ndarray  # [stages, pipelines]: its fixed work is slower too.
    is_contradicted: np.ndarray  # Its fixed work was timed, and is not.
    batches_vary: bool


def fit_paces(samples: Samples, least: float) -> Paces:
    """`least` is the pace from which a rank is slow."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # Of numpy, on groups with no sample.
        return _Fit(samples, least).run()


class _Fit:
    def __init__(self, samples: Samples, least: float) -> None:
        self.least, self.times = least, np.nanmean(samples.microbatches, axis=3)
        self.pace = np.zeros_like(self.times)
        total = _variance(samples.microbatches)
        between_stages = np.diff(samples.microbatches, axis=0) / np.sqrt(2)
        noise = min(_variance(between_stages), total) if len(between_stages) else total
        # Sound devices differ a little too, however many samples there are.
        self.noise = max(noise, (least / DEVIATIONS / 2) ** 2)
        self.size_variance = total - noise
        self.batches_vary = _variance(samples.microbatches, of_one=True) > least**2

        fixed = np.nanmedian(samples.fixed, axis=2)
        self.fixed = fixed - np.nanquantile(fixed, 0.25, axis=1, keepdims=True, method="lower")
        self.fixed_error = np.sqrt(_variance(samples.fixed[..., None]) / min(samples.fixed.shape[2], 4))
        self.is_confirmed = self.fixed > max(least, DEVIATIONS * self.fixed_error)

    def run(self) -> Paces:
        rival, open_stages = np.zeros_like(self.pace), list(range(len(self.pace)))
        proposals = {stage: self._propose(stage) for stage in open_stages}
        while proposals := {stage: found for stage, found in proposals.items() if found[1].any()}:
            best = max(proposals, key=lambda stage: proposals[stage][0])
            gain, self.pace[best] = proposals.pop(best)
            open_stages.remove(best)
            before, proposals = proposals, {stage: self._propose(stage) for stage in open_stages}
            for stage, (rival_gain, pace) in before.items():
                if rival_gain > gain - PENALTY / 2 and proposals[stage][0] < rival_gain / 2:
                    rival[stage], rival[best] = pace, self.pace[best]
        for stage in np.flatnonzero(self.pace.any(axis=(1, 2))).tolist():  # With the later stages' slow ranks known.
            self.pace[stage] = self._propose(stage)[1]
        level = self.pace.max(axis=2)
        is_contradicted = self.fixed + self.fixed_error < level / 2
        return Paces(self.pace, rival, self.is_confirmed, is_contradicted, self.batches_vary)

    def _propose(self, stage: int) -> tuple[float, np.ndarray]:
        """The slow ranks of one stage, given those of the others, and the log-likelihood that they gain."""
        times, variance = self._less_sizes(stage)
        present = np.flatnonzero(~np.isnan(times).all(axis=1))
        pace = np.zeros_like(times)
        if len(present) < 2:
            return 0.0, pace
        # Most of a stage may be slow, so the search starts from its quickest ranks.
        overall = np.nanmean(times - np.nanmean(times, axis=0), axis=1)[present]
        sound = present[np.argsort(overall)[: max(len(present) // 8, 1 + (len(present) > 4))]]
        for _ in range(3):
            above = np.nan_to_num(times - np.nanmedian(times[sound], axis=0))
            pace, penalty = self._slow_steps(stage, above, np.nanmean(variance, axis=1) * (1 + 1 / len(sound)))
            sound = present[~pace[present].any(axis=1)] if not pace[present].any(axis=1).all() else sound

        def misfit(values: np.ndarray) -> float:
            return float(np.nansum((values - np.nanmean(values, axis=0)) ** 2 / (2 * variance)))

        slow_ranks = int(pace.any(axis=1).sum())
        return misfit(times) - misfit(times - pace) - penalty - np.log1p(slow_ranks), pace

    def _less_sizes(self, stage: int) -> tuple[np.ndarray, np.ndarray]:
        """A stage's times less the sizes that the other stages show for the same microbatches, and their variance."""
        others = np.delete(self.times - self.pace, stage, axis=0)
        others -= np.nanmean(others, axis=1, keepdims=True)
        count = (~np.isnan(others)).sum(axis=0)
        trust = count * self.size_variance / (count * self.size_variance + self.noise)
        size = trust * np.nansum(others, axis=0) / np.maximum(count, 1)
        return self.times[stage] - size, self.noise + (1 - trust) * self.size_variance

    def _slow_steps(self, stage: int, above: np.ndarray, variance: np.ndarray) -> tuple[np.ndarray, float]:
        """For each rank, the set of its slowest steps that stands out most, if any does. Also their penalties' sum."""
        steps = above.shape[1]
        order = np.argsort(-above, axis=1, kind="stable")
        slowest = np.take_along_axis(above, order, axis=1)
        slowest[:, 0] = slowest[:, min(1, steps - 1)]  # One bad step is no slow rank.
        count = np.arange(1, steps + 1)
        level = np.cumsum(slowest, axis=1) / count

        # Each change between slow and sound costs as much as choosing its step does.
        place = np.argsort(order, axis=1)
        opens = np.sign(np.diff(place, axis=1))
        switches = np.pad(opens, ((0, 0), (0, 1))) - np.pad(opens, ((0, 0), (1, 0)))
        penalty = np.cumsum(np.take_along_axis(switches, order, axis=1), axis=1) * 2 * np.log(steps)
        fixed = self.fixed[stage, :, None]
        is_confirmed = self.is_confirmed[stage, :, None] & (level > fixed / 2)
        penalty = penalty - PENALTY * is_confirmed
        score = count * level**2 / (2 * variance[:, None]) - penalty - PENALTY
        score[(level < self.least) | (count < min(2, steps))] = -np.inf

        ranks, best = np.arange(len(above)), np.nan_to_num(score, nan=-np.inf).argmax(axis=1)
        is_slow, pace = score[ranks, best] > 0, level[ranks, best]
        # Where batches vary much, the fixed work measures the pace more finely.
        is_finer = is_confirmed[ranks, best] & (variance / (best + 1) > max(self.fixed_error, self.least) ** 2)
        pace = np.where(is_finer, self.fixed[stage], pace)
        in_slow_step = is_slow[:, None] & (place <= best[:, None])
        return np.where(in_slow_step, pace[:, None], 0), float(penalty[ranks, best][is_slow].sum())


def _variance(samples: np.ndarray, of_one: bool = False) -> float:
    """Of a step's mean, or `of_one` microbatch. It comes from differences of neighbours, which few faults disturb."""

    def along(values: np.ndarray, axis: int) -> float:
        differences = np.abs(np.diff(values, axis=axis))
        # The median absolute difference of two normal draws is 0.954 standard deviations.
        return float(np.nan_to_num(np.nanmedian(differences) / 0.954) ** 2) if differences.size else 0.0

    means = np.nanmean(samples, axis=3)
    _, pipelines, steps = means.shape
    count = max(np.isfinite(samples).sum() / max(np.isfinite(means).sum(), 1), 1)
    of_steps = along(means, 2) if steps > 2 else along(means, 1) if pipelines >= 8 else 0.0
    return max(along(samples, 3) / count, of_steps) * (count if of_one else 1)
