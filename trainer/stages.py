"""The three stages of a layer that compute, under torch.compile and activation checkpointing as the config says."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from moescope.instrumentation import torch_private
from moescope.planning.config import Config
from moescope.trainer.balance import AuxiliaryLoss, Balanced
from moescope.trainer.models.layer import Context, Layer, Routing
from moescope.trainer.models.linear import INDUCTOR_OPTIONS
from moescope.trainer.operators import dispatch, permute
from moescope.trainer.operators.permute import Permutation


class AttentionOutputs(NamedTuple):
    """A dense layer has only the first."""

    residual: Tensor
    tokens: Tensor | None = None  # The experts' input.
    routing: Routing | None = None
    balanced: Balanced = Balanced()


class Stages:
    def __init__(self, config: Config, forced_ids: Tensor | None) -> None:
        self.config, self.forced_ids = config, forced_ids
        bodies: list[Callable[..., Any]] = [_attention, _mlp, _aggregate]
        if config.compiles:
            # One graph serves all layers of a kind, but kinds multiply: dense, windowed, without gradients.
            torch.compiler.config.recompile_limit = 64
            backend = config.train.compiler
            options = INDUCTOR_OPTIONS if backend == "inductor" else None
            bodies = [
                torch.compile(body, fullgraph=True, dynamic=False, backend=backend, options=options) for body in bodies
            ]
        self._attention, self._mlp, self.aggregate = bodies

    def attention(
        self, index: int, layer: Layer, hidden: Tensor, context: Context, aux_loss: AuxiliaryLoss | None,
        rerouted: Callable[[Tensor], None],
    ) -> AttentionOutputs:  # fmt: skip
        """`rerouted` is shown the experts that a recomputed pass chooses, which must be those of the first."""
        if self.config.recompute(index) not in ("attention", "full"):
            return self._attention(layer, hidden, context, aux_loss, self.forced_ids)

        def attention(hidden: Tensor) -> AttentionOutputs:
            outputs = self._attention(layer, hidden, context, aux_loss, self.forced_ids)
            if outputs.routing is not None and torch_private.in_backward():
                rerouted(outputs.routing.expert_ids)
            return outputs

        with set_checkpoint_early_stop(False):
            return _recomputed(attention, hidden)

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
            rows, weights = dispatch.unpack(inputs[0], columns, order)
        else:
            rows, weights = permute.scatter(inputs[0], inputs[1], order)
        if self.config.compiles:  # The number of rows changes with the routing.
            torch_private.mark_dynamic(rows, 0)
            torch_private.mark_dynamic(weights, 0)
        return permute.gather(self._mlp(layer, rows, weights, group_ends), order)


# The three bodies that are compiled. They look the method up on each call, since a layer's class may override it.
def _attention(
    layer: Layer, hidden: Tensor, context: Context, aux_loss: AuxiliaryLoss | None, forced_ids: Tensor | None
) -> AttentionOutputs:
    residual, tokens, routing = layer.attention(hidden, context)
    if routing is None:
        return AttentionOutputs(residual)
    if forced_ids is not None:
        routing = Routing(routing.logits, forced_ids, routing.weights)
    balanced = Balanced() if aux_loss is None else aux_loss(routing)
    # Only the weights and the losses carry gradients on. A compiled backward would add zeros for any other output.
    routing = Routing(
        routing.logits.detach(), routing.expert_ids, routing.weights, routing.balanced, None, routing.scores
    )
    return AttentionOutputs(residual, tokens, routing, balanced)


def _mlp(layer: Layer, rows: Tensor, weights: Tensor, group_ends: Tensor) -> Tensor:
    return layer.mlp(rows, weights, group_ends)


def _aggregate(layer: Layer, residual: Tensor, mixture: Tensor) -> Tensor:
    return layer.aggregate(residual, mixture.view(residual.shape[0], residual.shape[1], -1))


def _recomputed(body: Callable[..., Any], *inputs: Any) -> Any:
    """Activation checkpointing: only the inputs are saved, and the backward runs the body again."""
    return checkpoint(body, *inputs, use_reentrant=False, preserve_rng_state=False)
