"""A transformers model's parameters and operations per token, for MFU."""

import re
from typing import Any

from torch import Tensor, nn

_NOT_TEXT = re.compile(r"vis(ion|ual)|audio")
_ROUTED = re.compile(r"(^|\.)(experts|input_linear|output_linear)($|\.)")


def model_sizes(model: nn.Module, routed_share: float, length: int) -> dict[str, Any]:
    """A weight takes two operations a token forward, two for its input's gradient and, if it is trained, two more."""
    if any(type(weight).__name__ in ("Params4bit", "FlatParameter") for weight in model.parameters()):
        return {}  # Their shapes are not those of the products.
    flops = 0.0
    for path, module in model.named_modules():
        if isinstance(module, nn.Embedding) or _NOT_TEXT.search(path):
            continue
        share = routed_share if _ROUTED.search(path) and "shared" not in path else 1
        for weight in module.parameters(recurse=False):
            flops += share * _count(weight) * (6 if weight.requires_grad else 4)
        flops += 3 * _attention_flops(module, length)
    return {"parameters": sum(map(_count, model.parameters())), "flops_per_token": flops}


def _count(weight: Tensor) -> int:
    return getattr(weight, "ds_numel", weight.numel())  # ZeRO 3 keeps only a shard.


def _attention_flops(module: Any, length: int) -> float:
    """Forward, of the scores and of their product with the values, under a causal mask."""
    value_width = query_width = getattr(getattr(module, "o_proj", None), "in_features", 0)
    if not value_width or "Attention" not in type(module).__name__:
        return 0
    if hasattr(module, "qk_head_dim"):
        query_width *= module.qk_head_dim / getattr(module, "v_head_dim", module.qk_head_dim)
    window = min(getattr(module, "sliding_window", None) or length, length)
    attended = window - window * (window - 1) / (2 * length)
    return 2 * (query_width + value_width) * attended
