"""CUDA graphs for the form that computes. A capture runs nothing, and a replay runs the launches with no Python around.

values.install(); graphs.install()
"""

import threading
import time
from functools import partial

import torch
import triton
import triton.language as tl
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from moescope.instrumentation import stamp_kernel
from tests.standin.device import on_host, replace
from tests.standin.launches import SYNCING, tensors_in
from tests.standin.streams import Event

violations: list[str] = []  # What would have aborted a capture. The caller may have swallowed the error.


class Graph(TorchDispatchMode):
    capturing: "Graph | None" = None

    def capture_begin(self) -> None:
        self.launches, self._before = [], {}
        Graph.capturing = self.__enter__()

    def capture_end(self) -> None:
        self.__exit__(None, None, None)
        Graph.capturing = None
        with _disable_current_modes():
            for storage, content in self._before.values():
                storage.copy_(content)

    def replay(self) -> None:
        with torch.no_grad():
            for launch in self.launches:
                launch()

    def keep(self, tensors) -> None:
        """The capture needs values to go on, so it runs, and what it wrote is undone at its end."""
        with _disable_current_modes():
            for storage in (tensor.untyped_storage() for tensor in tensors):
                self._before.setdefault(storage.data_ptr(), (storage, storage.clone()))

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, inputs = kwargs or {}, tensors_in(args, kwargs)
        if operator.namespace != "aten" or operator.is_view or (inputs and all(map(on_host, inputs))):
            return operator(*args, **kwargs)
        if operator.overloadpacket.__name__ in SYNCING:
            violations.append(f"{operator} waits for the device")
        self.keep(inputs)
        results = operator(*args, **kwargs)
        # Aliases, so that autograd finds no other owner of a gradient than it would without the capture.
        with _disable_current_modes():
            args, kwargs, outputs = torch.utils._pytree.tree_map_only(
                torch.Tensor, torch.Tensor.detach, (args, kwargs, results)
            )
        self.launches.append(partial(_run_again, operator, args, kwargs, outputs))
        return results


def _run_again(operator, args, kwargs, outputs) -> None:
    for fixed, new in zip(tensors_in(outputs), tensors_in(operator(*args, **kwargs)), strict=True):
        if fixed.data_ptr() != new.data_ptr():
            fixed.copy_(new)


def install() -> None:
    torch.cuda.CUDAGraph = Graph
    torch.cuda.is_current_stream_capturing = lambda: Graph.capturing is not None
    stamp_kernel.globaltimer = lambda: tl.full((), time.monotonic_ns() + 10**15, tl.int64)

    @replace(triton.JITFunction, "run")
    def _(run, kernel, *args, **options):
        if graph := Graph.capturing:
            graph.launches.append(partial(run, kernel, *args, **options))
        else:
            run(kernel, *args, **options)

    def forbid(name, call, *args):
        if Graph.capturing or threading.current_thread() is not threading.main_thread():
            violations.append(f"Event.{name} on {threading.current_thread().name}")
        return call(*args)

    for name in ("record", "query", "synchronize", "elapsed_time"):
        replace(Event, name)(partial(forbid, name))
