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
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity

from moescope.instrumentation import ranges, schema, torch_private
from moescope.instrumentation.heartbeat_probes import starved_s
from moescope.instrumentation.job import RankGroup
from moescope.instrumentation.labels import CAPTURE

BUSY_SHARE = 0.25  # A CPU capture gets a warning if its thread waited for a core for more of the time than this.


@contextmanager
def captured(path: Path, job: RankGroup) -> Iterator[None]:
    """All ranks start together and stop together, or nsys would cut off the tail of the slower ones."""
    cuda, under_nsys = job.device.type == "cuda", "NSYS_PROFILING_SESSION_ID" in os.environ

    def synchronize() -> None:
        if cuda:
            torch.cuda.synchronize(job.device)
        job.barrier()

    with ExitStack() as stack:
        # A GPU serves one profiler at a time. On a CPU nsys sees only ranges, so PyTorch's adds the operators.
        if not (cuda and under_nsys):
            stack.enter_context(torch_profile(path, cuda))
        synchronize()
        if under_nsys and ranges.NVTX:
            ranges.NVTX[0](CAPTURE)
            stack.callback(ranges.NVTX[1])
        if under_nsys and cuda:
            stack.enter_context(torch.cuda.profiler.profile())
        job.barrier()
        with nullcontext() if cuda or job.rank else _warning_if_starved():
            yield
        synchronize()


@contextmanager
def _warning_if_starved() -> Iterator[None]:
    thread = threading.get_native_id()
    began, starved_before_s = time.monotonic(), starved_s(thread)
    yield
    share = (starved_s(thread) - starved_before_s) / (time.monotonic() - began)
    if share > BUSY_SHARE:
        schema.warn(
            f"this machine is busy: the captured step waited for a core {min(share, 1):.0%} of the time, which "
            "distorts operators' times and their order. Capture again when it is idle."
        )


@contextmanager
def torch_profile(path: Path, cuda: bool) -> Iterator[None]:
    if torch_private.profiler_is_running():
        schema.warn(f"{path.name} is not captured: PyTorch's profiler is already running in this process.")
        yield
        return
    if not cuda:  # Kineto logs each start and stop. On a GPU its warnings, such as about CUPTI, are worth that.
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA] if cuda else [ProfilerActivity.CPU]
    stream_waits = torch_private.stream_waits_config() if cuda else None
    with torch.profiler.profile(activities=activities, record_shapes=True, experimental_config=stream_waits) as profile:
        yield
    try:
        with tempfile.TemporaryDirectory() as scratch, schema.whole_file(path) as draft:
            profile.export_chrome_trace(f"{scratch}/trace.json")
            with open(f"{scratch}/trace.json", "rb") as plain, gzip.open(draft, "wb", compresslevel=3) as packed:
                shutil.copyfileobj(plain, packed)
    except OSError as error:
        schema.warn(f"{path} cannot be written: {error.strerror}.")


def _run_program(run: Path, arguments: list[str]) -> int | str | None:
    with torch_profile(run / schema.PROFILES / "profile.json.gz", torch.cuda.is_available()):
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
