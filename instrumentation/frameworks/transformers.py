"""Hugging Face transformers, and any model whose routers are written like its own."""

import inspect
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moescope.instrumentation.frameworks.layout import (
    EXPERT_ORDER_KEY,
    Arguments,
    Chunk,
    EntryPoint,
    Loss,
    ModelLayout,
    ObservedRouter,
    StageBoundary,
    Tokens,
    exchange_boundaries,
    experts_boundary,
    first_tensor,
    is_a,
    layer_boundaries,
    losses_in,
    numbered_children,
    parent_of,
    split_at_layer,
)
from moescope.instrumentation.frameworks.transformers_blocks import MoeBlock, find_block
from moescope.instrumentation.frameworks.transformers_masks import real_tokens
from moescope.instrumentation.frameworks.transformers_sizes import model_sizes
from moescope.instrumentation.schema import RecordingError


def describe(parts: Sequence[nn.Module]) -> ModelLayout:
    layout = ModelLayout("transformers")
    for part in parts:
        _describe_part(part, layout)
    layers = [layer for chunk in layout.chunks for layer in chunk.layers]
    if len(layers) > len(set(layers)):
        raise RecordingError(f"These {len(parts)} modules are not the chunks of one model. Give one module.")
    return layout


def _describe_part(model: nn.Module, layout: ModelLayout) -> None:
    name = type(model).__name__
    if any(is_a(module, "SwitchTransformersSparseMLP", "NllbMoeSparseMLP") for module in model.modules()):
        raise RecordingError(f"{name} routes both an encoder's and a decoder's tokens, and a run holds one stream.")
    if not (stacks := _find_blocks(model)):
        return
    path = max(stacks, key=lambda path: (not re.search("vis(ion|ual)|audio", path), len(stacks[path])))
    if len(stacks) > 1:
        layout.notes.append(f"{name} has routers in {' and '.join(stacks)}. Only those in {path} are recorded.")
    stack, layers = parent_of(model, path), numbered_children(model.get_submodule(path))
    _read_mesh(model, layout)

    config = getattr(stack, "config", None)
    last_layer = getattr(config, "num_hidden_layers", 0) - 1
    chunk = Chunk(_entries(model, stack), sorted(layers), 0 in layers, max(layers) >= last_layer, _head(model))
    layout.info = {"expert_order": getattr(getattr(model, "config", config), EXPERT_ORDER_KEY, {})}
    if (groups := getattr(config, "n_group", None) or 1) > (getattr(config, "topk_group", None) or groups):
        layout.expert_groups = groups if getattr(config, "topk_method", None) != "greedy" else 1
    for number, (block, *others) in stacks[path].items():
        layout.num_experts, layout.top_k = block.num_experts, block.top_k
        chunk.routers.append(_observed(number, block, layers[number], layout.expert_groups > 1))
        chunk.boundaries += _expert_boundaries(number, block)
        if block.note:
            layout.notes.append(block.note)
        if others:
            layout.notes.append(f"A layer of {name} has {1 + len(others)} sets of experts. The first is recorded.")
    for number, layer in layers.items():
        chunk.boundaries += layer_boundaries(number, layer, number in stacks[path])
    if chunk.has_embedding and chunk.has_head:
        layout.read_sizes = partial(model_sizes, model, layout.top_k / layout.num_experts)
    layout.chunks.append(chunk)


def _observed(layer: int, block: MoeBlock, module: nn.Module, is_grouped: bool) -> ObservedRouter:
    """Where groups are chosen first, the experts' scores do not show how near a tie was."""
    is_in_arguments = block.observed_module is block.experts
    router = ObservedRouter(layer, block.observed_module, block.read, "before" if is_in_arguments else "after")
    if block.router is None or is_grouped:
        return router
    biased = next((one for one in module.modules() if getattr(one, "e_score_correction_bias", None) is not None), None)
    return replace(router, scorer=block.router, read_scores=partial(_read_scores, block.num_experts, biased))


def _read_scores(num_experts: int, biased: Any, output: Any) -> Tensor | None:
    scores = first_tensor(output)
    if scores is None or scores.shape[-1] != num_experts:
        return None
    return scores.detach() if biased is None else scores.detach().sigmoid() + biased.e_score_correction_bias.detach()


def _head(model: nn.Module) -> nn.Module | None:
    return next((module for path, module in model.named_modules() if path.endswith("lm_head")), None)


def _find_blocks(model: nn.Module) -> dict[str, dict[int, list[MoeBlock]]]:
    """For each list of layers, by its path, the MoE blocks of each layer."""
    stacks: dict[str, dict[int, list[MoeBlock]]] = defaultdict(lambda: defaultdict(list))
    inside: tuple[str, ...] = ()  # An adapter around a block's router is no further block.
    for path, module in model.named_modules():
        if not path.startswith(inside) and (location := split_at_layer(path)) and (block := find_block(module)):
            stacks[location[0]][location[1]].append(block)
            inside = (f"{path}.",)
    return stacks


def _entries(model: nn.Module, stack: nn.Module) -> list[EntryPoint]:
    """A wrapper such as PEFT's calls the inner model's `forward` directly, and a loop may call only the stack."""
    coefficients = (getattr(module, "router_aux_loss_coef", None) for module in model.modules())
    read_loss = _LossReader(next((value for value in coefficients if value is not None), 0))
    if model is stack:
        return [EntryPoint(model, _read_tokens, read_loss)]
    return [EntryPoint(model, _read_token_ids, read_loss), EntryPoint(stack, _read_tokens)]


def _expert_boundaries(layer: int, block: MoeBlock) -> list[StageBoundary]:
    if block.experts is None:
        return []
    # Expert parallelism replaces `forward` with a function that holds the object which exchanges the tokens.
    forward = vars(block.experts).get("forward")
    exchange = inspect.getclosurevars(forward).nonlocals.get("implementation") if inspect.isfunction(forward) else None
    ways = [exchange, getattr(exchange, "all_to_all", None), getattr(exchange, "all_reduce", None)]
    pairs = [
        exchange_boundaries(layer, block.experts, way, "experts_forward")
        for way in ways
        if hasattr(way, "experts_forward")
    ]
    return [pairs[0][0], *(inner for _, inner in pairs)] if pairs else [experts_boundary(layer, block.experts)]


def _read_mesh(model: nn.Module, layout: ModelLayout) -> None:
    configs = (getattr(getattr(module, "config", None), "distributed_config", None) for module in model.modules())
    if (config := next(filter(None, configs), None)) and dist.is_initialized():
        ep, tp = getattr(config, "ep_size", None) or 1, getattr(config, "tp_size", None) or 1
        layout.mesh = {"ep": ep} if ep > 1 else {"tp": tp}
        layout.token_replicas = tp


def _read_token_ids(arguments: Arguments) -> Tokens:
    """A multimodal model hands its stack only embeddings."""
    return Tokens(token_ids=arguments.get("input_ids"), labels=arguments.get("labels"))


def _read_tokens(arguments: Arguments) -> Tokens:
    token_ids = arguments.get("input_ids")
    grid = arguments.get("inputs_embeds") if token_ids is None else token_ids
    if grid is None:
        return Tokens()
    cache = arguments.get("cache")
    cache = arguments.get("past_key_values") if cache is None else cache
    cached = cache.get_seq_length() if hasattr(cache, "get_seq_length") else 0  # type: ignore[union-attr]
    mask = real_tokens(arguments.get("attention_mask"), grid.shape[0], grid.shape[1], cached)
    held = (
        None if cache is None else cached.clone() if isinstance(cached, Tensor) else torch.tensor(cached, device="cpu")
    )
    return Tokens(grid, token_ids, mask, held, arguments.get("position_ids"), arguments.get("labels"))


@dataclass(frozen=True)
class _LossReader:
    aux_loss_coefficient: float

    def __call__(self, arguments: Arguments, output: Any) -> Loss:
        loss, aux_loss = losses_in(output)
        if loss is None:
            return Loss()
        loss = loss.detach().float().reshape(())
        if aux_loss is not None:
            aux_loss = aux_loss.detach().to(loss).reshape(()) * self.aux_loss_coefficient
            loss = loss - aux_loss
        items, labels = arguments.get("num_items_in_batch"), arguments.get("labels")
        if labels is None:
            return Loss(loss, torch.ones_like(loss), aux_loss)
        shifted = arguments.get("shift_labels")
        predicted = labels[..., 1:] if shifted is None and labels.dim() > 1 else labels if shifted is None else shifted
        tokens = (predicted != -100).sum().to(loss)
        # The Trainer gives the token count of the step, on one rank or on all, and each pass returns its share.
        return Loss(torch.where(tokens > 0, loss * (tokens if items is None else items), 0), tokens, aux_loss)
