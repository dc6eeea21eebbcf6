"""A step's router calls, on the training thread: counted on their device, and on some steps copied token by token."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moescope.instrumentation.clocks import to_host
from moescope.instrumentation.tally import Tally, TallyCopy


class Batch(NamedTuple):
    """The sequences that one or more router calls saw. Tensors have a value for each token, in order of sequence."""

    sequences: int
    length: int
    samples: Any  # The loop's number for each sequence, or else how many this rank has numbered before them.
    real: Any = None  # False for padding.
    token_ids: Any = None
    positions: Any = None  # May be one sequence's, for all.
    is_target: Any = None  # Whether the loss is taken on a token.
    domains: tuple[str, ...] | None = None
    packed_in: int | None = None  # If positions that start again begin another sample: the chunk that numbers those.
    is_whole: bool = True  # Whether its sequences are all here, and so have a digest.


class TokenCall(NamedTuple):
    layer: int
    microbatch: int
    batch: int  # Its index among the step's.
    expert_ids: Any  # [tokens, k]
    weights: Any = None
    margins: Any = None
    counted: slice = slice(None)  # Where several ranks route the same tokens, those that this one stands for.


class Copies(NamedTuple):
    """One rank's spare experts in one step."""

    experts: Mapping[int, Sequence[int]]  # For each layer, what its spare slots held.
    assignments: Any  # [layers, microbatches, spare slots]


class RoutingCopy(NamedTuple):
    """All that a step's routing leaves for the background thread."""

    tallies: list[TallyCopy]
    batches: list[Batch]
    calls: list[TokenCall]
    copies: Copies | None


class StepRouting:
    def __init__(self, device: torch.device, num_layers: int, num_experts: int) -> None:
        self.is_sampled = self.by_token = False
        self.graphed_calls = 0
        self.batches: list[Batch] = []
        self.calls: list[TokenCall] = []
        self.copies: Copies | None = None
        self._device, self._sizes = device, (num_layers, num_experts)
        self.tallies = {device: Tally(device, *self._sizes)} if num_experts else {}
        # Choices that a recomputed pass will be held to, by layer and microbatch. They take memory, so a layer that
        # has never been recomputed keeps only its first.
        self._forward_choices: dict[int, dict[int | None, Tensor]] = defaultdict(dict)
        self._routed: set[int] = set()
        self._recomputed: set[int] = set()
        self._held_all: set[int] = set()  # The layers that have kept every choice of this step.

    def begin(self, is_sampled: bool, by_token: bool) -> None:
        self.is_sampled, self.by_token = is_sampled, by_token
        self.clear()

    def clear(self) -> None:
        self.batches, self.calls, self.copies = [], [], None
        self._forward_choices.clear()
        self._held_all = self._recomputed.copy()
        for tally in self.tallies.values():
            tally.clear()

    def end(self) -> RoutingCopy:
        tallies = [tally.copy(self.is_sampled, self._is_awaited(device)) for device, tally in self.tallies.items()]
        return RoutingCopy(tallies, self.batches, self.calls, self.copies)

    def tally(self, device: torch.device) -> Tally:
        """A model may be spread over several devices of one process."""
        if (tally := self.tallies.get(device)) is None:
            tally = self.tallies[device] = Tally(device, *self._sizes)
        return tally

    def count(
        self, layer: int, microbatch: int | None, choice: Tensor, real: Tensor | None, in_graph: bool,
        chosen: Tensor | None = None,
    ) -> Tally:  # fmt: skip
        """`choice` is [tokens, k] ids, or a [tokens, experts] map of which only `chosen` are the router's own."""
        tally = self.tally(choice.device)
        row = tally.new_row() if self.is_sampled or in_graph else None
        if real is not None:
            real = real.to(choice.device, torch.bool, non_blocking=choice.is_cuda).reshape(-1)
        if choice.dtype == torch.bool:
            tally.count_map(layer, compared := choice, chosen, real, row)
        else:
            tally.count_slots(layer, compared := tally.slots_of(choice), choice.shape[-1], real, row)
        if row is not None:
            tally.add_call(layer, microbatch, row, in_graph)
            self.graphed_calls += in_graph
        if layer in self._recomputed or layer not in self._routed:
            self._routed.add(layer)
            self._forward_choices[layer][microbatch] = compared
        return tally

    def check_recomputed(self, layer: int, microbatch: int | None, choice: Tensor) -> None:
        """Hold a recomputed choice to its forward pass's, if it is certain which that was."""
        held = self._forward_choices[layer]
        if microbatch is None and len(held) == 1 and layer in self._held_all:
            (microbatch,) = held
        self._recomputed.add(layer)
        if (forward := held.pop(microbatch, None)) is not None:
            tally = self.tally(choice.device)
            recomputed = choice if choice.dtype == torch.bool else tally.slots_of(choice).view(-1, choice.shape[-1])
            if forward.numel() == recomputed.numel():
                tally.compare(layer, forward.view_as(recomputed), recomputed)

    def add_batch(self, batch: Batch) -> int:
        copied: list[Any] = [self.to_host(value) if isinstance(value, Tensor) else value for value in batch]
        self.batches.append(Batch(*copied))
        return len(self.batches) - 1

    def copy_choice(self, ids: Tensor, weights: Tensor | None, scores: Tensor | None) -> tuple[Any, Any, Any]:
        """The ids, weights and margins of a TokenCall."""
        ids = ids.flatten(0, -2)
        margins = None if scores is None else _margins(ids, scores.detach().reshape(len(ids), -1).float())
        return (
            self.to_host(ids, torch.int16),
            None if weights is None else self.to_host(weights, torch.float32),
            None if margins is None else self.to_host(margins),
        )

    def to_host(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return to_host(tensor, self._is_awaited(tensor.device), dtype)

    def _is_awaited(self, device: torch.device) -> bool:
        return device.type == "cuda" and device == self._device


def _margins(ids: Tensor, scores: Tensor) -> Tensor:
    """The lowest chosen score less the highest other, in standard deviations of the token's scores."""
    places = ids.long().clamp(0, scores.shape[1] - 1)
    return (scores.gather(1, places).amin(1) - scores.scatter(1, places, -torch.inf).amax(1)) / scores.std(1)
