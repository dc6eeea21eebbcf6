"""The loss jumped far beyond its noise, or stopped being finite."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from moescope.analysis.diagnosis.finding import Ask, Finding, valid_changes
from moescope.analysis.selection import ALL, Selection
from moescope.analysis.sources.source import Source
from moescope.planning.config import Config

# A spike stands above the median of the steps before it by both of these. Batches differ, and over 100,000 steps some
# by 5 standard deviations; and where the curve is very smooth, a rise of a few percent still does no harm.
DEVIATIONS, RISE = 8, 0.1
# A gradient norm that jumps this many times bears a rise out, however noisy the curve.
NORM_JUMP = 5
WINDOWS, FEWEST_STEPS = (3, 31), 3
HINT = "give the recorder each step's loss"


def find(source: Source, where: Selection, config: Config | None) -> Finding | None:
    """The cost is the time of the steps until the loss was back, spread over all steps."""
    sql = "SELECT step, loss, step_time_s * 1e3, grad_norm FROM metrics WHERE loss IS NOT NULL ORDER BY step"
    source.require("metrics", HINT)
    table = source.query("metrics", sql)
    steps, loss, times, norms = (column.fill_null(0).to_numpy() for column in table.columns)
    spans = where.spans().get("step", [(0, np.inf)])
    chosen = np.any([(low <= steps) & (steps <= high) for low, high in spans], axis=0)
    # Mixed precision skips a step whose gradient overflows, so such a gradient counts only where the run ends on it.
    sound = np.isfinite(loss) & (np.isfinite(norms) | (steps < steps.max(initial=0)))
    if not chosen.any() or (len(steps) < FEWEST_STEPS and sound.all()):
        raise source.lacks(f"losses of {FEWEST_STEPS} steps", HINT)
    known, loss = np.where(sound, loss, loss[sound].max(initial=0)), np.where(sound, loss, np.inf)
    # While the loss falls a long median lags above it, and a short one follows a slow rise.
    level = np.min([_median_before(known, n) for n in WINDOWS], 0)
    moves = np.diff(known) if len(known) > 1 else np.zeros(1)
    noise = 1.4826 * np.median(np.abs(moves - np.median(moves))) / np.sqrt(2)
    usual = _median_before(norms, max(WINDOWS))
    jumps = (norms > NORM_JUMP * usual) & (usual > 0)
    margin = np.maximum(np.where(jumps, 0, DEVIATIONS * noise), RISE * np.abs(level))
    spikes, end = [], 0
    for start in np.flatnonzero((loss > level + margin) & chosen):
        if start >= end:
            back = loss[start:] <= level[start] + margin[start] / 2
            end = int(start + (back.argmax() if back.any() else len(back)))
            spikes.append((start, end))
    if not spikes:
        return None
    start, end = max(spikes, key=lambda spike: (loss[spike[0] : spike[1]].max() == np.inf, spike[1] - spike[0]))
    peak, lost = loss[start:end].max(), sum(times[first:last].sum() for first, last in spikes)
    what = f"jumps to {peak:.3f}, from a recent median of {level[start]:.3f}"
    what = what if peak < np.inf else "or its gradient stops being finite"
    back = f"By step {steps[end]} it is back at {loss[end]:.3f}." if end < len(steps) else "It has not come back."
    if len(spikes) > 1:
        back += f" There are {len(spikes)} spikes in all."
    if lost:
        back += " No step is slower for it: its cost is the training time spent above the usual loss, over all steps."
    gentler = (
        [{"optimizer.lr": config.optimizer.lr / 2}, {"balance.z_loss": max(config.balance.z_loss, 0.001)}]
        if config
        else []
    )
    gentler += [{"optimizer.clip_norm": 1.0}] if config and not 0 < config.optimizer.clip_norm <= 1 else []
    around = f"step BETWEEN {max(steps[start] - 10, 0)} AND {steps[min(end + 10, start + 50, len(steps) - 1)]}"
    return Finding(
        cause="loss_spike",
        cost_ms=float(lost / chosen.sum()) or None,
        share_pct=float(100 * lost / times[chosen].sum()) if lost else None,
        step=int(steps[start]),
        evidence=f"At step {steps[start]} the loss {what}. {back}",
        action=f"Look at the batches and the gradient norm just before step {steps[start]}. If it does not recover or "
        "recurs, resume from an earlier checkpoint with a lower learning rate or a router z-loss.",
        ask=Ask("sql", ALL, {"query": f"SELECT step, loss, grad_norm, lr FROM metrics WHERE {around} ORDER BY step"}),
        changes=valid_changes(config, *gentler) if config else (),
    )


def _median_before(values: np.ndarray, steps: int) -> np.ndarray:
    """`steps` is odd. Sorting such short rows is quicker than `np.median`."""
    return np.sort(sliding_window_view(np.pad(values, (steps, 0), "edge"), steps)[:-1], 1)[:, steps // 2]
