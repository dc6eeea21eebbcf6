"""Each rank's pace: how much longer it takes than sound ranks do over equal work, and in which steps.

In logarithms, a microbatch's time on a rank is weight[stage] + loading[stage] × size[microbatch] + pace[rank, step] +
noise. A size is a random draw that all stages of a pipeline share. A pace is 0 on a sound rank, and above that on a
slow one. Ranks that no size could explain are slow from the start. Then the stage whose slow ranks explain most is
given them, and so on, until none explains more than chance would.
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
    is_rivalled: np.ndarray  # [stages, pipelines]: slow in only one of two accounts that explain the times as well.
    is_confirmed: np.ndarray  # Its fixed work is slower too.
    is_contradicted: np.ndarray  # Its fixed work was timed, and is not.
    batches_vary: bool


def fit_paces(samples: Samples, least: float) -> Paces:
    """`least` is the pace from which a rank is slow."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # Of numpy, on groups with no sample.
        return _Fit(samples, least).run()


class _Proposal(NamedTuple):
    """The slow ranks of one stage."""

    pace: np.ndarray
    penalty: float  # In log-likelihood, for choosing those ranks and steps.


class _Fit:
    def __init__(self, samples: Samples, least: float) -> None:
        self.least, self.times = least, np.nanmean(samples.microbatches, axis=3)
        # A stage with more attention and no output layer varies more with the same batches.
        spread = np.nanstd(np.diff(samples.microbatches, axis=3), axis=(1, 2, 3), keepdims=True)
        self.loading = np.nan_to_num(spread / np.nanmean(spread), nan=1).clip(0.5, 2)[..., 0]
        alike = samples.microbatches / self.loading[..., None]
        total, between_stages = _variance(alike), np.diff(alike, axis=0) / np.sqrt(2)
        noise = min(_variance(between_stages), total) if len(between_stages) else total
        # Sound devices differ a little too, however many samples there are.
        self.noise = max(noise, (least / DEVIATIONS / 2) ** 2)
        self.size_variance = total - noise
        # One microbatch that stalls says little of its step.
        own = _scatter(between_stages if len(between_stages) else alike)
        self.unsteady = np.maximum(np.nan_to_num(np.nanmax(own, axis=0)) - (noise if len(alike) > 1 else total), 0)
        self.batches_vary = _variance(samples.microbatches, of_one=True) > least**2

        fixed = np.nanmedian(samples.fixed, axis=2)
        self.fixed = fixed - np.nanquantile(fixed, 0.25, axis=1, keepdims=True, method="lower")
        self.fixed_error = np.sqrt(_variance(samples.fixed[..., None]) / min(samples.fixed.shape[2], 4))
        is_slower = self.fixed > max(least, DEVIATIONS * self.fixed_error)
        # Shards of an optimizer may differ. They do if most ranks that take longer over theirs are not slow otherwise.
        stages = range(len(self.times))
        self.chosen = [_Proposal(np.zeros_like(times), 0.0) for times in self.times]
        overall = np.nanmean([self._less_sizes(stage, self.noise)[0] for stage in stages], axis=2)
        above = overall - np.nanmedian(np.where(is_slower, np.nan, overall), axis=1, keepdims=True)
        votes = np.where(above > self.fixed / 2, 1, -2) * is_slower
        self.is_confirmed = is_slower & (votes.sum(axis=1, keepdims=True) >= 0)

    def run(self) -> Paces:
        stages = range(len(self.times))
        beyond_any_size = self.loading**2 * (self.noise + 4 * self.size_variance + self.unsteady)
        self.chosen = [self._propose(stage, self.times[stage], beyond_any_size[stage], credit=0) for stage in stages]
        for stage in (stage for stage in stages if self.chosen[stage].pace.any()):  # Their paces, more finely.
            pace, penalty = self._improve(stage)[1]
            self.chosen[stage] = _Proposal(pace * self.chosen[stage].pace.any(axis=1, keepdims=True), penalty)

        # Slow ranks of one stage look much like the other pipelines' ranks of another, so two beginnings are tried.
        start, first_moves = self.chosen, [self._improve(stage) for stage in stages]
        ends = []
        for stage in sorted(stages, key=lambda stage: -first_moves[stage][0])[:2]:
            gain, proposal = first_moves[stage]
            self.chosen = [*start[:stage], proposal, *start[stage + 1 :]] if gain > 0 else [*start]
            gain = gain + self._descend() if gain > 0 else 0
            ends.append((gain, np.array([chosen.pace for chosen in self.chosen])))
        (gain, pace), (other_gain, other) = (sorted(ends, key=lambda end: -end[0]) * 2)[:2]
        is_slow, is_other = pace.any(axis=2), other.any(axis=2)
        is_tie = other_gain > gain - PENALTY / 2 and (is_other & ~is_slow).any()
        is_contradicted = self.fixed + self.fixed_error < pace.max(axis=2) / 2
        return Paces(pace, (is_slow != is_other) & is_tie, self.is_confirmed, is_contradicted, self.batches_vary)

    def _descend(self) -> float:
        """Improve one stage at a time, and return the log-likelihood that it gains."""
        total = 0.0
        for _ in range(2 * len(self.times)):
            moves = [(*self._improve(stage), stage) for stage in range(len(self.times))]
            gain, proposal, stage = max(moves, key=lambda move: move[0])
            if gain < 1:
                break
            total, self.chosen[stage] = total + gain, proposal
        return total

    def _improve(self, stage: int) -> tuple[float, _Proposal]:
        """A stage's slow ranks given those of the others, and the log-likelihood that they gain over its own."""
        proposal = self._propose(stage, *self._less_sizes(stage, self.noise), credit=PENALTY)
        # The model is right only to a few percent, and such errors are not to decide between the stages.
        times, variance = self._less_sizes(stage, self.noise + (self.least / 2) ** 2)

        def misfit(proposal: _Proposal) -> float:
            left = times - proposal.pace
            return float(np.nansum((left - np.nanmean(left, axis=0)) ** 2 / (2 * variance))) + proposal.penalty

        return misfit(self.chosen[stage]) - misfit(proposal), proposal

    def _less_sizes(self, stage: int, noise: float) -> tuple[np.ndarray, np.ndarray]:
        """A stage's times less the sizes that the other stages show for the same microbatches, and their variance."""
        others = np.delete((self.times - [chosen.pace for chosen in self.chosen]) / self.loading, stage, axis=0)
        others -= np.nanmean(others, axis=1, keepdims=True)
        count = (~np.isnan(others)).sum(axis=0)
        trust = count * self.size_variance / (count * self.size_variance + noise)
        size = self.loading[stage] * trust * np.nansum(others, axis=0) / np.maximum(count, 1)
        variance = noise + (1 - trust) * self.size_variance + self.unsteady
        return self.times[stage] - size, self.loading[stage] ** 2 * variance

    def _propose(self, stage: int, times: np.ndarray, variance: np.ndarray, credit: float) -> _Proposal:
        """A rank whose fixed work is slower too gets the `credit`, in log-likelihood."""
        present = np.flatnonzero(~np.isnan(times).all(axis=1))
        if len(present) < 2:
            return _Proposal(np.zeros_like(times), 0.0)
        # Most of a stage may be slow, so the search starts from its quickest ranks.
        overall = np.nanmean(times - np.nanmean(times, axis=0), axis=1)[present]
        sound = present[np.argsort(overall)[: max(len(present) // 8, 1 + (len(present) > 4))]]
        for _ in range(3):
            above = np.nan_to_num(times - np.nanmedian(times[sound], axis=0))
            pace, penalty = self._slow_steps(stage, above, variance + np.median(variance) / len(sound), credit)
            sound = present[~pace[present].any(axis=1)] if not pace[present].any(axis=1).all() else sound
        return _Proposal(pace, penalty + np.log1p(pace.any(axis=1).sum()))

    def _slow_steps(
        self, stage: int, above: np.ndarray, variance: np.ndarray, credit: float
    ) -> tuple[np.ndarray, float]:
        """For each rank, the set of its slowest steps that stands out most, if any does. Also their penalties' sum."""
        steps = above.shape[1]
        order = np.argsort(-above, axis=1, kind="stable")
        slowest = np.take_along_axis(above, order, axis=1)
        slowest[:, 0] = slowest[:, min(1, steps - 1)]  # One bad step is no slow rank.
        count = np.arange(1, steps + 1)
        weight = 1 / np.take_along_axis(variance, order, axis=1)
        variance = 1 / np.cumsum(weight, axis=1)  # Of each level.
        level = np.cumsum(weight * slowest, axis=1) * variance

        # Each change between slow and sound costs as much as choosing its step does.
        place = np.argsort(order, axis=1)
        opens = np.sign(np.diff(place, axis=1))
        switches = np.pad(opens, ((0, 0), (0, 1))) - np.pad(opens, ((0, 0), (1, 0)))
        penalty = np.cumsum(np.take_along_axis(switches, order, axis=1), axis=1) * 2 * np.log(steps)
        fixed = self.fixed[stage, :, None]
        is_confirmed = self.is_confirmed[stage, :, None] & (level > fixed / 2)
        score = level**2 / (2 * variance) - penalty - PENALTY + credit * is_confirmed
        score[(level < self.least) | (count < min(2, steps))] = -np.inf

        ranks, best = np.arange(len(above)), np.nan_to_num(score, nan=-np.inf).argmax(axis=1)
        is_slow, pace = score[ranks, best] > 0, level[ranks, best]
        # Where batches vary much, the fixed work measures the pace more finely.
        is_finer = is_confirmed[ranks, best] & (variance[ranks, best] > max(self.fixed_error, self.least) ** 2)
        pace = np.where(is_finer, self.fixed[stage], pace)
        in_slow_step = is_slow[:, None] & (place <= best[:, None])
        # Ranks that are slow in the same steps have one cause, and pay for those steps once.
        payers = np.unique(in_slow_step, axis=0, return_index=True)[1]
        paid = (penalty[ranks, best] * is_slow)[payers].sum() - credit * is_confirmed[ranks, best][is_slow].sum()
        return np.where(in_slow_step, pace[:, None], 0), float(paid)


def _scatter(samples: np.ndarray) -> np.ndarray:
    """The variance of each step's mean, by how its microbatches differ beyond what they do in every step."""
    if samples.shape[2] > 2:
        samples = samples - np.nanmedian(samples, axis=2, keepdims=True)
    return np.nanvar(samples, axis=3, ddof=1) / np.isfinite(samples).sum(axis=3)


def _variance(samples: np.ndarray, of_one: bool = False) -> float:
    """Of a step's mean, or `of_one` microbatch. It comes from the median rank, and from neighbours' differences."""

    def along(values: np.ndarray, axis: int) -> float:
        differences = np.abs(np.diff(values, axis=axis))
        # The median absolute difference of two normal draws is 0.954 standard deviations.
        return float(np.nan_to_num(np.nanmedian(differences) / 0.954) ** 2) if differences.size else 0.0

    means = np.nanmean(samples, axis=3)
    _, pipelines, steps = means.shape
    count = max(np.isfinite(samples).sum() / max(np.isfinite(means).sum(), 1), 1)
    of_steps = along(means, 2) if steps > 2 else along(means, 1) if pipelines >= 8 else 0.0
    of_ranks = np.nanmean(_scatter(samples), axis=2)
    of_microbatches = float(np.nan_to_num(np.nanquantile(of_ranks, 0.5, method="lower")))
    return max(along(samples, 3) / count, of_microbatches, of_steps) * (count if of_one else 1)
