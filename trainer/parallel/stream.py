"""Communication that runs beside compute: on a CUDA stream of its own, or on a CPU on a thread of its own."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from moescope.instrumentation.timing import Span

# Waits for a job, and returns what it returned.
Pending = Callable[[], Any]


class ThreadStream:
    """Runs jobs one after another, each after the compute that came before its `start`."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "moescope-comm")

    def start(self, stage: Span, job: Callable[..., Any], *inputs: Any, syncs: bool = False) -> Pending:
        """Run `job(*inputs)` as this stage. `syncs` says that it reads a value back to the host."""
        with stage:
            done = self._thread.submit(job, *inputs)
            stage.until(done)

        def wait() -> Any:
            with stage.waiting():
                return done.result()

        return wait

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)


class CudaStream:
    """The same on a GPU. Compute is whatever runs on the stream that was current when this was made."""

    def __init__(self, device: torch.device) -> None:
        self._compute, self._comm = torch.cuda.current_stream(device), torch.cuda.Stream(device, priority=-1)
        self._held_back: list[Callable[[], None]] = []

    def start(self, stage: Span, job: Callable[..., Any], *inputs: Any, syncs: bool = False) -> Pending:
        """A job that stops the host is held back until its result is wanted, and so is any job behind it.

        By then the other microbatch's experts and their weight gradients are launched, for the GPU to do meanwhile.
        """
        ready = self._compute.record_event()
        issued: list[tuple[Any, torch.cuda.Event]] = []

        def wait() -> Any:
            if not issued:
                self._issue_held_back()
            outputs, done = issued.pop()
            with stage.waiting():
                self._compute.wait_event(done)
            return outputs

        self._held_back.append(lambda: issued.append(self._issue(stage, job, inputs, ready)))
        if not syncs and len(self._held_back) == 1:
            self._issue_held_back()
        return wait

    def close(self) -> None:
        self._held_back.clear()

    def _issue_held_back(self) -> None:
        while self._held_back:
            self._held_back.pop(0)()

    def _issue(
        self, stage: Span, job: Callable[..., Any], inputs: tuple[Any, ...], ready: torch.cuda.Event
    ) -> tuple[Any, torch.cuda.Event]:
        self._comm.wait_event(ready)
        torch.cuda.set_stream(self._comm)  # The context manager would also query the device and the stream.
        try:
            with stage:
                outputs = job(*inputs)
        finally:
            torch.cuda.set_stream(self._compute)
        _record_stream(inputs, self._comm)
        _record_stream(outputs, self._compute)
        return outputs, self._comm.record_event()


CommStream = ThreadStream | CudaStream


def comm_stream(device: torch.device) -> CommStream:
    return CudaStream(device) if device.type == "cuda" else ThreadStream()


def _record_stream(value: Any, stream: torch.cuda.Stream) -> None:
    """The allocator must not reuse these tensors' memory until this other stream is done with them too."""
    if isinstance(value, Tensor):
        value.record_stream(stream)
    elif isinstance(value, tuple | list):
        for member in value:
            _record_stream(member, stream)
