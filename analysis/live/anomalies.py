"""Cheap anomaly checks on a job's last steps, which tell `watch` whether to run `diagnose`. They read no file."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

import numpy as np
import pyarrow as pa

from moescope.instrumentation.liveness import Beat

SHIFT_STEPS = 8  # A shift has lasted at least this long, and follows at least as many steps.
SHIFT, RECOVERED = 1.25, 1.1  # Step times that begin and end a shift, as multiples of the usual one.
SHIFT_DEVIATIONS = 4
LEAST_SHIFT_S = 0.01
LOSS_RISE, LOSS_BACK = 1.1, 1.05  # Losses that begin and end a spike, as multiples of the usual one.
SPIKE_MEMORY_STEPS = 20  # A spike counts as over once the loss has been back for this long.
LOW_SPREAD = 0.5
SLOW_RANK = 1.1  # A slow rank's compute time, as a multiple of its peers'.
SLOW_SAMPLES, SLOW_SPAN_STEPS = 8, 100


@dataclass(frozen=True, slots=True)
class StepTimeShift:
    step: int  # The first slow one.
    usual_s: float
    now_s: float


def step_time_shift(steps: np.ndarray, seconds: np.ndarray, tokens_per_s: np.ndarray) -> StepTimeShift | None:
    """A lasting rise of the step time, of steady steps in order. `tokens_per_s` is NaN where it is not known."""
    if len(steps) < 2 * SHIFT_STEPS:
        return None
    # The cumulative sum of deviations is lowest where the level changes.
    logs = np.log(seconds)
    split = int(np.cumsum(logs - logs.mean())[SHIFT_STEPS - 1 : -SHIFT_STEPS].argmin()) + SHIFT_STEPS
    before, last = seconds[:split], seconds[-SHIFT_STEPS:]
    usual = float(np.median(before))
    deviation = 1.4826 * float(np.median(np.abs(before - usual)))
    limit = usual + max((SHIFT - 1) * usual, SHIFT_DEVIATIONS * deviation, LEAST_SHIFT_S)
    if np.quantile(last, 0.25, method="lower") <= limit:
        return None
    if np.median(tokens_per_s[-SHIFT_STEPS:]) * RECOVERED > np.median(tokens_per_s[:split]):  # Its batch has grown.
        return None
    return StepTimeShift(int(steps[split]), usual, float(np.median(last)))


def has_recovered(shift: StepTimeShift, seconds: np.ndarray) -> bool:
    return bool(np.median(seconds[-SHIFT_STEPS:]) <= max(RECOVERED * shift.usual_s, shift.usual_s + LEAST_SHIFT_S / 2))


@dataclass(frozen=True, slots=True)
class LossRise:
    step: int
    usual_loss: float  # Just before it.


def loss_rise(steps: np.ndarray, losses: np.ndarray, after_step: int) -> LossRise | None:
    """The first rise of the loss, or its ceasing to be finite, that was not over by `after_step`."""
    if not np.isfinite(losses[0]):
        return LossRise(int(steps[0]), np.inf)
    index = 1
    while index < len(steps):
        recent = [loss for loss in losses[max(index - 31, 0) : index].tolist() if math.isfinite(loss)]
        usual = min(median(recent), median(recent[-3:]))
        if _is_below(losses[index], usual, LOSS_RISE):
            index += 1
            continue
        back = np.flatnonzero(_is_below(losses[index:], usual, LOSS_BACK))
        if not len(back) or steps[index + back[0] - 1] > after_step:
            return LossRise(int(steps[index]), usual)
        index += back[0] + 1
    return None


def loss_is_back(rise: LossRise, losses: np.ndarray) -> bool:
    return bool(_is_below(np.median(losses[-SPIKE_MEMORY_STEPS:]), rise.usual_loss, LOSS_BACK))


def _is_below(losses: Any, usual: float, factor: float) -> Any:
    """False for NaN."""
    return losses <= usual + (factor - 1) * abs(usual)


def spreads(load: pa.Table, experts: int) -> dict[int, float]:
    """Each layer's spread over these rows, as `health` defines it: 1 is even, and 0 is always the same experts."""
    sums = load.group_by(["layer", "expert"]).aggregate([("assignments", "sum"), ("tokens", "sum")])
    layers, assignments, tokens = (sums[name].to_numpy() for name in ("layer", "assignments_sum", "tokens_sum"))
    found = {}
    for layer in np.unique(layers):
        counts, layer_tokens = assignments[layers == layer], tokens[layers == layer].max()
        per_token = max(counts.sum() / max(layer_tokens, 1), 1)
        if counts.sum() and per_token < experts:
            shares = counts[counts > 0] / counts.sum()
            entropy = -(shares * np.log(shares)).sum()
            found[int(layer)] = float((entropy - np.log(per_token)) / np.log(experts / per_token))
    return found


def slow_ranks(beats: Sequence[Beat], ranks_per_stage: int, first_steady_step: int) -> dict[int, list[int]]:
    """Ranks that compute for longer than their pipeline stage's others, with the last sampled steps that show it."""
    computed: dict[tuple[int, int], dict[int, float]] = defaultdict(dict)  # By stage and step, then by rank.
    for beat in beats:
        for step, milliseconds in beat.compute_ms.items():
            if step >= first_steady_step:
                computed[beat.rank // ranks_per_stage, step][beat.rank] = milliseconds
    streaks: dict[int, list[int]] = defaultdict(list)
    samples: dict[int, int] = defaultdict(int)
    for (_, step), times in sorted(computed.items()):
        if len(times) < 2:
            continue
        usual = sorted(times.values())[(len(times) - 1) // 2]
        for rank, milliseconds in times.items():
            samples[rank] += 1
            streaks[rank] = [*streaks[rank], step] if milliseconds > SLOW_RANK * usual else []

    # No more samples are about to come once a job has ended, or on a GPU after its first steps.
    complete = any(beat.ended or beat.on_gpu for beat in beats)

    def steady(rank: int, steps: list[int]) -> bool:
        sparse = len(steps) >= 3 and steps[-1] - steps[0] >= SLOW_SPAN_STEPS
        return len(steps) >= SLOW_SAMPLES or sparse or (complete and len(steps) == samples[rank] >= 4)

    return {rank: steps for rank, steps in streaks.items() if steady(rank, steps)}
