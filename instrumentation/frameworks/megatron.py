"""Megatron-Core: a model is a list of chunks, and each layer knows its global number."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from moescope.instrumentation.frameworks.layout import (
    Arguments,
    Chunk,
    EntryPoint,
    Loss,
    ModelLayout,
    ObservedRouter,
    RouterChoice,
    StageBoundary,
    Tokens,
    experts_boundary,
    is_a,
    layer_boundaries,
    parent_of,
    split_at_layer,
)
from moescope.instrumentation.schema import RecordingError


def describe(parts: Sequence[nn.Module]) -> ModelLayout:
    layout = ModelLayout("Megatron-Core", refuses_hooks=True)
    for part in parts:
        while isinstance(getattr(part, "module", None), nn.Module):  # DistributedDataParallel and Float16Module.
            part = part.get_submodule("module")
        _read_config(getattr(part, "config", None), layout)
        if dist.is_initialized() and (group := getattr(part, "pp_group", None)) is not None:
            layout.pp_rank = group.rank()
        layout.chunks.append(_describe_chunk(part, layout))
    return layout


def _describe_chunk(model: nn.Module, layout: ModelLayout) -> Chunk:
    layers: dict[int, Any] = {
        _global_number(module, path): module
        for path, module in model.named_modules()
        if is_a(module, "TransformerLayer", "MambaLayer")
    }
    chunk = Chunk([EntryPoint(model, read_tokens, read_loss)], [])
    chunk.has_embedding, chunk.has_head = (getattr(model, end, True) for end in ("pre_process", "post_process"))
    router: Any
    moe: Any
    for path, router in model.named_modules():
        if not is_a(router, "TopKRouter"):
            continue
        number, moe = _global_number(router, path), parent_of(model, path)
        config = getattr(router, "config", None)
        layout.num_experts, layout.top_k = router.num_experts, router.topk
        pads_to_capacity = getattr(config, "moe_pad_expert_input_to_capacity", False)
        chunk.routers.append(ObservedRouter(number, router, _ChoiceReader(pads_to_capacity)))
        layers.setdefault(number, moe)
        if is_a(moe, "MoELayer"):
            chunk.moe_modules[number] = moe
            if layout.mesh and layout.mesh["ep"] > 1:
                layout.ep_ranks = dist.get_process_group_ranks(moe.ep_group)
            chunk.boundaries += _moe_boundaries(number, moe, layout.gathers_tokens)
        elif isinstance(getattr(moe, "experts", None), nn.Module):
            chunk.boundaries.append(experts_boundary(number, moe.experts))

    routed = {router.layer for router in chunk.routers}
    for number, layer in layers.items():
        whole, *attention = layer_boundaries(number, layer, number in routed)
        chunk.boundaries += [whole] if overlaps(layer) else [whole, *attention]
    chunk.layers = sorted(layers)
    return chunk


def _moe_boundaries(layer: int, moe: Any, gathers_tokens: bool) -> list[StageBoundary]:
    # `preprocess` exchanges the ranks' token counts, so the wait for a late rank begins there.
    methods = [
        ("shared_experts_compute", "attention", "attention", "attention"),
        ("route", "attention", "attention", "attention"),
        ("preprocess", "attention", "dispatch", "dispatch"),
        ("dispatch", "dispatch", "dispatch", "mlp"),
        ("routed_experts_compute", "dispatch", "mlp", "combine"),
        ("combine", "mlp", "combine", "aggregate"),
        ("postprocess", "combine", "aggregate", "aggregate"),
    ]
    if not all(hasattr(moe, method) for method, *_ in methods):
        raise RecordingError("This megatron-core's MoELayer lacks the methods that attach times. Use 0.16 or newer.")
    if overlaps(moe):  # The schedule's nodes are timed instead.
        return []
    boundaries = {
        name: StageBoundary(layer, moe, name, before, stage, stage, after) for name, before, stage, after in methods
    }
    if gathers_tokens:  # Around its experts, this method then gathers tokens and scatters the results.
        name = "routed_experts_compute"
        boundaries[name] = StageBoundary(layer, moe, name, "dispatch", "dispatch", "combine", "combine")
        boundaries["experts"] = StageBoundary(layer, moe.experts, None, "dispatch", "mlp", "mlp", "combine")
    return list(boundaries.values())


def overlaps(module: Any) -> bool:
    """Whether the overlap schedule calls a layer's pieces one by one, and never the model or the layer."""
    return getattr(getattr(module, "config", None), "overlap_moe_expert_parallel_comm", False)


def _global_number(module: Any, path: str) -> int:
    if getattr(module, "layer_number", None) is None:
        return location[1] if (location := split_at_layer(path)) else 0
    number = module.layer_number - 1
    # Newer versions count the layers of multi-token prediction from 1 again.
    if "mtp" in path.split(".") and number < module.config.num_layers:
        number += module.config.num_layers
    return number


def _read_config(config: Any, layout: ModelLayout) -> None:
    """A stage of a pipeline may hold no router."""
    if not getattr(config, "num_moe_experts", None):
        return
    layout.num_experts, layout.top_k = config.num_moe_experts, config.moe_router_topk
    groups = getattr(config, "moe_router_num_groups", None) or 1
    layout.expert_groups = groups if groups > (getattr(config, "moe_router_group_topk", None) or groups) else 1
    ep, tp = config.expert_model_parallel_size, config.expert_tensor_parallel_size or 1
    # Experts fold context parallelism into their other axes, unless they are laid out as attention is.
    cp = config.context_parallel_size if (ep, tp) == (1, config.tensor_model_parallel_size) else 1
    layout.mesh = {"pp": config.pipeline_model_parallel_size, "cp": cp, "ep": ep, "tp": tp}
    layout.gathers_tokens = tp > 1


@dataclass(frozen=True)
class _ChoiceReader:
    """Megatron's router returns weights and a map, both [length × sequences, experts]. Dropped tokens are not in it."""

    pads_to_capacity: bool

    def __call__(self, arguments: Arguments, output: Any) -> RouterChoice:
        hidden, padding = next(iter(arguments.values())), arguments.get("padding_mask")
        grid = (hidden.shape[0], hidden.shape[1] if hidden.dim() == 3 else 1)
        weights, ran = (tensor.detach().reshape(*grid, -1).transpose(0, 1) for tensor in output[:2])
        mask = None if padding is None else ~padding.reshape(grid).T.bool()
        is_filled = self.pads_to_capacity and ran.dtype == torch.bool
        return RouterChoice(ran, weights, mask, ran & (weights != 0) if is_filled else None)


def read_tokens(arguments: Arguments) -> Tokens:
    token_ids = arguments.get("input_ids")
    return Tokens(token_ids, token_ids, positions=arguments.get("position_ids"))


def read_loss(arguments: Arguments, output: Any) -> Loss:
    """Given labels, the last pipeline stage returns each token's cross-entropy."""
    labels, mask = arguments.get("labels"), arguments.get("loss_mask")
    if labels is None or not isinstance(output, torch.Tensor) or output.shape != labels.shape:
        return Loss()
    losses = output.detach().float()
    mask = torch.ones_like(losses) if mask is None else mask.reshape(losses.shape).float()
    return Loss((losses * mask).sum(), mask.sum())
