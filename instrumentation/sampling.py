"""Which steps are recorded in more detail. Every rank works that out by itself, and all come to the same steps."""

import os
from typing import NamedTuple

from moescope.instrumentation.background.folder import PROFILE_ASKED, ROUTING_ASKED
from moescope.instrumentation.background.root import Notice
from moescope.instrumentation.background.tokens import TokenBudget
from moescope.instrumentation.job import Job
from moescope.instrumentation.nsys import STEP_VARIABLE
from moescope.instrumentation.schema import sample_interval

# How many of a job's first steps are sampled. On a CPU that is all of a short run. On a GPU a sampled step records
# two events for each stage, which holds the host back, so there it is the warm-up and four steady steps.
EARLY_STEPS_CPU, EARLY_STEPS_GPU = 100, 6


class StepPlan(NamedTuple):
    is_sampled: bool  # For `timing` and `dispatch`.
    keeps_tokens: str | None  # "all", those of the "budget", or none.
    is_captured: bool
    follows_memory: bool


class Sampler:
    def __init__(
        self, job: Job, budget: TokenBudget, routing_every: int, timing_every: int, capture_step: int | None,
        memory_step: int | None,
    ) -> None:  # fmt: skip
        self._ranks, self._budget = job.size, budget
        self._early_steps = EARLY_STEPS_GPU if job.on_gpu else EARLY_STEPS_CPU
        self._routing_every, self._timing_every, self._memory_step = routing_every, timing_every, memory_step
        self._capture_step = capture_step or int(os.environ.get(STEP_VARIABLE, 0))
        self._triggers_taken = 0
        self._asked = (0, 0)  # The index of the last step that was triggered, and for what.

    def plan(self, step: int, index: int, notice: Notice) -> StepPlan:
        """`index` counts this job's steps from 1."""
        asked = self._asked[1] if self._asked[0] == index else 0
        for number, (from_step, bits) in enumerate(notice.triggers, notice.triggers_seen - len(notice.triggers)):
            if number >= self._triggers_taken and from_step <= step:
                self._triggers_taken = number + 1
                asked |= bits if from_step in (0, step) else 0  # A rank that has heard too late does not join in.
        self._asked = (index, asked)
        all_tokens = bool(asked & ROUTING_ASKED) or (self._routing_every > 0 and step % self._routing_every == 0)
        is_captured = bool(asked & PROFILE_ASKED) or step == self._capture_step
        return StepPlan(
            is_sampled=bool(asked) or is_captured or self.is_due(step, index),
            keeps_tokens="all" if all_tokens else "budget" if self._budget.has_tokens_left(step) else None,
            is_captured=is_captured,
            follows_memory=step == self._memory_step and not is_captured,
        )

    def is_due(self, step: int, index: int) -> bool:
        every = self._timing_every
        return every > 0 and (index <= self._early_steps or step % sample_interval(step, every, self._ranks) == 0)
