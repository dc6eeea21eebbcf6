"""Capturing one step from inside the job, with PyTorch's profiler or for an Nsight Systems that wraps it.

`python -m moescope.instrumentation.capture RUN ARGUMENTS...` runs a Python program whole under PyTorch's profiler.
"""

import gzip
import os
import runpy
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

import torch
from torch.profiler import ProfilerActivity

from moescope.instrumentation import ranges, schema, torch_private
from moescope.instrumentation.background.thread import Background
from moescope.instrumentation.job import Job
from moescope.instrumentation.labels import CAPTURE
from moescope.instrumentation.machine import cpu_wait_s

MEETING_S = 60  # How long a rank waits for the others' profilers.
BUSY_SHARE = 0.25  # A CPU capture gets a warning if its thread waited for a core for more of the time than this.


class StepCapture:
    """The ranks start together and stop together, or nsys would cut off the tail of the slower ones.

    That is the one time that the recorder has a rank wait for others. It was asked for, and the wait is bounded.
    """

    def __init__(self, run: Path, step: int, job: Job, background: Background) -> None:
        self._path = run / schema.PROFILES / f"step{step}-rank{job.rank}.json.gz"
        self._step, self._job, self._background = step, job, background
        self._profile: torch.profiler.profile | None = None
        self._for_nsys = ExitStack()
        self._meetings, self._all_came = 0, True

    def start(self) -> None:
        cuda, under_nsys = self._job.on_gpu, "NSYS_PROFILING_SESSION_ID" in os.environ
        # A GPU serves one profiler at a time. On a CPU nsys sees only ranges, so PyTorch's adds the operators.
        if torch_private.profiler_is_running():
            schema.warn(f"{self._path.name} is not captured: PyTorch's profiler is already running in this process.")
        elif not (cuda and under_nsys):
            self._profile = _torch_profile(cuda)
            self._profile.start()
        self._meet()
        if under_nsys and ranges.NVTX:
            ranges.NVTX[0](CAPTURE)
            self._for_nsys.callback(ranges.NVTX[1])
        if under_nsys and cuda:
            self._for_nsys.enter_context(torch.cuda.profiler.profile())
        self._meet()
        self._began = (time.monotonic(), cpu_wait_s(threading.get_native_id()))

    def stop(self, is_whole: bool) -> None:
        with self._for_nsys:
            if is_whole:
                self._warn_if_starved()
                self._meet()
        if is_whole:
            self._meet()  # nsys stops on one rank's word, so a quicker rank's next step would leak into the capture.
        if self._profile:
            self._profile.stop()
            if is_whole:
                trace = _export(self._profile)
                self._background.write(self._step, lambda writer: _save(trace, self._path))

    def _meet(self) -> None:
        if self._job.on_gpu:
            torch.cuda.synchronize(self._job.device)
        self._meetings += 1
        if self._job.size > 1:
            self._all_came &= self._background.meet(4 * self._step + self._meetings, MEETING_S * self._all_came)

    def _warn_if_starved(self) -> None:
        began, waited_before_s = self._began
        share = (cpu_wait_s(threading.get_native_id()) - waited_before_s) / (time.monotonic() - began)
        if share > BUSY_SHARE and not (self._job.on_gpu or self._job.rank):
            schema.warn(
                f"this machine is busy: the captured step waited for a core {min(share, 1):.0%} of the time, which "
                "distorts operators' times and their order. Capture again when it is idle."
            )


def _torch_profile(cuda: bool) -> torch.profiler.profile:
    if not cuda:  # Kineto logs each start and stop. On a GPU its warnings, such as about CUPTI, are worth that.
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA] if cuda else [ProfilerActivity.CPU]
    stream_waits = torch_private.stream_waits_config() if cuda else None
    return torch.profiler.profile(activities=activities, record_shapes=True, experimental_config=stream_waits)


def _export(profile: torch.profiler.profile) -> BinaryIO:
    """The trace, as an open file on the node's own scratch space."""
    with tempfile.TemporaryDirectory() as scratch:
        profile.export_chrome_trace(f"{scratch}/trace.json")
        return open(f"{scratch}/trace.json", "rb")


def _save(trace: BinaryIO, path: Path) -> None:
    try:
        with trace, schema.whole_file(path) as draft, gzip.open(draft, "wb", compresslevel=3) as packed:
            shutil.copyfileobj(trace, packed)
    except OSError as error:
        schema.warn(f"{path} cannot be written: {error.strerror}.")


@contextmanager
def _whole_program(path: Path) -> Iterator[None]:
    with _torch_profile(torch.cuda.is_available()) as profile:
        yield
    _save(_export(profile), path)


def _run_program(run: Path, arguments: list[str]) -> int | str | None:
    with _whole_program(run / schema.PROFILES / "profile.json.gz"):
        try:
            match arguments:
                case ["-m", *rest]:
                    sys.argv = rest
                    runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
                case ["-c", code, *rest]:
                    sys.argv = ["-c", *rest]
                    exec(compile(code, "<string>", "exec"), {"__name__": "__main__"})
                case _:
                    sys.argv, sys.path[0] = arguments, str(Path(arguments[0]).resolve().parent)
                    runpy.run_path(arguments[0], run_name="__main__")
        except SystemExit as request:
            return request.code
    return 0


if __name__ == "__main__":
    sys.exit(_run_program(Path(sys.argv[1]).absolute(), sys.argv[2:]))
