"""What a model file provides, and what the executor hands it.

A layer is five stages. The model holds the mathematics of three, and the executor moves tokens in the other two:

    attention   hidden -> residual, the tokens for the experts, their routing       Layer.attention
    dispatch    each token goes once to each rank that holds one of its experts
    mlp         rows sorted by expert -> the experts' outputs, weighted             Layer.mlp
    combine     the outputs, summed, go back to the token's rank
    aggregate   residual, the experts' mixture -> hidden                            Layer.aggregate

A family's `build_layer` joins three parts: a Block (all that precedes routing), a Router and the Experts.
Stage bodies are pure functions of their inputs and parameters: they may be compiled whole, and run twice under
recompute. A model is built whole on the meta device, and each rank keeps its part.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from moescope.planning.architecture import Architecture
from moescope.trainer.models.linear import Embedding
from moescope.trainer.models.parts import RMSNorm, rotary_table
from moescope.trainer.operators.attention import attention
from moescope.trainer.parallel.ring import Ring
from moescope.trainer.parallel.ring_attention import ring_attention


@dataclass(frozen=True, slots=True)
class Context:
    """The positions of a microbatch's tokens in their sequences. Under context parallelism they are not contiguous."""

    rotary: tuple[Tensor, Tensor]  # Model.rotary of these tokens' positions.
    documents: Tensor | None = None  # [batch, whole length]: tokens attend within their own document.
    ring: Ring | None = None

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None = None, sinks: Tensor | None = None
    ) -> Tensor:
        """Causal attention over [batch, heads, length, features]. `window` counts the query itself."""
        if self.ring is None:
            return attention(q, k, v, scale, window, sinks, self.documents)
        return ring_attention(q, k, v, scale, window, sinks, self.documents, self.ring)


class Routing(NamedTuple):
    """A router's decision on batch × length tokens, in fp32."""

    logits: Tensor  # [tokens, choices]: the balance loss takes their softmax, the z-loss their log-sum-exp.
    expert_ids: Tensor  # [tokens, slots], the model's own ids. An empty slot holds -1 and has weight 0.
    weights: Tensor  # [tokens, slots], as they multiply the experts' outputs.
    balanced: Tensor | None = None  # [tokens, choices]: what the balance loss counts, if not expert_ids once each.
    loss: Tensor | None = None  # The router's own auxiliary loss, weighted.
    scores: Tensor | None = None  # [tokens, experts], as a top-k ranked them. The recorder keeps each choice's margin.


class Attended(NamedTuple):
    residual: Tensor  # [batch, length, hidden], with what needs no routing added: shared experts, a dense MLP.
    tokens: Tensor | None = None  # [batch × length, hidden], the experts' input. None in a dense layer.
    routing: Routing | None = None


class Core(nn.Module):
    """What a Block does with its queries, keys and values. `model.attention` chooses among the subclasses."""

    def __init__(self, scale: float, window: int | None = None) -> None:
        super().__init__()
        self.scale, self.window = scale, window

    def forward(self, q: Tensor, k: Tensor, v: Tensor, context: Context, sinks: Tensor | None = None) -> Tensor:
        """[batch, length, heads, features] to [batch, length, heads × value features]."""
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        return context.attend(q, k, v, self.scale, self.window, sinks).transpose(1, 2).flatten(2)


class Router(nn.Module):
    """Turns [tokens, hidden] into a Routing. Its parameters stay in fp32 whatever the precision."""

    balance_bias: Tensor

    def __init__(self, arch: Architecture, bias: bool = False) -> None:
        super().__init__()
        self.arch = arch
        self.weight = nn.Parameter(torch.empty(arch.choices, arch.hidden_size))
        self.bias = nn.Parameter(torch.empty(arch.choices)) if bias else None
        # Loss-free balancing adds this to the scores that choose experts, never to those that weigh them.
        self.register_buffer("balance_bias", torch.empty(arch.num_experts))

    def logits(self, tokens: Tensor) -> Tensor:
        return F.linear(tokens.float(), self.weight, self.bias)

    def observe(self, tokens: Tensor, routing: Routing) -> None:
        """Called once for each training pass, outside the stage, so never under recompute or evaluation."""

    def adapt(self, step: int, group: ProcessGroup | None) -> list[int]:
        """Called after each optimizer step, on all the ranks that hold the layer. Returns the experts it added."""
        return []


class Layer(nn.Module):
    """One transformer layer. In a dense one, the block does all the work."""

    def __init__(self, block: nn.Module, router: Router | None = None, experts: nn.Module | None = None) -> None:
        super().__init__()
        self.block = block
        self.router = router
        self.experts = experts  # Each parameter in here has the experts on its first axis, which ep ranks share out.

    def attention(self, hidden: Tensor, context: Context) -> Attended:
        residual, normed = self.block(hidden, context)
        if self.router is None:
            return Attended(residual)
        tokens = normed.flatten(0, 1)
        return Attended(residual, tokens, self.router(tokens))

    def mlp(self, rows: Tensor, weights: Tensor, group_ends: Tensor) -> Tensor:
        """[assignments here, hidden] in and out. The rows before int32 group_ends[0] are the first local expert's.

        The experts apply the router's weight of each row before their last projection. Applied after it, the weights'
        gradient would need all the outputs to be saved.
        """
        assert self.experts is not None
        return self.experts(rows, weights, group_ends)

    def aggregate(self, residual: Tensor, mixture: Tensor) -> Tensor:
        return residual + mixture

    def forward(self, hidden: Tensor, context: Context, watch: Callable[[Routing], object] | None = None) -> Tensor:
        """The five stages in plain PyTorch on one device, for evaluation and as the executor's reference."""
        residual, tokens, routing = self.attention(hidden, context)
        if self.router is None or tokens is None or routing is None:
            return residual
        if watch is not None:
            watch(routing)
        token, slot = (routing.expert_ids >= 0).nonzero(as_tuple=True)
        experts, order = routing.expert_ids[token, slot].sort(stable=True)
        token, slot = token[order], slot[order]
        group_ends = experts.bincount(minlength=self.router.arch.num_experts).cumsum(0, dtype=torch.int32)
        outputs = self.mlp(tokens[token], routing.weights[token, slot], group_ends).float()
        mixture = outputs.new_zeros(tokens.shape).index_add(0, token, outputs).to(tokens.dtype)
        return self.aggregate(residual, mixture.unflatten(0, residual.shape[:2]))


class Model(nn.Module):
    """The layers, keyed by their index, and the two ends."""

    def __init__(self, arch: Architecture, layers: list[Layer]) -> None:
        super().__init__()
        self.arch = arch
        self.embedding = Embedding(arch.vocab_size, arch.hidden_size)
        self.layers = nn.ModuleDict({str(index): layer for index, layer in enumerate(layers)})
        self.norm = RMSNorm(arch.hidden_size, arch.norm_eps, arch.ZERO_CENTRED_NORMS)
        self.head = None if arch.tie_embeddings else nn.Linear(arch.hidden_size, arch.vocab_size, bias=False)

    @property
    def head_weight(self) -> Tensor:
        return self.embedding.weight if self.head is None else self.head.weight

    def layer(self, index: int) -> Layer:
        return cast(Layer, self.layers[str(index)])

    def rotary(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """What the layers' attention wants to know of these [length] positions."""
        return rotary_table(self.arch, positions)

    def embed(self, tokens: Tensor) -> Tensor:
        """The first layer's input. What layers carry beside the hidden features starts at zero."""
        hidden, carried = self.embedding(tokens), self.arch.stream_width - self.arch.hidden_size
        if self.arch.embedding_multiplier != 1:
            hidden = hidden * self.arch.embedding_multiplier
        return F.pad(hidden, (0, carried)) if carried else hidden

    def final(self, hidden: Tensor) -> Tensor:
        """The head's input, from the last layer's output."""
        features = self.norm(hidden[..., : self.arch.hidden_size])
        return features if self.arch.logits_scaling == 1 else features / self.arch.logits_scaling

    def features(
        self, tokens: Tensor, documents: Tensor | None = None, watch: Callable[[int, Routing], object] | None = None
    ) -> Tensor:
        """The head's input for [batch, length] token ids. `watch` is shown each MoE layer's routing."""
        context = Context(self.rotary(torch.arange(tokens.shape[1], device=tokens.device)), documents)
        hidden = self.embed(tokens)
        for index, layer in self.layers.items():
            hidden = layer(hidden, context, None if watch is None else partial(watch, int(index)))
        return self.final(hidden)

    def forward(self, tokens: Tensor, documents: Tensor | None = None) -> Tensor:
        return F.linear(self.features(tokens, documents), self.head_weight)
