"""What follows a step only when someone asks for it: a capture, the step's named ranges, and its memory."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path

from moescope.instrumentation import torch_private
from moescope.instrumentation.background.thread import Background
from moescope.instrumentation.capture import StepCapture
from moescope.instrumentation.job import Job
from moescope.instrumentation.memory import MemoryTracker
from moescope.instrumentation.ranges import Range, listening
from moescope.instrumentation.sampling import StepPlan
from moescope.instrumentation.timing import TimedSpan, Timeline

ALLOCATOR_HISTORY_ENTRIES = 200_000
_CAPTURE = (None, None, "capture", None)  # The stage of starting and stopping a profiler.


class StepProfilers:
    def __init__(self, run: Path, job: Job, timeline: Timeline, background: Background, memory_snapshot: bool) -> None:
        self._run, self._job, self._timeline, self._background = run, job, timeline, background
        self._takes_snapshots = memory_snapshot and job.on_gpu
        self._step = 0
        self._ranges = ExitStack()
        self._capture: StepCapture | None = None
        if self._takes_snapshots:
            torch_private.record_memory_history(ALLOCATOR_HISTORY_ENTRIES)

    def start(self, step: int, plan: StepPlan) -> None:
        job, timeline, self._step = self._job, self._timeline, step
        if plan.is_captured:
            self._capture = StepCapture(self._run, step, job, self._background)
            with TimedSpan(timeline, _CAPTURE):
                self._capture.start()
        if listening():
            self._ranges.callback(Range(job.label).close)
            self._ranges.callback(Range(f"step={step}").close)
        if plan.follows_memory:
            memory = MemoryTracker(job.device, self._takes_snapshots)
            timeline.follow(plan.is_sampled, memory, None)
            memory.begin()

    def stop(self, is_whole: bool = True, out_of_memory: bool = False) -> None:
        """Running out of memory is recorded in any step."""
        job, timeline, memory = self._job, self._timeline, self._timeline.memory
        timeline.follow(timeline.is_sampled, None, None)
        if memory or out_of_memory:
            report = (memory or MemoryTracker(job.device, self._takes_snapshots)).finish(out_of_memory)
            if is_whole or out_of_memory:
                self._background.write(self._step, partial(report.write, self._run, self._step, job))
        self._ranges.close()
        capture, self._capture = self._capture, None
        if capture:
            with TimedSpan(timeline, _CAPTURE):
                capture.stop(is_whole)
