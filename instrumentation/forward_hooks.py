"""Follow an attached model's forward passes: their tokens, each router's choice, their stages and their loss."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moescope.instrumentation import torch_private
from moescope.instrumentation.attached_recorder import AttachedRecorder
from moescope.instrumentation.frameworks.layout import (
    Arguments,
    Chunk,
    EntryPoint,
    Loss,
    ObservedRouter,
    RouterChoice,
    StageBoundary,
    Tokens,
    first_tensor,
    is_a,
)
from moescope.instrumentation.generation import Generation
from moescope.instrumentation.interception import Tensors
from moescope.instrumentation.labels import StageLabels
from moescope.instrumentation.patching import called_from
from moescope.instrumentation.routing import Batch, TokenCall
from moescope.instrumentation.stage_tracker import WHOLE_LAYER, Interruption

ELSEWHERE = (
    "The model runs on another device than the one whose clock is read, so its stages are not timed. "
    "Attach after moving it to one GPU."
)


@dataclass(slots=True)
class Pass:
    depth: int  # The index of the entry point that began it.
    microbatch: int | None  # None if it does not count.
    tokens: Tokens = field(default_factory=Tokens)
    uncounted_stage: Interruption | None = None
    batches: dict[int, int | None] = field(default_factory=dict)  # Each one's index in the step, by its tokens.


@dataclass(slots=True)
class _Sequences:
    """The samples of a chunk's last pass, which the next continues if it is decoding."""

    first: int = 0
    count: int = 0


class ForwardHooks:
    """The hooks of one chunk."""

    def __init__(self, recorder: AttachedRecorder, chunk: Chunk, index: int) -> None:
        self.chunk = chunk
        self.current: Pass | None = None
        self.generation = Generation(recorder)
        self._recorder, self._stages, self._routing, self._index = recorder, recorder.stages, recorder.routing, index
        self._lone_passes: dict[int, Pass] = {}  # For layers that are called outside any pass.
        self._sequences = _Sequences()
        self._scores: Tensor | None = None  # Of the router that has just run.
        self._interrupted: list[StageLabels | None] = []  # The stages of backward that a recomputation has interrupted.
        self._is_described = self._is_in_lone_head = False

    def install(self) -> None:
        interceptor = self._recorder.interceptor
        for depth, entry in enumerate(self.chunk.entries):
            begin, end = partial(self._begin_pass, depth), partial(self._end_pass, depth)
            interceptor.observe(entry.module, partial(_read_tokens, entry), begin, "before", keeps_tensors=True)
            interceptor.around(entry.module, None, _ignore, partial(self._claim_outputs, depth), innermost=False)
            interceptor.observe(entry.module, partial(_read_loss, entry), end, "finally")
        for router in self.chunk.routers:
            if router.scorer:
                interceptor.around(router.scorer, None, _ignore, partial(self._on_scores, router))
            interceptor.observe(router.module, router.read, partial(self._on_choice, router), router.when)
        # A module may be both a layer and its experts. Hooks that are added first enclose the later ones.
        for boundary in sorted(self.chunk.boundaries, key=lambda boundary: not boundary.opens_layer):
            is_sharded = boundary.opens_layer and is_a(boundary.owner, "FSDPModule") and self._recorder.job.size > 1
            enter, leave = partial(self._enter, boundary, is_sharded), partial(self._leave, boundary)
            in_backward = (
                partial(self._enter_compiled_backward, *self._stage_before(boundary, is_sharded)),
                partial(self._enter_compiled_backward, boundary.layer, boundary.last),
            )
            changes_stage = boundary.opens_layer or {boundary.first, boundary.last, boundary.after} != {"attention"}
            interceptor.around(
                boundary.owner, boundary.method, enter, leave, True, in_backward if changes_stage else None
            )
            if is_sharded:
                interceptor.before_other_hooks(boundary.owner, partial(self._gather_params, boundary.layer))
        if self.chunk.head is not None:
            interceptor.around(self.chunk.head, None, self._enter_lone_head, self._leave_lone_head)
        self.generation.install(self.chunk.entries[0].module)

    # Passes

    def new_pass(self, key: object, training: bool, depth: int = 0) -> Pass:
        """Every schedule takes a chunk's microbatches in order."""
        recorder = self._recorder
        # Before its first microbatch, a stage of torch.distributed.pipelining runs the model on made-up inputs.
        is_inferring_shapes = not recorder.state.passes[key] and called_from("inference", "pipelining")
        if is_inferring_shapes or not recorder.begin_pass(training):
            return Pass(depth, None)
        recorder.state.passes[key] += 1
        return Pass(depth, recorder.state.passes[key] - 1)

    def _begin_pass(self, depth: int, tensors: Tensors, training: bool) -> None:
        if torch_private.in_backward():
            return
        if self.current is None or depth <= self.current.depth:  # Otherwise the pass has reached an inner entry.
            if self.current:  # Compiled code raised, and told nobody.
                self._recorder.end_uncounted_pass(self.current.uncounted_stage, None)
            self._stages.reset()
            self._interrupted.clear()
            self.current = self.new_pass(self, training, depth)
            if (microbatch := self.current.microbatch) is None:
                is_evaluation = not self.chunk.entries[depth].module.training
                self.current.uncounted_stage = self._recorder.begin_uncounted_pass(is_evaluation)
            elif self.chunk.has_embedding or (self.chunk.has_head and not self.chunk.layers):
                self._stages.switch((microbatch, None, "embed" if self.chunk.has_embedding else "head", "f"))
        given = zip(Tokens(*tensors), self.current.tokens, strict=True)
        self.current.tokens = Tokens(*(outer if inner is None else inner for inner, outer in given))

    def _claim_outputs(self, depth: int, output: Any, _: bool) -> None:
        if torch_private.in_backward() or not self.current or self.current.depth != depth:
            return
        if self.current.microbatch is not None:
            layer = None if self.chunk.has_head else max(self.chunk.layers, default=None)
            stage = "head" if self.chunk.has_head else "embed" if layer is None else "aggregate"
            self._stages.claim(output, self.current.microbatch, layer, stage)
            loss = getattr(output, "loss", None)
            if isinstance(loss, Tensor) and loss.requires_grad and not self._recorder.loss_is_objective:
                self._recorder.loss_is_watched = True
                loss.register_hook(self._on_loss_gradient)

    def _on_loss_gradient(self, gradient: Tensor | None) -> None:
        if gradient is not None:
            self._recorder.loss_is_objective = True

    def _end_pass(self, depth: int, tensors: Tensors, training: bool) -> None:
        recorder, current = self._recorder, self.current
        if current is None or current.depth != depth or torch_private.in_backward():
            return
        self.current = None
        if current.microbatch is None:
            recorder.end_uncounted_pass(current.uncounted_stage, None if tensors else Exception())
        elif tensors:
            self._stages.reset()
            self._stages.backward_microbatch = current.microbatch
        else:  # It raised. The loop may try a smaller batch.
            self._stages.fail()
        if not tensors:
            return
        self.generation.end_pass(current.tokens)
        if current.microbatch is not None and (loss := Loss(*tensors)).total is not None:
            recorder.add_loss(loss)
        if current.microbatch is not None and not training:
            recorder.may_end_step()

    # Routing

    def _on_scores(self, router: ObservedRouter, output: Any, _: bool) -> None:
        if self._routing.by_token and output is not None and router.read_scores:
            self._scores = router.read_scores(output)

    def _on_choice(self, router: ObservedRouter, tensors: Tensors, training: bool) -> None:
        if not tensors:
            raise TypeError(f"the choice of {type(router.module).__name__} cannot be read")
        recorder, layer, choice = self._recorder, router.layer, RouterChoice(*tensors)  # type: ignore[arg-type]
        scores, self._scores = self._scores, None
        flat = choice.expert_ids.flatten(0, -2)
        if torch_private.in_backward():
            self._routing.check_recomputed(layer, self._stages.backward_microbatch, flat[self._share(len(flat))])
            return
        if flat.is_cuda and flat.device != recorder.job.device and not self._stages.is_off:
            recorder.stop_timing(ELSEWHERE)
        self.generation.add_choice(layer, choice, scores)
        current = self.current or self._lone_passes.get(layer)
        if current is None or current.microbatch is None or not len(flat):
            return
        real, grid = choice.mask, current.tokens.grid
        if self.generation.passes and grid is not None and grid.shape[1] > 1:
            real = self._new_tokens(current)
        # A router may see only some of the pass's tokens, as under sequence parallelism.
        sees_all = grid is not None and len(flat) == grid.shape[0] * grid.shape[1]
        if real is None and current.tokens.mask is not None:
            real = current.tokens.mask if sees_all else None
            if not sees_all:
                recorder.note(f"Layer {layer} routes other tokens than the mask's, so its padding counts as text.")
        in_graph = recorder.timeline.clock.is_capturing()
        if len(flat) not in current.batches and not in_graph:
            current.batches[len(flat)] = self._add_batch(current, choice, real, sees_all)
        batch, share = current.batches.get(len(flat)), self._share(len(flat))
        chosen = None if choice.chosen is None else choice.chosen.flatten(0, -2)[share]
        real = None if real is None else real.reshape(-1)[share]
        self._routing.count(layer, current.microbatch, flat[share], real, in_graph, chosen)
        recorder.router_calls += 1
        if batch is not None and not in_graph:
            copied = self._routing.copy_choice(*choice.as_ids(recorder.layout.top_k), scores)
            self._routing.calls.append(TokenCall(layer, current.microbatch, batch, *copied, share))

    def _new_tokens(self, current: Pass) -> Tensor | None:
        """Generating without a cache passes all the tokens again. Those are work, as padding is, and no text."""
        grid, mask, cached = current.tokens.grid, current.tokens.mask, current.tokens.cached
        assert grid is not None
        if cached is not None and int(cached):
            return mask
        is_last = torch.arange(grid.shape[1], device=grid.device) == grid.shape[1] - 1
        return is_last.expand(grid.shape[:2])

    def _share(self, tokens: int) -> slice:
        """Where several ranks route the same tokens, each counts an equal slice."""
        replicas = self._recorder.layout.token_replicas
        per_rank, index = -(-tokens // replicas), self._recorder.job.rank % replicas
        return slice(index * per_rank, (index + 1) * per_rank)

    def _add_batch(self, current: Pass, choice: RouterChoice, real: Tensor | None, sees_all: bool) -> int | None:
        """Number a pass's sequences, and keep them if the step is kept by token. Decoding keeps their numbers."""
        tokens, last, ids = current.tokens if sees_all else Tokens(), self._sequences, choice.expert_ids
        shape = ids.shape[:-1] if tokens.grid is None else tokens.grid.shape[:2]
        sequences, length = (1, shape[0]) if len(shape) == 1 else (shape[0], shape[1])
        cached = 0 if tokens.cached is None or not self._recorder.evaluation else int(tokens.cached)
        if not ((cached or self.generation.passes) and last.count == sequences):
            last.first, last.count = last.first + last.count, sequences
        if not self._routing.by_token:
            return None

        def fitting(tensor: Tensor | None) -> Tensor | None:
            fits = (
                tensor is not None and tensor.dim() == 2 and tensor.shape[1] == length and len(tensor) in (1, sequences)
            )
            return tensor if fits else None

        # Later stages of a pipeline may not be given the positions, and all must number the samples alike.
        positions = fitting(tokens.positions) if self._recorder.job.mesh["pp"] == 1 else None
        labels = fitting(tokens.labels)
        batch = Batch(
            sequences, length, last.first, real, fitting(tokens.token_ids),
            positions=torch.arange(cached, cached + length, device="cpu") if positions is None else positions,
            is_target=None if labels is None else labels != -100,
            domains=self._domains(sequences),
            packed_in=None if cached else self._index,
            is_whole=not (cached or self.generation.is_open),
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

    # Stages

    def _microbatch(self, layer: int) -> int | None:
        current = self.current or self._lone_passes.get(layer)
        return current.microbatch if current else None

    def _gather_params(self, layer: int, *_: object) -> None:
        if self.current and self.current.microbatch is not None:
            self._stages.switch((self.current.microbatch, layer, "gather_params", "f"))

    def _stage_before(self, boundary: StageBoundary, is_sharded: bool) -> tuple[int | None, str | None]:
        """The layer and stage that backward enters when it leaves the boundary's call."""
        if not boundary.opens_layer:
            return boundary.layer, boundary.before or boundary.first
        # FSDP puts a node of its own between two layers. After it, backward waits for the earlier layer's weights.
        return (None, "embed") if boundary.layer == 0 else (boundary.layer - 1, "gather_params" if is_sharded else None)

    def _enter_compiled_backward(self, layer: int | None, stage: str | None) -> None:
        self._stages.enter_backward(self._stages.backward_microbatch, layer, stage, "b")

    def _enter(self, boundary: StageBoundary, is_sharded: bool, inputs: Any, has_gradients: bool) -> None:
        layer, stages = boundary.layer, self._stages
        if is_recomputing := torch_private.in_backward():
            self._interrupted.append(stages.labels)
        elif boundary.opens_layer and self.current is None:
            training = boundary.owner.training and (has_gradients or self._recorder.timeline.clock.is_capturing())
            self._lone_passes[layer] = self.new_pass(layer, training)
        microbatch = stages.backward_microbatch if is_recomputing else self._microbatch(layer)
        if microbatch is None and not is_recomputing:
            return
        if (boundary.before or boundary.opens_layer) and stages.is_detailed:
            made_earlier = inputs[:1] if boundary.opens_layer else inputs
            stages.claim(made_earlier, microbatch, *self._stage_before(boundary, is_sharded))
        stages.switch((microbatch, layer, boundary.first, "b" if is_recomputing else "f"))

    def _leave(self, boundary: StageBoundary, output: Any, _: bool) -> None:
        layer, stages = boundary.layer, self._stages
        is_recomputing = torch_private.in_backward()
        interrupted = self._interrupted.pop() if is_recomputing and self._interrupted else None
        microbatch = stages.backward_microbatch if is_recomputing else self._microbatch(layer)
        if microbatch is None and not is_recomputing:
            return
        if (is_detailed := stages.is_detailed) or boundary.opens_layer:
            stages.claim(output, microbatch, layer, boundary.last if is_detailed else WHOLE_LAYER)
        if boundary.opens_layer and not is_recomputing:
            self.watch_output(layer, output)
        if is_recomputing and not self._interrupted:
            stages.switch(interrupted)
        elif output is None:  # It raised. That is also how a recomputation stops early.
            stages.fail()
        elif boundary.after:
            stages.switch((microbatch, layer, boundary.after, "b" if is_recomputing else "f"))
        elif boundary.opens_layer and self.current and self.chunk.has_head and layer == self.chunk.layers[-1]:
            stages.switch((microbatch, None, "head", "f"))
        else:
            stages.switch(None)

    def watch_output(self, layer: int, output: Any) -> None:
        """For the first layer that shows a NaN, and for the sizes of what the experts are sent."""
        hidden = first_tensor(output)
        if hidden is None or not self._routing.tallies:
            return
        hidden, recorder = torch_private.local_part(hidden), self._recorder
        self._routing.tally(hidden.device).watch(layer, hidden, recorder.timeline.clock.is_capturing())
        if not self._is_described:
            self._is_described, grid = True, self.current.tokens.grid if self.current else None
            sizes = recorder.layout.read_sizes(hidden.shape[-2] if grid is None else grid.shape[1])
            recorder.describe(
                "sizes", {"hidden_size": hidden.shape[-1], "activation_bytes": hidden.element_size()} | sizes
            )

    def _enter_lone_head(self, *_: object) -> None:
        """A loss that is taken in chunks calls the head after the model has returned."""
        if self.current is None and self._stages.labels is None and self._recorder.state.awaits_backward:
            self._stages.switch((self._stages.backward_microbatch, None, "head", "f"))
            self._is_in_lone_head = True

    def _leave_lone_head(self, output: Any, _: bool) -> None:
        if self._is_in_lone_head:
            self._is_in_lone_head = False
            self._stages.claim(output, self._stages.backward_microbatch, None, "head")
            self._stages.rest()


def _ignore(*_: object) -> None:
    return None


def _read_tokens(entry: EntryPoint, arguments: Arguments, output: object) -> Tokens:
    return entry.read_tokens(arguments) if entry.read_tokens else Tokens()


def _read_loss(entry: EntryPoint, arguments: Arguments, output: object) -> Loss:
    return entry.read_loss(arguments, output) if entry.read_loss else Loss()
