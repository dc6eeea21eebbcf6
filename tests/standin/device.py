"""Makes CPU tensors look like CUDA tensors to this repository's code. PyTorch itself still sees a CPU.

A tensor is on the device unless its storage is marked as the host's: by a factory that was given no CUDA device, by
`.to("cpu")`, or by an operator on host tensors alone.
"""

import sys
from collections.abc import Callable
from functools import wraps
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.utils._python_dispatch import _disable_current_modes

from tests.standin import streams

NAME = "moescope stand-in"
CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
FACTORIES = [
    "arange", "as_tensor", "empty", "empty_permuted", "eye", "from_numpy", "frombuffer", "full", "linspace", "ones",
    "rand", "randint", "randn", "randperm", "tensor", "zeros",
]  # fmt: skip
FACTORIES_LIKE = ["empty_like", "full_like", "ones_like", "rand_like", "randn_like", "zeros_like"]
_OURS = ("moescope", "benchmarks", "tests", "__main__")


class Memory:
    """What the allocator would report."""

    current = peak = 0

    @classmethod
    def add(cls, size: int) -> None:
        cls.current += size
        cls.peak = max(cls.peak, cls.current)

    @classmethod
    def reset_peak(cls, device: object = None) -> None:
        cls.peak = cls.current

    @classmethod
    def stats(cls, device: object = None) -> dict[str, Any]:
        amounts = {"all": {"current": cls.current, "peak": cls.peak}}
        return {"allocated_bytes": amounts, "reserved_bytes": amounts, "num_alloc_retries": 0, "num_ooms": 0}


def on_host(tensor: Tensor) -> bool:
    return torch._C._has_storage(tensor) and "on_host" in tensor.untyped_storage().__dict__


def mark_host(tensor: Tensor) -> Tensor:
    storage = tensor.untyped_storage()
    storage.on_host = True
    if release := storage.__dict__.pop("release", None):
        release()
    return tensor


def called_by_us(depth: int = 0) -> bool:
    """Whether the function that asks was called by this repository's code, through `depth` wrappers."""
    return sys._getframe(2 + depth).f_globals.get("__name__", "").startswith(_OURS)


def replace(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """A decorator that puts a function in the place of an attribute, and gives it the original first."""
    original = getattr(owner, name)

    def install(function: Callable[..., Any]) -> None:
        setattr(owner, name, wraps(original)(lambda *args, **named: function(original, *args, **named)))

    return install


def install(backend: str, copy: Callable[[Tensor, bool, bool], Tensor], capability: tuple[int, int]) -> None:
    """`copy(tensor, to_host, blocking)` moves a tensor between the host and the device."""
    _disguise_tensors(Tensor)
    _disguise_tensors(FakeTensor)
    for name in FACTORIES + FACTORIES_LIKE:
        setattr(torch, name, _factory(getattr(torch, name), name, copy))
    _replace_moves(copy)
    _replace_cuda(capability)

    @replace(dist, "init_process_group")
    def _(init: Any, _backend: Any = None, **options: Any) -> None:
        options.pop("backend", None)
        init(backend, **options | {"device_id": None, "pg_options": None})

    @replace(DeviceMesh, "__init__")
    def _(init: Any, mesh: DeviceMesh, device_type: str, *args: Any, **options: Any) -> None:
        init(mesh, "cpu", *args, **options)


def _disguise_tensors(kind: type) -> None:
    real_device = kind.device.__get__

    def device(tensor: Tensor) -> torch.device:
        real = real_device(tensor)
        return CUDA if called_by_us() and real == CPU and not on_host(tensor) else real

    def is_cuda(tensor: Tensor) -> bool:
        return called_by_us() and real_device(tensor) == CPU and not on_host(tensor)

    def is_cpu(tensor: Tensor) -> bool:
        return real_device(tensor) == CPU and (not called_by_us() or on_host(tensor))

    kind.device, kind.is_cuda, kind.is_cpu = property(device), property(is_cuda), property(is_cpu)


def _factory(make: Callable[..., Tensor], name: str, copy: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @wraps(make)
    def factory(*args: Any, **options: Any) -> Tensor:
        options.pop("pin_memory", None)
        device = options.get("device")
        if device is not None and torch.device(device).type == "cuda":
            tensor = make(*args, **options | {"device": CPU})
            from_python = name in ("tensor", "as_tensor") and not isinstance(args[0], Tensor)
            return copy(mark_host(tensor), False, True) if from_python else tensor
        follows_input = device is None and bool(args) and isinstance(args[0], Tensor)
        if follows_input or not called_by_us():
            return make(*args, **options)
        with _disable_current_modes():  # The host's tensors are real, also beside fake ones.
            tensor = make(*args, **options)
        return tensor if tensor.is_meta else mark_host(tensor)

    return factory


def _replace_moves(copy: Callable[..., Tensor]) -> None:
    cast = Tensor.to

    def to(tensor: Tensor, *args: Any, **options: Any) -> Tensor:
        must_copy = options.pop("copy", False)
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **options)
        if device is None or device.type == "meta" or (device.type == "cpu" and not called_by_us()):
            return cast(tensor, *args, **options, copy=must_copy)
        to_host = device.type == "cpu" and (not args or not isinstance(args[0], Tensor) or on_host(args[0]))
        tensor = tensor if dtype is None else cast(tensor, dtype)
        if to_host != on_host(tensor):
            return copy(tensor, to_host, not non_blocking)
        return tensor.clone() if must_copy else tensor

    def cpu(tensor: Tensor) -> Tensor:
        return copy(tensor, True, True) if called_by_us() and not on_host(tensor) else tensor

    Tensor.to, Tensor.cpu = to, cpu
    Tensor.cuda = lambda tensor, device=None, non_blocking=False: to(tensor, CUDA, non_blocking=non_blocking)
    Tensor.pin_memory = lambda tensor: mark_host(tensor.clone())


def _replace_cuda(capability: tuple[int, int]) -> None:
    properties = SimpleNamespace(
        name=NAME, total_memory=80 << 30, major=capability[0], minor=capability[1], multi_processor_count=132
    )
    functions = {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "device_count": lambda: 8,
        "current_device": lambda: 0,
        "set_device": lambda device: None,
        "empty_cache": lambda: None,
        "is_current_stream_capturing": lambda: False,
        "get_device_name": lambda device=None: NAME,
        "get_device_capability": lambda device=None: capability,
        "get_device_properties": lambda device=None: properties,
        "mem_get_info": lambda device=None: (properties.total_memory - Memory.current, properties.total_memory),
        "memory_allocated": lambda device=None: Memory.current,
        "memory_reserved": lambda device=None: Memory.current,
        "max_memory_allocated": lambda device=None: Memory.peak,
        "max_memory_reserved": lambda device=None: Memory.peak,
        "memory_stats_as_nested_dict": Memory.stats,
        "reset_peak_memory_stats": Memory.reset_peak,
        "synchronize": streams.synchronize,
    }
    for name, ours in functions.items():
        setattr(torch.cuda, name, _for_us(ours, getattr(torch.cuda, name)))
    # FSDP takes its streams from torch.cpu here, so they are checked too.
    for module in (torch.cuda, torch.cpu):
        module.Stream, module.Event, module.stream = streams.Stream, streams.Event, streams.use_stream
        module.current_stream, module.set_stream = streams.current_stream, streams.set_stream
    torch.nn.functional.scaled_dot_product_attention = _cudnn_attention


def _cudnn_attention(q: Tensor, k: Tensor, v: Tensor, *, is_causal: bool, scale: float, enable_gqa: bool) -> Tensor:
    """What PyTorch would choose on a GPU."""
    return torch.ops.aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, is_causal, scale=scale)[0]


def _for_us(ours: Callable[..., Any], theirs: Callable[..., Any]) -> Callable[..., Any]:
    return wraps(theirs)(lambda *args, **named: (ours if called_by_us() else theirs)(*args, **named))
