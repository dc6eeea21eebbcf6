"""Where the MoE block of each transformers family shows its routing."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from moescope.instrumentation.frameworks.layout import (
    Arguments,
    RouterChoice,
    ids_and_weights,
    is_a,
    parameter_names,
)

_ID_PARAMETERS = ("top_k_index", "router_indices")
_LLAMA_4 = "Llama 4 runs every expert on every token in transformers, so here its time does not follow its routing."


@dataclass(frozen=True, slots=True)
class MoeBlock:
    num_experts: int
    top_k: int
    observed_module: nn.Module  # The module whose call `read` is given.
    read: Callable[[Arguments, Any], RouterChoice]
    experts: nn.Module | None  # The module whose call is the stage `mlp`.
    note: str | None = None
    router: Any = None  # The module that returns the scores first.


def find_block(block: Any) -> MoeBlock | None:
    """Describe a module if it holds a router and its experts."""
    router: Any
    note: str | None
    if is_a(block, "Llama4TextMoe"):
        return MoeBlock(block.num_experts, block.top_k, block.router, _Llama4(block.top_k), block.experts, _LLAMA_4)
    if is_a(block, "JetMoeMoE"):
        router, note = block.router, "JetMoE also routes its attention. Only the MLP's experts are recorded."
        return MoeBlock(router.num_experts, router.top_k, router, _JetMoe(router.top_k), block, note)
    if is_a(block, "DogeCDMoE"):  # An expert is a row of an embedding.
        return MoeBlock(block.num_experts, block.top_k, block.down_embed, _read_doge, block)
    if is_a(block, "LongcatFlashMoE"):
        count, note = block.num_routed_experts, "A choice of a zero-computation expert is recorded as no expert."
        return MoeBlock(count, block.router.top_k, block.router, _Longcat(count), block.experts, note)

    experts = next((child for child in _children(block) if _takes_expert_ids(child)), None)
    router = next((child for child in _children(block) if _is_router(child)), None)
    if experts is not None and (top_k := _top_k(block)) and (count := _count_experts(experts)):
        skips = is_a(router, "ZayaRouter")
        return MoeBlock(
            count, top_k, experts, _read_skipping_experts if skips else _read_experts, experts, None, router
        )
    if router is not None and (count := _count_experts(router)):
        experts = getattr(block, "experts", None)
        is_called = isinstance(experts, nn.Module) and not isinstance(experts, nn.ModuleList | nn.ModuleDict)
        note = (
            None if is_called else f"{type(block).__name__} has no one module for its experts, so `mlp` is not timed."
        )
        return MoeBlock(count, router.top_k, router, _read_router, experts if is_called else None, note, router)
    return None


def _children(block: nn.Module) -> list[Any]:
    """What PEFT has wrapped in an adapter is still called, from inside that."""
    children: list[Any] = list(block.children())
    return [child.get_base_layer() if hasattr(child, "get_base_layer") else child for child in children]


def _takes_expert_ids(module: nn.Module) -> bool:
    names = parameter_names(module)
    return len(names) >= 3 and names[1] in _ID_PARAMETERS


def _is_router(module: nn.Module) -> bool:
    return bool(re.search(r"(Router|Gate|Gating)$", type(module).__name__)) and hasattr(module, "top_k")


def _top_k(block: nn.Module) -> int:
    for module in (*_children(block), block):
        stated = getattr(module, "top_k", None) or getattr(getattr(module, "config", None), "top_k_experts", None)
        if isinstance(stated, int):
            return stated
    return 0


def _count_experts(module: Any) -> int:
    if getattr(module, "_is_expert_parallel", False):  # Then `num_experts` counts only this rank's.
        return len(next(module.parameters()))
    stated = getattr(module, "num_experts", None) or getattr(module, "n_routed_experts", None)
    return stated or len(next(module.parameters(), ()))


def _read_experts(arguments: Arguments, output: Any) -> RouterChoice:
    """What the experts are handed is the choice as the model applies it, whatever the router returned."""
    ids = arguments["top_k_index"] if "top_k_index" in arguments else arguments["router_indices"]
    return RouterChoice(ids, arguments.get("top_k_weights", arguments.get("routing_weights")))


def _read_skipping_experts(arguments: Arguments, output: Any) -> RouterChoice:
    """A token that skips the experts is sent to expert 0 with no weight."""
    ids, weights, *_ = _read_experts(arguments, output)
    return RouterChoice(ids if weights is None else torch.where(weights == 0, -1, ids), weights)


def _read_router(arguments: Arguments, output: Any) -> RouterChoice:
    return ids_and_weights(output)


def _read_doge(arguments: Arguments, output: Any) -> RouterChoice:
    return RouterChoice(arguments["input"])


@dataclass(frozen=True)
class _Llama4:
    top_k: int

    def __call__(self, arguments: Arguments, output: Any) -> RouterChoice:
        scores, logits = output
        ids = logits.detach().topk(self.top_k).indices
        return RouterChoice(ids, scores.detach().gather(1, ids))


@dataclass(frozen=True)
class _JetMoe:
    top_k: int

    def __call__(self, arguments: Arguments, output: Any) -> RouterChoice:
        logits, ids = output[-1].detach().topk(self.top_k)
        return RouterChoice(ids, logits.softmax(1))


@dataclass(frozen=True)
class _Longcat:
    routed_experts: int

    def __call__(self, arguments: Arguments, output: Any) -> RouterChoice:
        _, weights, ids = output
        return RouterChoice(torch.where(ids < self.routed_experts, ids, -1), weights)
