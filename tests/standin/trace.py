"""Adds the stand-in's launches to the captures of PyTorch's profiler, as CUPTI adds a GPU's.

A Triton kernel or a collective lasts as long as the CPU took over it, and all else 1 µs. That says nothing of a GPU.
"""

import json
import os
import threading
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.autograd import profiler

from tests.standin.device import NAME, replace
from tests.standin.streams import current_stream

NCCL_KERNELS = {"all_reduce": "AllReduce", "all_gather": "AllGather", "reduce_scatter": "ReduceScatter"}


class Call(NamedTuple):
    kind: str
    name: str
    start_ns: int
    end_ns: int
    thread: int
    stream: int


class Trace:
    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.began_ns: int | None = None

    def begin(self) -> None:
        """The work of the next call that is noted starts now."""
        self.began_ns = time.time_ns()

    def note(self, kind: str, name: str) -> None:
        if kind == "event":
            return
        began_ns, self.began_ns, now_ns = self.began_ns, None, time.time_ns()
        if profiler._is_profiler_enabled:
            thread, stream = threading.get_native_id(), current_stream().cuda_stream
            self.calls.append(Call(kind, name, began_ns or now_ns, now_ns, thread, stream))

    def install(self) -> None:
        @replace(torch.profiler.profile, "export_chrome_trace")
        def _(export: Any, profile: Any, path: str, *args: Any, **named: Any) -> None:
            export(profile, path, *args, **named)
            capture = json.loads(Path(path).read_text())
            capture["traceEvents"] += self._events(capture.get("baseTimeNanoseconds", 0))
            capture["deviceProperties"] = [{"id": 0, "name": NAME}]
            Path(path).write_text(json.dumps(capture))
            self.calls.clear()

    def _events(self, base_ns: int) -> list[dict[str, Any]]:
        events = []
        for correlation, call in enumerate(self.calls, 1):
            start_us, link = (call.start_ns - base_ns) / 1e3, {"correlation": correlation}
            runtime = {"host_sync": call.name, "copy": "cudaMemcpyAsync"}.get(call.kind, "cudaLaunchKernel")
            on_host = {"ph": "X", "pid": os.getpid(), "tid": call.thread, "ts": start_us, "dur": 1}
            events.append(on_host | {"cat": "cuda_runtime", "name": runtime, "args": link})
            if call.kind != "host_sync":
                duration_us = max((call.end_ns - call.start_ns) / 1e3, 1)
                on_device = {"ph": "X", "pid": 0, "tid": call.stream, "ts": start_us + 1, "dur": duration_us}
                category = "gpu_memcpy" if call.kind == "copy" else "kernel"
                place = link | {"device": 0, "stream": call.stream}
                events.append(on_device | {"cat": category, "name": _kernel_name(call), "args": place})
        return events


def _kernel_name(call: Call) -> str:
    if call.kind != "nccl":
        return call.name
    known = (kernel for prefix, kernel in NCCL_KERNELS.items() if call.name.startswith(prefix))
    return f"ncclDevKernel_{next(known, 'SendRecv')}"
