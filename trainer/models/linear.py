"""The projections of a layer. They can run in FP8, and can put their weight gradients off until a pipeline is idle."""

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moescope.instrumentation.torch_private import apply_function
from moescope.trainer.operators import fp8, gemm
from moescope.trainer.operators.custom import custom_op

WeightGradJob = Callable[[], None]

# A delayed weight gradient holds a projection's input and its output's gradient beyond the compiled backward. By
# default Inductor would write other values into them. Without reuse it frees them, and the allocator reuses the rest.
INDUCTOR_OPTIONS: dict[str, Any] = {"allow_buffer_reuse": False, "inplace_buffers": False}


class Projection(nn.Module):
    def __init__(self, shape: tuple[int, ...], bias: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(shape))
        self.bias = nn.Parameter(torch.empty(shape[:-1])) if bias else None
        self.delayed = False  # Kept apart from the list, whose length compiled code would otherwise guard on.
        self.backlog: list[WeightGradJob] = []
        self.fp8 = False
        self.quantised: tuple[fp8.Quantised, fp8.Quantised] | None = None
        self.handle: Tensor | None = None

    def project(self, x: Tensor, group_ends: Tensor | None) -> Tensor:
        delayed = self.delayed and x.requires_grad  # The compiler would drop an unwanted d_x, and the job with it.
        return apply_function(_Project, x, self.weight, group_ends, self.handle, delayed, self.fp8)

    def fp8_weights(self, weight: Tensor) -> tuple[fp8.Quantised, fp8.Quantised]:
        """The weight and its transpose, quantised by the step's first microbatch and kept for the others."""
        if self.quantised is None:
            self.quantised = fp8.quantise(weight.detach(), fp8.BLOCK), fp8.quantise(weight.detach().mT, fp8.BLOCK)
        return self.quantised


class Linear(Projection):
    def __init__(self, in_features: int, out_features: int, bias: bool = False) -> None:
        super().__init__((out_features, in_features), bias)

    def forward(self, x: Tensor) -> Tensor:
        y = self.project(x, None)
        return y if self.bias is None else y + self.bias


class GroupedLinear(Projection):
    def __init__(self, experts: int, in_features: int, out_features: int, bias: bool = False) -> None:
        super().__init__((experts, out_features, in_features), bias)

    def forward(self, x: Tensor, group_ends: Tensor, bias_weights: Tensor | None = None) -> Tensor:
        """The rows before int32 group_ends[0] meet the first expert, and so on. The last end is the number of rows."""
        y = self.project(x, group_ends)
        if self.bias is None:
            return y
        # As a product, the bias's gradient is summed in fp32 and in a fixed order. Indexing would use bf16 atomics.
        row, starts = torch.arange(x.shape[0], device=x.device).unsqueeze(1), F.pad(group_ends[:-1], (1, 0))
        in_group = (row >= starts) & (row < group_ends)
        shares = in_group if bias_weights is None else in_group * bias_weights[:, None]
        return torch.addmm(y, shares.to(y.dtype), self.bias)


class Embedding(nn.Module):
    """If its weight has a `main_grad`, the tokens' rows are added straight to that, and no other row is touched."""

    def __init__(self, vocab_size: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(vocab_size, width))

    def forward(self, tokens: Tensor) -> Tensor:
        if hasattr(self.weight, "main_grad"):
            return _Embed.apply(tokens, self.weight)
        return F.embedding(tokens, self.weight)


def delay_weight_grads(model: nn.Module, backlog: list[WeightGradJob]) -> None:
    """Make each projection's backward append a job to `backlog`, which adds to the weight's `main_grad` when run.

    Give Inductor `INDUCTOR_OPTIONS` for such a model.
    """
    for projection in _with_handles(model):
        projection.delayed, projection.backlog = True, backlog


def use_fp8(model: nn.Module) -> None:
    for projection in _with_handles(model):
        projection.fp8 = True


def forget_fp8_weights(model: nn.Module) -> None:
    """Call this whenever the weights change. FSDP's all-gather hides that from a tensor's version counter."""
    for module in model.modules():
        if isinstance(module, Projection):
            module.quantised = None


def row_alignment(in_fp8: bool) -> int:
    """What each expert's rows must be padded to a multiple of."""
    return fp8.BLOCK if in_fp8 else 1


# A compiled graph passes only tensors, so the two ops below find their module by a tensor that holds its id. One
# graph then serves all layers, and filling the cache or the backlog is no side effect that the compiler must trace.
_projections: WeakValueDictionary[int, Projection] = WeakValueDictionary()


def _with_handles(model: nn.Module) -> list[Projection]:
    projections = [module for module in model.modules() if isinstance(module, Projection)]
    for projection in projections:
        _projections[id(projection)] = projection
        projection.handle = torch.tensor([id(projection)], device="cpu")
    return projections


@custom_op("linear", lambda x, weight, *_: x.new_empty(*x.shape[:-1], weight.shape[-2]))
def _forward(x: Tensor, weight: Tensor, group_ends: Tensor | None, fp8_handle: Tensor | None) -> Tensor:
    if fp8_handle is None:
        return gemm.matmul(x, weight, group_ends)
    return _fp8_matmul(x, _projections[int(fp8_handle)].fp8_weights(weight)[0], group_ends)


@custom_op("linear_backward", lambda grad, x, *_: x.new_empty(x.shape))
def _backward(
    grad: Tensor, x: Tensor, weight: Tensor, group_ends: Tensor | None, handle: Tensor | None, delayed: bool
) -> Tensor:
    """The input's gradient. If `delayed`, the weight's becomes a job in the projection's backlog."""
    projection = None if handle is None else _projections[int(handle)]
    if projection is not None and delayed:
        # x may still belong to the forward's graph, which the job must neither extend nor keep alive.
        rows = grad.flatten(0, -2), x.detach().flatten(0, -2)
        projection.backlog.append(partial(_add_weight_grad, projection.weight, projection.fp8, *rows, group_ends))
    if projection is not None and projection.fp8:
        return _fp8_matmul(grad, projection.fp8_weights(weight)[1], group_ends)
    return grad @ weight if group_ends is None else gemm.matmul(grad, weight.mT, group_ends)


@custom_op("linear_weight_grad", lambda grad, x, weight, *_: weight.new_empty(weight.shape))
def _weight_grad(grad: Tensor, x: Tensor, weight: Tensor, group_ends: Tensor | None, in_fp8: bool) -> Tensor:
    total = weight.new_zeros(weight.shape)
    (fp8 if in_fp8 else gemm).add_weight_grad(total, grad.flatten(0, -2), x.flatten(0, -2), group_ends)
    return total


def _fp8_matmul(x: Tensor, weight: fp8.Quantised, group_ends: Tensor | None) -> Tensor:
    y = fp8.matmul(x.flatten(0, -2), weight, group_ends)
    return y.view(*x.shape[:-1], y.shape[-1])


def _add_weight_grad(weight: Any, in_fp8: bool, grad: Tensor, x: Tensor, group_ends: Tensor | None) -> None:
    (fp8 if in_fp8 else gemm).add_weight_grad(weight.main_grad, grad, x, group_ends)


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        group_ends: Tensor | None,
        handle: Tensor | None,
        delayed: bool,
        in_fp8: bool,
    ) -> Tensor:
        ctx.save_for_backward(x, weight, group_ends, handle)
        ctx.delayed, ctx.in_fp8 = delayed, in_fp8
        return _forward(x, weight, group_ends, handle if in_fp8 else None)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, group_ends, handle = ctx.saved_tensors
        d_x = _backward(grad, x, weight, group_ends, handle, ctx.delayed)
        d_weight = None if ctx.delayed else _weight_grad(grad, x, weight, group_ends, ctx.in_fp8)
        return d_x, d_weight, None, None, None, None


class _Embed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Any) -> Tensor:
        ctx.save_for_backward(tokens)
        ctx.main_grad = weight.main_grad
        return F.embedding(tokens, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        (tokens,), total = ctx.saved_tensors, ctx.main_grad
        tokens, rows = tokens.flatten(), grad.flatten(0, -2).to(total.dtype)
        # Each of the two adds a repeated token's rows in a fixed order on its own device, and by atomics on the other.
        if rows.is_cuda:
            total.index_put_((tokens,), rows, accumulate=True)
        else:
            total.index_add_(0, tokens, rows)
        return None, None
