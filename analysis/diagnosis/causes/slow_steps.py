"""Steps stall, or have become slower than they were."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from moescope.analysis.diagnosis.cause import Case, Cause
from moescope.analysis.diagnosis.finding import Ask, Figure, Finding, ms
from moescope.analysis.report import counted
from moescope.analysis.selection import Selection, ranks_text, spans_text
from moescope.analysis.training.growth import Growth, growth
from moescope.analysis.training.history import HINT, History
from moescope.analysis.training.pace import LASTING
from moescope.analysis.training.series import LARGE, SMALL, around
from moescope.analysis.training.slowdown import Slowdown, slowdowns

LEAST_LOST_S = 0.5
RECENT_ROWS = 100

_PARTS = {
    "data": "waiting for data",
    "compute": "compute",
    "comm": "waiting for transfers",
    "optimizer": "the optimizer",
    "untimed": "time outside any stage",
}
# What to do, by what grew or moved. The first that applies counts.
_ACTIONS = {
    "gc": "Call gc.freeze() once the job is set up, and collect by hand on all ranks in the same step.",
    "cpu_wait": "Other processes take its cores. Give the job cores of its own, or fewer loader workers.",
    "data": "Look at the loader and its storage in those steps: a new shard or epoch, or too little prefetching.",
    "clock": "That GPU is being throttled. Check its node's cooling and power, or leave the node out.",
    "imbalance": "Routing became less even. `routing-cost` on those steps prices that, and `placement` may undo it.",
    "tokens": "The batches changed. Pack sequences, so that each step does the same work.",
    "comm": "No rank's own work grew, so suspect the network: links that flap, or other jobs' traffic.",
    "host memory": "Look for what piles up from step to step, such as a list of tensors or a cache.",
    "untimed": "Look at what the loop does besides training in those steps, such as logging or waiting for a service.",
}
# The priced causes that would be the same time again.
_ROOT_CAUSES = {
    "gc": ("gc_pause",),
    "data": ("input_stall",),
    "imbalance": ("expert_imbalance", "router_collapse"),
    "compute": ("slow_rank",),
    "untimed": ("host_stall", "unexplained"),
}


def find(case: Case) -> list[Finding]:
    history = History.of(case.source, case.where.last("step"))
    is_selected = history.is_kept & case.where.mask("step", history.step)
    is_steady = is_selected & ~history.is_warm_up & (history.seconds >= 0)
    rollout = _rollout(history, is_steady if is_steady.any() else is_selected)
    has_steps = is_steady.any() and any(len(stretch.rows) > LASTING for stretch in history.stretches)
    if not (has_steps or rollout):
        raise case.source.lacks(f"times of more than {LASTING} steady steps", HINT)
    return rollout + _slowdown(case, history, is_steady) if has_steps else rollout


def _slowdown(case: Case, history: History, is_steady: np.ndarray) -> list[Finding]:
    found = slowdowns(history, is_steady)
    step_s = history.seconds + history.rollout_s
    lost_s = sum(slowdown.lost_s.sum() for slowdown in found)
    share = lost_s / np.sum(step_s * history.steps, where=is_steady)
    pressing = [slowdown for slowdown in found if _is_pressing(history, slowdown)]
    if lost_s < LEAST_LOST_S or (share < SMALL and not pressing):
        if share > SMALL / 4:
            case.notes.append(f"{_what(history, found[0])} That is {share:.1%} of the time, too little for a row.")
        return []

    main = found[0] if share >= SMALL else pressing[0]
    others = [other for other in found if other is not main and (other.lost_s.sum() > lost_s / 5 or other in pressing)]
    later = slice(None) if main.kind == "stalls" else main.slow_s >= np.median(main.slow_s)
    excess_s = float(np.mean((main.slow_s - main.usual_s)[later]))
    grown = growth(case.source, history.step[main.rows[later]], history.step[main.usual_rows], excess_s)
    last_row = max(slowdown.rows[-1] for slowdown in [main, *others])
    slowest = main.rows[step_s[main.rows].argmax()]
    figure = Figure("max_step_time_s", float(step_s[slowest]), {"step": int(history.step[slowest])})
    sentences = [_what(history, main), *_where(grown), *(_what(history, other) for other in others[:2])]
    sentences.append(f"The slowest is step {history.step[slowest]}, at {ms(1e3 * figure.value)}.")
    finding = Finding(
        cause="slow_steps",
        cost_ms=float(1e3 * lost_s / history.steps[is_steady].sum()),
        share_pct=float(100 * share),
        step=history.first_step(main.rows[0]),
        last_step=None if any(slowdown.goes_on for slowdown in [main, *others]) else int(history.step[last_row]),
        rank=grown.ranks[0] if _is_on_few_ranks(grown) else None,
        stage=grown.part,
        evidence=" ".join(sentences),
        action=_action(case, main, grown),
        ask=Ask("metrics", around(history.step, main.rows[0], last_row), figure=figure),
    )
    return _unless_explained(case, finding, grown)


def _rollout(history: History, rows: np.ndarray) -> list[Finding]:
    rollout_s, step_s = history.rollout_s[rows].sum(), (history.seconds + history.rollout_s)[rows].sum()
    if not rollout_s > step_s / 2:
        return []
    rollout_ms, step_ms = 1e3 * rollout_s / rows.sum(), 1e3 * step_s / rows.sum()
    return [
        Finding(
            cause="slow_steps",
            cost_ms=float(rollout_ms),
            share_pct=float(100 * rollout_s / step_s),
            stage="rollout",
            last_step=0,  # It is how the job works, and nothing to alert on.
            evidence=f"The rollout takes {ms(rollout_ms)} of a step of {ms(step_ms)}: most of it is generation.",
            action="Tuning the training pass gains little. Generate with an inference engine such as vLLM or SGLang, "
            "overlap generation with training, or shorten the completions.",
            ask=Ask("metrics", Selection(step=f"{history.step[rows][0]}-{history.step[rows][-1]}")),
        )
    ]


def _is_pressing(history: History, slowdown: Slowdown) -> bool:
    """Late in a long run, a slowdown that goes on has cost little so far, however much it takes of each step."""
    if slowdown.kind != "stalls":
        return slowdown.goes_on and slowdown.slow_s[-1] > (1 + LARGE) * slowdown.usual_s[-1]
    recent = slowdown.rows >= len(history.step) - RECENT_ROWS
    recent_s = history.wall_s[-RECENT_ROWS:].sum()
    return slowdown.goes_on and recent.sum() > 2 and slowdown.lost_s[recent].sum() > LARGE * recent_s


def _what(history: History, slowdown: Slowdown) -> str:
    steps, rows = history.step[slowdown.rows], slowdown.rows
    first = history.first_step(rows[0])
    usual, slow = _time(slowdown.usual_s.mean()), _time(slowdown.slow_s.mean())
    if slowdown.kind == "creep":
        peak = slowdown.slow_s.argmax()
        times = f"from {_time(slowdown.usual_s[peak])} at step {first} to {_time(slowdown.slow_s[peak])}"
        return f"The step's time creeps up, {times} at step {steps[peak]}."
    if slowdown.kind == "shift":
        stretches = 1 + np.count_nonzero(np.diff(rows) > LASTING)
        until = "and stays there" if slowdown.goes_on else f"until step {steps[-1]}"
        until = until if stretches == 1 else f"in {stretches} stretches up to step {steps[-1]}"
        return f"The step's time shifts at step {first}, from {usual} to {slow}, {until}."
    is_pooled = history.steps[rows].max() > 1
    lost = _time(slowdown.lost_s.mean())
    if len(steps) == 1 and is_pooled:
        return f"Steps {first}-{steps[0]} lose {lost}, where a step takes {usual}."
    if len(steps) == 1:
        return f"Step {first} took {slow}, against {usual}."
    times = f"lose {lost} each, where a step takes {usual}" if is_pooled else f"take {slow} in place of {usual}"
    count = counted(len(steps), "logged interval" if is_pooled else "step")
    if slowdown.period:
        return f"Steps stall with a period of {slowdown.period}, from step {first}: {count} {times}."
    return f"Steps stall now and then, from step {first}: {count} ({spans_text(steps, most=5)}) {times}."


def _time(seconds: float) -> str:
    return f"{seconds:,.{1 if seconds > 10 else 2}f} s" if seconds >= 1 else ms(1e3 * seconds)


def _is_on_few_ranks(grown: Growth) -> bool:
    return grown.part != "comm" and 0 < len(grown.ranks) <= grown.all_ranks / 2


def _where(grown: Growth) -> Iterator[str]:
    if grown.part:
        ranks = "every rank" if len(grown.ranks) == grown.all_ranks else "most ranks"
        ranks = ranks_text(grown.ranks) if _is_on_few_ranks(grown) else ranks
        ranks = ranks if grown.ranks else "one rank or another"
        on_ranks = f", on {ranks}" if grown.all_ranks > 1 else ""
        yield f"What grew is {_PARTS[grown.part]}, by {_time(grown.more_s)}{on_ranks}."
    if grown.companions:
        yield f"With it moved {'; '.join(grown.companions.values())}."


def _action(case: Case, slowdown: Slowdown, grown: Growth) -> str:
    for sign, action in _ACTIONS.items():
        if sign in grown.companions or sign == grown.part:
            return action
    if _is_on_few_ranks(grown):
        return "Check that rank's node. `diagnose --step` on the slow steps says whether its device or its data differ."
    if slowdown.period:
        return f"Look for what runs every {slowdown.period} steps, such as logging, garbage collection or a save."
    if case.source.log:
        return "A log cannot say what grew. Record the job with `attach`, which times each step's parts on every rank."
    return "Capture a slow step and a usual one, and `diff` them. `watch --capture` does so when steps turn slow."


def _unless_explained(case: Case, finding: Finding, grown: Growth) -> list[Finding]:
    """Where the replay has priced the root cause, that row tells how it came and went, and none is added."""
    signs = [grown.part, *grown.companions] if grown.part else list(_ROOT_CAUSES)
    roots = {cause for sign in signs for cause in _ROOT_CAUSES.get(sign or "", ())}
    for index, root in enumerate(case.findings):
        is_elsewhere = finding.rank is not None and root.rank not in (None, *grown.ranks)
        if root.cause in roots and not is_elsewhere and (root.cost_ms or 0) > (finding.cost_ms or 0) / 2:
            step = root.step or finding.step
            case.findings[index] = replace(root, step=step, evidence=f"{root.evidence} {finding.evidence}")
            return []
    return [finding]


CAUSE = Cause(
    name="slow_steps",
    meaning="Steps stall or have become slower, or a rollout takes most of each.",
    needs=f"the times of more than {LASTING} steady steps",
    find=find,
)
