"""The stand-in that computes nothing: one rank of a job of any size, with made-up answers to the host's reads.

On fake tensors it counts what each stage asks of the device. On tiny real ones, with no dispatch mode in the way, the
time that remains is the host's.
"""

import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # Registers the backend.
import triton
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import _get_current_dispatch_mode, _pop_mode_temporarily

from moescope.instrumentation import Recorder
from tests.standin.device import replace
from tests.standin.launches import Launches, Work
from tests.standin.streams import Event, Stream

LAUNCHES = ("aten", "triton", "nccl", "copy")
Stage = tuple[int | None, int | None, str, str | None]  # Microbatch, layer, name and phase.
_LIBRARY = torch.library.Library("aten", "IMPL")


class Counts(Launches):
    """Whatever happens between two stages counts for the earlier, so nothing is left out."""

    backend = "fake"

    def __init__(self, answer: Callable[[torch.Size], Any]) -> None:
        """`answer(shape)` makes up the values of a tensor that the host reads."""
        super().__init__()
        self.answer, self.checks_order = answer, False
        self.calls: dict[Stage, Counter[tuple[str, str]]] = defaultdict(Counter)
        self.host_ns: Counter[Stage] = Counter()
        self.stage: Stage = (None, None, "", None)
        self.entered_ns, self.in_step = 0, False

    def install(self, capability: tuple[int, int] = (9, 0)) -> None:
        super().install(capability)

        @replace(Recorder, "stage")
        def _(stage: Any, recorder: Recorder, name: str, layer: Any = None, phase: Any = None, microbatch: Any = None):
            return _Span(self, (microbatch, layer, name, phase), stage(recorder, name, layer, phase, microbatch))

    def enter(self, stage: Stage) -> None:
        now_ns = time.perf_counter_ns()
        self.host_ns[self.stage] += now_ns - self.entered_ns
        self.stage, self.entered_ns, self.in_step = stage, now_ns, True

    def note(self, kind: str, name: str) -> None:
        self.calls[self.stage][kind, name] += 1

    def run_kernel(self, kernel: Any, args: tuple[Any, ...], options: dict[str, Any]) -> list[Tensor]:
        return []

    def run_collective(self, call: Callable[[], Any]) -> None:
        pass

    def run_transfer(self, sends: bool, tensor: Tensor, options: dict[str, Any]) -> None:
        pass

    def read(self, host: Tensor) -> Any:
        return self.answer(host.shape) if self.in_step else super().read(host)

    def unseen(self) -> AbstractContextManager[Any]:
        return _pop_mode_temporarily() if _get_current_dispatch_mode() is self else nullcontext()


class _Span:
    def __init__(self, counts: Counts, stage: Stage, span: Any) -> None:
        self.counts, self.stage, self.span = counts, stage, span

    def __enter__(self) -> Any:
        self.counts.enter(self.stage)
        return self.span.__enter__()

    def __exit__(self, *error: object) -> None:
        self.span.__exit__(*error)

    def waiting(self) -> Any:
        return self.span.waiting()


def fake_tensors() -> FakeTensorMode:
    return FakeTensorMode(allow_non_fake_inputs=True)


def compile_without_building(counts: Counts) -> None:
    """Inductor fuses as it does for a GPU, and each of its Triton kernels becomes a launch that does nothing."""
    import torch._inductor.async_compile
    import torch._inductor.graph

    def kernel(_: Any, name: str, *source: Any, **device: Any) -> Any:
        return SimpleNamespace(run=lambda *args, **options: counts.note("triton", name))

    torch._inductor.config.cpu_backend, torch._inductor.config.compile_threads = "triton", 1
    torch.compiler.config.force_disable_caches = True
    torch._inductor.async_compile.AsyncCompile.triton = kernel
    torch.utils._triton.triton_hash_with_backend = lambda: "stand-in"
    torch._inductor.graph.GraphLowering.is_unspec_arg = lambda *_: False  # It would read a CPU's scalars to the host.
    Counts.ignore_compile_internals = classmethod(lambda _: True)
    # These two are left to ATen, and would refuse the indices that no kernel wrote.
    _replace_kernels({"scatter_reduce_.two": lambda total, *_, **__: total, "index_put_": lambda total, *_: total})


def leave_only_host_work() -> None:
    """For timing: take out the stand-in's bookkeeping, and the arithmetic that on a GPU the host would not do."""
    Counts.note = Counts.launch = lambda *args: None
    Stream.wait_event = Event.record = lambda *args: None
    dist.all_to_all_single = lambda *args, async_op=False: Work(Event(), ()) if async_op else None
    Tensor.is_cuda = property(lambda tensor: True)
    Tensor.record_stream = lambda tensor, stream: None
    triton.JITFunction.run = lambda kernel, *args, **options: None
    skip_products()


def skip_products() -> None:
    """For tiny real tensors whose values mean nothing."""

    def cudnn(q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> tuple[Any, ...]:
        out = q.new_empty(q.shape[0], q.shape[2], q.shape[1], v.shape[3]).transpose(1, 2)
        return out, q.new_empty(*q.shape[:3], 1, dtype=torch.float32), None, None, 0, 0, None, None, None

    def grouped_mm(a: Tensor, b: Tensor, offs: Tensor, *_: Any) -> Tensor:
        return a.new_empty((a.shape[0], b.shape[2]) if b.dim() == 3 else (offs.shape[0], a.shape[0], b.shape[1]))

    kernels = {
        "mm": lambda a, b: a.new_empty(a.shape[0], b.shape[1]),
        "addmm.dtype_out": lambda *_, out, **__: out,
        "_grouped_mm": grouped_mm,
        "_scaled_dot_product_cudnn_attention": cudnn,
        "_scaled_dot_product_cudnn_attention_backward": lambda d_out, q, k, v, *_, **__: tuple(
            x.new_empty_strided(x.shape, x.stride()) for x in (q, k, v)
        ),
    }
    _replace_kernels(kernels)


def _replace_kernels(kernels: dict[str, Callable[..., Any]]) -> None:
    with warnings.catch_warnings(action="ignore"):
        for name, kernel in kernels.items():
            _LIBRARY.impl(name, kernel, "CPU")
