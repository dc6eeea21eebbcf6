"""SwiGLU and GPT-OSS's clamped form. The last axis holds the gate, then the up projection."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moescope.instrumentation.torch_private import apply_function
from moescope.trainer.operators.custom import custom_op
from moescope.trainer.operators.libraries import use_triton


def swiglu(gate_up: Tensor) -> Tensor:
    """silu(gate) × up."""
    if torch.compiler.is_compiling():  # Written out, so that Inductor can fuse it with its neighbours.
        gate, up = gate_up.float().chunk(2, dim=-1)
        return (F.silu(gate) * up).to(gate_up.dtype)
    return apply_function(_SwiGLU, gate_up, None, 1.0)


def clamped_swiglu(gate_up: Tensor, *, limit: float, alpha: float) -> Tensor:
    """gate × sigmoid(alpha × gate) × (up + 1), with the gate capped at `limit` and up held within ± `limit`."""
    if torch.compiler.is_compiling():
        gate, up = gate_up.float().chunk(2, dim=-1)
        gate = gate.clamp(max=limit)
        return (gate * (alpha * gate).sigmoid() * (up.clamp(-limit, limit) + 1)).to(gate_up.dtype)
    return apply_function(_SwiGLU, gate_up, limit, alpha)


def reference(gate_up: Tensor, limit: float | None, alpha: float) -> Tensor:
    gate, up = gate_up.float().contiguous().chunk(2, dim=-1)
    if limit is not None:
        # gate × sigmoid(alpha × gate) is silu(alpha × gate) / alpha.
        gate, up = gate.clamp(max=limit).mul_(alpha), up.clamp(-limit, limit).add_(1).div_(alpha)
    return F.silu(gate).mul_(up).to(gate_up.dtype)


def reference_backward(grad: Tensor, gate_up: Tensor, limit: float | None, alpha: float) -> Tensor:
    gate, up = raw_gate, raw_up = gate_up.float().chunk(2, dim=-1)
    if limit is not None:
        gate, up = gate.clamp(max=limit).mul_(alpha), up.clamp(-limit, limit).add_(1)
    result = gate.new_empty(gate_up.shape)
    d_gate, d_up = result.chunk(2, dim=-1)
    torch.ops.aten.silu_backward.grad_input(torch.mul(grad, up, out=d_gate), gate, grad_input=d_gate)
    torch.ops.aten.silu.out(gate, out=d_up).mul_(grad)
    if limit is not None:
        d_gate.masked_fill_(raw_gate > limit, 0)
        d_up.div_(alpha).masked_fill_(raw_up.abs() > limit, 0)
    return result.to(gate_up.dtype)


@custom_op("swiglu", lambda gate_up, *_: gate_up.new_empty((*gate_up.shape[:-1], gate_up.shape[-1] // 2)))
def _forward(gate_up: Tensor, limit: float | None, alpha: float) -> Tensor:
    if use_triton(gate_up):
        from moescope.trainer.operators import swiglu_kernel

        return swiglu_kernel.forward(gate_up, limit, alpha)
    return reference(gate_up, limit, alpha)


@custom_op("swiglu_backward", lambda grad, gate_up, *_: gate_up.new_empty(gate_up.shape))
def _backward(grad: Tensor, gate_up: Tensor, limit: float | None, alpha: float) -> Tensor:
    if use_triton(gate_up):
        from moescope.trainer.operators import swiglu_kernel

        return swiglu_kernel.backward(grad, gate_up, limit, alpha)
    return reference_backward(grad, gate_up, limit, alpha)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, limit: float | None, alpha: float) -> Tensor:
        ctx.save_for_backward(gate_up)
        ctx.limit, ctx.alpha = limit, alpha
        return _forward(gate_up, limit, alpha)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (gate_up,) = ctx.saved_tensors
        return _backward(grad, gate_up, ctx.limit, ctx.alpha), None, None
