"""The stand-in that computes. Triton's kernels run in its interpreter, and gloo carries what NCCL would.

It raises `Race` where a tensor is used or freed across streams without an event, and PyTorch's own errors where host
and device tensors are mixed. Keep models tiny: an interpreted kernel takes milliseconds.
"""

import multiprocessing
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import triton
import triton.language as tl
from torch import Tensor
from triton.runtime import interpreter

from tests.standin.device import replace
from tests.standin.launches import Launches, tensors_in
from tests.standin.trace import Trace

_LIBRARY = torch.library.Library("aten", "IMPL")
_interpreted = cache(interpreter.InterpretedFunction)


class Values(Launches):
    backend = "gloo"

    def __init__(self) -> None:
        super().__init__()
        self.trace = Trace()
        self.sending: list[dist.Work] = []

    def note(self, kind: str, name: str) -> None:
        self.trace.note(kind, name)

    def run_kernel(self, kernel: Any, args: tuple[Any, ...], options: dict[str, Any]) -> list[Tensor]:
        self.trace.begin()
        tensors = tensors_in(args, options)
        with self.unseen(), np.errstate(all="ignore"):
            before = [_bytes(tensor).clone() for tensor in tensors]
            _interpreted(kernel.fn).run(*args, **options)
            return [tensor for tensor, old in zip(tensors, before, strict=True) if not _bytes(tensor).equal(old)]

    def run_collective(self, call: Callable[[], Any]) -> None:
        self.trace.begin()
        with self.unseen():
            call()

    def run_transfer(self, sends: bool, tensor: Tensor, options: dict[str, Any]) -> None:
        """Neither side stops the host, which a pipeline's early receives rely on."""
        with self.unseen():
            if sends:
                self.sending.append(dist.isend(tensor.clone(), **options))
            else:
                tensor.untyped_storage().receiving = dist.irecv(tensor, **options)


def install(capability: tuple[int, int] = (9, 0)) -> Values:
    """From here on this thread has a CUDA device, and so have the ranks that it starts."""
    values = Values()
    values.install(capability)
    values.trace.install()
    _mend_interpreter()
    _add_cuda_only_operators()
    replace(multiprocessing, "get_context")(lambda get_context, method=None: get_context("fork"))
    return values.__enter__()


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def _mend_interpreter() -> None:
    """Let it call other Triton functions without TRITON_INTERPRET, and treat bf16 and FP8 as a GPU does."""
    triton.JITFunction.__call__ = lambda function, *args, **named: _interpreted(function.fn)(*args, **named)

    def widened(operand: Any) -> Any:
        if operand.dtype.scalar != tl.bfloat16:
            return operand
        return interpreter.TensorHandle((operand.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    @replace(interpreter.InterpreterBuilder, "create_dot")
    def _(dot: Any, builder: Any, a: Any, b: Any, *rest: Any) -> Any:
        return dot(builder, widened(a), widened(b), *rest)

    @replace(interpreter.InterpreterBuilder, "cast_impl")
    def _(cast: Any, builder: Any, source: Any, target: Any) -> Any:
        if (source.dtype.scalar, target.scalar) == (tl.bfloat16, tl.float32):
            return widened(source)
        if (source.dtype.scalar, target.scalar) != (tl.float32, tl.bfloat16):
            return cast(builder, source, target)
        rounded = torch._C.TensorBase.numpy(torch.asarray(source.data.copy()).bfloat16().view(torch.uint16))
        return interpreter.TensorHandle(rounded, tl.bfloat16)

    @replace(interpreter.InterpreterBuilder, "create_fp_to_fp")
    def _(convert: Any, builder: Any, source: Any, target: Any, rounding: Any) -> Any:
        if (source.dtype.scalar, target.scalar) != (tl.float32, tl.float8e4nv):
            return convert(builder, source, target, rounding)
        narrow = torch.asarray(source.data.clip(-448, 448)).to(torch.float8_e4m3fn)
        return interpreter.TensorHandle(torch._C.TensorBase.numpy(narrow.view(torch.uint8)), tl.float8e4nv)


def _add_cuda_only_operators() -> None:
    aten = torch.ops.aten

    def addmm(total: Tensor, a: Tensor, b: Tensor, out_dtype: torch.dtype, *, out: Tensor, **scales: float) -> Tensor:
        assert a.dtype == b.dtype and out.dtype == out_dtype and total.dtype in (out_dtype, a.dtype)
        return out.copy_(torch.addmm(total.float(), a.float(), b.float(), **scales))

    def one_width(*tensors: Tensor) -> list[Tensor]:
        width = max(tensor.shape[-1] for tensor in tensors)
        return [torch.nn.functional.pad(tensor, (0, width - tensor.shape[-1])) for tensor in tensors]

    def cudnn(q: Tensor, k: Tensor, v: Tensor, bias: None, lse: bool, dropout=0.0, causal=False, *, scale: float):
        out, sums = aten._scaled_dot_product_flash_attention_for_cpu(*one_width(q, k, v), 0.0, causal, scale=scale)
        seed = q.new_empty((), dtype=torch.int64)
        return out[..., : v.shape[-1]], sums.unsqueeze(-1), None, None, q.shape[2], k.shape[2], seed, seed, None

    def cudnn_backward(d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, *rest, scale: float):
        gradients = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *one_width(d_out, q, k, v, out), lse.squeeze(-1), 0.0, rest[-1], scale=scale
        )
        return tuple(gradient[..., : x.shape[-1]] for gradient, x in zip(gradients, (q, k, v), strict=True))

    _LIBRARY.impl("addmm.dtype_out", addmm, "CPU")
    _LIBRARY.impl("_scaled_dot_product_cudnn_attention", cudnn, "CPU")
    _LIBRARY.impl("_scaled_dot_product_cudnn_attention_backward", cudnn_backward, "CPU")
