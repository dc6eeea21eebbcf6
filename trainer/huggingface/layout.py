"""Where each of our tensors lies in a Hugging Face folder. Reading and writing both follow the family's one table."""

from torch import Tensor

from moescope.planning.architecture import Architecture
from moescope.planning.counts import end_tensors, layer_tensors
from moescope.planning.tensors import Tensors


def model_tensors(arch: Architecture) -> Tensors:
    """All that a folder stores, under both full names. An expert's id fills the {} in theirs."""
    tensors = end_tensors(arch)
    for layer in range(arch.num_layers):
        in_layer = layer_tensors(arch, layer)
        if arch.HF_BALANCE_BIAS and arch.is_moe(layer):
            in_layer["router.balance_bias"] = {arch.HF_BALANCE_BIAS: (arch.num_experts,)}
        for name, pieces in in_layer.items():
            stored = {f"model.layers.{layer}.{piece}": shape for piece, shape in pieces.items()}
            tensors[f"layers.{layer}.{name}"] = stored
    return tensors


def fused_name(name: str) -> str:
    """The name under which a folder stores this tensor of ours if all experts are in one."""
    _, layer, _, part, leaf = name.split(".")
    return f"model.layers.{layer}.mlp.experts.{part}_proj{'_bias' if leaf == 'bias' else ''}"


def deinterleave(name: str, experts: Tensor) -> Tensor:
    """[experts, outputs, ...] with gate and up alternating among the outputs, to all of gate and then all of up."""
    return experts.unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2) if ".gate_up." in name else experts


def interleave(name: str, experts: Tensor) -> Tensor:
    return experts.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2) if ".gate_up." in name else experts
