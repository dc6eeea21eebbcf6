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

from moescope.analysis.costs.noise import MICROBATCHES, measure_noise, microbatches_per_step, step_variance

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
    is_suspect: np.ndarray  # Its fixed work is slower, whatever the rest is.
    is_confirmed: np.ndarray  # Both are.
    is_contradicted: np.ndarray  # Its fixed work was timed, and is not.
    batches_vary: bool


def fit_paces(samples: Samples, least: float) -> Paces:
    """`least` is the pace from which a rank is slow."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # Of numpy, on groups with no sample.
        return _Fit(samples, least).run()


class _Proposal(NamedTuple):
    """The slow ranks of one stage."""

    pace: np.ndarray  # [pipelines, steps]
    penalty: float = 0.0  # In log-likelihood, for choosing those ranks and steps.


class _Account(NamedTuple):
    """The slow ranks of all stages."""

    stages: tuple[_Proposal, ...]
    gain: float = 0.0  # In log-likelihood, since the search began.

    @property
    def pace(self) -> np.ndarray:
        return np.array([proposal.pace for proposal in self.stages])

    def with_stage(self, stage: int, proposal: _Proposal, gain: float = 0.0) -> "_Account":
        stages = (*self.stages[:stage], proposal, *self.stages[stage + 1 :])
        return _Account(stages, self.gain + gain)


class _Fit:
    def __init__(self, samples: Samples, least: float) -> None:
        self.least = least
        self.times = np.nanmean(samples.microbatches, axis=MICROBATCHES)
        self.stages = range(len(self.times))
        self.noise = measure_noise(samples.microbatches, (least / DEVIATIONS / 2) ** 2)
        batch_variance = step_variance(samples.microbatches) * microbatches_per_step(samples.microbatches)
        self.batches_vary = batch_variance > least**2

        fixed = np.nanmedian(samples.fixed, axis=2)
        sound = np.nanquantile(fixed, 0.25, axis=1, keepdims=True, method="lower")
        self.fixed = fixed - sound
        steps = min(samples.fixed.shape[2], 4)
        self.fixed_error = np.sqrt(step_variance(samples.fixed[..., None]) / steps)
        self.is_suspect = self.fixed > max(least, DEVIATIONS * self.fixed_error)
        self.is_confirmed = self._confirmed()

    def run(self) -> Paces:
        start = self._beyond_any_size()
        # Slow ranks of one stage look much like the other pipelines' ranks of another, so two beginnings are tried.
        first_moves = sorted(self._moves(start), key=lambda account: -account.gain)
        ends = [self._descend(move) if move.gain > 0 else start for move in first_moves[:2]]
        ends.sort(key=lambda account: -account.gain)
        best, rival = ends[0], ends[-1]

        is_slow, is_slow_in_rival = best.pace.any(axis=2), rival.pace.any(axis=2)
        names_others = (is_slow_in_rival & ~is_slow).any()
        is_tie = names_others and rival.gain > best.gain - PENALTY / 2
        is_rivalled = is_tie & (is_slow != is_slow_in_rival)
        is_contradicted = self.fixed + self.fixed_error < best.pace.max(axis=2) / 2
        pace = best.pace + np.array([self._of_whole_stage(stage, best) for stage in self.stages])
        return Paces(pace, is_rivalled, self.is_suspect, self.is_confirmed, is_contradicted, self.batches_vary)

    def _of_whole_stage(self, stage: int, account: _Account) -> np.ndarray:
        """[pipelines, steps]. A stage that is all slow has no sound rank, but it may have sound steps."""
        pace, weights = np.zeros_like(self.times[stage]), self._weights(account)
        if len(self.stages) < 2 or pace.shape[1] < 4:
            return pace
        against_others = weights[stage] - np.nanmedian(np.delete(weights, stage, axis=0), axis=0)
        above = against_others - np.sort(against_others)[1]
        least = max(3 * self.least, 2 * DEVIATIONS * np.sqrt(self._weight_variance))
        is_slow = above > max(least, np.sort(above)[-2] / 2)

        def rise(values: np.ndarray) -> float:
            return np.nanmean(values[is_slow]) - np.nanmean(values[~is_slow])

        # Otherwise the other stages became quicker, or batches changed for all of them.
        slower = rise(above)
        rose_by_itself = abs(rise(weights[stage]) - slower) < slower / 3
        if is_slow.sum() > 1 and rose_by_itself:
            pace[:, is_slow] = slower
        return np.where(np.isfinite(self.times[stage]), pace, 0)

    def _confirmed(self) -> np.ndarray:
        """Shards of an optimizer may differ. They do if the ranks that take longer over theirs are otherwise sound."""
        is_slower, no_pace = self.is_suspect, np.zeros_like(self.times)
        times = [self._less_sizes(stage, no_pace, self.noise.own)[0] for stage in self.stages]
        overall = np.nanmean(times, axis=2)
        usual = np.nanmedian(np.where(is_slower, np.nan, overall), axis=1, keepdims=True)
        is_slow_otherwise = overall - usual > self.fixed / 2
        agreeing = (is_slower & is_slow_otherwise).sum(axis=1, keepdims=True)
        most_agree = 3 * agreeing >= 2 * is_slower.sum(axis=1, keepdims=True)
        # Where batches vary much, a slow rank may seem sound by chance. Then nothing speaks against its fixed work.
        error = np.sqrt((self.noise.own + self.noise.of_sizes) / self.times.shape[2])
        may_be_slow_otherwise = overall - usual > self.fixed - 2 * error
        is_sound_otherwise = is_slower & ~may_be_slow_otherwise
        none_disagree = (agreeing > 0) & ~is_sound_otherwise.any(axis=1, keepdims=True)
        is_far_slower = self.fixed > 3 * self.least
        return is_slower & (most_agree | (none_disagree & is_far_slower))

    def _beyond_any_size(self) -> _Account:
        """The ranks that would be slow even if batches varied twice as much as they do."""
        noise = self.noise
        variance = noise.loading**2 * (noise.own + 4 * noise.of_sizes + noise.unsteady)
        proposals = (self._propose(stage, self.times[stage], variance[stage], credit=0) for stage in self.stages)
        account = _Account(tuple(proposals))
        for stage in self.stages:
            is_slow = account.stages[stage].pace.any(axis=1, keepdims=True)
            if is_slow.any():  # With the sizes taken out, their paces are known more finely.
                pace, penalty = self._improve(account, stage).stages[stage]
                account = account.with_stage(stage, _Proposal(pace * is_slow, penalty))
        return account

    def _descend(self, account: _Account) -> _Account:
        for _ in range(2 * len(self.stages)):
            better = max(self._moves(account), key=lambda move: move.gain)
            if better.gain < account.gain + 1:
                break
            account = better
        return account

    def _moves(self, account: _Account) -> list[_Account]:
        return [self._improve(account, stage) for stage in self.stages]

    def _improve(self, account: _Account, stage: int) -> _Account:
        """Choose one stage's slow ranks anew, given those of the others."""
        times, variance = self._less_sizes(stage, account.pace, self.noise.own)
        proposal = self._propose(stage, times, variance, credit=PENALTY)
        # The model is right only to a few percent, and such errors are not to decide between the stages.
        times, variance = self._less_sizes(stage, account.pace, self.noise.own + (self.least / 2) ** 2)

        def misfit(proposal: _Proposal) -> float:
            left = times - proposal.pace
            left -= np.nanmean(left, axis=0)
            return float(np.nansum(left**2 / (2 * variance))) + proposal.penalty

        gain = misfit(account.stages[stage]) - misfit(proposal)
        gain += self._unsteady_weights(account) - self._unsteady_weights(account.with_stage(stage, proposal))
        return account.with_stage(stage, proposal, gain)

    def _unsteady_weights(self, account: _Account) -> float:
        """The misfit of stages whose weights would change from step to step. No stage gains or loses layers."""
        weights = self._weights(account)
        weights -= np.nanmean(weights, axis=0)
        weights -= np.nanmedian(weights, axis=1, keepdims=True)
        variance = self._weight_variance + (self.least / 2) ** 2
        return float(np.nansum(weights**2) / (2 * variance))

    def _weights(self, account: _Account) -> np.ndarray:
        """[stages, steps]"""
        return np.nanmean(self.times - account.pace, axis=1)

    @property
    def _weight_variance(self) -> float:
        pipelines = self.times.shape[1]
        return (self.noise.own + self.noise.of_sizes) / pipelines

    def _less_sizes(self, stage: int, pace: np.ndarray, own_variance: float) -> tuple[np.ndarray, np.ndarray]:
        """A stage's times less the sizes that the other stages show for the same microbatches, and their variance."""
        noise = self.noise
        others = np.delete((self.times - pace) / noise.loading, stage, axis=0)
        others -= np.nanmean(others, axis=1, keepdims=True)
        count = np.isfinite(others).sum(axis=0)
        shown_size = np.nansum(others, axis=0) / np.maximum(count, 1)
        trust = count * noise.of_sizes / (count * noise.of_sizes + own_variance)
        variance = own_variance + (1 - trust) * noise.of_sizes + noise.unsteady
        loading = noise.loading[stage]
        return self.times[stage] - loading * trust * shown_size, loading**2 * variance

    def _propose(self, stage: int, times: np.ndarray, variance: np.ndarray, credit: float) -> _Proposal:
        """A rank whose fixed work is slower too gets the `credit`, in log-likelihood."""
        present = np.flatnonzero(np.isfinite(times).any(axis=1))
        if len(present) < 2:
            return _Proposal(np.zeros_like(times))
        # Most of a stage may be slow, so the search starts from its quickest ranks.
        overall = np.nanmean(times - np.nanmean(times, axis=0), axis=1)
        quickest_first = present[np.argsort(overall[present])]
        fewest = 2 if len(present) > 4 else 1
        sound = quickest_first[: max(len(present) // 8, fewest)]
        for _ in range(3):
            above = np.nan_to_num(times - np.nanmedian(times[sound], axis=0))
            baseline_variance = np.median(variance) / len(sound)
            pace, penalty = self._slow_steps(stage, above, variance + baseline_variance, credit)
            is_sound = ~pace[present].any(axis=1)
            if is_sound.any():
                sound = present[is_sound]
        slow_ranks = pace.any(axis=1).sum()
        return _Proposal(pace, penalty + np.log1p(slow_ranks))

    def _slow_steps(self, stage: int, above: np.ndarray, variance: np.ndarray, credit: float) -> _Proposal:
        """Score each rank's slowest step, its two slowest, and so on. The rank is slow if the best score is above 0."""
        ranks, steps = np.arange(len(above)), above.shape[1]
        order = np.argsort(-above, axis=1, kind="stable")
        slowest = np.take_along_axis(above, order, axis=1)
        slowest[:, 0] = slowest[:, min(1, steps - 1)]  # One bad step is no slow rank.
        weight = 1 / np.take_along_axis(variance, order, axis=1)
        level_variance = 1 / np.cumsum(weight, axis=1)
        level = np.cumsum(weight * slowest, axis=1) * level_variance

        # Each change between slow and sound costs as much as choosing its step does.
        penalty = 2 * np.log(steps) * _switches(order)
        fixed = self.fixed[stage, :, None]
        fits_fixed = level > np.minimum(fixed / 2, fixed - 2 * np.sqrt(level_variance))
        is_confirmed = self.is_confirmed[stage, :, None] & fits_fixed
        likelihood = level**2 / (2 * level_variance)
        score = likelihood - penalty - PENALTY + credit * is_confirmed
        score[level < self.least] = -np.inf
        score[:, : min(1, steps - 1)] = -np.inf
        count = np.nan_to_num(score, nan=-np.inf).argmax(axis=1)
        best = ranks, count
        is_slow = score[best] > 0
        is_slow_step = is_slow[:, None] & (np.argsort(order, axis=1) <= count[:, None])

        # Where batches vary much, the fixed work measures the pace more finely.
        is_coarse = level_variance[best] > max(self.fixed_error, self.least) ** 2
        pace = np.where(is_confirmed[best] & is_coarse, self.fixed[stage], level[best])
        # Ranks that are slow in the same steps have one cause, and pay for those steps once.
        _, payers = np.unique(is_slow_step, axis=0, return_index=True)
        paid = (penalty[best] * is_slow)[payers].sum()
        credited = credit * (is_confirmed[best] & is_slow).sum()
        return _Proposal(np.where(is_slow_step, pace[:, None], 0), float(paid - credited))


def _switches(order: np.ndarray) -> np.ndarray:
    """How often each rank changes between slow and sound, with its first one, two, ... steps in `order` slow."""
    place = np.argsort(order, axis=1)
    # Of two neighbouring steps, the one that turns slow first adds a change between them, and the other takes it away.
    left_is_first = np.sign(np.diff(place, axis=1))
    added = np.pad(left_is_first, ((0, 0), (0, 1))) - np.pad(left_is_first, ((0, 0), (1, 0)))
    return np.cumsum(np.take_along_axis(added, order, axis=1), axis=1)
