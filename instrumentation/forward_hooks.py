"""Follow an attached model's forward passes: their tokens, each router's choice, their stages and their loss."""

import inspect
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from moescope.instrumentation import torch_private
from moescope.instrumentation.attached_recorder import AttachedRecorder
from moescope.instrumentation.frameworks.layout import (
    Arguments,
    Chunk,
    EntryPoint,
    Loss,
    ModelLayout,
    ObservedRouter,
    RouterChoice,
    StageBoundary,
    Tokens,
    is_a,
)
from moescope.instrumentation.interception import Tensors
from moescope.instrumentation.labels import StageLabels
from moescope.instrumentation.stage_tracker import WHOLE_LAYER

COMPILED = (
    "The model is compiled, which fuses its stages, so only routing and metrics are recorded. "
    "To time the stages, record some steps without torch.compile."
)
ELSEWHERE = (
    "The model runs on another device than the one whose clock is read, so its stages are not timed. "
    "Attach after moving it to one GPU."
)


@dataclass(slots=True)
class _Pass:
    depth: int  # The index of the entry point that began it.
    microbatch: int | None  # None if it does not count.
    tokens: Tokens = field(default_factory=Tokens)
    # Routed when the pass ends. Inside a checkpointed layer, extra operators could upset the recomputation.
    choices: list[tuple[int, RouterChoice]] = field(default_factory=list)


@dataclass(slots=True)
class _Sequences:
    """The samples of a chunk's last pass, which the next continues if it is decoding."""

    samples: range = range(0)
    length: int = 0
    numbered: int = 0


class ForwardHooks:
    """The hooks of one chunk."""

    def __init__(self, recorder: AttachedRecorder, layout: ModelLayout, chunk: Chunk, num_layers: int) -> None:
        self._recorder, self._stages, self._interceptor = recorder, recorder.stages, recorder.interceptor
        self._chunk, self._replicas = chunk, layout.token_replicas
        self._has_embedding, self._has_head = 0 in chunk.layers, num_layers - 1 in chunk.layers
        self._pass: _Pass | None = None
        self._lone_microbatch: dict[int, int | None] = {}  # For layers that are called outside any pass.
        self._sequences = _Sequences()
        self._passes_in_generate: int | None = None
        self._interrupted: list[StageLabels | None] = []  # The stages of backward that a recomputation has interrupted.

    def install(self) -> None:
        interceptor = self._interceptor
        for depth, entry in enumerate(self._chunk.entries):
            begin, end = partial(self._begin_pass, depth), partial(self._end_pass, depth)
            interceptor.observe(entry.module, partial(_read_tokens, entry), begin, "before")
            interceptor.around(entry.module, None, _ignore, partial(self._claim_outputs, depth), innermost=False)
            interceptor.observe(entry.module, partial(_read_loss, entry), end, "finally")
        for router in self._chunk.routers:
            interceptor.observe(router.module, router.read, partial(self._on_choice, router), "after")
        # A module may be both a layer and its experts. Hooks that are added first enclose the later ones.
        for boundary in sorted(self._chunk.boundaries, key=lambda boundary: not boundary.opens_layer):
            is_sharded = boundary.opens_layer and is_a(boundary.owner, "FSDPModule") and self._recorder.job.size > 1
            enter, leave = partial(self._enter, boundary, is_sharded), partial(self._leave, boundary)
            interceptor.around(boundary.owner, boundary.method, enter, leave)
            if is_sharded:
                interceptor.before_other_hooks(boundary.owner, partial(self._gather_params, boundary.layer))
        if hasattr(model := self._chunk.entries[0].module, "generate") and self._recorder.evaluation:
            interceptor.around(model, "generate", partial(self._set_generating, 0), partial(self._set_generating, None))

    # Passes

    def _begin_pass(self, depth: int, tensors: Tensors, training: bool) -> None:
        if self._pass is None or depth <= self._pass.depth:  # Otherwise the pass has reached an inner entry.
            self._stages.reset()
            self._interrupted.clear()
            self._pass = _Pass(depth, None)
            self._pass.microbatch = microbatch = self._count_pass(self, training)
            if microbatch is None and self._recorder.in_step:
                self._switch((None, None, "eval", None))
            elif microbatch is not None and self._has_embedding:
                self._switch((microbatch, None, "embed", "f"))
        tokens = Tokens(*tensors)
        self._pass.tokens = (
            tokens._replace(token_ids=self._pass.tokens.token_ids) if tokens.token_ids is None else tokens
        )

    def _count_pass(self, key: object, training: bool) -> int | None:
        """The microbatch of a pass that begins. Every schedule takes a chunk's microbatches in order."""
        recorder = self._recorder
        if recorder.job.mesh["pp"] > 1 and not recorder.state.passes[key] and _pipeline_is_inferring_shapes():
            return None
        if not recorder.begin_pass(training):
            return None
        recorder.state.passes[key] += 1
        return recorder.state.passes[key] - 1

    def _claim_outputs(self, depth: int, output: object) -> None:
        if self._pass and self._pass.depth == depth and self._pass.microbatch is not None and self._is_timed():
            last_layer = max(self._chunk.layers, default=None)
            layer, stage = (None, "head") if self._has_head else (last_layer, "aggregate")
            self._stages.claim(output, self._pass.microbatch, layer, stage)

    def _end_pass(self, depth: int, tensors: Tensors, training: bool) -> None:
        current = self._pass
        if current is None or current.depth != depth:
            return
        self._pass = None
        if not tensors:  # It raised. The loop may try a smaller batch.
            self._stages.fail()
            return
        self._stages.reset()
        if current.microbatch is None:
            self._recorder.end_uncounted_pass()
            return
        if (loss := Loss(*tensors)).total is not None:
            self._recorder.state.losses.append(loss)
        self._route(current.microbatch, current.tokens, current.choices)

    def _set_generating(self, passes: int | None, _: object) -> None:
        self._passes_in_generate = passes

    # Routing

    def _on_choice(self, router: ObservedRouter, tensors: Tensors, training: bool) -> None:
        if not tensors:
            raise TypeError(f"the choice of {type(router.module).__name__} cannot be read")
        choice = RouterChoice(*(None if tensor is None else tensor.detach() for tensor in tensors))  # type: ignore[arg-type]
        if self._interceptor.saw_compiled_code:
            self._recorder.stop_timing(COMPILED)
        elif choice.expert_ids.is_cuda and choice.expert_ids.device != self._recorder.job.device:
            self._recorder.stop_timing(ELSEWHERE)
        if self._pass:
            if self._pass.microbatch is not None:
                self._pass.choices.append((router.layer, choice))
            return
        microbatch = self._lone_microbatch.get(router.layer)
        if microbatch is not None and (training or self._recorder.evaluation):
            self._route(microbatch, Tokens(), [(router.layer, choice)])

    def _route(self, microbatch: int, tokens: Tokens, choices: list[tuple[int, RouterChoice]]) -> None:
        if tokens.grid is None:
            shape, about = None, {}
        else:
            shape, about = tuple(tokens.grid.shape[:2]), self._describe_tokens(tokens, *tokens.grid.shape[:2])
        for layer, (expert_ids, weights, mask) in choices:
            # A router may see only some of the pass's tokens, as under sequence parallelism.
            if shape and expert_ids.shape[:-1].numel() == shape[0] * shape[1]:
                given: Arguments = about | ({} if mask is None else {"mask": mask})
                expert_ids = expert_ids.reshape(*shape, -1)
            else:
                given = {"mask": mask}
                if tokens.mask is not None:
                    self._recorder.note(f"Layer {layer} routes other tokens than the mask's, so it counts padding.")
            if self._replicas > 1:
                given["mask"] = self._share_of_tokens(expert_ids, given.get("mask"))
            self._recorder.route(layer, expert_ids, weights, microbatch=microbatch, **given)
        self._recorder.router_calls += len(choices)

    def _describe_tokens(self, tokens: Tokens, sequences: int, length: int) -> Arguments:
        """Arguments for `route`. While a model decodes, each sequence keeps its sample and its positions go on."""
        last, mask = self._sequences, tokens.mask
        cached = 0 if tokens.cached is None else int(tokens.cached)
        is_repeating = bool(self._passes_in_generate) and not cached  # With no cache, each pass starts from 0.
        if not ((cached or is_repeating) and len(last.samples) == sequences):
            last.samples = self._recorder.number_samples(last.numbered, sequences)
            last.numbered += sequences
        elif is_repeating:
            is_new = (torch.arange(length, device=self._recorder.job.device) >= last.length).expand(sequences, -1)
            mask = is_new if mask is None else mask & is_new.to(mask.device)
        last.length = cached + length
        if self._passes_in_generate is not None:
            self._passes_in_generate += 1
        token_ids = tokens.token_ids
        return {
            "samples": last.samples,
            "mask": mask,
            "positions": torch.arange(cached, cached + length, device="cpu") if cached else None,
            "token_ids": token_ids if token_ids is not None and token_ids.shape == (sequences, length) else None,
        }

    def _share_of_tokens(self, expert_ids: Tensor, mask: Tensor | None) -> Tensor:
        """Where several ranks route the same tokens, a mask that gives each rank an equal slice to count."""
        count = expert_ids.shape[:-1].numel()
        per_rank = -(-count // self._replicas)
        is_mine = torch.arange(count, device=expert_ids.device) // per_rank == self._recorder.job.rank % self._replicas
        return is_mine if mask is None else is_mine & mask.flatten().to(is_mine.device)

    # Stages

    def _is_timed(self) -> bool:
        return self._recorder.in_step and self._recorder.can_time

    def _switch(self, labels: StageLabels | None) -> None:
        if self._is_timed():
            self._stages.switch(labels)

    def _microbatch(self, layer: int) -> int | None:
        return self._pass.microbatch if self._pass else self._lone_microbatch.get(layer)

    def _gather_params(self, layer: int, _: object) -> None:
        if self._pass and self._pass.microbatch is not None:
            self._switch((self._pass.microbatch, layer, "gather_params", "f"))

    def _enter(self, boundary: StageBoundary, is_sharded: bool, inputs: object) -> None:
        layer, stages = boundary.layer, self._stages
        if is_recomputing := torch_private.in_backward():
            self._interrupted.append(stages.labels)
        elif boundary.opens_layer and self._pass is None:
            training = boundary.owner.training and torch.is_grad_enabled()
            self._lone_microbatch[layer] = self._count_pass(layer, training)
        microbatch = stages.backward_microbatch if is_recomputing else self._microbatch(layer)
        if not self._is_timed() or (microbatch is None and not is_recomputing):
            return
        if stages.is_detailed and boundary.before:
            stages.claim(inputs, microbatch, layer, boundary.before)
        elif stages.is_detailed and boundary.opens_layer and isinstance(inputs, tuple):
            # FSDP puts a node of its own between two layers. After it, backward waits for the earlier layer's weights.
            labels = (None, "embed") if layer == 0 else (layer - 1, "gather_params" if is_sharded else None)
            stages.claim(inputs[:1], microbatch, *labels)
        stages.switch((microbatch, layer, boundary.first, "b" if is_recomputing else "f"))

    def _leave(self, boundary: StageBoundary, output: object) -> None:
        layer, stages = boundary.layer, self._stages
        is_recomputing = torch_private.in_backward()
        interrupted = self._interrupted.pop() if is_recomputing and self._interrupted else None
        microbatch = stages.backward_microbatch if is_recomputing else self._microbatch(layer)
        if not self._is_timed() or (microbatch is None and not is_recomputing):
            return
        if stages.is_detailed or boundary.opens_layer:
            stages.claim(output, microbatch, layer, boundary.last if stages.is_detailed else WHOLE_LAYER)
        if is_recomputing and not self._interrupted:
            stages.switch(interrupted)
        elif output is None:  # It raised. That is also how a recomputation stops early.
            stages.fail()
        elif boundary.after:
            stages.switch((microbatch, layer, boundary.after, "b" if is_recomputing else "f"))
        elif boundary.opens_layer and self._pass and self._has_head and layer == self._chunk.layers[-1]:
            stages.switch((microbatch, None, "head", "f"))
        else:
            stages.switch(None)


def _ignore(_: object) -> None:
    return None


def _read_tokens(entry: EntryPoint, arguments: Arguments, output: object) -> Tokens:
    return entry.read_tokens(arguments) if entry.read_tokens else Tokens()


def _read_loss(entry: EntryPoint, arguments: Arguments, output: object) -> Loss:
    return entry.read_loss(arguments, output) if entry.read_loss else Loss()


def _pipeline_is_inferring_shapes() -> bool:
    """Before its first microbatch, a stage of torch.distributed.pipelining runs the model once, on made-up inputs."""
    frame = inspect.currentframe()
    while frame and not ("inference" in frame.f_code.co_name and "pipelining" in frame.f_code.co_filename):
        frame = frame.f_back
    return frame is not None
