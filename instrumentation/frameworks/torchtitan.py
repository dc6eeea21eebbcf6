"""TorchTitan: a model is a list of parts, whose `layers` keep their global numbers as keys."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from moescope.instrumentation.frameworks.layout import (
    Arguments,
    Chunk,
    EntryPoint,
    ModelLayout,
    ObservedRouter,
    RouterChoice,
    StageBoundary,
    Tokens,
    exchange_boundaries,
    experts_boundary,
    is_a,
    layer_boundaries,
    numbered_children,
    parent_of,
    split_at_layer,
)


def describe(parts: Sequence[nn.Module]) -> ModelLayout:
    layout = ModelLayout("TorchTitan")
    layout.chunks = [_describe_part(part, layout) for part in parts]
    return layout


def _describe_part(model: nn.Module, layout: ModelLayout) -> Chunk:
    head = getattr(model, "lm_head", None) or getattr(model, "output", None)
    has_embedding = getattr(model, "tok_embeddings", model) is not None
    has_head = head is not None or not (hasattr(model, "lm_head") or hasattr(model, "output"))
    chunk = Chunk([EntryPoint(model, _read_tokens)], [], has_embedding, has_head, head)
    routers: dict[str, Any] = {
        path: module for path, module in model.named_modules() if is_a(module, "TokenChoiceTopKRouter")
    }
    locations = {path: split_at_layer(path) for path in routers}
    container = next((location[0] for location in locations.values() if location), "layers")
    try:
        layers = numbered_children(model.get_submodule(container))
    except AttributeError:
        layers = {}

    for path, router in routers.items():
        location, moe = locations[path], parent_of(model, path)
        if location and location[0] != container:
            layout.notes.append(f"The routers in {location[0]} are not recorded, only those in {container}.")
            continue
        number = location[1] if location else len(chunk.routers)
        layers.setdefault(number, moe)
        layout.num_experts, layout.top_k = router.num_experts, router.top_k
        groups = getattr(router, "num_expert_groups", None) or 1
        layout.expert_groups = groups if groups > (getattr(router, "num_limited_groups", None) or groups) else 1
        chunk.routers.append(ObservedRouter(number, router, _read_choice))
        chunk.boundaries += _moe_boundaries(number, moe, layout)

    routed = {router.layer for router in chunk.routers}
    for number, layer in layers.items():
        chunk.boundaries += layer_boundaries(number, layer, number in routed)
    chunk.layers = sorted(layers)
    return chunk


def _moe_boundaries(layer: int, moe: Any, layout: ModelLayout) -> list[StageBoundary]:
    experts = getattr(moe, "routed_experts", None) or getattr(moe, "experts", None)
    if not isinstance(experts, nn.Module):
        return []
    layout.mesh = mesh = _expert_mesh(experts, layout.num_experts)
    if dispatcher := getattr(experts, "token_dispatcher", None):
        return [
            StageBoundary(layer, experts, None, "attention", "dispatch", "combine", "aggregate"),
            StageBoundary(layer, dispatcher, "dispatch", "attention", "dispatch", "dispatch", "mlp"),
            StageBoundary(layer, dispatcher, "combine", "mlp", "combine", "combine", "combine"),
        ]
    if mesh["ep"] == 1:
        return [experts_boundary(layer, experts)]
    if hasattr(moe, "routed_experts"):
        layout.notes.append("These experts fuse their exchange with their products, so `mlp` includes the exchange.")
        return [experts_boundary(layer, experts)]
    return exchange_boundaries(layer, experts, experts, "forward")  # Before 0.3, the module's hooks exchange tokens.


def _expert_mesh(experts: nn.Module, num_experts: int) -> dict[str, int]:
    weight = next((parameter for parameter in experts.parameters() if parameter.dim() >= 3), None)
    sizes: dict[str, int] = {}
    if isinstance(weight, DTensor):
        sizes = dict(zip(weight.device_mesh.mesh_dim_names or (), weight.device_mesh.shape, strict=False))
    # Where the mesh has no such axis, the weight holds only this rank's experts.
    ep = sizes.get("ep") or (1 if weight is None else num_experts // weight.shape[0])
    return {"ep": ep, "tp": sizes.get("etp", sizes.get("tp", 1))}


def _read_choice(arguments: Arguments, output: Any) -> RouterChoice:
    weights, ids, padding = output[0], output[1], arguments.get("padding_mask_T")
    mask = None if padding is None else ~padding
    if not isinstance(ids, DTensor):
        return RouterChoice(ids, weights, mask)
    # Where several ranks hold the same tokens, only the first counts them.
    placements = zip(ids.placements, ids.device_mesh.get_coordinate() or (), strict=False)
    is_copy = any(placement.is_replicate() and index > 0 for placement, index in placements)
    ids, weights = ids.to_local(), weights.detach().to_local()
    return RouterChoice(ids[:0], weights[:0]) if is_copy else RouterChoice(ids, weights, mask)


def _read_tokens(arguments: Arguments) -> Tokens:
    """Later pipeline stages get activations where the first gets token ids."""
    tokens = arguments.get("tokens")
    if type(tokens) is not Tensor or tokens.is_floating_point():
        return Tokens()
    tokens = tokens.reshape(-1, tokens.shape[-1])
    positions = arguments.get("positions")
    return Tokens(
        tokens, tokens, positions=positions.reshape(-1, tokens.shape[1]) if type(positions) is Tensor else None
    )
