"""What a loop gives `Recorder.route`: checked, numbered by microbatch and sample, and counted."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from moescope.instrumentation import torch_private
from moescope.instrumentation.routing import Batch, StepRouting, TokenCall
from moescope.instrumentation.schema import RecordingError
from moescope.instrumentation.timing import ASIDES, Timeline

_INTEGERS = frozenset((torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8))


class LoopRoutes:
    def __init__(
        self, routing: StepRouting, timeline: Timeline, num_layers: int, num_experts: int,
        on_fault: Callable[[Exception], None],
    ) -> None:  # fmt: skip
        self.in_step = False
        self._routing, self._timeline, self._on_fault = routing, timeline, on_fault
        self._num_layers, self._num_experts = num_layers, num_experts
        self._sequences = Counter[int]()  # Seen by each layer, to number the samples that come without numbers.
        self._calls = Counter[int]()  # Of each layer in this step, to number the microbatches likewise.
        self._batches: dict[tuple[Any, ...], tuple[int, Batch]] = {}

    def begin_step(self) -> None:
        self.in_step = True
        self._calls.clear()
        self._batches.clear()

    def add(
        self, layer: int, microbatch: int | None, ids: Tensor, weights: Tensor | None, scores: Tensor | None,
        mask: Tensor | None, samples: Tensor | Sequence[int] | None, positions: Tensor | None,
        token_ids: Tensor | None, domains: Sequence[str] | None,
    ) -> None:  # fmt: skip
        """A mistake of the caller's raises. Any other fault costs only this call."""
        if not (self._num_experts and 0 <= layer < self._num_layers):
            raise RecordingError(
                f"layer {layer} is not among num_layers = {self._num_layers} with num_experts = {self._num_experts}. "
                "Give the recorder the whole model's sizes."
            )
        if ids.dtype not in _INTEGERS or ids.dim() < 2:
            raise RecordingError(
                f"layer {layer}: expert_ids is {ids.dtype} {list(ids.shape)}. "
                "Give integers as [tokens, k]; of a [tokens, experts] map, give its top-k indices."
            )
        if self._timeline.part in ASIDES:
            return
        routing, batch = self._routing, None
        if routing.by_token or mask is not None or samples is None:
            batch = _describe_batch(ids, mask, samples, positions, token_ids, domains)
            _check_sizes(layer, ids, weights, batch)
        modes = torch_private.leave_checkpoint_modes()
        try:
            if torch_private.in_backward():
                routing.check_recomputed(layer, microbatch, ids)
                return
            if microbatch is None:
                microbatch = self._calls[layer]
                self._calls[layer] += 1
            # A call outside a step is counted too, as it may be part of a graph. The next step begins with zeros.
            in_graph = self._timeline.clock.is_capturing()
            tally = routing.count(layer, microbatch, ids, mask, in_graph)
            if weights is not None:
                tally.watch(layer, weights, in_graph)
            if batch and self.in_step and not in_graph and (index := self._keep_batch(layer, batch)) is not None:
                routing.calls.append(TokenCall(layer, microbatch, index, *routing.copy_choice(ids, weights, scores)))
        except Exception as error:
            self._on_fault(error)
        finally:
            if modes:
                torch_private.enter_modes(modes)

    def _keep_batch(self, layer: int, batch: Batch) -> int | None:
        """Its index, on a step that is kept by token. Layers that are given the same one share it."""
        if batch.samples is None:
            batch = batch._replace(samples=self._sequences[layer])
            self._sequences[layer] += batch.sequences
        if not (self._routing.by_token and batch.length):
            return None
        key = tuple(map(_identity, batch))
        if key not in self._batches:
            self._batches[key] = (self._routing.add_batch(batch), batch)  # It is held, so that no id is used again.
        return self._batches[key][0]


def _describe_batch(
    ids: Tensor, mask: Tensor | None, samples: Any, positions: Tensor | None, token_ids: Tensor | None, domains: Any
) -> Batch:
    if samples is None:
        shaped = (tensor for tensor in (token_ids, mask) if tensor is not None and tensor.dim() == 2)
        sequences = len(ids) if ids.dim() > 2 else len(next(shaped, domains or [""]))
    else:
        sequences, samples = len(samples), samples if isinstance(samples, Tensor) else tuple(samples)
    length = ids.numel() // ids.shape[-1] // max(sequences, 1)
    return Batch(sequences, length, samples, mask, token_ids, positions, domains=tuple(domains) if domains else None)


def _check_sizes(layer: int, ids: Tensor, weights: Tensor | None, batch: Batch) -> None:
    tokens = ids.numel() // ids.shape[-1]
    sizes = {
        "mask": (batch.real, [tokens]),
        "token_ids": (batch.token_ids, [tokens]),
        "weights": (weights, [ids.numel()]),
        "positions": (batch.positions, [tokens, batch.length]),
    }
    wrong = [name for name, (tensor, allowed) in sizes.items() if tensor is not None and tensor.numel() not in allowed]
    wrong += ["samples"] if batch.sequences * batch.length != tokens else []
    wrong += ["domains"] if batch.domains and len(batch.domains) != batch.sequences else []
    if wrong and tokens:
        raise RecordingError(
            f"layer {layer}: the size of `{wrong[0]}` does not fit {tokens} tokens. Give a weight for each id; a "
            "mask, token id and position for each token; and a sample and domain for each sequence."
        )


def _identity(value: Any) -> Any:
    """The loop may refill its tensors."""
    if not isinstance(value, Tensor):
        return value
    return object() if value.is_inference() else (id(value), torch_private.tensor_version(value))
