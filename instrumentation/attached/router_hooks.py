"""Count each router's choice in an attached model, and on some steps keep it token by token."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from moescope.instrumentation import torch_private
from moescope.instrumentation.attached.forward_hooks import ForwardHooks, Pass
from moescope.instrumentation.attached.interception import Tensors, ignore
from moescope.instrumentation.attached.recorder import AttachedRecorder
from moescope.instrumentation.frameworks.layout import ObservedRouter, RouterChoice, Tokens
from moescope.instrumentation.routing import Batch, TokenCall

ELSEWHERE = (
    "The model runs on another device than the one whose clock is read, so its stages are not timed. "
    "Attach after moving it to one GPU."
)


class RouterHooks:
    """The routers of one chunk, whose `index` is its place among the rank's."""

    def __init__(self, recorder: AttachedRecorder, passes: ForwardHooks, index: int) -> None:
        self._recorder, self._routing, self._index = recorder, recorder.routing, index
        self._passes, self._generation = passes, passes.generation
        self._scores: Tensor | None = None  # Of the router that has just run.
        self._first_sample = self._sequences = 0  # Of the last pass, which the next continues if it is decoding.

    def install(self) -> None:
        interceptor = self._recorder.interceptor
        for router in self._passes.chunk.routers:
            if router.scorer:
                interceptor.around(router.scorer, None, ignore, partial(self._on_scores, router))
            interceptor.observe(router.module, router.read, partial(self._on_choice, router), router.when)

    def _on_scores(self, router: ObservedRouter, output: Any, _: bool) -> None:
        if self._routing.by_token and output is not None and router.read_scores:
            self._scores = router.read_scores(output)

    def _on_choice(self, router: ObservedRouter, tensors: Tensors, _: bool) -> None:
        if not tensors:
            raise TypeError(f"the choice of {type(router.module).__name__} cannot be read")
        recorder, layer, choice = self._recorder, router.layer, RouterChoice(*tensors)  # type: ignore[arg-type]
        scores, self._scores = self._scores, None
        ids = choice.expert_ids.flatten(0, -2)
        if torch_private.in_backward():
            self._routing.check_recomputed(layer, recorder.stages.backward_microbatch, self._own_share(ids))
            return
        if ids.is_cuda and ids.device != recorder.job.device and not recorder.stages.is_off:
            recorder.stop_timing(ELSEWHERE)
        self._generation.add_choice(layer, choice, scores)
        if (current := self._passes.pass_of(layer)) and len(ids):
            current.now_or_in_backward(partial(self._count, current, layer), scores, *tensors)

    def _count(self, current: Pass, layer: int, scores: Tensor | None, *tensors: Any) -> None:
        recorder, choice = self._recorder, RouterChoice(*tensors)
        ids, real, grid = choice.expert_ids.flatten(0, -2), choice.mask, current.tokens.grid
        if self._generation.passes and grid is not None and grid.shape[1] > 1:
            real = _new_tokens(current.tokens, grid)
        # A router may see only some of the pass's tokens, as under sequence parallelism.
        sees_all = grid is not None and len(ids) == grid.shape[0] * grid.shape[1]
        if real is None and current.tokens.mask is not None:
            real = current.tokens.mask if sees_all else None
            if not sees_all:
                recorder.note(f"Layer {layer} routes other tokens than the mask's, so its padding counts as text.")
        in_graph = recorder.timeline.clock.is_capturing()
        if len(ids) not in current.batches and not in_graph:
            current.batches[len(ids)] = self._add_batch(current.tokens if sees_all else Tokens(), choice, real)
        chosen = None if choice.chosen is None else self._own_share(choice.chosen.flatten(0, -2))
        real = None if real is None else self._own_share(real.reshape(-1))
        self._routing.count(layer, current.microbatch, self._own_share(ids), real, in_graph, chosen)
        recorder.router_calls += 1
        if (batch := current.batches.get(len(ids))) is not None and not in_graph:
            assert current.microbatch is not None
            copied = self._routing.copy_choice(*choice.as_ids(recorder.layout.top_k), scores)
            self._routing.calls.append(TokenCall(layer, current.microbatch, batch, *copied, self._share(len(ids))))

    def _share(self, tokens: int) -> slice:
        """Where several ranks route the same tokens, each counts an equal slice."""
        replicas = self._recorder.layout.token_replicas
        per_rank, index = -(-tokens // replicas), self._recorder.job.rank % replicas
        return slice(index * per_rank, (index + 1) * per_rank)

    def _own_share(self, by_token: Tensor) -> Tensor:
        return by_token if self._recorder.layout.token_replicas == 1 else by_token[self._share(len(by_token))]

    def _add_batch(self, tokens: Tokens, choice: RouterChoice, real: Tensor | None) -> int | None:
        """Number a pass's sequences, and keep them if the step is kept by token. Decoding keeps their numbers."""
        shape = choice.expert_ids.shape[:-1] if tokens.grid is None else tokens.grid.shape[:2]
        sequences, length = (1, shape[0]) if len(shape) == 1 else (shape[0], shape[1])
        cached = 0 if tokens.cached is None or not self._recorder.evaluation else int(tokens.cached)
        is_decoding = (cached or self._generation.passes) and self._sequences == sequences
        if not is_decoding:
            self._first_sample, self._sequences = self._first_sample + self._sequences, sequences
        if not self._routing.by_token:
            return None

        def fitting(tensor: Tensor | None) -> Tensor | None:
            return tensor if tensor is not None and tensor.shape in ((1, length), (sequences, length)) else None

        # Later stages of a pipeline may not be given the positions, and all must number the samples alike.
        positions = fitting(tokens.positions) if self._recorder.job.mesh["pp"] == 1 else None
        labels = fitting(tokens.labels)
        batch = Batch(
            sequences, length, self._first_sample, real, fitting(tokens.token_ids),
            positions=torch.arange(cached, cached + length, device="cpu") if positions is None else positions,
            is_target=None if labels is None else labels != -100,
            domains=self._domains(sequences),
            packed_in=None if cached else self._index,
            is_whole=not (cached or self._generation.is_open),
        )  # fmt: skip
        return self._routing.add_batch(batch)

    def _domains(self, sequences: int) -> tuple[str, ...] | None:
        names = self._recorder.labelled_domains
        if isinstance(names, str):
            return (names,) * sequences
        if names is not None and len(names) != sequences:
            self._recorder.note(f"A pass of {sequences} sequences was given {len(names)} domains, so it has none.")
            return None
        return None if names is None else tuple(map(str, names))


def _new_tokens(tokens: Tokens, grid: Tensor) -> Tensor | None:
    """Generating without a cache passes all the tokens again. Those are work, as padding is, and no text."""
    if tokens.cached is not None and int(tokens.cached):
        return tokens.mask
    is_last = torch.arange(grid.shape[1], device=grid.device) == grid.shape[1] - 1
    return is_last.expand(grid.shape[:2])
