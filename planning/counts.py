"""How many parameters a model has, and how many FLOPs and bytes its stages take."""

from dataclasses import dataclass
from functools import lru_cache
from math import prod

from moescope.planning.architecture import Architecture
from moescope.planning.mixers import SoftmaxAttention
from moescope.planning.tensors import Shape, Tensors, gated_mlp, linear, norm, stacked_shape

Shapes = dict[str, Shape]


def layer_tensors(arch: Architecture, layer: int) -> Tensors:
    """A layer's parameters as its family defines them. The experts' are those of one expert, whose id fills the {}."""
    size = arch.hidden_size
    tensors = norm("block.attention_norm", "input_layernorm", size)
    tensors |= norm("block.mlp_norm", "post_attention_layernorm", size)
    tensors |= arch.block_tensors(layer)
    if arch.is_moe(layer):
        tensors |= linear("router", size, {arch.HF_ROUTER: arch.choices}, arch.EXPERT_BIAS and arch.router == "topk")
        tensors |= gated_mlp("experts", "mlp.experts.{}", size, arch.expert_width, arch.EXPERT_BIAS)
    return tensors


def end_tensors(arch: Architecture) -> Tensors:
    """The parameters before and after the layers."""
    tensors = linear("embedding", arch.hidden_size, {"model.embed_tokens": arch.vocab_size})
    tensors |= norm("norm", "model.norm", arch.hidden_size)
    return tensors if arch.tie_embeddings else tensors | linear("head", arch.hidden_size, {"lm_head": arch.vocab_size})


@lru_cache(maxsize=4096)
def layer_shapes(arch: Architecture, layer: int) -> Shapes:
    """Each parameter of a layer, under its name in the trainer's model. `check model` holds the two together."""
    shapes = {
        name: (arch.num_experts, *stacked_shape(pieces)) if name.startswith("experts.") else stacked_shape(pieces)
        for name, pieces in layer_tensors(arch, layer).items()
    }
    return shapes | _variant_shapes(arch, layer)


@lru_cache(maxsize=64)
def first_alike(arch: Architecture) -> tuple[int, ...]:
    """For each layer, the first one with the same mixer and shapes, and so the same costs."""
    kinds = [(arch.mixer(layer), layer_shapes(arch, layer)) for layer in range(arch.num_layers)]
    return tuple(kinds.index(kind) for kind in kinds)


def _variant_shapes(arch: Architecture, layer: int) -> Shapes:
    """The parameters that `model.attention` and `model.router` add, which no Hugging Face model has."""
    shapes: Shapes = {}
    if arch.attention == "diff" and isinstance(arch.mixer(layer), SoftmaxAttention):
        shapes |= {f"block.core.second_share.{name}": (arch.head_dim,) for name in ("q1", "k1", "q2", "k2")}
        shapes["block.core.norm.weight"] = (2 * arch.value_dim,)
    match arch.router:
        case "dynmoe" if arch.is_moe(layer):
            shapes["router.threshold"] = (arch.choices,)
        case "moe++" if arch.is_moe(layer):
            constants = arch.choices - arch.num_experts - 2
            shapes["router.constants"] = (constants, arch.hidden_size)
            shapes["router.blend"] = (2 * constants, arch.hidden_size)
            if layer != arch.moe_layers[0]:
                shapes["router.pathway"] = (arch.choices, arch.choices)
    return shapes


def model_shapes(arch: Architecture) -> Shapes:
    shapes = {name: stacked_shape(pieces) for name, pieces in end_tensors(arch).items()}
    for layer in range(arch.num_layers):
        shapes |= {f"layers.{layer}.{name}": shape for name, shape in layer_shapes(arch, layer).items()}
    return shapes


@lru_cache(maxsize=64)
def parameters(arch: Architecture) -> int:
    return sum(map(prod, model_shapes(arch).values()))


def active_parameters(arch: Architecture) -> int:
    """The parameters that one token uses."""
    return sum(
        round(prod(shape[1:]) * arch.experts_per_token) if ".experts." in name else prod(shape)
        for name, shape in model_shapes(arch).items()
    )


@dataclass(frozen=True, slots=True)
class Work:
    """A forward pass: the FLOPs of its matrix products, and the least that it must read and write.

    The backward pass is twice this: once for the inputs' gradients, and once for the weights'.
    """

    flops: float
    bytes: float
    weights: float  # How many of the elements that it reads are weights.


def attention_work(arch: Architecture, layer: int, tokens: float, seq_len: int, itemsize: int = 2) -> Work:
    """All of a layer that precedes dispatch: projections, the token mixer, a dense or shared MLP, the router."""
    projections, mixer = projection_work(arch, layer, tokens, itemsize), arch.mixer(layer)
    flops = projections.flops + tokens * mixer.flops(seq_len)
    return Work(flops, projections.bytes + itemsize * tokens * mixer.features(), projections.weights)


def projection_work(arch: Architecture, layer: int, tokens: float, itemsize: int = 2) -> Work:
    """The same without the token mixer."""
    matrices = [shape for name, shape in layer_shapes(arch, layer).items() if len(shape) == 2 and "experts" not in name]
    weights, features = sum(map(prod, matrices)), sum(map(sum, matrices))
    return Work(2 * tokens * weights, itemsize * (weights + tokens * features), weights)


def mlp_work(arch: Architecture, assignments: float, experts: float, itemsize: int = 2) -> Work:
    """`experts` experts on so many (token, expert) pairs in all."""
    weights, features = 3 * arch.hidden_size * arch.expert_width, 2 * arch.hidden_size + 3 * arch.expert_width
    return Work(2 * assignments * weights, itemsize * (experts * weights + assignments * features), experts * weights)


def head_work(arch: Architecture, tokens: float, itemsize: int = 2) -> Work:
    weights = arch.vocab_size * arch.hidden_size
    return Work(2 * tokens * weights, itemsize * (weights + tokens * arch.hidden_size), weights)


def dispatch_bytes(arch: Architecture, tokens: float, ep: int, itemsize: int = 2) -> float:
    """What a rank sends to the others in one dispatch, or gets back in one combine, under uniform routing."""
    return tokens * ranks_reached(arch, ep) * (ep - 1) / ep * arch.hidden_size * itemsize


def ranks_reached(arch: Architecture, ep: int) -> float:
    """How many ranks hold at least one of a token's experts, on average under uniform routing."""
    experts, draws = arch.num_experts, max(round(arch.experts_per_token), 1)
    missed = prod(max(experts - experts // ep - taken, 0) / (experts - taken) for taken in range(draws))
    return ep * (1 - missed)


def flops_per_token(arch: Architecture, seq_len: int, experts_per_token: float | None = None) -> float:
    """Forward and backward, without recompute: the numerator of MFU.

    Where a token's number of experts varies, give the mean that the run's `load` table shows.
    """
    taken = arch.experts_per_token if experts_per_token is None else experts_per_token
    forward = sum(attention_work(arch, layer, 1, seq_len).flops for layer in range(arch.num_layers))
    return 3 * (forward + len(arch.moe_layers) * mlp_work(arch, taken, 0).flops + head_work(arch, 1).flops)
