"""From an Architecture to a Model."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from moescope.planning import families
from moescope.planning.architecture import Architecture
from moescope.trainer.models import deepseek_v2, deepseek_v3, gpt_oss, granite_moe, mixtral, qwen3_5_moe, qwen3_moe
from moescope.trainer.models.differential import Differential
from moescope.trainer.models.dynmoe import TopAnyRouter
from moescope.trainer.models.layer import Layer, Model
from moescope.trainer.models.moba import BlockMixture
from moescope.trainer.models.moe_plus_plus import PathwayLayer


class WeightSource(Protocol):
    """Where a model's values come from: a seed, a Hugging Face folder or a checkpoint."""

    def get(self, name: str, rows: Sequence[int] | None = None) -> Tensor:
        """One entry of the whole model's state_dict, in fp32 on the CPU. Or only these rows, or experts, of it."""


def build_model(arch: Architecture) -> Model:
    """The whole model on the meta device: shapes without values."""
    with torch.device("meta"):
        return Model(arch, [_layer(arch, index) for index in range(arch.num_layers)])


def load_model(
    arch: Architecture, weights: WeightSource, device: str | torch.device = "cpu", dtype: torch.dtype = torch.float32
) -> Model:
    """The whole model on one device, filled a tensor at a time."""
    model = build_model(arch)
    cast = {name for name, _ in model.named_parameters() if ".router." not in name}
    values = {name: weights.get(name).to(device, dtype if name in cast else None) for name in model.state_dict()}
    model.load_state_dict(values, assign=True)
    return model


def _layer(arch: Architecture, index: int) -> Layer:
    layer = _family_layer(arch, index)
    core = getattr(layer.block, "core", None)  # Only softmax attention has one.
    match arch.attention:
        case "diff" if core is not None:
            layer.block.core = Differential(arch, index, core)
        case "moba" if core is not None and core.window is None:  # A layer with a sliding window is sparse already.
            layer.block.core = BlockMixture(arch, core)
    match arch.router:
        case "dynmoe" if arch.is_moe(index):
            layer.router = TopAnyRouter(arch)
        case "moe++":
            layer = PathwayLayer(arch, index, layer)
    return layer


def _family_layer(arch: Architecture, index: int) -> Layer:
    match arch:
        case families.Qwen3Moe() | families.Qwen3Dense():
            return qwen3_moe.build_layer(arch, index)
        case families.Qwen35Moe():
            return qwen3_5_moe.build_layer(arch, index)
        case families.DeepSeekV2():
            return deepseek_v2.build_layer(arch, index)
        case families.DeepSeekV3():
            return deepseek_v3.build_layer(arch, index)
        case families.GptOss():
            return gpt_oss.build_layer(arch, index)
        case families.GraniteMoe():
            return granite_moe.build_layer(arch, index)
        case families.Mixtral():
            return mixtral.build_layer(arch, index)
    raise NotImplementedError(f"the family {arch.family} has no case in trainer/models/build.py")
