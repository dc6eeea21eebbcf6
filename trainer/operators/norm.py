"""RMSNorm over the last axis, computed in fp32."""

from typing import Any

import torch
from torch import Tensor

from moescope.instrumentation.torch_private import apply_function
from moescope.trainer.operators.custom import custom_op
from moescope.trainer.operators.libraries import use_triton


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """If the weight has a `main_grad`, its gradient is added straight to that, and not handed to autograd."""
    if torch.compiler.is_compiling():  # Written out, so that Inductor can fuse it with its neighbours.
        wide = x.float()
        return (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt() * weight).to(x.dtype)
    return apply_function(_RMSNorm, x, weight, eps)


def reference(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The result, and each row's 1 / rms."""
    wide = x.float().contiguous()
    inverse = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(eps).rsqrt_()
    return (wide * inverse).mul_(weight).to(x.dtype), inverse


def reference_backward(grad: Tensor, x: Tensor, weight: Tensor, inverse: Tensor, d_weight: Tensor) -> Tensor:
    # LayerNorm's backward is one fused pass. At mean 0 it differs from ours only by subtracting mean(grad × weight).
    grad, gain, width = grad.float().contiguous(), weight.float(), x.shape[-1]
    d_x, d_gain, _ = torch.ops.aten.native_layer_norm_backward(
        grad, x.float(), [width], torch.zeros_like(inverse), inverse, gain, None, [True, True, False]
    )
    d_weight += d_gain
    d_x += (grad @ gain).unsqueeze(-1).mul_(inverse).div_(width)
    return d_x.to(x.dtype)


@custom_op("rms_norm", lambda x, *_: (x.new_empty(x.shape), x.new_empty((*x.shape[:-1], 1), dtype=torch.float32)))
def _forward(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    if use_triton(x):
        from moescope.trainer.operators import norm_kernel

        return norm_kernel.forward(x, weight, eps)
    return reference(x, weight, eps)


@custom_op("rms_norm_backward", lambda grad, x, *_: x.new_empty(x.shape), mutates=("d_weight",))
def _backward(grad: Tensor, x: Tensor, weight: Tensor, inverse: Tensor, d_weight: Tensor) -> Tensor:
    """The input's gradient. The weight's is added to `d_weight`."""
    if use_triton(x):
        from moescope.trainer.operators import norm_kernel

        return norm_kernel.backward(grad, x, weight, inverse, d_weight)
    return reference_backward(grad, x, weight, inverse, d_weight)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        y, inverse = _forward(x, weight, eps)
        ctx.save_for_backward(x, weight, inverse)
        ctx.main_grad = getattr(weight, "main_grad", None)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, inverse = ctx.saved_tensors
        if ctx.main_grad is not None:
            return _backward(grad, x, weight, inverse, ctx.main_grad), None, None
        d_weight = inverse.new_zeros(weight.shape)
        return _backward(grad, x, weight, inverse, d_weight), d_weight, None
