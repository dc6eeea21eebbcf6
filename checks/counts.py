"""Check the counts of `planning/`, on which MFU and the memory estimate rest, against the model that is built."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from moescope.instrumentation import torch_private
from moescope.planning import counts
from moescope.planning.activations import block_bytes
from moescope.trainer.models.layer import Context, Layer, Model
from moescope.trainer.models.linear import GroupedLinear
from moescope.trainer.operators.attention_mask import Mask

FLOPS_TOLERANCE = 0.02
SAVED_TOLERANCE = 0.1

LayerInputs = Iterable[tuple[Layer, Tensor, Context]]


def shapes(model: Model) -> tuple[bool, str]:
    built = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
    if differing := built.items() ^ counts.model_shapes(model.arch).items():
        return False, f"the file in planning/families/ and the model disagree on {min(differing)[0]}"
    return True, f"{counts.parameters(model.arch):,} parameters"


@torch.no_grad()
def flops(model: Model, layer_inputs: LayerInputs) -> tuple[bool, str]:
    arch, errors = model.arch, {}
    for index, (layer, hidden, context) in enumerate(layer_inputs):
        batch, length, _ = hidden.shape
        planned = counts.attention_work(arch, index, batch * length, length).flops
        counted = _count_flops(layer.attention, hidden.detach(), context)
        errors[f"layer {index}'s attention stage"] = planned / counted - 1
        if layer.experts is not None:
            experts = copy.deepcopy(layer.experts)
            for module in experts.modules():
                if isinstance(module, GroupedLinear):
                    module.bias = None  # It may be added by a product, which is no work of the model's.
            rows = torch.zeros(arch.num_experts, arch.hidden_size)  # One for each expert.
            group_ends = torch.arange(1, len(rows) + 1, dtype=torch.int32)
            planned = counts.mlp_work(arch, len(rows), len(rows)).flops
            errors[f"layer {index}'s experts"] = (
                planned / _count_flops(experts, rows, torch.ones(len(rows)), group_ends) - 1
            )
    return _worst(errors, FLOPS_TOLERANCE, "FLOPs", "PyTorch's flop counter")


def saved_bytes(model: Model, layer_inputs: LayerInputs) -> tuple[bool, str]:
    errors = {}
    for index, (layer, hidden, context) in enumerate(layer_inputs):
        planned = hidden.shape[0] * hidden.shape[1] * block_bytes(model.arch, index, hidden.itemsize, compiled=False)
        errors[f"layer {index}'s attention stage"] = planned / measure_saved(layer, hidden, context) - 1
    return _worst(errors, SAVED_TOLERANCE, "bytes", "what autograd saves")


def _worst(errors: dict[str, float], tolerance: float, unit: str, reference: str) -> tuple[bool, str]:
    place = max(errors, key=lambda name: abs(errors[name]))
    return abs(errors[place]) <= tolerance, f"the {unit} planned for {place} are {errors[place]:+.1%} from {reference}"


def measure_saved(layer: Layer, hidden: Tensor, context: Context) -> int:
    saved: list[Tensor] = []

    def keep(tensor: Tensor) -> None:
        saved.append(tensor)

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda _: hidden):  # No backward follows.
        layer.attention(hidden, context)
    sizes = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in saved}
    shared = {tensor.untyped_storage().data_ptr() for tensor in (*layer.parameters(), *context.rotary)}
    return sum(size for address, size in sizes.items() if address not in shared)


def _count_flops(stage: Callable[..., object], *inputs: object) -> int:
    with FlopCounterMode(display=False) as counter, _InsideOperators() as operators:
        stage(*inputs)
    return counter.get_total_flops() + operators.attention_flops


class _InsideOperators(torch_private.TorchDispatchMode):
    """Shows the flop counter what our operators run. Attention is one fused call, so it is counted from its mask."""

    attention_flops = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.moescope.attention.default:
            q, k, v, _, *mask = args
            visible = Mask(*mask).visible(q.shape[2], k.shape[2], q.device).expand(*q.shape[:3], -1)
            self.attention_flops += 2 * int(visible.sum()) * (q.shape[3] + v.shape[3])
        elif "scaled_dot_product" in func.name():
            (batch, heads, length, width), value_width = args[0].shape, args[2].shape[3]
            self.attention_flops += batch * heads * length * (length + 1) * (width + value_width)
        elif func.namespace == "moescope":
            with self:
                return torch_private.run_operator_body(func, *args, **kwargs or {})
        return func(*args, **kwargs or {})
