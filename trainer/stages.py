"""The three stages of a layer that compute, compiled and recomputed where the config says so."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from moescope.instrumentation import torch_private
from moescope.planning.config import Config
from moescope.trainer.balance import AuxiliaryLoss
from moescope.trainer.models.layer import Context, Layer, Routing
from moescope.trainer.models.linear import INDUCTOR_OPTIONS
from moescope.trainer.operators import dispatch, permute
from moescope.trainer.operators.permute import Permutation

# The residual. In an MoE layer also the experts' input, its routing, and the auxiliary loss if there is one.
AttentionOutputs = tuple[Tensor, Tensor | None, Routing | None, Tensor | None]


class Stages:
    def __init__(self, config: Config, forced_ids: Tensor | None) -> None:
        self.config, self.forced_ids = config, forced_ids
        bodies: list[Callable[..., Any]] = [_attention, _mlp, _aggregate]
        if config.train.compile:
            # One graph serves all layers of a kind, but kinds multiply: dense, windowed, without gradients.
            torch.compiler.config.recompile_limit = 64
            bodies = [_compiled(body, config.train.compiler) for body in bodies]
        self._attention, self._mlp, self.aggregate = bodies

    def attention(
        self, index: int, layer: Layer, hidden: Tensor, context: Context, aux_loss: AuxiliaryLoss | None
    ) -> AttentionOutputs:
        if self.config.recompute(index) in ("attention", "full"):
            return _recomputed(self._attention, layer, hidden, context, aux_loss, self.forced_ids)
        return self._attention(layer, hidden, context, aux_loss, self.forced_ids)

    def experts(
        self, index: int, layer: Layer, inputs: tuple[Tensor, ...], order: Permutation, group_ends: Tensor
    ) -> Tensor:
        """Each token's weighted sum over this rank's experts. `inputs` are the tokens and weights, or their message."""
        if self.config.recompute(index) in ("mlp", "full"):
            return _recomputed(self._experts, layer, order, group_ends, *inputs)
        return self._experts(layer, order, group_ends, *inputs)

    def _experts(self, layer: Layer, order: Permutation, group_ends: Tensor, *inputs: Tensor) -> Tensor:
        if len(inputs) == 1:
            columns = dispatch.Message(self.config.model.hidden_size, order.slots.shape[1])
            rows, row_weights = dispatch.unpack(inputs[0], columns, order)
        else:
            rows, row_weights = permute.scatter(inputs[0], inputs[1], order)
        if self.config.train.compile:
            torch_private.mark_dynamic(rows, 0)
        return permute.gather(self._mlp(layer, rows, group_ends), row_weights, order)


# The three bodies that are compiled. They look the method up on each call, since a layer's class may override it.
def _attention(
    layer: Layer, hidden: Tensor, context: Context, aux_loss: AuxiliaryLoss | None, forced_ids: Tensor | None
) -> AttentionOutputs:
    residual, tokens, routing = layer.attention(hidden, context)
    if routing is None:
        return residual, None, None, None
    expert_ids = routing.expert_ids if forced_ids is None else forced_ids
    loss = None
    if aux_loss is not None:
        loss = aux_loss(Routing(routing.logits, expert_ids, routing.weights, routing.balanced, routing.loss))
    # Only the weights and the loss carry gradients on. A compiled backward would add zeros for any other output.
    return residual, tokens, Routing(routing.logits.detach(), expert_ids, routing.weights, routing.balanced), loss


def _mlp(layer: Layer, rows: Tensor, group_ends: Tensor) -> Tensor:
    return layer.mlp(rows, group_ends)


def _aggregate(layer: Layer, residual: Tensor, mixture: Tensor) -> Tensor:
    return layer.aggregate(residual, mixture.view(residual.shape[0], residual.shape[1], -1))


def _compiled(body: Callable[..., Any], backend: str) -> Callable[..., Any]:
    options = INDUCTOR_OPTIONS if backend == "inductor" else None
    graph = torch.compile(body, fullgraph=True, dynamic=False, backend=backend, options=options)

    def run(layer: Layer, *inputs: Any) -> Any:
        # The tracer refuses a bf16 parameter that has an fp32 gradient, so those are set aside for the call.
        set_aside = [(weight, weight.grad) for weight in layer.parameters() if weight.dtype != torch.float32]
        for weight, _ in set_aside:
            weight.grad = None
        try:
            return graph(layer, *inputs)
        finally:
            for weight, gradient in set_aside:
                weight.grad = gradient

    return run


def _recomputed(body: Callable[..., Any], *inputs: Any) -> Any:
    return checkpoint(body, *inputs, use_reentrant=False, preserve_rng_state=False)
