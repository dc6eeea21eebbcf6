"""The arithmetic and the memory traffic of a PyTorch operator, from the shapes that the profiler recorded."""

import json
import math
import re
from typing import Any

_WIDTHS = {
    "float4": 1, "float8": 1, "char|bool|byte": 1, "half|16|short": 2, "double|long|64": 8, "float|int": 4,
}  # fmt: skip
_PRECISIONS = {"float4": "fp4", "float8": "fp8", "half|bfloat16": "bf16", "float": "fp32"}
_POINTWISE = re.compile(
    r"aten::(add|sub|mul|div|neg|exp|pow|r?sqrt|silu|gelu|relu|sigmoid|tanh|where|clamp\w*|threshold|_softmax"
    r"|_log_softmax|native_layer_norm|_fused_rms_norm|addcmul|addcdiv|lerp|cos|sin)(_backward|_backward_data)?_?"
)
# Where each product's two matrices stand among its inputs.
_PRODUCTS = {"mm": 0, "bmm": 0, "_scaled_mm": 0, "_int_mm": 0, "addmm": 1, "addmm_": 1, "baddbmm": 1}


def tensor_bytes(shapes: str | None, dtypes: str | None) -> list[int]:
    """The size of each input; 0 for what is not a tensor of a known type."""
    return [
        math.prod(shape) * _width(dtype) if shape else 0
        for shape, dtype in zip(_shapes(shapes), _list(dtypes), strict=False)
    ]


def precision(dtypes: str | None) -> str | None:
    """The narrowest floating-point type among the inputs, which is what the arithmetic runs in."""
    text = str(_list(dtypes)).lower()
    return next((name for pattern, name in _PRECISIONS.items() if re.search(pattern, text)), None)


def cost(
    operator: str, shapes: str | None, dtypes: str | None, scalars: str | None
) -> tuple[float, float | None] | None:
    """One call's FLOPs, and the least bytes it must move (None without types). None if the operator is not known."""
    dims, sizes, name = _shapes(shapes), tensor_bytes(shapes, dtypes), operator.removeprefix("aten::")
    flops: float
    try:
        if name in _PRODUCTS:
            first = _PRODUCTS[name]
            left, right = dims[first : first + 2]
            flops, outputs = 2 * math.prod(left) * right[-1], math.prod(left[:-1]) * right[-1]
            written = outputs * max(2, sizes[first] // math.prod(left)) if sizes else 0
        elif name in ("_grouped_mm", "_scaled_grouped_mm"):
            left, right = dims[:2]
            # The groups split the rows, or in a weight gradient the inner axis. Each element meets one group.
            flops = 2 * math.prod(left) * right[-1]
            outputs = math.prod(left[:-1]) * right[-1] * (dims[2][0] if len(left) == len(right) == 2 and dims[2] else 1)
            written = outputs * max(2, sizes[0] // math.prod(left)) if sizes else 0
        elif "attention" in name and re.match(r"_(scaled_dot_product|flash_attention|efficient_attention)", name):
            flops, written = _attention(name, dims, _list(scalars)), sizes[0] if sizes else 0
        elif name in ("cudnn_convolution", "miopen_convolution") and len(dims[0]) == len(dims[1]) == 4:
            strides = _list(_list(scalars)[3 if name.startswith("cudnn") else 4])
            outputs = dims[0][0] * dims[1][0] * (dims[0][2] // strides[0]) * (dims[0][3] // strides[1])
            flops = 2 * outputs * math.prod(dims[1][1:])
            written = outputs * sizes[0] // math.prod(dims[0]) if sizes else 0
        elif _POINTWISE.fullmatch(operator):
            flops, written = max(map(math.prod, dims)), max(sizes, default=0)
        elif name in ("copy_", "fill_", "sum", "mean"):
            flops, written = math.prod(dims[0]) * (name in ("sum", "mean")), 0
        else:
            return None
        return float(flops), float(sum(sizes) + written) or None
    except (ArithmeticError, IndexError, TypeError, ValueError):  # Not the inputs that this operator is known by.
        return None


def _attention(name: str, dims: list[list[int]], scalars: list[Any]) -> float:
    backward = "backward" in name
    query, key, value = dims[backward : backward + 3]
    keys = key[2] if name.startswith("_scaled_dot_product") else key[1]  # The lower-level calls put heads third.
    flops = 2 * math.prod(query[:-1]) * keys * (query[-1] + value[-1])
    causal = next((flag == "True" for flag in scalars if flag in ("True", "False")), False)
    # The backward pass has five products to the forward's two, and a causal mask skips half of each.
    return flops * (2.5 if backward else 1) / (2 if causal and "efficient" not in name else 1)


def _width(dtype: Any) -> int:
    return next((width for pattern, width in _WIDTHS.items() if re.search(pattern, str(dtype).lower())), 0)


def _shapes(text: str | None) -> list[list[int]]:
    return [shape if isinstance(shape, list) and all(type(n) is int for n in shape) else [] for shape in _list(text)]


def _list(text: Any) -> list[Any]:
    try:
        value = json.loads(text)
    except (TypeError, ValueError, RecursionError):
        return []
    return value if isinstance(value, list) else []
