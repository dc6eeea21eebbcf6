"""Megatron-Core: a model is a list of chunks, and each layer knows its global number."""

import sys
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
    layout = ModelLayout("Megatron-Core", optimizer_classes=_optimizer_classes())
    for part in parts:
        while isinstance(getattr(part, "module", None), nn.Module):  # DistributedDataParallel and Float16Module.
            part = part.get_submodule("module")
        _require_no_cuda_graphs(part)
        layout.chunks.append(_describe_chunk(part, layout))
    return layout


def _describe_chunk(model: nn.Module, layout: ModelLayout) -> Chunk:
    layers: dict[int, Any] = {
        _global_number(module, path): module
        for path, module in model.named_modules()
        if is_a(module, "TransformerLayer", "MambaLayer")
    }
    chunk = Chunk([EntryPoint(model, _read_tokens, _read_loss)], [])
    router: Any
    for path, router in model.named_modules():
        if not is_a(router, "TopKRouter"):
            continue
        number, moe = _global_number(router, path), parent_of(model, path)
        config = getattr(router, "config", None)
        layout.num_experts, layout.top_k = router.num_experts, router.topk
        pads_to_capacity = getattr(config, "moe_pad_expert_input_to_capacity", False)
        chunk.routers.append(ObservedRouter(number, router, _ChoiceReader(router.topk, pads_to_capacity)))
        layers.setdefault(number, moe)
        if is_a(moe, "MoELayer"):
            _read_mesh(moe, layout)
            chunk.boundaries += _moe_boundaries(number, moe, layout.gathers_tokens)
        elif isinstance(getattr(moe, "experts", None), nn.Module):
            chunk.boundaries.append(experts_boundary(number, moe.experts))

    routed = {router.layer for router in chunk.routers}
    for number, layer in layers.items():
        if _overlaps(layer) and hasattr(layer, "_forward_attention"):
            stages = (None, "attention", "attention", None)
            chunk.boundaries.append(StageBoundary(number, layer, "_forward_attention", *stages, opens_layer=True))
        else:
            chunk.boundaries += layer_boundaries(number, layer, number in routed)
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
    if _overlaps(moe):  # Each call may run on another stream, and between another microbatch's calls.
        return [StageBoundary(layer, moe, method, None, stage, stage, None) for method, _, stage, _ in methods]
    boundaries = {
        name: StageBoundary(layer, moe, name, before, stage, stage, after) for name, before, stage, after in methods
    }
    if gathers_tokens:  # Around its experts, this method then gathers tokens and scatters the results.
        name = "routed_experts_compute"
        boundaries[name] = StageBoundary(layer, moe, name, "dispatch", "dispatch", "combine", "combine")
        boundaries["experts"] = StageBoundary(layer, moe.experts, None, "dispatch", "mlp", "mlp", "combine")
    return list(boundaries.values())


def _overlaps(module: Any) -> bool:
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


def _read_mesh(moe: Any, layout: ModelLayout) -> None:
    config = moe.config
    ep, tp = config.num_moe_experts // moe.num_local_experts, config.expert_tensor_parallel_size or 1
    # Experts fold context parallelism into their other axes, unless they are laid out as attention is.
    cp = config.context_parallel_size if (ep, tp) == (1, config.tensor_model_parallel_size) else 1
    layout.mesh = {"cp": cp, "ep": ep, "tp": tp}
    layout.gathers_tokens = tp > 1
    if ep > 1:
        layout.ep_ranks = dist.get_process_group_ranks(moe.ep_group)


def _require_no_cuda_graphs(model: nn.Module) -> None:
    config = getattr(model, "config", None)
    if getattr(config, "cuda_graph_impl", "none") != "none" or getattr(config, "enable_cuda_graph", False):
        raise RecordingError(
            "This Megatron model replays CUDA graphs, in which no hook runs. Record with --cuda-graph-impl none."
        )


def _optimizer_classes() -> list[type]:
    """Megatron's optimizers clip inside `step`, and only those that the program has loaded can be in use."""
    module = sys.modules.get("megatron.core.optimizer.optimizer")
    found = [module.MegatronOptimizer] if module else []
    for cls in found:
        found += [subclass for subclass in cls.__subclasses__() if subclass not in found]
    return [cls for cls in found if "step" in vars(cls)]


@dataclass(frozen=True)
class _ChoiceReader:
    """Megatron's router returns weights and a map, both [length × sequences, experts]. Dropped tokens are not in it."""

    top_k: int
    pads_to_capacity: bool

    def __call__(self, arguments: Arguments, output: Any) -> RouterChoice:
        weights, chosen = output[0].detach(), output[1]
        if chosen.dtype == torch.bool:
            if self.pads_to_capacity:
                chosen = chosen & (weights != 0)
            weights, ids = torch.where(chosen, weights, -1).topk(self.top_k)
            ids = torch.where(weights < 0, -1, ids)
        else:
            ids = chosen
        hidden, padding = next(iter(arguments.values())), arguments.get("padding_mask")
        grid = (hidden.shape[0], hidden.shape[1] if hidden.dim() == 3 else 1)
        mask = None if padding is None else ~padding.reshape(grid).T.bool()
        return RouterChoice(ids.reshape(*grid, -1).transpose(0, 1), weights.reshape(*grid, -1).transpose(0, 1), mask)


def _read_tokens(arguments: Arguments) -> Tokens:
    token_ids = arguments.get("input_ids")
    return Tokens(token_ids, token_ids)


def _read_loss(arguments: Arguments, output: Any) -> Loss:
    """Given labels, the last pipeline stage returns each token's cross-entropy."""
    labels, mask = arguments.get("labels"), arguments.get("loss_mask")
    if labels is None or not isinstance(output, torch.Tensor) or output.shape != labels.shape:
        return Loss()
    losses = output.detach().float()
    mask = torch.ones_like(losses) if mask is None else mask.reshape(losses.shape).float()
    return Loss((losses * mask).sum(), mask.sum())
