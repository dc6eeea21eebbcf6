"""How a run's steps lose time against their own earlier pace: in stalls, by a shift, or by creeping."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from moescope.analysis.training.history import History, Stretch
from moescope.analysis.training.series import SMALL


@dataclass(frozen=True, slots=True, eq=False)
class Slowdown:
    kind: Literal["stalls", "shift", "creep"]
    rows: np.ndarray  # Of the history: those that are slow.
    usual_rows: np.ndarray  # Those to compare them with.
    lost_s: np.ndarray  # For each slow row.
    usual_s: np.ndarray  # Its step time without this slowdown.
    slow_s: np.ndarray
    period: int | None  # In steps.
    goes_on: bool  # Up to the history's end.


def slowdowns(history: History, is_selected: np.ndarray) -> list[Slowdown]:
    """Within the selected rows, the costliest first."""
    found = [slowdown for stretch in history.stretches for slowdown in _of_stretch(history, stretch, is_selected)]
    return sorted(found, key=lambda slowdown: -slowdown.lost_s.sum())


def _of_stretch(history: History, stretch: Stretch, is_selected: np.ndarray) -> Iterator[Slowdown]:
    pace, rows = stretch.pace, stretch.rows
    level, best, steps = pace.level * stretch.work, pace.best_yet * stretch.work, history.steps[rows]
    is_last = stretch is history.stretches[-1]
    creeps = np.diff(pace.level).max(initial=0) < (pace.level - pace.best_yet).max() / 3
    is_raised = pace.level > pace.best_yet * (1 + (0 if creeps else SMALL))
    is_usual = history.is_kept[rows] & ~pace.stalls

    # Hiccups stand apart, or one long stall among them would look like a habit. Long stalls hold most of the loss.
    irregular_s = np.where(pace.stalls & ~pace.is_due, history.seconds[rows] - level, 0)
    is_long = 5 * irregular_s * irregular_s.sum() > np.square(irregular_s).sum()
    kinds = (pace.is_due, pace.period * int(np.median(steps))), (is_long, None), ((irregular_s > 0) & ~is_long, None)
    for is_stall, period in kinds:
        if (stalls := np.flatnonzero(is_stall & is_selected[rows])).size:
            seconds = history.seconds[rows[stalls]]
            lost_s = (seconds - level[stalls]) * steps[stalls]
            nearby = rows[is_usual & (np.roll(is_stall, 1) | np.roll(is_stall, -1))]
            goes_on = is_last and len(stalls) > 2 and len(rows) - stalls[-1] < 5 * np.diff(stalls).mean()
            yield Slowdown("stalls", rows[stalls], nearby, lost_s, level[stalls], seconds, period, goes_on)
    if (raised := np.flatnonzero(is_raised & is_selected[rows])).size:
        # The steps of a creep are compared with its first tenth.
        earlier = np.arange(len(rows)) < raised[-1]
        is_low = pace.level <= max(np.quantile(pace.level[earlier], 0.1), pace.best_yet[raised[-1]])
        lost_s = (level - best)[raised] * steps[raised]
        kind: Literal["creep", "shift"] = "creep" if creeps else "shift"
        usual_rows = rows[is_usual & is_low & earlier]
        goes_on = is_last and bool(is_raised[-1])
        yield Slowdown(kind, rows[raised], usual_rows, lost_s, best[raised], level[raised], None, goes_on)
