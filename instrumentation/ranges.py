"""Named ranges, for whichever profiler listens: NVTX for Nsight Systems, annotations for PyTorch's."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import profiler

from moescope.instrumentation.torch_private import profiler_is_running


def _find_nvtx() -> tuple[Callable[[str], Any], Callable[[], Any]] | None:
    try:
        import nvtx
    except ImportError:
        # PyTorch's own binding raises on a build without CUDA.
        return (torch.cuda.nvtx.range_push, torch.cuda.nvtx.range_pop) if torch.version.cuda else None
    no_tool = type(nvtx.get_domain()).__name__ == "DummyDomain"  # No tool was injected into this process.
    return None if no_tool else (nvtx.push_range, nvtx.pop_range)


NVTX = _find_nvtx()


# Whether a range would be seen. If not, even its name need not be made.
listening: Callable[[], bool] = (lambda: True) if NVTX else profiler_is_running


class Range:
    """An open range. The thread that opened it closes it."""

    __slots__ = ("_annotation",)

    def __init__(self, name: str) -> None:
        if NVTX:
            NVTX[0](name)
        self._annotation = profiler.record_function(name).__enter__() if profiler_is_running() else None

    def close(self) -> None:
        if self._annotation:
            self._annotation.__exit__(None, None, None)
        if NVTX:
            NVTX[1]()
