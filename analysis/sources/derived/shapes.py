"""The arithmetic and the memory traffic of a PyTorch operator, from the shapes that the profiler recorded."""

import json
import math
import re
from dataclasses import dataclass
from typing import Any

_WIDTHS = {
    "float4": 1, "float8": 1, "char|bool|byte": 1, "half|16|short": 2, "double|long|64": 8, "float|int": 4,
}  # fmt: skip
_PRECISIONS = {"float4": "fp4", "float8": "fp8", "half|bfloat16": "bf16", "float": "fp32"}
_POINTWISE = re.compile(
    r"aten::(add|sub|mul|div|neg|exp|pow|r?sqrt|silu|gelu|relu|sigmoid|tanh|where|clamp\w*|threshold|_softmax"
    r"|_log_softmax|native_layer_norm|_fused_rms_norm|addcmul|addcdiv|lerp|cos|sin)(_backward|_backward_data)?_?"
)
# For each matmul, the index of the first of its two matrices among its inputs.
_PRODUCTS = {"mm": 0, "bmm": 0, "_scaled_mm": 0, "_int_mm": 0, "addmm": 1, "addmm_": 1, "baddbmm": 1}
_TE_LINEARS = ("_Linear", "_LayerNormLinear", "_LayerNormMLP", "_GroupedLinear")  # Transformer Engine's.
_ATTENTION = re.compile(
    r"_scaled_dot_product\w*attention\w*|_(flash|efficient)_attention_\w+|FusedAttnFunc"
    r"|flash_attn\w*::_flash_attn_(varlen_)?(forward|backward)"
)
_WINDOW_ARGUMENT = {"_flash_attention_forward": 11, "_flash_attention_backward": 15}  # Index of `window_size_left`.


@dataclass(frozen=True, slots=True)
class OperatorWork:
    flops: float
    bytes: float | None  # The least that it must move. None without types.
    assumption: str | None  # What the shapes left open.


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


def cost(operator: str, shapes: str | None, dtypes: str | None, scalars: str | None) -> OperatorWork | None:
    """One call's cost. None if the operator is not known."""
    dims, sizes, name = _shapes(shapes), tensor_bytes(shapes, dtypes), operator.removeprefix("aten::")
    flops: float
    written: float
    assumption = None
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
            offsets = dims[2 if name == "_grouped_mm" else 4] if len(left) == len(right) == 2 else []
            outputs = math.prod(left[:-1]) * right[-1] * (offsets[0] if offsets else 1)
            written = outputs * max(2, sizes[0] // math.prod(left)) if sizes else 0
            assumption = "A grouped GEMM is counted for all rows of its input, padding included."
        elif name in _TE_LINEARS:
            flops, outputs = _te_linear(name, dims)
            written = 2 * outputs if sizes else 0
        elif _ATTENTION.fullmatch(name):
            flops, assumption = _attention(name, dims, _list(scalars))
            written = max(sizes, default=0)
        elif name in ("cudnn_convolution", "miopen_convolution") and len(dims[0]) == len(dims[1]) == 4:
            strides = _list(_list(scalars)[3 if name.startswith("cudnn") else 4])
            outputs = dims[0][0] * dims[1][0] * (dims[0][2] // strides[0]) * (dims[0][3] // strides[1])
            flops = 2 * outputs * math.prod(dims[1][1:])
            written = outputs * sizes[0] // math.prod(dims[0]) if sizes else 0
        elif _POINTWISE.fullmatch(operator):
            flops, written = max(map(math.prod, dims)), max(sizes, default=0)
        elif name in ("copy_", "fill_", "sum", "mean"):
            flops, written = math.prod(dims[0]) if name in ("sum", "mean") else 0, 0
        else:
            return None
        return OperatorWork(float(flops), float(sum(sizes) + written) or None, assumption)
    except (ArithmeticError, LookupError, StopIteration, TypeError, ValueError):  # Not the inputs that it is known by.
        return None


def _te_linear(name: str, dims: list[list[int]]) -> tuple[int, int]:
    """The FLOPs and output elements of a forward call. Its backward records no shape of the weights."""
    first, *others = [shape for shape in dims if len(shape) > 1]
    # `_Linear` has taken its weight, which is [outputs, inputs], before its input. The others take it after.
    is_weight_first = name == "_Linear" and len(first) == 2
    inputs, weights = (others[0], [first]) if is_weight_first else (first, others)
    tokens, width = math.prod(inputs[:-1]), inputs[-1]
    weight = next(shape for shape in weights if width in shape[-2:])
    flops, outputs = 2 * tokens * math.prod(weight[-2:]), tokens * math.prod(weight[-2:]) // width
    if name == "_LayerNormMLP":
        return flops + 2 * tokens * math.prod(weights[1]), tokens * width
    return flops, outputs


def _attention(name: str, dims: list[list[int]], scalars: list[Any]) -> tuple[float, str | None]:
    """The FLOPs, and what had to be assumed."""
    backward, assumption = "backward" in name, None
    first_input = 1 if backward else 0  # Backward takes the gradient first.
    query, key, value = [shape for shape in dims if len(shape) > 2][first_input : first_input + 3]
    if len(query) == 3:  # Packed as [tokens, heads, width], with the offsets of the sequences among the inputs.
        sequences = next(shape[0] for shape in dims if len(shape) == 1) - 1
        queries, keys = query[0] / sequences, key[0] / sequences
        assumption = "Packed sequences are taken as equally long. Unequal ones do more work than is counted."
    elif name == "FusedAttnFunc":  # The sequence is the first or the second axis, and the batch the other.
        axis = 0 if query[0] >= query[1] else 1
        queries, keys = query[axis], key[axis]
    else:
        axis = 2 if name.startswith("_scaled_dot_product") else 1  # The lower-level calls put heads third.
        queries, keys = query[axis], key[axis]

    flag = next((place for place, text in enumerate(scalars) if text in ("True", "False")), None)
    window = None
    if name == "FusedAttnFunc":
        causal = True
        assumption = "Transformer Engine's attention records no mask. It is taken as causal, with no window."
    else:
        causal = flag is not None and scalars[flag] == "True" and "efficient" not in name
        place = flag + 1 if flag is not None and name.startswith("flash_attn") else _WINDOW_ARGUMENT.get(name)
        if place is not None and place < len(scalars) and str(scalars[place]).isdigit():
            window = int(scalars[place]) + 1
    flops = 2 * math.prod(query[:-1]) * _keys_seen(queries, keys, causal, window) * (query[-1] + value[-1])
    return flops * (2.5 if backward else 1), assumption  # Backward has five products to the forward's two.


def _keys_seen(queries: float, keys: float, causal: bool, window: int | None) -> float:
    """The keys that the mean query attends to.

    The queries are the last of the keys, and a window reaches as far ahead unless the mask is causal.
    """
    if not causal:
        return min(keys, 2 * window - 1) if window else keys

    def seen_until(position: float) -> float:
        reach = min(position, window or position)
        return position * reach - reach**2 / 2

    return (seen_until(keys) - seen_until(max(keys - queries, 0))) / queries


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
