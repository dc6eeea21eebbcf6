"""The loss jumped far beyond its noise, climbed, or stopped being finite."""

from dataclasses import replace

import numpy as np

from moescope.analysis.diagnosis.cause import Case, Cause
from moescope.analysis.diagnosis.finding import Ask, Figure, Finding, valid_changes
from moescope.analysis.selection import Selection
from moescope.analysis.sources.source import Source
from moescope.analysis.training.history import sorted_columns
from moescope.analysis.training.loss_rises import Rise, loss_rises
from moescope.analysis.training.series import around
from moescope.planning.config import Config

FEWEST_STEPS = 3
HINT = "give the recorder each step's loss"

_LOSSES = """
    SELECT step, loss, coalesce(grad_norm, 0) AS norm, coalesce(step_time_s, 0) * 1e3 AS time_ms FROM metrics
    WHERE loss IS NOT NULL AND step <= {last_step}"""
_FIRST_NON_FINITE = "FROM faults WHERE kind = 'non_finite' AND {} ORDER BY step, layer, rank LIMIT 1"


def find(case: Case) -> list[Finding]:
    """The cost is the time of the steps until the loss was back, spread over all steps."""
    source, where = case.source, case.where
    traced = _traced(source, where)
    steps, loss, norms, times_ms = _losses(source, where)
    chosen = where.mask("step", steps)
    is_too_short = len(steps) < FEWEST_STEPS and np.isfinite(loss).all()
    if not traced and (is_too_short or not chosen.any()):
        raise source.lacks(f"losses of {FEWEST_STEPS} steps", HINT)
    rises = [rise for rise in loss_rises(loss, norms) if chosen[rise.start : rise.end].any()] if len(steps) else []
    if not rises:
        return [traced] if traced else []
    rise = max(rises, key=lambda rise: (rise.kind == "non_finite", rise.end - rise.start))
    is_lost = np.zeros(len(steps), bool)
    for other in rises:
        is_lost[other.start : other.end] = True
    # The wasted steps hold the other causes' time too, which is counted already.
    left = max(1 - sum(finding.share_pct or 0 for finding in case.findings) / 100, 0)
    lost_ms = left * times_ms[is_lost & chosen].sum()

    first_step, last_step = int(steps[rise.start]), int(steps[min(rise.end, len(steps) - 1)])
    sentences = [_what(rise, first_step)]
    sentences.append(f"By step {last_step} it is back." if rise.end < len(steps) else "It has not come back.")
    sentences += [f"It rises {len(rises)} times in all."] if len(rises) > 1 else []
    sentences += ["Its cost is the time spent above the usual loss."] if lost_ms else []
    peak_step = int(steps[rise.start + loss[rise.start : rise.end].argmax()])
    figure = Figure("max_loss", rise.peak, {"step": peak_step}) if rise.kind == "spike" else None
    finding = Finding(
        cause="loss_spike",
        cost_ms=float(lost_ms / chosen.sum()) or None,
        share_pct=float(100 * lost_ms / times_ms[chosen].sum()) if lost_ms else None,
        step=first_step,
        evidence=" ".join(sentences),
        action=_action(rise, first_step),
        ask=Ask("metrics", around(steps, rise.start, rise.end), figure=figure),
        changes=_gentler(source.config),
    )
    if traced and rise.kind == "non_finite":
        finding = replace(finding, step=traced.step, rank=traced.rank, layer=traced.layer, action=traced.action)
        return [replace(finding, evidence=f"{traced.evidence} {finding.evidence}")]
    return [finding]


def _losses(source: Source, where: Selection) -> list[np.ndarray]:
    """The steps before the selection give the level, and later ones must not change the answer."""
    if not source.has("metrics"):
        return [np.zeros(0)] * 4
    sql = _LOSSES.format(last_step=where.last("step") or "step")
    return list(sorted_columns(source, ["metrics"], sql, ["step"]).values())


def _traced(source: Source, where: Selection) -> Finding | None:
    """The first layer in which the recorder saw a value that is not finite."""
    if source.definition("faults") is None:
        return None
    for row in source.query("faults", _FIRST_NON_FINITE.format(where.condition(["step"]))).to_pylist():
        layer = row["layer"]
        place, suspect = f"at the router of layer {layer}", "what runs between that router and the one before it"
        if row["stage"] == "output":
            place, suspect = f"in the output of layer {layer}", "that layer's weights, its experts' above all"
        query = f"FROM faults WHERE step >= {row['step']} ORDER BY step, layer LIMIT 20"
        return Finding(
            cause="loss_spike",
            cost_ms=None,
            step=row["step"],
            rank=row["rank"] if source.run and source.run.ranks > 1 else None,
            layer=layer,
            evidence=f"Values that are not finite first show in step {row['step']}, {place}.",
            action=f"Look at {suspect}, and resume from a checkpoint before step {row['step']}.",
            ask=Ask("sql", options={"query": query}),
        )
    return None


def _what(rise: Rise, step: int) -> str:
    match rise.kind:
        case "non_finite":
            return f"At step {step} the loss or its gradient stops being finite."
        case "spike":
            return f"At step {step} the loss jumps to {rise.peak:.3f}, from a recent median of {rise.level:.3f}."
        case "climb":
            return f"From about step {step} the loss climbs slowly, from {rise.level:.3f} to {rise.peak:.3f}."


def _action(rise: Rise, step: int) -> str:
    if rise.kind == "climb":
        return (
            f"Unless the data got harder near step {step}, training is diverging. Resume from a checkpoint before it "
            "with a lower learning rate or more precision."
        )
    return (
        f"Look at the batches and the gradient norm just before step {step}. If it does not recover or recurs, resume "
        "from an earlier checkpoint with a lower learning rate or a router z-loss."
    )


def _gentler(config: Config | None) -> tuple[tuple[str, ...], ...]:
    if config is None:
        return ()
    changes = [{"optimizer.lr": config.optimizer.lr / 2}, {"balance.z_loss": max(config.balance.z_loss, 0.001)}]
    changes += [] if 0 < config.optimizer.clip_norm <= 1 else [{"optimizer.clip_norm": 1.0}]
    return valid_changes(config, *changes)


CAUSE = Cause(
    name="loss_spike",
    meaning="The loss jumped or climbed far beyond its noise, or stopped being finite.",
    needs=f"{FEWEST_STEPS} steps' losses",
    find=find,
)
