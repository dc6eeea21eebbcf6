"""What `attach` needs to know about a model, whatever its framework, and the helpers that find it out."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

EXPERT_ORDER_KEY = "moescope_expert_order"  # In the config.json of a model whose experts were renumbered.


class RouterChoice(NamedTuple):
    """One router call. Ids and weights are [tokens, k] or [sequences, length, k], and an id of -1 is no expert.

    Or both have a column for each expert, and the ids are a map of which experts get the token.
    """

    expert_ids: Tensor
    weights: Tensor | None = None
    mask: Tensor | None = None  # False for padding.
    chosen: Tensor | None = None  # The part of a map that is the router's, where the rest fills experts to capacity.

    def as_ids(self, top_k: int) -> tuple[Tensor, Tensor | None]:
        if self.expert_ids.dtype != torch.bool or self.weights is None:
            return self.expert_ids, self.weights
        chosen = self.expert_ids if self.chosen is None else self.chosen
        weights, ids = torch.where(chosen, self.weights.detach(), -1).topk(top_k)
        return torch.where(weights < 0, -1, ids), weights


class Tokens(NamedTuple):
    """What a forward pass was given."""

    grid: Tensor | None = None  # Any tensor whose first two axes are [sequences, length].
    token_ids: Tensor | None = None
    mask: Tensor | None = None  # False for padding.
    cached: Tensor | None = None  # How many earlier tokens of these sequences a cache holds.
    positions: Tensor | None = None
    labels: Tensor | None = None  # -100 where no loss is taken.


class Loss(NamedTuple):
    """A forward pass's part in the step's loss, which is the sum of the totals over the sum of the weights."""

    total: Tensor | None = None
    weight: Tensor | None = None
    aux_loss: Tensor | None = None


# A reader gets a call's arguments by name, and its output. It must be traceable by torch.compile.
Arguments = dict[str, Any]


@dataclass(frozen=True, slots=True)
class ObservedRouter:
    layer: int
    module: nn.Module  # The module to hook: its arguments or output hold the routing.
    read: Callable[[Arguments, Any], RouterChoice]
    when: Literal["before", "after"] = "after"  # A recomputation may stop inside the experts, so they are read before.
    scorer: nn.Module | None = None  # The module from whose output `read_scores` takes what the top-k ranks.
    read_scores: Callable[[Any], Tensor | None] | None = None


@dataclass(frozen=True, slots=True)
class StageBoundary:
    """A call of a module, or of one of an object's methods, at which a layer's stage changes. None is no stage."""

    layer: int
    owner: Any
    method: str | None
    before: str | None  # The stage that made the call's inputs, where that matters.
    first: str  # The stage in which the call begins.
    last: str  # The stage that makes its outputs.
    after: str | None  # The stage that follows it.
    opens_layer: bool = False


@dataclass(frozen=True, slots=True)
class EntryPoint:
    """A module whose call is a forward pass, unless it is called from inside one."""

    module: nn.Module
    read_tokens: Callable[[Arguments], Tokens] | None = None
    read_loss: Callable[[Arguments, Any], Loss] | None = None


@dataclass(slots=True)
class Chunk:
    """The layers that one forward pass runs on this rank."""

    entries: list[EntryPoint]  # From the outermost inwards.
    layers: list[int]  # Global numbers, dense layers included.
    has_embedding: bool = True
    has_head: bool = True
    head: nn.Module | None = None  # Its last product, which a loss may call by itself.
    moe_modules: dict[int, Any] = field(default_factory=dict)  # By layer.
    routers: list[ObservedRouter] = field(default_factory=list)
    boundaries: list[StageBoundary] = field(default_factory=list)


@dataclass(slots=True)
class ModelLayout:
    """One rank's part of a model."""

    framework: str
    chunks: list[Chunk] = field(default_factory=list)
    num_experts: int = 0
    top_k: int = 0
    expert_groups: int = 1
    # The experts' ep, tp and cp, and pp once it is known. None if the loop has stated the mesh.
    mesh: dict[str, int] | None = field(default_factory=dict)
    pp_rank: int | None = None
    ep_ranks: list[int] | None = None  # This rank's all-to-all group, if the framework says.
    gathers_tokens: bool = False  # Whether the ranks of `tp` exchange tokens too.
    token_replicas: int = 1  # How many neighbouring ranks route the same tokens.
    refuses_hooks: bool = False
    read_sizes: Callable[[int], dict[str, Any]] = lambda length: {}  # For run.json, given the sequences' length.
    info: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def mesh_of(ranks: int, axes: Mapping[str, int]) -> dict[str, int]:
    """What the other axes leave of the ranks is `dp`."""
    return {**axes, "dp": ranks // prod(axes.values())}


def first_tensor(values: Any) -> Tensor | None:
    """The activations among a call's arguments or outputs."""
    value = values[0] if isinstance(values, tuple | list) and len(values) else values
    return value if isinstance(value, Tensor) and value.is_floating_point() else None


def losses_in(output: Any) -> tuple[Tensor | None, Tensor | None]:
    """The loss and the auxiliary loss that a model returns, by name or at the head of a tuple."""
    if isinstance(output, tuple) and not hasattr(output, "loss"):
        found = [*output[:2], None, None]
    else:
        found = [getattr(output, "loss", None), getattr(output, "aux_loss", None)]
    loss, aux_loss, *_ = [value if isinstance(value, Tensor) and value.numel() == 1 else None for value in found]
    return loss, aux_loss


def is_a(module: object, *class_names: str) -> bool:
    """Like isinstance, by name, so that no framework has to be imported."""
    return any(cls.__name__ in class_names for cls in type(module).__mro__)


def comes_from(module: object, package: str) -> bool:
    return any(cls.__module__.partition(".")[0] == package for cls in type(module).__mro__)


def all_modules(parts: Sequence[nn.Module]) -> Iterator[nn.Module]:
    for part in parts:
        yield from part.modules()


def split_at_layer(path: str) -> tuple[str, int] | None:
    """Split a module's path at its layer index: `model.layers.3.mlp` gives ("model.layers", 3)."""
    found = re.match(r"(?:(.*?)\.)??(\d+)(?:\.|$)", path)
    return (found[1] or "", int(found[2])) if found else None


def numbered_children(container: nn.Module) -> dict[int, nn.Module]:
    """The layers in a list. A pipeline stage leaves others' layers out, or puts placeholders for them."""
    return {
        int(name): child
        for name, child in container.named_children()
        if name.isdigit() and next(child.parameters(), None) is not None
    }


def parent_of(root: nn.Module, path: str) -> nn.Module:
    return root.get_submodule(path.rpartition(".")[0])


def layer_boundaries(layer: int, module: nn.Module, has_experts: bool) -> list[StageBoundary]:
    """As in moescope's trainer, `attention` is all that comes before dispatch, and all of a dense layer."""
    last = "aggregate" if has_experts else "attention"
    boundaries = [StageBoundary(layer, module, None, None, "attention", last, None, opens_layer=True)]
    # Activation checkpointing may repeat a layer's insides without calling the layer.
    for name, child in module.named_children():
        if re.fullmatch(r"(self_|linear_)?(attn|attention)", name):
            for attention in child if isinstance(child, nn.ModuleList) else [child]:
                boundaries.append(StageBoundary(layer, attention, None, None, "attention", "attention", "attention"))
    return boundaries


def experts_boundary(layer: int, owner: Any, method: str | None = None) -> StageBoundary:
    """Experts with no exchange around them."""
    return StageBoundary(layer, owner, method, "attention", "mlp", "mlp", "aggregate")


def exchange_boundaries(layer: int, experts: nn.Module, inner: Any, method: str) -> list[StageBoundary]:
    """A module that dispatches, calls `inner.method` to run its experts, and combines."""
    return [
        StageBoundary(layer, experts, None, "attention", "dispatch", "combine", "aggregate"),
        StageBoundary(layer, inner, method, "dispatch", "mlp", "mlp", "combine"),
    ]


def parameter_names(module: nn.Module) -> tuple[str, ...]:
    """The parameters of the class's `forward`, since a framework may have replaced the instance's with a wrapper."""
    return tuple(inspect.signature(type(module).forward).parameters)[1:]


def ids_and_weights(output: Sequence[Any]) -> RouterChoice:
    """In a router's outputs, the ids are the integer tensor, and the weights the float tensor of that shape by it."""
    tensors = [value for value in output if isinstance(value, Tensor)]
    for index, ids in enumerate(tensors):
        if not ids.is_floating_point() and ids.dim() > 1:
            nearest = tensors[max(index - 1, 0) : index + 2]
            weights = [other for other in nearest if other.is_floating_point() and other.shape == ids.shape]
            return RouterChoice(ids, weights[0] if weights else None)
    raise TypeError("the router returned no expert ids")
